"""Inner products of trees, in any precision and under any sharding."""

import functools
import math
from collections.abc import Hashable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from stepadapt.core.numerics import AxisName, Tree, per_leaf, promote_to_float32

# Up to this many entries, a sequential float32 sum is accurate to about 1e-4.
_MAX_VARIADIC_SIZE = 2**16


def normalize_axes(axis_name: AxisName) -> tuple[Any, ...]:
    """No name, one name or several, as a tuple."""
    if axis_name is None:
        return ()
    return tuple(axis_name) if isinstance(axis_name, tuple | list) else (axis_name,)


def is_varying(x: Any, axis: Any) -> bool:
    """Whether JAX knows that `x` differs along this named axis."""
    kind = jax.typeof(x)
    # JAX 0.10 moved `vma` into `manual_axis_type`.
    return axis in (kind.manual_axis_type.varying if hasattr(kind, "mat") else kind.vma)


def is_tracked(axis: Any) -> bool:
    """Whether JAX keeps track of what varies along this named axis."""
    return is_varying(jax.lax.axis_index(axis), axis)


def get_sharded_axes(x: Any, axis_name: AxisName) -> tuple[Any, ...]:
    """The named axes that `x` is sharded over: all of them, where JAX does not keep track."""
    return tuple(
        axis for axis in normalize_axes(axis_name) if is_varying(x, axis) or not is_tracked(axis)
    )


def count_shards(names: Iterable[Hashable]) -> int:
    """The product of the sizes of these mesh axes."""
    return math.prod(jax.lax.axis_size(name) for name in names)


def count_entries(tree: Tree, axis_name: AxisName) -> list[float]:
    """The number of entries in each unsharded leaf, as floats because they may pass 2³¹."""
    leaves = jax.tree.leaves(tree)
    return [float(jnp.size(x) * count_shards(get_sharded_axes(x, axis_name))) for x in leaves]


def _sum_together(arrays: list[jax.Array]) -> Sequence[jax.Array]:
    """The sum of each of several arrays of one shape and dtype.

    A variadic reduction is one kernel, which compiles and runs about twice as fast as separate
    sums. It would lose precision on a large array, and all-gather its partial sums on a mesh.
    """
    if len(arrays) == 1 or arrays[0].size > _MAX_VARIADIC_SIZE or jax.device_count() > 1:
        return [jnp.sum(x) for x in arrays]
    zeros = [np.zeros((), x.dtype) for x in arrays]
    return jax.lax.reduce(arrays, zeros, optax.tree.add, range(arrays[0].ndim))


@functools.partial(per_leaf, static_argnames="dtype")
def _compute_dots(pairs: list[tuple[jax.Array, jax.Array]], dtype: Any) -> list[jax.Array]:
    """A multiply and a sum: accelerators round a matrix product, and explicit sharding bars it."""
    products = []
    for x, y in pairs:
        if x.shape != y.shape:
            raise ValueError(f"An inner product needs equal shapes, got {x.shape} and {y.shape}.")
        x, y = promote_to_float32(x), promote_to_float32(y)
        products.append((x.conj() * y.astype(x.dtype)).real)
    return [total.astype(dtype).reshape(1) for total in _sum_together(products)]


def compute_leaf_dots(
    pairs: Sequence[tuple[Tree, Tree]], dtype: Any, axis_name: AxisName = None
) -> list[jax.Array]:
    """The real inner product of each pair of trees, as a vector with an entry for each leaf."""
    axes = normalize_axes(axis_name)

    def mask_replicas(total: jax.Array) -> jax.Array:
        # A replicated leaf is on every device, and must be counted once.
        for axis in set(axes) - set(get_sharded_axes(total, axes)):
            total = jnp.where(jax.lax.axis_index(axis) == 0, total, 0)
        return total

    columns = [zip(jax.tree.leaves(a), jax.tree.leaves(b), strict=True) for a, b in pairs]
    rows = [_compute_dots(list(row), dtype) for row in zip(*columns, strict=True)]
    if not rows:
        return [jnp.zeros(0, dtype) for _ in pairs]
    vectors = [jax.lax.concatenate([*map(mask_replicas, x)], 0) for x in zip(*rows, strict=True)]
    # Without the barrier, XLA turns a vector's sum into a chain of additions and repeats that
    # chain for each leaf that uses it, so that compilation takes quadratic time.
    vectors = jax.lax.optimization_barrier(vectors)
    return jax.lax.psum(vectors, axes) if axes else vectors


def leaf_dots(a: Tree, b: Tree, dtype: Any, axis_name: AxisName = None) -> jax.Array:
    """`compute_leaf_dots` for one pair of trees."""
    return compute_leaf_dots([(a, b)], dtype, axis_name)[0]
