"""The figure of a report."""

from collections.abc import Sequence

from matplotlib.figure import Figure

from stepadapt import plot
from stepadapt.bench.scoring import statistics
from stepadapt.bench.scoring.evaluation import (
    OptimizerScores,
    average_over_workloads,
    group_by_workload,
)


def plot_speedups(optimizers: Sequence[OptimizerScores]) -> Figure:
    """Plots speed-ups in steps by workload, and as a performance profile."""
    figure = plot.new_figure(12, 5)
    left, right = figure.subplots(1, 2, width_ratios=(4, 3))
    speedups = {x.label: ratios for x in optimizers if (ratios := x.get_ratios())}
    means = {
        label: {
            workload: statistics.compute_geometric_mean(group)
            for workload, group in group_by_workload(ratios).items()
        }
        | {"all workloads": average_over_workloads(ratios)}
        for label, ratios in speedups.items()
    }
    if speedups:
        plot.ratios(means, left)
        plot.profile({label: list(x.values()) for label, x in speedups.items()}, right)
    if legend := right.get_legend():
        legend.remove()
    for ax in (left, right):
        ax.set_xlabel("speed-up in steps over tuned Adam")
    return figure
