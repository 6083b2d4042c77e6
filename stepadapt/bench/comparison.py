"""`compare`: a few optimizers on one task, side by side."""

import dataclasses
import functools
import math
import os
from collections.abc import Callable, Sequence
from pathlib import Path

import jax
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from stepadapt import plot
from stepadapt.bench import candidates, directions, files, limits, search, tasks, tune, workers
from stepadapt.bench.candidates import Candidate, OptimizerFactoryArguments
from stepadapt.bench.tables import Table, fixed, html_text, number, plain_text
from stepadapt.bench.task import Task
from stepadapt.bench.train import CHECKPOINT_SHARES, VALIDATION_INTERVAL, Build, Run, Trainer

SWEEP = "adam-sweep"
DEFAULT_OPTIMIZERS = ("auto", "auto-validation", "auto-tuned", "pq", "hd", "prodigy", "adam", SWEEP)

_SWEEP_EXPONENTS = range(-8, -1)  # in half powers of ten: seven learning rates from 1e-4 to 0.1
_MAX_LOSS_POINTS = 40

ProgressCallback = Callable[[int], None]


@dataclasses.dataclass(frozen=True)
class Row:
    """One optimizer's runs, one for each seed.

    Attributes:
        runs: The runs.
        seconds: Time to a trained model: a run's mean, or for a search the total of its trials.
        note: Anything else that the reader needs, such as the learning rate that a sweep selected.
    """

    runs: list[Run]
    seconds: float
    note: str = ""

    def mean(self, metric: str) -> float:
        """Returns a final metric's mean over the seeds, or NaN if the task has no such metric."""
        return float(np.mean([run.metrics.get(metric, math.nan) for run in self.runs]))


def _format_spread(values: Sequence[float]) -> str:
    """Formats the mean, and the standard deviation if there are several finite values."""
    if len(values) == 1 or not np.isfinite(values).all():
        return number(sum(values) / len(values))
    return f"{number(float(np.mean(values)))} ± {number(float(np.std(values, ddof=1)), 2)}"


def _smooth_loss(run: Run) -> dict[str, list[float]]:
    """Averages the batch loss over windows, so that several curves can be told apart."""
    point_count = len(run.curves["step"])
    windows = np.array_split(np.arange(point_count), min(_MAX_LOSS_POINTS, point_count))
    return {key: [np.take(run.curves[key], x).mean() for x in windows] for key in ("step", "loss")}


def _plot_validation_curves(rows: dict[str, Row], ax: Axes) -> None:
    """Draws each row's mean over seeds, with its range shaded and its lowest point marked."""
    curves, ranges = {}, []
    for label, row in rows.items():
        values = np.array([[x["selection"] for x in run.get_checkpoints()] for run in row.runs])
        values[~np.isfinite(values)] = np.nan
        steps = [checkpoint["steps"] for checkpoint in row.runs[0].get_checkpoints()]
        curves[label] = {"step": steps, "loss": values.mean(axis=0)}
        ranges.append((values.min(axis=0), values.max(axis=0)))
    plot.loss(curves, ax).set_ylabel("validation metric (dot: minimum)")
    ax.set_ylim(ax.get_ylim())
    for line, curve, bounds in zip(list(ax.lines), curves.values(), ranges, strict=True):
        ax.fill_between(curve["step"], *bounds, color=line.get_color(), alpha=0.12, linewidth=0)
        if np.isfinite(curve["loss"]).any():
            index = np.nanargmin(curve["loss"])
            ax.plot(curve["step"][index], curve["loss"][index], "o", color=line.get_color(), ms=4)


@dataclasses.dataclass(frozen=True, repr=False)
class Comparison:
    """The result of `compare`. It prints as a table, in a terminal or a notebook."""

    task: str
    steps: int
    rows: dict[str, Row]
    measure: str = ""

    def table(self) -> Table:
        """Tabulates the means over the seeds, with standard deviations if there are several."""
        header = ["final loss", "test", "test at best", "accuracy", "final step", "seconds"]
        lines = []
        for label, row in self.rows.items():
            diverged_count, seed_count = sum(run.diverged for run in row.runs), len(row.runs)
            diverged = "yes" if seed_count == 1 else f"{diverged_count} of {seed_count}"
            best_checkpoints = [run.find_best_checkpoint() for run in row.runs]
            lines.append([
                label,
                _format_spread([run.metrics["loss"] for run in row.runs]),
                _format_spread([run.metrics.get("held_out", math.nan) for run in row.runs]),
                _format_spread([each.get("held_out", math.nan) for each in best_checkpoints]),
                fixed(row.mean("accuracy"), 3),
                number(float(np.mean([run.curves["step_size"][-1] for run in row.runs])), 2),
                fixed(row.seconds),
                diverged if diverged_count else "no",
            ])  # fmt: skip
        return Table(["optimizer", *header, "diverged"], lines)

    def _get_first_runs(self) -> list[Run]:
        return next(iter(self.rows.values())).runs

    def _format_title(self) -> str:
        seed_count = len(self._get_first_runs())
        return f"{self.task}: {self.steps} steps, {seed_count} seed{'s' * (seed_count > 1)}"

    def _get_notes(self) -> list[str]:
        notes = [f"{label}: {row.note}" for label, row in self.rows.items() if row.note]
        if self.measure:
            notes.append(f"Test is the {self.measure}. Best is the best checkpoint by validation.")
        if len(self._get_first_runs()) > 1:
            notes.append("± is the standard deviation over the seeds.")
        no_split = "" if self.measure else "; none is held out"
        return [
            *notes,
            f"Final loss is on the training data{no_split}. Seconds exclude compilation.",
        ]

    def __repr__(self) -> str:
        title, *notes = map(plain_text, (self._format_title(), *self._get_notes()))
        return "\n".join([title, "", str(self.table()), "", *notes])

    def _repr_html_(self) -> str:
        title, *notes = map(html_text, (self._format_title(), *self._get_notes()))
        return f"<p>{title}</p>\n{self.table().html()}\n<p>{'<br>'.join(notes)}</p>"

    def plot(self) -> Figure:
        """Plots the first seed's loss and step size, and the validation metric of all seeds."""
        has_validation = "selection" in self._get_first_runs()[0].metrics
        figure = plot.new_figure(15 if has_validation else 12, 4.4)
        axes = figure.subplots(1, 2 + has_validation)
        rows = {x + " (diverged)" * row.runs[0].diverged: row for x, row in self.rows.items()}
        plot.loss({label: _smooth_loss(row.runs[0]) for label, row in rows.items()}, axes[0])
        axes[0].set_ylabel("mean batch loss")
        if has_validation:
            _plot_validation_curves(rows, axes[1])
        plot.step_size({label: row.runs[0].curves for label, row in rows.items()}, axes[-1])
        for ax in axes:
            if legend := ax.get_legend():
                legend.remove()
        legend = figure.legend(axes[0].lines, rows, loc="outside right center", frameon=False)
        for text in legend.get_texts():
            text.set_parse_math(False)
        figure.suptitle(self._format_title(), parse_math=False)
        return figure

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes every run, curves included, as JSON. Non-finite numbers become `null`."""
        content = dataclasses.asdict(self)
        for label, row in self.rows.items():
            for saved, run in zip(content["rows"][label]["runs"], row.runs, strict=True):
                saved["diverged"] = run.diverged
        files.write_json(files.writable_folder(Path(path).parent) / Path(path).name, content)


def compare(
    task: Task | str = "digits",
    optimizers: candidates.Optimizers = DEFAULT_OPTIMIZERS,
    *,
    steps: int | None = None,
    seeds: int = 1,
    progress: bool = True,
) -> Comparison:
    """Trains one task with each optimizer, from the same start and on the same batches.

    A run that diverges is a row like any other. A search runs on the first seed, and selects by
    the validation split, or by the training loss if the task has none.

    Args:
        task: A name from `stepadapt bench --list`, or your own from `Task.from_flax`.
        optimizers: Names; or a dict from labels to names, Optax optimizers, or functions that
            make one from `total_steps` and `weight_decay` (either or both may be left out).
            `"auto-validation"` is `auto` with a validation gradient every 10 steps.
            `"auto-tuned"` is `auto` at the boldness that `tune_step_size` finds in four trials.
            `"adam-sweep"` is Adam with warm-up and linear decay, at its best of seven rates.
        steps: The length of each run; by default the task's.
        seeds: The number of runs for each optimizer.
        progress: Whether to show progress on standard error.

    Examples:
        >>> import optax
        >>> result = compare("rosenbrock", {"auto": "auto", "sgd": optax.sgd(1.0)}, progress=False)
        >>> [row.runs[0].diverged for row in result.rows.values()]
        [False, True]
    """
    resolved = {
        label: None if optimizer == SWEEP else candidates.resolve(optimizer, [SWEEP])
        for label, optimizer in candidates.by_label(optimizers).items()
    }
    seeds = limits.check("seeds", seeds)
    steps = steps if steps is None else limits.check("steps", steps)
    if not isinstance(task, Task | str):
        raise ValueError(f"task must be a name or a Task, got {task!r:.80}. See Task.from_flax.")
    spec = tasks.spec(task) if isinstance(task, str) else None
    run_count = sum(seeds - 1 + _count_trials(candidate) for candidate in resolved.values())
    length = limits.check("steps", steps or (spec or task).steps)  # pyright: ignore
    limits.check("steps in all", run_count * length)
    task = tasks.build(task) if isinstance(task, str) else task
    arguments = OptimizerFactoryArguments.from_task(task, spec, steps)
    runner = _RowRunner(task, arguments, spec and spec.clip, length, seeds)

    # Tracing every loop first reports any fault before the training starts.
    for candidate in filter(None, resolved.values()):
        runner.get_trainer(candidate).lower(**candidate.get_default_settings())
    rows = {}
    with workers.progress_bar(progress) as bar:
        bar_id = bar.add_task("", total=run_count * length)
        on_progress = functools.partial(bar.advance, bar_id)
        for index, (label, candidate) in enumerate(resolved.items(), start=1):
            bar.update(bar_id, description=plain_text(label))
            if progress and not bar.console.is_interactive:
                bar.console.out(f"[{index}/{len(resolved)}]", plain_text(label), highlight=False)
            if candidate is None:
                rows[label] = runner.run_sweep(on_progress)
            else:
                rows[label] = runner.run_candidate(candidate, on_progress)
    measure = spec.measure if spec else "loss on half of the held-out data"
    return Comparison(task.name, length, rows, measure if "held_out" in runner.metric_names else "")


def _count_trials(candidate: Candidate | None) -> int:
    if candidate is None:
        return len(_SWEEP_EXPONENTS)
    return search.TRIAL_COUNT if candidate.search else 1


class _RowRunner:
    """Trains the rows of one comparison. Rows with the same program share their runs."""

    def __init__(
        self,
        task: Task,
        arguments: OptimizerFactoryArguments,
        clip: float | None,
        steps: int,
        seed_count: int,
    ) -> None:
        self._task, self._arguments, self._clip = task, arguments, clip
        self._steps, self._seeds = steps, range(seed_count)
        self._runs: dict[tuple[object, ...], Run] = {}
        self.metric_names = set(
            jax.eval_shape(
                lambda data, key: task.evaluate(*task.init(data, key), data),
                task.data,
                jax.random.key(0),
            )
        )
        self.get_trainer = candidates.share_trainers(task, self._create_candidate_trainer)

    def _create_trainer(self, build: Build, observes_validation: bool = False) -> Trainer:
        return Trainer(
            self._task,
            build,
            clip=self._clip,
            shares=CHECKPOINT_SHARES if "selection" in self.metric_names else (),
            observes_validation=observes_validation,
        )

    def _create_candidate_trainer(self, candidate: Candidate) -> Trainer:
        build = functools.partial(candidate.build, self._arguments)
        return self._create_trainer(build, candidate.observes_validation)

    def _run_once(
        self, trainer: Trainer, seed: int, on_progress: ProgressCallback, **settings: float
    ) -> Run:
        if (key := (trainer, seed, *settings.values())) not in self._runs:
            self._runs[key] = trainer.run(seed, self._steps, on_progress, **settings)
        return self._runs[key]

    def run_candidate(self, candidate: Candidate, on_progress: ProgressCallback) -> Row:
        """Trains one optimizer on every seed, after its search if it has one."""
        run = functools.partial(self._run_once, self.get_trainer(candidate))
        settings, variant = (
            candidate.get_default_settings(),
            candidate.get_trained_variant(self._task),
        )
        notes, trials = [], {}
        if candidate.search:
            settings["boldness"], trials = search.search_boldness(
                candidate.search, lambda boldness: run(0, on_progress, boldness=boldness), seed=0
            )
            best = f"boldness {settings['boldness']:.2g}"
            notes.append(f"best of {len(trials)} trials ({best}); seconds are for all.")
        if variant.observes_validation:
            notes.append(f"one validation gradient every {VALIDATION_INTERVAL} steps.")
        elif candidate.observes_validation:
            notes.append("the plain run, since the task has no validation gradient.")
        if self._task.weight_decay and not variant.takes_weight_decay:
            notes.append(f"not given the task's weight decay of {self._task.weight_decay}.")
        runs = [run(seed, on_progress, **settings) for seed in self._seeds]
        mean_seconds = float(np.mean([each.seconds for each in runs]))
        return Row(runs, sum(x.seconds for x in trials.values()) or mean_seconds, " ".join(notes))

    def run_sweep(self, on_progress: ProgressCallback) -> Row:
        """Sweeps Adam's learning rate on the first seed, and trains the others at the best."""
        build = functools.partial(directions.baseline, "adam", self._task.weight_decay)
        trainer, trials = self._create_trainer(build), {}

        def run_adam(seed: int, exponent: int) -> Run:
            settings = {"rate": 10 ** (exponent / 2), "total_steps": self._steps}
            return self._run_once(trainer, seed, on_progress, **settings)

        def compute_metric(exponent: int) -> float:
            trials[exponent] = run_adam(0, exponent)
            return trials[exponent].measure("selection")

        best = tune.best_exponent(compute_metric, _SWEEP_EXPONENTS, margin=1)
        return Row(
            [run_adam(seed, best) for seed in self._seeds],
            sum(run.seconds for run in trials.values()),
            f"best of {len(trials)} rates ({10 ** (best / 2):.2g}), with warm-up and linear decay; "
            "seconds are for all.",
        )
