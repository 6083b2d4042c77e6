"""The constants of the horizon rule."""

from typing import NamedTuple

from stepadapt.core.numerics import Scalar

# The horizon is the update count plus this, so that the first steps are not the longest by far.
HORIZON_OFFSET = 100


class Constants(NamedTuple):
    """One set for every task. `stepadapt fit` tunes and ablates them.

    Attributes:
        gain: The prior update's RMS over the leaf's scale, times the root of the horizon.
        warmup_steps: The length of each leaf's linear warm-up.
        hold: The fraction of `total_steps` before the final linear decay.
        step_size_rate: The hypergradient rate on a leaf's log multiplier, times the horizon.
        prior_width: The log multiplier that a constant signal of 1 reaches.
        lag_gain: The weight of the slope along the recent displacement, while that is negative.
        slow_momentum: The fraction of the running average's velocity that is added to an update.
        ceiling_steps: The step at which a noisy run's ceiling on the multipliers is half open.
        steps_per_parameter: Pretrained weights count as this many past updates for each entry.
        min_decay: The initial and lowest weight decay per step, times the horizon.
        max_decay: The highest that the estimate of overfitting may choose.
        decay_steps: The step at which that estimate changes the decay fastest.
        max_drift: The growth of `‖θ − θ₀‖²` over `‖update‖²` above which a run is overfitting.
            Pure noise gives 14 under the default direction's momentum.
    """

    gain: Scalar = 0.42
    warmup_steps: Scalar = 12.0
    hold: Scalar = 0.4
    step_size_rate: Scalar = 25.0
    prior_width: Scalar = 2.5
    lag_gain: Scalar = 2.0
    slow_momentum: Scalar = 0.5
    ceiling_steps: Scalar = 5000.0
    steps_per_parameter: Scalar = 0.025
    min_decay: Scalar = 0.3
    max_decay: Scalar = 6.0
    decay_steps: Scalar = 450.0
    max_drift: Scalar = 22.5
