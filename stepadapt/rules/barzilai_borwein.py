"""The stochastic Barzilai-Borwein step size of Tan et al. (2016)."""

from typing import Any, NamedTuple, Unpack

import jax
import jax.numpy as jnp
import optax

from stepadapt.core import checks, numerics
from stepadapt.core.numerics import Scalar, Tree
from stepadapt.core.options import Options, with_options
from stepadapt.core.rule import Rule
from stepadapt.core.step import Step
from stepadapt.rules.trust_region import StepSizeLimits

# Tan et al. weight each gradient by 10/M, so that the average describes the end of the epoch.
_AVERAGE_WEIGHT_SCALE = 10
# Two epochs pass before the first estimate, so the first update is longer than in other rules.
_FIRST_MOVE = 3e-3
# Under noise `s·y` can be near zero by chance, so one epoch at most halves or doubles the step.
DEFAULT_MAX_CHANGE = 2.0
# Under noise the estimates are a random walk that can grow without bound. Constant ones are e times
# their smoothed value, so a limit below e makes the walk revert.
_MAX_SMOOTHED_RATIO = 2.0
# At 2, the normal variation between small batches' gradients would keep halving `alpha`.
DEFAULT_BRAKE = 3.0
# The gradient's mean norm spans about twenty steps, which is slower than an instability grows.
_NORM_WEIGHT = 0.05


class BarzilaiBorweinState(NamedTuple):
    """The state of Barzilai-Borwein, besides `alpha`.

    Attributes:
        origin: Where this epoch began. If `update` gets no parameters, they count as zero, and
            this moves back by each update.
        even_average: The gradient's moving average over the latest even epoch.
        odd_average: The same for odd epochs. The two alternate, so that neither is ever copied.
        log_product: For smoothing, the sum of `log(α_j·(j+1))` over the estimates so far.
        estimates: The number of those estimates.
        curvature: `|s·y| / ‖s‖²` at the latest one.
        typical_norm: A moving average of the gradient's norm.
        limits: The floor and the ceiling on `alpha`.
    """

    origin: Tree
    even_average: Tree
    odd_average: Tree
    log_product: Scalar = 0.0
    estimates: Scalar = 0.0
    curvature: Scalar = 0.0
    typical_norm: Scalar = 0.0
    limits: StepSizeLimits = StepSizeLimits()


@with_options
def scale_by_barzilai_borwein(
    steps_per_epoch: int | jax.Array,
    init_step_size: Scalar | None = None,
    *,
    average_decay: Scalar | None = None,
    smooth: bool = False,
    max_change: Scalar | None = DEFAULT_MAX_CHANGE,
    brake: Scalar | None = DEFAULT_BRAKE,
    **options: Unpack[Options],
) -> Rule:
    """Sets the step size once an epoch, from the curvature along the epoch's move.

    `α = ‖s‖² / (M·|s·y|)`, where `s` is the move over the last `M` steps and `y` the change
    between the last two epochs' gradient averages. The first two epochs keep the initial `α`.

    It costs three float32 copies of the parameters. The formula is an inverse curvature, so it
    suits directions in the gradient's units, such as momentum, and not Adam. There `α` scales as
    `1/k` if the loss is multiplied by `k`, and the run is unchanged. It needs many epochs.

    Args:
        steps_per_epoch: `M`.
        init_step_size: The first `α`. By default, the one whose update has length 0.003.
        average_decay: The decay of the gradient averages. By default Tan et al.'s `1 − 10/M`; the
            thesis uses the momentum's.
        smooth: Use Tan et al.'s smoothing: in epoch `k`, the geometric mean of `α_j·(j+1)` so
            far, divided by `k+1`.
        max_change: The largest factor between one epoch's `α` and the next. `α` also stays
            above 3% of its mean so far, at most twice its smoothed value, and under the
            update norm limit that `scale_by_proximal` has. `None` turns all of these off.
        brake: Halve `α` at once on a gradient this many times the recent ones, or `None`. An
            unstable `α` would otherwise persist for a whole epoch.
        **options: See `Options`.

    Examples:
        >>> import jax.numpy as jnp, optax, stepadapt
        >>> rule = stepadapt.scale_by_barzilai_borwein(steps_per_epoch=1, init_step_size=0.1)
        >>> tx, x = stepadapt.adapt(optax.sgd(1.0), rule), jnp.ones(2)
        >>> state = tx.init(x)
        >>> for _ in range(3):
        ...     updates, state = tx.update(4 * x, state)
        ...     x = optax.apply_updates(x, updates)
        >>> print(f"{stepadapt.step_size(state):.2f}")
        0.15

    References:
        Tan et al., Barzilai-Borwein Step Size for Stochastic Gradient Descent, NeurIPS 2016.
    """
    checks.require_count("steps_per_epoch", steps_per_epoch)
    if average_decay is not None:
        checks.require_decay_rate("average_decay", average_decay)
    checks.require_factor("max_change", max_change)
    checks.require_factor("brake", brake)

    def init(params: Tree) -> BarzilaiBorweinState:
        return BarzilaiBorweinState(*(numerics.create_float32_zeros(params) for _ in range(3)))

    def estimate_alpha(state: Any, step: Step, epoch: jax.Array) -> tuple[Any, Any, Any]:
        """Between two epochs: `alpha`, the state's scalars, and whether there was no estimate."""
        s = step.since(state.origin)
        y = optax.tree.sub(state.even_average, state.odd_average)  # its sign does not matter
        curvature = numerics.safe_divide(jnp.abs(step.dot(s, y)), step.dot(s, s))
        alpha = numerics.safe_divide(1, step.scalar(steps_per_epoch) * curvature)
        is_usable = (alpha > 0) & jnp.isfinite(alpha)
        alpha, fallback = jnp.where(is_usable, alpha, 1), step.alpha

        epoch_number = step.scalar(epoch) + 1
        log_product = state.log_product + jnp.where(is_usable, jnp.log(alpha * epoch_number), 0)
        estimates = state.estimates + step.scalar(is_usable)
        smoothed = jnp.exp(numerics.safe_divide(log_product, estimates)) / epoch_number
        if smooth:
            alpha = smoothed
        if max_change is not None:
            factor = step.scalar(max_change)
            alpha = jnp.minimum(alpha, _MAX_SMOOTHED_RATIO * smoothed)
            alpha = jnp.clip(alpha, step.alpha / factor, step.alpha * factor)
            # Steps too short for the parameters' precision measure nothing, and must grow.
            stalled = (step.dot(s, s) == 0) & (step.dot(state.odd_average, state.odd_average) > 0)
            fallback = jnp.where(stalled, factor * fallback, fallback)
        scalars = log_product, estimates, jnp.where(is_usable, curvature, state.curvature)
        return jnp.where(is_usable, alpha, fallback), scalars, ~is_usable

    def update(state: Any, step: Step) -> tuple[jax.Array, Any, dict[str, Any]]:
        epoch, index = jnp.divmod(step.count, jnp.asarray(steps_per_epoch, jnp.int32))
        is_start = index == 0
        alpha, (log_product, estimates, curvature), held = jax.lax.cond(
            is_start & (epoch >= 2) & step.started,
            lambda: estimate_alpha(state, step, epoch),
            lambda: (step.alpha, (state.log_product, state.estimates, state.curvature), False),
        )

        # A jump in the norm changes the units of the gradient and of the stored estimates.
        norm_ratio = 1.0 if max_change is None else state.limits.compute_norm_ratio(step)
        norm, typical_norm = step.norm(step.g), norm_ratio * state.typical_norm
        if brake is not None:
            should_halve = (norm > step.scalar(brake) * typical_norm) & (typical_norm > 0)
            alpha = jnp.where(should_halve, alpha / 2, alpha)
            norm_ratio = jnp.where(should_halve & (norm_ratio > 1), 2 * norm_ratio, norm_ratio)
        log_product -= estimates * jnp.log(norm_ratio)
        limits = state.limits
        if max_change is not None:
            alpha, limits = limits.apply(alpha, step)

        weight = jnp.minimum(_AVERAGE_WEIGHT_SCALE / step.scalar(steps_per_epoch), 1)
        if average_decay is not None:
            weight = 1 - step.scalar(average_decay)

        def update_mean(mean: Tree, is_current: jax.Array) -> Tree:
            decay = jnp.where(is_current, jnp.where(is_start, 0, 1 - weight), 1)
            decayed = numerics.scale(decay, mean)
            increment = numerics.scale(jnp.where(is_current, weight, 0), step.g)
            return optax.tree.add(decayed, numerics.cast_like(increment, mean))

        # This rejects parameters of other shapes that would otherwise broadcast.
        position = numerics.match_structure("params", step.position, state.origin)
        position = numerics.cast_like(position, state.origin)
        norm_weight = step.scalar(jnp.where(state.typical_norm > 0, _NORM_WEIGHT, 1))
        state = BarzilaiBorweinState(
            origin=step.seen_from_next(optax.tree.where(is_start, position, state.origin), alpha),
            even_average=update_mean(state.even_average, epoch % 2 == 0),
            odd_average=update_mean(state.odd_average, epoch % 2 == 1),
            log_product=log_product,
            estimates=estimates,
            curvature=curvature,
            typical_norm=numerics.update_average(typical_norm, norm, norm_weight),
            limits=limits,
        )
        return alpha, state, {"curvature": curvature, "held": held}

    return Rule(init, update, init_step_size, first_move=_FIRST_MOVE, **options)
