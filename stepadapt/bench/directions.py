"""The directions that baselines are tuned on, the tuned baseline itself, and default Adam."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

import stepadapt
from stepadapt.bench.soap import soap
from stepadapt.bench.task import Tree
from stepadapt.bench.tasks import DefaultAdamConfig

WARM_UP = 0.05


def muon(momentum: Any = 0.95) -> optax.GradientTransformation:
    """Optax's Muon at rate 1, scaled to the size of Adam's updates, on `stepadapt.layout`."""

    # Optax sees plain lists, since it would call a model of Equinox's, or look inside NNX's boxes.
    def made_for(tree: Tree) -> optax.GradientTransformation:
        axes: Any = [None if isinstance(x, str) else x for x in stepadapt.layout(tree).values()]
        return optax.contrib.muon(
            1.0, beta=momentum, consistent_rms=0.2, muon_weight_dimension_numbers=axes
        )

    def update(updates: Tree, state: Any, params: Tree = None) -> tuple[Tree, Any]:
        leaves, structure = jax.tree.flatten(updates)
        new, state = made_for(updates).update(leaves, state, jax.tree.leaves(params))
        return structure.unflatten(new), state  # pyright: ignore

    return optax.GradientTransformation(
        lambda params: made_for(params).init(jax.tree.leaves(params)),
        update,  # pyright: ignore
    )


# Each points downhill, at rate 1.
DIRECTIONS: dict[str, Callable[..., optax.GradientTransformation]] = {
    "adam": lambda: optax.adam(1.0),
    "muon": muon,
    "soap": soap,
    "auto-direction": stepadapt.muon,
    "momentum": lambda: optax.sgd(1.0, momentum=0.9),
}

# A name is a direction, under `warm_up_and_decay` unless it says that its rate is constant.
BASELINES = (*DIRECTIONS, "adam-constant")


def warm_up_and_decay(rate: Any, total_steps: Any, warm_up: Any = None) -> optax.Schedule:
    """Rises, by default over the first 5%, and falls linearly to zero. All may be traced."""
    warm_up = WARM_UP * total_steps if warm_up is None else warm_up

    def schedule(step: Any) -> jax.Array:
        rising = (step + 1) / warm_up
        falling = (total_steps - step) / (total_steps - warm_up)
        return rate * jnp.clip(jnp.minimum(rising, falling), 0, 1)

    return schedule


def scale(rate: Any) -> optax.GradientTransformation:
    """Multiplies by a rate or a schedule that logs can read."""
    return optax.inject_hyperparams(lambda learning_rate: optax.scale(learning_rate))(rate)


def at_rate(
    direction: optax.GradientTransformation, rate: Any, weight_decay: Any
) -> optax.GradientTransformation:
    """A direction with decoupled weight decay, times a rate or a schedule."""
    return optax.chain(direction, optax.add_decayed_weights(-weight_decay), scale(rate))


def baseline(
    name: str, weight_decay: Any, rate: Any, total_steps: Any, **options: Any
) -> optax.GradientTransformation:
    """What a candidate is measured against, once its settings are tuned. They may be traced."""
    direction = name.removesuffix("-constant")
    schedule = warm_up_and_decay(rate, total_steps) if direction == name else rate
    return at_rate(DIRECTIONS[direction](**options), schedule, weight_decay)


def build_default_adam(
    config: DefaultAdamConfig, total_steps: int, weight_decay: float
) -> optax.GradientTransformation:
    """Builds the Adam that a user would run untuned, with the task's `weight_decay` if not 0."""
    rate = (
        optax.linear_schedule(config.rate, 0, total_steps) if config.linear_decay else config.rate
    )
    adam = optax.adam(1.0, config.b1, config.b2, config.eps)
    return at_rate(adam, rate, weight_decay or config.weight_decay)
