import csv
import dataclasses
import errno
import json
import math
import pathlib
import sys

import numpy as np
import optax
import pytest

import stepadapt
from stepadapt import bench
from stepadapt.bench import candidates, cli, fit, tasks, tune
from stepadapt.bench.scoring import fingerprints
from stepadapt.bench.scoring.results import Measurement, Result, read_results
from stepadapt.bench.train import SHARES, Trainer, steps_at

TASK = "noisy-quadratic"


def run_benchmark(optimizers, out, tasks=TASK, **options):
    options = {"seeds": 2, "processes": 1, "progress": False} | options
    return bench.score(optimizers, tasks, out=out, **options)


def test_the_measure_checks_out(tmp_path):
    report = run_benchmark({"checks": "checks", "still": optax.sgd(0.0)}, tmp_path, seeds=3)
    found = {result.optimizer: report.step_ratio(result) for result in report.results}
    assert found["tuned-adam"] == pytest.approx(1, abs=0.2)
    assert found["tuned-adam/8"] < 0.6 > found["tuned-adam*8"]
    assert found["tuned-adam*1e9"] == pytest.approx(1 / 8)
    assert report.get_outcomes("tuned-adam") == {TASK: "tie"}
    assert report.get_outcomes("tuned-adam/8") == {TASK: "loss"}
    assert report.losses_to_habit("tuned-adam") == []
    assert report.losses_to_habit("still") == [TASK]


def test_tuning_reproduces_the_shipped_baseline(tmp_path, monkeypatch):
    shipped = tune.read_baselines(TASK, tune.SHIPPED)
    monkeypatch.setattr(tune, "SHIPPED", tmp_path / "nothing")
    assert cli.main(f"bench --tune adam --tasks {TASK} --out {tmp_path}".split()) == 0
    tuned = tune.read_baselines(TASK, tmp_path / "baselines")
    assert set(tuned) == {"adam", tune.TRAINING, tune.DEFAULT_ADAM}
    for baseline, budgets in tuned.items():
        for ours, theirs in zip(budgets, shipped[baseline], strict=True):
            assert ours.settings == theirs.settings
            assert ours.held_out == pytest.approx(theirs.held_out, rel=1e-3)
    recorded, bound = (tune.compute_search_cost(TASK, "adam", x["adam"]) for x in (tuned, shipped))
    assert (recorded.is_lower_bound, bound.is_lower_bound) == (False, True)
    assert bound.full_run_count <= recorded.full_run_count < 2 * bound.full_run_count
    assert bound.shorter_run_count <= recorded.shorter_run_count


@pytest.mark.parametrize("name", tasks.GROUPS["small"])
def test_shipped_baselines_are_for_the_present_recipe(name):
    known, spec = tune.read_baselines(name, tune.SHIPPED), tasks.spec(name)
    assert {tune.DEFAULT_ADAM, "adam", "muon", "soap"} <= set(known)
    assert "momentum" in known or spec.workload != "scratch"
    assert known[tune.DEFAULT_ADAM][-1].best_held_out or spec.workload != "game"
    for baseline in set(known) - {tune.DEFAULT_ADAM}:
        steps = [steps_at(2.0**each, spec.steps) for each in tune.plan(name, baseline).doublings]
        assert [budget.steps for budget in known[baseline]] == steps
        assert all(len(budget.held_out) == spec.seeds for budget in known[baseline])


def test_renaming_a_builder_keeps_its_baselines_and_changing_an_option_does_not(monkeypatch):
    spec = tasks.spec(TASK)
    monkeypatch.setitem(tasks.SPECS, TASK, dataclasses.replace(spec, builder=make_result))
    assert "adam" in tune.read_baselines(TASK, tune.SHIPPED)
    monkeypatch.setitem(tasks.SPECS, TASK, dataclasses.replace(spec, options={"batch_size": 1}))
    assert tune.read_baselines(TASK, tune.SHIPPED) == {}


def test_an_interrupted_benchmark_resumes_and_a_changed_optimizer_reruns(tmp_path, monkeypatch):
    seeds, run = [], Trainer.run

    def counted(self, seed, *args, **settings):
        seeds.append(seed)
        if len(seeds) == 3:
            raise KeyboardInterrupt
        return run(self, seed, *args, **settings)

    monkeypatch.setattr(Trainer, "run", counted)
    with pytest.raises(KeyboardInterrupt):
        run_benchmark({"mine": optax.adam(0.01)}, tmp_path)
    first = run_benchmark({"mine": optax.adam(0.01)}, tmp_path)
    assert seeds == [1, 1, 2, 2]  # tuned Adam for the clock, then ours: only the lost run repeats
    changed = run_benchmark({"mine": optax.adam(0.02)}, tmp_path)
    assert seeds[4:] == [1, 2]
    assert changed.results[0].get_measurement().losses != first.results[0].get_measurement().losses


def test_a_users_factory_from_the_command_line_on_two_processes(tmp_path, monkeypatch, capsys):
    source = "import optax\ndef make(total_steps):\n    return optax.adam(100 / total_steps)\n"
    (tmp_path / "my_rule.py").write_text(source)
    monkeypatch.chdir(tmp_path)
    command = f"bench --optimizers my_rule:make --tasks {TASK},scalar --seeds 1 --processes 2"
    assert cli.main(command.split()) == 0
    printed = capsys.readouterr()
    assert "my_rule:make" in printed.out
    assert "s left" in printed.err
    out = tmp_path / "stepadapt-results"
    rows = json.loads(next(out.glob("scores/*")).read_text())
    assert [row["task"] for row in rows] == [TASK, "scalar"]
    assert (out / "profile-development.png").read_bytes().startswith(b"\x89PNG")
    assert not list(out.rglob("*.partial"))
    assert cli.main(["bench", "--report"]) == 0
    note = "As last scored, and not checked against their current code: my_rule:make.\n\n"
    assert capsys.readouterr().out == printed.out.replace("Wrote", f"{note}Wrote")


def test_a_factory_is_given_its_baselines_weight_decay(tmp_path, monkeypatch):
    known, given = tune.read_baselines(TASK, tune.SHIPPED), []
    decayed = [x._replace(settings=x.settings | {"weight_decay": 0.1}) for x in known["muon"]]
    monkeypatch.setattr(tune, "known_baselines", lambda *_: known | {"muon": decayed})

    def factory(weight_decay):
        given.append(weight_decay)
        return optax.sgd(0.1)

    (result,) = run_benchmark({"mine": factory}, tmp_path, seeds=1, baseline="muon").results
    assert given[-1] == result.get_measurement().settings["weight_decay"] == 0.1


@pytest.mark.filterwarnings("ignore:Glyph")
def test_labels_stay_text_and_long_ones_are_saved(tmp_path):
    labels = ["=<b>a|b</b> ~~x~~ $x^$ ../*", "优化器" * 12]
    report = run_benchmark(dict.fromkeys(labels, optax.sgd(0.1)), tmp_path, seeds=1)
    text = report.save(tmp_path).read_text(encoding="utf-8")
    assert not any(markup in text for markup in ("<b>", "a|b", "~~x~~", "$x^$"))
    assert {result.optimizer for result in bench.Report.load(tmp_path).results} == set(labels)
    assert labels[0] in [x.get_text() for x in report.plot().axes[0].get_legend().get_texts()]
    with (tmp_path / "scores.csv").open(encoding="utf-8") as file:
        assert {f"'{labels[0]}", labels[1]} <= {row["optimizer"] for row in csv.DictReader(file)}


@pytest.mark.parametrize("command", ["compare --task", "bench --processes 1 --tasks"])
def test_a_full_disk_gives_one_error_and_no_partial_file(command, tmp_path, monkeypatch, capsys):
    def fill(path, content):
        path.touch()
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(pathlib.Path, "write_bytes", fill)
    assert cli.main(f"{command} scalar --optimizers adam --out {tmp_path}".split()) == 2
    assert "No space left on device" in capsys.readouterr().err.splitlines()[-1]
    assert not [path for path in tmp_path.rglob("*") if path.is_file()]


def test_tasks_that_need_a_missing_gymnax_are_named_as_left_out(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "gymnax", None)
    report = run_benchmark("adam", tmp_path, ["scalar", "dqn"], seeds=1)
    assert list(report.ratios("adam")) == ["scalar"]
    for text in str(report), bench.Report.load(tmp_path).save(tmp_path).read_text("utf-8"):
        assert "Left out, since Gymnax is not installed: dqn." in text


def test_scores_of_another_recipe_are_not_reported(tmp_path):
    (tmp_path / "scores").mkdir()
    rows = [{"optimizer": "auto", "task": name, "losses": [0.1]} for name in (TASK, "gone")]
    (tmp_path / "scores" / "auto.json").write_text(json.dumps(rows))
    with pytest.raises(ValueError, match="no current scores"):
        bench.Report.load(tmp_path)


def test_scores_of_a_changed_optimizer_are_not_reported(tmp_path, monkeypatch):
    run_benchmark({"adam": "adam", "renamed": "hd"}, tmp_path, [TASK, "scalar"], seeds=1)
    assert len(bench.Report.load(tmp_path).results) == 4
    monkeypatch.setitem(candidates.NAMED, "hd", candidates.Candidate(lambda: optax.sgd(0.01)))
    report = bench.Report.load(tmp_path)
    assert {result.optimizer for result in report.results} == {"adam"}
    assert "has changed: renamed.json" in str(report)
    run_benchmark({"renamed": "hd"}, tmp_path, "scalar", seeds=1)
    assert [result.task for result in read_results(tmp_path / "scores/renamed.json")] == ["scalar"]


def test_an_optimizer_tied_to_its_tasks_parameter_tree_is_scored(tmp_path):
    tx = optax.GradientTransformation(lambda x: (), lambda grads, state, _: (-0.01 * grads, state))
    (result,) = run_benchmark({"mine": tx}, tmp_path, "scalar", seeds=1).results
    assert result.optimizer_fingerprint == ""
    assert math.isfinite(result.get_measurement().losses[0])


@pytest.fixture
def mock_auto(monkeypatch):
    """Replaces the rows' factory with Adam, and the observer with a reset of its state."""

    def build_adam(boldness):
        return optax.adam(0.01 * boldness)

    for name in ("auto", "auto-validation", "auto-tuned", "auto-random-search"):
        candidate = dataclasses.replace(candidates.NAMED[name], factory=build_adam)
        monkeypatch.setitem(candidates.NAMED, name, candidate)
    monkeypatch.setattr(
        stepadapt, "observe_validation", lambda x, *_: optax.tree.zeros_like(x), raising=False
    )


def test_the_fingerprint_covers_the_observer_and_the_search(mock_auto, monkeypatch):
    def compute_fingerprints():
        names = "auto", "auto-validation", "auto-tuned", "auto-random-search"
        return [fingerprints.compute_optimizer_fingerprint(candidates.NAMED[x]) for x in names]

    before = compute_fingerprints()
    assert len(set(before)) == 4
    monkeypatch.setattr(stepadapt, "observe_validation", lambda state, *_: state)
    monkeypatch.setattr(stepadapt, "tune_step_size", lambda train, **_: train(1.0))
    unchanged = [old == new for old, new in zip(before, compute_fingerprints(), strict=True)]
    assert unchanged == [True, False, False, True]


def test_the_fingerprint_of_auto_covers_a_tree_without_matrices(monkeypatch):
    def compute_fingerprint(matrix_free_rate):
        def update(grads, state, params):
            rate = 1.0 if "dense" in params else matrix_free_rate
            return optax.tree.scale(-rate, grads), state

        tx = optax.GradientTransformation(lambda params: (), update)
        monkeypatch.setattr(stepadapt, "auto", lambda: tx)
        return fingerprints.compute_optimizer_fingerprint(candidates.Candidate(stepadapt.auto))

    assert compute_fingerprint(2.0) == compute_fingerprint(2.0) != compute_fingerprint(3.0)


@pytest.mark.parametrize(("name", "has_splits"), [("digits", True), ("scalar", False)])
def test_the_rows_of_auto_share_their_runs(name, has_splits, mock_auto, tmp_path, monkeypatch):
    calls, run = [], Trainer.run

    def record_run(self, seed, *args, **settings):
        calls.append((self, seed, settings.get("boldness"), run(self, seed, *args, **settings)))
        return calls[-1][-1]

    monkeypatch.setattr(Trainer, "run", record_run)
    labels = ["auto", "auto-validation", "auto-tuned", "auto-random-search"]
    report = run_benchmark(labels, tmp_path, name)
    plain, validated, *searched = (result.get_measurement() for result in report.results)
    assert len({call[0] for call in calls}) == 2 + has_splits  # with tuned Adam's timing run
    assert len({call[:3] for call in calls}) == len(calls)
    assert [result.is_plain_run for result in report.results] == [
        False,
        not has_splits,
        False,
        False,
    ]
    assert (validated == plain) == (not has_splits) == ("°" in str(report.validation()))

    runs = {(seed, x): run for trainer, seed, x, run in calls if trainer is calls[1][0]}
    trials = [(x, run) for (seed, x), run in runs.items() if seed == 1]
    assert trials[0][0] == 1
    assert all(1 / 32 <= boldness <= 8 for boldness, _ in trials)
    for measurement, own_trials in zip(searched, (trials[:4], trials[4:]), strict=True):
        best, _ = min(own_trials, key=lambda trial: trial[1].measure("selection"))
        assert (measurement.settings, measurement.search_run_count) == ({"boldness": best}, 4)
        seeds = (1, 2) if has_splits else (2, 3)
        expected = [runs[seed, best].measure("held_out") for seed in seeds]
        assert measurement.held_out == pytest.approx(expected)
        assert measurement.seconds == pytest.approx(sum(x.seconds for _, x in own_trials), abs=1e-5)
    assert report.tabulate_searches().rows[0][1:3] == ["≤0.29", "≤0.21"]


def test_a_loss_to_default_adam_is_repeated_on_fresh_seeds(tmp_path):
    optimizers = {"still": optax.sgd(0.0), "tuned": "tuned-adam"}
    still, tuned = run_benchmark(optimizers, tmp_path, confirm=True).results
    assert not tuned.confirmation
    values, reference = still.confirmation
    shipped = tune.read_baselines(TASK, tune.SHIPPED)[tune.DEFAULT_ADAM][-1].held_out
    assert len(values) == len(reference) == 5
    assert not set(reference) & set(shipped)
    assert not set(values) & set(still.get_measurement().held_out)
    assert ["still", f"{TASK} (confirmed)"] in bench.Report.load(tmp_path).habit().rows
    refuted = still._replace(confirmation=[reference, reference])
    assert bench.Report([refuted], tmp_path).habit().rows == [["still", f"{TASK} (not confirmed)"]]


def make_result(label, name, value, baseline="adam", **fields):
    """Returns a result that took 1 s and 3 s to compile, where tuned Adam took 2 s and 1 s."""
    steps = tasks.spec(name).steps
    measurements = [
        Measurement(steps_at(x, steps), [value], [value], x, 3, {}, {}, **fields) for x in SHARES
    ]
    return Result(label, name, baseline, measurements, 2.0, 1.0)


def test_a_cap_is_a_bound_and_never_an_interval(tmp_path):
    report = bench.Report([make_result("best", name, -1.0) for name in (TASK, "gru")], tmp_path)
    assert report.tabulate_speedups().rows[0] == ["best", "≥4.00", "–", "2 of 2", "4.00", "4.00"]
    assert report.summary().rows[0] == ["best", "1", "2/0/0", "2/0/0", "0", "0 of 2"]
    assert ["tuned Adam", "≥14 + 23 shorter", "0/2/0"] in [row[:3] for row in report.summary().rows]


def test_seconds_against_one_tuned_run_and_the_whole_search(tmp_path):
    (row,) = bench.Report([make_result("mine", TASK, -1.0)], tmp_path).timing().rows
    # At a speed-up of 4, Adam needs 4 × 2 s for a run, and 19.125 times that for its search.
    assert row == ["mine", "1.00", "3.0", "8.00", "2.25", "153.00", "38.50"]


@pytest.mark.parametrize(("name", "better"), [("resnet", "soap"), ("resmlp-deep", "muon")])
def test_the_better_of_muon_and_soap_is_selected_for_each_task(name, better, tmp_path):
    budgets = tune.read_baselines(name, tune.SHIPPED)[better]
    value = np.mean(tune.at_steps(budgets, tasks.spec(name).steps).held_out)
    report = bench.Report([result := make_result("mine", name, value)], tmp_path)
    other = {"soap": "muon", "muon": "soap"}[better]
    assert report.get_outcomes("mine", "muon-or-soap") == {name: "tie"}
    assert report.step_ratio(result, "muon-or-soap") == report.step_ratio(result, better)
    assert report.step_ratio(result, better) < report.step_ratio(result, other)


def test_a_rule_is_also_compared_with_its_own_direction(tmp_path):
    results = [make_result("hd", TASK, -1.0, "momentum"), make_result("hd", "gru", 9, "momentum")]
    report = bench.Report([*results, make_result("auto", TASK, 1.0)], tmp_path)
    assert report.against_tuned().rows == [["hd", "tuned momentum", "1/0/1", "0.50"]]


def test_a_gan_is_compared_at_its_best_checkpoint(tmp_path):
    report = bench.Report([make_result("mine", "gan-ring", 9, best_held_out=[0.01])], tmp_path)
    assert report.losses_to_habit("mine") == ["gan-ring"]
    assert report.tabulate_best_checkpoints().rows[0][:3] == ["gan-ring", "0.01000 +", "–"]


def test_no_table_is_wider_than_seven_columns_and_the_file_has_the_rest(tmp_path):
    results = [make_result(f"rule {i}", TASK, 10.0**-i) for i in range(12)]
    lines = bench.Report(results, tmp_path).save(tmp_path).read_text("utf-8").splitlines()
    assert max(line.count("|") - 1 for line in lines) == 7
    with (tmp_path / "scores.csv").open(encoding="utf-8") as file:
        rows = [row for row in csv.DictReader(file) if row["optimizer"].startswith("rule")]
    assert len(rows) == 12 * len(SHARES)
    assert all(math.isfinite(float(row["speedup"])) for row in rows)


def test_list_prints_each_task_with_its_workload(capsys):
    assert cli.main(["bench", "--list"]) == 0
    listed = [line.split()[:2] for line in capsys.readouterr().out.splitlines()]
    assert listed == [[name, spec.workload] for name, spec in tasks.SPECS.items()]


def test_ablations_change_the_step_ratio_and_fitting_moves_the_constants(tmp_path):
    rows = {row[0]: row[1] for row in fit.ablate(TASK, tmp_path).rows}
    assert list(rows) == list(fit.ABLATIONS)
    assert rows["their pull towards the prior"] != rows["nothing"]
    assert rows["all weight decay"] == rows["nothing"]  # the task has no matrix to decay
    assert any(row[1] != row[3] for row in fit.fit(TASK, 1, tmp_path).rows)
