"""Thesis, Fig. 5.1: jumping to the quadratic model's minimum, at several batch sizes."""

import math

import numpy as np

from stepadapt.bench.studies import printed
from stepadapt.bench.studies.runner import Claim, ExperimentRunner, StudyResult, plot_curves

_STEPS = 1000


def run_study(runner: ExperimentRunner) -> StudyResult:
    """Algorithm 4 for up to a thousand steps."""
    data, batch_size = runner.data_sets[0], runner.size.batch_size
    trial = printed.create_trial(runner, data, printed.pq, 1e-3, math.inf)
    trials = {
        size: trial._replace(problem=runner.make_classifier(data, batch_size=size))
        for size in (batch_size // 2, batch_size, 4 * batch_size)
    }
    results = runner.run_trials(trials, steps=min(runner.size.steps, _STEPS))

    curves = {f"batch of {size}": runs[0].curves for size, runs in results.items()}
    figure = plot_curves(curves, data)
    claims = []
    for size, runs in results.items():
        diverged = sum(run.diverged for run in runs)
        highest = np.median([np.nanmax([0, *run.curves["step_size"]]) for run in runs])
        losses = ", ".join(f"{run.metrics['loss']:.3g}" for run in runs)
        measurement = f"{diverged} of {len(runs)} runs (losses {losses}); α peaks at {highest:.2g}"
        claim = f"Algorithm 4 diverges with batches of {size}"
        claims.append(Claim(claim, measurement, 2 * diverged > len(runs)))
    return StudyResult(figure, claims)
