"""The ready-made optimizers."""

import math
from typing import Unpack

import jax
import optax

from stepadapt.core.adapt import adapt, assume_finite
from stepadapt.core.numerics import Scalar
from stepadapt.core.options import Options, with_options
from stepadapt.directions.momentum import momentum
from stepadapt.directions.muon import muon
from stepadapt.rules.barzilai_borwein import scale_by_barzilai_borwein
from stepadapt.rules.expected_descent import scale_by_expected_descent
from stepadapt.rules.horizon import scale_by_horizon
from stepadapt.rules.hypergradient import scale_by_hypergradient
from stepadapt.rules.proximal_quadratic import scale_by_proximal_quadratic

# Ordinary batches stay well inside ten times the recent peak of the gradient's norm.
DEFAULT_MAX_SPIKE = 10.0


def _pin_downhill(options: Options) -> None:
    """Sets `downhill=True`, for an optimizer whose direction is built in."""
    if options.get("downhill") not in (None, True):
        raise ValueError(
            f"downhill={options.get('downhill')!r} contradicts the built-in direction, "
            "which points downhill. Remove it, or use stepadapt.adapt(direction, rule)."
        )
    options["downhill"] = True


@with_options
def auto(
    total_steps: int | jax.Array | None = None,
    direction: optax.GradientTransformation | None = None,
    *,
    boldness: Scalar = 1.0,
    pretrained: bool | None = None,
    max_spike: Scalar | None = DEFAULT_MAX_SPIKE,
    **options: Unpack[Options],
) -> optax.GradientTransformationExtraArgs:
    """An optimizer with nothing to tune: `adapt(muon(), scale_by_horizon(total_steps))`.

    It needs only gradients, so it fits a stock `TrainState`, and it has its own warm-up. Give it
    `total_steps` and keep the last parameters, or leave that out and read `eval_params` whenever
    you stop.

    Args:
        total_steps: The number of updates that will reach it. This only adds a final decay.
        direction: Any Optax optimizer at rate 1 and without weight decay, such as
            `optax.adam(1.0)`. By default `muon()`.
        boldness: A multiplier on the prior learning rate, such as 0.3 for shorter steps.
        pretrained: Whether the weights are pretrained; by default inferred from them.
        max_spike: As in `adapt`.
        **options: See `Options`. With no `weight_decay`, it adapts one, best of all from
            `observe_validation`. Any number, 0 too, means what it does in AdamW. A `schedule`,
            with a peak near 1, replaces the final decay.

    Examples:
        >>> import flax.linen as nn, jax, jax.numpy as jnp, stepadapt
        >>> from flax.training.train_state import TrainState
        >>> model = nn.Dense(2)
        >>> params = model.init(jax.random.key(0), jnp.ones((1, 3)))
        >>> tx = stepadapt.auto(total_steps=1000)
        >>> state = TrainState.create(apply_fn=model.apply, params=params, tx=tx)
        >>> state = state.apply_gradients(grads=params)
        >>> print(f"{stepadapt.diagnostics(state.opt_state)['progress']:.1%}")
        0.1%
    """
    if direction is None:
        _pin_downhill(options)
        direction = muon(axis_name=options.get("axis_name"))
    rule = scale_by_horizon(total_steps, boldness=boldness, pretrained=pretrained, **options)
    return adapt(direction, rule, max_spike=max_spike)


@with_options
def hd_momentum(
    init_step_size: Scalar | None = None,
    beta: Scalar | None = None,
    decay: Scalar = 0.9,
    *,
    max_spike: Scalar | None = DEFAULT_MAX_SPIKE,
    **options: Unpack[Options],
) -> optax.GradientTransformationExtraArgs:
    """Momentum with hypergradient descent. The thesis's Algorithm 1 is `(1e-3, 1e-3, 0.99)`.

    See `momentum`, `scale_by_hypergradient` and `adapt` for the arguments.
    """
    _pin_downhill(options)
    rule = scale_by_hypergradient(init_step_size, beta, **options)
    return adapt(assume_finite(momentum(decay)), rule, max_spike=max_spike)


@with_options
def pq_momentum(
    init_step_size: Scalar | None = None,
    beta: Scalar | None = None,
    decay: Scalar = 0.9,
    *,
    max_curvature: Scalar = math.inf,
    max_spike: Scalar | None = DEFAULT_MAX_SPIKE,
    **options: Unpack[Options],
) -> optax.GradientTransformationExtraArgs:
    """Momentum with proximal quadratic steps. The thesis's Algorithm 3 is `(1e-3, 0.06, 0.99)`.

    See `momentum`, `scale_by_proximal_quadratic` and `adapt` for the arguments.
    """
    _pin_downhill(options)
    rule = scale_by_proximal_quadratic(
        init_step_size, beta, max_curvature, keep_g_old=False, **options
    )
    return adapt(assume_finite(momentum(decay)), rule, max_spike=max_spike)


@with_options
def bb_momentum(
    steps_per_epoch: int | jax.Array,
    init_step_size: Scalar | None = None,
    decay: Scalar = 0.9,
    *,
    average_decay: Scalar | None = None,
    smooth: bool = False,
    max_spike: Scalar | None = DEFAULT_MAX_SPIKE,
    **options: Unpack[Options],
) -> optax.GradientTransformationExtraArgs:
    """Momentum with Barzilai-Borwein steps. The thesis's Algorithm 2 has `average_decay=decay`.

    See `momentum`, `scale_by_barzilai_borwein` and `adapt` for the arguments.
    """
    _pin_downhill(options)
    rule = scale_by_barzilai_borwein(
        steps_per_epoch, init_step_size, average_decay=average_decay, smooth=smooth, **options
    )
    return adapt(assume_finite(momentum(decay)), rule, max_spike=max_spike)


@with_options
def expected_descent_sgd(
    init_step_size: Scalar | None = None,
    preconditioner: optax.GradientTransformation | None = None,
    *,
    floor: bool = True,
    max_spike: Scalar | None = DEFAULT_MAX_SPIKE,
    **options: Unpack[Options],
) -> optax.GradientTransformationExtraArgs:
    """SGD with the expected descent rule. `update` needs the parameters, `value=` and `value_fn=`.

    `preconditioner` is a direction without momentum, such as `optax.rmsprop(1.0)`. See
    `scale_by_expected_descent` and `adapt` for the other arguments.
    """
    if preconditioner is None:
        _pin_downhill(options)
        preconditioner = assume_finite(optax.scale(-1.0))
    rule = scale_by_expected_descent(init_step_size, floor=floor, **options)
    return adapt(preconditioner, rule, max_spike=max_spike)
