"""Thesis, Fig. 6.3 and B.1: HD and PQ over the initial step size and `beta`."""

import numpy as np

from stepadapt import plot
from stepadapt.bench.studies import metrics, printed
from stepadapt.bench.studies.printed import BETAS, INIT_STEP_SIZES
from stepadapt.bench.studies.runner import Claim, ExperimentRunner, StudyResult


def _measure_robustness(grid: printed.Grid, data: str, name: str) -> tuple[float, int]:
    """The lowest relative progress at the best `beta`, and the number of equivalent `beta`s."""
    pooled = printed.group_by_beta(grid, data, name)
    best = max(pooled, key=lambda beta: metrics.compute_progress(pooled[beta]))
    equivalent_count = sum(
        metrics.compute_relative_progress(runs, pooled[best]) > metrics.MIN_RELATIVE_PROGRESS
        for runs in pooled.values()
    )
    return metrics.compute_min_relative_progress(
        [grid[data, name, alpha, best] for alpha in INIT_STEP_SIZES]
    ), equivalent_count


def _check_claims(grid: printed.Grid, data: str, pq_is_lower: np.ndarray) -> list[Claim]:
    (hd_start, hd_betas), (pq_start, pq_betas) = (
        _measure_robustness(grid, data, x) for x in ("HD", "PQ")
    )
    return [
        Claim(
            f"At the best β, the initial step size hardly matters on {data}",
            f"the worst makes {hd_start:.0%} (HD) and {pq_start:.0%} (PQ) of the best's progress",
            min(hd_start, pq_start) > metrics.MIN_RELATIVE_PROGRESS,
        ),
        Claim(
            f"PQ is less sensitive to β than HD on {data}",
            f"like its own best at {pq_betas} of {len(BETAS)} values, and HD at {hd_betas}",
            pq_betas > hd_betas,
        ),
        Claim(
            f"PQ ends below HD at every setting on {data}",
            f"at {pq_is_lower.sum()} of {pq_is_lower.size}",
            bool(pq_is_lower.all()),
        ),
    ]


def run_study(runner: ExperimentRunner) -> StudyResult:
    """Maps of the final loss, and under them each `beta`'s loss over time."""
    grid, claims = printed.run_grid(runner, runner.data_sets), []
    figure = plot.new_figure(10, 6.4 * len(runner.data_sets))
    blocks = figure.subplots(2 * len(runner.data_sets), 2).reshape(-1, 2, 2)
    for data, (maps, curves) in zip(runner.data_sets, blocks, strict=True):
        losses = {
            name: np.array(
                [
                    [metrics.compute_median_loss(grid[data, name, a, b]) for b in BETAS]
                    for a in INIT_STEP_SIZES
                ]
            )
            for name in ("HD", "PQ")
        }
        start = grid[data, "HD", INIT_STEP_SIZES[0], BETAS[0]][0].initial_loss
        limits = min(start / 1.01, *map(np.min, losses.values())), start
        for name, map_ax, curve_ax in zip(losses, maps, curves, strict=True):
            plot.sensitivity(losses[name], INIT_STEP_SIZES, BETAS, map_ax, limits)
            map_ax.set_title(f"{name} on {data}")
            plot.loss({f"β = {b:g}": grid[data, name, 1e-3, b][0].curves for b in BETAS}, curve_ax)
        claims += _check_claims(grid, data, losses["PQ"] < losses["HD"])
    return StudyResult(figure, claims)
