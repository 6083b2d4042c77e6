"""Pairs results with their tasks' baselines, and orders the optimizers for a report."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from pathlib import Path

from stepadapt.bench import candidates, tasks, tune
from stepadapt.bench.scoring import statistics
from stepadapt.bench.scoring.evaluation import BaselineEvaluator, OptimizerScores
from stepadapt.bench.scoring.results import Result
from stepadapt.bench.train import SHARES

# The baselines that get a row.
_BASELINE_LABELS = {
    "adam": "tuned Adam",
    "muon": "tuned Muon",
    "soap": "tuned SOAP",
    tune.DEFAULT_ADAM: "default Adam",
}
_MAX_FEATURED = 4  # the optimizers that get a column in the tables by task and by workload


def _rank_scores(scores: Sequence[OptimizerScores]) -> list[OptimizerScores]:
    """Sorts by the number of tasks, then by wins minus losses against tuned Adam."""

    def get_sort_key(each: OptimizerScores) -> tuple[int, int]:
        wins, _, losses = each.count_outcomes()
        return -len(each.results), losses - wins

    return sorted(scores, key=get_sort_key)


@dataclasses.dataclass(frozen=True)
class Scoreboard:
    """The scores of some optimizers and of the baselines.

    Attributes:
        results: Each optimizer's result on each task.
        output_directory: Where baselines that are not shipped are read from.
    """

    results: Sequence[Result]
    output_directory: Path

    @functools.cached_property
    def evaluators(self) -> dict[str, BaselineEvaluator]:
        """By task name, in the order of `tasks.SPECS`."""
        names = dict.fromkeys(result.task for result in self.results if result.measurements)
        indices = {name: index for index, name in enumerate(tasks.SPECS)}
        evaluators = {}
        for name in sorted(names, key=lambda name: indices.get(name, len(indices))):
            baselines = tune.known_baselines(name, self.output_directory)
            if not {"adam", tune.DEFAULT_ADAM} <= baselines.keys():
                raise ValueError(
                    f"The baselines of {name!r} are not in '{self.output_directory}'. "
                    "Run the benchmark there again."
                )
            evaluators[name] = BaselineEvaluator(name, baselines)
        return evaluators

    def collect_scores(self, label: str) -> OptimizerScores:
        """Returns the scores of the optimizer with that label."""
        results = {x.task: x for x in self.results if x.optimizer == label and x.measurements}
        ordered = {name: results[name] for name in self.evaluators if name in results}
        return OptimizerScores(label, ordered, self.evaluators)

    @functools.cached_property
    def optimizers(self) -> list[OptimizerScores]:
        """The scored optimizers, best first."""
        labels = dict.fromkeys(result.optimizer for result in self.results)
        return _rank_scores([self.collect_scores(label) for label in labels])

    @functools.cached_property
    def baselines(self) -> dict[str, OptimizerScores]:
        """The baselines that every task has, without their seconds, which are another machine's."""
        scores, no_timing = {}, {"seconds": math.nan, "compile_seconds": math.nan}
        for baseline, label in _BASELINE_LABELS.items():
            if all(evaluator.has_baseline(baseline) for evaluator in self.evaluators.values()):
                results = {}
                for name, evaluator in self.evaluators.items():
                    has_one_budget = len(evaluator.baselines[baseline]) == 1
                    shares = SHARES[-1:] if has_one_budget else SHARES
                    budgets = [evaluator.get_baseline(baseline, share) for share in shares]
                    measurements = [budget._replace(**no_timing) for budget in budgets]
                    results[name] = Result(label, name, baseline, measurements)
                scores[baseline] = OptimizerScores(label, results, self.evaluators)
        return scores

    @functools.cached_property
    def rows(self) -> list[OptimizerScores]:
        """The scored optimizers and the baselines, best first."""
        return _rank_scores([*self.optimizers, *self.baselines.values()])

    @functools.cached_property
    def columns(self) -> list[OptimizerScores]:
        """A few optimizers (the user's, then ours, then the best peers) and both Adams.

        On the test tasks, tuned Muon replaces the last of those optimizers.
        """
        indices = {name: index for index, name in enumerate(candidates.OURS, start=1)}
        featured = sorted(
            self.optimizers,
            key=lambda x: (x.label in candidates.PEERS, -len(x.results), indices.get(x.label, 0)),
        )
        if self.is_tuned_at_one_length and "muon" in self.baselines:
            featured = [*featured[: _MAX_FEATURED - 1], self.baselines["muon"]]
        adams = [self.baselines["adam"], self.baselines[tune.DEFAULT_ADAM]]
        return [*featured[:_MAX_FEATURED], *adams]

    @functools.cached_property
    def peers(self) -> list[OptimizerScores]:
        """The peers, followed by the one with the best mean test metric on each task."""
        peers = [scores for scores in self.optimizers if scores.label in candidates.PEERS]
        best = {}
        for name in self.evaluators:
            if results := [scores.results[name] for scores in peers if name in scores.results]:
                best[name] = min(
                    results, key=lambda x: statistics.compute_mean(x.get_measurement().held_out)
                )
        if len(peers) > 1:
            peers.append(OptimizerScores("best on each task", best, self.evaluators))
        return peers

    @property
    def is_tuned_at_one_length(self) -> bool:
        """Whether every task's baselines have one length, so that there is no speed-up in steps."""
        return all(map(tune.is_tuned_at_one_length, self.evaluators))
