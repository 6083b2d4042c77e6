"""Gradients that are not finite, huge, zero or rescaled."""

import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

import stepadapt
from tests import problems
from tests.contract import table

pytestmark = pytest.mark.usefixtures("strict")

AT = 120  # the step that goes wrong


@functools.cache
def _runner(name, bare):
    tx = optax.chain(optax.sgd(1.0), table.factory(name)()) if bare else table.make(name)

    @jax.jit
    def run(factors, scales):
        def body(carry, t):
            params, state = carry

            def loss(params):
                return scales[t] * problems.regression(params, t)

            value, grads = jax.value_and_grad(loss)(params)
            grads = optax.tree.scale(factors[t], grads)
            updates, state = tx.update(grads, state, params, grad=grads, value=value, value_fn=loss)
            params = optax.apply_updates(params, updates)
            record = {"loss": problems.regression(params, 0), "updates": updates, "state": state}
            return (params, state), stepadapt.diagnostics(state) | record

        params = problems.start()
        return jax.lax.scan(body, (params, tx.init(params)), jnp.arange(table.STEPS))[1]

    return run


def run(name, where=slice(0), factor=1.0, scale=1.0, bare=False):
    """Trains with the gradients at `where` times `factor`, and the loss times `scale`."""
    factors = np.ones(table.STEPS, np.float32)
    factors[where] = factor
    return jax.device_get(_runner(name, bare)(factors, np.full_like(factors, scale)))


def at(tree, t):
    return jax.tree.map(lambda x: x[t], tree)


def assert_trained(log):
    chex.assert_tree_all_finite(log)
    assert log["alpha"].min() > 0
    assert log["loss"][-1] < problems.SOLVED


@table.each
@pytest.mark.parametrize("factor", [np.nan, np.inf, 1e30], ids=["nan", "inf", "overflow"])
def test_a_non_finite_gradient_costs_one_counted_step(name, factor):
    log = run(name, AT, factor)
    assert_trained(log)
    assert optax.tree.norm(at(log["updates"], AT)) == 0
    chex.assert_trees_all_equal(at(log["state"], AT)[1:], at(log["state"], AT - 1)[1:])
    assert log["skipped"][[AT - 1, AT, -1]].tolist() == [0, 1, 1]


@table.each_driver_rule
def test_a_bare_rule_skips_it_too(name):
    log = run(name, AT, np.nan, bare=True)
    assert_trained(log)
    assert log["skipped"][-1] == 1
    assert np.isnan(run(name, slice(AT, None), np.nan, bare=True)["loss"][-1])


@table.each
def test_endless_non_finite_gradients_surface(name):
    log = run(name, slice(AT, None), np.nan)
    assert np.isfinite(log["loss"][AT + 19])
    assert np.isnan(log["loss"][AT + 20])
    chex.assert_tree_all_finite(log["state"])


@table.each
def test_the_step_size_returns_after_a_spike(name):
    def typical(log):
        return np.exp(np.mean(np.log(log["alpha"][-150:])))

    clean, spiked = run(name), run(name, AT, 1e4)
    chex.assert_tree_all_finite(spiked)
    assert typical(spiked) > typical(clean) / 2
    if name in table.READY_MADE:
        assert typical(spiked) < typical(clean) * 2
        assert_trained(spiked)


@table.each
def test_learns_once_gradients_come(name):
    log = run(name, slice(30), 0.0)
    assert_trained(log)
    assert optax.tree.norm(at(log["updates"], slice(30))) == 0


@table.each
def test_learns_again_after_gradients_vanish(name):
    assert_trained(run(name, slice(60, 160), 0.0))


@table.each
@pytest.mark.parametrize("scale", [2.0**-10, 2.0**10])
def test_defaults_do_not_depend_on_the_loss_scale(name, scale):
    np.testing.assert_allclose(
        run(name, scale=scale)["loss"][:60], run(name)["loss"][:60], rtol=0.01
    )


@table.each
@pytest.mark.parametrize("scale", [1e-6, 1e6])
def test_trains_at_extreme_loss_scales(name, scale):
    assert_trained(run(name, scale=scale))


@table.each_ready_made
@pytest.mark.parametrize("factor", [32.0, 1024.0, 1e6])
@pytest.mark.parametrize("start", [AT + 3, 2 * AT])
def test_a_jump_in_the_loss_scale_costs_little(name, factor, start):
    log = run(name, scale=np.where(np.arange(table.STEPS) < start, 1, factor))
    assert_trained(log)
    assert log["loss"][-20:].mean() < 2 * run(name)["loss"][-20:].mean()


@table.each
def test_the_first_step_is_no_jump(name):
    assert optax.tree.norm(at(run(name)["updates"], 0)) < 0.01 * optax.tree.norm(problems.start())


@table.each
@example(faults={0: 1e-12})
@given(
    st.dictionaries(
        st.integers(0, table.STEPS - 1),
        st.sampled_from([0.0, -1.0, 1e-30, 1e-12, 1e6, 1e15, 1e30, np.inf, np.nan]),
        max_size=8,
    )
)
def test_the_state_stays_finite_and_the_step_size_positive(name, faults):
    log = run(name, list(faults), list(faults.values()))
    chex.assert_tree_all_finite(log["state"])
    assert log["alpha"].min() > 0


def test_a_non_finite_direction_is_skipped_and_counted():
    tx = stepadapt.adapt(optax.adam(1.0, eps=0.0), stepadapt.scale_by_hypergradient(0.1))
    g, update = jnp.array([1.0, 0.0]), jax.jit(tx.update)
    with jax.numpy_dtype_promotion("standard"):  # Optax's Adam fails under strict promotion
        updates, state = update(g, tx.init(g))
        next_updates, _ = update(jnp.ones(2), state)
    assert updates.tolist() == [0, 0]
    assert stepadapt.diagnostics(state)["skipped"] == 1
    chex.assert_trees_all_equal(state[1:], tx.init(g)[1:])
    np.testing.assert_allclose(next_updates, -0.1, rtol=1e-4)
