"""The dtypes and trees that real programs have."""

import collections

import chex
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import stepadapt
from tests import problems
from tests.contract import table


def assert_trains(tx, params, loss=problems.regression, below=problems.SOLVED):
    params, state, log = problems.train(tx, params, table.STEPS, loss)
    assert loss(params, 0) < below
    return params, state, log


def one_update(tx, params, grads):
    extra = {"value": jnp.float32(1), "value_fn": lambda params: jnp.float32(1)}
    return jax.eval_shape(lambda p, g: tx.update(g, tx.init(p), p, **extra), params, grads)


@table.each
def test_bfloat16_parameters_train(name, strict):
    _, _, log = assert_trains(table.make(name), problems.start(jnp.bfloat16), below=0.05)
    assert {value.dtype.name for value in log.values()} == {"float32", "int32"}


@table.each
@pytest.mark.parametrize("dtypes", ["float16 float16", "bfloat16 float32", "float32 bfloat16"])
def test_updates_keep_the_gradients_dtype_and_the_state_its_own(name, dtypes):
    tx, (params, grads) = table.make(name), map(problems.start, dtypes.split())
    updates, state = one_update(tx, params, grads)
    chex.assert_trees_all_equal_shapes_and_dtypes(updates, grads)
    chex.assert_trees_all_equal_shapes_and_dtypes(state, jax.eval_shape(tx.init, params))


@table.each
@pytest.mark.parametrize("dtype", [jnp.float32, jnp.float64])
def test_scalars_follow_the_parameters_when_float64_is_on(name, dtype, float64, strict):
    updates, state = one_update(table.make(name), problems.start(dtype), problems.start(dtype))
    assert updates["w"].dtype == state[-1].alpha.dtype == dtype


@table.each
def test_complex_parameters_train(name):
    tx, target = table.make(name), jnp.array([[1 + 1j, -1j], [0.5, 0.3 - 1j]])

    def loss(z):
        return jnp.sum((z - target).real ** 2 + 3 * (z - target).imag ** 2)

    def body(carry, _):
        z, state = carry
        g = jax.grad(loss)(z).conj()
        updates, state = tx.update(g, state, z, value=loss(z), value_fn=loss)
        return (z + updates, state), None

    z = jnp.full((2, 2), 0.5 - 0.5j)
    assert loss(jax.lax.scan(body, (z, tx.init(z)), length=table.STEPS)[0][0]) < 0.01


@table.each_ready_made
def test_constants_and_integer_leaves_change_nothing(name):
    extras = {"table": jnp.full((50, 50), 1e3), "index": jnp.array([2**30 + 1]), "none": None}
    with jax.default_matmul_precision("highest"):  # a GPU's rounding would part the two runs
        _, _, plain = problems.train(table.make(name), problems.start(), 60)
        params, _, log = problems.train(table.make(name), problems.start() | extras, 60)
    np.testing.assert_allclose(log["step_size"], plain["step_size"], rtol=1e-3)
    chex.assert_trees_all_equal({key: params[key] for key in extras}, extras)


@table.each_driver_rule
def test_a_layer_that_the_direction_freezes_changes_nothing(name):
    def loss(params, t):
        return problems.regression(params, t) + 0.1 * jnp.sum(params.get("frozen", 0.0))

    def alphas(params):
        labels = {key: "frozen" if key == "frozen" else "trained" for key in params}
        parts = {"trained": optax.sgd(1.0), "frozen": optax.set_to_zero()}
        tx = stepadapt.adapt(optax.partition(parts, labels), table.factory(name)())
        return problems.train(tx, params, 30, loss)[2]["alpha"]

    frozen = {"frozen": jnp.array([100.0, -100.0])}
    np.testing.assert_allclose(
        alphas(problems.start() | frozen), alphas(problems.start()), rtol=0.02
    )


@table.among(["proximal_quadratic", "pq_momentum", "horizon", "auto"])
def test_masked_and_partitioned_trees(name):
    is_rule = name in table.RULES
    part = optax.chain(optax.sgd(1.0), table.factory(name)()) if is_rule else table.make(name)
    tx = optax.partition({"w": part, "b": optax.sgd(0.1), "empty": part}, {"w": "w", "b": "b"})
    _, _, log = assert_trains(tx, problems.start())
    assert (
        log[next(key for key in log if "/w/" in key and key.endswith("steps"))][-1] == table.STEPS
    )


@table.each_gradient_only
def test_equinox_models_train_with_or_without_parameters(name):
    model, tx = eqx.nn.MLP(8, 4, 16, 1, key=jax.random.key(0)), table.make(name)

    def loss(model):
        return jnp.mean((jax.vmap(model)(problems.X[0]) - problems.Y[0]) ** 2)

    @eqx.filter_jit
    def step(model, state):
        updates, state = tx.update(eqx.filter_grad(loss)(model), state)
        return eqx.apply_updates(model, updates), state

    trained, state = model, tx.init(eqx.filter(model, eqx.is_array))
    for _ in range(table.STEPS):
        trained, state = step(trained, state)
    assert loss(trained) < 0.1 * loss(model)
    grads = eqx.filter_grad(loss)(model)
    updates, _ = eqx.filter_eval_shape(tx.update, grads, state, model)
    assert jax.tree.structure(updates) == jax.tree.structure(grads)


@table.each_ready_made
def test_weights_loaded_after_init_count(name):
    tx = table.make(name)
    run = jax.jit(lambda state: problems.train(tx, problems.start(), 40, state=state)[0])
    placeholder = jax.tree.map(lambda x: jnp.full_like(x, 50), problems.start())
    chex.assert_trees_all_equal(run(tx.init(placeholder)), run(tx.init(problems.start())))


@table.each
def test_projected_parameters_stay_stable(name):
    tx = table.make(name)

    def body(carry, t):
        params, state = problems.step(tx, *carry, lambda p: problems.regression(p, t))
        return (jax.tree.map(lambda x: x.clip(-0.3, 0.3), params), state), None

    def final_loss(params):
        return np.mean([problems.regression(params, t) for t in range(16)])

    start = problems.start()
    params = jax.lax.scan(body, (start, tx.init(start)), jnp.arange(table.STEPS))[0][0]
    solution = np.linalg.lstsq(problems.X[0], problems.Y[0] - 0.5)[0].astype(np.float32)
    best = {"w": solution.clip(-0.3, 0.3), "b": np.full(4, 0.3, np.float32)}
    assert final_loss(params) < 1.3 * final_loss(best)


@table.each_driver
def test_more_than_two_billion_parameters(name):
    params = {"w": jax.ShapeDtypeStruct((2**16, 2**16 + 8), jnp.bfloat16)}
    assert one_update(table.make(name), params, params)[0]["w"].shape == params["w"].shape


@table.each
def test_init_accepts_shape_dtype_structs(name):
    params = problems.start() | {"index": jnp.arange(3)}
    tx, shapes = table.factory(name)(), jax.eval_shape(lambda: params)
    chex.assert_trees_all_equal_shapes_and_dtypes(tx.init(shapes), jax.eval_shape(tx.init, params))


@pytest.mark.parametrize("library", ["equinox", "nnx"])
def test_a_mask_shaped_like_a_module_is_a_tree(library, nnx):
    if library == "equinox":
        params = eqx.filter(eqx.nn.MLP(2, 2, 2, 1, key=jax.random.key(0)), eqx.is_array)
    else:
        params = nnx.Linear(2, 2, bias_init=jax.nn.initializers.ones, rngs=nnx.Rngs(0))
    options = {"weight_decay": 0.1, "mask": jax.tree.map(lambda x: x.ndim > 1, params)}
    updates, expected = (
        jax.jit(tx.update)(optax.tree.zeros_like(params), tx.init(params), params)[0]
        for tx in (stepadapt.pq_momentum(0.5, **options), optax.adamw(0.5, **options))
    )
    chex.assert_trees_all_close(jax.tree.leaves(updates), jax.tree.leaves(expected))


def test_tree_map_params_with_named_tuple_parameters_and_a_tree_mask():
    params = collections.namedtuple("Params", "w b")(**problems.start())
    tx = table.make("users_own", weight_decay=0.1, mask=params._make([True, False]))
    state = optax.tree_map_params(tx, jnp.ones_like, tx.init(params))
    chex.assert_trees_all_equal(state[-1].inner, optax.tree.ones_like(params))


@table.each
def test_tree_map_params_finds_the_copies_of_the_parameters(name):
    tx = table.make(name)
    state = tx.init(problems.start())
    marked = optax.tree_map_params(
        tx, lambda x: "copy", state, transform_non_params=lambda x: x,
        is_leaf=lambda x: isinstance(x, optax.MaskedNode),
    )  # fmt: skip
    shapes = {jnp.shape(x) for x in jax.tree.leaves(marked) if not isinstance(x, str)}
    assert not shapes & {(8, 4), (4,)}


@pytest.mark.parametrize(
    ("name", "copies"),
    {
        "auto": 4,  # the average is kept with `total_steps` too
        "hd_momentum": 2,
        "pq_momentum": 2,
        "bb_momentum": 4,
        "expected_descent_sgd": 1,
    }.items(),
)
def test_copies_of_the_parameters_in_the_state(name, copies):
    state = jax.eval_shape(table.make(name).init, jnp.ones((500, 400)))
    size = sum(leaf.size for leaf in jax.tree.leaves(state))
    assert size / 200_000 == pytest.approx(copies, abs=0.01)
