"""Finding how each leaf is sharded, and mapping a function over its shards."""

import collections
import functools
import itertools
import math
import operator
from collections.abc import Callable, Hashable, Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.experimental.custom_partitioning import custom_partitioning
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from stepadapt.core import inner_products
from stepadapt.core.inner_products import count_shards
from stepadapt.core.numerics import AxisName, Tree
from stepadapt.directions.leaf_info import get_leaf_paths

Shape = tuple[int, ...]
# A normalized `PartitionSpec`: for each dimension, its mesh axes from major to minor.
Partition = tuple[tuple[Hashable, ...], ...]
# Two arrays of one shape and sharding.
Pair = tuple[jax.Array, jax.Array]
# Maps equally partitioned shards to results of the same shapes. It must accept extra leading axes.
ShardFunction = Callable[[list[Pair], Partition], list[Pair]]


class LeafSharding(NamedTuple):
    """How a leaf is sharded.

    Attributes:
        global_shape: The unsharded shape, or an upper bound if `manual` is unknown.
        manual: The partition by an enclosing `shard_map` or `pmap`, or `None` if it is unknown.
        declared: The partition over automatic axes, or `None` if only the compiler knows it.
        mesh: The abstract mesh of those axes, or `None` for the one in the array's type.
    """

    global_shape: Shape
    manual: Partition | None
    declared: Partition | None = None
    mesh: Any = None


class _StateType(type):
    """Makes a state with global shapes match the structure of a plain `ScaleByAdamState`.

    Specs that are written by hand, or made by `optax.tree_map_params`, have the plain type.
    """

    __hash__ = type.__hash__

    def __eq__(cls, other: object) -> bool:
        return other is cls or other is optax.ScaleByAdamState


@functools.cache
def _get_state_type(shapes: tuple[Shape, ...]) -> Any:
    def reduce(state: Any) -> Any:
        return attach_global_shapes, (shapes, *state)

    attributes = {"global_shapes": shapes, "__reduce__": reduce}
    return _StateType("ScaleByAdamState", (optax.ScaleByAdamState,), attributes)


def attach_global_shapes(shapes: tuple[Shape, ...], *fields: Any) -> optax.ScaleByAdamState:
    """Returns a `ScaleByAdamState` that carries the unsharded `shapes` into `shard_map`.

    They are its class's `global_shapes`, so they are static, and absent from checkpoints.
    """
    return _get_state_type(shapes)(*fields)


def compute_global_shape(shape: Shape, partition: Partition) -> Shape:
    """Returns the shape of the array whose shards have `shape`."""
    return tuple(n * count_shards(names) for n, names in zip(shape, partition, strict=True))


def is_bound(axis_name: AxisName) -> bool:
    """Returns whether the caller is inside a `shard_map` or `pmap` over `axis_name`."""
    try:
        count_shards(inner_products.normalize_axes(axis_name))
    except NameError:
        return False
    return axis_name is not None


def _normalize_spec(spec: Iterable[Any], ndim: int) -> Partition:
    partition = tuple(map(inner_products.normalize_axes, spec))
    return partition + ((),) * (ndim - len(partition))


def _read_spec(path: str, x: jax.Array, spec: Any, axis_name: AxisName) -> LeafSharding:
    mesh = jax.typeof(x).sharding.mesh
    if isinstance(spec, NamedSharding):
        spec, mesh = spec.spec, spec.mesh.abstract_mesh if mesh.empty else mesh
    if not isinstance(spec, PartitionSpec) or len(spec) > x.ndim:
        raise ValueError(
            f"specs needs a PartitionSpec that fits shape {x.shape} for {path!r}, got {spec!r}."
        )
    partition, axis_names = _normalize_spec(spec, x.ndim), inner_products.normalize_axes(axis_name)
    manual, declared = (
        tuple(tuple(name for name in names if name in selected) for names in partition)
        for selected in ((*axis_names, *mesh.manual_axes), mesh.auto_axes)
    )
    sharded_axes = sum(manual, ())
    for name in {*sharded_axes, *axis_names}:
        is_sharded = name in sharded_axes
        if inner_products.is_tracked(name) and inner_products.is_varying(x, name) != is_sharded:
            raise ValueError(
                f"specs has {spec} for {path!r}, which is {'not ' * is_sharded}sharded over "
                f"{name!r}. Pass the parameters' in_specs of shard_map."
            )
    # Without a mesh, the axes that `spec` names are resolved only during compilation.
    is_unresolved = mesh.empty and manual != partition
    global_shape = compute_global_shape(x.shape, manual)
    return LeafSharding(global_shape, manual, None if is_unresolved else declared, mesh)


def read_specs(tree: Tree, specs: Tree, axis_name: AxisName) -> list[LeafSharding]:
    """Returns each leaf's sharding, from the entry of `specs` at its path or at a prefix of it.

    Matching by path ignores Flax's boxes, and the leaves that `optax.partition` masks.
    """
    spec_by_path = dict(zip(get_leaf_paths(specs), jax.tree.leaves(specs), strict=True))
    shardings = []
    for path, x in zip(get_leaf_paths(tree), jax.tree.leaves(tree), strict=True):
        prefix = path
        while prefix and prefix not in spec_by_path:
            prefix = prefix.rpartition("/")[0]
        if prefix not in spec_by_path:
            raise ValueError(f"specs must be a prefix of the parameters, and lacks {path!r}.")
        shardings.append(_read_spec(path, x, spec_by_path[prefix], axis_name))
    return shardings


def infer_sharding(x: jax.Array, global_shape: Shape | None, axis_name: AxisName) -> LeafSharding:
    """Returns the sharding of `x`, which is known if just one partition gives `global_shape`."""
    names = [
        name for name in inner_products.get_sharded_axes(x, axis_name) if count_shards([name]) > 1
    ]
    if not names:
        return LeafSharding(x.shape, ((),) * x.ndim)
    if global_shape is None:
        return LeafSharding(tuple(n * count_shards(names) for n in x.shape), None)
    candidates = {
        tuple(
            tuple(name for name, target in zip(order, targets, strict=True) if target == axis)
            for axis in range(x.ndim)
        )
        for order in itertools.permutations(names)
        for targets in itertools.product([None, *range(x.ndim)], repeat=len(names))
    }
    matches = [each for each in candidates if compute_global_shape(x.shape, each) == global_shape]
    return LeafSharding(global_shape, matches[0] if len(matches) == 1 else None)


def map_groups(
    function: Callable[[list[Pair], Any], list[Pair]], pairs: list[Pair], keys: Iterable[Hashable]
) -> list[Pair]:
    """Calls `function(group, key)` on the pairs of each key, and restores their order."""
    indices_by_key, results = collections.defaultdict(list), {}
    for index, key in enumerate(keys):
        indices_by_key[key].append(index)
    for key, indices in indices_by_key.items():
        results.update(zip(indices, function([pairs[i] for i in indices], key), strict=True))
    return [results[index] for index in range(len(pairs))]


def map_shards(function: ShardFunction, pairs: list[Pair], sharding: LeafSharding) -> list[Pair]:
    """Applies `function` to each device's shards of `pairs`, which all have one type."""
    explicit, ndim = jax.typeof(pairs[0][0]).sharding, pairs[0][0].ndim
    mesh, manual = sharding.mesh or explicit.mesh, sharding.manual or ()
    declared = sharding.declared or ((),) * ndim
    known = tuple(map(operator.add, _normalize_spec(explicit.spec, ndim), declared))
    if any(known):
        spec = PartitionSpec(*(names or None for names in known))
        with jax.sharding.use_abstract_mesh(mesh):
            return jax.shard_map(
                lambda shards: function(shards, tuple(map(operator.add, manual, known))),
                in_specs=spec,
                out_specs=spec,
                axis_names=set(mesh.axis_names) - set(mesh.manual_axes),
            )(pairs)
    # An empty mesh does not imply one device: `jit(in_shardings=...)` adds a mesh after tracing.
    auto_sizes = [jax.device_count()] if mesh.empty else [mesh.shape[x] for x in mesh.auto_axes]
    is_manual = mesh.manual_axes or any(manual)
    if sharding.declared is not None or is_manual or math.prod(auto_sizes) == 1:
        return function(pairs, manual)
    return _partition_at_compile_time(function)(pairs)


def _decode_shardings(arrays: list[jax.ShapeDtypeStruct]) -> list[NamedSharding]:
    """Expresses the compiler's shardings on a mesh of its own, since it may not have the user's."""
    device_count, ndim = arrays[0].sharding.num_devices, arrays[0].ndim
    indices = [x.sharding.devices_indices_map((device_count,) * ndim) for x in arrays]
    devices = list(indices[0])
    offsets = np.array([[[i.start or 0 for i in each[d]] for each in indices] for d in devices])
    # A mesh axis is a maximal run of devices, minor first, along which the offsets grow linearly.
    sizes, strides = {}, {}
    while (count := len(offsets)) > 1:
        size = next((i for i in range(count) if (offsets[i] != i * offsets[1]).any()), count)
        name = f"axis_{len(sizes)}"
        sizes[name], strides[name], offsets = size, offsets[1], offsets[::size]
    mesh = Mesh(np.reshape(devices, [*sizes.values()][::-1]), [*sizes][::-1])

    def find_names(index: int, axis: int) -> tuple[str, ...] | None:
        names = [name for name in sizes if strides[name][index, axis]]
        names.sort(key=lambda name: -strides[name][index, axis])
        is_even = arrays[index].shape[axis] % math.prod(sizes[name] for name in names) == 0
        return tuple(names) if names and is_even else None

    specs = ([find_names(index, axis) for axis in range(ndim)] for index in range(len(arrays)))
    return [NamedSharding(mesh, PartitionSpec(*spec)) for spec in specs]


def _partition_at_compile_time(function: ShardFunction) -> Callable[[list[Pair]], list[Pair]]:
    """Has the compiler call back with each pair's partition over automatic axes.

    Without this, the partitioner all-gathers a matrix whose short side is sharded.
    """

    @jax.jit  # `custom_partitioning` rejects array constants at its top level
    def apply_unsharded(pairs: list[Pair]) -> list[Pair]:
        return function(pairs, ((),) * pairs[0][0].ndim)

    def infer_shardings(_: Any, arguments: Any, results: Any) -> list[Any]:
        return [(each, each) for each in _decode_shardings([x for x, _ in arguments[0]])]

    def partition(_: Any, arguments: Any, results: Any) -> Any:
        shardings = infer_shardings(_, arguments, results)
        keys = [_normalize_spec(each.spec, results[0][0].ndim) for each, _ in shardings]
        apply = functools.partial(map_groups, function, keys=keys)
        return shardings[0][0].mesh, apply, shardings, (shardings,)

    def apply_partitioned(pairs: list[Pair]) -> list[Pair]:
        # Shardy reads this rule, in which each pair has its own factors. GSPMD calls back instead.
        factors = ", ".join(
            " ".join(f"x{i // 2}_{axis}" for axis in range(x.ndim))
            for i, x in enumerate(jax.tree.leaves(pairs))
        )
        partitioned: Any = custom_partitioning(apply_unsharded)
        partitioned.def_partition(
            partition,
            infer_shardings,
            decode_shardings=False,
            sharding_rule=f"{factors}->{factors}",
        )
        return partitioned(pairs)

    # `custom_partitioning` has neither a batching rule nor a derivative.
    batchable = jax.custom_batching.custom_vmap(apply_partitioned)

    @batchable.def_vmap
    def _(size: int, is_batched: Any, pairs: list[Pair]) -> Any:
        leaves, treedef = jax.tree.flatten(pairs)
        results = batchable(treedef.unflatten(jnp.broadcast_arrays(*leaves)))
        return results, jax.tree.map(lambda _: True, results)

    differentiable = jax.custom_jvp(lambda pairs: batchable(pairs))
    differentiable.defjvp(functools.partial(jax.jvp, apply_unsharded))
    return differentiable
