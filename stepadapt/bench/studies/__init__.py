"""The experiments of the thesis and the poster: `stepadapt study`. Each study is a module."""

import os
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

from stepadapt.bench import data, files, limits
from stepadapt.bench.studies import (
    algorithm_4,
    baydin,
    bias,
    curvature_bound,
    images,
    initial_step,
    mnist,
    one_step,
    quadratics,
    sensitivity,
    tuned,
)
from stepadapt.bench.studies.runner import DATA_SETS, SIZES, Claim, ExperimentRunner, Size
from stepadapt.bench.tables import Table
from stepadapt.core import checks

# What a step costs with compilation and scoring, on two cores of a server CPU: by size, or by name
# for a study with a fixed size.
_SECONDS_PER_STEP = {"quick": 1e-3, "cpu": 4.5e-3, "paper": 0.15, "baydin": 2e-4, "mnist": 0.06}


class Study(NamedTuple):
    """A study, and what it runs on.

    Attributes:
        module: Has `run_study(runner) -> StudyResult`.
        paper: The data sets that its source used.
        cpu: Those of the `cpu` size.
        runs: About how many full-length runs a seed takes on each of them.
        fixed_size: If set, the study uses this size and the `paper` data sets whatever size is
            requested, because it checks a figure that was measured with them.
    """

    module: ModuleType
    paper: Sequence[str] = ()
    cpu: Sequence[str] = ()
    runs: float = 0
    fixed_size: Size | None = None


_THESIS = ("mnist", "svhn", "cifar10"), ("mnist", "cifar10")
_POSTER = ("fashion-mnist", "cifar10", "svhn", "cifar100"), ("fashion-mnist", "cifar10", "cifar100")
STUDIES = {
    "one-step": Study(one_step, ["mnist"], ["mnist"], 2),
    "bias": Study(bias),
    "algorithm-4": Study(algorithm_4, ["svhn"], ["cifar10"], 3),
    "curvature-bound": Study(curvature_bound, ["cifar10"], ["cifar10"], 18),
    "initial-step": Study(initial_step, ["cifar10"], ["cifar10"], 6),
    "tuned": Study(tuned, *_THESIS, 46),
    "sensitivity": Study(sensitivity, *_THESIS, 36),
    "quadratics": Study(quadratics),
    "images": Study(images, *_POSTER, 10),
    "baydin": Study(baydin, ["mnist"], runs=3, fixed_size=baydin.SIZE),
    "mnist": Study(mnist, ["mnist"], runs=1, fixed_size=mnist.SIZE),
}


def create_runner(
    name: str,
    size: str,
    output_directory: str | os.PathLike[str],
    *,
    seeds: int = 3,
    steps: int | None = None,
    data_sets: Sequence[str] | None = None,
    processes: int | None = None,
) -> ExperimentRunner:
    """Validates the arguments, the output directory and the data, for `run_experiment`.

    Args:
        name: A key of `STUDIES`.
        size: `"quick"`, `"cpu"` or `"paper"`.
        output_directory: Receives the results, and the run cache that all studies share.
        seeds: The number of runs of each trial.
        steps: Overrides the size's run length. A short run is also evaluated on fewer rows.
        data_sets: Overrides the size's data sets. A study of one data set takes the first.
        processes: The number of parallel runs; by default one for each core.
    """
    study = STUDIES[checks.require_one_of("study", name, STUDIES)]
    checks.require_one_of("size", size, SIZES)
    run_size = study.fixed_size or SIZES[size]
    if steps is not None:
        steps = limits.check("steps", steps)
        rows = steps * run_size.batch_size
        run_size = run_size._replace(steps=steps, scored_rows=min(run_size.scored_rows, rows))
    defaults = {"quick": ["digits"], "cpu": study.cpu, "paper": study.paper}
    allowed = study.paper if study.fixed_size else DATA_SETS
    data_sets = list(dict.fromkeys(data_sets or defaults["paper" if study.fixed_size else size]))
    for data_set in data_sets:
        checks.require_one_of("data set", data_set, allowed)
    seed_range = range(1, limits.check("seeds", seeds) + 1)
    runs = max(study.runs * len(data_sets), 1) * len(seed_range)
    limits.check("steps in all", int(runs * run_size.steps), "The steps of all runs together")
    if processes is not None:
        limits.check("processes", processes)
    run_directory = files.writable_folder(
        files.writable_folder(output_directory).absolute() / "runs"
    )
    for data_set in data_sets:
        if data_set != "digits" and study.runs:
            data.load(data_set)
    return ExperimentRunner(run_size, data_sets, seed_range, run_directory, processes)


def estimate_minutes(name: str, size: str, runner: ExperimentRunner) -> int:
    """About how long the study takes on two cores, if none of its runs is stored."""
    steps = STUDIES[name].runs * len(runner.data_sets) * len(runner.seeds) * runner.size.steps
    return 1 + int(steps * _SECONDS_PER_STEP.get(name, _SECONDS_PER_STEP[size]) / 60)


def run_experiment(name: str, runner: ExperimentRunner, stem: str) -> tuple[list[Claim], Path]:
    """Runs a study and writes `stem.png` and `stem.md`. Returns the claims and the PNG path."""
    figure, claims = STUDIES[name].module.run_study(runner)
    figure_path = files.write_figure(runner.run_directory.parent / f"{stem}.png", figure)
    table = Table(["claim", "measurement", "verdict"], [[*c[:2], c.verdict] for c in claims])
    files.write_text(figure_path.with_suffix(".md"), table.markdown() + "\n")
    return claims, figure_path
