"""The slopes of the training loss that the horizon rule follows."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from stepadapt.core import numerics
from stepadapt.core.numerics import Scalar, safe_divide
from stepadapt.core.step import Step
from stepadapt.rules.constants import Constants

# The signal averages about fifty steps, and the recent one twenty, to react to new data.
_SIGNAL_WEIGHT, _RECENT_SIGNAL_WEIGHT = 0.02, 0.05
# The slow momentum spans at least fifty steps.
_MAX_SLOW_WEIGHT = 0.02
# It is fully on above the first value of the recent signal, and off above the second of the signal.
_NOISE_SIGNAL, _OVERSHOOT_SIGNAL = 0.2, 0.5


class Slopes(NamedTuple):
    """Moving averages of the training loss's slopes. A signal is a slope over its magnitude.

    Attributes:
        mean_abs: Each leaf's `|g·(θ − θ₀)|`.
        signal: The leaves' signals, weighted by `mean_abs`. Below 0, longer steps are better.
        recent_mean_abs: `|g·(θ − average)|`.
        recent_signal: The signal of that slope. Noise makes it positive; new data, negative.
    """

    mean_abs: jax.Array
    signal: Scalar = 0.0
    recent_mean_abs: Scalar = 0.0
    recent_signal: Scalar = 0.0


def update_slopes(
    old: Slopes, step: Step, slopes: jax.Array, recent: jax.Array, is_active: jax.Array
) -> tuple[jax.Array, Slopes]:
    """This step's signal for each leaf, and the new averages."""
    signals, mean_abs = numerics.normalize_slope(slopes, old.mean_abs)
    signal = safe_divide(jnp.sum(signals * mean_abs), jnp.sum(is_active * mean_abs))
    recent_signal, recent_mean_abs = numerics.normalize_slope(recent, old.recent_mean_abs)
    weight = jnp.maximum(_SIGNAL_WEIGHT, 1 / (step.scalar(step.count) + 10))
    return signals, Slopes(
        mean_abs,
        numerics.update_average(old.signal, signal, weight),
        recent_mean_abs,
        numerics.update_average(old.recent_signal, recent_signal, _RECENT_SIGNAL_WEIGHT),
    )


def compute_slow_rates(weights: jax.Array, slopes: Slopes, c: Constants) -> jax.Array:
    """The fraction of `θ − average` that a step adds: a second, slow momentum that needs no state.

    It acts while the recent slope shows noise around a minimum, which a GAN's seldom does, and
    fades as the slope along the whole displacement shows that steps are too long.
    """
    gate = jnp.clip(slopes.recent_signal / _NOISE_SIGNAL, 0, 1)
    gate *= jnp.clip(1 - slopes.signal / _OVERSHOOT_SIGNAL, 0, 1)
    return c.slow_momentum * gate * jnp.minimum(weights, _MAX_SLOW_WEIGHT)
