"""Each study's verdicts: from real training where they are stable, else from synthetic runs."""

import math
import re

import numpy as np
import pytest

from stepadapt.bench import cli, data, studies
from stepadapt.bench.studies import baydin, images, printed, quadratics, runner
from stepadapt.bench.train import Run


@pytest.fixture
def get_verdicts(tmp_path, capsys):
    """Runs a study's command, checks its output files, and returns whether each claim holds."""

    def run_command(name, steps):
        command = f"study {name} --steps {steps} --seeds 1 --processes 1 --out {tmp_path}"
        assert cli.main(command.split()) == 0
        output = capsys.readouterr().out
        assert re.search(r"Expect about \d+ min", output)
        assert (tmp_path / f"{name}-quick.png").read_bytes().startswith(b"\x89PNG")
        verdicts = re.findall(r": (holds|does not hold)\.$", output, re.MULTILINE)
        rows = (tmp_path / f"{name}-quick.md").read_text(encoding="utf-8").splitlines()[2:]
        assert [row.split("|")[-2].strip() for row in rows] == verdicts
        return [verdict == "holds" for verdict in verdicts]

    return run_command


@pytest.fixture
def stub_training(monkeypatch):
    """Replaces training with `compute_loss(method, **settings)`. The test error is half of it."""

    def install(compute_loss):
        def create_run(method, seed, steps, settings):
            method(**settings)  # validates the settings
            loss = compute_loss(method, **settings)
            curves = {"step": [1, steps], "loss": [2.0, loss], "step_size": [0.1, 0.1]}
            return Run(seed, steps, 2.0, {"loss": loss, "accuracy": 1 - loss / 2}, 0, 0, curves)

        def run_job(run_directory, problem, method, steps, seeds, settings):
            pairs = zip(seeds, settings, strict=True)
            return [create_run(method, seed, steps, each) for seed, each in pairs]

        monkeypatch.setattr(runner, "_run_job", run_job)
        monkeypatch.setattr(runner, "_tune_learning_rate", lambda *arguments: 0.125)

    return install


def test_the_simulation_finds_the_misprint_and_the_bias_of_the_old_slope(get_verdicts):
    assert get_verdicts("bias", 1800) == [False, True, False, True, False]


@pytest.mark.parametrize(("sensitive", "expected"), [(printed.constant, True), (printed.hd, False)])
def test_initial_step_verdicts(sensitive, expected, stub_training, get_verdicts):
    stub_training(
        lambda method, init_step_size, **settings: init_step_size if method is sensitive else 0.5
    )
    assert get_verdicts("initial-step", 10) == [expected, expected]


def test_the_quadratic_model_fits_exact_slopes_better_than_the_linear(get_verdicts):
    exact_slopes, _ = get_verdicts("one-step", 200)
    assert exact_slopes


@pytest.mark.parametrize(("loss", "expected"), [(math.nan, True), (2.5, True), (1.0, False)])
def test_algorithm_4_verdicts(loss, expected, stub_training, get_verdicts):
    stub_training(lambda method, **settings: loss)
    assert get_verdicts("algorithm-4", 10) == [expected] * 3


@pytest.mark.parametrize(("unbounded_loss", "expected"), [(0.5, [False, True]), (1, [True, False])])
def test_curvature_bound_verdicts(unbounded_loss, expected, stub_training, get_verdicts):
    stub_training(
        lambda method, max_curvature, **settings: (
            unbounded_loss if max_curvature == math.inf else 0.5
        )
    )
    assert get_verdicts("curvature-bound", 10) == expected


@pytest.mark.parametrize("winner", [printed.pq, printed.hd])
def test_tuned_and_sensitivity_verdicts(winner, stub_training, get_verdicts):
    def compute_loss(method, beta=None, **settings):
        return 0.1 if method is winner else 0.2 if beta == 0.06 else 1.0

    stub_training(compute_loss)
    pq_wins = winner is printed.pq
    assert get_verdicts("tuned", 10) == [pq_wins, pq_wins]
    assert get_verdicts("sensitivity", 10) == [True, pq_wins, pq_wins]


@pytest.fixture
def synthetic_mnist(monkeypatch):
    rng = np.random.default_rng(0)
    labels = rng.integers(0, 10, 256)
    pixels = rng.integers(0, 256, (10, 28, 28, 1), np.uint8)[labels]
    monkeypatch.setattr(data, "load", lambda *arguments: (pixels, labels))


@pytest.mark.usefixtures("synthetic_mnist")
@pytest.mark.parametrize(("loss", "expected"), [(0.018, True), (0.022, False)])
def test_mnist_verdict(loss, expected, stub_training, get_verdicts):
    stub_training(lambda method, total_steps: loss)
    assert get_verdicts("mnist", 10) == [expected]


@pytest.mark.usefixtures("synthetic_mnist")
def test_baydin_verdicts(monkeypatch, get_verdicts):
    assert get_verdicts("baydin", 5) == [False] * 3  # another data set
    log = {"loss": [1.0], "step_size": [0.1]}
    monkeypatch.setattr(baydin, "_train_model", lambda *arguments: ([0.26, 0.27, 0.045], log))
    assert get_verdicts("baydin", 5) == [False, True, False]  # Nesterov-HD's figures


def test_expected_descent_keeps_up_on_noisy_quadratics(monkeypatch, get_verdicts):
    monkeypatch.setattr(quadratics, "_CONDITIONS", (10,))
    monkeypatch.setattr(quadratics, "_NOISES", (0.5,))
    assert get_verdicts("quadratics", 1000) == [True] * 8


@pytest.mark.parametrize(
    ("loss", "expected"), [(0.29, [True, True]), (0.31, [True, False]), (math.nan, [False, False])]
)
def test_quadratics_verdicts(loss, expected, stub_training, get_verdicts):
    stub_training(lambda method, **settings: 0.1 if method is printed.sgd else loss)
    assert get_verdicts("quadratics", 10) == expected * 4


@pytest.mark.parametrize(("loss", "expected"), [(0.43, True), (0.45, False), (math.nan, False)])
def test_images_verdicts(loss, expected, stub_training, get_verdicts, monkeypatch):
    stub_training(lambda method, **settings: 0.4 if method is printed.sgd else loss)
    monkeypatch.setattr(images, "_measure_formula", lambda *arguments: 0.2 if expected else 0.4)
    assert get_verdicts("images", 10) == [expected] * 4


def test_on_digits_the_default_keeps_up_and_the_printed_formula_is_estimated(get_verdicts):
    default, preconditioned, _, estimators = get_verdicts("images", 600)
    assert (default, preconditioned, estimators) == (True, True, True)


def test_list_prints_one_study_a_line(capsys):
    assert cli.main(["study", "--list"]) == 0
    assert capsys.readouterr().out.split() == list(studies.STUDIES)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("study", "Name a study"),
        ("study fig", "Unknown study 'fig'"),
        ("study tuned --steps 0", "steps must be a whole number"),
        ("study tuned --steps 1000000000000", "steps must be at most 100,000,000"),
        ("study tuned --seeds 1000000", "seeds must be at most 1,000"),
        ("study tuned --steps 10000000 --seeds 1000", "steps of all runs together must be at most"),
        ("study bias --processes 1000000", "processes must be at most 1,024"),
        ("study tuned --data-sets imagenet", "Unknown data set 'imagenet'"),
        ("study baydin --data-sets cifar10", "Unknown data set 'cifar10'. Choose from: mnist."),
        ("speed --parts all", "Unknown part 'all'"),
        ("speed --sizes 0.5", "size must be a whole number"),
        ("speed --sizes 1e12", "size must be at most 1,000,000,000"),
        ("speed --leaves 1000000000", "leaves must be at most 20,000"),
        (f"speed --sizes {'9 ' * 40} --leaves {'2 ' * 40}", "leaves × dtypes must be at most"),
    ],
)
def test_bad_input_is_one_error_before_any_work(arguments, message, tmp_path, capsys):
    assert cli.main([*arguments.split(), "--out", str(tmp_path)]) == 2
    assert message in capsys.readouterr().err
