"""Proximal quadratic adaptation: Algorithm 3 of Zadaianchuk (2018)."""

import math
from typing import Any, NamedTuple, Unpack

import jax
import optax

from stepadapt import models
from stepadapt.core import checks, numerics
from stepadapt.core.numerics import Scalar, Tree
from stepadapt.core.options import Options, with_options
from stepadapt.core.rule import Rule
from stepadapt.core.step import Step
from stepadapt.rules.trust_region import DEFAULT_TRUST, TrustRegionConfig


class ProximalQuadraticState(NamedTuple):
    """The state of PQ, besides `alpha`.

    Attributes:
        g_old: The gradient that `v` was built from, or `None` without `keep_g_old`.
        v: The last direction, pointing downhill.
        g_old_dot_v: Their inner product if `g_old` is `None`, and otherwise `None`.
        line: The latest measurements, for `plot.fitted_model`.
        region: The trust region's state, where `beta` is not given.
    """

    g_old: Tree | None
    v: Tree
    g_old_dot_v: Scalar | None
    line: models.Line
    region: Any


@with_options
def scale_by_proximal_quadratic(
    init_step_size: Scalar | None = None,
    beta: Scalar | None = None,
    max_curvature: Scalar = math.inf,
    *,
    trust: Scalar = DEFAULT_TRUST,
    multiplicative: bool = False,
    keep_g_old: bool = True,
    keep_positive: bool = True,
    **options: Unpack[Options],
) -> Rule:
    """Proximal quadratic adaptation (PQ): a damped Newton step on the step size.

    `c = (g·v − g_old·v) / α`, and `α ← α − g·v / (c + 1/β)` if `0 ≤ c ≤ max_curvature` and
    `g_old·v < 0`. It is `scale_by_proximal` with the quadratic model, and has its arguments, cost
    and limits. `beta=inf` is the thesis's Algorithm 4, which diverges under noise.

    `beta` scales with the loss as HD's does, and `max_curvature` as `1 / beta`. The defaults
    depend on no scale and need no bound, since a large `c` only makes the change smaller.

    Examples:
        >>> import jax.numpy as jnp, optax, stepadapt
        >>> tx = optax.chain(optax.sgd(1.0), stepadapt.scale_by_proximal_quadratic(0.1, jnp.inf))
        >>> x = jnp.ones(2)
        >>> state = tx.init(x)
        >>> for _ in range(2):  # the loss is 2‖x‖², whose best step size is 1/4
        ...     updates, state = tx.update(4 * x, state, grad=4 * x)
        ...     x = optax.apply_updates(x, updates)
        >>> print(f"{state[-1].alpha:.2f}")
        0.25

    References:
        Zadaianchuk, Online Step Size Adaptation for Stochastic Optimization, 2018, Algorithm 3.
    """
    checks.require_positive_or_infinite("max_curvature", max_curvature)
    trust_region = TrustRegionConfig(beta, trust, multiplicative)

    def init(params: Tree) -> ProximalQuadraticState:
        v = optax.tree.zeros_like(params)  # line 1
        g_old, product = (v, None) if keep_g_old else (None, 0.0)
        return ProximalQuadraticState(g_old, v, product, models.UNMEASURED, trust_region.init())

    def update(state: Any, step: Step) -> tuple[jax.Array, Any, dict[str, Any]]:
        # Line 4: f'(α) and f'(0).
        slope = step.dot(step.g, state.v)
        initial_slope = step.dot(state.g_old, state.v) if keep_g_old else state.g_old_dot_v
        region = trust_region.create_region(state.region, step, state.v, slope)
        alpha, beta = region.alpha, region.beta

        # Line 5, which the thesis misprints with "or f'(0) > 0".
        c = (region.slope - initial_slope) / region.step_size
        usable = (c >= 0) & (c <= step.scalar(max_curvature)) & (initial_slope < 0)

        # Line 6. With no curvature and an infinite `beta`, there is no minimum to move to.
        alpha = numerics.safe_divide(alpha / beta - initial_slope, c + 1 / beta)
        alpha, region_state, held = region.accept(alpha, usable & (c + 1 / beta > 0))

        # Lines 8 and 9 are the direction's, which made `step.v`, and line 10 is `Rule`'s. Line 11:
        g_old, product = (step.g, None) if keep_g_old else (None, step.dot(step.g, step.v))

        line = models.Line(region.step_size, initial_slope, region.slope)
        state = ProximalQuadraticState(g_old, step.v, product, line, region_state)
        return alpha, state, line.diagnostics() | {"held": held}

    return Rule(init, update, init_step_size, keep_positive=keep_positive, **options)
