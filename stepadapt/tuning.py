"""A search for the best `boldness` in a few training runs."""

import dataclasses
import math
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from numpy.polynomial import Polynomial

from stepadapt.core import checks

if TYPE_CHECKING:
    from matplotlib.axes import Axes

# The search variable is the exponent `log2(boldness)`.
# The default, then a much smaller step size, which is the most common remedy for a poor run.
_INITIAL_EXPONENTS = (0.0, -3.0)
# The trust region. Four trials reach 1/32 and 8; increases are smaller because they can diverge.
_MAX_DECREASE, _MAX_INCREASE = 2.0, 1.5
# Step sizes closer than a factor of √2 rarely differ by more than the noise between runs.
_RESOLUTION = 0.5
# A metric that is still flat or improving at a factor of a million has no optimum to find.
_MAX_EXPONENT = 20.0
# Clips a diverged trial in the fit, relative to the other neighbor and absolutely (for overflow).
_MAX_EXCESS_RATIO, _MAX_EXCESS = 100.0, 1e100


class Trial(NamedTuple):
    """One call of `train`: its argument and its result."""

    boldness: float
    metric: float


@dataclasses.dataclass(frozen=True, repr=False)
class TuningResult:
    """The result of `tune_step_size`. It prints as a table.

    Attributes:
        trials: Every finished `(boldness, metric)`, in the order of the calls.
        maximize: Whether a higher metric is better.
    """

    trials: tuple[Trial, ...]
    maximize: bool

    @property
    def boldness(self) -> float:
        """The best trial's boldness. The earliest trial wins a tie, so a flat metric gives 1."""
        return self._find_best_trial().boldness

    @property
    def metric(self) -> float:
        """The best trial's metric. It is finite unless no trial's is."""
        return self._find_best_trial().metric

    def plot(self, ax: "Axes | None" = None) -> "Axes":
        """Draws the trials and the model fitted around the best. This needs the `plot` extra."""
        from stepadapt import plot

        curve = None
        if len(self.trials) > 1 and math.isfinite(self.metric):
            exponents, excess = self._fit_model().linspace()
            curve = 2**exponents, self.metric + (-excess if self.maximize else excess)
        return plot.draw_trials(self.trials, self._find_best_trial(), curve, ax)

    def __repr__(self) -> str:
        rows = ["trial  boldness       metric"]
        for number, trial in enumerate(self.trials, start=1):
            is_best = math.isfinite(trial.metric) and trial is self._find_best_trial()
            rows.append(f"{number:5}{trial.boldness:10.3g}{trial.metric:13.6g}{'  best' * is_best}")
        return "\n".join(rows)

    def _compute_cost(self, trial: Trial) -> float:
        """The metric with lower as better, or infinity if it is not finite."""
        if not math.isfinite(trial.metric):
            return math.inf
        return -trial.metric if self.maximize else trial.metric

    def _find_best_trial(self) -> Trial:
        return min(self.trials, key=self._compute_cost, default=Trial(1.0, math.nan))

    def _fit_model(self) -> Polynomial:
        """Interpolates the cost in excess of the best trial's, at that trial and its neighbors.

        The polynomial's variable is the exponent. It is linear if the best has only one neighbor.
        """
        best, ordered = self._find_best_trial(), sorted(self.trials)
        index = ordered.index(best)
        points = ordered[max(index - 1, 0) : index + 2]
        excess = [self._compute_cost(trial) - self._compute_cost(best) for trial in points]
        smallest = min((each for each in excess if 0 < each < math.inf), default=1.0)
        clipped = np.minimum(excess, min(_MAX_EXCESS_RATIO * smallest, _MAX_EXCESS))
        return Polynomial.fit(np.log2([each.boldness for each in points]), clipped, len(points) - 1)

    def _propose_exponent(self) -> float | None:
        """The next trial's exponent, or `None` if the search has converged."""
        if len(self.trials) < len(_INITIAL_EXPONENTS):
            return _INITIAL_EXPONENTS[len(self.trials)]
        tried = [_round_exponent(math.log2(trial.boldness)) for trial in self.trials]
        best = _round_exponent(math.log2(self.boldness))
        is_flat = len(set(map(self._compute_cost, self.trials))) == 1
        # The proximal point of a linear model is on the trust region's boundary.
        if best == max(tried) and math.isfinite(self.metric):
            candidates = [best + _MAX_INCREASE]
        elif best == min(tried) or is_flat:
            candidates = [min(tried) - _MAX_DECREASE]
        else:
            # A bracketed minimum is at most halfway to a neighbor, so within the trust region.
            slope, curvature = (self._fit_model().deriv(order)(best) for order in (1, 2))
            step = -float(slope / curvature) if curvature > 0 else 0.0
            offset = math.copysign(_RESOLUTION, step)
            candidates = [_round_exponent(best + step), best + offset, best - offset]
        return next((x for x in candidates if x not in tried and abs(x) <= _MAX_EXPONENT), None)


def _round_exponent(exponent: float) -> float:
    return round(exponent / _RESOLUTION) * _RESOLUTION


def _convert_metric(metric: Any) -> float:
    try:
        return float(metric)
    except (TypeError, ValueError) as error:
        raise TypeError(
            f"train(boldness) must return one scalar metric, got {metric!r}."
        ) from error


def tune_step_size(
    train: Callable[[jax.Array], Any],
    *,
    max_trials: int = 4,
    maximize: bool = False,
    verbose: bool = True,
) -> TuningResult:
    """Finds the `boldness` with the best metric, in a few calls of `train`.

    The first trials are 1 and 1/8. Each later one is a proximal step from the best so far, on a
    quadratic model of the metric in `log boldness`. The search ends early once the best trial has
    neighbors within a factor of √2 on both sides.

    An exception, `KeyboardInterrupt` included, propagates. Its `partial_result` attribute is then
    the `TuningResult` of the finished trials, and its traceback ends with their table.

    Args:
        train: Trains from the start with `auto(..., boldness=boldness)`, and returns a scalar
            metric. `boldness` is a JAX scalar, so a jitted `train` compiles once. A NaN or
            infinite metric ranks last.
        max_trials: The maximum number of calls.
        maximize: Whether a higher metric is better, as with accuracy or return.
        verbose: Report each trial on standard error.

    Examples:
        >>> import jax.numpy as jnp, stepadapt
        >>> stepadapt.tune_step_size(lambda boldness: jnp.log2(2 * boldness) ** 2, verbose=False)
        trial  boldness       metric
            1         1            1
            2     0.125            4
            3      2.83         6.25
            4       0.5            0  best
    """
    max_trials = int(checks.require_count("max_trials", max_trials))
    result = TuningResult((), maximize)

    def report_progress(number: int, message: str) -> None:
        if verbose:
            print(f"Trial {number}/{max_trials}: {message}", file=sys.stderr, flush=True)

    try:
        for number in range(1, max_trials + 1):
            if (exponent := result._propose_exponent()) is None:
                break
            boldness = 2.0**exponent
            report_progress(number, f"training with boldness {boldness:.3g}")
            metric = _convert_metric(train(jnp.asarray(boldness, float)))
            result = TuningResult((*result.trials, Trial(boldness, metric)), maximize)
            report_progress(number, f"metric {metric:.6g} (best {result.metric:.6g})")
    except BaseException as error:
        vars(error)["partial_result"] = result
        error.add_note(f"Finished trials, also in this exception's `partial_result`:\n{result}")
        raise
    return result
