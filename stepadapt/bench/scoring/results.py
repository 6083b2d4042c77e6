"""An optimizer's measurements on a task, and the files that store them."""

import functools
import math
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from stepadapt.bench import candidates, files, tasks
from stepadapt.bench.scoring.fingerprints import (
    compute_optimizer_fingerprint,
    compute_task_fingerprint,
)
from stepadapt.bench.train import SHARES, Run

# Metrics that are reported, where a task has them, and never scored.
REPORTED_METRICS = ("accuracy", "forgetting")


def _round_to_float32(value: float) -> float:
    return float(f"{value:.7g}")


class Measurement(NamedTuple):
    """One optimizer's runs on one task, one for each seed, after a number of steps.

    Attributes:
        steps: That number.
        held_out: The test metric for each seed; not finite if the run became non-finite.
        losses: The training loss for each seed; not finite if the run diverged.
        seconds: The mean training time of a run, or the total of a boldness search's trials.
        compile_seconds: The time to trace and compile the loop.
        settings: What the optimizer was given, such as a tuned learning rate.
        reported: The means of the task's `REPORTED_METRICS`.
        search_run_count: The runs of this length that selected `settings`; 0 if not recorded.
        best_held_out: For each seed, the test metric at the checkpoint with the best validation
            metric. Empty if the runs were evaluated only at the end.
    """

    steps: int
    held_out: list[float]
    losses: list[float]
    seconds: float
    compile_seconds: float
    settings: dict[str, float]
    reported: dict[str, float]
    search_run_count: int = 0
    best_held_out: Sequence[float] = ()

    @classmethod
    def from_runs(
        cls, runs: Sequence[Run], settings: Mapping[str, float] | None = None
    ) -> "Measurement":
        """Summarizes runs of one length."""

        def compute_mean(values: Iterable[float]) -> float:
            return float(f"{sum(values) / len(runs):.4g}")

        checkpoints = [run.find_best_checkpoint() for run in runs if run.stops]
        return cls(
            runs[0].steps,
            [_round_to_float32(run.measure("held_out")) for run in runs],
            [_round_to_float32(run.loss) for run in runs],
            compute_mean(run.seconds for run in runs),
            compute_mean(run.compile_seconds for run in runs),
            dict(settings or {}),
            {
                name: compute_mean(run.metrics[name] for run in runs)
                for name in REPORTED_METRICS
                if name in runs[0].metrics
            },
            best_held_out=[_round_to_float32(x.get("held_out", math.nan)) for x in checkpoints],
        )

    def to_json(self) -> dict[str, Any]:
        """Returns the fields, without the optional ones that are empty."""
        fields = self._asdict().items()
        return {name: x for name, x in fields if x or name not in self._field_defaults}


class Result(NamedTuple):
    """One optimizer on one task.

    Attributes:
        optimizer: The optimizer's label.
        task: The task's name.
        baseline: The tuned baseline that shares its direction.
        measurements: The same runs at each of `SHARES`. Empty if the task was skipped. A baseline
            that was tuned at one length has only the last.
        adam_seconds: The time of a whole run of tuned Adam on the same machine.
        adam_compile_seconds: The time to compile that run.
        machine: The device and the library versions.
        optimizer_name: Its key in `candidates.NAMED`, or empty for a user's optimizer.
        optimizer_fingerprint: See `compute_optimizer_fingerprint`.
        is_plain_run: Whether it takes validation gradients but the task has none.
        confirmation: After a loss to default Adam, if it was checked on fresh seeds: the test
            metrics of the optimizer and of default Adam.
    """

    optimizer: str
    task: str
    baseline: str
    measurements: Sequence[Measurement] = ()
    adam_seconds: float = math.nan
    adam_compile_seconds: float = math.nan
    machine: str = ""
    optimizer_name: str = ""
    optimizer_fingerprint: str = ""
    is_plain_run: bool = False
    confirmation: Sequence[Sequence[float]] = ()

    def get_measurement(self, share: float = 1.0) -> Measurement:
        """Returns the measurement at one of `SHARES`."""
        return self.measurements[SHARES.index(share) - len(SHARES)]

    def has_measurement(self, share: float) -> bool:
        """Returns whether there is a measurement at one of `SHARES`."""
        return len(SHARES) - SHARES.index(share) <= len(self.measurements)


def _has_current_task(row: dict[str, Any]) -> bool:
    name = row["task"]
    exists = name in tasks.SPECS or name.startswith("variation-")
    return exists and row.get("task_fingerprint") == compute_task_fingerprint(name)


def read_results(path: Path) -> list[Result]:
    """Reads a score file, without the rows whose task or protocol has changed."""
    rows = filter(_has_current_task, files.read_json(path) if path.exists() else [])
    return [
        Result(*(row[name] for name in Result._fields))._replace(
            measurements=[Measurement(**fields) for fields in row["measurements"]]
        )
        for row in rows
    ]


def read_current_results(directory: Path) -> tuple[list[Result], list[str]]:
    """Returns the results whose fingerprints are current, and notes on the other score files."""
    results, outdated, unchecked = [], [], []

    @functools.cache
    def compute_fingerprint(name: str) -> str | None:
        candidate = candidates.NAMED.get(name)
        return candidate and compute_optimizer_fingerprint(candidate)

    for path in sorted(directory.rglob("*.json")):
        file_name = path.relative_to(directory).as_posix()
        # All rows of a file have one optimizer fingerprint.
        if not (stored := read_results(path)):
            outdated.append(file_name)
        elif not (name := stored[0].optimizer_name):
            results += stored
            unchecked.append(stored[0].optimizer)
        elif stored[0].optimizer_fingerprint == compute_fingerprint(name):
            results += stored
        else:
            outdated.append(f"{file_name} ({stored[0].machine})")
    reasons = {
        "Left out, since the task, the optimizer or the version of JAX or Optax has "
        "changed": outdated,
        "As last scored, and not checked against their current code": dict.fromkeys(unchecked),
    }
    return results, [f"{reason}: {', '.join(names)}." for reason, names in reasons.items() if names]


def save_results(directory: Path, results: Iterable[Result]) -> None:
    """Adds each result to its optimizer's file, and drops the rows of other versions of it.

    The test tasks' files are in a subdirectory, so that development runs never overwrite them.
    """
    for result in results:
        is_test_task = tasks.group(result.task) == "test"
        parent = files.writable_folder(directory / "test") if is_test_task else directory
        path = parent / f"{files.safe_name(result.optimizer)}.json"
        results_by_task = {
            stored.task: stored
            for stored in read_results(path)
            if stored.optimizer_fingerprint == result.optimizer_fingerprint
        }
        if result.measurements or result.task not in results_by_task:
            results_by_task[result.task] = result
        rows = [
            each._asdict()
            | {
                "task_fingerprint": compute_task_fingerprint(name),
                "measurements": [measurement.to_json() for measurement in each.measurements],
            }
            for name, each in sorted(results_by_task.items())
        ]
        files.write_json(path, rows)
