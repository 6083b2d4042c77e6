"""What the studies share: their sizes, their cached runs and their result types."""

import collections
import dataclasses
import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from matplotlib.figure import Figure

from stepadapt import plot
from stepadapt.bench import tune, workers
from stepadapt.bench.store import stored_run
from stepadapt.bench.task import Task
from stepadapt.bench.tasks import large, mlp
from stepadapt.bench.train import Build, Run, Trainer

# A job shares one compilation among this many runs, and still leaves work for every core.
_RUNS_PER_JOB = 15


class Size(NamedTuple):
    """How large a study is.

    Attributes:
        steps: The length of a run.
        batch_size: Rows for each step.
        width: The networks' width, as a fraction of the thesis's.
        scored_rows: The maximum number of rows on which a loss or an accuracy is measured.
    """

    steps: int
    batch_size: int
    width: float
    scored_rows: int


SIZES = {
    "quick": Size(600, 32, 1.0, 2048),
    "cpu": Size(1000, 32, 0.25, 2048),
    "paper": Size(20_000, 128, 1.0, 10_000),
}
DATA_SETS = ("digits", "mnist", "fashion-mnist", "cifar10", "cifar100", "svhn")


class Problem(NamedTuple):
    """A task as `builder(*arguments)`, which another process can build for itself."""

    builder: Callable[..., Task]
    arguments: tuple[Any, ...]

    def build(self) -> Task:
        """The task."""
        return self.builder(*self.arguments)


class Trial(NamedTuple):
    """A problem, and an optimizer as `method(**settings)`."""

    problem: Problem
    method: Build
    settings: Mapping[str, float]


class Claim(NamedTuple):
    """What a paper says, what was measured, and whether the two agree."""

    claim: str
    measurement: str
    holds: bool

    @property
    def verdict(self) -> str:
        """The outcome in words."""
        return "holds" if self.holds else "does not hold"


class StudyResult(NamedTuple):
    """A study's outcome."""

    figure: Figure
    claims: list[Claim]


def _build_classifier(data: str, size: Size) -> Task:
    if data == "digits":
        return mlp.classifier(data, size.batch_size, width=64)
    network = large.two_c_two_d if "mnist" in data else large.three_c_three_d
    return network(data, size.batch_size, size.scored_rows, size.width)


@dataclasses.dataclass(frozen=True)
class ExperimentRunner:
    """Runs a study's trials on every core, and caches the runs for reuse by other studies."""

    size: Size
    data_sets: Sequence[str]
    seeds: Sequence[int]
    run_directory: Path
    processes: int | None = None

    def make_classifier(self, data: str, **changes: Any) -> Problem:
        """The thesis's network for a data set; for the bundled digits, a small MLP."""
        return Problem(_build_classifier, (data, self.size._replace(**changes)))

    def run_trials[K: Hashable](
        self, trials: Mapping[K, Trial], seeds: Sequence[int] = (), steps: int = 0
    ) -> dict[K, list[Run]]:
        """Each trial's runs; by default with the study's seeds and steps."""
        groups = collections.defaultdict(list)
        for key, (problem, method, settings) in trials.items():
            groups[problem, method] += [(key, seed, settings) for seed in seeds or self.seeds]
        jobs, keys = {}, {}
        for (problem, method), requests in groups.items():
            for first in range(0, len(requests), _RUNS_PER_JOB):
                name = f"{method.__name__} on {problem.arguments[0]} ({len(jobs) + 1})"
                keys[name], *rest = zip(*requests[first : first + _RUNS_PER_JOB], strict=True)
                jobs[name] = functools.partial(
                    _run_job, self.run_directory, problem, method, steps or self.size.steps, *rest
                )
        job_results = dict(workers.run_jobs(jobs, self.processes))
        results: dict[K, list[Run]] = {key: [] for key in trials}
        for name in jobs:
            for key, run in zip(keys[name], job_results[name], strict=True):
                results[key].append(run)
        return results

    def tune_learning_rates[K: Hashable](
        self, problems: Mapping[K, Problem], method: Build, start: Sequence[int]
    ) -> dict[K, Trial]:
        """Each problem's trial at the best power of 2 for `rate`, chosen on a separate seed."""
        jobs = {
            str(key): functools.partial(
                _tune_learning_rate, self.run_directory, problem, method, self.size.steps, start
            )
            for key, problem in problems.items()
        }
        rates = dict(workers.run_jobs(jobs, self.processes))
        return {
            key: Trial(problem, method, {"rate": rates[str(key)]})
            for key, problem in problems.items()
        }


def _run_job(
    run_directory: Path, problem: Problem, method: Build, steps: int, seeds: Any, settings: Any
) -> list[Run]:
    trainer = Trainer(problem.build(), method)
    pairs = zip(seeds, settings, strict=True)
    return [stored_run(run_directory, trainer, seed, steps, **each) for seed, each in pairs]


def _tune_learning_rate(
    run_directory: Path, problem: Problem, method: Build, steps: int, start: Sequence[int]
) -> float:
    trainer = Trainer(problem.build(), method)

    def compute_loss(exponent: int) -> float:
        return stored_run(run_directory, trainer, tune.TUNING_SEED, steps, rate=2.0**exponent).loss

    return 2.0 ** tune.best_exponent(compute_loss, start, margin=1)


def plot_curves(runs: plot.Log | Mapping[str, plot.Log], title: str = "") -> Figure:
    """The loss and the step size over time, side by side."""
    figure = plot.new_figure(11, 4)
    left, right = figure.subplots(1, 2)
    plot.loss(runs, left).set_title(title)
    plot.step_size(runs, right)
    return figure
