"""Plots of training runs. This needs the `plot` extra.

Each function draws on the Matplotlib axes `ax`, by default pyplot's current ones, and returns them.
"""

import itertools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm, Normalize
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from stepadapt import models

Log = Mapping[str, Any] | Sequence[Mapping[str, Any]]

# The loss axis ends at this multiple of the lowest initial loss, so diverged runs leave the plot.
_LOSS_LIMIT_RATIO = 3.0
# The step size axis ends at this multiple of the highest lower quartile, for the same reason.
_STEP_SIZE_LIMIT_RATIO = 1e3
# A result more than this many times the best is an outlier, and does not set a plot's range.
_OUTLIER_RATIO = 100.0
# A long curve is downsampled to this many bins, which is more than a figure's width in pixels.
_BIN_COUNT = 2000
# Step sizes within this relative tolerance are drawn as one line.
_GROUP_TOLERANCE = 0.02
# The legend names one line for each of Matplotlib's colors, except C7, which is gray.
_NAMED_COLORS = [f"C{i}" for i in range(10) if i != 7]
# `signal` is a mean in [-1, 1]; beyond this, it has had one sign for most of its window.
_SIGNAL_THRESHOLD = 0.5
_SIGNAL_STYLES = {
    -1: ("the training loss asks for longer steps", "gold"),
    1: ("the training loss asks for shorter steps", "violet"),
}
_HIGHLIGHT_STYLE: Any = {"linewidth": 9, "alpha": 0.5, "solid_capstyle": "butt", "zorder": 1}
_COUNTER_STYLES = {
    "held": {"linestyle": "", "marker": "|", "markersize": 7, "alpha": 0.5},
    "skipped": {"linestyle": "", "marker": "x", "markersize": 8},
}


def new_figure(width: float, height: float) -> Figure:
    """A figure outside pyplot, so that it needs no display and is garbage-collected."""
    return Figure((width, height), dpi=110, layout="constrained")


def _cycle_styles() -> Any:
    pairs = itertools.product(("-", "--", ":"), matplotlib.color_sequences["tab10"])
    return ({"linestyle": line, "color": color} for line, color in itertools.cycle(pairs))


def _finish_axes(ax: Axes, handles: Mapping[str, Any], outside: bool = False) -> None:
    """Adds the grid, and a legend whose labels are plain text."""
    if handles:
        location: Any = {"loc": "upper left", "bbox_to_anchor": (1, 1)} if outside else {}
        legend = ax.legend(
            handles.values(), handles.keys(), edgecolor="none", fontsize="small", **location
        )
        for text in legend.get_texts():
            text.set_parse_math(False)
    ax.grid(alpha=0.25)
    ax.spines[["top", "right"]].set_visible(False)


def _resolve_axes(ax: Axes | None) -> Axes:
    if ax is not None:
        return ax
    from matplotlib import pyplot  # imported lazily, because it initializes a backend

    return pyplot.gca()


def _get_column_names(log: Any) -> Collection[str]:
    """The keys of a dict of columns or of a sequence's first dict; none for any other value."""
    row = log[0] if isinstance(log, Sequence) and log else log
    return row.keys() if isinstance(row, Mapping) else ()


def _get_column(log: Log, name: str) -> Any:
    """One column of a log with NaN for non-finite values, or `None` if it is absent."""
    if name not in _get_column_names(log):
        return None
    values = log[name] if isinstance(log, Mapping) else [row[name] for row in log]
    if (column := np.asarray(values, float)).ndim != 1:
        raise ValueError(f"{name!r} must have one number for each step, got shape {column.shape}.")
    return np.where(np.isfinite(column), column, np.nan)


def _get_steps(log: Log, row_count: int) -> np.ndarray:
    steps = _get_column(log, "step")
    return np.arange(1, row_count + 1) if steps is None else steps


def _get_logs_by_label(runs: Log | Mapping[str, Log], column: str) -> Mapping[str, Log]:
    """Normalizes one log or several to a mapping. Each log must have the column."""
    is_nested = isinstance(runs, Mapping) and runs and all(map(_get_column_names, runs.values()))
    logs: Any = runs if is_nested else {"": runs}
    for label, log in logs.items():
        if column not in _get_column_names(log):
            hint = " Only `auto` adapts a weight decay." if column == "own_decay" else ""
            raise ValueError(
                f"The log {f'{label!r} ' if label else ''}has no {column!r}. Log a dict for each "
                "step, such as stepadapt.diagnostics(opt_state) | {'loss': loss}." + hint
            )
    return logs


def _downsample_indices(values: np.ndarray) -> np.ndarray:
    """The indices of each bin's minimum and maximum, which render the same curve."""
    width = -(-len(values) // _BIN_COUNT)
    if width <= 2:
        return np.arange(len(values))
    bins = np.pad(values, (0, -len(values) % width), "edge").reshape(-1, width)
    offsets = [np.nan_to_num(sign * bins, nan=np.inf).argmin(1) for sign in (1, -1)]
    return np.unique(np.minimum(offsets + width * np.arange(len(bins)), len(values) - 1))


def _draw_curve(ax: Axes, steps: np.ndarray, values: np.ndarray, **style: Any) -> Line2D:
    """Draws a downsampled line, or a dot for a single value."""
    shown, marker = _downsample_indices(values), "o" if len(values) == 1 else ""
    return ax.plot(steps[shown], values[shown], marker=marker, **style)[0]


def _annotate_step_size(
    ax: Axes, log: Log, steps: np.ndarray, values: np.ndarray, color: Any
) -> dict[str, Line2D]:
    """Marks held and skipped steps and saturated `signal` on a curve. Returns legend handles."""
    handles = {}
    for counter, style in _COUNTER_STYLES.items():
        if (counts := _get_column(log, counter)) is not None:
            events = np.flatnonzero(np.diff(counts, prepend=0) > 0)
            events = events[np.unique(events * _BIN_COUNT // len(counts), return_index=True)[1]]
            if len(events):
                ax.plot(steps[events], values[events], color=color, **style)
                handles[f"{counter} step"] = Line2D([], [], color="gray", **style)
    if (signal := _get_column(log, "signal")) is not None:
        shown = _downsample_indices(values)
        for sign, (label, highlight) in _SIGNAL_STYLES.items():
            # The highlight follows the curve, so that it identifies the run among several.
            if (in_span := sign * signal[shown] > _SIGNAL_THRESHOLD).any():
                in_span[:-1] |= in_span[1:]  # a row covers the interval since the previous row
                span = np.where(in_span, values[shown], np.nan)
                handles[label] = ax.plot(steps[shown], span, color=highlight, **_HIGHLIGHT_STYLE)[0]
    return handles


def _draw_column(runs: Log | Mapping[str, Log], column: str, ax: Axes) -> list[np.ndarray]:
    """Draws a column of each run, on a log scale if possible. Returns the finite values."""
    handles, annotations, finite = {}, {}, []
    logs = _get_logs_by_label(runs, column)
    for (label, log), style in zip(logs.items(), _cycle_styles(), strict=False):
        values = _get_column(log, column)
        steps = _get_steps(log, len(values))
        handles[label] = _draw_curve(ax, steps, values, linewidth=1.2, **style)
        finite.append(values[~np.isnan(values)])
        if column == "step_size":
            annotations |= _annotate_step_size(ax, log, steps, values, style["color"])
    combined = np.concatenate(finite)
    # A negative loss is valid. A negative step size is a fault, and shows as a gap.
    if (combined > 0).any() and (column == "step_size" or (combined >= 0).all()):
        ax.set_yscale("log", nonpositive="mask")
    ax.set(xlabel="step", ylabel=column.replace("_", " "))
    handles.pop("", None)
    _finish_axes(ax, handles | annotations)
    return [values for values in finite if len(values)]


def _limit_y_axis(ax: Axes, finite: Sequence[np.ndarray], top: float) -> None:
    """Ends the axis at `top`, if some run exceeds it."""
    lowest = min(map(np.min, finite))
    if max(map(np.max, finite)) > top > lowest:
        positive = min(values[values > 0].min(initial=top) for values in finite)
        is_log = ax.get_yscale() == "log"
        ax.set_ylim(positive / 1.5 if is_log else lowest - 0.05 * (top - lowest), top)


def loss(runs: Log | Mapping[str, Log], ax: Axes | None = None) -> Axes:
    """The loss over time. A diverged run leaves the plot, and does not flatten the others.

    Args:
        runs: A log with `"loss"`, or several by label. A log is a list with a dict for each step,
            or a dict of sequences, as `lax.scan` gives. With `"step"`, it may leave steps out.
    """
    if finite := _draw_column(runs, "loss", ax := _resolve_axes(ax)):
        start = min(values[0] for values in finite)
        _limit_y_axis(ax, finite, start + (_LOSS_LIMIT_RATIO - 1) * abs(start))
    return ax


def step_size(runs: Log | Mapping[str, Log], ax: Axes | None = None) -> Axes:
    """The step size over time, with held and skipped steps marked.

    The curve is highlighted where `auto`'s `signal` is beyond ±0.5: there the rule has long asked
    for longer or shorter steps than it may take, and another `boldness` may do better.

    Args:
        runs: Logged `diagnostics`, in any form that `loss` takes.

    Examples:
        >>> import stepadapt
        >>> log = [{"step_size": 0.1, "held": 0}, {"step_size": 0.1, "held": 1}]
        >>> stepadapt.plot.step_size(log, new_figure(6, 4).subplots()).get_yscale()
        'log'
    """
    if finite := _draw_column(runs, "step_size", ax := _resolve_axes(ax)):
        quartile = max(abs(np.quantile(values, 0.25)) for values in finite)
        _limit_y_axis(ax, finite, _STEP_SIZE_LIMIT_RATIO * quartile)
    return ax


def weight_decay(log: Log | Mapping[str, Log], ax: Axes | None = None) -> Axes:
    """The adaptive weight decay of `auto` over time: `own_decay`, in AdamW's units.

    Args:
        log: Logged `diagnostics`, in any form that `loss` takes.
    """
    _draw_column(log, "own_decay", ax := _resolve_axes(ax))
    ax.set_ylabel("weight decay")
    return ax


def _group_columns(columns: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """One labeled column for each group of nearly equal columns, largest group first."""
    groups: dict[str, int] = {}
    for path, values in columns.items():
        matches = (
            each for each in groups if np.allclose(values, columns[each], _GROUP_TOLERANCE, 0, True)
        )
        first = next(matches, path)
        groups[first] = groups.get(first, 0) + 1
    return {
        path if count == 1 else f"{path} and {count - 1} more": columns[path]
        for path, count in sorted(groups.items(), key=lambda group: -group[1])
    }


def step_sizes(log: Log, ax: Axes | None = None) -> Axes:
    """Each parameter's step size over time. Nearly equal step sizes share a line.

    The legend names the largest such group, in black, and the nine that are furthest from it. Any
    others are gray.

    Args:
        log: What `stepadapt.step_sizes` gave: a list with its dict for each step, or a dict of
            sequences, as `lax.scan` gives. With `"step"`, it may leave steps out.

    Examples:
        >>> import stepadapt
        >>> log = {"body/bias": [0.1, 0.2], "body/kernel": [0.1, 0.2], "head": [0.1, 0.8]}
        >>> ax = stepadapt.plot.step_sizes(log, new_figure(6, 4).subplots())
        >>> [text.get_text() for text in ax.get_legend().get_texts()]
        ['body/bias and 1 more', 'head']
    """
    columns = {name: _get_column(log, name) for name in _get_column_names(log) if name != "step"}
    if not columns:
        raise ValueError(
            "The log has no step sizes. Log stepadapt.step_sizes(opt_state, params) at each step."
        )
    (shared_label, shared), *others = _group_columns(columns).items()
    steps = _get_steps(log, len(shared))

    def compute_distance(values: np.ndarray) -> float:
        with np.errstate(all="ignore"):
            return np.nan_to_num(np.abs(np.log(values / shared)), posinf=0).sum()

    ax = _resolve_axes(ax)
    others.sort(key=lambda other: -compute_distance(other[1]))
    handles = {shared_label: _draw_curve(ax, steps, shared, color="black", linewidth=1.6, zorder=3)}
    for (label, values), color in zip(others, _NAMED_COLORS, strict=False):
        handles[label] = _draw_curve(ax, steps, values, color=color, linewidth=1.2)
    for _, values in others[len(_NAMED_COLORS) :]:
        handles["others"] = _draw_curve(
            ax, steps, values, color="lightgray", linewidth=0.8, zorder=1
        )
    if any((values > 0).any() for values in columns.values()):
        ax.set_yscale("log", nonpositive="mask")
    ax.set(xlabel="step", ylabel="step size")
    _finish_axes(ax, handles, outside=True)
    return ax


def fitted_model(
    model: models.Model,
    line: models.Line,
    beta: float,
    ax: Axes | None = None,
    loss_along: Callable[[float], Any] | None = None,
) -> Axes:
    """A model fitted to one step, the trust region's penalty on it, and their proximal point.

    Args:
        model: One of `stepadapt.models`, or your own.
        line: What was measured along the step. A proximal rule's state has it as `line`.
        beta: The trust region's size.
        loss_along: The true loss as a function of the step size, to draw behind the model.
    """
    ax, line = _resolve_axes(ax), models.Line(*(jnp.asarray(x, float) for x in line))
    fit = model.fit(line, model.init(line.step.dtype))
    point = float(model.proximal_point(fit.coefficients, line.step, jnp.asarray(beta, float)))
    alpha, has_point = float(line.step), bool(fit.usable) and np.isfinite(point)
    grid = np.linspace(min(0, point) if has_point else 0, 1.5 * max(alpha, point * has_point), 60)
    level = float(line.value if loss_along is None else loss_along(alpha))

    def evaluate_model(a: Any) -> np.ndarray:
        height = jax.vmap(lambda a: model.loss(fit.coefficients, a))(jnp.asarray([alpha, *a]))
        return np.asarray(height[1:] - height[0]) + level

    handles = {}
    if loss_along is not None:
        handles["loss"] = ax.plot(grid, [float(loss_along(a)) for a in grid], color="black")[0]
    label = "model" if fit.usable else "model (not usable)"
    handles[label] = ax.plot(grid, evaluate_model(grid))[0]
    handles["last step size"] = ax.plot(alpha, level, "o", color="C0")[0]
    if has_point:
        limits = ax.get_ylim()
        x = np.append(grid, point)
        y = evaluate_model(x) + (x - alpha) ** 2 / (2 * beta)
        handles["model + (a − α)² / 2β"] = ax.plot(grid, y[:-1], "--", color="C1")[0]
        handles["proximal point"] = ax.plot(point, y[-1], "*", color="C1", markersize=12)[0]
        ax.set_ylim(limits)
    ax.set(xlabel="step size a", ylabel="loss")
    _finish_axes(ax, handles)
    return ax


def sensitivity(
    losses: Any,
    init_step_sizes: Sequence[float],
    betas: Sequence[float],
    ax: Axes | None = None,
    limits: tuple[float, float] | None = None,
) -> Axes:
    """A map of the loss over two settings. A cell that is not finite is gray, with a cross.

    Args:
        losses: One row for each initial step size, and one column for each `beta`.
        init_step_sizes: The rows' values.
        betas: The columns' values.
        limits: The colors' range, to share between maps. By default it ends at a hundred times
            the lowest loss, so that a diverged run does not compress the color scale.
    """
    ax, values = _resolve_axes(ax), np.ma.masked_invalid(np.asarray(losses, float))
    if values.shape != (len(init_step_sizes), len(betas)):
        raise ValueError(
            f"losses has shape {values.shape}, but there are {len(init_step_sizes)} initial step "
            f"sizes and {len(betas)} betas. Pass one row for each initial step size."
        )
    low, high = limits or ((values.min(), values.max()) if values.count() else (1, 1))
    if low > 0 and limits is None:
        high = min(high, _OUTLIER_RATIO * low)
    colors = matplotlib.colormaps["viridis_r"].with_extremes(bad="lightgray")
    norm = (LogNorm if low > 0 else Normalize)(low, high)
    image = ax.imshow(values, colors, norm, origin="lower", aspect="auto")
    ax.plot(*np.nonzero(np.ma.getmaskarray(values))[::-1], "x", color="black")
    ax.set_xticks(range(len(betas)), [f"{x:.2g}" for x in betas])
    ax.set_yticks(range(len(init_step_sizes)), [f"{x:.2g}" for x in init_step_sizes])
    ax.set(xlabel="beta", ylabel="initial step size")
    ax.figure.colorbar(image, ax=ax, label="loss", extend="max")
    return ax


def draw_trials(
    trials: Sequence[tuple[float, float]],
    best: tuple[float, float],
    model_curve: tuple[np.ndarray, np.ndarray] | None,
    ax: Axes | None = None,
) -> Axes:
    """Implements `TuningResult.plot`. Non-finite metrics and outliers are marked at the top edge.

    Args:
        trials: Each trial's boldness and metric.
        best: The best of them.
        model_curve: The model's boldness and metric values, or `None` if there is no model.
    """
    ax, (boldness, metrics) = _resolve_axes(ax), np.reshape(trials, (-1, 2)).T
    distances = [abs(metric - best[1]) for _, metric in trials]
    nearest = min((each for each in distances if 0 < each < np.inf), default=0.0)
    visible = np.less_equal(distances, _OUTLIER_RATIO * max(nearest, abs(best[1])))
    handles = {"trial": ax.plot(boldness[visible], metrics[visible], "o", color="C0")[0]}
    if visible.any():
        handles["best"] = ax.plot(*best, "*", color="C1", markersize=14)[0]
    if model_curve is not None:
        x, y = model_curve
        y = np.where(abs(y - best[1]) <= 2 * np.max(distances, where=visible, initial=0), y, np.nan)
        handles["fitted model"] = ax.plot(x, y, color="C0", zorder=1)[0]
    if not visible.all():
        top = np.full(np.sum(~visible), 0.97)
        handles["not finite, or off the scale"] = ax.plot(
            boldness[~visible], top, "x", color="C3", transform=ax.get_xaxis_transform()
        )[0]
    ax.set_xscale("log", base=2)
    ax.set_xticks(boldness, [f"{each:.3g}" for each in boldness])
    ax.set(xlabel="boldness", ylabel="metric")
    _finish_axes(ax, handles)
    return ax


def _format_ratio_axis(ax: Axes) -> None:
    ax.axvline(1, color="black", linewidth=0.6)
    ax.set_xscale("log", base=2)
    ax.set_xticks(2.0 ** np.arange(-3, 4), ["1/8", "1/4", "1/2", "1", "2", "4", "8"])


def ratios(means: Mapping[str, Mapping[str, float]], ax: Axes | None = None) -> Axes:
    """Ratios as dots, with a row for each workload and a color for each optimizer.

    Args:
        means: By label and then by workload, a ratio from 1/8 to 8.
    """
    ax = _resolve_axes(ax)
    longest_first = sorted(means.values(), key=len, reverse=True)
    rows = list(dict.fromkeys(itertools.chain.from_iterable(longest_first)))
    # Each label has its own height within a row, so that equal ratios do not hide one another.
    offsets = np.linspace(-0.4, 0.4, len(means) + 2)[1:-1]
    handles = {}
    for (label, by_workload), offset, style, marker in zip(
        means.items(), offsets, _cycle_styles(), itertools.cycle("osD^vP"), strict=False
    ):
        heights = [rows.index(workload) + offset for workload in by_workload]
        (handles[label],) = ax.plot([*by_workload.values()], heights, marker, color=style["color"])
    for row in range(0, len(rows), 2):
        ax.axhspan(row - 0.5, row + 0.5, color="black", alpha=0.05, linewidth=0)
    _format_ratio_axis(ax)
    ax.set_yticks(range(len(rows)), rows, parse_math=False)
    ax.set(xlabel="ratio", xlim=(1 / 9, 9), ylim=(len(rows) - 0.5, -0.5))
    _finish_axes(ax, handles, outside=True)
    ax.grid(False, axis="y")
    return ax


def profile(ratios: Mapping[str, Sequence[float]], ax: Axes | None = None) -> Axes:
    """A performance profile: for each ratio, the fraction of tasks that reach it.

    Args:
        ratios: By label, one ratio for each task, from 1/8 to 8.
    """
    ax, grid = _resolve_axes(ax), np.geomspace(1 / 8, 8, 400)
    handles = {
        label: ax.step(grid, np.greater_equal.outer(values, 0.999 * grid).mean(axis=0), **style)[0]
        for (label, values), style in zip(ratios.items(), _cycle_styles(), strict=False)
        if len(values)
    }
    _format_ratio_axis(ax)
    ax.set(xlabel="ratio", ylabel="share of tasks at or above it", ylim=(-0.02, 1.02))
    _finish_axes(ax, handles, outside=True)
    return ax
