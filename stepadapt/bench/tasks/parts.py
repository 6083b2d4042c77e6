"""Layers, losses and builders that the task families share."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax

from stepadapt.bench.task import Loss, Metrics, Task, Tree
from stepadapt.bench.tasks.datasets import Splits

cross_entropy = optax.softmax_cross_entropy_with_integer_labels


def kernel_init(scale: float) -> Any:
    """Flax's default variance, with the standard deviation times `scale`."""
    return nn.initializers.variance_scaling(scale**2, "fan_in", "normal")


def normalise(x: jax.Array, kind: str, train: bool) -> jax.Array:
    """Applies `"none"`, `"layer"` or `"batch"` normalisation, inside a compact module."""
    if kind == "batch":
        return nn.BatchNorm(use_running_average=not train, momentum=0.9)(x)
    return nn.LayerNorm()(x) if kind == "layer" else x


class MLP(nn.Module):
    """Dense layers of the given sizes, on flattened inputs."""

    sizes: Sequence[int]
    norm: str = "none"
    init_scale: float = 1.0
    activation: Callable[[jax.Array], jax.Array] = nn.relu
    dropout: float = 0.0

    @nn.compact
    def __call__(self, x: jax.Array, train: bool = False) -> jax.Array:
        x = x.reshape(len(x), -1)
        for size in self.sizes[:-1]:
            x = nn.Dense(size, kernel_init=kernel_init(self.init_scale))(x)
            x = self.activation(normalise(x, self.norm, train))
            x = nn.Dropout(self.dropout, deterministic=not train)(x)
        return nn.Dense(self.sizes[-1], kernel_init=kernel_init(self.init_scale))(x)


class Conv(nn.Module):
    """`nn.Conv` as patches times a matrix, since XLA's own is very slow in a loop on a CPU."""

    features: int
    side: int
    stride: int = 1
    padding: int = 0

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        shape = (self.side, self.side, x.shape[-1], self.features)
        kernel = self.param("kernel", nn.initializers.lecun_normal(), shape)
        x = jnp.pad(x, [(0, 0), *[(self.padding, self.padding)] * 2, (0, 0)])
        for axis in (2, 1):
            starts = x.shape[axis] - self.side + 1
            shifted = [
                jax.lax.slice_in_dim(x, i, i + starts, self.stride, axis) for i in range(self.side)
            ]
            x = jnp.concatenate(shifted, axis=-1)
        return x @ kernel.reshape(-1, self.features)


def call(model: nn.Module, variables: Tree, *inputs: Any) -> jax.Array:
    """The output of a model that has no mutable state."""
    return jnp.asarray(model.apply(variables, *inputs))


def l2_penalty(strength: float) -> Callable[[Tree], jax.Array]:
    """`strength · ½‖θ‖²`."""
    return lambda params: 0.5 * strength * optax.tree.norm(params, squared=True)


def supervised(model: nn.Module, loss: Loss, splits: Splits, batch_size: int, **more: Any) -> Task:
    """A task that fits `model` to the first split and validates it on the second."""
    return Task.from_flax(
        model, loss, splits[0], validation=splits[1], batch_size=batch_size, **more
    )


def judged(measure: jax.Array, loss: jax.Array | None = None) -> Metrics:
    """The metrics of a task with no splits. `measure` also stands in for a loss that it lacks."""
    return {"loss": measure if loss is None else loss, "held_out": measure, "selection": measure}


def sampled(
    init: Callable[[jax.Array], Tree],
    objective: Callable[[Tree, jax.Array, int], jax.Array],
    batch_size: int,
    score: Callable[[Tree], jax.Array] | None = None,
) -> Task:
    """A task whose `objective(params, key, size)` makes up its own samples.

    It is scored by `score(params)`, or else by the objective on one large fixed sample.
    """
    score = score or (lambda params: objective(params, jax.random.key(0), 4096))
    return Task(
        "sampled",
        init=lambda data, key: (init(key), ()),
        loss=lambda params, aux, data, key: (objective(params, key, batch_size), aux),
        evaluate=lambda params, aux, data: judged(score(params)),
    )


def measured(task: Task, convert: Callable[[jax.Array], jax.Array]) -> Task:
    """The task with its held-out measure in other units."""

    def evaluate(params: Tree, aux: Tree, data: Tree) -> Metrics:
        metrics = task.evaluate(params, aux, data)
        return metrics | {name: convert(metrics[name]) for name in ("held_out", "selection")}

    return dataclasses.replace(task, evaluate=evaluate)


def solving(task: Task, distance: Callable[[Tree], jax.Array]) -> Task:
    """The task, judged by its parameters' distance from a true solution."""

    def evaluate(params: Tree, aux: Tree, data: Tree) -> Metrics:
        return judged(distance(params), task.evaluate(params, aux, data)["loss"])

    return dataclasses.replace(task, evaluate=evaluate)


def map_loss_params(task: Task, transform: Callable[[Tree, Tree], Tree]) -> Task:
    """Returns the task with both of its batch losses taken at `transform(params, data)`."""

    def wrap_loss(loss: Any) -> Any:
        return loss and (
            lambda params, aux, data, key: loss(transform(params, data), aux, data, key)
        )

    return dataclasses.replace(
        task, loss=wrap_loss(task.loss), validation_batch_loss=wrap_loss(task.validation_batch_loss)
    )


def relative_error(found: jax.Array, truth: jax.Array) -> jax.Array:
    """The norm of the error over that of the truth."""
    return jnp.linalg.norm(found - truth) / jnp.linalg.norm(truth)


def guess(truth: Mapping[str, float], within: float, key: jax.Array) -> Tree:
    """First guesses at some constants, each off by up to the share `within`."""
    errors = within * jax.random.uniform(key, (len(truth),), minval=-1)
    return {name: x * (1 + error) for (name, x), error in zip(truth.items(), errors, strict=True)}


def pretrain(task: Task, steps: int = 1500) -> Tree:
    """The parameters after a run of Adam, as the start of a fine-tuning task."""
    tx = optax.adam(optax.linear_schedule(5e-3, 0.0, steps))

    def train(data: Tree) -> Tree:
        params, aux = task.init(data, jax.random.key(0))

        def step(carry: Tree, key: jax.Array) -> tuple[Tree, None]:
            grads, _ = jax.grad(task.loss, has_aux=True)(carry[0], aux, data, key)
            updates, state = tx.update(grads, carry[1])
            return (optax.apply_updates(carry[0], updates), state), None

        keys = jax.random.split(jax.random.key(1), steps)
        return jax.lax.scan(step, (params, tx.init(params)), keys)[0][0]

    return jax.jit(train)(task.data)


def starting_from(task: Task, weights: Tree) -> Task:
    """The task with its top-level parameters replaced by those that `weights` has."""

    def init(data: Tree, key: jax.Array) -> tuple[Tree, Tree]:
        params, aux = task.init(data, key)
        return {**params, **data["weights"]}, aux

    data = {**task.data, "weights": jax.tree.map(jnp.asarray, weights)}
    return dataclasses.replace(task, init=init, data=data)
