"""Generative adversarial networks with the non-saturating loss."""

import flax.linen as nn
import jax
import numpy as np

from stepadapt.bench.task import Task
from stepadapt.bench.tasks import datasets, games, parts


def _fooled(critic: games.Critic, real: jax.Array, fake: jax.Array, key: jax.Array) -> jax.Array:
    return nn.softplus(-critic(real)).mean() + nn.softplus(critic(fake)).mean()


def _gan(generator: nn.Module, rows: np.ndarray, batch_size: int, width: int, depth: int) -> Task:
    critic = parts.MLP([width] * depth + [1], activation=lambda x: nn.leaky_relu(x, 0.2))
    return games.game(generator, critic, _fooled, lambda x: nn.softplus(-x), rows, batch_size)


def digits(batch_size: int, width: int = 32, depth: int = 1, data: str = "digits") -> Task:
    """Generates 8×8 digits, or the images of another data set."""
    rows = np.concatenate([x for x, _ in datasets.unlabelled(data)])
    generator = nn.Sequential([parts.MLP([width] * depth + [rows.shape[1]]), nn.tanh])
    return _gan(generator, 2 * rows - 1, batch_size, width, depth)


def ring(batch_size: int, width: int = 32, depth: int = 2) -> Task:
    """Generates eight clusters on a circle."""
    rng = np.random.default_rng(0)
    angles = rng.integers(8, size=20_000) * np.pi / 4
    rows = rng.normal(2 * np.stack([np.cos(angles), np.sin(angles)], axis=1), 0.1)
    return _gan(parts.MLP([width] * depth + [2]), rows, batch_size, width, depth)
