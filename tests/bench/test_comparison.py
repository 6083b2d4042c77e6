import itertools
import json
import os
import subprocess
import sys

import equinox as eqx
import flax.linen as nn
import jax
import numpy as np
import optax
import pytest

from stepadapt import bench
from stepadapt.bench import candidates, cli, comparison, tables
from stepadapt.bench.train import Trainer

X = np.random.default_rng(0).normal(size=(256, 6)).astype(np.float32)
Y = (X[:, 0] + X[:, 1] > 0).astype(np.int32)
LOSS = optax.softmax_cross_entropy_with_integer_labels


def test_the_main_job(tmp_path, capsys):
    assert cli.main(["compare", "--out", str(tmp_path)]) == 0
    printed, saved = capsys.readouterr().out, json.loads((tmp_path / "digits.json").read_text())
    assert set(saved["rows"]) == set(comparison.DEFAULT_OPTIMIZERS)
    for label, row in saved["rows"].items():
        (run,) = row["runs"]
        assert f"\n{label} " in printed
        assert run["metrics"]["accuracy"] > 0.9
        assert f" {tables.number(run['metrics']['held_out'])} " in printed
        best = min([*run["stops"], run["metrics"]], key=lambda each: each["selection"])
        assert printed.split(f"\n{label} ")[1].split()[2] == tables.number(best["held_out"])
        assert min(run["curves"]["step_size"]) > 0
    final = {label: row["runs"][0]["metrics"]["loss"] for label, row in saved["rows"].items()}
    assert min(final, key=final.get).startswith("auto")
    assert (tmp_path / "digits.png").read_bytes().startswith(b"\x89PNG")


def test_several_seeds_show_their_spread_and_validation_curves():
    result = bench.compare("digits", {"adam": optax.adam(0.01)}, steps=64, seeds=3, progress=False)
    runs = result.rows["adam"].runs
    values = [run.metrics["held_out"] for run in runs]
    mean, deviation = map(float, result.table().rows[0][2].split(" ± "))
    assert (mean, deviation) == pytest.approx((np.mean(values), np.std(values, ddof=1)), rel=0.05)
    steps, curve = result.plot().axes[1].lines[0].get_data()
    assert list(steps) == list(range(4, 65, 4))
    assert curve[-1] == pytest.approx(result.rows["adam"].mean("selection"))


@pytest.mark.skipif(os.name != "posix", reason="needs signals")
def test_ctrl_c_stops_a_long_run(tmp_path):
    # The timer starts at the first compiled call. Uninterrupted, the run would take hours.
    program = """
import os, signal, sys, threading
from stepadapt.__main__ import main
from stepadapt.bench import train

signal.signal(signal.SIGINT, signal.default_int_handler)
run_steps = train.Trainer._run_steps

def run_and_interrupt(*args):
    threading.Timer(1, os.kill, (os.getpid(), signal.SIGINT)).start()
    return run_steps(*args)

train.Trainer._run_steps = run_and_interrupt
sys.exit(main())
"""
    arguments = ["compare", "--optimizers", "adam", "--steps", "100000000", "--out", tmp_path]
    command = [sys.executable, "-c", program, *arguments]
    assert subprocess.run(command, timeout=120, check=False).returncode == 130


def test_a_closed_pipe_gives_no_traceback():
    command = [sys.executable, "-m", "stepadapt", "bench", "--list", "--tasks", "variations-2000"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        assert process.stdout.readline().startswith(b"variation-0 ")
        process.stdout.close()
        assert process.stderr.read() == b""


@pytest.mark.parametrize("name", candidates.NAMED)
def test_every_named_optimizer_descends(name):
    (run,) = bench.compare("noisy-quadratic", name, steps=400, progress=False).rows[name].runs
    assert run.loss < 0.9 * run.initial_loss


def test_a_diverged_run_is_a_row_and_labels_stay_text(tmp_path):
    label = "_<i>$\\bad{$"
    result = bench.compare(
        "rosenbrock", {label: optax.sgd(1.0), "hd": "hd"}, seeds=2, progress=False
    )
    assert [(row[0], row[-1]) for row in result.table().rows] == [(label, "2 of 2"), ("hd", "no")]
    assert "<i>" not in result._repr_html_()
    assert "$\\bad{$" not in result._repr_html_()
    figure = result.plot()
    figure.savefig(tmp_path / "plot.png")
    assert figure.legends[0].get_texts()[0].get_text() == f"{label} (diverged)"
    result.save(tmp_path / "result.json")
    saved = json.loads((tmp_path / "result.json").read_text(), parse_constant=pytest.fail)
    assert saved["rows"][label]["runs"][0]["diverged"]


class Linen(nn.Module):
    @nn.compact
    def __call__(self, x, train):
        x = nn.BatchNorm(use_running_average=not train, momentum=0.9)(nn.Dense(16)(x))
        return nn.Dense(2)(nn.Dropout(0.1, deterministic=not train)(nn.relu(x)))


def nnx_model(nnx):
    rngs = nnx.Rngs(0)
    return nnx.Sequential(
        nnx.Linear(6, 16, rngs=rngs),
        nnx.BatchNorm(16, momentum=0.9, rngs=rngs),
        nnx.Dropout(0.1, rngs=rngs),
        nnx.Linear(16, 2, rngs=rngs),
    )


def create_equinox_model():
    first, second = jax.random.split(jax.random.key(0))
    normalization = eqx.nn.BatchNorm(16, "batch", momentum=0.9, mode="batch")
    layers = [eqx.nn.Linear(6, 16, key=first), normalization, eqx.nn.Dropout(0.1)]
    return eqx.nn.Sequential([*layers, eqx.nn.Linear(16, 2, key=second)])


def test_an_equinox_model_without_state_runs_the_default_rows_of_auto():
    model = eqx.nn.MLP(6, 2, 16, 1, key=jax.random.key(0))
    task = bench.Task.from_flax(
        model, LOSS, (X[:192], Y[:192]), validation=(X[192:], Y[192:]), steps=100
    )
    names = [name for name in comparison.DEFAULT_OPTIMIZERS if name.startswith(("auto", "adam-"))]
    result = bench.compare(task, names, progress=False)
    assert all(row.mean("accuracy") > 0.9 for row in result.rows.values())
    with pytest.raises(ValueError, match=r"stateful Sequential. Pass the \(model, state\) pair"):
        bench.Task.from_flax(create_equinox_model(), LOSS, (X, Y))


@pytest.mark.parametrize("api", ["linen", "nnx", "equinox"])
def test_a_users_model_with_dropout_batch_statistics_and_endless_batches(api, request):
    batches = itertools.cycle([(X[i : i + 32] + 5, Y[i : i + 32]) for i in range(0, 192, 32)])
    model, before = Linen(), []
    if api == "equinox":
        model = eqx.nn.make_with_state(create_equinox_model)()
    if api == "nnx":
        model = nnx_model(nnx := request.getfixturevalue("nnx"))
        before = jax.tree.leaves(jax.tree.map(np.array, nnx.state(model, nnx.Param)))
    task = bench.Task.from_flax(model, LOSS, batches, validation=(X[192:] + 5, Y[192:]), steps=200)
    result = bench.compare(task, ["auto", "expected-descent"], progress=False)
    assert all(row.mean("accuracy") > 0.9 for row in result.rows.values())
    if before:
        np.testing.assert_equal(
            jax.tree.leaves(jax.tree.map(np.array, nnx.state(model, nnx.Param))), before
        )


@pytest.mark.parametrize(
    ("batches", "message"),
    [
        ([], "batches is empty"),
        ([{"x": X, "y": Y}], "Batch 0 is a dict"),
        ([(X, Y), (X, Y[:5])], "Batch 1 .* same number of rows"),
    ],
)
def test_bad_batches(batches, message):
    with pytest.raises(ValueError, match=message):
        bench.Task.from_flax(nn.Dense(2), LOSS, batches)


@pytest.mark.parametrize("command", ["compare", "bench"])
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--task digts", "Unknown task 'digts'. Choose from: "),
        ("--optimizers auto adma", "Unknown optimizer 'adma'. Choose from: auto,"),
        ("--optimizers nowhere:make", "Cannot load the optimizer 'nowhere:make'"),
        ("--optimizers optax:adam", "needs `learning_rate`"),
        ("--seeds 0", "seeds must be a whole number, 1 or more, got 0"),
        ("--seeds 1000000", "seeds must be at most 1,000, got 1000000"),
        ("--out file/folder", "Cannot write to the folder 'file/folder'"),
    ],
)
def test_bad_input_gives_one_error_before_training(
    command, arguments, message, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(Trainer, "run", lambda *args, **settings: pytest.fail("it trained"))
    (tmp_path / "file").touch()
    assert cli.main([command, *arguments.split()]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("compare --steps 1000000000000", "steps must be at most 100,000,000"),
        ("compare --steps 100000000 --seeds 1000", "steps in all must be at most"),
        ("bench --tasks variations-1000000000", "variations-N must be at most 10,000"),
        ("bench --tasks variations-2000 --seeds 1000", "runs must be at most 1,000,000"),
        ("bench --tune adma", "Unknown baseline 'adma'"),
    ],
)
def test_absurd_sizes_are_refused_before_any_data_is_loaded(
    arguments, message, tmp_path, monkeypatch, capsys
):
    monkeypatch.setattr(bench.tasks, "build", lambda name: pytest.fail("it loaded data"))
    assert cli.main([*arguments.split(), "--out", str(tmp_path)]) == 2
    assert message in capsys.readouterr().err


def test_a_task_without_held_out_data_says_so_and_sweeps_on_the_training_loss():
    task = bench.Task.from_flax(nn.Dense(2), LOSS, (X, Y), steps=20)
    result = bench.compare(task, "adam-sweep", progress=False)
    assert result.table().rows[0][2] == "–"
    assert "none is held out" in str(result)
    assert result.rows["adam-sweep"].mean("loss") < 0.1


def test_the_sweep_chooses_on_the_selection_split():
    def evaluate(x, aux, data):
        return {"loss": (x - 1) ** 2, "selection": abs(x - 0.01), "held_out": abs(x - 0.1)}

    task = bench.Task(
        "x", lambda *_: (0.0, ()), lambda x, *_: ((x - 1) ** 2, ()), evaluate, steps=20
    )
    assert "(0.001)" in bench.compare(task, "adam-sweep", progress=False).rows["adam-sweep"].note
