"""Baselines that are tuned at one length, as the test tasks' are, and the report on them."""

import csv
import dataclasses
import io
import math

import pytest

from stepadapt import bench
from stepadapt.bench import tasks, tune
from stepadapt.bench.scoring.results import Measurement, Result, save_results
from stepadapt.bench.train import SHARES, Run, steps_at

TASK = "diamonds"
STEPS = tasks.spec(TASK).steps
START = {"rate": 2.0**-8, "weight_decay": 0.1}


@pytest.mark.parametrize("weight_decay", [0.0, 0.1, 1.0])
@pytest.mark.parametrize("exponent", [-11, -8, -5])
def test_the_search_finds_a_nearby_minimum(exponent, weight_decay):
    def compute_metric(settings):
        rate_error = math.log2(settings["rate"]) - exponent
        return rate_error**2 + abs(settings["weight_decay"] - weight_decay)

    best, _ = tune.search_with_run_limit(compute_metric, START, 12)
    assert best == {"rate": 2.0**exponent, "weight_decay": weight_decay}


def test_the_search_stops_at_its_run_limit_with_the_best_run():
    rates = []

    def compute_metric(settings):
        rates.append(settings["rate"])
        return -settings["rate"]

    best, run_count = tune.search_with_run_limit(compute_metric, START, 12)
    assert run_count == len(rates) == len(set(rates)) == 12
    assert best["rate"] == max(rates)


def test_a_baseline_is_selected_by_its_best_checkpoint_and_measured_on_other_seeds(monkeypatch):
    def run(seed, steps, settings):
        """The last step prefers another rate than the early checkpoint, which is better."""
        exponent = math.log2(settings["rate"])
        early = {"loss": 0.5, "selection": (exponent + 7) ** 2, "held_out": seed}
        last = {"loss": 0.1, "selection": 100 + (exponent + 9) ** 2, "held_out": -1.0}
        return Run(seed, steps, 1.0, last, 8.0, 1.0, {}, [early | {"steps": 1, "seconds": 1.0}])

    monkeypatch.setattr(tune, "baseline_runner", lambda *_: run)
    measurement = tune.tune_at_one_length(TASK, "adam", None, START["rate"])
    assert measurement.settings["rate"] == 2.0**-7
    assert measurement.held_out == [1, 2, 3]
    assert (measurement.steps, measurement.seconds, measurement.search_run_count) == (STEPS, 8, 6)


@pytest.mark.parametrize("name", tasks.GROUPS["test"])
def test_shipped_baselines_match_the_recipe_and_the_protocol(name):
    known = tune.read_baselines(name, tune.SHIPPED)
    assert set(known) == {"adam", "muon", tune.DEFAULT_ADAM}
    for (measurement,) in (known["adam"], known["muon"]):
        assert (measurement.steps, len(measurement.held_out)) == (tasks.spec(name).steps, 3)
        assert 5 <= measurement.search_run_count <= 12


def test_only_a_test_task_with_a_validation_split_stops_early():
    assert len(tune.get_baseline_shares(TASK)) == 8
    assert tune.get_baseline_shares("ppo-breakout") == tune.get_baseline_shares("digits") == ()


def test_a_test_task_is_tuned_scored_and_reported(tmp_path, monkeypatch):
    spec = dataclasses.replace(tasks.spec("scalar"), steps=40)
    monkeypatch.setitem(tasks.SPECS, "new", spec)
    monkeypatch.setitem(tasks.GROUPS, "test", {"new": spec})
    report = bench.score("adam", "test", out=tmp_path, processes=1, progress=False)
    (tuned,) = tune.known_baselines("new", tmp_path)["adam"]
    assert tuned.settings["rate"] > 4 * spec.default_adam.rate
    assert report.get_outcomes("adam") == {"new": "loss"}
    assert report.ratios("adam") == {}
    text = bench.Report.load(tmp_path).save(tmp_path).read_text("utf-8")
    assert "## Test tasks" in text
    assert "speed-up" not in text.lower()


def make_measurements(value, seconds, compile_seconds, shares=SHARES, **fields):
    return [
        Measurement(steps_at(x, STEPS), [value], [value], x * seconds, compile_seconds, {}, {})
        ._replace(**fields)
        for x in shares
    ]  # fmt: skip


@pytest.fixture
def report(tmp_path, monkeypatch):
    baselines = {
        "adam": make_measurements(2.0, 3, 1, [1.0], search_run_count=8),
        "muon": make_measurements(1.0, 5, 2, [1.0], search_run_count=6),
        tune.DEFAULT_ADAM: make_measurements(3.0, 3, 1),
    }
    monkeypatch.setattr(tune, "known_baselines", lambda *_: baselines)
    rows = {"mine": (1.5, 4, 6), "momo": (4.0, 2, 2), "prodigy": (1.5, 1, 1)}
    results = [Result(x, TASK, "adam", make_measurements(*y), 2.0, 1.0) for x, y in rows.items()]
    return bench.Report(results, tmp_path)


def test_outcomes_and_run_counts(report):
    summary = report.summary()
    assert summary.header[3] == "vs tuned Muon"
    rows = {row[0]: row[1:] for row in summary.rows}
    assert rows["mine"] == ["1", "1/0/0", "0/0/1", "0", "0 of 1"]
    assert rows["momo"] == ["1", "0/0/1", "0/0/1", "1", "0 of 1"]
    assert (rows["tuned Adam"][0], rows["tuned Muon"][0]) == ("8", "6")
    assert report.tabulate_peer_outcomes().rows == [
        ["prodigy", "0/1/0"],
        ["momo", "1/0/0"],
        ["best on each task", "0/1/0"],
    ]


def test_seconds_against_the_searches_and_the_peers(report):
    # On the scoring machine, Adam takes 2 s for each of 8 runs, and 1 s to compile.
    assert report.timing().rows[0] == ["mine", "4.00", "6.0", "0.50", "0.30", "4.00", "1.70"]
    assert report.tabulate_tuning_costs().rows == [
        ["tuned Adam", "8", "24", "25"],
        ["tuned Muon", "6", "30", "32"],
    ]
    assert report.tabulate_peer_seconds().rows[:2] == [
        ["prodigy", "4.00 (5.00)"],
        ["momo", "2.00 (2.50)"],
    ]


def test_a_partial_run_is_compared_only_with_default_adam(report):
    assert report.losses_to_habit("momo", 0.5) == [TASK]
    records = list(csv.DictReader(io.StringIO(report.csv())))
    assert [x["vs_adam"] for x in records if x["optimizer"] == "mine"] == ["", "", "", "win"]
    assert [x["share"] for x in records if x["optimizer"] == "tuned Adam"] == ["1"]


def test_scoring_another_version_on_a_development_task_keeps_the_test_scores(report, tmp_path):
    result = report.results[0]
    changed = result._replace(task="digits", optimizer_fingerprint="changed")
    save_results(tmp_path / "scores", [result, changed])
    assert {each.task for each in bench.Report.load(tmp_path).results} == {TASK, "digits"}
