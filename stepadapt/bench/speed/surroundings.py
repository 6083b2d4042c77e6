"""Costs outside the update: importing, logging, `compare`'s loop and plotting."""

import functools
import io
import subprocess
import sys
import time
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
import optax

import stepadapt
from stepadapt import plot
from stepadapt.bench import tasks
from stepadapt.bench.speed import models, timing, updates
from stepadapt.bench.tables import Table, fixed, number
from stepadapt.bench.train import Trainer

# The measured operation, its seconds, the reference operation, and the reference's seconds.
Row = tuple[str, float, str, float]


def _time_imports(rounds: int) -> Iterator[Row]:
    def seconds(module: str) -> float:
        started = time.perf_counter()
        subprocess.run([sys.executable, "-c", f"import {module}"], check=True)
        return time.perf_counter() - started

    ours, reference_seconds = np.min(
        [[seconds("stepadapt"), seconds("optax")] for _ in range(rounds)], axis=0
    )
    yield "import stepadapt", ours, "import optax", reference_seconds


def _time_logging(leaves: int) -> Iterator[Row]:
    params = models.create_blocks(2000 * leaves, leaves)
    state = stepadapt.auto(1000, optax.adam(1.0)).init(params)
    calls = {
        "step_size": lambda: stepadapt.step_size(state),
        "diagnostics": lambda: stepadapt.diagnostics(state),
        "jax.tree.leaves": lambda: jax.tree.leaves(state),
    }
    *ours, (reference, reference_seconds) = timing.time_interleaved(calls).items()
    for name, seconds in ours:
        yield f"{name}, {leaves} leaves", seconds, reference, reference_seconds


def _time_loop(name: str) -> Iterator[Row]:
    task = tasks.build(name)
    tx, key = updates.SUBJECTS["auto"](task.steps), jax.random.key(0)

    @jax.jit
    def run_scan(params: Any, aux: Any, data: Any) -> Any:
        def step(carry: Any, key: jax.Array) -> Any:
            params, aux, state = carry
            (loss, aux), grads = jax.value_and_grad(task.loss, has_aux=True)(params, aux, data, key)
            deltas, state = tx.update(grads, state, params)
            return (optax.apply_updates(params, deltas), aux, state), loss

        return jax.lax.scan(step, (params, aux, tx.init(params)), jax.random.split(key, task.steps))

    trainer = Trainer(task, lambda: tx, timing.clock())
    scan = functools.partial(run_scan, *task.init(task.data, key), task.data)
    samples = [(trainer.run(0, task.steps).seconds, timing.time_call(scan)) for _ in range(6)]
    ours, reference_seconds = np.median(samples[1:], axis=0)
    yield f"compare's loop, {name}", ours, "lax.scan", reference_seconds


def _time_plots(steps: int) -> Iterator[Row]:
    walk = np.exp(np.cumsum(np.random.default_rng(0).normal(0, 0.01, steps)))
    noisy = walk * np.random.default_rng(1).lognormal(size=steps)
    log = {"loss": noisy, "step_size": walk, "held": np.arange(steps) // 3}

    def draw(ours: bool) -> None:
        figure = plot.new_figure(11, 4)
        left, right = figure.subplots(1, 2)
        if ours:
            plot.loss(log, left), plot.step_size(log, right)  # pyright: ignore
        else:
            left.semilogy(noisy), right.semilogy(walk)  # pyright: ignore
        figure.savefig(io.BytesIO())

    times = timing.time_interleaved({"ours": lambda: draw(True), "plain": lambda: draw(False)}, 3)
    yield f"plots of {steps:,} steps", times["ours"], "plain Matplotlib", times["plain"]


def tabulate_surroundings(quick: bool) -> Table:
    """Times each operation on a small input and, unless `quick`, a large one."""
    cases = [
        (_time_logging, 4, 500),
        (_time_loop, "digits", "transformer-sort"),
        (_time_plots, 1000, 10**6),
    ]
    rows = list(_time_imports(1 if quick else 3))
    for measure, *inputs in cases:
        rows += [row for each in inputs[: 1 if quick else 2] for row in measure(each)]
    cells = [
        [
            what,
            number(1e3 * ours),
            against,
            number(1e3 * reference_seconds),
            fixed(ours / reference_seconds),
        ]
        for what, ours, against, reference_seconds in rows
    ]
    return Table(["what", "ms", "against", "ms", "ratio"], cells)
