"""The untuned optimizers of others, each with its authors' settings and a fair weight decay.

Here `weight_decay` means what it does in AdamW: a step shrinks the weights by that much, times the
rate at which it applies its direction.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

from stepadapt.bench import directions
from stepadapt.bench.scoring.weights import AveragedState
from stepadapt.bench.task import Tree

# The momentum baseline sums gradients, with a decay of 0.9. A step along their mean, or along one
# gradient, is ten times as long for the same move, and so needs a tenth of the weight decay.
MEAN_OVER_SUM = 0.1

_B1, _B2 = 0.9, 0.999
_DOG_AVERAGING = 8  # the polynomial-decay average that DoG's authors advise


def _without_bias_correction(
    factory: Callable[..., Any], schedule: optax.Schedule, weight_decay: float
) -> optax.GradientTransformation:
    """Optax's Prodigy and D-Adapt multiply the decay by Adam's bias correction. This undoes it."""

    def decay(step: Any) -> jax.Array:
        return weight_decay * (1 - _B1 ** (step + 1)) / jnp.sqrt(1 - _B2 ** (step + 1))

    def build(learning_rate: Any, weight_decay: Any) -> Any:
        return factory(learning_rate, (_B1, _B2), weight_decay=weight_decay)

    return optax.inject_hyperparams(build)(schedule, decay)


def prodigy(total_steps: int, weight_decay: float) -> optax.GradientTransformation:
    """Prodigy under cosine decay."""
    schedule = optax.cosine_decay_schedule(1.0, total_steps)
    return _without_bias_correction(optax.contrib.prodigy, schedule, weight_decay)


def d_adapt(total_steps: int, warm_up: float, weight_decay: float) -> optax.GradientTransformation:
    """D-Adaptation over AdamW."""
    schedule = directions.warm_up_and_decay(1.0, total_steps, warm_up)
    return _without_bias_correction(optax.contrib.dadapt_adamw, schedule, weight_decay)


def dog(weight_decay: float, batch_norm: bool) -> optax.GradientTransformation:
    """DoG, scored at its average. The decay is decoupled, and stays out of its gradient norms."""
    # Its authors advise the longer first step for models with batch normalisation.
    inner = optax.contrib.dog(init_step=("heuristic", 1e-4 if batch_norm else 1e-6))

    def init(params: Tree) -> tuple[Any, AveragedState]:
        return inner.init(params), AveragedState(
            jnp.zeros(()), jax.tree.map(jnp.zeros_like, params)
        )

    def update(grads: Tree, state: Any, params: Tree = None) -> tuple[Tree, Any]:
        (inner_state, (samples, average)) = state
        updates, inner_state = inner.update(grads, inner_state, params)
        distance, squares = (
            optax.tree.get(inner_state, name) for name in ("max_dist", "sum_sq_norm_grads")
        )
        rate = distance / jnp.sqrt(squares + 1e-8)
        updates = optax.tree.add_scale(updates, -MEAN_OVER_SUM * weight_decay * rate, params)
        weight = (_DOG_AVERAGING + 1) / (samples + _DOG_AVERAGING + 1)
        average = optax.incremental_update(optax.apply_updates(params, updates), average, weight)
        return updates, (inner_state, AveragedState(samples + 1, average))

    return optax.GradientTransformation(init, update)  # pyright: ignore


def momo(
    total_steps: int, warm_up: float, weight_decay: float, lower_bound: float | None
) -> optax.GradientTransformation:
    """MoMo over Adam. Where no bound on the loss is known, only its cap limits a step."""
    return optax.contrib.momo_adam(
        directions.warm_up_and_decay(1e-2, total_steps, warm_up),
        lower_bound=-math.inf if lower_bound is None else lower_bound,
        weight_decay=weight_decay,
    )


def schedule_free(warm_up: float, weight_decay: float) -> optax.GradientTransformation:
    """Schedule-Free AdamW."""
    rate = 1e-2  # its authors advise up to ten times the rate of scheduled Adam
    return optax.contrib.schedule_free_adamw(rate, max(int(warm_up), 1), weight_decay=weight_decay)


def mechanic(
    direction: str, total_steps: int, warm_up: float, weight_decay: float
) -> optax.GradientTransformation:
    """Mechanic over a baseline at rate 1."""
    schedule = directions.warm_up_and_decay(1.0, total_steps, warm_up)
    base = directions.at_rate(directions.DIRECTIONS[direction](), schedule, weight_decay)
    return optax.contrib.mechanize(base)


def adam(weight_decay: float) -> optax.GradientTransformation:
    """AdamW at a constant 0.001."""
    return directions.at_rate(optax.adam(1.0), 1e-3, weight_decay)
