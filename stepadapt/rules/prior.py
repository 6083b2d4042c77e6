"""What the initial weights say about the step size: their scale, and whether they are trained."""

import collections
import functools
import math
from collections.abc import Hashable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from stepadapt.core import numerics
from stepadapt.core.numerics import Tree, safe_divide, safe_log, safe_sqrt
from stepadapt.core.step import Step
from stepadapt.rules.constants import HORIZON_OFFSET, Constants

# The scale of a scalar or vector that starts at zero: that of a trained bias.
_ZERO_VECTOR_SCALE = 0.1
# Enough to amplify a singular value 10% above a random matrix's largest.
_POWER_ITERATIONS = 16
# Leaves with no longer side than this are padded to one shape, to be measured by the same code.
_MAX_PADDED_LENGTH = 256
# A model is pretrained if this fraction of its entries is, since some layers hardly show it.
_MIN_TRAINED_FRACTION = 0.3
# With `pretrained=True`, weights count as at least this many past updates, however few they are.
_MIN_PRETRAINED_STEPS = 1e4


class LeafStatistics(NamedTuple):
    """Statistics of the initial weights, with an entry for each leaf.

    Attributes:
        mean: The mean entry.
        mean_square: The mean squared entry.
        log_min_scale: The logarithm of the smallest entry's scale, relative to the leaf's. It is 0
            unless the leaf is a vector whose entries differ by orders of magnitude.
        is_correlated: 1 if the entries' signs are correlated, as no initializer's are.
        has_uneven_rows: 1 if the rows' norms differ more than those of independent entries.
    """

    mean: jax.Array
    mean_square: jax.Array
    log_min_scale: jax.Array
    is_correlated: jax.Array
    has_uneven_rows: jax.Array


def _compute_log_min_scale(x: jax.Array) -> jax.Array:
    """A random vector's geometric mean magnitude is half its RMS; that of `[500, 0.005]`, 0.4%."""
    count = jnp.sum(x != 0, dtype=x.dtype)
    logs = safe_log(safe_divide(abs(x), safe_sqrt(safe_divide(jnp.sum(x**2), count))))
    weight = jnp.clip(math.log(0.25) - safe_divide(logs.sum(), count), 0, 1)
    return weight * logs.min()


def _test_independence(
    x: jax.Array, mean: jax.Array, size: jax.Array, rows: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """`is_correlated` and `has_uneven_rows` of a matrix whose rows are along its longest axis.

    The largest singular value of an `n × m` matrix of independent signs is about `√n + √m`, however
    an initializer scales its rows or zeroes its entries. A power iteration looks for a larger one.
    """
    row_axis, columns = int(np.argmax(x.shape)), size / rows
    others = tuple(axis for axis in range(x.ndim) if axis != row_axis)
    signs = jnp.where((x != 0) & (abs(x - mean) > 1e-3 * abs(mean)), jnp.sign(x - mean), 0)
    # The second term allows for the uneven counts of non-zero entries in a sparse matrix.
    density = jnp.sum(abs(signs)) / size
    bound = (density + 4 * (1 - density) / size**0.5) * (rows**0.5 + columns**0.5) ** 2

    # Multiplies and sums, since a matrix product could gather a sharded leaf.
    def iterate(_: int, u: jax.Array) -> jax.Array:
        u = jnp.sum(signs * jnp.sum(signs * u, row_axis, keepdims=True), others, keepdims=True)
        return jnp.clip(safe_divide(u, bound), -1e9, 1e9)

    start = jnp.sum(signs, others, keepdims=True)
    end = jax.lax.fori_loop(0, _POWER_ITERATIONS, iterate, start)
    squares = jnp.sum(x**2, others)
    relative_variance = rows * jnp.sum(safe_divide(squares, squares.sum()) ** 2) - 1
    # 1.5 times that of normal entries, plus six standard errors.
    limit = 2 / columns * (1.5 + 6 * (2 / rows) ** 0.5)
    return jnp.sum(end**2 - start**2) > 0, relative_variance > limit


def _compute_row(x: jax.Array, counts: jax.Array, dtype: Any) -> jax.Array:
    """One leaf's `LeafStatistics`. `counts` are its entries and rows, without any zero padding."""
    x = numerics.promote_to_float32(x)
    size, rows = counts.astype(x.real.dtype)
    mean_square, x = jnp.sum((x.conj() * x).real) / size, x.real
    mean, log_min_scale, tests = jnp.sum(x) / size, 0, (0, 0)
    if x.ndim == 1:
        log_min_scale = _compute_log_min_scale(x)
    elif x.ndim > 1:
        tests = _test_independence(x, mean, size, rows)
    return jnp.stack([jnp.asarray(y, dtype) for y in (mean, mean_square, log_min_scale, *tests)])


def _pad_to_one_shape(leaves: list[jax.Array]) -> list[jax.Array]:
    """The leaves as vectors, or as matrices with their longest axis first, padded with zeros."""
    if len({x.shape for x in leaves}) == 1:
        return leaves
    leaves = [jnp.moveaxis(x, int(np.argmax(x.shape)), 0) for x in leaves]
    leaves = [x.reshape(len(x), -1) if x.ndim > 1 else x for x in leaves]
    shape = np.max([x.shape for x in leaves], 0)
    shape[0] = shape.max()  # so that the first axis is still the longest
    return [jnp.pad(x, [(0, n) for n in shape - x.shape]) for x in leaves]


def _get_group_key(index: int, x: jax.Array) -> Hashable:
    """Leaves with equal keys share a loop, which compiles once."""
    if jax.device_count() > 1:
        return index  # their shardings may differ, which their types do not show
    is_small = x.ndim and max(*x.shape, x.size // max(x.shape)) <= _MAX_PADDED_LENGTH
    return (x.dtype, x.ndim > 1) if is_small else jax.typeof(x)


@functools.partial(jax.jit, static_argnames="axes")
def update_statistics(
    statistics: LeafStatistics, params: Tree, is_needed: Any, axes: tuple[Any, ...]
) -> LeafStatistics:
    """The statistics of `params` if `is_needed`, or else `statistics`.

    Shards over the named `axes` are measured separately, and their statistics averaged.
    """
    leaves, table = jax.lax.stop_gradient((jax.tree.leaves(params), jnp.stack(statistics, 1)))
    counts = jnp.asarray([(float(x.size), max(x.shape, default=1)) for x in leaves], table.dtype)
    groups = collections.defaultdict(list)
    for index, x in enumerate(leaves):
        if x.size:
            groups[_get_group_key(index, x)].append(index)

    def measure(indices: list[int], i: jax.Array, table: jax.Array) -> jax.Array:
        x = jax.lax.select_n(i, *_pad_to_one_shape([leaves[j] for j in indices]))
        # The barrier keeps XLA from moving the work out of the loop.
        i, x = jax.lax.optimization_barrier((i, x))
        # In JAX 0.7 the barrier marks `i` as varying over the axes that `x` does.
        index = jnp.asarray(indices)[jax.lax.pmax(i, axes) if axes else i]
        return table.at[index].set(jax.lax.pmean(_compute_row(x, counts[index], table.dtype), axes))

    # A loop of no iterations, since under `vmap` a `cond` would run its branch at every update.
    for indices in groups.values():
        count = jnp.where(is_needed, len(indices), 0).astype(jnp.int32)
        table = jax.lax.fori_loop(jnp.int32(0), count, functools.partial(measure, indices), table)
    return LeafStatistics(*table.T)


def _compute_scales(statistics: LeafStatistics, sizes: jax.Array, is_matrix: Any) -> jax.Array:
    """Each leaf's initial RMS. A matrix has at least half of a square one's usual RMS."""
    rms = safe_sqrt(statistics.mean_square)
    matrix_scales = jnp.maximum(rms, 0.5 * jnp.maximum(sizes, 1) ** -0.25)
    return jnp.where(is_matrix, matrix_scales, jnp.where(rms > 0, rms, _ZERO_VECTOR_SCALE))


def _find_pretrained_leaves(
    statistics: LeafStatistics, matrix_sizes: jax.Array, tree: Tree, pretrained: bool | None
) -> tuple[jax.Array, jax.Array]:
    """Whether the model is pretrained, and which of its leaves are not a new head or adapter.

    Args:
        statistics: Those of the initial weights.
        matrix_sizes: The number of entries of each matrix that has had a gradient; otherwise 0.
        tree: The parameters, for their shapes.
        pretrained: The user's answer for the model, or `None` to infer it.
    """
    is_correlated, has_gradient = statistics.is_correlated >= 0.5, matrix_sizes > 0
    # A few trained layers pass both tests, but seldom all the layers of one shape.
    ids = np.unique([str(x.shape) for x in jax.tree.leaves(tree)], return_inverse=True)[1]
    has_trained_twin = jax.ops.segment_max(is_correlated & has_gradient, ids, len(ids))[ids]
    is_trained = is_correlated | (statistics.has_uneven_rows >= 0.5)
    is_trained |= has_trained_twin & (statistics.mean_square > 0)
    correlated_size = jnp.sum(matrix_sizes, where=is_correlated)
    is_model_trained = correlated_size > _MIN_TRAINED_FRACTION * matrix_sizes.sum()
    if pretrained is not None:
        is_model_trained = jnp.asarray(pretrained)
        # Several matrices that all pass for new, with no adapter's zeros, are too lightly trained
        # for the tests.
        is_new_part = has_gradient & (is_trained | (statistics.mean_square == 0))
        is_trained |= ~is_new_part.any() & (has_gradient.sum() > 1)
    is_constant = statistics.mean**2 >= 0.9999 * statistics.mean_square
    return is_model_trained, is_model_trained & jnp.where(
        find_matrices(tree), is_trained, ~is_constant
    )


class Prior(NamedTuple):
    """What the initial weights and the ages give, with an entry for each leaf.

    Attributes:
        scales: The size of the leaf's entries.
        update_rms: The prior RMS of an update.
        max_log_multipliers: How far training gradients may raise the step size above the prior.
        is_pretrained: 1 for pretrained leaves, and 0 for new ones.
        is_model_pretrained: The one answer for the whole model.
        has_scale: Whether the scale is about right: that of a network's initializer, or of a
            non-zero guess.
    """

    scales: jax.Array
    update_rms: jax.Array
    max_log_multipliers: jax.Array
    is_pretrained: jax.Array
    is_model_pretrained: jax.Array
    has_scale: jax.Array


def find_matrices(tree: Tree) -> np.ndarray:
    """Whether each leaf has two or more axes."""
    return np.array([x.ndim > 1 for x in jax.tree.leaves(tree)], bool)


def compute_prior(
    statistics: LeafStatistics,
    step: Step,
    ages: jax.Array,
    is_active: jax.Array,
    pretrained: bool | None,
    constants: Constants,
) -> Prior:
    """An update is `gain·scale/√H` long: `H` steps of noise then move a leaf by its own size.

    Pretrained weights are treated as being far into a run, whose length grows with their number.
    """
    is_matrix = find_matrices(step.g)
    matrix_sizes = jnp.where(is_matrix & (ages + is_active > 0), step.sizes, 0)
    is_model_pretrained, is_pretrained = _find_pretrained_leaves(
        statistics, matrix_sizes, step.g, pretrained
    )
    past_steps = constants.steps_per_parameter * jnp.sum(matrix_sizes, where=is_pretrained)
    past_steps = jnp.maximum(past_steps, _MIN_PRETRAINED_STEPS if pretrained else 0)
    horizons = ages + HORIZON_OFFSET + jnp.where(is_pretrained, past_steps, 0)
    scales = _compute_scales(statistics, step.sizes, is_matrix)
    max_logs = constants.prior_width * (ages + HORIZON_OFFSET) / horizons
    is_nonzero = statistics.mean_square > 0
    return Prior(
        scales,
        constants.gain * scales / jnp.sqrt(horizons),
        jnp.where(is_pretrained, max_logs, jnp.inf),
        step.scalar(is_pretrained),
        is_model_pretrained,
        is_nonzero | (is_nonzero & (matrix_sizes > 0)).any(),
    )
