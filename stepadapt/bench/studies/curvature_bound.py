"""Thesis, Fig. 5.3: PQ with and without its bound on the curvature."""

import functools
import math

from stepadapt import plot
from stepadapt.bench.studies import metrics, printed
from stepadapt.bench.studies.runner import Claim, ExperimentRunner, StudyResult

# The thesis gives no bound, so a tight one is tried beside the one of the other studies.
_BOUNDS = (100.0, printed.MAX_CURVATURE)
_THESIS_BETA = 0.06


def run_study(runner: ExperimentRunner) -> StudyResult:
    """The final loss over `beta`, from an initial step size of 0.001."""
    data, bounds = runner.data_sets[0], (*_BOUNDS, math.inf)
    create_trial = functools.partial(printed.create_trial, runner, data, printed.pq, 1e-3)
    results = runner.run_trials({
        (bound, beta): create_trial(beta, max_curvature=bound)
        for bound in bounds
        for beta in printed.BETAS
    })  # fmt: skip
    labels = {bound: f"M = {bound:,.0f}" for bound in _BOUNDS} | {math.inf: "no bound"}

    figure = plot.new_figure(6, 4)
    ax = figure.subplots()
    for bound, style in zip(bounds, ("^-", "o-", "x--"), strict=True):
        losses = [metrics.compute_median_loss(results[bound, beta]) for beta in printed.BETAS]
        ax.semilogx(printed.BETAS, losses, style, label=labels[bound])
    ax.set(xlabel="beta", ylabel="final training loss", title=data)
    ax.legend(frameon=False)

    def format_losses(beta: float) -> str:
        losses = (
            f"{metrics.compute_median_loss(results[bound, beta]):.3g} with {labels[bound]}"
            for bound in bounds
        )
        return f"at β = {beta:g}, the loss is {'; '.join(losses)}"

    min_beta = printed.BETAS[0]
    fails = any(
        metrics.compute_relative_progress(results[math.inf, min_beta], results[bound, min_beta])
        < metrics.MIN_RELATIVE_PROGRESS
        for bound in _BOUNDS
    )
    is_equivalent = (
        metrics.compute_min_relative_progress([results[bound, _THESIS_BETA] for bound in bounds])
        > metrics.MIN_RELATIVE_PROGRESS
    )
    return StudyResult(
        figure,
        [
            Claim("Without the bound, PQ fails at small β", format_losses(min_beta), fails),
            Claim(
                "At larger β the bound changes little", format_losses(_THESIS_BETA), is_equivalent
            ),
        ],
    )
