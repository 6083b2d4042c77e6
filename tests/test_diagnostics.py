import jax
import jax.numpy as jnp
import optax
import pytest

import stepadapt


def test_diagnostics_are_flat_scalars_that_describe_the_update():
    tx, g = (
        optax.chain(optax.identity(), stepadapt.pq_momentum(0.5, decay=0.0)),
        jnp.array([3.0, 4.0]),
    )
    updates, state = tx.update(g, tx.init(g))
    log = jax.jit(stepadapt.diagnostics)(state)
    assert {value.shape for value in log.values()} == {()}
    assert float(log["update_rms"]) == pytest.approx(float(jnp.sqrt(jnp.mean(updates**2))))
    log = stepadapt.diagnostics(tx.update(g / 2, state)[1])
    assert [float(log[key]) for key in ("initial_slope", "slope", "curvature")] == [-25, -12.5, 25]


def test_several_rules():
    parts = {"a": stepadapt.hd_momentum(0.1), "b": stepadapt.hd_momentum(0.2)}
    tx, params = optax.partition(parts, {"x": "a", "y": "b"}), {"x": jnp.ones(2), "y": jnp.ones(2)}
    _, state = tx.update(params | {"y": params["y"] * jnp.nan}, tx.init(params))
    with pytest.raises(ValueError, match="Found 2 rules"):
        stepadapt.step_size(state)
    assert stepadapt.step_size(state.inner_states["b"]) == jnp.float32(0.2)
    skipped = {key: int(x) for key, x in stepadapt.diagnostics(state).items() if "skipped" in key}
    assert [(key.split("/")[1], x) for key, x in skipped.items()] == [("a", 0), ("b", 1)]


def test_a_nan_diagnostic_reads_as_nan():
    rule = stepadapt.Rule(lambda params: (), lambda state, step: (0.1, (), {"ratio": jnp.nan}))
    g = jnp.ones(2)
    assert jnp.isnan(stepadapt.diagnostics(rule.update(g, rule.init(g), grad=g)[1])["ratio"])


def test_step_size_reads_an_injected_learning_rate(nnx):
    injected = optax.inject_hyperparams(optax.sgd)(optax.linear_schedule(0.5, 0.0, 2))
    tx, g = optax.chain(optax.identity(), injected), jnp.ones(2)
    updates, state = tx.update(g, tx.update(g, tx.init(g))[1])
    assert jax.jit(stepadapt.step_size)(state) == -updates[0] == 0.25
    optimizer = nnx.Optimizer(nnx.Linear(2, 2, rngs=nnx.Rngs(0)), tx, wrt=nnx.Param)
    assert stepadapt.step_size(optimizer.opt_state) == 0.5
    with pytest.raises(ValueError, match="Found 2 learning rates"):
        stepadapt.step_size((state, state))
    tx = stepadapt.adapt(injected, stepadapt.scale_by_hypergradient(0.125))
    assert stepadapt.step_size(tx.init(g)) == 0.125
