"""How a task is built, how it is trained, and what its user would have typed."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

from stepadapt.bench.task import Task


@dataclasses.dataclass(frozen=True)
class DefaultAdamConfig:
    """The AdamW that a user would type without tuning.

    Attributes:
        rate: The learning rate.
        linear_decay: Whether the rate falls linearly to zero over the run, or is constant.
        b1: Adam's first decay rate.
        b2: Adam's second decay rate.
        eps: Adam's epsilon.
        weight_decay: Used where the task has no weight decay of its own.
    """

    rate: float = 1e-3
    linear_decay: bool = False
    b1: float = 0.9
    b2: float = 0.999
    eps: float = 1e-8
    weight_decay: float = 0.0

    def __str__(self) -> str:
        words = [f"Adam{'W' if self.weight_decay else ''} at {self.rate:g}"]
        words += ["linear decay"] if self.linear_decay else []
        for name in ("b1", "b2", "eps", "weight_decay"):
            if (value := getattr(self, name)) != getattr(DefaultAdamConfig, name):
                words.append(f"{name}={value:g}")
        return ", ".join(words)


@dataclasses.dataclass(frozen=True)
class Spec:
    """A recipe for a task: its family's builder, that builder's options, and how it is trained.

    Attributes:
        builder: Called with `options`.
        steps: The length of a run.
        options: The builder's arguments.
        weight_decay: Decoupled weight decay that the recipe asks of every optimizer.
        loss_scale: Multiplies the batch loss.
        workload: One of `WORKLOADS`.
        measure: What the task's `"held_out"` is.
        default_adam: The Adam that a user would run without tuning.
        clip: The global norm that gradients are clipped to, before any optimizer.
        seeds: How many seeds it takes to tell optimizers apart.
        declared_steps: The length that optimizers are told, if the run is stopped long before.
        lower_bound: No batch loss is below it, after `loss_scale`. `None` if no bound is known.
    """

    builder: Callable[..., Task]
    steps: int
    options: Mapping[str, Any]
    weight_decay: float = 0.0
    loss_scale: float = 1.0
    workload: str = "scratch"
    measure: str = "held-out loss"
    default_adam: DefaultAdamConfig = DefaultAdamConfig()
    clip: float | None = None
    seeds: int = 3
    declared_steps: int | None = None
    lower_bound: float | None = 0.0

    @property
    def family(self) -> str:
        """The name of the builder's module."""
        return self.builder.__module__.rpartition(".")[2]

    def format_settings(self) -> str:
        """Lists the options and training settings, without the builder's name or module."""
        settings = {**dict(sorted(self.options.items())), "steps": self.steps}
        for name in ("weight_decay", "loss_scale", "clip", "declared_steps"):
            if (value := getattr(self, name)) != getattr(Spec, name):
                settings[name] = value
        return ", ".join(f"{name}={setting}" for name, setting in settings.items())

    def __str__(self) -> str:
        return f"{self.family}.{self.builder.__name__}({self.format_settings()})"
