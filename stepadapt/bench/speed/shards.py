"""The memory that an update needs for a sharded matrix. It is compiled, and never run."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import stepadapt
from stepadapt.bench.speed import updates
from stepadapt.bench.tables import Table, fixed

DEVICES = 8
_SHAPES = ((4096, 4096), (16, 1024, 4096))


def get_devices() -> Sequence[Any]:
    """Returns the mesh's devices, or raises `ValueError` if there are too few."""
    if len(devices := jax.devices()) < DEVICES:
        raise ValueError(
            f"The part 'shards' needs {DEVICES} devices, and JAX has {len(devices)}. To simulate "
            f"them, set JAX_PLATFORMS=cpu and JAX_NUM_CPU_DEVICES={DEVICES}."
        )
    return devices[:DEVICES]


def _measure_temporary_memory(tx: Any, shape: tuple[int, ...], axis: int, mode: str) -> float:
    """The temporary memory of `tx.update` and `apply_updates` on a device, over a shard's size."""
    axis_type = AxisType.Explicit if mode == "explicit" else AxisType.Auto
    mesh = jax.make_mesh((DEVICES,), ("x",), (axis_type,), devices=get_devices())

    def get_spec(x: Any) -> PartitionSpec:
        return PartitionSpec(*[None] * axis, "x") if x.shape == shape else PartitionSpec()

    def add_sharding(x: Any) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=NamedSharding(mesh, get_spec(x)))

    def step(carry: Any, grads: Any) -> Any:
        deltas, state = tx.update(grads, carry[1], carry[0])
        return optax.apply_updates(carry[0], deltas), state

    params = {"layers": {"kernel": jax.ShapeDtypeStruct(shape, jnp.float32)}}
    arguments = (params, jax.eval_shape(tx.init, params)), params
    specs = jax.tree.map(get_spec, arguments)
    program: Callable[..., Any] = step
    if mode == "shard_map":
        program = jax.shard_map(step, mesh=mesh, in_specs=specs, out_specs=specs[0])
    with jax.set_mesh(mesh):
        lowered = jax.jit(program, donate_argnums=0).lower(*jax.tree.map(add_sharding, arguments))
    memory: Any = lowered.compile().memory_analysis()
    return memory.temp_size_in_bytes / (updates.count_bytes(params) / DEVICES)


def tabulate_memory(quick: bool) -> Table:
    """Tabulates a matrix and a stack, sharded on each axis; if `quick`, only the first case."""
    steps = updates.TOTAL_STEPS
    columns = {
        "muon, automatic": (updates.SUBJECTS["muon"](steps), "automatic"),
        "auto, automatic": (stepadapt.auto(steps), "automatic"),
        "auto, explicit": (stepadapt.auto(steps), "explicit"),
        "auto, shard_map": (stepadapt.auto(steps, axis_name="x"), "shard_map"),
    }
    cases = [(shape, axis) for shape in _SHAPES for axis in range(len(shape))]
    rows = []
    for shape, axis in cases[: 1 if quick else None]:
        cells = [
            fixed(_measure_temporary_memory(tx, shape, axis, mode), 1)
            for tx, mode in columns.values()
        ]
        rows.append([f"{' × '.join(map(str, shape))}, on axis {axis}", *cells])
    return Table(["shape, split", *columns], rows)
