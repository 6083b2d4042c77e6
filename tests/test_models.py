import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.optimize
from hypothesis import given
from hypothesis import strategies as st

import stepadapt
from stepadapt import models
from tests import problems
from tests.references import thesis


def draw_magnitudes(low, high):
    return st.floats(low, high).map(lambda exponent: 10.0**exponent)


def create_line(step, initial_slope, slope, initial_value=0.0, value=0.0):
    return models.Line(*map(jnp.asarray, (step, initial_slope, slope, initial_value, value)))


LINES = st.builds(
    lambda step, fall, rise: (step, -fall, -fall + fall * rise),
    draw_magnitudes(-6, 1),
    draw_magnitudes(-4, 4),
    draw_magnitudes(-2, 1),
)
solve_by_newton = jax.jit(models.Model.proximal_point, static_argnums=0)


@pytest.mark.parametrize("model", [models.Linear(), models.Quadratic()])
@pytest.mark.usefixtures("float64")
@given(LINES, draw_magnitudes(-3, 1))
def test_newton_equals_the_closed_forms(model, measured, trust):
    alpha, beta = jnp.asarray(measured[0]), jnp.asarray(-trust * measured[0] / measured[1])
    coefficients = model.fit(create_line(*measured), ()).coefficients
    expected = float(model.proximal_point(coefficients, alpha, beta))
    assert float(solve_by_newton(model, coefficients, alpha, beta)) == pytest.approx(
        expected, rel=1e-9, abs=1e-12 * measured[0]
    )


@pytest.mark.usefixtures("float64")
@given(LINES, draw_magnitudes(-3, 3) | st.just(np.inf), draw_magnitudes(-1, 1))
def test_newton_finds_the_pseudo_huber_proximal_point(measured, trust, width):
    alpha, beta = measured[0], -trust * measured[0] / measured[1]
    coefficients = models.PseudoHuber(width).fit(create_line(*measured), ()).coefficients
    actual = float(
        solve_by_newton(models.PseudoHuber(), coefficients, *map(jnp.asarray, (alpha, beta)))
    )
    k, m, w = map(float, coefficients)

    def slope(a):
        return k * (a - m) / np.hypot(w, a - m)

    assert slope(alpha) == pytest.approx(measured[2], abs=1e-9 * k)
    expected = scipy.optimize.brentq(
        lambda a: slope(a) + (a - alpha) / beta, 0, 1e3 * alpha, xtol=1e-12 * alpha
    )
    assert actual == pytest.approx(expected, rel=1e-6)


@pytest.mark.usefixtures("float64")
@given(LINES, st.floats(-1, 1), draw_magnitudes(-2, 2))
def test_weighted_fit_equals_least_squares(measured, change, noise_ratio):
    step, initial_slope, slope = measured
    change, value_noise = change * step * initial_slope, noise_ratio * step
    model = models.WeightedQuadratic(value_noise=value_noise, slope_noise=1.0)
    actual = model.fit(create_line(*measured, 0.0, change), model.init(float)).coefficients
    # In units of the step, so that the reference is well conditioned.
    slopes = (slope * step, initial_slope * step)
    _, w1, w2 = thesis.weighted_fit(1.0, (change, 0), slopes, value_noise, step)
    np.testing.assert_allclose(actual, (w1 / step, 2 * w2 / step**2), rtol=1e-6)


@pytest.mark.parametrize(("value_noise", "trusts_values"), [(0.0, True), (100.0, False)])
def test_estimated_noise_weights_the_better_measurements(value_noise, trusts_values):
    model, rng = models.WeightedQuadratic(), np.random.default_rng(0)
    fit, state, slopes = jax.jit(model.fit), model.init(jnp.float32), []
    for noise in rng.normal(size=(300, 3)):  # of a loss with slopes -3 and -1
        change = -2 + value_noise * noise[2]
        (slope, _), _, state = fit(
            create_line(1.0, -3 + noise[0], -1 + noise[1], 0.0, change), state
        )
        slopes.append((slope, -3 + noise[0]))
    weighted, plain = np.transpose(slopes[100:])
    if trusts_values:
        assert weighted.std() < 0.85 * plain.std()
    else:
        np.testing.assert_allclose(weighted, plain, atol=0.05)


def test_a_model_of_the_users_own_trains():
    class Cosh(models.Model):
        def fit(self, line, state):
            return models.Fit((line.slope, line.step), jnp.asarray(True))

        def loss(self, coefficients, a):
            slope, step = coefficients
            return slope * a + jnp.abs(slope) * step * jnp.cosh(a / step - 1)

    tx = stepadapt.adapt(optax.sgd(1.0), stepadapt.scale_by_proximal(Cosh()))
    assert problems.regression(problems.train(tx, problems.start(), 300)[0], 0) < problems.SOLVED
