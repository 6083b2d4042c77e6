import math

import pytest

from stepadapt.bench import tasks, tune
from stepadapt.bench.scoring import evaluation, statistics
from stepadapt.bench.scoring.results import Measurement


def make_curve(*results, spread=0.0):
    return {100 * 2**i: [x - spread, x, x + spread] for i, x in enumerate(results)}


HALVING = make_curve(8, 4, 2, 1, 0.5)


@pytest.mark.parametrize(
    ("result", "expected"),
    [
        (1, 1),
        (2, 0.5),
        (2**-0.5, 2**0.5),
        (0.01, 2),
        (50, 1 / 8),
        (math.inf, 1 / 8),
        (math.nan, 1 / 8),
    ],
)
def test_interpolates_in_log_steps_and_never_extrapolates(result, expected):
    assert statistics.compute_speedup([result], 800, HALVING, cap=2) == pytest.approx(expected)


def test_uses_the_running_minimum_and_takes_negative_results():
    assert statistics.interpolate_steps(3, make_curve(8, 3, 5, 1, 0.5)) == pytest.approx(200)
    assert statistics.interpolate_steps(-1.5, make_curve(2, 1, 0, -1, -2)) == pytest.approx(
        800 * 2**0.5
    )
    assert statistics.interpolate_steps(5, make_curve(math.nan, math.nan, 2, 1, 0.5)) == 400


def test_a_baseline_that_overfits_stops_at_its_best_budget():
    overfitting = make_curve(8, 2, 1, 3, 4)
    assert statistics.compute_speedup([2], 800, overfitting, cap=2) == pytest.approx(1 / 4)
    assert statistics.compute_speedup([0.9], 800, overfitting, cap=2) == 2


def test_a_diverged_seed_is_never_dropped():
    assert statistics.compute_speedup([1, math.inf, 1], 800, HALVING, cap=2) == pytest.approx(1 / 2)


@pytest.mark.parametrize(
    ("values", "reference", "expected"),
    [
        ([1.11] * 3, [0.9, 1, 1.1], "tie"),  # two standard errors are 0.115
        ([1.12] * 3, [0.9, 1, 1.1], "loss"),
        ([0.88] * 3, [0.9, 1, 1.1], "win"),
        ([1.06, 1.16, 1.26], [0.9, 1, 1.1], "tie"),  # with both spreads, 0.163
        ([1.07, 1.17, 1.27], [0.9, 1, 1.1], "loss"),
        ([1.009], [1, 1], "tie"),
        ([1.011], [1, 1], "loss"),
        ([0.989], [1], "win"),
        ([-0.9], [-1, -1], "loss"),
        ([-0.995], [-1, -1], "tie"),
        ([0.5, 0.5, math.nan], [0.9, 1, 1.1], "loss"),
        ([2, 2], [1, math.inf], "win"),
        ([2, math.nan], [1, math.inf], "loss"),
        ([math.nan], [math.nan], "tie"),
    ],
)
def test_a_tie_is_within_two_standard_errors_or_one_percent(values, reference, expected):
    assert statistics.compare_samples(values, reference) == expected


def test_the_interval_brackets_the_mean_over_workloads():
    low, high = statistics.compute_confidence_interval([0.5, 1, 2, 4])
    assert 0.5 < low < 2**0.5 < high < 4
    assert statistics.compute_confidence_interval([4] * 9, [1]) == pytest.approx((2, 2))


def test_a_workload_with_many_tasks_weighs_no_more():
    ratios = dict.fromkeys(tasks.expand("scratch"), 4.0) | {tasks.expand("game")[0]: 0.25}
    assert evaluation.average_over_workloads(ratios) == pytest.approx(1)


def make_measurement(steps, value):
    return Measurement(steps, [value], [value], 1.0, 1.0, {}, {})


def make_evaluator(name, plateau=0.0):
    """Returns an evaluator whose baselines reach `max(1 / steps, plateau)`, and the steps."""
    steps = tasks.spec(name).steps
    budgets = [math.ceil(steps * 2.0**each) for each in tune.plan(name, "adam").doublings]
    adam = [make_measurement(budget, max(1 / budget, plateau)) for budget in budgets]
    baselines = dict.fromkeys(["adam", tune.TRAINING, tune.DEFAULT_ADAM], adam)
    return evaluation.BaselineEvaluator(name, baselines), steps


@pytest.mark.parametrize("name", ["2c2d-mnist", "minilm-fine-tune"])
def test_a_large_tasks_speedup_is_capped_at_2(name):
    evaluator, steps = make_evaluator(name)
    result = evaluator.evaluate_measurement(make_measurement(steps, 1 / (1.5 * steps)))
    assert (result.speedup, result.is_capped) == (pytest.approx(1.5), False)
    result = evaluator.evaluate_measurement(make_measurement(steps, 0.0))
    assert (result.speedup, result.is_capped) == (2, True)


def test_there_is_no_speedup_where_tuned_adam_has_stopped_improving():
    evaluator, steps = make_evaluator("noisy-quadratic", plateau=1 / 1000)
    result = evaluator.evaluate_measurement(make_measurement(steps, 1 / 1001))
    assert (result.outcome, result.step_ratio, result.is_capped) == ("tie", 4, False)
    assert math.isnan(result.speedup)


def test_an_early_stop_is_compared_with_the_baselines_at_that_step():
    evaluator, steps = make_evaluator("noisy-quadratic")
    steps //= 8
    worse, better = (
        evaluator.evaluate_measurement(make_measurement(steps, x / steps)) for x in (4, 1 / 8)
    )
    assert worse[:2] == ("loss", "loss")
    assert worse[2:] == pytest.approx((0.25, 0.25, False, 0.25))
    assert better == ("win", "win", 4, 4, True, 4)


def test_an_early_stop_under_distribution_shift_has_no_speedup():
    evaluator, steps = make_evaluator("late-data")
    result = evaluator.evaluate_measurement(make_measurement(steps // 2, 1.0))
    assert math.isnan(result.speedup)
    assert result.default_adam_outcome == "loss"


def test_the_search_cost_uses_recorded_counts_or_else_the_lower_bound():
    budgets = make_evaluator("noisy-quadratic")[0].baselines["adam"]
    # 13, 6 and 4 runs at 1/8, 1/4 and 1/2 of the length, and 14 at the full length.
    assert tune.compute_search_cost("noisy-quadratic", "adam", budgets) == (14, 23, 19.125, True)
    recorded = [budget._replace(search_run_count=16) for budget in budgets]
    assert tune.compute_search_cost("noisy-quadratic", "adam", recorded) == (16, 48, 30, False)


@pytest.mark.parametrize("best", [-30, 0, 17])
def test_the_best_rate_is_never_at_the_edge_of_the_grid(best):
    tried = []

    def loss(exponent):
        tried.append(exponent)
        return abs(exponent - best)

    assert tune.best_exponent(loss, range(-4, 5, 2), margin=1) == best
    assert {best - 1, best + 1} <= set(tried)
    assert len(tried) == len(set(tried))


def test_the_search_finds_momentum_and_a_decay_whose_valley_is_at_higher_rates():
    def result(settings):
        exponent = math.log2(settings["rate"])
        valley = abs(exponent + 5) if settings["weight_decay"] else 1.5 + abs(exponent + 10)
        return valley + abs(settings["momentum"] - 0.8)

    start = {"rate": 2.0**-12, "weight_decay": 0.0, "momentum": 0.9}
    choices = {"weight_decay": [0.0, 0.1], "momentum": [0.8, 0.9, 0.95]}
    best = tune.search(result, start, choices, doubling=0, wide=True)
    assert best == {"rate": 2.0**-5, "weight_decay": 0.1, "momentum": 0.8}
