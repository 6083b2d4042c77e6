"""Optax's conventions, its wrappers and JAX's transformations."""

import inspect

import chex
import jax
import jax.export  # older JAX does not load it with `jax`
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import stepadapt
from tests import problems
from tests.contract import table


def first_batch(params):
    return problems.regression(params, 0)


def few_steps(tx, steps=25):
    return problems.train(tx, problems.start(), steps)


@table.each_driver
def test_every_chex_variant_agrees(name):
    tx = table.make(name)
    params, state, _ = few_steps(tx, 3)
    results = []

    class Variants(chex.TestCase):
        @chex.variants(with_jit=True, without_jit=True, with_device=True, without_device=True)
        def test(self):
            step = self.variant(lambda params, state: problems.step(tx, params, state, first_batch))
            results.append(step(params, state))

    for method in dir(Variants):
        if method.startswith("test_"):
            getattr(Variants(method), method)()
    assert len(results) == 4
    chex.assert_trees_all_close(*results, rtol=1e-3, atol=1e-6)


@table.among(["pq_momentum", "auto", "users_own"])
def test_compiles_once_and_takes_donated_buffers_straight_after_init(name):
    tx, traces = table.make(name), []

    def step(params, state):
        traces.append(None)
        return problems.step(tx, params, state, first_batch)

    step, params = jax.jit(step, donate_argnums=(0, 1)), problems.start()
    state, logged = tx.init(params), []
    for _ in range(3):
        params, state = step(params, state)
        logged.append((stepadapt.step_size(state), stepadapt.diagnostics(state)))
    assert len(traces) == 1
    assert [int(log["steps"]) for _, log in logged] == [1, 2, 3]
    assert all(size == log["step_size"] for size, log in logged)


@table.each_rule
def test_extra_arguments(name):
    rule, g = table.factory(name)(), problems.start()
    assert isinstance(rule, optax.GradientTransformationExtraArgs)
    extra = {"grad": g, "value": 1.0, "value_fn": first_batch}
    updates, _ = jax.eval_shape(lambda: rule.update(g, rule.init(g), g, unknown="text", **extra))
    chex.assert_trees_all_equal_shapes(updates, g)
    with pytest.raises(TypeError, match=r"needs `grad=`.*grad=grads"):
        rule.update(g, rule.init(g), g)
    if name in table.NEED_VALUES:
        with pytest.raises(TypeError, match=r"needs `value=`.*value=loss"):
            rule.update(g, rule.init(g), g, grad=g)


@table.each_rule
@pytest.mark.parametrize(
    ("uphill", "downhill"),
    [(optax.trace(0.9), optax.sgd(1.0, 0.9)), (optax.scale_by_adam(), optax.adam(1.0))],
    ids=["momentum", "adam"],
)
def test_descends_behind_a_direction_of_either_sign(name, uphill, downhill):
    params, expected = (
        few_steps(optax.chain(direction, table.factory(name)()), 100)[0]
        for direction in (uphill, downhill)
    )
    chex.assert_trees_all_close(params, expected, rtol=1e-4, atol=1e-5)
    assert first_batch(params) < first_batch(problems.start())


@table.each_driver_rule
@pytest.mark.parametrize("factor", [-1.0, -0.5])
def test_descends_when_a_later_transformation_negates_the_updates(name, factor):
    tx = optax.chain(optax.scale_by_adam(), table.factory(name)(), optax.scale(factor))
    assert first_batch(few_steps(tx, table.STEPS)[0]) < problems.SOLVED


def test_only_the_first_step_of_the_negated_idiom_ascends():
    tx = optax.chain(optax.scale_by_adam(), stepadapt.scale_by_hypergradient(0.01), optax.scale(-1))

    def body(carry, _):
        carry = problems.step(tx, *carry, lambda x: jnp.sum(x**2))
        return carry, jnp.sum(carry[0] ** 2)

    x = jnp.array([1.0, -2.0, 1.0])
    losses = jax.lax.scan(body, (x, tx.init(x)), length=20)[1]
    assert (np.diff(losses) < 0).all()


def test_a_projection_is_not_mistaken_for_a_negation():
    tx = optax.chain(optax.scale_by_adam(), stepadapt.scale_by_hypergradient(0.01))

    def body(carry, _):
        x, state = problems.step(tx, *carry, lambda x: jnp.sum((x - target) ** 2))
        return (jnp.maximum(x, 0), state), state[-1].driver.output_sign.sign

    x, target = jnp.zeros(3), jnp.array([1.0, -1.0, -1.0])
    (x, _), signs = jax.lax.scan(body, (x, tx.init(x)), length=200)
    assert signs.min() >= 0
    np.testing.assert_allclose(x, [1, 0, 0], atol=0.05)


@pytest.mark.parametrize("mask", [False, {"b": False, "w": False}])
def test_fully_masked_weight_decay_does_not_cap_the_step_size(mask):
    tx, g = stepadapt.pq_momentum(5.0, weight_decay=1.0, mask=mask), problems.start()
    assert stepadapt.step_size(jax.jit(tx.update)(g, tx.init(g), g)[1]) == 5


@table.each_driver_rule
def test_the_sign_can_be_pinned(name):
    rule, g = table.factory(name)(downhill=False), problems.start()
    downhill = optax.tree.scale(-1, g)
    extra = {"grad": g, "value": 1.0, "value_fn": lambda params: 1.0}
    updates, _ = jax.jit(lambda: rule.update(downhill, rule.init(g), g, **extra))()
    assert optax.tree.vdot(updates, g) > 0


@table.among(["proximal_quadratic", "expected_descent", "barzilai_borwein", "auto"])
def test_step_size_is_what_was_applied_within_its_bounds_and_schedule(name):
    schedule = optax.linear_schedule(0.0, 1.0, 10)
    tx = table.make(name, min_step_size=0.02, max_step_size=0.03, schedule=schedule)
    params, state, log = few_steps(tx, 60)
    assert np.float32(0.02) <= log["alpha"].min() <= log["alpha"].max() <= np.float32(0.03)
    np.testing.assert_allclose(log["step_size"], log["alpha"] * schedule(np.arange(60)), rtol=1e-6)
    assert first_batch(params) < first_batch(problems.start())
    if name in table.RULES:
        moved, state = jax.jit(lambda p, s: problems.step(tx, p, s, first_batch))(params, state)
        expected = -stepadapt.step_size(state) * jax.grad(first_batch)(params)["w"]
        np.testing.assert_allclose(moved["w"] - params["w"], expected, atol=1e-6)


@table.each_driver
def test_weight_decay_and_mask_mean_what_they_do_in_adamw(name):
    def step(**options):
        tx = table.make(name, min_step_size=0.1, max_step_size=0.1, schedule=0.5, **options)
        return jax.jit(lambda p: problems.step(tx, p, tx.init(p), first_batch)[0])(params)

    params = problems.start() | {"b": jnp.ones(4)}
    plain = step(weight_decay=0.0)
    decayed = step(weight_decay=0.2, mask=lambda p: jax.tree.map(lambda x: x.ndim > 1, p))
    np.testing.assert_allclose(decayed["w"], plain["w"] - 0.05 * 0.2 * params["w"], atol=1e-6)
    np.testing.assert_allclose(decayed["b"], plain["b"])


@table.each_ready_made
def test_inject_hyperparams(name):
    injected = optax.inject_hyperparams(table.factory(name))(max_step_size=10.0)
    _, state, log = few_steps(table.complete(name, injected))
    np.testing.assert_allclose(log["step_size"], few_steps(table.make(name))[2]["step_size"], 0.01)
    assert optax.tree.get(state, "alpha") == log["alpha"][-1]
    for argument in inspect.signature(table.factory(name)).parameters:
        assert len(optax.tree.get_all_with_path(state, argument)) <= 1

    def update(params):
        tx = table.complete(name, injected)
        return problems.step(tx, params, tx.init(params), first_batch)[1]

    narrow = jax.eval_shape(update, problems.start(jnp.bfloat16))
    assert optax.tree.get(narrow, "alpha").dtype == jnp.float32


@table.each_driver
def test_inside_clipping_accumulation_and_apply_if_finite(name):
    clipped = optax.chain(optax.clip_by_global_norm(100.0), table.make(name))
    steps = optax.MultiSteps(clipped, 2)
    tx = optax.apply_if_finite(optax.GradientTransformationExtraArgs(steps.init, steps.update), 3)
    params = problems.train(tx, problems.start(), 50, lambda p, t: problems.regression(p, t // 2))[
        0
    ]
    chex.assert_trees_all_close(params, few_steps(table.make(name))[0], rtol=1e-3, atol=1e-4)


@table.each_driver
def test_multi_steps_with_skip_not_finite_loses_only_a_non_finite_micro_batch(name):
    tx = optax.MultiSteps(table.make(name), 2, should_skip_update_fn=optax.skip_not_finite)

    @jax.jit
    def run(batches, factors):
        def body(carry, each):
            grads = optax.tree.scale(each[1], jax.grad(problems.regression)(carry[0], each[0]))
            updates, state = tx.update(grads, carry[1], carry[0])
            return (optax.apply_updates(carry[0], updates), state), None

        params = problems.start()
        return jax.lax.scan(body, (params, tx.init(params)), (batches, factors))[0]

    batches, factors = np.arange(41), np.append(np.ones(40, np.float32), np.float32(np.inf))
    order = np.insert(batches[:-1], 15, 40)
    params, state = run(batches[order], factors[order])
    chex.assert_trees_all_equal(params, run(batches, factors)[0])
    assert stepadapt.diagnostics(state)["steps"] == 20
    assert first_batch(params) < first_batch(problems.start())


@table.each_ready_made
def test_vmap_runs_a_sweep(name):
    parameters = inspect.signature(table.factory(name)).parameters
    sweep = {"init_step_size": [1e-3, 1e-2], "beta": [1e-3, 1e-2], "max_step_size": [1e-3, 1.0]}
    sweep = {key: jnp.array(values) for key, values in sweep.items() if key in parameters}
    swept = jax.jit(jax.vmap(lambda options: few_steps(table.make(name, **options))[2]["alpha"]))
    alphas = swept(sweep)
    alone = few_steps(table.make(name, **{key: float(x[1]) for key, x in sweep.items()}))
    np.testing.assert_allclose(alphas[1], alone[2]["alpha"], rtol=0.01)
    assert not np.allclose(alphas[0], alphas[1])


@table.each_ready_made
def test_the_gradient_through_training_is_finite(name):
    def final_loss(params):
        return first_batch(problems.train(table.make(name), params, 25)[0])

    grads = jax.jit(jax.grad(final_loss))(problems.start())
    chex.assert_tree_all_finite(grads)
    assert optax.tree.norm(grads) > 0


@table.each_driver
@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_lowers_for_accelerators_with_no_host_round_trip(name, platform):
    tx, params = table.make(name), problems.start()
    step = jax.jit(lambda params, state: problems.step(tx, params, state, first_batch))
    exported = jax.export.export(step, platforms=[platform])(
        params, jax.eval_shape(tx.init, params)
    )
    assert "callback" not in exported.mlir_module()
