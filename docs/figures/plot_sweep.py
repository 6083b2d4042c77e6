"""Draws the README's figure: `python docs/figures/plot_sweep.py` rewrites `compare.png`."""

import functools
from pathlib import Path

import matplotlib
import numpy as np
import optax
from matplotlib.ticker import FormatStrFormatter

from stepadapt import bench, plot

LEARNING_RATES = (1e-4, 3e-4, 1e-3, 3e-3, 1e-2, 3e-2, 1e-1)
SEED_COUNT = 5


def create_adam(learning_rate: float, total_steps: int) -> optax.GradientTransformation:
    """Adam with a warm-up over 5% of `total_steps`, and a linear decay to zero."""
    warmup_steps = total_steps // 20
    warmup = optax.linear_schedule(0.0, learning_rate, warmup_steps)
    decay = optax.linear_schedule(learning_rate, 0.0, total_steps - warmup_steps)
    return optax.adam(optax.join_schedules([warmup, decay], [warmup_steps]))


def main() -> None:
    """Trains the `digits` task with each optimizer, and plots the mean validation loss."""
    optimizers = {f"Adam, lr {x:g}": functools.partial(create_adam, x) for x in LEARNING_RATES}
    result = bench.compare("digits", optimizers | {"stepadapt.auto": "auto"}, seeds=SEED_COUNT)
    print(result)

    figure = plot.new_figure(8, 4)
    ax = figure.subplots()
    colors = matplotlib.colormaps["viridis_r"](np.linspace(0.05, 0.95, len(LEARNING_RATES)))
    styles = [*({"color": x, "lw": 1.2} for x in colors), {"color": "crimson", "lw": 2.6}]
    for (label, row), style in zip(result.rows.items(), styles, strict=True):
        steps = [checkpoint["steps"] for checkpoint in row.runs[0].get_checkpoints()]
        losses = [[each["selection"] for each in run.get_checkpoints()] for run in row.runs]
        ax.plot(steps, np.mean(losses, axis=0), label=label, **style)
    ax.set(xlabel="training step", ylabel=f"validation loss (mean of {SEED_COUNT} seeds)")
    ax.set(title="Untuned, beside a learning-rate sweep: an MLP on 8×8 digits", yscale="log")
    ax.set_yticks([0.1, 0.3, 1, 2])
    ax.yaxis.set_major_formatter(FormatStrFormatter("%g"))
    ax.grid(alpha=0.25)
    ax.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside right center", frameon=False)
    figure.savefig(Path(__file__).with_name("compare.png"))


if __name__ == "__main__":
    main()
