"""Changes that come at a share of a run, whatever its length."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import optax

from stepadapt.bench.task import Task, Tree
from stepadapt.bench.tasks import parts


def switching(before: Task, after: Task, at: float) -> Task:
    """Starts as one task, goes on as another with the same parameters, and is judged on that."""

    def switch_losses(loss_before: Any, loss_after: Any) -> Any:
        def loss(params: Tree, aux: Tree, data: Tree, key: jax.Array) -> Any:
            return jax.lax.cond(
                data["progress"] < at,
                lambda: loss_before(params, aux, data["before"], key),
                lambda: loss_after(params, aux, data["after"], key),
            )

        return loss if loss_before and loss_after else None

    return Task(
        after.name,
        init=lambda data, key: before.init(data["before"], key),
        loss=switch_losses(before.loss, after.loss),
        evaluate=lambda params, aux, data: after.evaluate(params, aux, data["after"]),
        data={"before": before.data, "after": after.data},
        reads_progress=True,
        validation_batch_loss=switch_losses(
            before.validation_batch_loss, after.validation_batch_loss
        ),
    )


def unfreezing(task: Task, layers: Sequence[str], at: float) -> Task:
    """The task with gradients of zero for some top-level layers, until the share `at`."""

    def freeze_layers(params: Tree, data: Tree) -> Tree:
        late = {name: params[name] for name in layers}
        return params | optax.tree.where(data["progress"] < at, jax.lax.stop_gradient(late), late)

    return dataclasses.replace(parts.map_loss_params(task, freeze_layers), reads_progress=True)
