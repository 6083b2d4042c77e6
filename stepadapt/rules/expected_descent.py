"""The step size that maximizes the expected descent, after Köhne et al. (2023).

The formula is the authors'. The estimators are a reconstruction, and the floor is our addition:
see `docs/rules.md`.
"""

from typing import Any, Literal, NamedTuple, Unpack

import jax
import jax.numpy as jnp
import optax

from stepadapt.core import checks, numerics
from stepadapt.core.numerics import Scalar, Tree
from stepadapt.core.options import Options, with_options
from stepadapt.core.rule import Rule
from stepadapt.core.step import Step

# Within the theory's range of ½ to 1, this forgets the start of training and still averages well.
DEFAULT_POWER = 0.7
# An early estimate of L has few samples, and may be near zero.
DEFAULT_MAX_GROWTH = 2.0
# The average of V stays this fraction below G, because at G the step size would stay at zero.
_MIN_SIGNAL = 1e-3
# A loss is a sum of many rounded terms, so it is accurate only to this many ULPs.
_ROUNDING_ULPS = 16
# A gradient whose squared norm jumps by this factor is an outlier, and is left out of the averages.
_SPIKE_RATIO = 100.0
# Noise adds `α·G/4` to the loss; the floor makes that ¾ of the decrease per e-fold of steps.
_FLOOR_GAIN = 3.0
# The floor's limit, in units of 1/L. A step beyond 2/L raises the loss, and L varies by batch.
_MAX_FLOOR = 1.5
# The limit rises from 0 over this many samples of the loss, since fewer show no trend.
_FLOOR_WARMUP = 10.0
# The loss averages forget step `s` as `(s/t)^power`, fast enough for a loss that falls by decades.
_TREND_POWER = 6.0
# At that power, this many `loss_deviation / √t` are 1.3 standard errors of `loss_decrease`.
_TREND_MARGIN = 12.0
# A loss above its mean by more than this many G/L is clipped: its decay would read as progress.
_MAX_LOSS_INCREASE = 10.0


class ExpectedDescentState(NamedTuple):
    """The state of expected descent, besides `alpha`.

    Attributes:
        v: The last direction, pointing downhill; `None` if the variance comes from the loss.
        smoothness: The average of L.
        variance: The average of V, before it is clipped.
        second_moment: The average of G.
        smoothness_samples: The number of samples of L.
        moment_samples: The number of samples of V and G.
        old_moment: The last step's sample of G.
        expected: The last batch's slope along `v`, or its loss, at the point that its step reached.
        comparable: Whether that step can give a sample of V.
        loss_samples: The number of samples in `mean_loss`.
        mean_loss: The average of the loss.
        loss_decrease: The average of `−d loss / d log t`.
        loss_deviation: The average of `|loss − mean_loss|`.
    """

    v: Tree | None
    smoothness: Scalar = 0.0
    variance: Scalar = 0.0
    second_moment: Scalar = 0.0
    smoothness_samples: Scalar = 0.0
    moment_samples: Scalar = 0.0
    old_moment: Scalar = 0.0
    expected: Scalar = 0.0
    comparable: jax.Array | bool = False
    loss_samples: Scalar = 0.0
    mean_loss: Scalar = 0.0
    loss_decrease: Scalar = 0.0
    loss_deviation: Scalar = 0.0


def _clip_variance(state: ExpectedDescentState) -> jax.Array:
    return jnp.clip(state.variance, 0, (1 - _MIN_SIGNAL) * state.second_moment)


def _update_loss_trend(state: Any, value: jax.Array) -> ExpectedDescentState:
    """Samples `loss_decrease`, from `mean_loss` lagging the loss by `1/_TREND_POWER` in `log t`."""
    is_valid, is_first = jnp.isfinite(value), state.loss_samples == 0
    limit = _MAX_LOSS_INCREASE * numerics.safe_divide(state.second_moment, state.smoothness)
    increase = jnp.minimum(value - state.mean_loss, jnp.where(limit > 0, limit, jnp.inf))
    increase = jnp.where(is_valid & ~is_first, increase, 0)
    weight = _TREND_POWER / (state.loss_samples + _TREND_POWER)
    return state._replace(
        loss_samples=state.loss_samples + is_valid.astype(value.dtype),
        mean_loss=jnp.where(is_valid & is_first, value, state.mean_loss + weight * increase),
        loss_decrease=numerics.update_average(
            state.loss_decrease, -_TREND_POWER * increase, weight
        ),
        loss_deviation=numerics.update_average(state.loss_deviation, jnp.abs(increase), weight),
    )


def _compute_floor(state: Any) -> jax.Array:
    """The step size whose noise costs about as much as the loss still decreases, within 1.5/L."""
    noise = numerics.safe_divide(state.loss_deviation, numerics.safe_sqrt(state.loss_samples))
    decrease = state.loss_decrease - _TREND_MARGIN * noise
    limit = _MAX_FLOOR * jnp.minimum(state.loss_samples / _FLOOR_WARMUP, 1)
    return jnp.minimum(
        _FLOOR_GAIN * numerics.safe_divide(decrease, state.second_moment),
        numerics.safe_divide(limit, state.smoothness),
    )


@with_options
def scale_by_expected_descent(
    init_step_size: Scalar | None = None,
    *,
    variance_from: Literal["gradient", "loss"] = "gradient",
    power: Scalar = DEFAULT_POWER,
    max_growth: Scalar | None = DEFAULT_MAX_GROWTH,
    backtrack: bool = True,
    floor: bool = True,
    **options: Unpack[Options],
) -> Rule:
    """Takes the step size that maximizes this step's expected descent, or a floor.

    `α = (G − V) / (L·G)`, from running estimates of the smoothness `L`, the gradient's variance
    `V` and `G = E‖g‖²`. Behind a preconditioner such as `optax.rmsprop(1.0)`, each `‖g‖²` is
    `−g·v`. The theory does not cover momentum. On a network this formula soon gives a step size
    far too small, so a floor of our own keeps `α` up for as long as the loss keeps decreasing.
    With `max_growth=None, backtrack=False` the rule is the poster's formula alone.

    `update` needs the parameters, `value=` and `value_fn=`, which must give the loss on the same
    batch with the same dropout. It costs one more forward pass, and at most one copy of the
    parameters. If the loss is multiplied by `k`, `α` over SGD scales as `1/k`, and the run is
    unchanged. The floor has no effect while the loss rises, as it can when the objective changes.

    Args:
        init_step_size: The first `α`. By default, the one whose update has length 0.001.
        variance_from: Estimate `V` from successive gradients, or from successive losses, which
            needs no copy of the parameters but is far noisier.
        power: The `k`-th sample has weight `k^-power`, with `½ < power ≤ 1`.
        max_growth: The largest factor by which a step raises `α`, or `None`. Where a step is too
            short for `L` to show above rounding, `α` grows by this factor.
        backtrack: Shorten a step that would raise its own batch's loss to about `1/L` for that
            batch, and the step along an outlier gradient to the typical length.
        floor: Keep `α` at or above `min(3·D/G, 1.5/L)`, where `D` is the loss's decrease per
            e-fold of steps, less its noise. That is unstable without `backtrack`, so
            `backtrack=False` disables it too.
        **options: See `Options`.

    Examples:
        >>> import jax, jax.numpy as jnp, optax, stepadapt
        >>> tx = stepadapt.adapt(optax.sgd(1.0), stepadapt.scale_by_expected_descent(0.2))
        >>> loss, x = lambda x: 2 * jnp.sum(x**2), jnp.ones(2)
        >>> value, g = jax.value_and_grad(loss)(x)
        >>> updates, state = tx.update(g, tx.init(x), x, value=value, value_fn=loss)
        >>> print(f"{stepadapt.diagnostics(state)['L']:.2f}")
        4.00

    References:
        Köhne et al., Adaptive Step Sizes for Preconditioned Stochastic Gradient Descent, 2023.
    """
    checks.require_one_of("value of variance_from", variance_from, ("gradient", "loss"))
    checks.require("power", power, lambda p: 0.5 < p <= 1, "above 0.5 and at most 1")
    checks.require_factor("max_growth", max_growth)

    def init(params: Tree) -> ExpectedDescentState:
        v = optax.tree.zeros_like(params) if variance_from == "gradient" else None
        return ExpectedDescentState(v)

    def compute_weight(sample_count: jax.Array, is_valid: jax.Array) -> jax.Array:
        return jnp.where(is_valid, (sample_count + 1) ** -jnp.asarray(power, sample_count.dtype), 0)

    def update_moments(state: Any, step: Step, value: jax.Array, is_spike: Any) -> Any:
        """Samples V: how much worse the last step is on a new batch than on its own."""
        if state.v is None:
            variance = numerics.safe_divide(value - state.expected, step.last_step_size)
        else:
            variance = step.dot(step.g, state.v) - state.expected
        is_valid = state.comparable & jnp.isfinite(variance) & ~is_spike
        variance = jnp.where(is_valid, variance, 0)
        weight = compute_weight(state.moment_samples, is_valid)
        return state._replace(
            variance=numerics.update_average(state.variance, variance, weight),
            second_moment=numerics.update_average(state.second_moment, state.old_moment, weight),
            moment_samples=state.moment_samples + is_valid.astype(weight.dtype),
        )

    def propose_step_size(state: Any, step: Step) -> tuple[jax.Array, jax.Array]:
        """The next `alpha`, and whether it comes from the estimates."""
        noise_fraction = numerics.safe_divide(_clip_variance(state), state.second_moment)
        has_estimate = state.smoothness > 0
        alpha = numerics.safe_divide(1 - noise_fraction, state.smoothness)
        if floor and backtrack:
            alpha = jnp.maximum(alpha, _compute_floor(state))
        if max_growth is None:
            return jnp.where(has_estimate, alpha, step.alpha), has_estimate
        has_moved = (state.old_moment > 0) & (step.last_step_size > 0)
        ceiling = step.alpha * jnp.where(has_moved, jnp.asarray(max_growth, alpha.dtype), 1)
        return jnp.where(has_estimate, jnp.minimum(alpha, ceiling), ceiling), has_estimate

    def update(state: Any, step: Step) -> tuple[jax.Array, Any, dict[str, Any]]:
        epsilon, value = numerics.get_machine_epsilon(step.value), step.scalar(step.value)
        moment = jnp.maximum(-step.dot(step.g, step.v), 0)
        typical = jnp.maximum(state.second_moment, state.old_moment)
        is_spike = (typical > 0) & (moment > _SPIKE_RATIO * typical)
        state = update_moments(_update_loss_trend(state, value), step, value, is_spike)
        alpha, has_estimate = propose_step_size(state, step)
        if backtrack:
            norm_ratio = numerics.safe_sqrt(numerics.safe_divide(typical, moment))
            alpha *= jnp.where(is_spike, norm_ratio, 1)
        alpha = step.bounded(alpha)

        # The probe leaves out weight decay, whose effect on the loss is not curvature.
        length = alpha * step.multiplier
        next_value = step.value_after(alpha)
        is_finite = jnp.isfinite(next_value) & jnp.isfinite(value)
        excess = jnp.where(is_finite, next_value - value + length * moment, 0)
        rounding = _ROUNDING_ULPS * epsilon * jnp.where(is_finite, jnp.abs(value), 0)
        smoothness = numerics.safe_divide(2 * numerics.safe_divide(excess, length * moment), length)
        is_valid = (moment > 0) & (jnp.abs(excess) > rounding) & jnp.isfinite(smoothness)
        smoothness = jnp.where(is_valid, smoothness, 0)

        weight = compute_weight(state.smoothness_samples, is_valid & ~is_spike)
        mean_smoothness = numerics.update_average(
            state.smoothness, jnp.maximum(smoothness, 0), weight
        )

        probed_alpha = alpha
        if backtrack:
            raises_loss = is_valid & (length * smoothness > 2)
            # A floor above 1/L keeps its multiple, now of this batch's 1/L.
            multiple = jnp.clip(_compute_floor(state) * state.smoothness, 1) if floor else 1
            shortened = multiple * numerics.safe_divide(alpha, length * smoothness)
            alpha = jnp.where(raises_loss, shortened, alpha)
            alpha = step.bounded(jnp.where(is_finite, alpha, _MIN_SIGNAL * alpha))
        if state.v is None:
            expected = jnp.where(is_finite, next_value, 0)
            comparable = is_finite & (alpha == probed_alpha)
        else:
            # With this batch's own L, high-curvature batches would have more weight here than in
            # the mean that divides the step size, which would grow without bound on small batches.
            expected = moment * (alpha * step.multiplier * mean_smoothness - 1)
            comparable = is_finite
        state = state._replace(
            v=None if state.v is None else step.v,
            smoothness=mean_smoothness,
            smoothness_samples=state.smoothness_samples + (weight > 0).astype(alpha.dtype),
            old_moment=moment,
            expected=expected,
            comparable=comparable & (length * moment > 0) & ~is_spike,
        )
        estimates = {"L": mean_smoothness, "V": _clip_variance(state), "G": state.second_moment}
        return alpha, state, estimates | {"held": ~has_estimate}

    return Rule(init, update, init_step_size, **options)
