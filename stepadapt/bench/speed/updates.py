"""The time, memory and compilation of one update."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

import stepadapt
from stepadapt.bench import directions
from stepadapt.bench.speed import models, timing
from stepadapt.bench.tables import Table, fixed, number
from stepadapt.bench.task import Task, Tree

Gradient = Callable[[Tree, Any], Tree]

# Each takes the run's total number of steps.
SUBJECTS: dict[str, Callable[[int], optax.GradientTransformation]] = {
    "adam": lambda steps: optax.adam(1e-3),
    "muon": lambda steps: optax.chain(directions.muon(), optax.scale(1e-3)),
    "prodigy": lambda steps: optax.contrib.prodigy(),
    "mechanic": lambda steps: optax.contrib.mechanize(optax.adam(1.0)),
    "auto": stepadapt.auto,
    "auto-open": lambda steps: stepadapt.auto(),
    "auto-direction": lambda steps: optax.chain(stepadapt.muon(), optax.scale(1e-3)),
    "auto-adam": lambda steps: stepadapt.auto(steps, optax.adam(1.0)),
    "momentum": lambda steps: optax.chain(stepadapt.momentum(), optax.scale(1e-3)),
    "hd": lambda steps: stepadapt.hd_momentum(),
    "pq": lambda steps: stepadapt.pq_momentum(),
    "bb": lambda steps: stepadapt.bb_momentum(max(steps // 100, 5)),
    "sgd": lambda steps: optax.sgd(1e-3),
    "expected-descent": lambda steps: stepadapt.expected_descent_sgd(),
}
TOTAL_STEPS = 10_000

# The mean size of a leaf whose compilation is timed: that of a transformer of width 64.
_LEAF_SIZE = 10_000
# Up to this many leaves, compiling is quick enough to be repeated.
_MAX_REPEATED_LEAVES, _COMPILE_ROUNDS = 500, 3
_ROUNDS = 9
# Gives 80 leaves in 40 shapes.
_DENSE_WIDTH_COUNT = 20
# The states for larger parameters than this may not all fit in memory at once.
_MAX_INTERLEAVED_BYTES = 1e8


class Cost(NamedTuple):
    """The cost of a step. All but the times are the compiler's counts."""

    compile_seconds: float
    state_bytes: int
    peak_bytes: int
    accessed_bytes: float
    kernel_count: int
    seconds: float = float("nan")


def count_bytes(tree: Tree) -> int:
    """Returns the total size of the tree's arrays."""
    return sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(tree))


def count_kernels(hlo_text: str) -> int:
    """Counts fusions, library calls and copies in optimized HLO. A loop's body counts once."""
    fused_names = set(re.findall(r" fusion\(.*calls=(%[\w.-]+)", hlo_text))
    computations = re.findall(r"^(?:ENTRY )?(%[\w.-]+) .*?\{$(.*?)^\}", hlo_text, re.M | re.S)
    bodies = "".join(body for name, body in computations if name not in fused_names)
    return len(re.findall(r" (?:fusion|custom-call|dot|convolution|copy)\(", bodies))


def _pass_gradient(params: Tree, grads: Tree) -> Tree:
    return grads


def _compile_step(
    name: str, params: Tree, gradient: Gradient, inputs: Any
) -> tuple[Cost, Callable[[], Callable[[], Any]]]:
    """Compiles `gradient(params, inputs)`, `tx.update` and `apply_updates`, with donation.

    Returns:
        The cost without `seconds`, and a function that allocates a state and returns a stepper.
    """
    tx = optax.with_extra_args_support(SUBJECTS[name](TOTAL_STEPS))

    def step(carry: Any, inputs: Any) -> Any:
        params, state = carry
        # A loss that costs nothing, so that only the optimizer's own work is timed.
        loss = {"value": jnp.float32(1), "value_fn": lambda params: jnp.float32(0.99)}
        updates, state = tx.update(gradient(params, inputs), state, params, **loss)
        return optax.apply_updates(params, updates), state

    # Some peers' first states share buffers, or change dtype in the first update.
    state = jax.eval_shape(tx.init, params)
    abstract_carry = jax.eval_shape(lambda *carry: step(carry, inputs), params, state)
    abstract_carry = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), abstract_carry)
    jax.clear_caches()  # so that tracing is timed too
    now = timing.clock()
    started = now()
    program = jax.jit(step, donate_argnums=0).lower(abstract_carry, inputs).compile()
    compile_seconds = now() - started

    def create_stepper() -> Callable[[], Any]:
        create_carry = jax.jit(
            lambda x: jax.tree.map(
                lambda x, y: jnp.array(x, y.dtype), (x, tx.init(x)), abstract_carry
            )
        )
        return timing.create_stepper(lambda carry: program(carry, inputs), create_carry(params))

    memory: Any = program.memory_analysis()
    io_bytes = (
        memory.argument_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes
    )
    analysis: Any = program.cost_analysis()
    cost = Cost(
        compile_seconds,
        state_bytes=count_bytes(abstract_carry[1]),
        peak_bytes=io_bytes + memory.temp_size_in_bytes,
        accessed_bytes=analysis["bytes accessed"],
        kernel_count=count_kernels(program.as_text() or ""),
    )
    return cost, create_stepper


def _warm_up_compiler() -> None:
    """Keeps the compiler's one-time initialization out of the measurements."""
    tree = models.create_blocks(1, 1)
    _compile_step("adam", tree, _pass_gradient, tree)


def measure_steps(
    names: Sequence[str], params: Tree, gradient: Gradient, inputs: Any
) -> dict[str, Cost]:
    """Times each optimizer's step, interleaved unless their states are large."""
    _warm_up_compiler()
    inputs, seconds = jax.device_put(inputs), {}
    steps = {name: _compile_step(name, params, gradient, inputs) for name in names}
    for group in (
        [steps] if count_bytes(params) <= _MAX_INTERLEAVED_BYTES else [[name] for name in steps]
    ):
        seconds |= timing.time_interleaved({name: steps[name][1]() for name in group}, _ROUNDS)
    return {name: cost._replace(seconds=seconds[name]) for name, (cost, _) in steps.items()}


def measure_updates(names: Sequence[str], params: Tree) -> dict[str, Cost]:
    """Times the updates alone, with the initial `params` as every gradient."""
    return measure_steps(names, params, _pass_gradient, params)


def create_gradient_fn(task: Task, aux: Tree) -> Gradient:
    """Returns a function from `(params, data)` to the gradient on the task's batch."""
    return jax.grad(lambda params, data: task.loss(params, aux, data, jax.random.key(0))[0])


def tabulate_updates(params: Tree, names: Sequence[str], gradients: Mapping[str, float]) -> Table:
    """Tabulates each update, and its share of a step for each time in `gradients`."""
    rows = []
    for name, cost in measure_updates(names, params).items():
        sizes = cost.state_bytes, cost.peak_bytes, cost.accessed_bytes
        copies = (fixed(size / count_bytes(params), 1) for size in sizes)
        row = [name, number(1e3 * cost.seconds), *copies, str(cost.kernel_count)]
        shares = (f"{cost.seconds / (cost.seconds + x):.1%}" for x in gradients.values())
        rows.append([*row, fixed(cost.compile_seconds, 1), *shares])
    header = ["optimizer", "ms", "state", "peak memory", "bytes accessed", "kernels", "compile s"]
    return Table([*header, *(f"share at {batch}" for batch in gradients)], rows)


def tabulate_model_updates(model: str, dtype: str, names: Sequence[str]) -> tuple[str, Table]:
    """Returns a title and the table of updates on a model's tree."""
    build, *batches, unit = models.MODELS[model]
    tasks = {f"{n:,} {unit}": models.cast_params(build(n), dtype) for n in batches}
    first = next(iter(tasks.values()))
    params, aux = jax.jit(first.init)(first.data, jax.random.key(0))

    def call(task: Task) -> Callable[[], Tree]:
        gradient = jax.jit(create_gradient_fn(task, aux))
        return lambda: gradient(params, task.data)

    gradients = timing.time_interleaved({batch: call(task) for batch, task in tasks.items()}, 3)
    title = f"One update of {model}: {models.describe(params)}"
    return title, tabulate_updates(params, names, gradients)


def tabulate_compile_times(leaf_counts: Sequence[int], names: Sequence[str], quick: bool) -> Table:
    """Tabulates the seconds to trace and compile an update, for many leaves and many shapes."""
    _warm_up_compiler()
    header, rows = ["optimizer"], {name: [name] for name in ("adam", *names)}
    trees = [models.create_blocks(_LEAF_SIZE * count, count) for count in leaf_counts]
    for tree in [*trees, models.create_dense_layers(1 if quick else _DENSE_WIDTH_COUNT)]:
        shapes = [x.shape for x in jax.tree.leaves(tree)]
        samples = [
            [_compile_step(name, tree, _pass_gradient, tree)[0].compile_seconds for name in rows]
            for _ in range(1 if quick or len(shapes) > _MAX_REPEATED_LEAVES else _COMPILE_ROUNDS)
        ]
        medians = np.median(samples, axis=0)
        header += [f"{len(shapes):,} leaves in {len(set(shapes))} shapes", "÷ Adam"]
        for row, seconds in zip(rows.values(), medians, strict=True):
            row += [fixed(seconds, 1), fixed(seconds / medians[0], 1)]
    return Table(header, list(rows.values()))
