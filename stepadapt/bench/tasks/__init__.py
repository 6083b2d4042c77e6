"""The benchmark's tasks, by name.

A family is a module. Variations are drawn from development tasks alone, and only the group `test`
or a test task's own name selects one, so that nothing is fitted to the test tasks by accident.
"""

import dataclasses
import functools
import inspect
import re
from typing import Any

import numpy as np

from stepadapt.bench import limits
from stepadapt.bench.task import Task
from stepadapt.bench.tasks.recipe import DefaultAdamConfig, Spec
from stepadapt.bench.tasks.table import DEVELOPMENT, LARGE, TEST
from stepadapt.core import checks

__all__ = [
    "WORKLOADS",
    "DefaultAdamConfig",
    "Spec",
    "build",
    "expand",
    "group",
    "needs_gymnax",
    "spec",
]

WORKLOADS = (
    "scratch",
    "short-data",
    "fine-tune",
    "reinforcement",
    "game",
    "science",
    "sparse",
    "drift",
)
SPECS = DEVELOPMENT | TEST | LARGE
GROUPS = {"small": DEVELOPMENT, "development": DEVELOPMENT, "test": TEST, "large": LARGE}

# So that hundreds of variations stay cheap, they need neither a pretrained model nor Gymnax.
_VARIED = [
    name for name, x in DEVELOPMENT.items() if x.workload not in ("fine-tune", "reinforcement")
]


def variation(seed: int) -> Spec:
    """A development task with its size, start, batches, length, scale and decay drawn anew."""
    rng = np.random.default_rng(seed)
    base = DEVELOPMENT[_VARIED[seed % len(_VARIED)]]
    options = {
        name: base.options.get(name, parameter.default)
        for name, parameter in inspect.signature(base.builder).parameters.items()
        if name in base.options or parameter.default is not None
    }

    def among(*choices: Any) -> Any:
        return choices[rng.integers(len(choices))]

    redraw = {
        "width": lambda width: 2 * round(width * among(0.25, 0.5, 0.5, 1)),
        "depth": lambda depth: max(1, depth + among(-1, 0, 1)),
        "init_scale": lambda scale: among(scale, scale, 0.1, 0.5, 1.0, 2.0),
        "norm": lambda _: among("none", "layer", "batch"),
        "batch_size": lambda size: max(4, round(size * among(0.25, 0.5, 1, 2))),
    }
    return dataclasses.replace(
        base,
        steps=max(200, round(base.steps * among(0.25, 0.5, 1, 2))),
        options={name: redraw[name](x) if name in redraw else x for name, x in options.items()},
        weight_decay=among(0.0, 0.0, 0.0, 0.01, 0.1, base.weight_decay),
        loss_scale=among(1.0, 1.0, 0.01, 100.0),
    )


def spec(name: str) -> Spec:
    """The recipe of a listed task, or of `variation-SEED`."""
    if match := re.fullmatch(r"variation-(\d+)", name):
        return variation(int(match[1]))
    return SPECS[checks.require_one_of("task", name, [*SPECS, "variation-SEED"])]


def group(name: str) -> str:
    """`"test"`, `"development"`, `"large"` or `"generated"`."""
    return next((g for g in ("test", "development", "large") if name in GROUPS[g]), "generated")


def needs_gymnax(name: str) -> bool:
    """Whether building the task needs the `rl` extra."""
    return spec(name).workload == "reinforcement"


def expand(names: str | list[str]) -> list[str]:
    """Task names from names, groups, workloads and `variations-N`, which is the first N variations.

    A workload stands for its development tasks, so that no test task is run by accident.
    """
    found: list[str] = []
    for name in [names] if isinstance(names, str) else names:
        if match := re.fullmatch(r"variations-(\d+)", name):
            count = limits.check("variations", int(match[1]), "The N of variations-N")
            found += [f"variation-{seed}" for seed in range(count)]
        elif name in WORKLOADS:
            found += [task for task, recipe in DEVELOPMENT.items() if recipe.workload == name]
        else:
            found += GROUPS.get(name, [name])
    if not found:
        raise ValueError(f"{names!r} names no task. Name at least one, such as 'digits'.")
    for name in found:
        spec(name)
    return list(dict.fromkeys(found))


@functools.lru_cache(maxsize=1)
def build(name: str) -> Task:
    """Loads a task's data and builds it."""
    recipe = spec(name)
    task = recipe.builder(**recipe.options)

    def loss(*args: Any) -> Any:
        unscaled, aux = task.loss(*args)
        return recipe.loss_scale * unscaled, aux

    validation_loss = task.validation_batch_loss
    return dataclasses.replace(
        task,
        name=name,
        loss=loss,
        steps=recipe.steps,
        weight_decay=recipe.weight_decay,
        validation_batch_loss=validation_loss
        and (lambda *args: recipe.loss_scale * validation_loss(*args)),
    )
