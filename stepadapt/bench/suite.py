"""`score`: any optimizer on the benchmark's tasks, against the tuned baselines."""

import dataclasses
import functools
import importlib.util
import itertools
import os
import platform
import zlib
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import jax
import optax

from stepadapt.bench import candidates, directions, files, limits, tune, workers
from stepadapt.bench import tasks as registry
from stepadapt.bench.candidates import Candidate, OptimizerFactoryArguments
from stepadapt.bench.scoring.evaluation import BaselineEvaluator
from stepadapt.bench.scoring.fingerprints import compute_optimizer_fingerprint
from stepadapt.bench.scoring.report import Report
from stepadapt.bench.scoring.results import Measurement, Result, save_results
from stepadapt.bench.scoring.statistics import Outcome
from stepadapt.bench.search import search_boldness
from stepadapt.bench.store import stored_run
from stepadapt.bench.train import SHARES, Run, Trainer
from stepadapt.core import checks

# Tuned Adam at multiples of its learning rate, on seeds that it has not seen. These test the
# scoring, and are the only optimizers with a setting by task.
CHECKS = {"tuned-adam": 1.0, "tuned-adam/8": 1 / 8, "tuned-adam*8": 8.0, "tuned-adam*1e9": 1e9}

DEFAULT_FOLDER = "stepadapt-results"

# A job shares a task's data and compilations among a few optimizers, and still shows progress.
_OPTIMIZERS_PER_JOB = 6
# These are added to the seeds, past those that tune and report the baselines.
_CHECK_SEED_OFFSET, _CONFIRMATION_SEED_OFFSET = 20_000, 30_000


class _Entry(NamedTuple):
    """An optimizer to score: a `candidate`, or else tuned Adam's learning rate times a factor."""

    label: str
    candidate: Candidate | None
    rate_factor: float = 1.0
    name: str = ""
    fingerprint: str = ""

    @property
    def baseline(self) -> str:
        return self.candidate.baseline if self.candidate else "adam"


def score(
    optimizers: candidates.Optimizers = "auto",
    tasks: str | list[str] = "development",
    *,
    seeds: int | None = None,
    out: str | os.PathLike[str] = DEFAULT_FOLDER,
    baseline: str | None = None,
    retune: bool = False,
    confirm: bool = False,
    processes: int | None = None,
    progress: bool = True,
) -> Report:
    """Scores optimizers on the test split, against tuned baselines and against default Adam.

    Each finished run is stored under `out`, so calling this again after an interruption repeats
    nothing. A factory that takes `weight_decay` is given the one that its baseline was tuned to.
    Tasks that need Gymnax are left out if it is not installed, and the report says so.

    Args:
        optimizers: As for `compare`; also the groups `"ours"`, `"peers"` and `"checks"`.
        tasks: Names, workloads, or the groups `"development"`, `"small"`, `"test"`,
            `"large"` and `"variations-N"`. Baselines that are not shipped are tuned first.
        seeds: The number of runs on each task; by default as many as its recipe asks for.
        out: The directory for runs, scores and the report.
        baseline: The tuned baseline to compare with besides Adam: `"muon"`, `"soap"`,
            `"auto-direction"`, `"momentum"` or `"adam-constant"`. By default each named
            optimizer's own.
        retune: Tune the baselines on this machine, and ignore the shipped ones.
        confirm: Repeat each loss to default Adam on fresh seeds, and report whether it holds.
        processes: How many runs go at once; by default one for each core.
        progress: Whether to show progress on standard error.
    """
    entries, names = _resolve_entries(optimizers, baseline), registry.expand(tasks)
    seeds = seeds if seeds is None else limits.check("seeds", seeds)
    specs = [registry.spec(name) for name in names]
    limits.check("runs", len(entries) * sum(seeds or spec.seeds for spec in specs))
    steps = sum((seeds or spec.seeds) * spec.steps for spec in specs)
    limits.check("steps in all", len(entries) * steps)
    directory = prepare_folder(out)
    entries = [entry._replace(fingerprint=_compute_fingerprint(entry)) for entry in entries]

    jobs = {
        f"{name}: {', '.join(entry.label for entry in batch)}": functools.partial(
            _score_task, name, batch, seeds, directory, use_shipped=not retune, confirm=confirm
        )
        for name in names
        for batch in itertools.batched(entries, _OPTIMIZERS_PER_JOB, strict=False)
    }
    results_by_job = {}
    for job, results in workers.run_jobs(jobs, processes, progress):
        save_results(directory / "scores", results)
        results_by_job[job] = results
    return Report([result for job in jobs for result in results_by_job[job]], directory)


def tune_baselines(
    baselines: Sequence[str],
    tasks: str | list[str],
    out: str | os.PathLike[str],
    processes: int | None = None,
) -> list[str]:
    """Tunes these baselines anew, into `out`. Returns the tasks left out."""
    for baseline in baselines:
        checks.require_one_of("baseline", baseline, directions.BASELINES)
    names, folder = registry.expand(tasks), prepare_folder(out)
    jobs = {
        name: functools.partial(tune.retune, name, baselines, folder)
        for name in names
        if can_run(name)
    }
    list(workers.run_jobs(jobs, processes))
    return [name for name in names if name not in jobs]


def can_run(name: str) -> bool:
    """Whether what the task needs is installed."""
    return not registry.needs_gymnax(name) or importlib.util.find_spec("gymnax") is not None


def prepare_folder(out: str | os.PathLike[str]) -> Path:
    """Creates the benchmark's output folder and its parts."""
    folder = files.writable_folder(out).absolute()
    for part in ("runs", "baselines", "scores"):
        files.writable_folder(folder / part)
    return folder


def _resolve_entries(optimizers: candidates.Optimizers, baseline: str | None) -> list[_Entry]:
    checks.require_one_of("baseline", baseline or "adam", directions.BASELINES)
    entries = {}
    for label, optimizer in candidates.by_label(optimizers).items():
        name = optimizer if isinstance(optimizer, str) else ""
        if name == "checks":
            entries |= {key: _Entry(key, None, factor) for key, factor in CHECKS.items()}
        elif name in CHECKS:
            entries[label] = _Entry(label, None, CHECKS[name])
        else:
            candidate = candidates.resolve(optimizer, [*candidates.GROUPS, "checks"])
            candidate = dataclasses.replace(candidate, baseline=baseline or candidate.baseline)
            entries[label] = _Entry(label, candidate, name=name if name in candidates.NAMED else "")
    return list(entries.values())


def _compute_fingerprint(entry: _Entry) -> str:
    """Returns the entry's fingerprint, or "" if it has none. A broken factory raises here."""
    if entry.candidate is None:
        return ""
    if entry.name:
        return compute_optimizer_fingerprint(entry.candidate)
    entry.candidate.build(OptimizerFactoryArguments(1000, 0.0, 50.0))
    try:
        return compute_optimizer_fingerprint(entry.candidate)
    except (ValueError, TypeError, KeyError):  # it needs its task's tree, as with a fixed mask
        return ""


class _TaskScorer:
    """Trains entries on one task. Those that differ only in boldness share a compilation."""

    def __init__(
        self, name: str, baselines: Mapping[str, Sequence[Measurement]], store: Path
    ) -> None:
        self.name, self.task, self.store = name, registry.build(name), store
        self.evaluator = BaselineEvaluator(name, baselines)
        self._get_trainer = candidates.share_trainers(self.task, self._create_trainer)

    def _get_given_settings(self, candidate: Candidate) -> tune.Settings:
        if candidate.default_decay or not candidate.takes_weight_decay:
            return {}
        tuned = self.evaluator.get_baseline(candidate.baseline).settings
        return {"weight_decay": tuned["weight_decay"]}

    def _create_trainer(self, candidate: Candidate) -> Trainer:
        arguments = OptimizerFactoryArguments.from_task(self.task, registry.spec(self.name))
        weight_decay = self._get_given_settings(candidate).get("weight_decay", 0.0)
        build = functools.partial(candidate.build, arguments._replace(weight_decay=weight_decay))
        return tune.trainer(self.name, build, observes_validation=candidate.observes_validation)

    def run_seeds(self, entry: _Entry, seeds: Iterable[int], settings: tune.Settings) -> list[Run]:
        """Trains once for each seed, or reads the stored run. `settings` are a `Measurement`'s."""
        if entry.candidate is None:
            run = tune.baseline_runner(self.name, "adam", self.store, SHARES)
            return [run(_CHECK_SEED_OFFSET + seed, self.task.steps, settings) for seed in seeds]
        trainer, defaults = (
            self._get_trainer(entry.candidate),
            entry.candidate.get_default_settings(),
        )
        traced = {key: settings.get(key, default) for key, default in defaults.items()}
        return [stored_run(self.store, trainer, seed, self.task.steps, **traced) for seed in seeds]

    def measure_entry(self, entry: _Entry, seed_count: int) -> list[Measurement]:
        """Returns a measurement at each of `SHARES`, after the entry's search if it has one."""
        first_seed, trials = 1, []
        if entry.candidate is None:
            tuned = self.evaluator.get_baseline("adam").settings
            settings = tuned | {"rate": entry.rate_factor * tuned["rate"]}
        elif entry.candidate.search is None:
            settings = self._get_given_settings(entry.candidate)
        else:
            search = search_boldness(
                entry.candidate.search,
                lambda boldness: self.run_seeds(entry, [1], {"boldness": boldness})[0],
                seed=zlib.crc32(self.name.encode()),
            )
            settings, trials = {"boldness": search.boldness}, list(search.trials.values())
            # A task without splits was selected on its test metric, so that seed is not reported.
            if all(run.measure("selection") == run.measure("held_out") for run in trials):
                first_seed = 2
        runs = self.run_seeds(entry, range(first_seed, first_seed + seed_count), settings)
        measurements = []
        for share in SHARES:
            measurement = Measurement.from_runs([run.at(share) for run in runs], settings)
            if trials:
                seconds = round(sum(run.at(share).seconds for run in trials), 5)
                measurement = measurement._replace(seconds=seconds, search_run_count=len(trials))
            measurements.append(measurement)
        return measurements

    def repeat_loss(self, entry: _Entry, measurement: Measurement) -> list[list[float]]:
        """Returns `Result.confirmation`, which is empty unless default Adam wins."""
        if self.evaluator.evaluate_measurement(measurement).default_adam_outcome != Outcome.LOSS:
            return []
        seed_count = max(tune.count_default_adam_seeds(self.name), len(measurement.held_out))
        seeds = range(_CONFIRMATION_SEED_OFFSET, _CONFIRMATION_SEED_OFFSET + seed_count)
        runs = self.run_seeds(entry, seeds, measurement.settings)
        adam_runs = tune.run_default_adam(self.name, self.store, seeds)
        return [Measurement.from_runs(each).held_out for each in (runs, adam_runs)]


def _score_task(
    name: str,
    entries: Sequence[_Entry],
    seed_count: int | None,
    directory: Path,
    *,
    use_shipped: bool,
    confirm: bool,
) -> list[Result]:
    device = f"{jax.devices()[0].device_kind} ({platform.machine()})"
    machine = f"{device}, JAX {jax.__version__}, Optax {optax.__version__}"
    results = [
        Result(
            entry.label,
            name,
            entry.baseline,
            machine=machine,
            optimizer_name=entry.name,
            optimizer_fingerprint=entry.fingerprint,
        )
        for entry in entries
    ]
    if not can_run(name):
        return results

    baselines = tune.tuned_baselines(name, [x.baseline for x in entries], directory, use_shipped)
    scorer = _TaskScorer(name, baselines, directory / "runs")
    # Seconds are compared only within one machine. This run is stored, so all rows share it.
    settings = scorer.evaluator.get_baseline("adam").settings
    run_adam = tune.baseline_runner(name, "adam", scorer.store, tune.get_baseline_shares(name))
    adam_run = run_adam(1, scorer.task.steps, settings)
    for index, entry in enumerate(entries):
        measurements = scorer.measure_entry(entry, seed_count or tune.plan(name, "adam").seeds)
        observes_validation = bool(entry.candidate and entry.candidate.observes_validation)
        results[index] = results[index]._replace(
            measurements=measurements,
            adam_seconds=round(adam_run.seconds, 5),
            adam_compile_seconds=round(adam_run.compile_seconds, 3),
            is_plain_run=observes_validation and scorer.task.validation_batch_loss is None,
            confirmation=scorer.repeat_loss(entry, measurements[-1]) if confirm else [],
        )
    return results
