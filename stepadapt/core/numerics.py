"""Arithmetic on scalars and trees that is safe in any precision."""

import contextlib
import functools
import re
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

Tree = Any
Scalar = float | jax.Array
AxisName = Hashable | tuple[Hashable, ...] | None

# For functions that are mapped over a tree: leaves of one shape are then traced only once.
per_leaf = functools.partial(jax.jit, inline=True)


def safe_divide(a: Any, b: Any) -> jax.Array:
    """`a / b`, or 0 where `b` is 0, with a finite derivative there too."""
    return jnp.where(b == 0, 0, a / jnp.where(b == 0, 1, b))


def safe_sqrt(x: Any) -> jax.Array:
    """The square root, or 0 where `x` is not positive, with a finite derivative there too."""
    return jnp.where(x > 0, jnp.sqrt(jnp.where(x > 0, x, 1)), 0)


def safe_log(x: Any) -> jax.Array:
    """The logarithm, or 0 where `x` is not positive, with a finite derivative there too."""
    return jnp.log(jnp.where(x > 0, x, 1))


def clip_magnitude(x: jax.Array, limit: jax.Array) -> jax.Array:
    """`x` with each entry, or its real and imaginary parts, clipped to `±limit`."""
    if jnp.iscomplexobj(x):
        return jax.lax.complex(clip_magnitude(x.real, limit), clip_magnitude(x.imag, limit))
    return jnp.clip(x, -limit.astype(x.dtype), limit.astype(x.dtype))


def update_average(mean: Any, sample: Any, weight: Any) -> jax.Array:
    """A moving average that gives the new sample this weight."""
    return (1 - weight) * mean + weight * sample


def normalize_slope(slope: jax.Array, mean_abs: Any) -> tuple[jax.Array, jax.Array]:
    """The slope over its recent mean magnitude, clipped to ±2, and the new mean."""
    mean_abs = jnp.where(mean_abs > 0, update_average(mean_abs, abs(slope), 0.15), abs(slope))
    return jnp.clip(safe_divide(slope, mean_abs), -2, 2), mean_abs


def is_float(x: Any) -> bool:
    """Whether the array is real or complex floating point, and so can be trained."""
    return jnp.issubdtype(jnp.result_type(x), jnp.inexact)


def promote_to_float32(x: Any) -> jax.Array:
    """The array in float32 or wider. An integer leaf, or its `float0` gradient, becomes zeros."""
    if not is_float(x):
        return jnp.zeros(jnp.shape(x), jnp.float32)
    x = jnp.zeros_like(x) if isinstance(x, jax.ShapeDtypeStruct) else jnp.asarray(x)
    return x.astype(jnp.float32) if x.dtype.itemsize < 4 else x


def create_float32_zeros(tree: Tree) -> Tree:
    """A new tree of zeros in float32 or wider, for sums that narrower types would stall."""
    return jax.tree.map(lambda x: jnp.zeros_like(promote_to_float32(x)), tree)


def replace_integer_leaves(tree: Tree) -> Tree:
    """The tree with zeros for its integer leaves, or their `float0` gradients."""
    return jax.tree.map(lambda x: x if is_float(x) else promote_to_float32(x), tree)


def materialize_params(params: Tree) -> Tree:
    """`params` for an `init`, with zeros for integer leaves and for `ShapeDtypeStruct`s."""
    return jax.tree.map(
        lambda x: jnp.zeros_like(x) if isinstance(x, jax.ShapeDtypeStruct) else x,
        replace_integer_leaves(params),
    )


def copy_aliased_buffers(state: Tree, dtype: Any, params: Tree) -> Tree:
    """A state that compiles once and can be donated: no Python numbers, and no shared buffers."""
    seen = set(map(id, jax.tree.leaves(params)))

    def copy_if_aliased(x: Any) -> jax.Array:
        if isinstance(x, bool | int | float):
            return jnp.asarray(x, {bool: bool, int: jnp.int32}.get(type(x), dtype))
        needs_copy = id(x) in seen or getattr(x, "weak_type", False)
        seen.add(id(x))
        return jnp.array(x, x.dtype) if needs_copy else x

    return jax.tree.map(copy_if_aliased, state)


def get_scalar_dtype(tree: Tree) -> Any:
    """float64 if any leaf has that precision, else float32."""
    dtypes = {jnp.result_type(x) for x in jax.tree.leaves(tree) if is_float(x)}
    return jnp.float64 if any(jnp.finfo(dtype).bits == 64 for dtype in dtypes) else jnp.float32


def get_machine_epsilon(tree: Tree) -> float:
    """The relative rounding error of the tree's least precise leaf."""
    leaves = filter(is_float, jax.tree.leaves(tree))
    return max((float(jnp.finfo(jnp.result_type(x)).eps) for x in leaves), default=0.0)


@per_leaf
def multiply(scalar: Any, x: Any) -> jax.Array:
    """`scalar · x`, in float32 or wider."""
    x = promote_to_float32(x)
    return jnp.asarray(scalar).astype(x.dtype) * x


@per_leaf
def _get_entry(stack: jax.Array, size_and_index: jax.Array) -> jax.Array:
    return jax.lax.dynamic_index_in_dim(stack, size_and_index[1], keepdims=False)


def unstack(stack: jax.Array) -> list[jax.Array]:
    """`jnp.unstack`, in a form that makes an update compile about 40% faster on a CPU.

    XLA fuses a slice into its consumer and compiles equal kernels once. With constant offsets no
    two leaves' kernels would be equal, so the barrier makes the offsets run-time values. They are
    pairs because XLA fuses scalar constants too, and replaces one that starts at 0 by an iota.
    """
    pairs = [np.array([len(stack), index], np.uint32) for index in range(len(stack))]
    return [_get_entry(stack, pair) for pair in jax.lax.optimization_barrier(pairs)]


def scale(factors: Any, tree: Tree) -> Tree:
    """The tree times a scalar, or times a vector with an entry for each leaf."""
    if jnp.ndim(factors):
        return map_leaves(_multiply_leaf, (tree,), (factors,))
    return jax.tree.map(functools.partial(multiply, factors), tree)


def _multiply_leaf(x: jax.Array, factor: jax.Array) -> jax.Array:
    return multiply(factor, x)


def map_leaves(
    function: Callable[..., Any], trees: Sequence[Tree], vectors: Sequence[jax.Array]
) -> Tree:
    """`function(*leaves, *scalars)` for each leaf, where each vector has an entry for each leaf.

    The result has the first tree's structure. `function` is traced once for each shape.
    """
    # XLA would copy the computation of a lone vector into each leaf's kernel, but does not fuse
    # a concatenation of columns. So there is always a second column.
    rows = unstack(jnp.stack([*vectors, -vectors[0]], 1))
    leaves = zip(*map(jax.tree.leaves, trees), strict=True)
    results = [_apply_with_row(function, row, *x) for row, x in zip(rows, leaves, strict=True)]
    return jax.tree.structure(trees[0]).unflatten(results)


@functools.partial(per_leaf, static_argnums=0)
def _apply_with_row(function: Callable[..., Any], row: jax.Array, *leaves: jax.Array) -> Any:
    return function(*leaves, *[*row][:-1])


def unwrap_leaf(x: Any) -> Any:
    """The only leaf of `x`, which NNX may have wrapped in a `Variable`."""
    return jax.tree.leaves(x)[0]


def cast_like(tree: Tree, like: Tree) -> Tree:
    """The tree in the other's dtypes, as `lax.cond` and `lax.scan` demand of a state."""

    def cast(x: Any, old: Any) -> Any:
        return jnp.asarray(x, jnp.result_type(old)) if is_float(old) else x

    return jax.tree.map(cast, tree, like)


def cast_updates(tree: Tree, grad: Tree) -> Tree:
    """The tree in the gradient's dtypes, with zeros that change nothing for integer leaves."""

    def cast(x: Any, g: Any) -> jax.Array:
        dtype = jnp.result_type(g)
        if is_float(g):
            return x.astype(dtype)
        return jnp.zeros(x.shape, bool if dtype == jax.dtypes.float0 else dtype)

    return jax.tree.map(cast, tree, grad)


def match_structure(name: str, tree: Tree, updates: Tree) -> Tree:
    """The part of `tree` that `updates` covers, or an error that says where they differ.

    `optax.masked` and Equinox blank out leaves of the updates, but not of the other arguments.
    """

    def is_masked(x: Any) -> bool:
        return x is None or isinstance(x, optax.MaskedNode)

    def select_leaf(path: Any, update: Any, leaf: Any) -> Any:
        if is_masked(update):
            return update
        found = jnp.shape(leaf) if isinstance(leaf, float | int) else getattr(leaf, "shape", leaf)
        if found != jnp.shape(update):
            raise ValueError(
                f"at {jax.tree_util.keystr(path) or 'the root'}, expected an array of shape "
                f"{jnp.shape(update)} and found {found!r:.80}."
            )
        return leaf

    try:
        return jax.tree.map_with_path(select_leaf, updates, tree, is_leaf=is_masked)
    except (ValueError, TypeError) as error:
        raise ValueError(
            f"The trees do not match: {name} must have the structure and shapes of the updates. "
            f"Pass the same parameters to `init` and `update`. Cause: {error!s:.400}"
        ) from None


@contextlib.contextmanager
def explain_state_mismatch(
    init: Callable[[Tree], Any], state: Any, updates: Tree
) -> Iterator[None]:
    """Gives the cause of an error that comes from a state made for other parameters."""
    try:
        yield
    except (ValueError, TypeError) as error:
        # Only after an error, since tracing `init` at every update would slow an eager loop.
        def get_shapes(tree: Tree) -> set[tuple[str, Any]]:
            leaves = jax.tree.leaves_with_path(tree)
            return {(jax.tree_util.keystr(path), jnp.shape(x)) for path, x in leaves}

        differences = get_shapes(state) ^ get_shapes(jax.eval_shape(init, updates))
        # These fields can be `None` with the same parameters.
        if paths := [
            path for path, _ in differences if not re.search(r"\.(skips|output_sign|decay)\b", path)
        ]:
            raise ValueError(
                "The trees do not match: the parameters given to `init` must have the structure "
                f"and shapes of the updates. The state differs at {min(paths)}."
            ) from error
        raise
