"""Fits the horizon rule's constants, and ablates its parts."""

import functools
import math
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

import stepadapt
from stepadapt import optimizers
from stepadapt.bench import limits, suite, tasks, tune, workers
from stepadapt.bench.scoring.evaluation import BaselineEvaluator
from stepadapt.bench.scoring.statistics import compute_geometric_mean
from stepadapt.bench.store import stored_run
from stepadapt.bench.tables import Table, fixed, number
from stepadapt.rules.horizon import Constants

# Each trial multiplies or divides every constant by this factor, which shows above a run's noise.
_TRIAL_FACTOR = 1.2
_TRIALS_PER_TASK = 6
# A constant that gains this much over a trial's factor moves by that whole factor, and no further.
_FULL_STEP_GAIN = 0.04
# Below this step ratio a loss counts 1.5 times, since the worst task matters too.
_LOW_RATIO = 0.4
# One run that converges to a poor optimum must not outweigh the rest.
_MAX_TRIAL_GAIN = 0.4

ABLATIONS: dict[str, dict[str, float]] = {
    "nothing": {},
    "the warm-up": {"warmup_steps": 1.0},
    "the multipliers": {"step_size_rate": 0.0},
    "their pull towards the prior": {"prior_width": 1e3},
    "their ceiling": {"ceiling_steps": 1e-3},
    "the recent slope": {"lag_gain": 0.0},
    "the slow momentum": {"slow_momentum": 0.0},
    "the lower prior for pretrained weights": {"steps_per_parameter": 0.0},
    "the estimate of overfitting": {"decay_steps": 0.0},
    "all weight decay": {"min_decay": 1e-9, "max_decay": 1e-9},
}


def _run_trials(name: str, directory: Path, trials: Sequence[Constants]) -> list[list[float]]:
    """The step ratio, which is NaN if the task has none, and the test metric of each trial."""
    spec = tasks.spec(name)
    evaluator = BaselineEvaluator(name, tune.tuned_baselines(name, [], directory))

    def build(**constants: Any) -> Any:
        rule = stepadapt.scale_by_horizon(
            spec.declared_steps or spec.steps, constants=Constants(**constants), downhill=True
        )
        return stepadapt.adapt(stepadapt.muon(), rule, max_spike=optimizers.DEFAULT_MAX_SPIKE)

    trainer = tune.trainer(name, build, shares=())
    runs = [stored_run(directory / "runs", trainer, 1, spec.steps, **c._asdict()) for c in trials]
    return [[evaluator.evaluate_runs([run]).step_ratio, run.measure("held_out")] for run in runs]


def _measure_trials(
    names: Sequence[str], trials: Sequence[Sequence[Constants]], directory: Path
) -> np.ndarray:
    """The step ratios and the test metrics, each by task and trial."""
    jobs = {
        name: functools.partial(_run_trials, name, directory, task_trials)
        for name, task_trials in zip(names, trials, strict=True)
    }
    results = dict(workers.run_jobs(jobs))
    return np.array([results[name] for name in names]).transpose(2, 0, 1)


def fit(names: str | list[str], rounds: int, out: str | os.PathLike[str]) -> Table:
    """Moves the constants along a random-perturbation estimate of the mean log ratio's gradient."""
    names, directory = tasks.expand(names), suite.prepare_folder(out)
    rng, current = np.random.default_rng(0), np.array(Constants())
    rows = [[name, f"{value:.3g}"] for name, value in Constants()._asdict().items()]
    for _ in range(limits.check("rounds", rounds)):
        signs = rng.choice([-1, 1], (len(names), _TRIALS_PER_TASK, len(current)))
        trials = [
            [
                Constants(*map(float, current * _TRIAL_FACTOR**x))
                for x in (*task_signs, *-task_signs)
            ]
            for task_signs in signs
        ]
        log_ratios = np.log(_measure_trials(names, trials, directory)[0])
        scores = log_ratios + 0.5 * np.minimum(log_ratios - math.log(_LOW_RATIO), 0)
        up, down = np.split(scores, 2, axis=1)
        differences = np.clip((up - down) / 2, -_MAX_TRIAL_GAIN, _MAX_TRIAL_GAIN)
        gains = np.nanmean(differences[..., None] * signs, axis=(0, 1))
        current = current * _TRIAL_FACTOR ** np.clip(gains / _FULL_STEP_GAIN, -1, 1)
        for row, gain, value in zip(rows, gains, current, strict=True):
            row += [f"{gain:+.1%}", f"{value:.3g}"]
    round_header = [f"gain at ×{_TRIAL_FACTOR}", "moved to"]
    return Table(["constant", "now", *round_header * rounds], rows)


def ablate(names: str | list[str], out: str | os.PathLike[str]) -> Table:
    """The mean step ratio without each part of the rule, and the task whose metric rises most."""
    names, directory = tasks.expand(names), suite.prepare_folder(out)
    trials = [Constants(**changes) for changes in ABLATIONS.values()]
    ratios, metrics = _measure_trials(names, [trials] * len(names), directory)
    rows = []
    for label, column, after in zip(ABLATIONS, ratios.T, metrics.T, strict=True):
        worst = np.argmax(after / metrics[:, 0])
        change = f"{number(metrics[worst, 0])} → {number(after[worst])}"
        cells = [names[worst], change] if after[worst] > metrics[worst, 0] else ["", ""]
        rows.append([label, fixed(compute_geometric_mean(list(column[~np.isnan(column)]))), *cells])
    return Table(["removed", "speed-up in steps", "most affected task", "its test metric"], rows)
