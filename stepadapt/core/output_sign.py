"""Detects a negation after the rule, as in `chain(scale_by_adam(), rule, scale(-1))`.

A rule outputs a descent step, but Optax's `scale_by_*` convention leaves the negation to a later
transformation. Only the parameters show which applies, so their displacement is compared with the
last update. Both are reduced to a few fixed projections, which avoids a copy of the parameters.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from stepadapt.core import numerics
from stepadapt.core.numerics import Tree

_PROJECTION_COUNT = 4
# Clipping or projecting the parameters must not be mistaken for a negation.
_MIN_COSINE = 0.99


class OutputSign(NamedTuple):
    """The detector's state.

    Attributes:
        sign: -1 while the updates are negated downstream; 1, which is final, once they are seen
            to be applied as they are; 0 until either is observed.
        params_projection: The projections of the last parameters.
        update_projection: The projections of the last output.
    """

    sign: jax.Array
    params_projection: jax.Array
    update_projection: jax.Array


def init_output_sign(dtype: Any) -> OutputSign:
    """The state before the first update."""
    return OutputSign(jnp.zeros((), dtype), *jnp.zeros((2, _PROJECTION_COUNT), dtype))


@numerics.per_leaf
def _create_weights(x: jax.Array, leaf_index: Any, frequency: jax.Array) -> jax.Array:
    """Deterministic pseudo-random weights in the shape of `x`."""
    indices = jnp.indices(x.shape, frequency.dtype, sparse=True)
    phase = sum((index * (axis + 2) ** 0.5 for axis, index in enumerate(indices)), leaf_index + 1)
    return jnp.sin(frequency * phase)


def correct_output_sign(
    state: OutputSign,
    updates: Tree,
    params: Tree,
    is_uphill: jax.Array,
    dot: Callable[[Tree, Tree], jax.Array],
) -> tuple[Tree, OutputSign]:
    """`updates`, negated if a later transformation negates them again, and the next state.

    Args:
        is_uphill: Whether the direction points uphill. If not, no negation is expected.
        dot: The inner product of two trees, over all devices.
    """

    def project(frequency: jax.Array) -> tuple[jax.Array, jax.Array]:
        leaves = enumerate(jax.tree.leaves(updates))
        weights = [_create_weights(x, float(index), frequency) for index, x in leaves]
        return dot(params, weights), dot(updates, weights)

    def observe() -> OutputSign:
        frequencies = jnp.arange(1, _PROJECTION_COUNT + 1, dtype=state.sign.dtype)
        params_projection, update_projection = jax.lax.map(project, frequencies)
        actual, expected = params_projection - state.params_projection, state.update_projection
        norms = jnp.linalg.norm(actual) * jnp.linalg.norm(expected)
        cosine = numerics.safe_divide(jnp.sum(actual * expected), norms)
        sign = jnp.where(jnp.abs(cosine) > _MIN_COSINE, jnp.sign(cosine), state.sign)
        update_projection = jnp.where(sign < 0, -update_projection, update_projection)
        return jax.lax.stop_gradient(OutputSign(sign, params_projection, update_projection))

    state = jax.lax.cond(is_uphill & (state.sign <= 0), observe, lambda: state)
    return numerics.scale(jnp.where(state.sign < 0, -1, 1), updates), state
