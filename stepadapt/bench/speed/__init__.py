"""The cost of adapting: `stepadapt speed`. Figures compare only within one run."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

from stepadapt.bench import limits
from stepadapt.bench.speed import accelerator, shards, steps, surroundings, training, updates
from stepadapt.bench.speed.models import MODELS, create_blocks, describe
from stepadapt.bench.tables import Table
from stepadapt.core import checks

USUAL_PARTS = ("updates", "compile", "steps", "surroundings")
PARTS = (*USUAL_PARTS, "shards", "accelerator", "strips")
OPTIMIZERS = ("adam", "muon", "prodigy", "auto", "auto-adam", "pq")
DTYPES = ("float32", "bfloat16", "float16")


def tables(
    parts: Sequence[str] = USUAL_PARTS,
    models: Sequence[str] = (),
    sizes: Sequence[int] = (),
    leaves: Sequence[int] = (),
    dtypes: Sequence[str] = ("float32",),
    optimizers: Sequence[str] = (),
    text: str | None = None,
    quick: bool = False,
) -> Iterator[tuple[str, Table]]:
    """Yields each table with its title, as it is measured.

    Args:
        parts: Which of `PARTS` to measure.
        models: Whose trees an update is timed on. Whole steps are timed on the first.
        sizes: The numbers of parameters of synthetic trees, in place of the default models.
        leaves: The numbers of leaves that those are split into, and that compilation is timed on.
        dtypes: The parameters' types, for updates.
        optimizers: Whose update is timed, compiled, or checked on an accelerator.
        text: The file that the parts `accelerator` and `strips` train on.
        quick: Use small inputs wherever none are given.
    """
    choices = {"part": PARTS, "model": MODELS, "dtype": DTYPES, "optimizer": updates.SUBJECTS}
    for kind, names in zip(choices, (parts, models, dtypes, optimizers), strict=True):
        for name in names:
            checks.require_one_of(kind, name, choices[kind])
    sizes = [limits.check("size", size) for size in sizes]
    leaves = [limits.check("leaves", count) for count in leaves or [4 if quick else 200]]
    if combinations := len(sizes) * len(leaves) * len(dtypes):
        limits.check("shapes", combinations, "The number of sizes × leaves × dtypes")
    if "shards" in parts:
        shards.get_devices()
    content: Any = training.read_text(text) if {"accelerator", "strips"} & set(parts) else None
    default_models = ["tiny"] if quick else ["transformer", "resnet18"]
    timed_names, checked_names = optimizers or OPTIMIZERS, optimizers or accelerator.CHECKED

    for part in parts:
        if part == "updates":
            model_names = models or ([] if sizes else default_models)
            for dtype, model in itertools.product(dtypes, model_names):
                yield updates.tabulate_model_updates(model, dtype, timed_names)
            for dtype, size, count in itertools.product(dtypes, sizes, leaves):
                tree = create_blocks(size, count, dtype)
                table = updates.tabulate_updates(tree, timed_names, {})
                yield f"One update of {describe(tree)}", table
        elif part == "compile":
            table = updates.tabulate_compile_times(leaves, timed_names, quick)
            yield "Seconds to trace and compile an update", table
        elif part == "steps":
            model = (models or default_models)[0]
            yield f"A whole training step of {model}", steps.tabulate_steps(model)
        elif part == "surroundings":
            yield "Around the update", surroundings.tabulate_surroundings(quick)
        elif part == "shards":
            title = f"Temporary memory on each of {shards.DEVICES} devices, in shards"
            yield title, shards.tabulate_memory(quick)
        elif part == "strips":
            yield training.measure_strips(accelerator.select_size(quick).training, content)
        else:
            yield from accelerator.generate_tables(checked_names, content, quick)
