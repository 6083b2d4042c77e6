"""The thesis's full 2c2d network on MNIST, with `auto` over Adam and no learning rate."""

from typing import Any

import optax

import stepadapt
from stepadapt.bench.studies import metrics
from stepadapt.bench.studies.runner import (
    Claim,
    ExperimentRunner,
    Size,
    StudyResult,
    Trial,
    plot_curves,
)

SIZE = Size(1400, 64, 1.0, 10_000)
_TARGET_ACCURACY = 0.99


def _build_optimizer(total_steps: Any) -> optax.GradientTransformation:
    return stepadapt.auto(total_steps, optax.adam(1.0))


def run_study(runner: ExperimentRunner) -> StudyResult:
    """Measures the accuracy on the whole test set."""
    settings = {"total_steps": runner.size.steps}
    trial = Trial(runner.make_classifier("mnist"), _build_optimizer, settings)
    runs = runner.run_trials({"auto": trial})["auto"]
    figure = plot_curves(runs[0].curves)
    claim = Claim(
        f"2c2d reaches {_TARGET_ACCURACY:.0%} test accuracy on MNIST without a learning rate",
        metrics.format_summary(runs),
        metrics.compute_median_accuracy(runs) >= _TARGET_ACCURACY,
    )
    return StudyResult(figure, [claim])
