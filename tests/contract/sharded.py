"""Training on a mesh. As a program, it is one of two processes that train together."""

import json
import sys

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from tests import problems
from tests.contract import table

STEPS = 25
NAMES = ["pq_momentum", "auto"]
SPECS = {"w": P("devices", None), "b": P()}


def mesh(kind=AxisType.Auto):
    return jax.make_mesh((jax.device_count(),), ("devices",), (kind,))


def state_specs(state):
    return jax.tree.map(lambda x: SPECS["w"] if x.shape == (8, 4) else P(), state)


def place(tree, specs, mesh):
    return jax.tree.map(
        lambda x, s: jax.device_put(np.asarray(x), NamedSharding(mesh, s)), tree, specs
    )


def elementwise_loss(params, t, total=jnp.sum):
    """Needs no gather of its own, and has a replicated leaf that matters as much as the other."""
    wobble = jnp.sin(t.astype(jnp.float32))
    w, b = params["w"], params["b"]
    return total(jnp.cosh(w - 0.5 + 0.1 * wobble) - 1) + 4 * jnp.sum((b - 0.5 + 0.1 * wobble) ** 2)


def step_sizes(name, params):
    def run(params):
        return problems.train(table.make(name), params, STEPS, elementwise_loss)[2]["step_size"]

    return np.asarray(jax.jit(run)(params).addressable_data(0))


if __name__ == "__main__":
    address, rank = sys.argv[1:]
    jax.distributed.initialize(address, 2, int(rank), coordinator_bind_address=address)
    params = place(problems.start(), SPECS, mesh())
    found = {name: step_sizes(name, params).tolist() for name in NAMES}
    print("result", json.dumps({"devices": jax.device_count(), **found}), flush=True)
    jax.distributed.shutdown()
