"""Many devices and two processes give what one device does."""

import functools
import json
import re
import socket
import subprocess
import sys
from pathlib import Path

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import stepadapt
from tests import problems
from tests.contract import sharded, table
from tests.contract.sharded import SPECS, STEPS, elementwise_loss

pytestmark = pytest.mark.several_devices

RTOL = 5e-3  # of float32 sums in another order, through a rule's feedback


@functools.cache
def on_one_device(name):
    return sharded.step_sizes(name, problems.start())


@table.each_driver
def test_data_parallel(name):
    def run(x, y):
        def loss(params, t):
            return jnp.mean((x[t % 16] @ params["w"] + params["b"] - y[t % 16]) ** 2)

        return problems.train(table.make(name), problems.start(), STEPS, loss)[0]

    data = (problems.X, problems.Y)
    split = sharded.place(data, (P(None, "devices"),) * 2, sharded.mesh())
    chex.assert_trees_all_close(
        *jax.device_get([jax.jit(run)(*x) for x in (split, data)]), atol=1e-3
    )


@table.each_ready_made
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=["auto", "explicit"])
def test_sharded_and_replicated_parameters_under_jit(name, kind):
    tx, mesh, expected = table.make(name), sharded.mesh(kind), on_one_device(name)
    params = sharded.place(problems.start(), SPECS, mesh)
    with jax.set_mesh(mesh):
        state = tx.init(params)
        step = jax.jit(lambda p, s, t: problems.step(tx, p, s, lambda p: elementwise_loss(p, t)))
        compiled = step.lower(params, state, 0).compile()
        for tree in (state, compiled(params, state, 0)):
            copies = [x for x in jax.tree.leaves(tree) if x.shape == (8, 4)]
            assert copies
            assert all(x.sharding.is_equivalent_to(params["w"].sharding, 2) for x in copies)
        assert not re.search("all-gather|all-to-all|collective-permute", compiled.as_text())
        np.testing.assert_allclose(sharded.step_sizes(name, params), expected, RTOL)


@table.each_ready_made
def test_sharded_and_replicated_parameters_under_shard_map(name):
    tx, mesh = table.make(name, axis_name="devices"), sharded.mesh()
    loss = functools.partial(elementwise_loss, total=lambda x: jax.lax.psum(x.sum(), "devices"))
    state = tx.init(problems.start())

    @jax.shard_map(mesh=mesh, in_specs=(SPECS, sharded.state_specs(state)), out_specs=P())
    def run(params, state):
        return problems.train(tx, params, STEPS, loss, state)[2]["step_size"]

    np.testing.assert_allclose(jax.jit(run)(problems.start(), state), on_one_device(name), RTOL)


@table.each_driver
def test_a_non_finite_shard_is_skipped_on_every_device_under_pmap(name):
    tx = table.make(name, axis_name="devices")
    grads = jnp.ones((8, 3)).at[5, 0].set(jnp.nan)
    updates, state = jax.pmap(lambda g: tx.update(g, tx.init(g)), "devices")(grads)
    assert not np.asarray(updates).any()
    assert np.asarray(state.skips.skipped).tolist() == [1] * 8


def test_a_wrapped_rule_skips_on_every_device_too():
    rule = optax.inject_hyperparams(stepadapt.scale_by_hypergradient)(0.1, axis_name="devices")
    tx = stepadapt.adapt(optax.adam(1.0), rule, axis_name="devices")
    grads = jnp.ones((8, 3)).at[5, 0].set(jnp.nan)
    updates, state = jax.pmap(lambda g: tx.update(g, tx.init(g), g), "devices")(grads)
    assert not np.asarray(updates).any()
    assert np.asarray(state.skips.skipped).tolist() == [1] * 8


def test_two_processes():
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{free.getsockname()[1]}"
    command = [sys.executable, "-m", "tests.contract.sharded", address]
    options = {"cwd": Path(__file__).parents[2], "stdout": subprocess.PIPE, "text": True}
    processes = [subprocess.Popen([*command, rank], **options) for rank in "01"]
    try:
        outputs = [process.communicate(timeout=600)[0] for process in processes]
    finally:
        for process in processes:
            process.kill()
    for output in outputs:
        found = json.loads(re.search(r"result (\{.*\})", output)[1])
        assert found.pop("devices") == 2
        assert list(found) == sharded.NAMES
        for name, step_sizes in found.items():
            np.testing.assert_allclose(step_sizes, on_one_device(name), RTOL, err_msg=name)


@pytest.mark.parametrize("mode", ["explicit", "shard_map"])
def test_a_negation_after_a_bare_rule_is_detected_on_shards(mode):
    def run(params, state, loss):
        return problems.train(tx, params, 3, loss, state)[1][1].driver.output_sign.sign

    rule = stepadapt.scale_by_hypergradient(
        0.1, axis_name="devices" if mode == "shard_map" else None
    )
    tx = optax.chain(optax.identity(), rule, optax.scale(-1))
    mesh = sharded.mesh(AxisType.Explicit if mode == "explicit" else AxisType.Auto)
    params = sharded.place(problems.start(), SPECS, mesh)
    with jax.set_mesh(mesh):
        state, function = tx.init(params), functools.partial(run, loss=elementwise_loss)
        if mode == "shard_map":
            loss = functools.partial(
                elementwise_loss, total=lambda x: jax.lax.psum(x.sum(), "devices")
            )
            specs = SPECS, sharded.state_specs(state)
            function = jax.shard_map(
                functools.partial(run, loss=loss), in_specs=specs, out_specs=P()
            )
        assert jax.jit(function)(params, state) == -1
