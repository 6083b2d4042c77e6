"""The papers' methods as printed, with the safeguards off, and the thesis's settings."""

from collections.abc import Sequence
from typing import Any

import optax

import stepadapt
from stepadapt.bench import directions
from stepadapt.bench.studies.runner import ExperimentRunner, Trial
from stepadapt.bench.train import Build, Run

Grid = dict[tuple[str, str, float, float], list[Run]]

MOMENTUM = 0.99
INIT_STEP_SIZES = (1e-4, 1e-3, 1e-2)
# A decade apart or so, through the thesis's 0.001 for HD and 0.06 for PQ.
BETAS = (1e-4, 1e-3, 1e-2, 0.06, 0.6, 6.0)
# The thesis asks only for a large value. Noise adds `(1 − μ)V/α` to the measured curvature, so a
# bound near the true one would freeze a small step size.
MAX_CURVATURE = 1e4
# Barzilai-Borwein's gradient average starts from 0 in each epoch, and at this momentum is 92% full
# after this many steps. With much shorter epochs, each estimate is too long and the run diverges.
_STEPS_PER_EPOCH = 250


def _chain_with_momentum(rule: optax.GradientTransformation) -> optax.GradientTransformation:
    return optax.chain(stepadapt.momentum(MOMENTUM), rule)


def constant(init_step_size: Any) -> optax.GradientTransformation:
    """Momentum with a constant step size."""
    return _chain_with_momentum(directions.scale(init_step_size))


def hd(init_step_size: Any, beta: Any) -> optax.GradientTransformation:
    """Algorithm 1."""
    return _chain_with_momentum(
        stepadapt.scale_by_hypergradient(init_step_size, beta, keep_positive=False)
    )


def pq(init_step_size: Any, beta: Any, max_curvature: Any) -> optax.GradientTransformation:
    """Algorithm 3, and with an infinite `beta` Algorithm 4."""
    return _chain_with_momentum(
        stepadapt.scale_by_proximal_quadratic(init_step_size, beta, max_curvature)
    )


def bb(init_step_size: Any) -> optax.GradientTransformation:
    """Algorithm 2."""
    rule = stepadapt.scale_by_barzilai_borwein(
        _STEPS_PER_EPOCH, init_step_size, average_decay=MOMENTUM, max_change=None, brake=None
    )
    return _chain_with_momentum(rule)


def sgd(rate: Any) -> optax.GradientTransformation:
    """SGD with a constant step size."""
    return optax.chain(optax.scale(-1.0), directions.scale(rate))


def expected_descent() -> optax.GradientTransformation:
    """The poster's rule, from a step size of 0.1: long enough for `L` to show above rounding."""
    rule = stepadapt.scale_by_expected_descent(0.1, max_growth=None, backtrack=False)
    return optax.chain(optax.sgd(1.0), rule)


def create_trial(
    runner: ExperimentRunner,
    data: str,
    method: Build,
    alpha: float,
    beta: float,
    **overrides: float,
) -> Trial:
    """HD or PQ on one of the thesis's networks."""
    bound = {"max_curvature": MAX_CURVATURE} if method is pq else {}
    return Trial(
        runner.make_classifier(data),
        method,
        {"init_step_size": alpha, "beta": beta} | bound | overrides,
    )


def run_grid(runner: ExperimentRunner, data_sets: Sequence[str]) -> Grid:
    """HD and PQ over both settings, by data set, name, initial step size and `beta`."""
    trials = {
        (data, name, alpha, beta): create_trial(runner, data, method, alpha, beta)
        for data in data_sets
        for name, method in (("HD", hd), ("PQ", pq))
        for alpha in INIT_STEP_SIZES
        for beta in BETAS
    }
    return runner.run_trials(trials)


def group_by_beta(grid: Grid, data: str, name: str) -> dict[float, list[Run]]:
    """One rule's runs at each `beta`, from every initial step size."""
    return {
        beta: [run for alpha in INIT_STEP_SIZES for run in grid[data, name, alpha, beta]]
        for beta in BETAS
    }
