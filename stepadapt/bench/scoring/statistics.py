"""The arithmetic of the scores. A lower metric is better throughout."""

import enum
import math
from collections.abc import Mapping, Sequence

import numpy as np
import scipy.stats

# A baseline's metric for each seed, by step budget in ascending order.
Curve = Mapping[int, Sequence[float]]

MIN_SPEEDUP = 1 / 8
_RESAMPLE_COUNT = 2000
# Means within this relative difference tie, even where the seeds agree exactly.
_TIE_TOLERANCE = 0.01


class Outcome(enum.StrEnum):
    """The result of comparing two optimizers on one task."""

    WIN = "win"
    TIE = "tie"
    LOSS = "loss"


def _filter_finite(values: Sequence[float]) -> list[float]:
    return [value for value in values if math.isfinite(value)]


def compute_mean(values: Sequence[float]) -> float:
    """Returns the mean over seeds, or infinity if a value is not finite."""
    return float(np.mean(values)) if all(map(math.isfinite, values)) else math.inf


def compute_median(values: Sequence[float]) -> float:
    """Returns the median over seeds, with a non-finite value ranked last."""
    return float(np.median([value if math.isfinite(value) else math.inf for value in values]))


def compute_geometric_mean(values: Sequence[float]) -> float:
    """Returns the geometric mean, or NaN if `values` is empty."""
    return float(scipy.stats.gmean(values)) if len(values) else math.nan


def compare_samples(values: Sequence[float], reference: Sequence[float]) -> Outcome:
    """Compares two optimizers by their metrics over seeds.

    The one with the larger fraction of non-finite values loses. Otherwise they tie if their means
    differ by at most two standard errors of the difference, or by at most 1% of the reference's.
    """
    finite, finite_reference = _filter_finite(values), _filter_finite(reference)
    difference, tolerance = len(finite_reference) / len(reference) - len(finite) / len(values), 0.0
    if finite and not difference:
        errors = [scipy.stats.sem(x) if np.ptp(x) else 0.0 for x in (finite, finite_reference)]
        reference_mean = compute_mean(finite_reference)
        difference = compute_mean(finite) - reference_mean
        tolerance = max(2 * math.hypot(*errors), _TIE_TOLERANCE * abs(reference_mean))
    if abs(difference) <= tolerance:
        return Outcome.TIE
    return Outcome.LOSS if difference > 0 else Outcome.WIN


def interpolate_steps(target: float, curve: Curve) -> float:
    """Returns the steps in which the baseline reaches `target`, or infinity if no budget does.

    Between two budgets, log steps are interpolated against the log of the metric, or against the
    metric itself where it is not positive. The result is 0 if the smallest budget is better.
    """
    budgets = list(curve)
    best = np.minimum.accumulate([compute_median(values) for values in curve.values()])
    if not (best <= target).any():
        return math.inf
    if (index := int(np.argmax(best <= target))) == 0:
        return budgets[0] if target == best[0] else 0.0
    if not math.isfinite(best[index - 1]):
        return budgets[index]
    transform = np.log if best[index] > 0 else np.asarray
    upper, middle, lower = transform([best[index - 1], target, best[index]])
    shorter, longer = budgets[index - 1], budgets[index]
    return float(shorter * (longer / shorter) ** ((upper - middle) / (upper - lower)))


def compute_speedup(values: Sequence[float], steps: int, curve: Curve, cap: float) -> float:
    """Returns the baseline's steps to the median of `values` over `steps`, at most `cap`.

    A seed that diverged is never dropped: it counts as `MIN_SPEEDUP`, the lowest result, in a
    geometric mean over the seeds.
    """
    if not (finite := _filter_finite(values)):
        return MIN_SPEEDUP
    speedup = min(max(interpolate_steps(compute_median(finite), curve) / steps, MIN_SPEEDUP), cap)
    finite_fraction = len(finite) / len(values)
    return speedup**finite_fraction * MIN_SPEEDUP ** (1 - finite_fraction)


def compute_confidence_interval(*workloads: Sequence[float]) -> tuple[float, float]:
    """Returns the 95% bootstrap interval of the geometric mean over workloads.

    Args:
        *workloads: For each workload, its tasks' speed-ups. Tasks are resampled within a workload.
    """

    def compute_mean_of_means(*samples: np.ndarray, axis: int) -> np.ndarray:
        return np.mean([sample.mean(axis) for sample in samples], axis=0)

    # SciPy needs two observations in a sample. Repeating a single one adds no variance.
    samples = [np.log(np.resize(values, max(len(values), 2))) for values in workloads]
    interval = scipy.stats.bootstrap(
        samples, compute_mean_of_means, n_resamples=_RESAMPLE_COUNT, method="percentile", rng=0
    ).confidence_interval
    return math.exp(interval.low), math.exp(interval.high)
