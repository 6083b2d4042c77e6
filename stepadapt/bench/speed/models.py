"""The trees and models that are timed. Their data is random, so nothing is downloaded."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from stepadapt.bench.task import Task, Tree
from stepadapt.bench.tasks.large import ResNet18
from stepadapt.bench.tasks.parts import cross_entropy
from stepadapt.bench.tasks.transformer import Transformer


class Model(NamedTuple):
    """A model whose `task(batch)` is timed at a `small` and a `large` batch of `unit`."""

    task: Callable[[int], Task]
    small: int
    large: int
    unit: str


def create_language_task(model: Transformer, length: int, tokens: int) -> Task:
    """Returns a task with one batch of `tokens` random tokens, in rows of `length`."""
    rows = np.random.default_rng(0).integers(model.vocabulary, size=(tokens // length, length + 1))
    return Task.from_flax(model, cross_entropy, (rows[:, :-1], rows[:, 1:]))


def _resnet18(images: int) -> Task:
    x = np.random.default_rng(0).integers(256, size=(images, 32, 32, 3), dtype=np.uint8)
    return Task.from_flax(ResNet18(10), cross_entropy, (x, np.arange(images) % 10))


def _transformer(width: int, depth: int, heads: int, length: int, small: int, large: int) -> Model:
    task = functools.partial(create_language_task, Transformer(65, width, depth, heads), length)
    return Model(task, small, large, "tokens")


# The first two are the models of the tasks `transformer-large` and `resnet18-fine-tune`.
MODELS = {
    "transformer": _transformer(256, 4, 4, 64, small=512, large=8192),
    "resnet18": Model(_resnet18, 16, 128, "images"),
    "tiny": _transformer(16, 1, 2, 16, small=32, large=512),
}


def cast_params(task: Task, dtype: str) -> Task:
    """Returns `task` with its parameters cast to `dtype`."""

    def init(data: Tree, key: jax.Array) -> tuple[Tree, Tree]:
        params, aux = task.init(data, key)
        return jax.tree.map(lambda x: x.astype(dtype), params), aux

    return dataclasses.replace(task, init=init)


def describe(params: Tree) -> str:
    """Returns the tree's parameter count, dtype and leaf count as text."""
    leaves = jax.tree.leaves(params)
    return f"{sum(x.size for x in leaves):,} {leaves[0].dtype} parameters in {len(leaves)} leaves"


def create_blocks(size: int, leaves: int, dtype: str = "float32") -> Tree:
    """Returns about `size` random parameters, in the four shapes of a transformer's leaves."""

    def shapes(width: int) -> list[tuple[int, ...]]:
        cycle = [(width, width), (width, 4 * width), (4 * width, width), (width,)]
        return [cycle[i % len(cycle)] for i in range(leaves)]

    width = max(round(math.sqrt(size / sum(map(math.prod, shapes(1))))), 1)
    normal = functools.partial(np.random.default_rng(0).standard_normal, dtype=np.float32)
    return {
        f"layer_{i}": jnp.asarray(0.02 * normal(shape), dtype)
        for i, shape in enumerate(shapes(width))
    }


def create_dense_layers(width_count: int) -> Tree:
    """Returns two layers of each of `width_count` sizes. Each size has two shapes of leaves."""

    def create_layer(width: int) -> Tree:
        return {"kernel": jnp.ones((width, width + 8)), "bias": jnp.ones(width + 8)}

    return {f"layer_{i}": create_layer(64 + 8 * (i // 2)) for i in range(2 * width_count)}
