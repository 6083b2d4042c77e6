"""The trust regions of the proximal rules, and the limits that they share with Barzilai-Borwein."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from stepadapt.core import checks, numerics
from stepadapt.core.numerics import Scalar, Tree, safe_divide, update_average
from stepadapt.core.step import Step

# A typical slope changes the step size by 5%: a factor of ten in fifty steps.
DEFAULT_TRUST = 0.05
# The mean slope averages about ten steps, so that it follows the step size that it depends on.
_SLOPE_WEIGHT = 0.1
# One step at most halves or doubles the step size, whatever its slope.
_MAX_FACTOR = 2.0
# Parameters count as projected only beyond this multiple of the rounding error.
_ROUNDING_MARGIN = 4

# Low enough that a step size which correctly falls as 1/t never reaches the floor.
_FLOOR_FRACTION = 0.03
# A direction's norm stays within this factor of its mean, unless the loss has changed.
_MAX_NORM_RATIO = 2.0
# The mean norm averages a hundred steps, so that it changes more slowly than momentum.
_NORM_WEIGHT = 0.01

# `log ‖g‖` is averaged over this many steps, and the first window only sets the baseline.
_WINDOW = 10
# A decrease of `log ‖g‖` by more than this is progress, and does not lower the baseline further.
_MAX_LOG_DECREASE = 1.0
# An increase of `log ‖g‖` by this much, a doubling, activates the update norm limit fully.
_FULL_LOG_INCREASE = 0.7
# The update norm is then at most this fraction of `‖θ‖ / √active_steps`.
_MAX_RELATIVE_UPDATE = 0.05
# Parameters that grow by this factor under the limit are making progress, which resets it.
_RESET_GROWTH = 1.5


class UpdateNormLimit(NamedTuple):
    """Limits the update's norm once the gradient's grows, which minimization seldom causes.

    In adversarial training the iterates rotate, so the slope along the last step stays negative far
    beyond the step size at which they spiral outwards. Small initial weights also increase the
    gradient as they grow, but they keep growing under the limit, which then resets.

    Attributes:
        active_steps: The first window's steps, plus the activation summed over later ones.
        log_norm: A moving average of `log ‖g‖`.
        initial_log_norm: Its value after the first window.
        min_log_norm: Its minimum since then.
        max_increase: Its largest excess over that minimum. The maximum keeps the limit active
            while the gradient's norm oscillates.
        params_norm: The largest `‖θ‖` before the limit was fully active.
    """

    active_steps: Scalar = 0.0
    log_norm: Scalar = 0.0
    initial_log_norm: Scalar = 0.0
    min_log_norm: Scalar = 0.0
    max_increase: Scalar = 0.0
    params_norm: Scalar = 0.0

    def apply(self, alpha: jax.Array, step: Step) -> tuple[jax.Array, "UpdateNormLimit"]:
        """`alpha` within the limit, and the next state."""
        if step.params is None:
            return alpha, self
        norm, is_first_window = step.norm(step.g), self.active_steps < _WINDOW
        change = numerics.safe_log(norm) - self.log_norm
        change = jnp.where(is_first_window, change, jnp.clip(change, -1, 1))  # bounds one spike
        change /= jnp.minimum(self.active_steps + 1, _WINDOW)
        log_norm = self.log_norm + jnp.where(norm > 0, change, 0)
        initial = jnp.where(is_first_window, log_norm, self.initial_log_norm)
        minimum = jnp.minimum(self.min_log_norm, jnp.maximum(log_norm, initial - _MAX_LOG_DECREASE))
        minimum = jnp.where(is_first_window, log_norm, minimum)
        increase = jnp.maximum(self.max_increase, log_norm - minimum)

        # The fourth power, since noise alone produces half of the full increase.
        activation = jnp.minimum(increase / _FULL_LOG_INCREASE, 1) ** 4
        steps = self.active_steps + jnp.where(
            norm > 0, jnp.where(is_first_window, 1, activation), 0
        )
        params_norm = jnp.maximum(step.norm(step.params), self.params_norm)
        update_norm = alpha * step.norm(step.v)
        excess = safe_divide(
            activation * update_norm * numerics.safe_sqrt(steps), _MAX_RELATIVE_UPDATE * params_norm
        )

        baseline = jnp.where(self.max_increase < _FULL_LOG_INCREASE, params_norm, self.params_norm)
        state = UpdateNormLimit(steps, log_norm, initial, minimum, increase, baseline)
        should_reset = params_norm > _RESET_GROWTH * baseline
        state = jax.tree.map(lambda x: jnp.where(should_reset, 0, x), state)
        return alpha / jnp.maximum(excess, 1), state


class StepSizeLimits(NamedTuple):
    """The floor and the ceilings on a scale-invariant rule's `alpha`.

    Attributes:
        mean_alpha: The mean of `alpha` over the run.
        mean_update_norm: The mean of `alpha·‖v‖`.
        mean_v_norm: A slow moving average of `‖v‖`.
        norm_limit: The limit for adversarial training.
    """

    mean_alpha: Scalar = 0.0
    mean_update_norm: Scalar = 0.0
    mean_v_norm: Scalar = 0.0
    norm_limit: UpdateNormLimit = UpdateNormLimit()

    def compute_norm_ratio(self, step: Step) -> jax.Array:
        """The factor by which `‖v‖` exceeds twice its mean, or 1."""
        return jnp.maximum(safe_divide(step.norm(step.v), _MAX_NORM_RATIO * self.mean_v_norm), 1)

    def apply(self, alpha: jax.Array, step: Step) -> tuple[jax.Array, "StepSizeLimits"]:
        """`alpha` within the limits, and the next state.

        When the loss's scale jumps, a direction such as momentum grows faster than a rule can
        adapt, so `alpha` is divided by the norm ratio at once.

        A rule that measures only noise is a random walk in `log α`, and would need thousands of
        steps to recover. So `alpha` stays above a small fraction of its mean, unless the gradients
        have grown so much that this would force a large update.
        """
        norm, weight = step.norm(step.v), 1 / (step.scalar(step.count) + 1)
        norm_ratio = self.compute_norm_ratio(step)
        reference = jnp.minimum(self.mean_alpha, safe_divide(self.mean_update_norm, norm))
        alpha, norm_limit = self.norm_limit.apply(alpha / norm_ratio, step)
        # The last `alpha` was above its floor. If this floor is far higher, a spike has ended.
        spike_ended = step.alpha < _FLOOR_FRACTION / 10 * reference
        alpha = jnp.maximum(
            alpha, jnp.where(spike_ended, 1, step.scalar(_FLOOR_FRACTION)) * reference
        )

        norm_weight = jnp.where(self.mean_v_norm > 0, jnp.maximum(weight, _NORM_WEIGHT), 1)
        return alpha, StepSizeLimits(
            update_average(self.mean_alpha, alpha, weight),
            update_average(self.mean_update_norm, alpha * norm, weight),
            update_average(
                self.mean_v_norm * norm_ratio, norm, jnp.where(norm > 0, norm_weight, 0)
            ),
            norm_limit,
        )


class FixedTrustRegion:
    """The trust region of an explicit `beta`, which leaves the formula as published.

    Attributes:
        step_size: The step size of the measured step; 1 if there was none.
        slope: The slope at its end.
        alpha: The region's center.
        beta: Its size.
    """

    def __init__(self, step: Step, v: Tree, slope: jax.Array, beta: Scalar, relative: bool) -> None:
        self._step, self._measured = step, (step.last_step_size != 0) & jnp.isfinite(slope)
        self.step_size = jnp.where(self._measured, step.last_step_size, 1)
        self.slope = jnp.where(self._measured, slope, 0)
        self.alpha, self.beta = step.alpha, step.scalar(beta)
        if relative:
            max_slope = step.norm(step.g) * numerics.safe_sqrt(step.dot(v, v))
            self._measured &= max_slope > 0
            self.alpha = self.step_size
            self.beta *= self.step_size / jnp.where(max_slope > 0, max_slope, 1)
        self._inverse_multiplier = step.alpha / self.alpha if relative else 1

    def accept(self, point: jax.Array, usable: Any) -> tuple[jax.Array, None, jax.Array]:
        """The next `alpha` from the proximal point, the region's state, and whether it was held."""
        usable &= self._measured & jnp.isfinite(point) & ~self._step.annealing
        return jnp.where(usable, point * self._inverse_multiplier, self._step.alpha), None, ~usable


class ScaleInvariantState(NamedTuple):
    """The state of `ScaleInvariantTrustRegion`.

    Attributes:
        mean_slope: A moving average of `|g·v|`, or of `‖g‖‖v‖` in the multiplicative form.
        v_norm: The norm of the last direction.
        expected_v_dot_params: `v·θ` after the last step, if the update was applied unchanged.
        limits: The floor and the ceilings on `alpha`.
    """

    mean_slope: Scalar = 0.0
    v_norm: Scalar = 0.0
    expected_v_dot_params: Scalar = 0.0
    limits: StepSizeLimits = StepSizeLimits()


class ScaleInvariantTrustRegion:
    """`β = trust · α / mean|g·v|`, so that a typical slope changes `α` by the fraction `trust`.

    Its attributes are those of `FixedTrustRegion`.
    """

    def __init__(
        self, state: Any, step: Step, v: Tree, slope: jax.Array, trust: Scalar, relative: bool
    ) -> None:
        has_moved = (state.v_norm > 0) & (step.last_step_size != 0) & jnp.isfinite(slope)
        slope = jnp.where(jnp.isfinite(slope), slope, 0)
        magnitude = step.norm(step.g) * state.v_norm if relative else jnp.abs(slope)
        weight = step.scalar(jnp.where(state.mean_slope > 0, _SLOPE_WEIGHT, 1))
        mean_slope = update_average(state.mean_slope, magnitude, weight)
        self._state, self._step = state._replace(mean_slope=mean_slope), step
        self._measured = has_moved & (mean_slope > 0)

        self.step_size = self.alpha = jnp.where(has_moved, step.last_step_size, 1)
        self.slope = slope + _compute_projected_fraction(state, step, v) * state.mean_slope
        self.beta = step.scalar(trust) * self.alpha / jnp.where(mean_slope > 0, mean_slope, 1)

    def accept(self, point: jax.Array, usable: Any) -> tuple[jax.Array, Any, jax.Array]:
        """The next `alpha` from the proximal point, the region's state, and whether it was held."""
        step = self._step
        # Holding on an unusable fit would drop exactly the steps that ask for growth, and under
        # noise `alpha` would drift to zero. So it falls back to the linear model.
        point = jnp.where(usable & jnp.isfinite(point), point, self.alpha - self.beta * self.slope)
        factor = jnp.clip(point / self.alpha, 1 / _MAX_FACTOR, _MAX_FACTOR)
        is_held = ~self._measured | ~jnp.isfinite(factor) | step.annealing
        alpha, limits = self._state.limits.apply(step.alpha * jnp.where(is_held, 1, factor), step)
        state = ScaleInvariantState(
            self._state.mean_slope, step.norm(step.v), _predict_v_dot_params(step, alpha), limits
        )
        return alpha, state, is_held


def _predict_v_dot_params(step: Step, alpha: jax.Array) -> Scalar:
    """`v·(θ + update)`."""
    if step.params is None:
        return 0.0
    step_size = step.bounded(alpha) * step.multiplier
    decayed = (1 - step_size * step.decay_rates) * step.leaf_dots(step.v, step.params)
    return jnp.sum(decayed) + step_size * step.dot(step.v, step.v)


def _compute_projected_fraction(state: ScaleInvariantState, step: Step, v: Tree) -> Scalar:
    """The fraction of the last step that the caller undid by projecting or clipping `params`.

    A constrained parameter's slope stays negative for any step size, and would increase `alpha`
    until the unconstrained ones diverged.
    """
    if step.params is None:
        return 0.0
    shortfall = state.expected_v_dot_params - step.dot(v, step.params)
    rounding = numerics.get_machine_epsilon(step.params) * state.v_norm * step.norm(step.params)
    fraction = safe_divide(shortfall, step.last_step_size * state.v_norm**2)
    return jnp.where(shortfall > _ROUNDING_MARGIN * rounding, jnp.clip(fraction, 0, 1), 0)


class TrustRegionConfig:
    """The arguments of HD, PQ and `scale_by_proximal` that select one of the two regions."""

    def __init__(self, beta: Scalar | None, trust: Scalar, multiplicative: bool) -> None:
        self._trust, self._multiplicative = checks.require_positive("trust", trust), multiplicative
        self._beta = None if beta is None else checks.require_positive_or_infinite("beta", beta)

    def init(self) -> ScaleInvariantState | None:
        """The region's initial state."""
        return ScaleInvariantState() if self._beta is None else None

    def create_region(self, state: Any, step: Step, v: Tree, slope: jax.Array) -> Any:
        """This step's region, given the slope at the end of the last step, which was along `v`."""
        if self._beta is not None:
            return FixedTrustRegion(step, v, slope, self._beta, self._multiplicative)
        return ScaleInvariantTrustRegion(state, step, v, slope, self._trust, self._multiplicative)
