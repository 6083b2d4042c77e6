"""Checking the optimizers' results and costs on an accelerator."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from stepadapt.bench.speed import models, training, updates
from stepadapt.bench.speed.training import TrainingSize
from stepadapt.bench.tables import Table, fixed, number
from stepadapt.bench.task import Tree
from stepadapt.bench.tasks.transformer import Transformer


class Size(NamedTuple):
    """The size of each measurement.

    Attributes:
        checked_params: The number of parameters whose training is compared with the CPU's.
        timed_model: The model whose step is timed.
        max_tokens: The size of a timed batch, if it fits in memory.
        training: The size of the training runs, whose `length` the timed batch has too.
    """

    checked_params: int
    timed_model: Transformer
    max_tokens: int
    training: TrainingSize


# The timed model is wide and shallow, since each layer adds compile time.
FULL = Size(
    10**6,
    Transformer(12288, 1024, 6, 16),
    8192,
    TrainingSize(Transformer(256, 256, 3, 4), Transformer(256, 768, 2, 12), 256, 16, 600),
)
SMALL = Size(
    10**3,
    Transformer(64, 16, 1),
    256,
    TrainingSize(Transformer(256, 16, 1), Transformer(256, 12, 1), 16, 8, 60),
)

CHECKED = ("adam", "muon", "auto", "auto-adam", "hd", "pq", "bb", "expected-descent")
TIMED = ("adam", "muon", "auto-direction", "auto")

_CHECKED_STEPS = 30
# Reordered sums differ slightly. Matrix products of bfloat16 operands differ by a few percent.
_TOLERANCE, _MATMUL_TOLERANCE = 0.01, 0.1
_USES_MATMUL = ("muon", "auto", "auto-open", "auto-direction")
# A timed step needs about this many bytes for its parameters, and for each token.
_FIXED_BYTES, _TOKEN_BYTES = 4e9, 1.2e6


def select_size(quick: bool) -> Size:
    """Returns the small size on a CPU or if `quick`. It only shows that the command works."""
    return SMALL if quick or jax.default_backend() == "cpu" else FULL


def compute_displacement(name: str, start: Tree, device: Any) -> np.ndarray:
    """Returns the parameters' flattened displacement after a short run on `device`.

    The loss has no matrix product, so that any difference is the optimizer's.
    """
    tx = optax.with_extra_args_support(updates.SUBJECTS[name](_CHECKED_STEPS))

    def compute_loss(params: Tree, start: Tree, t: jax.Array) -> jax.Array:
        def compute_term(x: jax.Array, x0: jax.Array) -> jax.Array:
            noise = 0.02 * jnp.sin(100 * x0 * (t + 1))
            return jnp.sum((1 + 1000 * x0**2) * (x + x0 + noise) ** 2)

        return sum(jax.tree.leaves(jax.tree.map(compute_term, params, start)), jnp.zeros(()))

    @jax.jit
    def run(start: Tree) -> Tree:
        def step(carry: Any, t: jax.Array) -> tuple[Any, None]:
            params, state = carry
            value_fn = functools.partial(compute_loss, start=start, t=t)
            value, grads = jax.value_and_grad(value_fn)(params)
            deltas, state = tx.update(grads, state, params, value=value, value_fn=value_fn)
            return (optax.apply_updates(params, deltas), state), None

        steps = jnp.arange(_CHECKED_STEPS, dtype=jnp.float32)
        return optax.tree.sub(jax.lax.scan(step, (start, tx.init(start)), steps)[0][0], start)

    return np.concatenate(
        [np.ravel(x) for x in jax.tree.leaves(run(jax.device_put(start, device)))]
    )


def compare_with_cpu(size: Size, names: Sequence[str], device: Any) -> Table:
    """Tabulates the relative error of each optimizer's displacement on `device`."""
    try:
        cpu = jax.devices("cpu")[0]
    except RuntimeError as error:
        raise ValueError("The check needs JAX's CPU too. Add cpu to $JAX_PLATFORMS.") from error
    start, rows = models.create_blocks(size.checked_params, 4), []
    for name in names:
        tolerance = _MATMUL_TOLERANCE if name in _USES_MATMUL else _TOLERANCE
        if device == cpu:
            rows.append([name, "–", str(tolerance), "no accelerator"])
            continue
        actual, expected = (compute_displacement(name, start, x) for x in (device, cpu))
        difference = float(np.linalg.norm(actual - expected) / np.linalg.norm(expected))
        verdict = "agrees" if difference <= tolerance else "DIFFERS"
        rows.append([name, number(difference, 2), str(tolerance), verdict])
    return Table(["optimizer", "difference", "allowed", "verdict"], rows)


def fit_token_count(size: Size, memory_bytes: float) -> int:
    """Halves the timed batch until it is expected to fit in `memory_bytes`."""
    tokens = size.max_tokens
    while tokens > size.training.length and _FIXED_BYTES + _TOKEN_BYTES * tokens > memory_bytes:
        tokens //= 2
    return tokens


def measure_costs(size: Size) -> tuple[str, Table]:
    """Returns a title and the costs of a transformer's update and of its whole step."""
    memory_bytes = (jax.devices()[0].memory_stats() or {}).get("bytes_limit", np.inf)
    tokens = fit_token_count(size, memory_bytes)
    task = models.create_language_task(size.timed_model, size.training.length, tokens)
    params, aux = jax.jit(task.init)(task.data, jax.random.key(0))
    update_costs = updates.measure_updates(TIMED, params)
    step_costs = updates.measure_steps(
        TIMED, params, updates.create_gradient_fn(task, aux), task.data
    )
    rows = [
        [
            name,
            number(1e3 * update_costs[name].seconds),
            number(update_costs[name].accessed_bytes / 1e9),
            str(update_costs[name].kernel_count),
            number(1e3 * step.seconds),
            fixed(step.seconds / step_costs["adam"].seconds),
            fixed(step.state_bytes / updates.count_bytes(params), 1),
            number(step.peak_bytes / 1e9),
            fixed(step.compile_seconds, 1),
        ]
        for name, step in step_costs.items()
    ]
    header = ["optimizer", "update ms", "GB accessed", "kernels", "step ms", "÷ Adam", "state"]
    title = f"A step of {tokens:,} tokens: {models.describe(params)}"
    return title, Table([*header, "peak GB", "compile s"], rows)


def generate_tables(
    names: Sequence[str], text: np.ndarray, quick: bool
) -> Iterator[tuple[str, Table]]:
    """Yields each table with its title, as it is measured."""
    device, size = jax.devices()[0], select_size(quick)
    setup = f"{device.device_kind}, JAX {jax.__version__}{', at a small size' * (size is SMALL)}"
    yield f"Results against the CPU's ({setup})", compare_with_cpu(size, names, device)
    yield measure_costs(size)
    yield from training.generate_tables(size.training, text)
