"""Thesis, Fig. 6.2: tuned PQ against tuned HD, with Barzilai-Borwein and `auto` added."""

import dataclasses
from typing import Any

import optax

import stepadapt
from stepadapt import plot
from stepadapt.bench.studies import metrics, printed
from stepadapt.bench.studies.runner import SIZES, Claim, ExperimentRunner, StudyResult, Trial
from stepadapt.bench.train import Run


def _build_auto(total_steps: Any) -> optax.GradientTransformation:
    return stepadapt.auto(total_steps)


def _compare_on_larger_batches(
    runner: ExperimentRunner, betas: dict[tuple[str, str], float]
) -> list[Claim]:
    """The same steps and `betas` on larger batches: less noise, but more data too."""
    rows = SIZES["paper"].batch_size
    if runner.size.batch_size >= rows:
        return []
    larger = dataclasses.replace(runner, size=runner.size._replace(batch_size=rows))
    methods = {"HD": printed.hd, "PQ": printed.pq}
    results = larger.run_trials({
        (data, name): printed.create_trial(larger, data, methods[name], 1e-3, beta)
        for (data, name), beta in betas.items()
    })  # fmt: skip
    return [
        Claim(
            f"With those β and batches of {rows}, PQ ends below HD on {data}",
            "; ".join(f"{name}: {metrics.format_summary(results[data, name])}" for name in methods),
            metrics.compute_median_loss(results[data, "PQ"])
            < metrics.compute_median_loss(results[data, "HD"]),
        )
        for data in runner.data_sets
    ]


def run_study(runner: ExperimentRunner) -> StudyResult:
    """`beta` is the grid's best over all initial step sizes and seeds, as in the thesis."""
    grid, steps = printed.run_grid(runner, runner.data_sets), {"total_steps": runner.size.steps}
    added = {"BB": (printed.bb, {"init_step_size": 1e-2}), "auto": (_build_auto, steps)}
    others = runner.run_trials({
        (data, name): Trial(runner.make_classifier(data), method, settings)
        for data in runner.data_sets
        for name, (method, settings) in added.items()
    })  # fmt: skip

    def find_best_beta(data: str, name: str) -> tuple[float, list[Run]]:
        return min(
            printed.group_by_beta(grid, data, name).items(),
            key=lambda item: metrics.compute_median_loss(item[1]),
        )

    figure, claims, betas = plot.new_figure(13, 3.6 * len(runner.data_sets)), [], {}
    rows = figure.subplots(len(runner.data_sets), 3, squeeze=False)
    for data, (left, middle, right) in zip(runner.data_sets, rows, strict=True):
        (hd_beta, hd), (pq_beta, pq) = find_best_beta(data, "HD"), find_best_beta(data, "PQ")
        betas |= {(data, "HD"): hd_beta, (data, "PQ"): pq_beta}
        results = {f"HD, β = {hd_beta:g}": hd, f"PQ, β = {pq_beta:g}": pq}
        results |= {name: others[data, name] for name in added}
        curves = {label: runs[-1].curves for label, runs in results.items()}
        plot.loss(curves, left).set_title(data)
        plot.step_size(curves, right)
        for label, runs in results.items():
            middle.plot(
                [label] * len(runs), [run.metrics["accuracy"] for run in runs], "o", alpha=0.6
            )
        middle.set_ylabel("final test accuracy")
        measurement = "; ".join(
            f"{label}: {metrics.format_summary(runs)}" for label, runs in results.items()
        )
        claims.append(
            Claim(
                f"Tuned PQ ends below tuned HD on {data}",
                measurement,
                metrics.compute_median_loss(pq) < metrics.compute_median_loss(hd),
            )
        )
    return StudyResult(figure, claims + _compare_on_larger_batches(runner, betas))
