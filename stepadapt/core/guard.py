"""Skips a step whose gradient or direction is not finite."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from stepadapt.core import numerics
from stepadapt.core.numerics import Tree

# Longer than the run of overflows with which dynamic loss scaling finds its scale.
MAX_CONSECUTIVE_ERRORS = 20


class SkipCounts(NamedTuple):
    """The number of skipped steps, in total and since the last finite one."""

    skipped: jax.Array
    skipped_in_a_row: jax.Array


def init_skip_counts() -> SkipCounts:
    """The counts before the first step."""
    return SkipCounts(jnp.zeros((), jnp.int32), jnp.zeros((), jnp.int32))


def skip_unless_finite(
    is_finite: jax.Array,
    take_step: Callable[[], tuple[Tree, Any]],
    grad: Tree,
    state: Any,
    counts: SkipCounts,
    max_consecutive_errors: Any = MAX_CONSECUTIVE_ERRORS,
) -> tuple[Tree, Any, SkipCounts]:
    """The updates and the state from `take_step()`, or else zeros and `state`; and the new counts.

    After more than `max_consecutive_errors` skips in a row the updates are NaN, so that a diverged
    run is visible in its loss.
    """
    counts = SkipCounts(
        jnp.where(is_finite, counts.skipped, optax.safe_increment(counts.skipped)),
        jnp.where(is_finite, 0, optax.safe_increment(counts.skipped_in_a_row)),
    )
    limit = jnp.asarray(max_consecutive_errors, jnp.float32)
    fill = jnp.where(counts.skipped_in_a_row.astype(jnp.float32) > limit, jnp.nan, 0.0)
    like = numerics.replace_integer_leaves(grad), state

    def skip() -> tuple[Tree, Any]:
        return jax.tree.map(lambda g: jnp.full_like(g, fill), like[0]), state

    # A `where` on each leaf would keep both states in memory: three more copies of the parameters.
    updates, state = jax.lax.cond(is_finite, lambda: numerics.cast_like(take_step(), like), skip)
    return numerics.cast_updates(updates, grad), state, counts
