"""What `auto` infers from the initial weights, and what it must not depend on."""

import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import stepadapt
from stepadapt.rules import prior
from tests import problems

SHAPE = (64, 96)
INITIALIZERS = {
    "normal": lambda rng: rng.normal(size=SHAPE),
    "uniform": lambda rng: rng.uniform(0, 1, SHAPE),
    "constant": lambda rng: np.ones(SHAPE),
    "sparse": lambda rng: rng.normal(size=SHAPE) * (rng.random(SHAPE) < 0.1),
    "row-scaled": lambda rng: rng.normal(size=SHAPE) * rng.lognormal(0, 0.5, (SHAPE[0], 1)),
    "orthogonal": lambda rng: np.linalg.qr(rng.normal(size=SHAPE[::-1]))[0].T,
}


def create_trained_matrix(rng):
    """A random matrix plus a low-rank term, as training adds."""
    return rng.normal(size=SHAPE) + 0.5 * rng.normal(size=(64, 2)) @ rng.normal(size=(2, 96))


def create_model(initialize_body, seed=0):
    rng = np.random.default_rng(seed)
    params = {"body": initialize_body(rng), "frozen": np.zeros((128, 192))}
    params |= {"head": rng.normal(size=(96, 10)), "down": rng.normal(size=(64, 4))}
    return jax.tree.map(lambda x: np.float32(0.1 * x), params | {"up": np.zeros((4, 96))})


@functools.partial(jax.jit, static_argnames="pretrained")
def infer_priors(params, pretrained=None):
    """Whether the model counts as pretrained, and each leaf's first step size."""
    tx, grads = stepadapt.auto(pretrained=pretrained), jax.tree.map(jnp.ones_like, params)
    state = tx.update(grads | {"frozen": 0 * grads["frozen"]}, tx.init(params), params)[1]
    return stepadapt.diagnostics(state)["pretrained"], stepadapt.step_sizes(state, params)


@pytest.mark.parametrize("initialize", INITIALIZERS.values(), ids=INITIALIZERS)
def test_an_initializer_is_not_inferred_to_be_pretrained(initialize):
    assert not any(infer_priors(create_model(initialize, seed))[0] for seed in range(10))


@pytest.mark.parametrize("pretrained", [None, True])
def test_only_pretrained_leaves_get_a_lower_prior(pretrained):
    params = create_model(create_trained_matrix)
    is_pretrained, actual = infer_priors(params, pretrained)
    is_pretrained_when_disabled, baseline = infer_priors(params, False)
    assert is_pretrained
    assert not is_pretrained_when_disabled
    assert actual["body"] < (0.11 if pretrained else 0.7) * baseline["body"]
    for name in ("head", "down", "up"):
        np.testing.assert_allclose(actual[name], baseline[name], rtol=1e-5)


def test_a_frozen_leaf_does_not_affect_the_inference():
    rng = np.random.default_rng(1)
    trained = np.float32(np.tile(create_trained_matrix(rng), (2, 2)))
    untrained = np.float32(rng.normal(size=trained.shape))
    assert not infer_priors(create_model(INITIALIZERS["normal"]) | {"frozen": trained})[0]
    assert infer_priors(create_model(create_trained_matrix) | {"frozen": untrained})[0]


def test_a_restart_from_saved_weights_still_trains():
    rng = np.random.default_rng(0)
    first, second = (np.float32(0.1 * create_trained_matrix(rng)) for _ in range(2))
    params, _, log = problems.train(
        stepadapt.auto(300), jnp.asarray(first), 300, lambda w, t: jnp.mean((w - second) ** 2)
    )
    assert log["pretrained"][-1]
    assert np.mean((params - second) ** 2) < 0.01 * np.mean((first - second) ** 2)


@pytest.fixture(scope="module")
def expected_params():
    return problems.train(stepadapt.auto(40), problems.start(), 40)[0]


@pytest.mark.parametrize(
    "names", [("lora_a", "exploration"), ("a", "z")], ids=["same order", "reversed"]
)
def test_a_run_does_not_depend_on_names_order_or_unused_leaves(names, expected_params):
    def select(params):
        return {"w": params[names[0]], "b": params[names[1]]}

    unused = {"mask": jnp.tril(jnp.ones((32, 32))), "kernel": jnp.ones((3, 8))}
    initial = dict(zip(names, problems.start().values(), strict=True)) | unused
    params = problems.train(
        stepadapt.auto(40), initial, 40, lambda params, t: problems.regression(select(params), t)
    )[0]
    chex.assert_trees_all_close(select(params), expected_params, atol=1e-4)
    chex.assert_trees_all_equal({name: params[name] for name in unused}, unused)


def test_a_zero_input_column_does_not_change_the_loss(expected_params):
    def loss(params, t):  # the last row of `w` multiplies the zero column
        return problems.regression(params | {"w": params["w"][:-1]}, t)

    initial = problems.start() | {"w": jnp.concatenate([problems.W, problems.W[:1]])}
    params = problems.train(stepadapt.auto(40), initial, 40, loss)[0]
    np.testing.assert_allclose(loss(params, 0), problems.regression(expected_params, 0), rtol=0.25)


def test_padding_leaves_to_one_shape_does_not_change_their_statistics(one_device):
    rng = np.random.default_rng(0)
    leaves = [
        rng.normal(size=shape) + 0.1 for shape in [(9, 40), (3, 3, 8, 16), (50, 30), (7,), ()]
    ]
    leaves += [rng.normal(size=(30, 2)) @ rng.normal(size=(2, 60)), np.array([500, 0.005])]

    def measure(leaves):
        statistics = prior.LeafStatistics(*np.zeros((5, len(leaves)), np.float32))
        return np.array(prior.update_statistics(statistics, leaves, True, ()))

    expected = np.concatenate([measure([x]) for x in leaves], 1)
    np.testing.assert_allclose(measure(leaves), expected, rtol=1e-4)
    assert prior.LeafStatistics(*expected).is_correlated.nonzero()[0].tolist() == [5]
