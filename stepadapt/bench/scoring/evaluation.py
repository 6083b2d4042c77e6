"""Compares an optimizer's measurements with the baselines, on one task and over many."""

import dataclasses
import functools
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from stepadapt.bench import tasks, tune
from stepadapt.bench.scoring import statistics
from stepadapt.bench.scoring.results import Measurement, Result
from stepadapt.bench.scoring.statistics import Outcome
from stepadapt.bench.train import Run, steps_at

# Stands for whichever of tuned Muon and tuned SOAP has the better test metric on a task. A task
# that is tuned at one length has only Muon.
MUON_OR_SOAP = "muon-or-soap"


class Evaluation(NamedTuple):
    """How some runs compare with a task's baselines. A ratio that does not exist is NaN.

    Attributes:
        outcome: Against the baseline at the same length, on the test split. `None` if the baseline
            was not tuned for that length.
        default_adam_outcome: The same against default Adam.
        step_ratio: The baseline's steps to the runs' test metric, over the runs' steps.
        speedup: `step_ratio`, on a task where tuned Adam still improves with more steps.
        is_capped: Whether `speedup` is the highest that the baseline's budgets can show.
        training_speedup: The step ratio on the training loss, against Adam tuned on that loss.
    """

    outcome: Outcome | None
    default_adam_outcome: Outcome
    step_ratio: float
    speedup: float
    is_capped: bool
    training_speedup: float


@dataclasses.dataclass(frozen=True)
class BaselineEvaluator:
    """Evaluates runs on one task.

    Attributes:
        task_name: The task.
        baselines: As returned by `tune.tuned_baselines`.
    """

    task_name: str
    baselines: Mapping[str, Sequence[Measurement]]

    def evaluate_runs(
        self, runs: Sequence[Run], share: float = 1.0, baseline: str = "adam"
    ) -> Evaluation:
        """Evaluates runs of the task's length, one for each seed, at one of `SHARES`."""
        return self.evaluate_measurement(
            Measurement.from_runs([run.at(share) for run in runs]), baseline
        )

    def evaluate_measurement(self, measurement: Measurement, baseline: str = "adam") -> Evaluation:
        """Evaluates summarized runs. `baseline` may be `MUON_OR_SOAP`."""
        baseline = self._resolve_baseline(baseline)

        def compare_with(name: str) -> Outcome:
            reference = tune.at_steps(self.baselines[name], measurement.steps)
            return statistics.compare_samples(measurement.held_out, reference.held_out)

        has_budget = any(each.steps == measurement.steps for each in self.baselines[baseline])
        step_ratio = self._compute_step_ratio(measurement, baseline, "held_out")
        speedup = step_ratio if self.adam_still_improves else math.nan
        return Evaluation(
            compare_with(baseline) if has_budget else None,
            compare_with(tune.DEFAULT_ADAM),
            step_ratio,
            speedup,
            speedup >= self._get_cap(baseline),
            self._compute_step_ratio(measurement, tune.TRAINING, "losses"),
        )

    def has_baseline(self, baseline: str) -> bool:
        """Returns whether `baseline` has been tuned on this task."""
        return all(name in self.baselines for name in self._expand_baseline(baseline))

    def get_baseline(self, baseline: str, share: float = 1.0) -> Measurement:
        """Returns the baseline's measurement at a fraction of the task's length."""
        steps = steps_at(share, tasks.spec(self.task_name).steps)
        return tune.at_steps(self.baselines[self._resolve_baseline(baseline)], steps)

    @functools.cached_property
    def adam_still_improves(self) -> bool:
        """Whether tuned Adam at its longest budget wins against itself at the task's length."""
        longest, own_length = self.baselines["adam"][-1], self.get_baseline("adam")
        return statistics.compare_samples(longest.held_out, own_length.held_out) == Outcome.WIN

    def compute_search_cost(self, baseline: str) -> tune.SearchCost:
        """Returns the runs that it took to tune `baseline` for the task's length."""
        return tune.compute_search_cost(self.task_name, baseline, self.baselines[baseline])

    def _expand_baseline(self, baseline: str) -> list[str]:
        if baseline != MUON_OR_SOAP:
            return [baseline]
        return ["muon"] if tune.is_tuned_at_one_length(self.task_name) else ["muon", "soap"]

    def _resolve_baseline(self, baseline: str) -> str:
        if baseline != MUON_OR_SOAP:
            return baseline
        names = self._expand_baseline(baseline)
        return min(names, key=lambda x: statistics.compute_mean(self.get_baseline(x).held_out))

    def _get_cap(self, baseline: str) -> float:
        return self.baselines[baseline][-1].steps / tasks.spec(self.task_name).steps

    def _compute_step_ratio(self, measurement: Measurement, baseline: str, field: str) -> float:
        spec, steps = tasks.spec(self.task_name), measurement.steps
        curve = {each.steps: getattr(each, field) for each in self.baselines.get(baseline, ())}
        if not curve or min(curve) > steps_at(statistics.MIN_SPEEDUP, steps):
            return math.nan
        # A distribution shift comes at a fraction of the run, so a short run of the baseline has
        # seen it and the beginning of a long run has not.
        if spec.workload == "drift" and steps < spec.steps:
            return math.nan
        best = min(curve.values(), key=statistics.compute_median)
        first, last = statistics.compute_median(curve[min(curve)]), statistics.compute_median(best)
        if not last < first:
            return math.nan
        values = getattr(measurement, field)
        return statistics.compute_speedup(values, steps, curve, self._get_cap(baseline))


def group_by_workload(values: Mapping[str, float]) -> dict[str, list[float]]:
    """Groups values by their tasks' workloads, in the order of `tasks.WORKLOADS`."""
    groups = {workload: [] for workload in tasks.WORKLOADS}
    for task_name, value in values.items():
        groups[tasks.spec(task_name).workload].append(value)
    return {workload: group for workload, group in groups.items() if group}


def average_over_workloads(values: Mapping[str, float]) -> float:
    """Returns the geometric mean of the workloads' geometric means, or NaN for no values."""
    means = list(map(statistics.compute_geometric_mean, group_by_workload(values).values()))
    return statistics.compute_geometric_mean(means)


@dataclasses.dataclass(frozen=True, eq=False)
class OptimizerScores:
    """One optimizer's results over many tasks. Every `share` is one of `SHARES`.

    Attributes:
        label: The optimizer's label.
        results: By task name.
        evaluators: By task name.
    """

    label: str
    results: Mapping[str, Result]
    evaluators: Mapping[str, BaselineEvaluator]
    _cache: dict[tuple[float, str | None], dict[str, Evaluation]] = dataclasses.field(
        default_factory=dict
    )

    def evaluate_tasks(
        self, share: float = 1.0, baseline: str | None = "adam"
    ) -> dict[str, Evaluation]:
        """Evaluates the tasks that have `baseline`. `None` selects the optimizer's own baseline."""
        if (share, baseline) not in self._cache:
            self._cache[share, baseline] = {
                name: self.evaluators[name].evaluate_measurement(
                    result.get_measurement(share), baseline or result.baseline
                )
                for name, result in self.results.items()
                if result.has_measurement(share)
                and self.evaluators[name].has_baseline(baseline or result.baseline)
            }
        return self._cache[share, baseline]

    def get_ratios(
        self, field: str = "speedup", share: float = 1.0, baseline: str | None = "adam"
    ) -> dict[str, float]:
        """Returns a ratio field of `Evaluation` by task, for the tasks that have it."""
        evaluations = self.evaluate_tasks(share, baseline).items()
        ratios = {name: getattr(evaluation, field) for name, evaluation in evaluations}
        return {name: ratio for name, ratio in ratios.items() if not math.isnan(ratio)}

    def count_outcomes(
        self, baseline: str | None = "adam", workloads: Sequence[str] = tasks.WORKLOADS
    ) -> list[int]:
        """Returns the numbers of wins, ties and losses on the tasks of `workloads`."""
        outcomes = [
            evaluation.outcome
            for name, evaluation in self.evaluate_tasks(baseline=baseline).items()
            if tasks.spec(name).workload in workloads
        ]
        return [outcomes.count(outcome) for outcome in Outcome]

    def find_default_adam_losses(self, share: float = 1.0) -> list[str]:
        """Returns the tasks lost to default Adam."""
        evaluations = self.evaluate_tasks(share).items()
        return [name for name, each in evaluations if each.default_adam_outcome == Outcome.LOSS]

    def compute_time_ratios(
        self, share: float = 1.0, *, include_search: bool, include_compilation: bool
    ) -> dict[str, float]:
        """Returns tuned Adam's time to the same test metric over the optimizer's time, by task.

        Where Adam is tuned at one length, its time is that of a run of that length instead.

        Args:
            share: Where the optimizer's runs are read.
            include_search: Whether Adam's time is its whole search's, instead of one run's.
            include_compilation: Whether both times include one compilation.
        """
        ratios, speedups = {}, self.get_ratios(share=share)
        if share == 1:
            speedups |= dict.fromkeys(filter(tune.is_tuned_at_one_length, self.results), 1.0)
        for name, speedup in speedups.items():
            result, measurement = self.results[name], self.results[name].get_measurement(share)
            adam_seconds, seconds = speedup * share * result.adam_seconds, measurement.seconds
            if include_search:
                adam_seconds *= self.evaluators[name].compute_search_cost("adam").relative_steps
            if include_compilation:
                adam_seconds += result.adam_compile_seconds
                seconds += measurement.compile_seconds
            ratios[name] = adam_seconds / seconds
        return ratios
