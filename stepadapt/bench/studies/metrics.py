"""Statistics of a trial's runs, on which the studies' verdicts rest."""

from collections.abc import Sequence

import numpy as np

from stepadapt.bench.train import Run

# Two trials count as equivalent if each makes this fraction of the other's progress.
MIN_RELATIVE_PROGRESS = 0.9


def compute_median_loss(runs: Sequence[Run]) -> float:
    """The median final training loss, in which a diverged run counts as infinite."""
    return float(np.median([run.loss for run in runs]))


def compute_median_accuracy(runs: Sequence[Run]) -> float:
    """The median final test accuracy, in which a run that is not finite counts as 0."""
    return float(np.median(np.nan_to_num([run.metrics["accuracy"] for run in runs])))


def format_summary(runs: Sequence[Run]) -> str:
    """The median loss, with the median accuracy in parentheses."""
    return f"{compute_median_loss(runs):.3g} ({compute_median_accuracy(runs):.1%})"


def compute_progress(runs: Sequence[Run]) -> float:
    """The median decrease of the log loss; 0 for a run that diverged.

    Final losses alone would make any two short runs on a hard data set indistinguishable.
    """
    with np.errstate(divide="ignore"):
        return float(np.median([max(np.log(np.divide(r.initial_loss, r.loss)), 0) for r in runs]))


def compute_relative_progress(runs: Sequence[Run], best: Sequence[Run]) -> float:
    """The progress of `runs` divided by that of `best`, or 0 if `best` made none."""
    return compute_progress(runs) / compute_progress(best) if compute_progress(best) else 0.0


def compute_min_relative_progress(trials: Sequence[Sequence[Run]]) -> float:
    """The minimum progress of these trials, divided by the maximum."""
    return compute_relative_progress(
        min(trials, key=compute_progress), max(trials, key=compute_progress)
    )
