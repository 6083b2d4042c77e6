import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import stepadapt
from stepadapt.rules.horizon import Constants
from tests import problems
from tests.references import baydin, horizon

DIRECTIONS = {"default": None, "adam": optax.adam(1.0), "momentum": optax.sgd(1.0, 0.9)}
each_direction = pytest.mark.parametrize("direction", DIRECTIONS.values(), ids=DIRECTIONS)


@pytest.mark.parametrize("shape", [(6,), (3, 2)], ids=["vector", "matrix"])
def test_follows_the_reference(shape, float64):
    problem = problems.Quadratic(np.linspace(0.1, 2, 6), noise=0.3)
    # These values let the estimate of overfitting change the decay within 200 steps.
    constants = Constants(decay_steps=50.0, max_drift=2.0)
    rule = stepadapt.scale_by_horizon(200, pretrained=False, constants=constants)
    tx, initial = optax.chain(optax.adam(1.0), rule), jnp.asarray(problem.start).reshape(shape)
    params, _, log = problems.train(tx, initial, 200, lambda x, t: problem.value(x.ravel(), t))
    expected, step_sizes = horizon.run_horizon(problem, baydin.adam(), constants, len(shape) > 1)
    np.testing.assert_allclose(log["step_size"], step_sizes, rtol=1e-4)
    np.testing.assert_allclose(params.ravel(), expected, rtol=1e-4, atol=1e-4)


def test_keeps_learning_past_total_steps():
    params, state, _ = problems.train(stepadapt.auto(50), problems.start(), 50)
    later, _, after = problems.train(stepadapt.auto(50), params, 500, state=state, first=50)
    assert problems.regression(later, 0) < 0.8 * problems.regression(params, 0)
    np.testing.assert_allclose(after["step_size"], 0.03 * after["alpha"], rtol=1e-6)
    assert after["progress"][-1] == 11


def test_a_run_is_extended_by_a_new_total():
    params, state, log = problems.train(stepadapt.auto(40), problems.start(), 40)
    later, _, more = problems.train(stepadapt.auto(400), params, 360, state=state, first=40)
    assert more["step_size"][0] > 10 * log["step_size"][-1]
    assert more["step_size"][-1] < 0.01 * more["step_size"].max()
    assert problems.regression(later, 0) < 0.004


@each_direction
def test_from_an_all_zero_start(direction):
    zeros = optax.tree.zeros_like(problems.start())
    assert (
        problems.regression(problems.train(stepadapt.auto(300, direction), zeros, 300)[0], 0)
        < 0.004
    )


@each_direction
def test_a_trained_model_with_large_weights_still_improves(direction):
    """The prior, from weights of size 30, is hundreds of times too high for this problem."""

    def loss(params, t):
        return problems.regression(jax.tree.map(lambda x: x - 30, params), t)

    trained = problems.train(stepadapt.auto(300), problems.start(), 300)[0]
    start = jax.tree.map(lambda x: x + 30.01, trained)
    params = problems.train(stepadapt.auto(1000, direction), start, 1000, loss)[0]
    assert loss(params, 0) < loss(start, 0)


@each_direction
def test_strong_weight_decay_does_not_diverge(direction):
    tx = stepadapt.auto(600, direction, weight_decay=1.0)
    params = problems.train(tx, problems.start(), 600)[0]
    assert problems.regression(params, 0) < 0.6 * problems.regression(problems.start(), 0)


@each_direction
def test_a_loss_without_a_minimum_gives_bounded_steps(direction):
    def loss(params, t):
        return jnp.mean(jax.nn.softplus(-params["w"]))

    params, _, log = problems.train(
        stepadapt.auto(2000, direction), {"w": jnp.zeros((4, 4))}, 2000, loss
    )
    assert loss(params, 0) < 1e-3
    assert log["update_rms"].max() < 3


@pytest.mark.parametrize("total_steps", [1, 3, 20])
def test_very_short_runs_descend(total_steps):
    params = problems.train(stepadapt.auto(total_steps), problems.start(), total_steps)[0]
    assert problems.regression(params, 0) < problems.regression(problems.start(), 0)


def test_a_schedule_replaces_the_final_decay():
    log = problems.train(stepadapt.auto(20, schedule=lambda t: 0.5), problems.start(), 30)[2]
    np.testing.assert_allclose(log["step_size"], 0.5 * log["alpha"])
