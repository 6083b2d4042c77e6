"""Renders the scores as tables."""

import dataclasses
import functools
import itertools
import math
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from matplotlib.figure import Figure

from stepadapt.bench import files, tasks, tune
from stepadapt.bench.scoring import statistics
from stepadapt.bench.scoring.csv_export import format_csv
from stepadapt.bench.scoring.evaluation import (
    MUON_OR_SOAP,
    OptimizerScores,
    average_over_workloads,
    group_by_workload,
)
from stepadapt.bench.scoring.figure import plot_speedups
from stepadapt.bench.scoring.results import Measurement, Result, read_current_results
from stepadapt.bench.scoring.scoreboard import Scoreboard
from stepadapt.bench.scoring.statistics import Outcome
from stepadapt.bench.tables import Table, fixed, markdown_text, number, plain_text
from stepadapt.bench.train import SHARES

_MeasurementPair = tuple[Measurement, Measurement]

_EARLY_SHARES = dict(zip(("⅛", "¼", "½"), SHARES, strict=False))
_OUTCOME_MARKS: dict[Outcome | None, str] = {Outcome.WIN: "+", Outcome.TIE: "=", Outcome.LOSS: "−"}

_INTRODUCTION = (
    "Counts such as 5/3/1 are wins, ties and losses on the test split. A tie is within two "
    "standard errors over the seeds, or within 1%. Default Adam is the one that a user would run "
    "without tuning. [scores.csv](scores.csv) has the figures by task."
)


class _Section(NamedTuple):
    """A table of `report.md`. `is_printed` is whether the report's text form also has it."""

    title: str
    caption: str
    table: Table
    is_printed: bool = False


def format_skipped_tasks(task_names: Sequence[str]) -> str:
    """Names the tasks that could not be run, and the remedy."""
    names = ", ".join(task_names)
    return f"Left out, since Gymnax is not installed: {names}. It is in the extra 'rl'."


def _format_counts(counts: Sequence[int]) -> str:
    return "/".join(map(str, counts)) if any(counts) else "–"


def _format_speedup(scores: OptimizerScores, baseline: str | None = "adam") -> str:
    """Formats the mean speed-up, as a lower bound if every task is at the cap."""
    speedups = scores.get_ratios(baseline=baseline)
    evaluations = scores.evaluate_tasks(baseline=baseline)
    is_bound = bool(speedups) and all(evaluations[name].is_capped for name in speedups)
    return "≥" * is_bound + fixed(average_over_workloads(speedups))


def _format_marks(scores: OptimizerScores, task_name: str) -> str:
    evaluation = scores.evaluate_tasks()[task_name]
    return (
        f" {_OUTCOME_MARKS[evaluation.outcome]}"
        + "†" * (evaluation.default_adam_outcome == Outcome.LOSS)
        + "°" * scores.results[task_name].is_plain_run
    )


def _pair_measurements(first: OptimizerScores, second: OptimizerScores) -> list[_MeasurementPair]:
    """Returns both optimizers' final measurements on each task that both have."""
    return [
        (result.get_measurement(), second.results[name].get_measurement())
        for name, result in first.results.items()
        if name in second.results
    ]


@dataclasses.dataclass(frozen=True, repr=False)
class Report:
    """Scores, as tables and a plot. It prints as its main tables."""

    results: Sequence[Result]
    folder: Path
    notes: Sequence[str] = ()

    @classmethod
    def load(cls, out: str | os.PathLike[str]) -> "Report":
        """Reports on the scores in an output directory whose fingerprints are current."""
        results, notes = read_current_results(Path(out, "scores"))
        if not results:
            message = f"There are no current scores in '{out}'. Run the benchmark there first."
            raise ValueError(" ".join([message, *notes]))
        return cls(results, Path(out), notes)

    @functools.cached_property
    def _scoreboard(self) -> Scoreboard:
        return Scoreboard(self.results, self.folder)

    def _tabulate_tasks(
        self, format_cell: Callable[[OptimizerScores, str], str], task_names: Sequence[str]
    ) -> Table:
        rows = [
            [
                name,
                *(
                    format_cell(x, name) if name in x.results else ""
                    for x in self._scoreboard.columns
                ),
            ]
            for name in task_names
        ]
        return Table(["task", *(scores.label for scores in self._scoreboard.columns)], rows)

    def _format_run_count(self, scores: OptimizerScores) -> str:
        """Formats the mean number of runs on a task that the optimizer's settings took."""
        for baseline, baseline_scores in self._scoreboard.baselines.items():
            if scores is baseline_scores and baseline != tune.DEFAULT_ADAM:
                costs = [
                    scores.evaluators[name].compute_search_cost(baseline) for name in scores.results
                ]
                full, shorter, *_ = np.mean(costs, axis=0)
                if not shorter:
                    return f"{full:.2g}"
                is_bound = any(cost.is_lower_bound for cost in costs)
                return "≥" * is_bound + f"{math.floor(full)} + {math.floor(shorter)} shorter"
        counts = [result.get_measurement().search_run_count for result in scores.results.values()]
        return f"{max(np.mean(counts), 1):.2g}"

    def step_ratio(self, result: Result, baseline: str = "adam") -> float:
        """Returns a result's step ratio on the test split, or NaN if it has none."""
        scores = self._scoreboard.collect_scores(result.optimizer)
        return scores.get_ratios("step_ratio", baseline=baseline).get(result.task, math.nan)

    def ratios(self, optimizer: str, own: bool = False, share: float = 1.0) -> dict[str, float]:
        """Returns step ratios on the test split by task, against tuned Adam or the `own` baseline.

        The tables' speed-ups are these ratios on the tasks where tuned Adam still improves. With a
        `share` of 1/8, 1/4 or 1/2, the runs are read at that fraction of their length.
        """
        scores = self._scoreboard.collect_scores(optimizer)
        return scores.get_ratios("step_ratio", share, None if own else "adam")

    def training_ratios(self, optimizer: str, share: float = 1.0) -> dict[str, float]:
        """Returns step ratios on the training loss by task, against Adam tuned on that loss."""
        return self._scoreboard.collect_scores(optimizer).get_ratios("training_speedup", share)

    def get_outcomes(self, optimizer: str, baseline: str = "adam") -> dict[str, Outcome | None]:
        """Returns `"win"`, `"tie"` or `"loss"` by task. `baseline` may be `"muon-or-soap"`."""
        evaluations = self._scoreboard.collect_scores(optimizer).evaluate_tasks(baseline=baseline)
        return {name: evaluation.outcome for name, evaluation in evaluations.items()}

    def losses_to_habit(self, optimizer: str, share: float = 1.0) -> list[str]:
        """Returns the tasks on which the optimizer loses to default Adam."""
        return self._scoreboard.collect_scores(optimizer).find_default_adam_losses(share)

    def by_group(self) -> dict[str, "Report"]:
        """Returns a report for each group of tasks, so that test tasks are never mixed in."""
        groups = {name: [] for name in ("test", "development", "large", "generated")}
        for result in self.results:
            if result.measurements:
                groups[tasks.group(result.task)].append(result)
        return {name: Report(results, self.folder) for name, results in groups.items() if results}

    def summary(self) -> Table:
        """Tabulates wins, ties and losses, beside the runs that each optimizer's settings took."""
        rows = []
        for scores in self._scoreboard.rows:
            losses = [loss for x in scores.results.values() for loss in x.get_measurement().losses]
            rows.append([
                scores.label,
                self._format_run_count(scores),
                _format_counts(scores.count_outcomes()),
                _format_counts(scores.count_outcomes(MUON_OR_SOAP)),
                str(len(scores.find_default_adam_losses())),
                f"{sum(not math.isfinite(loss) for loss in losses)} of {len(losses)}",
            ])  # fmt: skip
        rival = "tuned Muon" if self._scoreboard.is_tuned_at_one_length else "Muon or SOAP"
        header = ["runs", "vs tuned Adam", f"vs {rival}", "losses to default Adam", "diverged"]
        return Table(["optimizer", *header], rows)

    def tabulate_speedups(self) -> Table:
        """Tabulates the mean speed-up in steps, on the test split and on the training loss."""
        rows = []
        for scores in self._scoreboard.rows:
            speedup, groups = _format_speedup(scores), group_by_workload(scores.get_ratios())
            interval = statistics.compute_confidence_interval(*groups.values()) if groups else ()
            bounds = list(dict.fromkeys(map(fixed, interval)))
            training = scores.get_ratios("training_speedup")
            scratch = group_by_workload(training).get("scratch", [])
            capped_count = sum(each.is_capped for each in scores.evaluate_tasks().values())
            rows.append([
                scores.label,
                speedup,
                "–".join(bounds) if len(bounds) == 2 else "–",
                f"{capped_count} of {len(scores.get_ratios())}",
                fixed(average_over_workloads(training)),
                fixed(statistics.compute_geometric_mean(scratch)),
            ])  # fmt: skip
        header = ["test", "95% interval", "at cap", "training loss", "training loss, scratch"]
        return Table(["optimizer", *header], rows)

    def by_job(self) -> Table:
        """Tabulates wins, ties and losses against tuned Adam by workload, for a few optimizers."""
        columns = [
            scores
            for scores in self._scoreboard.columns
            if scores is not self._scoreboard.baselines["adam"]
        ]
        rows = [
            [workload, *(_format_counts(x.count_outcomes(workloads=[workload])) for x in columns)]
            for workload in group_by_workload(dict.fromkeys(self._scoreboard.evaluators, 1.0))
        ]
        return Table(["workload", *(scores.label for scores in columns)], rows)

    def by_task(self) -> Table:
        """Tabulates the speed-up in steps by task, for the same optimizers."""

        def format_cell(scores: OptimizerScores, name: str) -> str:
            evaluation = scores.evaluate_tasks()[name]
            speedup = "≥" * evaluation.is_capped + fixed(evaluation.speedup)
            return speedup + _format_marks(scores, name)

        return self._tabulate_tasks(format_cell, list(self._scoreboard.evaluators))

    def validation(self) -> Table:
        """Tabulates the mean test metric by task, for the same optimizers."""

        def format_cell(scores: OptimizerScores, name: str) -> str:
            mean = statistics.compute_mean(scores.results[name].get_measurement().held_out)
            return number(mean, 4) + _format_marks(scores, name)

        return self._tabulate_tasks(format_cell, list(self._scoreboard.evaluators))

    def tabulate_best_checkpoints(self) -> Table:
        """Tabulates the GANs' mean test metric at the best checkpoint by validation."""

        def format_cell(scores: OptimizerScores, name: str) -> str:
            values = scores.results[name].get_measurement().best_held_out
            reference = (
                self._scoreboard.evaluators[name].get_baseline(tune.DEFAULT_ADAM).best_held_out
            )
            if not values or not reference:
                return "–"
            mark = _OUTCOME_MARKS[statistics.compare_samples(values, reference)]
            return f"{number(statistics.compute_mean(values), 4)} {mark}"

        names = [
            name for name in self._scoreboard.evaluators if tasks.spec(name).workload == "game"
        ]
        return self._tabulate_tasks(format_cell, names)

    def forgetting(self) -> Table:
        """Tabulates what fine-tuning cost on other data, for the tasks that measure it."""
        names = [
            name
            for name, evaluator in self._scoreboard.evaluators.items()
            if "forgetting" in evaluator.get_baseline("adam").reported
        ]
        return self._tabulate_tasks(
            lambda x, name: number(x.results[name].get_measurement().reported["forgetting"]), names
        )

    def habit(self) -> Table:
        """Tabulates the tasks lost to default Adam, with any check on fresh seeds."""

        def format_loss(result: Result) -> str:
            if not result.confirmation:
                return result.task
            is_confirmed = statistics.compare_samples(*result.confirmation) == Outcome.LOSS
            return f"{result.task} ({'confirmed' if is_confirmed else 'not confirmed'})"

        rows = []
        for scores in self._scoreboard.optimizers:
            lost = [format_loss(scores.results[name]) for name in scores.find_default_adam_losses()]
            rows.append([scores.label, ", ".join(lost) or "none"])
        return Table(["optimizer", "loses to default Adam on"], rows)

    def early(self) -> Table:
        """Tabulates the speed-up and the losses to default Adam part of the way through a run."""
        shares = _EARLY_SHARES.values()
        rows = [
            [scores.label]
            + [fixed(average_over_workloads(scores.get_ratios(share=share))) for share in shares]
            + [str(len(scores.find_default_adam_losses(share))) for share in shares]
            for scores in self._scoreboard.optimizers
        ]
        header = [f"{name} at {x}" for name in ("speed-up", "losses") for x in _EARLY_SHARES]
        return Table(["optimizer", *header], rows)

    def against_tuned(self) -> Table:
        """Tabulates each optimizer whose own baseline is not Adam against that baseline."""
        rows = []
        for scores in self._scoreboard.optimizers:
            baselines = sorted({result.baseline for result in scores.results.values()})
            if baselines != ["adam"]:
                counts = _format_counts(scores.count_outcomes(None))
                speedup = _format_speedup(scores, None)
                rows.append([scores.label, f"tuned {', '.join(baselines)}", counts, speedup])
        return Table(["optimizer", "baseline", "wins/ties/losses", "speed-up in steps"], rows)

    def tabulate_searches(self) -> Table:
        """Tabulates the steps of each boldness search over those of tuned Adam's search."""
        rows = []
        for scores in self._scoreboard.optimizers:
            trial_count = sum(x.get_measurement().search_run_count for x in scores.results.values())
            if trial_count:
                costs = [
                    scores.evaluators[name].compute_search_cost("adam") for name in scores.results
                ]
                bound = "≤" * any(cost.is_lower_bound for cost in costs)
                rows.append([
                    scores.label,
                    bound + fixed(trial_count / sum(cost.full_run_count for cost in costs)),
                    bound + fixed(trial_count / sum(cost.relative_steps for cost in costs)),
                    _format_counts(scores.count_outcomes(workloads=["reinforcement", "game"])),
                ])  # fmt: skip
        header = ["vs its full-length runs", "vs all its runs", "agents and GANs vs tuned Adam"]
        return Table(["optimizer", *header], rows)

    def timing(self, share: float = 1.0) -> Table:
        """Tabulates total seconds, and tuned Adam's time to the same result over each one's."""
        rows = []
        for scores in self._scoreboard.optimizers:
            measurements = [result.get_measurement(share) for result in scores.results.values()]
            ratios = [
                scores.compute_time_ratios(share, include_search=x, include_compilation=y)
                for x, y in itertools.product((False, True), repeat=2)
            ]
            rows.append([
                scores.label,
                fixed(sum(measurement.seconds for measurement in measurements)),
                fixed(sum(measurement.compile_seconds for measurement in measurements), 1),
                *(fixed(average_over_workloads(each)) for each in ratios),
            ])  # fmt: skip
        header = ["vs one tuned run", "with compilation", "vs the search", "with compilation"]
        return Table(["optimizer", "seconds", "compilation", *header], rows)

    def tabulate_tuning_costs(self) -> Table:
        """Tabulates the total runs and seconds of the searches, on the machine that ran them."""
        rows, evaluators = [], self._scoreboard.evaluators.values()
        for baseline, scores in self._scoreboard.baselines.items():
            if baseline != tune.DEFAULT_ADAM:
                measurements = [evaluator.get_baseline(baseline) for evaluator in evaluators]
                counts = [x.compute_search_cost(baseline).relative_steps for x in evaluators]
                seconds = np.dot(counts, [each.seconds for each in measurements])
                compiled = seconds + sum(each.compile_seconds for each in measurements)
                rows.append(
                    [scores.label, *(fixed(x, 0) for x in (sum(counts), seconds, compiled))]
                )
        return Table(["baseline", "runs", "seconds", "with compilation"], rows)

    def _tabulate_peers(self, format_cell: Callable[[Sequence[_MeasurementPair]], str]) -> Table:
        """Has a row for each peer, and formats an optimizer's and its measurements on each task."""
        board = self._scoreboard
        columns = [x for x in board.columns if x in board.optimizers and x not in board.peers]
        rows = [
            [peer.label, *(format_cell(_pair_measurements(x, peer)) for x in columns)]
            for peer in board.peers
        ]
        return Table(["peer", *(scores.label for scores in columns)], rows if columns else [])

    def tabulate_peer_outcomes(self) -> Table:
        """Tabulates a few optimizers' wins, ties and losses against each peer."""

        def format_cell(pairs: Sequence[_MeasurementPair]) -> str:
            outcomes = [statistics.compare_samples(x.held_out, peer.held_out) for x, peer in pairs]
            return _format_counts([outcomes.count(outcome) for outcome in Outcome])

        return self._tabulate_peers(format_cell)

    def tabulate_peer_seconds(self) -> Table:
        """Tabulates a few optimizers' seconds over each peer's, without and with compilation."""

        def format_cell(pairs: Sequence[_MeasurementPair]) -> str:
            ratios = [x.seconds / peer.seconds for x, peer in pairs]
            compiled = [
                (x.seconds + x.compile_seconds) / (peer.seconds + peer.compile_seconds)
                for x, peer in pairs
            ]
            means = (fixed(statistics.compute_geometric_mean(each)) for each in (ratios, compiled))
            return "{} ({})".format(*means)

        return self._tabulate_peers(format_cell)

    def csv(self) -> str:
        """Returns the figures as CSV, with a row for each optimizer, task and one of `SHARES`."""
        groups = self.by_group().values()
        return format_csv([scores for report in groups for scores in report._scoreboard.rows])

    def plot(self) -> Figure:
        """Plots a few optimizers' speed-ups by workload, and as a performance profile."""
        return plot_speedups(self._scoreboard.columns)

    def _get_notes(self) -> list[str]:
        skipped = list(dict.fromkeys(x.task for x in self.results if not x.measurements))
        return [*self.notes, *([format_skipped_tasks(skipped)] if skipped else [])]

    def __repr__(self) -> str:
        parts = []
        for group, report in self.by_group().items():
            parts += [
                f"{section.title} ({group} tasks)\n{section.table}"
                for section in report._build_sections()
                if section.is_printed
            ]
            losses = [f"{x} loses to default Adam on: {names}" for x, names in report.habit().rows]
            parts.append("\n".join(map(plain_text, losses)))
        return "\n\n".join([*parts, *map(plain_text, self._get_notes())])

    def _build_sections(self) -> list[_Section]:
        """Returns the sections that have rows, for a report on one group of tasks."""
        if self._scoreboard.is_tuned_at_one_length:
            baselines = (
                "Adam and Muon are tuned at this length over the learning rate and the weight "
                "decay, and stop early by the validation split. All others are scored at their "
                "last step."
            )
            time_ratios = "for a run of the same length over the optimizer's"
            by_protocol = [
                _Section("Cost of tuning", "Totals over the tasks, on the machine that tuned the "
                         "baselines.", self.tabulate_tuning_costs(), is_printed=True),
            ]  # fmt: skip
        else:
            baselines = (
                "≥ is a lower bound from the search protocol. 'Muon or SOAP' is the better of the "
                "two, tuned, on each task."
            )
            time_ratios = "to the same result over the optimizer's, on tasks that have a speed-up"
            by_protocol = [
                _Section("Speed-up in steps", "Tuned Adam's steps to the same result over the "
                         "run's steps, as a geometric mean over workloads. 'Test' covers only the "
                         "tasks where tuned Adam still improves with more steps.",
                         self.tabulate_speedups(), is_printed=True),
                _Section("Stopping early", "The same runs part of the way, against Adam tuned for "
                         "that length and default Adam at that step.", self.early()),
            ]  # fmt: skip
        sections = [
            _Section("Wins, ties and losses", "'Runs' is the mean number on a task that the "
                     f"settings took. {baselines}", self.summary(), is_printed=True),
            _Section("By workload", "Against tuned Adam.", self.by_job(), is_printed=True),
            _Section("Losses to default Adam", "", self.habit()),
            _Section("Against the peers", "Each column's wins, ties and losses against the row.",
                     self.tabulate_peer_outcomes(), is_printed=True),
            *by_protocol,
            _Section("Against the same direction, tuned", "", self.against_tuned(),
                     is_printed=True),
            _Section("Boldness searches", "Their steps over those of tuned Adam's search.",
                     self.tabulate_searches(), is_printed=True),
            _Section("Seconds", "Totals are for one seed of each task. The ratios are tuned Adam's "
                     f"time {time_ratios}: above 1, the optimizer is faster.", self.timing(),
                     is_printed=True),
            _Section("Seconds over the peers'", "Each column's time over the row's, as a geometric "
                     "mean over the tasks, and in parentheses with compilation: above 1, the peer "
                     "is faster.", self.tabulate_peer_seconds(), is_printed=True),
            _Section("Test metric by task", "Means over the seeds; lower is better. +, = and − are "
                     "a win, a tie and a loss against tuned Adam, and † is a loss to default Adam. "
                     "° is the plain run, on a task that has no validation gradient.",
                     self.validation()),
            _Section("GANs at the best checkpoint", "Selected by the validation split. The marks "
                     "are against default Adam's best checkpoint.",
                     self.tabulate_best_checkpoints()),
            _Section("Forgetting", "The loss that fine-tuning adds on other data.",
                     self.forgetting()),
        ]  # fmt: skip
        return [section for section in sections if section.table.rows]

    def save(self, folder: str | os.PathLike[str]) -> Path:
        """Writes `report.md`, `scores.csv` and the speed-ups' plots. Returns the first's path."""
        directory = files.writable_folder(folder)
        machines = "; ".join(sorted({result.machine for result in self.results}))
        parts = ["# Benchmark report", f"Generated by `stepadapt bench` on: {machines}."]
        parts += [_INTRODUCTION, *map(markdown_text, self._get_notes())]
        for group, report in self.by_group().items():
            parts.append(f"## {group.capitalize()} tasks")
            if not report._scoreboard.is_tuned_at_one_length:
                image = files.write_figure(directory / f"profile-{group}.png", report.plot()).name
                parts.append(f"![Speed-ups on {group} tasks]({image})")
            for title, caption, table, _ in report._build_sections():
                parts += filter(None, [f"### {title}", caption, table.markdown()])
        files.write_text(directory / "scores.csv", self.csv())
        return files.write_text(directory / "report.md", "\n\n".join(parts) + "\n")
