"""Poster, image classification: expected descent against tuned SGD."""

import functools

import jax
import numpy as np
import optax
from jax.flatten_util import ravel_pytree

import stepadapt
from stepadapt import plot
from stepadapt.bench import workers
from stepadapt.bench.studies import metrics, printed
from stepadapt.bench.studies.runner import Claim, ExperimentRunner, Problem, StudyResult, Trial
from stepadapt.bench.task import Tree
from stepadapt.bench.train import Run, Trainer

# Enough to tell `G − V` from zero where it is a hundredth of `G`.
_BATCH_COUNT = 500
# A step this long shows `L` well above rounding.
_PROBE_STEP_SIZE = 1e-3
# The estimated step size is noisy, and counts as correct within this factor.
_STEP_SIZE_TOLERANCE = 3.0
# A method keeps up if its median test error is at most this multiple of tuned SGD's.
_MAX_ERROR_RATIO = 1.1
_SGD = "tuned SGD"


def _measure_formula(problem: Problem, seed: int, steps: int) -> float:
    """`(G − V) / (L·G)` where a run ends, from many batches and none of the rule's estimators."""
    task = problem.build()
    _, params, aux, _ = Trainer(task, printed.expected_descent).train(seed, steps)
    (x, unravel), data = ravel_pytree(params), jax.device_put(task.data)

    @jax.jit
    def measure_batch(x: jax.Array, data: Tree, batch: int) -> tuple[jax.Array, jax.Array]:
        def f(x: jax.Array) -> jax.Array:
            return task.loss(unravel(x), aux, data, jax.random.key(batch))[0]

        value, g = jax.value_and_grad(f)(x)
        descent = _PROBE_STEP_SIZE * (g * g).sum()
        return g, 2 * (f(x - _PROBE_STEP_SIZE * g) - value + descent) / (_PROBE_STEP_SIZE * descent)

    n, total, squares, smoothness = min(_BATCH_COUNT, steps + 1), np.zeros(x.shape), 0.0, 0.0
    for batch in range(n):
        g, curvature = map(np.float64, measure_batch(x, data, batch))
        total, squares, smoothness = total + g, squares + np.sum(g * g), smoothness + curvature
    signal = (np.sum(total**2) - squares) / (n * (n - 1))
    return float(signal / (smoothness / n * squares / n))


def _build_preconditioned() -> optax.GradientTransformation:
    return stepadapt.expected_descent_sgd(preconditioner=optax.rmsprop(1.0))


_METHODS = {
    "the default": stepadapt.expected_descent_sgd,
    "the default behind RMSProp": _build_preconditioned,
    "the printed formula": printed.expected_descent,
}


def _compare_test_error(claim: str, runs: list[Run], sgd_runs: list[Run]) -> Claim:
    error, sgd_error = (1 - metrics.compute_median_accuracy(each) for each in (runs, sgd_runs))
    diverged_count = sum(run.diverged for run in runs)
    measurement = (
        f"test error {error:.1%} against {sgd_error:.1%}; "
        f"{diverged_count} of {len(runs)} runs diverged"
    )
    return Claim(claim, measurement, error <= _MAX_ERROR_RATIO * sgd_error and not diverged_count)


def run_study(runner: ExperimentRunner) -> StudyResult:
    """SGD has its best constant step size for each data set."""
    problems = {data: runner.make_classifier(data) for data in runner.data_sets}
    sgd = runner.tune_learning_rates(problems, printed.sgd, [-3])
    trials = {(data, _SGD): trial for data, trial in sgd.items()} | {
        (data, name): Trial(problem, method, {})
        for name, method in _METHODS.items()
        for data, problem in problems.items()
    }
    runs = runner.run_trials(trials)
    jobs = {
        data: functools.partial(_measure_formula, problem, runner.seeds[0], runner.size.steps)
        for data, problem in problems.items()
    }
    formula_step_sizes = dict(workers.run_jobs(jobs, runner.processes))

    figure, claims = plot.new_figure(11, 3.4 * len(problems)), []
    rows = figure.subplots(len(problems), 2, squeeze=False)
    for data, (left, right) in zip(problems, rows, strict=True):
        curves = {name: runs[data, name][0].curves for name in (*_METHODS, _SGD)}
        plot.loss(curves, left).set_title(data)
        plot.step_size(curves, right).legend([], frameon=False)
        for name in _METHODS:
            claim = f"On {data}, {name} keeps up with tuned SGD"
            claims.append(_compare_test_error(claim, runs[data, name], runs[data, _SGD]))
        actual = np.mean(np.array_split(curves["the printed formula"]["step_size"][::-1], 3)[0])
        expected = formula_step_sizes[data]
        claims.append(
            Claim(
                f"On {data}, our estimators find the printed formula's step size",
                f"{actual:.1e} over the last third, and the formula {expected:.1e} at the end; "
                f"tuned SGD has {sgd[data].settings['rate']:.2g}",
                bool(expected / _STEP_SIZE_TOLERANCE < actual < _STEP_SIZE_TOLERANCE * expected),
            )
        )
    return StudyResult(figure, claims)
