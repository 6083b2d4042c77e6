"""The adaptive weight decay, with and without `observe_validation`."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax.training.train_state import TrainState
from jax import random
from jax.sharding import PartitionSpec as P

import stepadapt
from tests import problems
from tests.contract import sharded
from tests.rules.test_workloads import TEACHER, compute_error, create_mlp, forward


def get_decay(state):
    return float(stepadapt.diagnostics(state)["own_decay"])


@pytest.fixture(scope="module")
def trained():
    """The parameters, their state, and the validation gradient of ½‖θ − mean(θ₀)‖²."""
    params, state, _ = problems.train(stepadapt.auto(), problems.start(), 20)
    return params, state, jax.tree.map(lambda x: x - problems.W.mean(), params)


def test_validation_lowers_the_test_loss_of_an_overfitting_network():
    x = random.normal(random.key(1), (512, 12))
    y = forward(TEACHER, x) + random.normal(random.key(2), (512, 4))
    tx, initial = stepadapt.auto(800), create_mlp(0, (12, 64, 4))

    def compute_grads(params, rows):
        return jax.grad(lambda p: jnp.mean((forward(p, x[rows]) - y[rows]) ** 2))(params)

    @jax.jit
    def compute_test_loss(interval, use_whole_split):
        def observe(state, params, key):
            batch = 256 + random.randint(key, (32,), 0, 256)
            rows = jnp.where(use_whole_split, jnp.arange(256, 512), jnp.tile(batch, 8))
            return stepadapt.observe_validation(state, compute_grads(params, rows), params)

        def step(t, carry):
            params, state = carry
            train_key, key = random.split(random.key(t))
            grads = compute_grads(params, random.randint(train_key, (16,), 0, 256))
            updates, state = tx.update(grads, state, params)
            params, is_due = optax.apply_updates(params, updates), (t + 1) % interval == 0
            return params, jax.lax.cond(is_due, observe, lambda s, *_: s, state, params, key)

        return compute_error(jax.lax.fori_loop(0, 800, step, (initial, tx.init(initial)))[0])

    without_validation = compute_test_loss(10**6, False)
    assert compute_test_loss(10, False) < 0.8 * without_validation
    assert compute_test_loss(16, True) < 0.8 * without_validation  # an epoch is 16 steps


def test_the_decay_falls_again_when_larger_weights_are_better(trained):
    params, state, grads = trained
    raised = stepadapt.observe_validation(state, grads, params)
    params, later, _ = problems.train(stepadapt.auto(), params, 10, state=raised, first=20)
    lowered = stepadapt.observe_validation(later, optax.tree.scale(-1, grads), params)
    assert get_decay(raised) > 2 * get_decay(state)
    assert get_decay(lowered) < 0.6 * get_decay(later)


def test_without_validation_a_raised_decay_falls_again_on_fresh_batches():
    def loss(params, t):
        return compute_error(params, TEACHER, random.key(t), 32, 1.0)

    tx, params = stepadapt.auto(), create_mlp(0)
    state = tx.init(params)
    decay = state.rule_state.decay
    decay = decay._replace(log_strength=decay.log_strength + 2.5)
    state = state._replace(rule_state=state.rule_state._replace(decay=decay))
    state = problems.train(tx, params, 1500, loss, state=state)[1]
    assert state.rule_state.decay.log_strength < 1


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_non_finite_validation_gradient_is_ignored(trained, value):
    params, state, grads = trained
    grads = grads | {"w": grads["w"].at[0, 0].set(value)}
    chex.assert_trees_all_equal(stepadapt.observe_validation(state, grads, params), state)


WRAPPERS = {
    "chain": lambda tx: optax.chain(optax.clip_by_global_norm(1.0), tx),
    "partition": lambda tx: optax.partition({"w": tx, "b": optax.sgd(0.1)}, {"w": "w", "b": "b"}),
    "MultiSteps": lambda tx: optax.MultiSteps(tx, 1),
    "inject_hyperparams": lambda _: optax.inject_hyperparams(stepadapt.auto)(pretrained=False),
}


@pytest.mark.parametrize("wrap", WRAPPERS.values(), ids=WRAPPERS)
def test_a_wrapped_optimizer_in_a_train_state(wrap):
    state = TrainState.create(apply_fn=None, params=problems.start(), tx=wrap(stepadapt.auto()))
    state = jax.jit(lambda state: state.apply_gradients(grads=state.params))(state)
    observed = jax.jit(stepadapt.observe_validation)(state.opt_state, state.params, state.params)
    chex.assert_trees_all_equal_shapes_and_dtypes(observed, state.opt_state)
    assert get_decay(observed) > get_decay(state.opt_state)
    averaged = stepadapt.eval_params(observed, state.params)
    assert jnp.linalg.norm(averaged["w"]) > jnp.linalg.norm(state.params["w"])


def test_nnx(nnx):
    model = nnx.Linear(8, 4, rngs=nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, stepadapt.auto(), wrt=nnx.Param)
    update = nnx.jit(lambda model, optimizer: optimizer.update(model, nnx.state(model)))

    @nnx.jit
    def observe(model, optimizer):
        params = nnx.state(model, nnx.Param)
        optimizer.opt_state = stepadapt.observe_validation(optimizer.opt_state, params, params)

    update(model, optimizer)
    before = get_decay(optimizer.opt_state)
    observe(model, optimizer)
    assert get_decay(optimizer.opt_state) > before
    update(model, optimizer)
    assert stepadapt.diagnostics(optimizer.opt_state)["steps"] == 2


def test_equinox():
    eqx = pytest.importorskip("equinox")
    model, tx = eqx.nn.MLP(8, 4, 8, 1, key=random.key(0)), stepadapt.auto()
    params = eqx.filter(model, eqx.is_array)
    state = eqx.filter_jit(tx.update)(params, tx.init(params), params)[1]
    observed = eqx.filter_jit(stepadapt.observe_validation)(state, params, model)
    assert get_decay(observed) > get_decay(state)
    assert stepadapt.eval_params(observed, model)(jnp.ones(8)).shape == (4,)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.complex64])
def test_other_dtypes_and_an_integer_leaf_under_strict_promotion(dtype, strict):
    params, tx = problems.start(dtype) | {"index": jnp.arange(6).reshape(2, 3)}, stepadapt.auto()
    grads = params | {"index": np.zeros((2, 3), jax.dtypes.float0)}
    state = jax.jit(tx.update)(grads, tx.init(params), params)[1]
    observed = jax.jit(stepadapt.observe_validation)(state, grads, params)
    assert get_decay(observed) > get_decay(state)
    chex.assert_trees_all_equal_shapes_and_dtypes(stepadapt.eval_params(observed, params), params)


@pytest.mark.several_devices
@pytest.mark.parametrize("use_shard_map", [False, True], ids=["jit", "shard_map"])
def test_sharded_parameters_are_not_gathered(trained, use_shard_map):
    params, state, grads = trained
    expected = stepadapt.observe_validation(state, grads, params).rule_state.decay
    specs, mesh = (sharded.state_specs(state), sharded.SPECS, sharded.SPECS), sharded.mesh()
    arguments = sharded.place((state, grads, params), specs, mesh)

    def observe(*arguments):
        return stepadapt.observe_validation(*arguments).rule_state.decay

    if use_shard_map:
        observe = jax.shard_map(observe, mesh=mesh, in_specs=specs, out_specs=P())
    compiled = jax.jit(observe).lower(*arguments).compile()
    assert "all-gather" not in compiled.as_text()
    chex.assert_trees_all_close(*jax.device_get((compiled(*arguments), expected)), rtol=1e-5)


@pytest.mark.parametrize("tx", [stepadapt.auto(weight_decay=0.1), optax.adam(1e-3)])
def test_a_state_without_an_adaptive_decay_is_rejected(tx):
    params = problems.start()
    with pytest.raises(ValueError, match="built without `weight_decay`"):
        stepadapt.observe_validation(jax.eval_shape(tx.init, params), params, params)


def test_a_mismatched_tree_is_rejected(trained):
    params, state, grads = trained
    with pytest.raises(ValueError, match=r"'w' of shape \(8, 4\), which validation_grads lacks"):
        stepadapt.observe_validation(state, grads | {"w": grads["w"].T}, params)
    with pytest.raises(ValueError, match="which params lacks"):
        stepadapt.observe_validation(state, grads, {"params": params})
