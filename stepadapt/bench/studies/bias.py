"""Thesis, (5.11) and (5.16): the bias of the estimated line minimum, against simulation."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from matplotlib.axes import Axes

import stepadapt
from stepadapt import models, plot
from stepadapt.bench.studies.runner import Claim, ExperimentRunner, StudyResult

# The step and the curvature are 1. With much more noise, the estimate would have no stable mean.
_NOISE = 0.1
_SAMPLES_PER_STEP = 200
# A second-order formula counts as right within this fraction of the largest bias.
_TOLERANCE = 0.2


def _simulate_bias(noise: jax.Array, minimum: float, beta: float) -> float:
    def estimate_minimum(initial_slope: Any, slope: Any) -> jax.Array:
        coefficients = initial_slope, slope - initial_slope
        return models.Quadratic().proximal_point(coefficients, jnp.ones(()), jnp.asarray(beta))

    noisy = estimate_minimum(-minimum + noise[0], 1 - minimum + noise[1])
    return float(jnp.mean(noisy - estimate_minimum(-minimum, 1 - minimum)))


def _check_formula(noise: jax.Array, ax: Axes) -> list[Claim]:
    minima = np.linspace(0.1, 2, 12)
    simulated = np.array([_simulate_bias(noise, minimum, np.inf) for minimum in minima])
    formulas = {"as printed": -1 - 2 * minima, "with its sign corrected": 2 * minima - 1}
    ax.plot(minima, simulated, "ko", label="simulated")
    claims = []
    for label, formula in formulas.items():
        ax.plot(minima, _NOISE**2 * formula, label=f"(5.11) {label}")
        error = float(np.abs(_NOISE**2 * formula - simulated).max() / np.abs(simulated).max())
        measurement = f"off by up to {error:.0%} of the largest bias"
        claims.append(Claim(f"(5.11) {label} gives the bias", measurement, error < _TOLERANCE))
    ax.set(xlabel="line minimum ÷ α", ylabel="bias of the estimated minimum ÷ α")
    measurement = f"{simulated[0]:+.3f}α with the minimum at 0.1α, {simulated[-1]:+.3f}α at 2α"
    return [*claims, Claim("The bias is towards longer steps", measurement, all(simulated > 0))]


def _check_damping(noise: jax.Array, ax: Axes) -> Claim:
    betas = np.geomspace(0.01, 100, 9)
    biases, undamped = (
        [_simulate_bias(noise, 2, beta) for beta in betas],
        _simulate_bias(noise, 2, np.inf),
    )
    ax.semilogx(betas, biases, "ko-", label="simulated")
    ax.axhline(undamped, linestyle="--", label="β = ∞")
    ax.set(xlabel="β × curvature", ylabel="bias of the proximal point ÷ α")
    fraction = abs(_simulate_bias(noise, 2, 0.1) / undamped)
    return Claim(
        "A small β removes the bias", f"{fraction:.1%} is left at βc = 0.1", fraction < 0.05
    )


def _check_old_slope(key: jax.Array, steps: int, ax: Axes) -> Claim:
    """At the minimum the true slope is 0, and the gradients are noise of variance 1."""

    def compute_mean_slope(decay: jax.Array) -> jax.Array:
        tx = stepadapt.momentum(decay)

        def apply_step(state: Any, g: Any) -> tuple[Any, jax.Array]:
            v, state = tx.update(g, state)
            return state, jnp.mean(g * v)

        noise = jax.random.normal(key, (steps, _SAMPLES_PER_STEP))
        return jax.lax.scan(apply_step, tx.init(noise[0]), noise)[1].mean()

    decays = np.array([0.5, 0.7, 0.9, 0.97, 0.99])
    slopes = np.asarray(jax.vmap(compute_mean_slope)(jnp.asarray(decays)))
    ax.loglog(1 - decays, -slopes, "ko", label="simulated")
    ax.loglog(1 - decays, 1 - decays, label="(1 − μ)V")
    ax.set(xlabel="1 − μ", ylabel="−bias of g_old·v ÷ V")
    measurement = f"its bias is {slopes[-1]:.4f}V at μ = 0.99, where −(1 − μ)V is −0.01V"
    return Claim("g_old·v is an unbiased slope", measurement, abs(slopes[-1]) < 0.002)


def run_study(runner: ExperimentRunner) -> StudyResult:
    """Adds Gaussian noise to the two slopes of a parabola."""
    samples = runner.size.steps * len(runner.seeds)
    first, second = jax.random.split(jax.random.key(runner.seeds[0]))
    noise = _NOISE * jax.random.normal(first, (2, _SAMPLES_PER_STEP * samples))
    figure = plot.new_figure(13, 4)
    axes = figure.subplots(1, 3)
    claims = [*_check_formula(noise, axes[0]), _check_damping(noise, axes[1])]
    claims.append(_check_old_slope(second, samples, axes[2]))
    for ax in axes:
        ax.legend(frameon=False)
    return StudyResult(figure, claims)
