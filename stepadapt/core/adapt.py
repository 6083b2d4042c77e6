"""`adapt`, which puts a direction and a rule under one guard."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from stepadapt.core import checks, guard, inner_products, numerics
from stepadapt.core.numerics import AxisName, Scalar
from stepadapt.core.rule import Rule
from stepadapt.core.state import RuleState, map_rule_states

# The peak of the gradient's norm decays over about fifty steps, as gradients shrink in training.
_PEAK_DECAY = 0.98


class AdaptState(NamedTuple):
    """The state of `adapt`. As in a chain, `state[-1]` is the rule's.

    Attributes:
        skips: Steps skipped for a non-finite gradient or direction.
        peak_norm: The recent peak of the gradient's norm, or 0 without `max_spike`.
        direction_state: The direction's state.
        rule_state: The rule's state.
    """

    skips: guard.SkipCounts
    peak_norm: jax.Array
    direction_state: optax.OptState
    rule_state: optax.OptState


class _DirectionOutput(NamedTuple):
    """The direction `d`, its squared norm by leaf, the new states and the rule's keywords."""

    d: optax.Updates
    d_squares: jax.Array
    peak_norm: jax.Array
    state: optax.OptState
    keywords: dict[str, Any]


class _FiniteDirection(optax.GradientTransformationExtraArgs):
    """The type that `assume_finite` returns."""


def assume_finite(direction: optax.GradientTransformation) -> optax.GradientTransformation:
    """Marks a direction whose output is finite whenever the gradient's squared norm is.

    `adapt` then updates its state in place. Any other direction's old state must be kept until its
    output has been checked, which takes temporary memory.
    """
    return _FiniteDirection(*optax.with_extra_args_support(direction))


def _limit_spike(norm: jax.Array, peak: jax.Array, max_spike: Scalar) -> tuple[Any, Any]:
    """The factor that limits the gradient's `norm` to `max_spike * peak`, and the new peak."""
    limit = jnp.asarray(max_spike, peak.dtype) * peak
    factor = jnp.where((norm > limit) & (peak > 0), numerics.safe_divide(limit, norm), 1)
    return factor, jnp.where(norm > 0, jnp.maximum(_PEAK_DECAY * peak, factor * norm), peak)


def _disable_chain_checks(state: RuleState) -> RuleState:
    """`skips=None` disables the rule's non-finite check, which `adapt` performs."""
    return state._replace(driver=state.driver._replace(skips=None, output_sign=None))


def adapt(
    direction: optax.GradientTransformation,
    rule: optax.GradientTransformation,
    *,
    max_spike: Scalar | None = None,
    max_consecutive_errors: int = guard.MAX_CONSECUTIVE_ERRORS,
    axis_name: AxisName = None,
) -> optax.GradientTransformationExtraArgs:
    """`optax.chain(direction, rule)`, for any training loop.

    It passes the gradient to the rule itself, so the loop need not pass `grad=`. If the gradient
    or the direction's output is not finite, or its squared norm is not, the update is zero, both
    states are unchanged, and `diagnostics` counts the step as skipped.

    Args:
        direction: Any Optax optimizer at rate 1, pointing downhill or uphill.
        rule: One of the `scale_by_*` rules.
        max_spike: Scale down a gradient whose norm is more than this many times the recent peak,
            before the direction and the rule see it. The ready-made optimizers use 10.
        max_consecutive_errors: After this many skipped steps in a row, the updates are NaN, so
            that a broken run does not look like training.
        axis_name: By default the rule's. Repeat it here if the rule is inside a wrapper, such as
            `optax.inject_hyperparams`, so that every device skips the same steps.

    Examples:
        >>> import jax.numpy as jnp, optax, stepadapt
        >>> tx = stepadapt.adapt(optax.adam(1.0), stepadapt.scale_by_hypergradient(0.5))
        >>> g = jnp.array([3.0, -4.0])
        >>> print(tx.update(g, tx.init(g))[0].round(3))
        [-0.5  0.5]
    """
    for name, part in (("direction", direction), ("rule", rule)):
        if not isinstance(part, optax.GradientTransformation):
            raise ValueError(
                f"{name} must be a transformation that has been built, such as optax.adam(1.0) or "
                f"stepadapt.scale_by_hypergradient(), got {part!r}."
            )
    checks.require_factor("max_spike", max_spike)
    checks.require_non_negative("max_consecutive_errors", max_consecutive_errors)
    if isinstance(rule, Rule) and axis_name is None:
        axis_name = rule.options["axis_name"]
    # A wrapper around the rule may change its inputs, and with them their norms.
    shares_norms = isinstance(rule, Rule) and axis_name == rule.options["axis_name"]
    direction, rule = optax.with_extra_args_support(direction), optax.with_extra_args_support(rule)

    def init(params: optax.Params) -> AdaptState:
        params = numerics.materialize_params(params)
        return AdaptState(
            skips=guard.init_skip_counts(),
            peak_norm=jnp.zeros((), numerics.get_scalar_dtype(params)),
            direction_state=direction.init(params),
            rule_state=map_rule_states(_disable_chain_checks, rule.init(params)),
        )

    def update(
        updates: optax.Updates, state: Any, params: optax.Params | None = None, **extra: Any
    ) -> tuple[optax.Updates, AdaptState]:
        params = None if params is None else numerics.match_structure("params", params, updates)
        grad, dtype = numerics.replace_integer_leaves(updates), state.peak_norm.dtype
        grad_squares = inner_products.leaf_dots(grad, grad, dtype, axis_name)

        factor, peak = 1, state.peak_norm
        if max_spike is not None:
            factor, peak = _limit_spike(numerics.safe_sqrt(grad_squares.sum()), peak, max_spike)

        def apply_direction() -> _DirectionOutput:
            g, g_squares = grad, factor**2 * grad_squares
            if max_spike is not None:
                g = numerics.cast_like(numerics.scale(factor, g), g)
            float_params, keywords = numerics.replace_integer_leaves(params), extra | {"grad": g}
            d, new_state = direction.update(g, state.direction_state, float_params, **keywords)
            d_squares = inner_products.leaf_dots(d, d, dtype, axis_name)
            if shares_norms:
                keywords["squared_norms"] = g_squares, d_squares
            return _DirectionOutput(d, d_squares, peak, new_state, keywords)

        def apply_rule(output: _DirectionOutput) -> tuple[optax.Updates, AdaptState]:
            result, rule_state = rule.update(output.d, state.rule_state, params, **output.keywords)
            return result, AdaptState(state.skips, output.peak_norm, output.state, rule_state)

        with numerics.explain_state_mismatch(init, state, updates):
            is_finite, output = jnp.isfinite(grad_squares.sum()), None
            if not isinstance(direction, _FiniteDirection):
                output = apply_direction()
                is_finite &= jnp.isfinite(output.d_squares.sum())
            new_updates, new_state, skips = guard.skip_unless_finite(
                is_finite,
                lambda: apply_rule(output or apply_direction()),
                updates,
                state,
                state.skips,
                max_consecutive_errors,
            )
        return new_updates, new_state._replace(skips=skips)

    return optax.GradientTransformationExtraArgs(init, update)
