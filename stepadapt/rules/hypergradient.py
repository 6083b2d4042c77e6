"""Hypergradient descent: Algorithm 1 of Zadaianchuk (2018), after Baydin et al. (2018)."""

from typing import Any, NamedTuple, Unpack

import jax
import optax

from stepadapt import models
from stepadapt.core import checks
from stepadapt.core.numerics import Scalar, Tree
from stepadapt.core.options import Options, with_options
from stepadapt.core.rule import Rule
from stepadapt.core.step import Step
from stepadapt.rules.trust_region import DEFAULT_TRUST, TrustRegionConfig


class HypergradientState(NamedTuple):
    """The state of HD, besides `alpha`.

    Attributes:
        g_old: Always `None`: the formula does not use it.
        v: The last direction, pointing downhill.
        g_old_dot_v: The slope at the start of the last step, for the diagnostics.
        line: The latest measurements, for `plot.fitted_model`.
        region: The trust region's state, where `beta` is not given.
    """

    g_old: None
    v: Tree
    g_old_dot_v: Scalar
    line: models.Line
    region: Any


@with_options
def scale_by_hypergradient(
    init_step_size: Scalar | None = None,
    beta: Scalar | None = None,
    *,
    trust: Scalar = DEFAULT_TRUST,
    multiplicative: bool = False,
    keep_positive: bool = True,
    **options: Unpack[Options],
) -> Rule:
    """Hypergradient descent (HD): gradient descent on the step size.

    `α ← α − β·g·v`, or with `multiplicative`, `α ← α(1 − β·cos(g, v))`. It is `scale_by_proximal`
    with the linear model, and has its arguments, cost and limits.

    If the loss is multiplied by `k`, the same run needs `beta / k²` over momentum (and
    `init_step_size / k`), and `beta / k` over Adam. The multiplicative form needs no change of
    `beta`, and the defaults need none at all.

    Examples:
        >>> import jax.numpy as jnp, optax, stepadapt
        >>> tx = optax.chain(optax.sgd(1.0), stepadapt.scale_by_hypergradient(0.1, beta=0.01))
        >>> g = jnp.array([3.0, 4.0])
        >>> state = tx.init(g)
        >>> for _ in range(2):
        ...     updates, state = tx.update(g, state, grad=g)
        >>> print(f"{state[-1].alpha:.2f}")
        0.35

    References:
        Baydin et al., Online Learning Rate Adaptation with Hypergradient Descent, ICLR 2018.
    """
    if beta is not None:
        # A linear model has no minimum, and so needs a finite `beta`.
        checks.require_positive("beta", beta)
    trust_region = TrustRegionConfig(beta, trust, multiplicative)

    def init(params: Tree) -> HypergradientState:
        v = optax.tree.zeros_like(params)
        return HypergradientState(None, v, 0.0, models.UNMEASURED, trust_region.init())

    def update(state: HypergradientState, step: Step) -> tuple[jax.Array, Any, dict[str, Any]]:
        # The loss's derivative in the step size, and a gradient step against it.
        slope = step.dot(step.g, state.v)
        region = trust_region.create_region(state.region, step, state.v, slope)
        alpha = region.alpha - region.beta * region.slope

        alpha, region_state, held = region.accept(alpha, usable=True)
        line = models.Line(region.step_size, state.g_old_dot_v, region.slope)
        state = HypergradientState(None, step.v, step.dot(step.g, step.v), line, region_state)
        return alpha, state, line.diagnostics() | {"held": held}

    return Rule(init, update, init_step_size, keep_positive=keep_positive, **options)
