"""The direction of the published rules."""

import jax
import optax

from stepadapt.core import checks, numerics
from stepadapt.core.numerics import Scalar
from stepadapt.directions.precision import in_float32


def momentum(decay: Scalar = 0.9) -> optax.GradientTransformation:
    """The thesis's direction: `m ← decay·m + (1 − decay)·g`, and `v = −m`.

    It is Optax's `ema`, kept in float32 or wider; its output is that wide too.

    Args:
        decay: The thesis's `μ`, which it sets to 0.99.

    Examples:
        >>> import jax.numpy as jnp, stepadapt
        >>> tx, g = stepadapt.momentum(0.75), jnp.ones(2)
        >>> print(tx.update(g, tx.init(g))[0])
        [-0.25 -0.25]
    """
    checks.require_decay_rate("decay", decay)
    if isinstance(decay, jax.Array):
        decay = numerics.promote_to_float32(decay)
    return in_float32(optax.chain(optax.ema(decay, debias=False), optax.scale(-1.0)))
