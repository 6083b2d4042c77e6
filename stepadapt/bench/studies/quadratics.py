"""Poster, artificial data: expected descent on noisy quadratics."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import scipy.stats

import stepadapt
from stepadapt import plot
from stepadapt.bench.studies import metrics, printed
from stepadapt.bench.studies.runner import Claim, ExperimentRunner, Problem, StudyResult, Trial
from stepadapt.bench.task import Task
from stepadapt.bench.tasks import parts
from stepadapt.bench.train import Run

_DIMENSION = 32
_KINDS = ("interpolating", "non-interpolating")
_CONDITIONS = (10, 100, 1000)
_NOISES = (0.05, 0.5)
# Below this, a loss that began near 1 counts as zero.
_MIN_LOSS = 1e-12
# Without tuning, a loss within this factor of tuned SGD's counts as keeping up.
_MAX_LOSS_RATIO = 3.0
_METHODS = {
    "the default": stepadapt.expected_descent_sgd,
    "the printed formula": printed.expected_descent,
}


def _build_quadratic(kind: str, condition: float, noise: float) -> Task:
    """`½xᵀAx`, with curvatures from 1 down, and zero-mean noise in `A` or in the linear term."""
    rotation = scipy.stats.ortho_group.rvs(_DIMENSION, random_state=0)
    root = jnp.asarray(np.geomspace(1, 1 / condition, _DIMENSION)[:, None] ** 0.5 * rotation)

    def compute_loss(x: jax.Array) -> jax.Array:
        return jnp.sum((root @ x) ** 2) / 2

    def sample_loss(x: jax.Array, key: jax.Array, size: int) -> jax.Array:
        random = noise * jax.random.normal(key, root.shape) / _DIMENSION**0.5
        y = root @ x
        return compute_loss(x) + (y @ random @ y / 2 if kind == "interpolating" else random[0] @ x)

    return parts.sampled(
        lambda key: jax.random.normal(key, (_DIMENSION,)), sample_loss, 1, compute_loss
    )


def _compare_losses(subject: str, runs: list[list[Run]], sgd_runs: list[list[Run]]) -> list[Claim]:
    """The two claims on one method, given its runs and SGD's on each problem."""
    diverged = [run.diverged for each in runs for run in each]
    ratios = _compute_losses(runs) / _compute_losses(sgd_runs)
    return [
        Claim(
            f"{subject} converges untuned",
            f"{sum(diverged)} of {len(diverged)} runs diverged",
            not any(diverged),
        ),
        Claim(
            f"{subject} keeps up with tuned SGD",
            f"its loss is {min(ratios):.2g} to {max(ratios):.2g} times SGD's",
            max(ratios) < _MAX_LOSS_RATIO,
        ),
    ]


def _compute_losses(runs: list[list[Run]]) -> np.ndarray:
    return np.array([max(metrics.compute_median_loss(each), _MIN_LOSS) for each in runs])


def run_study(runner: ExperimentRunner) -> StudyResult:
    """Against SGD at its best constant step size for each problem."""
    settings = list(itertools.product(_CONDITIONS, _NOISES))
    problems = {
        (kind, *each): Problem(_build_quadratic, (kind, *each))
        for kind in _KINDS
        for each in settings
    }
    runs = {
        name: runner.run_trials({case: Trial(each, method, {}) for case, each in problems.items()})
        for name, method in _METHODS.items()
    }
    sgd_trials = runner.tune_learning_rates(problems, printed.sgd, range(-8, 1, 2))
    runs["tuned SGD"] = runner.run_trials(sgd_trials)

    figure, claims = plot.new_figure(11, 7.5), []
    for kind, (left, right) in zip(_KINDS, figure.subplots(2, 2), strict=True):
        selected = {name: [runs[name][kind, *each] for each in settings] for name in runs}
        for name, style in zip(runs, ("o-", "^:", "s--"), strict=True):
            losses = _compute_losses(selected[name]).reshape(len(_CONDITIONS), -1)
            for index, noise in enumerate(_NOISES):
                label = f"{name}, noise {noise}"
                left.loglog(_CONDITIONS, losses[:, index], f"C{index}{style}", label=label)
        left.set(xlabel="condition number", ylabel="final loss above the minimum", title=kind)
        left.legend(frameon=False, fontsize="small")
        curves = {
            f"condition {condition}, noise {noise}": each[0].curves
            for (condition, noise), each in zip(settings, selected["the default"], strict=True)
        }
        plot.step_size(curves, right).set_title("the default")
        for name in _METHODS:
            subject = f"On {kind} quadratics, {name}"
            claims += _compare_losses(subject, selected[name], selected["tuned SGD"])
    return StudyResult(figure, claims)
