import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import stepadapt
from tests import problems
from tests.references import assert_follows, koehne

pytestmark = pytest.mark.usefixtures("float64")

RULE = stepadapt.scale_by_expected_descent


@pytest.mark.parametrize("variance_from", ["gradient", "loss"])
@pytest.mark.parametrize("weights", [1.0, np.linspace(0.5, 2, 6)], ids=["plain", "preconditioned"])
def test_follows_the_reference(variance_from, weights):
    problem = problems.Quadratic(np.linspace(0.1, 2, 6), noise=0.1, steps=60)
    direction = optax.stateless(lambda g, params: weights * g)
    rule = RULE(0.05, variance_from=variance_from, max_growth=None, backtrack=False)
    reference = koehne.expected_descent(problem, 0.05, variance_from, weights)
    assert_follows(problem, stepadapt.adapt(direction, rule), reference, rtol=1e-5)


def log_estimates(variance_from):
    """At a fixed small step on `3·I`, where the gradient's variance is 50 · 0.2² = 2."""
    problem = problems.Quadratic(np.full(50, 3.0), noise=0.2, steps=4000)
    problem.start *= 0.01
    rule = RULE(0.01, variance_from=variance_from, min_step_size=0.01, max_step_size=0.01)
    return problem.train(stepadapt.adapt(optax.sgd(1.0), rule))[2]


def test_estimates_find_l_and_v_and_gradients_are_the_less_noisy():
    logs = {source: log_estimates(source) for source in ("gradient", "loss")}
    for log in logs.values():
        np.testing.assert_allclose(log["L"], 3, rtol=1e-6)
        assert log["V"][2000:].mean() == pytest.approx(2, rel=0.06)
    assert logs["gradient"]["V"][2000:].std() < logs["loss"]["V"][2000:].std()


def test_without_noise_it_steps_by_one_over_l():
    problem = problems.Quadratic(np.full(5, 4.0), steps=2)
    x, _, log = problem.train(stepadapt.expected_descent_sgd(0.2))
    assert log["alpha"][1] == pytest.approx(1 / 4)
    np.testing.assert_allclose(x, 0, atol=1e-12)


def test_a_step_that_would_raise_the_loss_is_shortened():
    problem = problems.Quadratic(np.full(5, 4.0), steps=1)
    assert problem.train(stepadapt.expected_descent_sgd(100.0))[2]["alpha"][0] == pytest.approx(
        0.25
    )


def test_grows_out_of_steps_that_rounding_hides():
    tx = stepadapt.expected_descent_sgd(1e-20)
    params = problems.train(tx, problems.start(), 200)[0]
    assert problems.regression(params, 0) < problems.SOLVED


def test_value_fn_gets_the_next_point_and_the_keywords_that_it_names():
    seen, x, tx = [], jnp.ones(3), stepadapt.expected_descent_sgd(0.1)

    def loss(x, batch):
        seen.append(x)
        return batch * jnp.sum(x**2)

    with jax.disable_jit():
        updates, _ = tx.update(2 * x, tx.init(x), x, value=3.0, value_fn=loss, batch=1.0, other=0)
    np.testing.assert_array_equal(seen, [x + updates])


def test_the_floor_follows_the_reference():
    problem = problems.Quadratic(np.geomspace(0.01, 1, 6), noise=0.03, steps=80)
    reference = koehne.expected_descent_with_floor(problem, 0.05)
    assert_follows(problem, stepadapt.expected_descent_sgd(0.05), reference, rtol=1e-5)
    formula_alone = problem.train(stepadapt.expected_descent_sgd(0.05, floor=False))[2]["alpha"]
    assert not np.allclose(formula_alone, reference[1], rtol=0.2)


def compute_network_loss(params, t):
    """A ReLU network that learns a random one, from fresh batches of 16."""
    rng = np.random.default_rng(0)
    x = jax.random.normal(jax.random.key(t), (16, 16))
    labels = jnp.argmax(jnp.tanh(x @ rng.normal(size=(16, 8))) @ rng.normal(size=(8, 5)), axis=1)
    logits = jax.nn.relu(jax.nn.relu((x + 1) @ params[0]) @ params[1]) @ params[2]
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()


def train_network(tx):
    rng = np.random.default_rng(1)
    shapes = [(16, 32), (32, 32), (32, 5)]
    params = [jnp.asarray(rng.normal(size=shape) / shape[0] ** 0.5) for shape in shapes]
    params = problems.train(tx, params, 1500, compute_network_loss)[0]
    return jax.vmap(compute_network_loss, (None, 0))(params, 10**6 + jnp.arange(200)).mean()


@pytest.mark.parametrize("preconditioner", [None, optax.rmsprop(1.0)], ids=["plain", "rmsprop"])
def test_the_floor_trains_a_network_where_the_formula_stalls(preconditioner):
    with_floor, without_floor = (
        train_network(stepadapt.expected_descent_sgd(None, preconditioner, floor=floor))
        for floor in (True, False)
    )
    assert with_floor < 0.8 * without_floor


@pytest.mark.parametrize("offset", [0, 1e6, -1e3, np.nan], ids=str)
def test_the_floor_recedes_at_the_noise_level_despite_an_outlier_loss(offset):
    """Constant SGD at 1/L stays near a loss of 0.02; the offset affects step 300 alone."""
    problem = problems.Quadratic(np.linspace(0.5, 2, 6), noise=0.1, steps=2000)
    x, _, log = problems.train(
        stepadapt.expected_descent_sgd(),
        jnp.asarray(problem.start),
        2000,
        lambda x, t: problem.value(x, t) + jnp.where(t == 300, offset, 0),
    )
    assert log["alpha"][1000:].mean() < 0.03
    assert x @ problem.hessian @ x / 2 < 1e-3
