"""The horizon rule, behind `auto`. `docs/auto.md` explains and measures each part."""

from typing import Any, NamedTuple, Unpack

import jax
import jax.numpy as jnp
import optax

from stepadapt import averaging
from stepadapt.core import checks, inner_products, numerics
from stepadapt.core.numerics import Scalar, Tree, safe_divide, safe_log, safe_sqrt
from stepadapt.core.options import Options, validate_options, with_options
from stepadapt.core.rule import Rule
from stepadapt.core.step import MAX_DECAY, Step
from stepadapt.rules import weight_decay
from stepadapt.rules.constants import HORIZON_OFFSET, Constants
from stepadapt.rules.prior import LeafStatistics, compute_prior, update_statistics
from stepadapt.rules.slopes import Slopes, compute_slow_rates, update_slopes

__all__ = ["Constants", "scale_by_horizon"]

# An entry's scale is at least this fraction of its magnitude, so that it can outgrow its leaf.
_ENTRY_SCALE = 0.15
# Under noise, a direction with momentum has about this fraction of its peak RMS.
_NOISE_OVER_PEAK = 0.3
# A step size is never more than 20 times its prior.
_MAX_LOG_MULTIPLIER = 3.0
# Past `total_steps` the run continues at this fraction of the step size.
_FINAL_MULTIPLIER = 0.03


class HorizonState(NamedTuple):
    """The state of `scale_by_horizon`. The vectors have an entry for each leaf.

    Attributes:
        origin: `θ₀`. If `update` gets no parameters, they count as zero, and this moves back by
            each update.
        average: What `eval_params` reads.
        statistics: Those of `θ₀`.
        slopes: What the multipliers follow.
        decay: The adaptive weight decay, or `None` if there is none.
        ages: The number of updates on which the leaf had a gradient.
        priors: The last prior step sizes, which `alpha` is a multiple of; 0 if there are none.
        direction_rms: The direction's mean RMS over the run.
        peak_direction_rms: Its highest.
    """

    origin: Tree
    average: averaging.Average
    statistics: LeafStatistics
    slopes: Slopes
    decay: weight_decay.DecayState | None
    ages: jax.Array
    priors: jax.Array
    direction_rms: Scalar = 0.0
    peak_direction_rms: Scalar = 0.0


def _select_origin(origin: jax.Array, x: jax.Array, age: jax.Array) -> jax.Array:
    """A leaf's origin is its value at its first gradient, since it may be loaded after `init`."""
    return jnp.where(age > 0, origin, x.astype(origin.dtype))


def _compute_direction(
    v: jax.Array, x: jax.Array, origin: jax.Array, average: jax.Array, *scalars: Any
) -> jax.Array:
    """One leaf's update over its step size: both momenta at each entry's scale, minus the decay."""
    entry_scale, min_scale, slow_rate, max_slow, decay, mean, is_pretrained = scalars
    origin = origin.astype(x.dtype)
    magnitude = jnp.maximum(abs(x), abs(origin)).astype(entry_scale.dtype)
    scales = jnp.maximum(min_scale, entry_scale * magnitude)
    # Without the bound, a loop that scales the updates or resets weights would feed back on itself.
    slow = numerics.multiply(slow_rate, x - average.astype(x.dtype))
    slow = numerics.clip_magnitude(slow, max_slow * scales)
    offset = weight_decay.subtract_target(x, origin, mean, is_pretrained)
    return numerics.multiply(scales, v) + slow - numerics.multiply(decay, offset)


def _measure_direction(state: HorizonState, step: Step, is_active: jax.Array) -> tuple[Any, ...]:
    """The mean and the peak of the direction's RMS, and its unit, which is its RMS under noise."""
    mean_squares = safe_divide(step.leaf_dots(step.v, step.v), step.sizes)
    rms = safe_sqrt(safe_divide(jnp.sum(is_active * mean_squares), is_active.sum()))
    mean, peak = state.direction_rms, state.peak_direction_rms
    # An unnormalized direction can spike, which must not shorten the rest of the run's steps.
    sample = jnp.where(peak > 0, jnp.minimum(rms, 2 * peak), rms)
    weight = jnp.where(mean > 0, 2 / (step.scalar(step.count) + 2), 1)
    mean = jnp.where(rms > 0, numerics.update_average(mean, sample, weight), mean)
    # The mean alone would let a sudden rise through, and would slow a run without noise.
    unit = jnp.minimum(jnp.maximum(mean, rms / 2), _NOISE_OVER_PEAK * jnp.maximum(peak, rms))
    return mean, jnp.maximum(peak, sample), unit


def _compute_ceiling(count: Any, consistency: Any, warmup: Any, c: Constants) -> jax.Array:
    """The highest log multiplier. Under noise it starts at 0, and rises with `count`.

    Under noise, momentum shrinks the direction, so its `consistency`, the mean RMS over the peak,
    is far below 1. There an early negative signal may come from a moving target, as in a GAN.
    """
    fraction = jnp.maximum(count / (count + c.ceiling_steps), warmup * consistency**8)
    return _MAX_LOG_MULTIPLIER * fraction


def _create_final_decay(total_steps: Any, hold: Scalar) -> optax.Schedule:
    def schedule(count: Any) -> jax.Array:
        total, count = jnp.asarray(total_steps, jnp.float32), count.astype(jnp.float32)
        multiplier = jnp.clip((total - count) / ((1 - hold) * total), 0, 1)
        return jnp.where(count < total, multiplier, _FINAL_MULTIPLIER)

    return schedule


@with_options
def scale_by_horizon(
    total_steps: int | jax.Array | None = None,
    *,
    boldness: Scalar = 1.0,
    pretrained: bool | None = None,
    own_decay: bool = True,
    constants: Constants = Constants(),  # noqa: B008
    **options: Unpack[Options],
) -> Rule:
    """Sets each leaf's step size, and the weight decay, by hypergradient descent.

    At step `t` the horizon is `H = t + 100`. A leaf's update has the RMS `m·gain·scale/√H`, where
    `scale` is its initial RMS. The multiplier `m` takes a proximal step on the slope along the
    leaf's displacement:

        log m ← (log m − η·r) / (1 + η / prior_width),    η = step_size_rate / H

    where `r` is `g·(θ − θ₀)` over its recent mean magnitude. The weight decay follows
    `observe_validation`, or without it an estimate of overfitting. Scaling the loss or the
    direction changes nothing.

    Its state has two float32 copies of the parameters: `θ₀`, and a running average whose velocity
    serves as a second, slow momentum.

    Args:
        total_steps: The number of updates that will reach the rule. It only adds the final decay,
            after which the run continues at 3% of its step size. To extend a run, build the rule
            with a larger number and keep the state. With `None`, `eval_params` gives the result.
        boldness: A multiplier on the prior step size.
        pretrained: Whether the weights are pretrained; by default inferred from them. Pretrained
            leaves get a lower prior and decay towards `θ₀`. A new head or adapter does not.
        own_decay: Whether to adapt a weight decay on the leaves with two or more axes, unless
            `weight_decay` is given. It needs the parameters in `update`.
        constants: For `stepadapt fit`; there is nothing to tune.
        **options: See `Options`. A `schedule`, with a peak near 1, replaces the final decay.

    Examples:
        >>> import jax.numpy as jnp, optax, stepadapt
        >>> tx, x = stepadapt.adapt(stepadapt.muon(), stepadapt.scale_by_horizon(200)), jnp.zeros(3)
        >>> state, update = tx.init(x), jax.jit(tx.update)
        >>> for _ in range(200):  # the loss is ½‖x − 5‖²
        ...     updates, state = update(x - 5, state, x)
        ...     x = optax.apply_updates(x, updates)
        >>> print(x.round(1))
        [5. 5. 5.]
    """
    if total_steps is not None:
        checks.require_count("total_steps", total_steps)
    checks.require_positive("boldness", boldness)
    checks.require_one_of("value of pretrained", pretrained, (None, True, False))
    given = validate_options(options)
    checks.require_unit_peak(given["schedule"], total_steps)
    if total_steps is not None and given["schedule"] is None:
        options["schedule"] = _create_final_decay(total_steps, constants.hold)
    is_decay_adaptive = own_decay and given["weight_decay"] is None

    def init(params: Tree) -> HorizonState:
        # These statistics are for updates without parameters. `params` may be whole, or shards.
        leaves, axes = jax.tree.leaves(params), inner_products.normalize_axes(given["axis_name"])
        axes = tuple(
            axis for axis in axes if any(inner_products.is_varying(x, axis) for x in leaves)
        )
        zeros = jnp.zeros(len(leaves), numerics.get_scalar_dtype(params))
        statistics = LeafStatistics(*[zeros] * len(LeafStatistics._fields))
        return HorizonState(
            origin=numerics.create_float32_zeros(params),
            average=averaging.Average(numerics.create_float32_zeros(params), zeros + 1),
            statistics=update_statistics(statistics, leaves, True, axes),
            decay=weight_decay.DecayState(0.0, zeros, zeros) if is_decay_adaptive else None,
            ages=zeros,
            priors=zeros,
            slopes=Slopes(zeros),
        )

    def update(state: HorizonState, step: Step) -> tuple[jax.Array, Any, dict[str, Any]]:
        c, count = Constants(*map(step.scalar, constants)), step.scalar(step.count)
        has_gradient, moves = (step.leaf_dots(x, x) > 0 for x in (step.g, step.v))
        is_active, position = step.scalar(has_gradient & moves), step.position
        origin = numerics.map_leaves(_select_origin, (state.origin, position), (state.ages,))
        displacement, statistics = step.since(origin), state.statistics
        if step.params is not None:
            is_first = ~step.started | (state.priors == 0).all()
            axes = inner_products.normalize_axes(step.options["axis_name"])
            statistics = update_statistics(statistics, jax.tree.leaves(origin), is_first, axes)
        direction_rms, peak_direction_rms, unit = _measure_direction(state, step, is_active)
        prior = compute_prior(statistics, step, state.ages, is_active, pretrained, c)
        base_priors = safe_divide(prior.update_rms, unit)
        warmup = jnp.minimum((state.ages + 1) / c.warmup_steps, 1)
        priors = step.scalar(boldness) * warmup * base_priors

        # `alpha` holds the multipliers. A state from an earlier release has it, but no `priors`.
        last_priors = jnp.where(state.priors > 0, state.priors, priors)
        old_logs = jnp.where(step.started, safe_log(safe_divide(step.alpha, last_priors)), 0)
        average = averaging.update_average(state.average, step, is_active)
        slope, recent_slope, v_dot_displacement = step.compute_leaf_dots(
            (step.g, displacement), (step.g, step.since(average.mean)), (step.v, displacement)
        )
        signals, slopes = update_slopes(state.slopes, step, slope, recent_slope.sum(), is_active)
        signals += c.lag_gain * jnp.minimum(slopes.recent_signal, 0)
        rates = is_active * c.step_size_rate / (state.ages + HORIZON_OFFSET)
        logs = (old_logs - rates * signals) / (1 + rates / c.prior_width)
        ceiling = _compute_ceiling(count, safe_divide(direction_rms, peak_direction_rms), warmup, c)
        ceiling = jnp.where(prior.has_scale, ceiling, _MAX_LOG_MULTIPLIER)
        ceiling = jnp.minimum(ceiling, prior.max_log_multipliers)
        logs = jnp.where(state.priors > 0, jnp.minimum(logs, ceiling), old_logs)
        alpha = step.bounded(priors * jnp.exp(logs))

        report: dict[str, Any] = {"own_decay": 0}
        decay, decays = state.decay, jnp.zeros_like(alpha)
        if is_decay_adaptive and step.params is not None:
            decay = weight_decay.select_leaves(decay, step, is_active, prior)
            decays = weight_decay.compute_rates(decay, state.ages, base_priors, old_logs, c)
            decays = jnp.minimum(decays, safe_divide(MAX_DECAY, alpha))
            sizes = decay.is_decayed * step.sizes
            report["own_decay"] = safe_divide(jnp.sum(sizes * decays), sizes.sum())
            decay = weight_decay.estimate_overfitting(
                decay, step, alpha, v_dot_displacement, slopes.signal, c
            )
        if step.params is not None:
            slow_rates = is_active * compute_slow_rates(state.average.next_weights, slopes, c)
            scalars = (
                _ENTRY_SCALE / prior.scales,
                jnp.exp(statistics.log_min_scale),
                slow_rates / alpha,
                is_active * unit,
                decays,
                statistics.mean,
                prior.is_pretrained,
            )
            trees = step.v, position, origin, average.mean
            report["direction"] = numerics.map_leaves(_compute_direction, trees, scalars)

        report |= {
            "signal": jnp.clip(slopes.signal, -1, 1),
            "progress": 0 if total_steps is None else (count + 1) / step.scalar(total_steps),
            "pretrained": prior.is_model_pretrained,
            "held": is_active.sum() == 0,
        }
        mean = step.seen_from_next(average.mean, alpha)
        state = HorizonState(
            origin=step.seen_from_next(origin, alpha),
            average=average._replace(mean=mean, is_enabled=total_steps is None),
            statistics=statistics,
            slopes=slopes,
            decay=decay,
            ages=state.ages + is_active,
            priors=priors,
            direction_rms=direction_rms,
            peak_direction_rms=peak_direction_rms,
        )
        return alpha, state, report

    return Rule(init, update, **options)
