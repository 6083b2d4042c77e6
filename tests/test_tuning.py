import math
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import stepadapt
from stepadapt import plot


def run_search(metric, **options):
    """Tunes a metric that is a function of `log2(boldness)`."""
    return stepadapt.tune_step_size(lambda b: metric(math.log2(b)), verbose=False, **options)


def get_exponents(result):
    return [round(math.log2(trial.boldness), 6) for trial in result.trials]


def test_four_trials_find_any_optimum_from_one_32nd_to_8():
    for optimum in np.linspace(-5, 3, 81):
        result = run_search(lambda x, optimum=optimum: (x - optimum) ** 2)
        assert get_exponents(result)[:2] == [0, -3]
        assert len(set(get_exponents(result))) == 4
        assert abs(math.log2(result.boldness) - optimum) <= 1


@pytest.mark.parametrize("optimum", [-5, -4, -1.5, -1, 0, 0.5, 3])
@pytest.mark.parametrize(("scale", "offset"), [(1, 0), (1e-9, 0), (1e9, -1e12), (-1, 0), (-3, 50)])
def test_the_result_is_independent_of_the_metrics_units(optimum, scale, offset):
    result = run_search(lambda x: scale * (x - optimum - 0.01) ** 2 + offset, maximize=scale < 0)
    assert result.boldness == pytest.approx(2**optimum)
    assert result.metric == pytest.approx(scale * 1e-4 + offset, rel=1e-3)


def test_a_convex_monotonic_metric_is_followed_to_8():
    assert run_search(lambda x: 2**-x).boldness == 8


@pytest.mark.parametrize("maximize", [False, True])
@pytest.mark.parametrize("failure", [math.nan, math.inf, -math.inf, 1e30, sys.float_info.max])
@pytest.mark.parametrize(("optimum", "threshold"), [(-5, -4), (-4, -1), (-1.5, 1)])
def test_a_diverged_trial_ranks_last(failure, optimum, threshold, maximize):
    sign = -1 if maximize else 1
    result = run_search(
        lambda x: sign * (failure if x > threshold else (x - optimum) ** 2),
        maximize=maximize,
        max_trials=5,
    )
    assert result.boldness == pytest.approx(2**optimum)


def test_a_flat_metric_explores_both_sides_and_keeps_the_default():
    result = run_search(lambda x: 0.1)
    assert get_exponents(result) == [0, -3, 1.5, -5]
    assert (result.boldness, result.metric) == (1, 0.1)


def test_without_a_finite_metric_the_step_size_decreases_and_no_trial_is_best():
    result = run_search(lambda x: math.nan)
    assert get_exponents(result) == [0, -3, -5, -7]
    assert math.isnan(result.metric)
    assert "best" not in str(result)


def test_noise_never_repeats_a_trial_or_loses_to_the_default():
    rng = np.random.default_rng(0)
    values = [math.nan, -math.inf, 1e308, -1e308, 0.0, 0.0, 1e-320, *rng.normal(size=8)]
    for _ in range(200):
        result = run_search(lambda x: float(rng.choice(values)), max_trials=8)
        assert len(set(get_exponents(result))) == len(result.trials) >= 4
        finite = [trial.metric for trial in result.trials if math.isfinite(trial.metric)]
        assert not finite or result.metric == min(finite)


def test_a_large_budget_ends_at_convergence_or_at_the_range_limit():
    result = run_search(lambda x: abs(x + 2), max_trials=1000)
    assert result.boldness == 0.25
    assert len(result.trials) < 10
    assert min(get_exponents(run_search(lambda x: x, max_trials=1000))) == -19


@pytest.mark.parametrize("error_type", [KeyboardInterrupt, MemoryError])
@pytest.mark.parametrize("finished_count", [0, 2])
def test_an_exception_carries_the_finished_trials(error_type, finished_count):
    metrics = [0.75, 0.5][:finished_count]

    def train(boldness):
        if not metrics:
            raise error_type
        return metrics.pop(0)

    with pytest.raises(error_type) as caught:
        stepadapt.tune_step_size(train)
    result = caught.value.partial_result
    assert result.trials == ((1, 0.75), (0.125, 0.5))[:finished_count]
    assert str(result) in caught.value.__notes__[0]


def test_a_jitted_train_compiles_once():
    traces = []

    @jax.jit
    def train(boldness):
        traces.append(boldness)
        tx, x = optax.sgd(0.25 * boldness), jnp.ones(2)
        return jnp.sum((x + tx.update(x, tx.init(x))[0]) ** 2)

    assert stepadapt.tune_step_size(train).boldness == pytest.approx(8**0.5)
    assert len(traces) == 1


def test_progress_goes_to_standard_error_unless_disabled(capsys):
    stepadapt.tune_step_size(lambda boldness: 0.5, max_trials=1)
    expected = "Trial 1/1: training with boldness 1\nTrial 1/1: metric 0.5 (best 0.5)\n"
    assert capsys.readouterr() == ("", expected)
    stepadapt.tune_step_size(lambda boldness: 0.5, verbose=False)
    assert capsys.readouterr() == ("", "")


@pytest.mark.parametrize("metric", [None, {"loss": 1.0}, np.ones(3), (1.0, "params")])
def test_a_non_scalar_metric_is_an_error(metric):
    with pytest.raises(TypeError, match="must return one scalar metric"):
        run_search(lambda x: metric)


@pytest.mark.parametrize("max_trials", [0, 2.5, None])
def test_an_invalid_trial_count_is_an_error(max_trials):
    with pytest.raises(ValueError, match="max_trials must be"):
        run_search(abs, max_trials=max_trials)


def test_the_plot_shows_the_trials_and_the_fitted_model():
    result = run_search(lambda x: math.nan if x > 1 else 5 - (x + 1.5) ** 2, maximize=True)
    trials, best, model, failed = result.plot(plot.new_figure(5, 4).subplots()).lines
    assert list(trials.get_xdata()) == [1, 0.125, 2**-1.5]
    np.testing.assert_allclose(best.get_xydata(), [[2**-1.5, 5]])
    x, y = model.get_data()
    np.testing.assert_allclose(y, 5 - (np.log2(x) + 1.5) ** 2, rtol=1e-5)
    assert list(failed.get_xdata()) == [2**1.5]


@pytest.mark.parametrize("failure", [math.nan, 1e30])
def test_a_diverged_trial_does_not_set_the_plots_range(failure):
    result = run_search(lambda x: failure if x > -1 else 1 + (x + 3) ** 2)
    assert result.plot(plot.new_figure(5, 4).subplots()).get_ylim()[1] < 10
