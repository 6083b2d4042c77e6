"""Training byte-level transformers on an accelerator: `auto` against sweeps, and strip widths."""

import functools
import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import stepadapt
from stepadapt.bench import directions
from stepadapt.bench.speed import timing
from stepadapt.bench.tables import Table, fixed, number
from stepadapt.bench.task import Task
from stepadapt.bench.tasks import datasets
from stepadapt.bench.tasks.parts import cross_entropy
from stepadapt.bench.tasks.transformer import Transformer
from stepadapt.bench.train import Run, Trainer


class TrainingSize(NamedTuple):
    """The size of the training runs.

    Attributes:
        model: The model on which `auto` is compared with sweeps.
        wide_model: The model on which strip widths are compared. It is three strips wide.
        length: The number of tokens in a sequence.
        batch_size: The number of sequences in a batch.
        max_steps: The length of a run, unless the device is slow.
    """

    model: Transformer
    wide_model: Transformer
    length: int
    batch_size: int
    max_steps: int


_RATES = (3e-4, 1e-3, 3e-3, 1e-2, 3e-2)
# The usual weight decay suits a few epochs. The many-epoch sweeps try them all.
_WEIGHT_DECAYS = (0.1, 1.0, 3.0)
_EPOCH_COUNT = 30
# Runs are shortened to about this many seconds of Adam, so that a slow device finishes too.
_RUN_SECONDS, _TRIAL_STEPS = 5, 10
_MIN_BYTES, _MAX_BYTES = 10_000, 20_000_000
# The fractions of `max_steps` at which each strip width is tuned.
_RUN_FRACTIONS = (0.7, 1.0)


def read_text(path: str | None) -> np.ndarray:
    """Returns the first bytes of `path`; by default, of Python's bundled language reference."""
    from pydoc_data import topics  # not at the top, since no other command needs so large a module

    file = Path(path or topics.__file__).expanduser()
    try:
        with file.open("rb") as stream:
            content = stream.read(_MAX_BYTES)
    except OSError as error:
        raise ValueError(f"Cannot read the text '{file}': {error.strerror}.") from error
    if len(content) < _MIN_BYTES:
        raise ValueError(f"The text '{file}' has {len(content)} bytes, and needs {_MIN_BYTES:,}.")
    return np.frombuffer(content, np.uint8)


def _create_task(
    model: Transformer, size: TrainingSize, text: np.ndarray, max_rows: int | None = None
) -> Task:
    """Holds out the last tenth of `text`, and trains on at most `max_rows` of the rest."""
    rows = datasets.in_rows(text, size.length + 1)
    train, held_out = np.split(rows, [len(rows) * 9 // 10])
    train, held_out = ((x[:, :-1], x[:, 1:]) for x in (train[:max_rows], held_out))
    options: Any = {"batch_size": size.batch_size, "scored_rows": 16 * size.batch_size}
    return Task.from_flax(model, cross_entropy, train, validation=held_out, **options)


def _format_runs(name: str, runs: dict[str, Run]) -> list[str]:
    """Returns the row of the run with the lowest validation loss. `runs` is keyed by settings."""
    settings, best = min(runs.items(), key=lambda item: item[1].measure("selection"))
    losses = (fixed(best.metrics[metric], 3) for metric in ("loss", "held_out"))
    counts = str(len(runs)), str(sum(run.diverged for run in runs.values()))
    return [name, settings, *losses, *counts, number(best.seconds), fixed(best.compile_seconds, 1)]


def generate_tables(size: TrainingSize, text: np.ndarray) -> Iterator[tuple[str, Table]]:
    """Compares `auto` with sweeps of AdamW and Muon, on all of `text` and over many epochs."""
    header = ["optimizer", "rate, decay", "training loss", "test loss", "runs", "diverged"]
    steps = 0
    for is_many_epochs in (False, True):
        max_rows = max(steps * size.batch_size // _EPOCH_COUNT, 1) if is_many_epochs else None
        task = _create_task(size.model, size, text, max_rows)
        baselines = {
            label: Trainer(task, functools.partial(directions.baseline, name), timing.clock())
            for label, name in (("adamw", "adam"), ("muon", "muon"))
        }
        if not steps:
            settings = {"rate": _RATES[0], "weight_decay": 0, "total_steps": _TRIAL_STEPS}
            trials = [baselines["adamw"].run(0, _TRIAL_STEPS, **settings) for _ in range(2)]
            step_seconds = max(min(run.seconds for run in trials) / _TRIAL_STEPS, 1e-9)
            steps = int(np.clip(_RUN_SECONDS / step_seconds, _TRIAL_STEPS, size.max_steps))
        rows, build_auto = [], functools.partial(stepadapt.auto, steps)
        for name in ("auto", "auto-validation")[: 1 + is_many_epochs]:
            trainer = Trainer(task, build_auto, timing.clock(), observes_validation=name != "auto")
            rows.append(_format_runs(name, {"–": trainer.run(0, steps)}))
        grid = list(itertools.product(_RATES, _WEIGHT_DECAYS[: None if is_many_epochs else 1]))
        for name, trainer in baselines.items():
            run = functools.partial(trainer.run, 0, steps, total_steps=steps)
            runs = {f"{x:g}, {y:g}": run(rate=x, weight_decay=y) for x, y in grid}
            rows.append(_format_runs(name, runs))
        inputs, _ = task.data["train"]
        epochs = steps * size.batch_size / len(inputs)
        title = f"{steps} steps on {inputs.size:,} bytes of text, or {epochs:.1f} epochs"
        yield title, Table([*header, "seconds", "compile s"], rows)


def measure_strips(size: TrainingSize, text: np.ndarray) -> tuple[str, Table]:
    """Tunes `stepadapt.muon` under a schedule, in three strips and on whole matrices."""
    task, width, rows = _create_task(size.wide_model, size, text), size.wide_model.width, []
    for strip in (width // 3, width):
        build = functools.partial(directions.baseline, "auto-direction", strip=strip)
        trainer = Trainer(task, build, timing.clock())
        for steps in (round(fraction * size.max_steps) for fraction in _RUN_FRACTIONS):
            run = functools.partial(
                trainer.run, steps=steps, total_steps=steps, weight_decay=_WEIGHT_DECAYS[0]
            )
            sweep = {rate: run(0, rate=rate) for rate in _RATES}
            rate = min(sweep, key=lambda rate: sweep[rate].loss)
            runs = sweep[rate], run(1, rate=rate)
            cells = [fixed(each.metrics[x], 3) for x in ("loss", "held_out") for each in runs]
            rows.append([str(strip), str(steps), f"{rate:g}", *cells, number(runs[1].seconds)])
    losses = [f"{split} loss, seed {seed}" for split in ("training", "test") for seed in (0, 1)]
    title = f"Strips at a width of {width}, on {len(text):,} bytes of text"
    return title, Table(["strip", "steps", "best rate", *losses, "seconds"], rows)
