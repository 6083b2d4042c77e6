import jax.numpy as jnp
import numpy as np
import optax
import pytest

import stepadapt
from stepadapt import models
from tests import problems
from tests.references import assert_follows, baydin, scale_invariant, thesis

pytestmark = pytest.mark.usefixtures("float64")

NOISY = problems.Quadratic(np.linspace(0.1, 2, 6), noise=0.1)
PQ, HD = stepadapt.scale_by_proximal_quadratic, stepadapt.scale_by_hypergradient


@pytest.mark.parametrize("mu", [0.9, 0.99])
def test_hd_is_algorithm_1(mu):
    reference = thesis.momentum_hd(NOISY, 0.02, 1e-3, mu)
    assert_follows(NOISY, stepadapt.hd_momentum(0.02, 1e-3, mu), reference)
    assert_follows(NOISY, optax.chain(stepadapt.momentum(mu), HD(0.02, 1e-3)), reference)


@pytest.mark.parametrize("bound", [np.inf, 0.05])
def test_pq_is_algorithm_3(bound):
    reference = thesis.momentum_pq(NOISY, 0.01, 0.06, 0.99, bound)
    ready_made = stepadapt.pq_momentum(0.01, 0.06, 0.99, max_curvature=bound)
    log = assert_follows(NOISY, ready_made, reference)
    assert log["held"][-1] == np.sum(np.diff(reference[1]) == 0) > 0
    assert_follows(NOISY, optax.chain(stepadapt.momentum(0.99), PQ(0.01, 0.06, bound)), reference)


def test_infinite_beta_is_algorithm_4():
    problem = problems.Quadratic(np.linspace(0.1, 2, 6), noise=0.01, steps=30)
    tx = optax.chain(stepadapt.momentum(0.9), PQ(0.01, np.inf))
    assert_follows(problem, tx, thesis.momentum_pq(problem, 0.01, np.inf, 0.9), rtol=1e-6)


def test_weighted_quadratic_is_the_least_squares_fit():
    model = models.WeightedQuadratic(value_noise=0.02, slope_noise=0.5)
    tx = stepadapt.adapt(stepadapt.momentum(0.9), stepadapt.scale_by_proximal(model, 0.01, 0.06))
    assert_follows(NOISY, tx, thesis.momentum_weighted(NOISY, 0.01, 0.06, 0.9, 0.02, 0.5))


@pytest.mark.parametrize("multiplicative", [False, True])
@pytest.mark.parametrize(
    ("direction", "reference"),
    [
        (optax.sgd(1.0), baydin.sgd),
        (optax.sgd(1.0, 0.9, nesterov=True), baydin.nesterov),
        (optax.adam(1.0), baydin.adam),
    ],
)
def test_hd_follows_baydin(direction, reference, multiplicative):
    beta = 0.02 if multiplicative else 2e-5
    tx = stepadapt.adapt(direction, HD(0.01, beta, multiplicative=multiplicative))
    expected = baydin.hypergradient_descent(NOISY, reference(), 0.01, beta, multiplicative)
    assert_follows(NOISY, tx, expected, rtol=1e-6)


def test_hd_goes_negative_only_when_told_to():
    problem = problems.Quadratic([1.0, 2.0], noise=0.5, steps=40)
    reference = thesis.momentum_hd(problem, 0.01, 0.5, 0.5)
    assert min(reference[1]) < 0
    printed = optax.chain(stepadapt.momentum(0.5), HD(0.01, 0.5, keep_positive=False))
    assert_follows(problem, printed, reference)
    assert problem.train(stepadapt.hd_momentum(0.01, 0.5, 0.5))[2]["step_size"].min() > 0


@pytest.mark.parametrize("schedule", [None, 0.25])
def test_algorithm_4_finds_the_line_minimum(schedule):
    problem = problems.Quadratic([0.5, 1.0, 7.0], steps=2)
    g = problem.gradient(problem.start, 0)
    log = problem.train(optax.chain(optax.sgd(1.0), PQ(0.003, np.inf, schedule=schedule)))[2]
    assert log["alpha"][1] == pytest.approx(g @ g / (g @ problem.hessian @ g))
    assert log["curvature"][1] == pytest.approx(g @ problem.hessian @ g)


def test_pq_tends_to_hd_as_beta_vanishes():
    problem = problems.Quadratic([0.5, 1.0, 7.0], steps=2)

    def compute_relative_difference(beta):
        pq, hd = (
            problem.train(optax.chain(optax.sgd(1.0), rule(0.01, beta)))[2]["alpha"][1] - 0.01
            for rule in (PQ, HD)
        )
        return float(abs(pq / hd - 1))

    assert compute_relative_difference(1e-8) < 1e-5
    assert compute_relative_difference(1e-8) == pytest.approx(
        compute_relative_difference(1e-6) / 100, rel=0.01
    )


def test_state_shows_alpha_g_old_and_v():
    g = jnp.array([1.0, -2.0])
    tx = optax.chain(optax.trace(0.9), PQ(0.1, 0.06))
    state = tx.update(g, tx.init(g), grad=g)[1][-1]
    assert state.alpha == 0.1
    np.testing.assert_array_equal(state.g_old, g)
    np.testing.assert_array_equal(state.v, -g)
    assert stepadapt.pq_momentum().init(g)[-1].g_old is None
    assert HD().init(g).g_old is None


@pytest.mark.parametrize("rule", [HD, PQ])
def test_a_decaying_schedule_is_not_undone(rule):
    problem = problems.Quadratic(np.geomspace(1e-3, 1, 20), steps=200)
    schedule = optax.linear_schedule(1.0, 0.0, 200)
    log = problem.train(stepadapt.adapt(optax.sgd(1.0), rule(schedule=schedule)))[2]
    assert np.ptp(log["alpha"][101:]) == 0
    assert log["step_size"][-1] < 0.02 * log["step_size"][100]


@pytest.mark.parametrize("direction", ["nesterov", "adam"])
@pytest.mark.parametrize("form", ["hd", "multiplicative", "pq", "framework"])
def test_the_defaults_follow_their_reference(form, direction):
    problem = problems.Quadratic(np.linspace(0.1, 2, 6), noise=0.1, steps=600)
    problem.noise[350:] *= 30  # so that the ceiling acts, and then the floor
    rule = {
        "hd": HD(),
        "multiplicative": HD(multiplicative=True),
        "pq": PQ(),
        "framework": stepadapt.scale_by_proximal(models.Quadratic()),
    }[form]
    ours = optax.adam(1.0) if direction == "adam" else optax.sgd(1.0, 0.9, nesterov=True)
    expected = scale_invariant.train(
        problem, getattr(baydin, direction)(), form in ("pq", "framework"), form == "multiplicative"
    )
    assert_follows(problem, stepadapt.adapt(ours, rule), expected, rtol=1e-5)


def test_pq_computes_from_the_alpha_g_old_and_v_in_its_state():
    rule, g = PQ(0.1, 2.0, downhill=True), jnp.array([1.0, 0.0])
    state = rule.update(-g, rule.init(g), grad=g)[1]
    state = state._replace(alpha=0.5, g_old=3 * g, v=-2 * g)
    # f'(0) = −6, f'(α) = −2 and c = 8.
    assert rule.update(-g, state, grad=g)[1].alpha == pytest.approx((0.5 / 2 + 6) / (8 + 1 / 2))


@pytest.mark.parametrize("beta", [None, 0.05])
def test_multiplicative_pq_is_the_framework_with_the_quadratic_model(beta):
    def train(factory, *model, multiplicative=True):
        rule = factory(*model, 0.01, beta, multiplicative=multiplicative)
        return problems.train(stepadapt.adapt(optax.sgd(1.0), rule), problems.start(), 30)[2][
            "alpha"
        ]

    np.testing.assert_allclose(
        train(PQ), train(stepadapt.scale_by_proximal, models.Quadratic()), 1e-4
    )
    assert not np.allclose(train(PQ), train(PQ, multiplicative=False), 1e-2)
