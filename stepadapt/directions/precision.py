"""Running an Optax transformation in float32 or wider."""

from typing import Any

import jax
import optax

from stepadapt.core import numerics
from stepadapt.core.numerics import Tree


def in_float32(direction: optax.GradientTransformation) -> optax.GradientTransformation:
    """Returns `direction` with its state and arithmetic in float32 or wider.

    In bfloat16 a moving average stalls: with a decay of 0.99, that of ones settles at 0.84.
    """

    def promote(tree: Tree) -> Tree:
        return jax.tree.map(numerics.promote_to_float32, tree)

    def update(updates: Tree, state: Any, params: Tree | None = None) -> tuple[Tree, Any]:
        # Optax's bias correction raises a float to an integer power, which strict mode forbids.
        with jax.numpy_dtype_promotion("standard"):
            updates, new_state = direction.update(promote(updates), state, params)
        return updates, numerics.cast_like(new_state, state)

    return optax.GradientTransformation(lambda params: direction.init(promote(params)), update)
