"""Searches over `boldness` in a few trials, for the rows `auto-tuned` and `auto-random-search`."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

import stepadapt
from stepadapt.bench.train import Run

# `(compute_metric, seed)`. It calls `compute_metric(boldness)` once for each trial.
Strategy = Callable[[Callable[[float], float], int], object]

TRIAL_COUNT = 4
_RANDOM_RANGE = (1 / 32, 8)  # what `tune_step_size` can reach in `TRIAL_COUNT` trials


class SearchResult(NamedTuple):
    """The boldness with the best validation metric, and each trial's run by its boldness."""

    boldness: float
    trials: dict[float, Run]


def run_proximal_trials(compute_metric: Callable[[float], float], seed: int) -> None:
    """Runs `tune_step_size`, whose first trial is the default boldness."""
    stepadapt.tune_step_size(
        lambda boldness: compute_metric(float(boldness)), max_trials=TRIAL_COUNT, verbose=False
    )


def run_random_trials(compute_metric: Callable[[float], float], seed: int) -> None:
    """Tries log-uniform values of boldness."""
    low, high = np.log2(_RANDOM_RANGE)
    for exponent in np.random.default_rng(seed).uniform(low, high, TRIAL_COUNT):
        compute_metric(float(2**exponent))


def search_boldness(strategy: Strategy, train: Callable[[float], Run], seed: int) -> SearchResult:
    """Selects among the runs `train(boldness)` by the validation split at the last step."""
    trials: dict[float, Run] = {}

    def compute_metric(boldness: float) -> float:
        trials[boldness] = train(boldness)
        return trials[boldness].measure("selection")

    strategy(compute_metric, seed)
    return SearchResult(min(trials, key=lambda each: trials[each].measure("selection")), trials)
