"""The proximal framework of Zadaianchuk (2018), for any convex model of the loss."""

from typing import Any, NamedTuple, Unpack

import jax
import jax.numpy as jnp
import optax

from stepadapt import models
from stepadapt.core import checks, numerics
from stepadapt.core.numerics import Scalar, Tree
from stepadapt.core.options import Options, with_options
from stepadapt.core.rule import Rule
from stepadapt.core.step import Step
from stepadapt.rules.trust_region import DEFAULT_TRUST, TrustRegionConfig


class ProximalState(NamedTuple):
    """The state of `scale_by_proximal`, besides `alpha`.

    Attributes:
        g_old: The gradient that `v` was built from, or `None` where only `g_old·v` is kept.
        v: The last direction, pointing downhill.
        g_old_dot_v: Their inner product if `g_old` is `None`, and otherwise `None`.
        line: The measurements that the latest fit used.
        region: The trust region's state, where `beta` is not given.
        model_state: The model's own state.
    """

    g_old: Tree | None
    v: Tree
    g_old_dot_v: Scalar | None
    line: models.Line
    region: Any
    model_state: Any


@with_options
def scale_by_proximal(
    model: models.Model,
    init_step_size: Scalar | None = None,
    beta: Scalar | None = None,
    *,
    trust: Scalar = DEFAULT_TRUST,
    multiplicative: bool = False,
    keep_g_old: bool = True,
    keep_positive: bool = True,
    **options: Unpack[Options],
) -> Rule:
    """Moves the step size to the proximal point of a model of the loss along the last step.

    `α ← argmin h(a) + (a − α)² / 2β`, and then the update is `α·v`.

    With a `beta`, this is the thesis's rule: `α` is kept where the fit is not usable, and `beta`
    must suit the scales of the loss and of the direction. Without one, the rule is invariant to
    both: `β = trust · α / mean|g·v|`, an unusable fit falls back to the linear model, a step at
    most halves or doubles `α`, and `α` stays above 3% of its mean so far. Once the gradient's norm
    doubles, as in a GAN, the update's norm is limited too, which needs `params` in `update`.

    It costs one copy of the parameters, or two with `g_old`. It looks one step ahead, so under
    noise it settles well below the best step size for a long run; `auto` does not.

    Args:
        model: One of `stepadapt.models`, or your own subclass of `Model`.
        init_step_size: The first `α`. By default, the one whose update has length 0.001.
        beta: The thesis's `β`, or `inf` to jump to the model's minimum.
        trust: Without `beta`, about how much a step changes `α`, as a fraction of it.
        multiplicative: Measure `beta` in units of `α / (‖g‖‖v‖)`, as Baydin et al.'s
            multiplicative rule does. Without `beta`, the mean of `‖g‖‖v‖` replaces that of `|g·v|`.
        keep_g_old: Whether the state holds `g_old`, for a model that uses `g_old·v`. If not, it
            holds that one number, and the steps are the same.
        keep_positive: Halve `α` where the formula would make it zero or negative. Turning this
            off also turns off the bounds.
        **options: See `Options`. While `schedule` is below half of its peak so far, `α` is held,
            so that the rule does not undo the decay.

    Examples:
        >>> import jax.numpy as jnp, optax, stepadapt
        >>> rule = stepadapt.scale_by_proximal(stepadapt.models.PseudoHuber())
        >>> tx, x = stepadapt.adapt(optax.sgd(1.0), rule), jnp.ones(3)
        >>> updates, state = tx.update(2 * x, tx.init(x))
        >>> print(f"{jnp.linalg.norm(updates):.3f}")
        0.001

    References:
        Zadaianchuk, Online Step Size Adaptation for Stochastic Optimization, 2018, chapter 4.
    """
    if not isinstance(model, models.Model):
        raise ValueError(f"model must be an instance, such as models.Quadratic(), got {model!r}.")
    if beta is not None and isinstance(model, models.Linear):
        # A linear model has no minimum, and so needs a finite `beta`.
        checks.require_positive("beta", beta)
    trust_region = TrustRegionConfig(beta, trust, multiplicative)
    keep_g_old = keep_g_old and model.needs_initial_slope

    def init(params: Tree) -> ProximalState:
        v = optax.tree.zeros_like(params)
        model_state = model.init(numerics.get_scalar_dtype(params))
        g_old, product = (v, None) if keep_g_old else (None, 0.0)
        return ProximalState(g_old, v, product, models.UNMEASURED, trust_region.init(), model_state)

    def update(state: Any, step: Step) -> tuple[jax.Array, Any, dict[str, Any]]:
        value = step.scalar(step.value if model.needs_value else 0)
        # A non-finite loss invalidates the measurement, as a non-finite slope does.
        slope = jnp.where(jnp.isfinite(value), step.dot(step.g, state.v), jnp.nan)
        initial_slope = step.dot(state.g_old, state.v) if keep_g_old else state.g_old_dot_v
        region = trust_region.create_region(state.region, step, state.v, slope)
        line = models.Line(region.step_size, initial_slope, region.slope, state.line.value, value)

        fit = model.fit(line, state.model_state)
        point = model.proximal_point(fit.coefficients, region.alpha, region.beta)
        alpha, region_state, held = region.accept(point, fit.usable)

        is_measured = jnp.isfinite(slope) & (initial_slope != 0) & (step.last_step_size != 0)
        model_state = optax.tree.where(is_measured, fit.state, state.model_state)
        g_old, product = (step.g, None) if keep_g_old else (None, step.dot(step.g, step.v))
        state = ProximalState(g_old, step.v, product, line, region_state, model_state)
        return alpha, state, line.diagnostics() | {"held": held}

    return Rule(init, update, init_step_size, keep_positive=keep_positive, **options)
