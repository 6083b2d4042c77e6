import collections
import io

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import stepadapt
from stepadapt import models, plot
from tests.rules.own import scale_by_leaf_signs


@pytest.fixture
def ax():
    return plot.new_figure(5, 4).subplots()


def get_legend_labels(ax):
    return [text.get_text() for text in ax.get_legend().get_texts()]


def test_rows_and_columns_draw_the_same_with_held_and_skipped_steps_marked(ax):
    columns = {"step_size": [1, 2, 2, 2, 4], "held": [0, 0, 1, 1, 1], "skipped": [0, 0, 0, 1, 1]}
    rows = [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
    assert plot.step_size({"rows": rows, "$x^$": columns}, ax) is ax
    drawn = [line.get_xydata().tolist() for line in ax.lines]
    assert drawn[:3] == drawn[3:] == [[[1, 1], [2, 2], [3, 2], [4, 2], [5, 4]], [[3, 2]], [[4, 2]]]
    assert set(get_legend_labels(ax)) == {"rows", "$x^$", "held step", "skipped step"}
    ax.figure.savefig(io.BytesIO())


@pytest.mark.parametrize("draw", [plot.loss, plot.step_size, plot.step_sizes])
@pytest.mark.parametrize("container", [list, tuple, collections.deque])
def test_any_sequence_of_rows_is_a_log_and_one_row_is_visible(draw, container, ax):
    (line,) = draw(container([{"loss": 2.0, "step_size": 2.0}]), ax).lines
    assert (line.get_xydata().tolist(), line.get_marker()) == ([[1, 2]], "o")


LONGER, SHORTER = (f"the training loss asks for {x} steps" for x in ("longer", "shorter"))


def get_highlighted_steps(line):
    return line.get_xdata()[np.isfinite(line.get_ydata())].tolist()


def test_spans_of_a_saturated_signal_are_highlighted_on_their_run(ax):
    signal = [0, -0.5, -0.6, -1, 0.5, np.nan, 0, 0.51, 0]
    log = {"step": np.arange(10, 100, 10), "step_size": np.arange(1, 10), "signal": signal}
    plot.step_size({"auto": log, "adam": {"step_size": [1, 1]}}, ax)
    _, longer, shorter, _ = ax.lines
    assert get_highlighted_steps(longer) == [20, 30, 40]
    assert get_highlighted_steps(shorter) == [70, 80]
    assert shorter.get_ydata()[6:8].tolist() == [7, 8]
    assert get_legend_labels(ax) == ["auto", "adam", LONGER, SHORTER]
    colors = [handle.get_color() for handle in ax.get_legend().legend_handles[2:]]
    assert colors == [longer.get_color(), shorter.get_color()]


def test_a_signal_near_zero_is_not_highlighted(ax):
    plot.step_size({"step_size": [1, 2, 3], "signal": [-0.5, 0, 0.5]}, ax)
    assert len(ax.lines) == 1
    assert ax.get_legend() is None


def test_the_highlight_of_a_long_run_is_downsampled(ax):
    steps = np.arange(1, 1_000_001)
    plot.step_size({"step_size": steps**-0.5, "signal": -1.0 * (steps > 600_000)}, ax)
    highlighted = get_highlighted_steps(ax.lines[1])
    assert (highlighted[0], highlighted[-1]) == (600_000, 1_000_000)
    assert len(highlighted) < 5000


def test_weight_decay_draws_own_decay(ax):
    log = [{"own_decay": decay, "step_size": 1.0, "signal": 1.0} for decay in (0.1, 0.4)]
    assert plot.weight_decay(log, ax) is ax
    assert [line.get_xydata().tolist() for line in ax.lines] == [[[1, 0.1], [2, 0.4]]]
    assert (ax.get_ylabel(), ax.get_yscale()) == ("weight decay", "log")
    ax.clear()
    assert plot.weight_decay({"own_decay": [0, 0]}, ax).get_yscale() == "linear"
    with pytest.raises(ValueError, match=r"'pq' has no 'own_decay'.*Only `auto` adapts"):
        plot.weight_decay({"auto": log, "pq": {"step_size": [1.0]}}, ax)


def test_a_performance_profile_shows_the_fraction_of_tasks_that_reach_each_ratio(ax):
    (line,) = plot.profile({"a": [0.5, 1, 2, 8], "empty": []}, ax).lines[:-1]
    assert np.interp([0.2, 0.7, 1.5, 8], *line.get_data()).tolist() == [1, 0.75, 0.5, 0.25]


def test_a_diverged_run_does_not_flatten_the_others(ax):
    good, bad = [2.0, 1.0, 0.5, 0.4, 0.3], [2.0, 1.0, 1e30, np.inf, np.nan]
    plot.loss({"good": {"loss": good}, "bad": {"loss": bad}}, ax)
    assert ax.get_ylim() == pytest.approx((0.3 / 1.5, 3 * 2.0))
    ax.clear()
    runs = {"good": {"step_size": good}, "bad": {"step_size": [0.1, -0.1, 0.1, 1e30, np.nan]}}
    assert plot.step_size(runs, ax).get_yscale() == "log"
    assert ax.get_ylim() == pytest.approx((0.1 / 1.5, 1e3 * 0.4))  # of the good lower quartile


def test_a_long_run_is_downsampled_and_keeps_its_extremes(ax):
    values = np.ones(1_000_003)
    values[[123_457, -1, 500_000]] = 9.0, 0.1, np.nan
    shown = plot.step_size({"step_size": values}, ax).lines[0].get_xydata()
    assert len(shown) < 5000
    assert [123_458, 9.0] in shown.tolist()
    assert shown[-1].tolist() == [1_000_003, 0.1]


@pytest.mark.parametrize("log", [[], {}, [{"step_size": 1}], {"a": {"step_size": [1]}}, [1.0]])
def test_a_log_without_the_column_is_an_error(log, ax):
    with pytest.raises(ValueError, match="has no 'loss'"):
        plot.loss(log, ax)


def test_nearly_equal_step_sizes_share_a_line(ax):
    columns = {"$k^$": [1e-5, 2e-5], "a/b": [1, 2], "a/w": [1.01, 2], "c": [1, 3], "step": [5, 9]}
    rows = [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
    for log in (columns, rows):
        ax.clear()
        assert plot.step_sizes(log, ax).get_yscale() == "log"
        assert get_legend_labels(ax) == ["a/b and 1 more", "$k^$", "c"]
        assert [list(line.get_ydata()) for line in ax.lines] == [[1, 2], [1e-5, 2e-5], [1, 3]]
        assert list(ax.lines[0].get_xdata()) == [5, 9]
    ax.figure.savefig(io.BytesIO())


def test_of_many_step_sizes_the_furthest_from_the_largest_group_are_named(ax):
    plot.step_sizes({f"p{i}": [0, 2.0**i, np.inf] for i in [*range(-3, 11), 0.0]}, ax)
    assert get_legend_labels(ax) == [
        "p0 and 1 more",
        *(f"p{i}" for i in (10, 9, 8, 7, 6, 5, 4, -3, 3)),
        "others",
    ]
    assert len(ax.lines) == 14


def test_the_step_sizes_of_a_run_can_be_plotted(ax):
    tx = stepadapt.adapt(optax.sgd(1.0), scale_by_leaf_signs(0.1))
    params = {"turning": jnp.ones(2), "layer": {"straight": jnp.ones(2)}}
    state, update, log = tx.init(params), jax.jit(tx.update), []
    for t in range(3):
        _, state = update(params | {"turning": (-1.0) ** t * params["turning"]}, state)
        log.append(stepadapt.step_sizes(state, params))
    drawn = [line.get_ydata() for line in plot.step_sizes(log, ax).lines]
    assert get_legend_labels(ax) == ["layer/straight", "turning"]
    np.testing.assert_allclose(drawn, 0.1 * np.exp(np.outer([0.05, -0.05], range(3))), rtol=1e-5)


@pytest.mark.parametrize("log", [[], {}, [0.1], {"step": [1]}, {"w": 0.1}])
def test_a_log_without_step_sizes_over_time_is_an_error(log, ax):
    with pytest.raises(ValueError, match="each step"):
        plot.step_sizes(log, ax)


def test_the_fitted_model_marks_its_proximal_point(ax):
    line = models.Line(1.0, -2.0, -1.0, 0.0, -1.5)
    plot.fitted_model(models.Quadratic(), line, 1.0, ax, lambda a: a * a / 2 - 2 * a)
    loss, model, *_, point = ax.lines
    np.testing.assert_allclose(model.get_ydata(), loss.get_ydata(), atol=1e-5)
    assert point.get_xdata() == pytest.approx(1.5)
    ax.clear()
    plot.fitted_model(models.Quadratic(), line._replace(slope=-3.0), 1.0, ax)
    assert get_legend_labels(ax) == ["model (not usable)", "last step size"]


def test_a_sensitivity_map_crosses_out_diverged_cells(ax):
    plot.sensitivity([[1.0, np.nan, 2.0], [1e30, 3.0, np.inf]], [0.1, 1], [1, 2, 3], ax)
    assert ax.lines[0].get_xydata().tolist() == [[1, 0], [2, 1]]
    assert ax.images[0].get_clim() == (1, 100)
    with pytest.raises(ValueError, match=r"shape \(1, 1\)"):
        plot.sensitivity([[1.0]], [0.1, 1], [1], ax)


def test_ratios_have_a_row_for_each_workload_and_a_dot_for_each_value():
    means = {"a": {"game": 2.0}, "$b$": {"scratch": 0.5, "game": 1.0}}
    ax = plot.ratios(means, plot.new_figure(6, 4).subplots())
    assert [label.get_text() for label in ax.get_yticklabels()] == ["scratch", "game"]
    dots = [(list(line.get_xdata()), list(line.get_ydata().round())) for line in ax.lines[:2]]
    assert dots == [([2.0], [1]), ([0.5, 1.0], [0, 1])]
    assert not any(text.get_parse_math() for text in ax.get_legend().get_texts())
