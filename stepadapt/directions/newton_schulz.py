"""Newton-Schulz orthogonalization in strips, at a bounded cost for each entry."""

import functools
import math
from collections.abc import Hashable

import jax
import jax.numpy as jnp
import numpy as np
from optax.contrib import MuonDimensionNumbers

from stepadapt.directions import sharding

# Each step maps a singular value `s` to `a·s + b·s³ + c·s⁵`. Each row is the minimax fit to 1 on
# the previous row's range, with a 2% margin (Amsel et al., The Polar Express, 2025). Together they
# map [0.02, 1] to within 12% of 1.
_COEFFICIENTS = ((7.5738, -20.8914, 14.7576), (3.1843, -2.3021, 0.4596), (2.2175, -1.5522, 0.3838))
# Prevents division by zero for a zero row. It is added to a squared norm, so it must be tiny.
_EPSILON = 1e-28
# About four Gram matrices are live for each strip, so at this fraction of the input's size they
# take as much memory as the input.
_MAX_GRAM_FRACTION = 0.25
# Unsharded Gram matrices with fewer entries than this do not justify a loop that saves memory.
_MIN_CHUNK_SIZE = 2**20


def matrix_axes(layout: MuonDimensionNumbers, ndim: int) -> tuple[list[int], list[int]]:
    """Returns the non-negative row axes and column axes of `layout`."""
    rows, columns = ([axis % ndim for axis in np.ravel(side).tolist()] for side in layout)
    return rows, columns


def _orthogonalize_rows(x: jax.Array, psum_axes: tuple[Hashable, ...]) -> jax.Array:
    """Iterates on the Gram matrix `x·xᵀ`. The columns of `x` are sharded over `psum_axes`."""

    def compute_gram(x: jax.Array) -> jax.Array:
        return jax.lax.psum(jnp.matmul(x, x.mT.conj()), psum_axes)

    def compute_factor(gram: jax.Array, a: float, b: float, c: float) -> jax.Array:
        terms = b * gram + c * jnp.matmul(gram, gram)
        return jnp.where(jnp.eye(gram.shape[-1], dtype=bool)[None], terms + a, terms)

    gram = compute_gram(x)
    # This scaling bounds the singular values by 1 (Boissin et al., Turbo-Muon, 2025).
    scale = jax.lax.rsqrt(jnp.abs(gram).sum(-1) + _EPSILON).astype(x.dtype)[:, None, :]
    first = compute_factor(gram * scale * scale.mT, *_COEFFICIENTS[0]) * scale
    if 2 * x.shape[-1] < 3 * x.shape[-2]:
        # With so few columns, applying each factor to `x` takes fewer operations.
        x = jnp.matmul(first, x)
        for coefficients in _COEFFICIENTS[1:]:
            x = jnp.matmul(compute_factor(compute_gram(x), *coefficients), x)
        return x
    # Propagating the Gram matrix leaves only two products with `x`. The first factor multiplies
    # rounding errors by `a² = 57`, so its products need full precision on accelerators.
    matmul_exactly = functools.partial(jnp.matmul, precision="highest")
    gram = matmul_exactly(matmul_exactly(first, gram), first.mT.conj())
    second = compute_factor(gram, *_COEFFICIENTS[1])
    third = compute_factor(jnp.matmul(jnp.matmul(second, gram), second), *_COEFFICIENTS[2])
    return jnp.matmul(matmul_exactly(jnp.matmul(third, second), first), x)


def _orthogonalize_in_chunks(
    strips: jax.Array, psum_axes: tuple[Hashable, ...], is_shard: bool
) -> jax.Array:
    """Processes few enough strips at a time to bound the memory of their Gram matrices."""
    count, height, _ = strips.shape
    max_size = max(_MAX_GRAM_FRACTION * strips.size, height**2, 0 if is_shard else _MIN_CHUNK_SIZE)
    if count * height**2 <= max_size:
        return _orthogonalize_rows(strips, psum_axes)
    size = max(n for n in range(1, int(max_size // height**2) + 1) if count % n == 0)

    def update_chunk(index: jax.Array, strips: jax.Array) -> jax.Array:
        chunk = jax.lax.dynamic_slice_in_dim(strips, index * size, size)
        chunk = _orthogonalize_rows(chunk, psum_axes)
        return jax.lax.dynamic_update_slice_in_dim(strips, chunk, index * size, 0)

    return jax.lax.fori_loop(0, count // size, update_chunk, strips)


def _pad_to_multiple(x: jax.Array, axis: int, multiple: int) -> jax.Array:
    """Appends zero rows or columns, which do not affect the result for the others."""
    widths = [(0, 0)] * x.ndim
    widths[axis] = (0, -x.shape[axis] % multiple)
    return jnp.pad(x, widths) if widths[axis][1] else x


def orthogonalize(
    x: jax.Array,
    layout: MuonDimensionNumbers,
    strip: int,
    partition: sharding.Partition | None = None,
) -> jax.Array:
    """Returns `x` with the singular values of each matrix near 1.

    Args:
        x: A matrix, or a stack of them on the axes that `layout` does not name.
        layout: The row and column axes.
        strip: The cost for each entry grows with the short side, so a longer one than this is cut
            into equal strips, which are orthogonalized independently.
        partition: If `x` is a shard, the mesh axes of each dimension. Shards of the long side sum
            their Gram matrices. An all-to-all first turns shards that cut a strip into those.
    """
    partition = partition or ((),) * x.ndim
    global_shape = sharding.compute_global_shape(x.shape, partition)

    def get_length(axes: list[int], shape: sharding.Shape = x.shape) -> int:
        return math.prod(shape[axis] for axis in axes)

    get_global_length = functools.partial(get_length, shape=global_shape)
    short, long = sorted(matrix_axes(layout, x.ndim), key=get_global_length)
    batch = [axis for axis in range(x.ndim) if axis not in short + long]
    row_count, column_count = get_global_length(short), get_length(long)
    height = math.ceil(row_count / math.ceil(row_count / strip)) if row_count else 1
    transposed = x.transpose(permutation := batch + short + long)
    y = transposed.reshape(get_length(batch), *(x.shape[axis] for axis in short), column_count)

    all_to_all_axes = {i: partition[axis] for i, axis in enumerate(short, 1) if partition[axis]}
    if get_length(short) % height == 0 and set(all_to_all_axes) == {1}:
        all_to_all_axes = {}  # each shard consists of whole strips
    moved_axes = sum(all_to_all_axes.values(), ())
    y = _pad_to_multiple(y, -1, sharding.count_shards(moved_axes))
    for axis, names in all_to_all_axes.items():
        y = jax.lax.all_to_all(y, names, y.ndim - 1, axis, tiled=True)

    matrices = y.reshape(len(y), math.prod(y.shape[1:-1]), y.shape[-1])
    padded = _pad_to_multiple(matrices, 1, height)
    strips = padded.reshape(len(y) * padded.shape[1] // height, height, y.shape[-1])
    psum_axes = sum((partition[axis] for axis in long), ()) + moved_axes
    strips = _orthogonalize_in_chunks(strips, psum_axes, any(partition))
    y = strips.reshape(padded.shape)[:, : matrices.shape[1]].reshape(y.shape)

    for axis, names in reversed(all_to_all_axes.items()):
        y = jax.lax.all_to_all(y, names, axis, y.ndim - 1, tiled=True)
    y = y[..., :column_count].reshape(transposed.shape)
    return y.transpose(np.argsort(permutation).tolist())
