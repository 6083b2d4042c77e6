"""Thesis, Fig. 6.1: HD against constant steps, from three initial step sizes."""

from stepadapt.bench.studies import metrics, printed
from stepadapt.bench.studies.runner import Claim, ExperimentRunner, StudyResult, Trial, plot_curves
from stepadapt.bench.train import Run


def run_study(runner: ExperimentRunner) -> StudyResult:
    """HD has the thesis's `beta` of 0.001."""
    data, trials = runner.data_sets[0], {}
    for alpha in printed.INIT_STEP_SIZES:
        trials["HD", alpha] = printed.create_trial(runner, data, printed.hd, alpha, 1e-3)
        settings = {"init_step_size": alpha}
        trials["constant", alpha] = Trial(runner.make_classifier(data), printed.constant, settings)
    results = runner.run_trials(trials)

    curves = {f"{name}, from {alpha:g}": runs[0].curves for (name, alpha), runs in results.items()}
    figure = plot_curves(curves, data)
    hd, constant = (
        [results[name, alpha] for alpha in printed.INIT_STEP_SIZES] for name in ("HD", "constant")
    )

    def format_losses(trials: list[list[Run]]) -> str:
        low, *_, high = sorted(map(metrics.compute_median_loss, trials))
        progress = metrics.compute_min_relative_progress(trials)
        return f"losses from {low:.3g} to {high:.3g}, which is {progress:.0%} as far"

    return StudyResult(
        figure,
        [
            Claim(
                "HD trains alike from each start",
                format_losses(hd),
                metrics.compute_min_relative_progress(hd) > metrics.MIN_RELATIVE_PROGRESS,
            ),
            Claim(
                "Constant steps do not",
                format_losses(constant),
                metrics.compute_min_relative_progress(constant) < metrics.MIN_RELATIVE_PROGRESS,
            ),
        ],
    )
