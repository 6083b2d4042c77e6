"""The one training loop, behind `compare`, the benchmark and the studies."""

import dataclasses
import functools
import hashlib
import math
import operator
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

import stepadapt
from stepadapt.bench.scoring import weights
from stepadapt.bench.task import Task, Tree

Build = Callable[..., optax.GradientTransformation]

# A run's curves have at most this many points, so that their shape does not depend on its length.
CURVE_POINTS = 200
# The loop comes back to Python this often, to show progress and to stop a run that blew up.
# Each return costs about 1% of a short run.
_REPORTS = 5
# A run that ends within this share of its initial loss has stalled, and has not diverged.
_STALLED = 0.01
# The shares of a run at which the benchmark reads it, since people stop early.
SHARES = (1 / 8, 1 / 4, 1 / 2, 1.0)
# The fractions of a run among which its best checkpoint is selected. They include `SHARES`.
CHECKPOINT_SHARES = tuple(index / 16 for index in range(1, 17))
# The number of steps between two validation gradients.
VALIDATION_INTERVAL = 10
# A compiled call cannot be interrupted, so this bounds the delay after Ctrl-C.
_MAX_CALL_SECONDS = 0.25


def steps_at(share: float, steps: int) -> int:
    """The number of steps in a share of a run."""
    return math.ceil(share * steps)


@dataclasses.dataclass(frozen=True)
class Run:
    """The outcome of training once.

    Attributes:
        seed: Decides the initial parameters and the batches.
        steps: The number of updates asked for.
        initial_loss: The training objective before the first update.
        metrics: What the task's `evaluate` gave at the end.
        seconds: Time spent in updates.
        compile_seconds: Time to trace and compile the loop. Runs of one sweep share it.
        curves: `"step"`, `"loss"` (mean batch loss since the last point) and `"step_size"`.
        stops: The metrics wherever the run was read on the way, with `"steps"` and `"seconds"`.
    """

    seed: int
    steps: int
    initial_loss: float
    metrics: dict[str, float]
    seconds: float
    compile_seconds: float
    curves: dict[str, list[float]]
    stops: list[dict[str, float]] = dataclasses.field(default_factory=list)

    @property
    def diverged(self) -> bool:
        """Whether the run ended non-finite, or more than 1% worse than it began."""
        limit = self.initial_loss + _STALLED * abs(self.initial_loss)
        return not -math.inf < self.metrics["loss"] <= limit

    @property
    def loss(self) -> float:
        """The final training objective, or infinity if the run diverged."""
        return math.inf if self.diverged else self.metrics["loss"]

    def measure(self, metric: str) -> float:
        """`"held_out"` or `"selection"`; infinity if not finite, or `loss` if there is none."""
        value = self.metrics.get(metric, self.loss)
        return value if math.isfinite(value) else math.inf

    def at(self, share: float) -> "Run":
        """The run as it was after a share of its steps, where it must have been read."""
        if (steps := steps_at(share, self.steps)) == self.steps:
            return self
        for stop in self.stops:
            if stop["steps"] == steps:
                metrics = {name: stop[name] for name in self.metrics}
                return dataclasses.replace(
                    self, steps=steps, metrics=metrics, seconds=stop["seconds"], stops=[]
                )
        raise ValueError(f"The run was not read after {steps} steps. Give its Trainer `shares`.")

    def get_checkpoints(self) -> list[dict[str, float]]:
        """Returns `stops`, followed by the final metrics in the same form."""
        return [*self.stops, {**self.metrics, "steps": self.steps, "seconds": self.seconds}]

    def find_best_checkpoint(self) -> dict[str, float]:
        """Returns the checkpoint with the lowest finite `"selection"`, or else the last one."""
        checkpoints = self.get_checkpoints()
        finite = [each for each in checkpoints if math.isfinite(each.get("selection", math.nan))]
        return min(finite, key=operator.itemgetter("selection"), default=checkpoints[-1])


class _Carry(NamedTuple):
    params: Tree
    aux: Tree
    opt_state: Tree
    loss_sums: jax.Array
    step_sizes: jax.Array


class _Programs:
    """What every trainer of one task shares."""

    def __init__(self, task: Task) -> None:
        self.task, self.data = task, jax.device_put(task.data)
        self.init, self.evaluate = jax.jit(task.init), jax.jit(task.evaluate)
        self.start = self.init.eval_shape(self.data, jax.random.key(0))
        self.forward = jax.jit(lambda *arguments: self.loss(*arguments)[1])
        self.initial_losses: dict[int, float] = {}

    def loss(self, params: Tree, aux: Tree, data: Tree, key: Any, progress: Any) -> Any:
        return self.task.loss(params, aux, self.add_progress(data, progress), key)

    def add_progress(self, data: Tree, progress: Any) -> Tree:
        return {**data, "progress": progress} if self.task.reads_progress else data

    @functools.cached_property
    def stepwise(self) -> bool:
        """Whether Python drives each step: on CPU, convolutions are far slower inside a loop."""
        program = jax.make_jaxpr(self.loss)(*self.start, self.data, jax.random.key(0), 0.0)
        return jax.default_backend() == "cpu" and "conv_general_dilated" in str(program)

    @functools.cached_property
    def hash(self) -> str:
        init = self.init.lower(self.data, jax.random.key(0))
        evaluate = self.evaluate.lower(*self.start, self.data)
        data = [hashlib.sha256(np.asarray(x).tobytes()) for x in jax.tree.leaves(self.data)]
        return _hash(init.as_text(), evaluate.as_text(), [each.hexdigest() for each in data])


_programs = functools.lru_cache(maxsize=1)(_Programs)


class Trainer:
    """Trains one task with one optimizer, for any seed, length and settings, on one compilation.

    Args:
        task: The problem.
        build: Makes the optimizer from `settings`, which reach it as tracers.
        clock: What `Run.seconds` is measured with.
        clip: The global norm that gradients are clipped to before the optimizer sees them.
        shares: Where each run is read on the way, for `Run.at`.
        observes_validation: Whether to pass `stepadapt.observe_validation` the gradient of one
            validation batch every `VALIDATION_INTERVAL` steps. It has no effect on a task without
            a `validation_batch_loss`.
    """

    def __init__(
        self,
        task: Task,
        build: Build,
        clock: Callable[[], float] = time.perf_counter,
        *,
        clip: float | None = None,
        shares: Sequence[float] = (),
        observes_validation: bool = False,
    ) -> None:
        self.task, self._build, self._clock = task, build, clock
        self._clip, self._shares, self._shared = clip, tuple(shares), _programs(task)
        self._begin = jax.jit(self._first_carry)
        self._average = jax.jit(self._averaged)
        self._lowered: Any = None
        self._validation_loss = task.validation_batch_loss if observes_validation else None
        self._steps_per_call = 1

    def _first_carry(self, params: Tree, aux: Tree, settings: dict[str, Any]) -> _Carry:
        curve = jnp.zeros(CURVE_POINTS, jnp.float32)
        return _Carry(params, aux, self._build(**settings).init(params), curve, curve + jnp.nan)

    def _averaged(self, opt_state: Tree, params: Tree) -> Tree | None:
        """The weights to score, if they are not the last iterate."""
        chosen = weights.get_eval_params(opt_state, params)
        same = map(operator.is_, jax.tree.leaves(chosen), jax.tree.leaves(params))
        return None if all(same) else chosen

    def _advance(
        self, carry: _Carry, data: Tree, key: jax.Array, span: jax.Array, settings: dict[str, Any]
    ) -> tuple[_Carry, jax.Array]:
        tx = optax.with_extra_args_support(self._build(**settings))
        first, last, stride, steps = span

        def step(t: jax.Array, carry: _Carry) -> _Carry:
            def loss(params: Tree) -> tuple[jax.Array, Tree]:
                batch_key = jax.random.fold_in(key, t)
                return self._shared.loss(params, carry.aux, data, batch_key, t / steps)

            (value, aux), grads = jax.value_and_grad(loss, has_aux=True)(carry.params)
            if self._clip is not None:
                grads, _ = optax.clip_by_global_norm(self._clip).update(grads, optax.EmptyState())
            extra = {"value": value, "grad": grads, "value_fn": lambda params: loss(params)[0]}
            updates, opt_state = tx.update(grads, carry.opt_state, carry.params, **extra)
            params = self.task.project(optax.apply_updates(carry.params, updates))
            if validation_loss := self._validation_loss:

                def observe(opt_state: Tree) -> Tree:
                    eval_params = stepadapt.eval_params(opt_state, params)
                    validation_grads = jax.grad(validation_loss)(
                        eval_params,
                        aux,
                        self._shared.add_progress(data, t / steps),
                        jax.random.fold_in(key, -1 - t),  # disjoint from the training batches' keys
                    )
                    return stepadapt.observe_validation(opt_state, validation_grads, eval_params)

                is_due = (t + 1) % VALIDATION_INTERVAL == 0
                opt_state = jax.lax.cond(is_due, observe, lambda state: state, opt_state)
            return _Carry(
                params,
                aux,
                opt_state,
                carry.loss_sums.at[t // stride].add(value.astype(jnp.float32)),
                carry.step_sizes.at[t // stride].set(_step_size(opt_state).astype(jnp.float32)),
            )

        stepwise = self._shared.stepwise
        carry = step(first, carry) if stepwise else jax.lax.fori_loop(first, last, step, carry)
        total = sum(jnp.sum(jnp.abs(x), dtype=jnp.float32) for x in jax.tree.leaves(carry.params))
        return carry, jnp.isfinite(total)

    def lower(self, **settings: float) -> Any:
        """Traces the loop, which shows any fault of the task or the optimizer, without training."""
        if self._lowered is None:
            shared, numbers = self._shared, _as_arrays(settings)
            carry = self._begin.eval_shape(*shared.start, numbers)
            self._other_texts = (
                self._begin.lower(*shared.start, numbers).as_text(),
                self._average.lower(carry.opt_state, carry.params).as_text(),
            )
            _ = shared.stepwise  # found once for all trainers, and so on nobody's clock
            started = self._clock()
            self._lowered = jax.jit(self._advance, donate_argnums=0).lower(
                carry, shared.data, jax.random.key(0), np.zeros(4, np.int32), numbers
            )
            self._trace_seconds = self._clock() - started
        return self._lowered

    @functools.cached_property
    def _compiled(self) -> tuple[Any, float]:
        started = self._clock()
        return self._lowered.compile(), self._trace_seconds + self._clock() - started

    @functools.cached_property
    def _program_hash(self) -> str:
        return _hash(self._shared.hash, self._other_texts, self._lowered.as_text(), self._shares)

    def key(self, seed: int, steps: int, **settings: float) -> str:
        """A hash of all that determines a run: the traced programs, the data and the arguments."""
        self.lower(**settings)
        numbers = sorted((name, float(value)) for name, value in settings.items())
        return _hash(self._program_hash, jax.default_backend(), seed, steps, numbers)

    def run(
        self,
        seed: int,
        steps: int,
        on_progress: Callable[[int], None] = lambda steps: None,
        **settings: float,
    ) -> Run:
        """Trains for `steps` updates, telling `on_progress` how many more are done."""
        return self.train(seed, steps, on_progress, **settings)[0]

    def train(
        self,
        seed: int,
        steps: int,
        on_progress: Callable[[int], None] = lambda steps: None,
        **settings: float,
    ) -> tuple[Run, Tree, Tree, Tree]:
        """`run`, and with it the final parameters, `aux` and optimizer state."""
        self.lower(**settings)
        (_, compile_seconds), shared = self._compiled, self._shared
        init_key, key = jax.random.split(jax.random.key(seed))
        params, aux = shared.init(shared.data, init_key)
        if seed not in shared.initial_losses:
            shared.initial_losses[seed] = float(shared.evaluate(params, aux, shared.data)["loss"])
        numbers = _as_arrays(settings)
        carry = jax.block_until_ready(self._begin(params, aux, numbers))

        early = {steps_at(share, steps) for share in self._shares} - {steps}
        chunk, stride = -(-steps // _REPORTS), -(-steps // CURVE_POINTS)
        done, trained, seconds, finite, stops = 0, 0, 0.0, True, []
        for last in sorted({*range(chunk, steps, chunk), *early, steps}):
            if finite:
                started = self._clock()
                carry, finite = self._run_steps(
                    carry, key, range(done, last), stride, steps, numbers
                )
                trained = last
                seconds += self._clock() - started
            on_progress(last - done)
            done = last
            if last in early:
                metrics = self._read(carry, key, last / steps, finite)
                stops.append({**metrics, "steps": last, "seconds": seconds})

        metrics, curves = self._read(carry, key, 1.0, finite), _curves(carry, stride, trained)
        initial_loss = shared.initial_losses[seed]
        run = Run(seed, steps, initial_loss, metrics, seconds, compile_seconds, curves, stops)
        return run, carry.params, carry.aux, carry.opt_state

    def _run_steps(
        self, carry: _Carry, key: Any, indices: range, stride: int, steps: int, settings: Any
    ) -> tuple[_Carry, bool]:
        """Runs the steps in `indices`, in calls that take about `_MAX_CALL_SECONDS` at most."""
        (advance, _), shared, finite = self._compiled, self._shared, True
        while chunk := indices[: self._steps_per_call]:
            started = time.perf_counter()
            for first in chunk if shared.stepwise else chunk[:1]:
                span = np.array([first, chunk.stop, stride, steps], np.int32)
                carry, finite = advance(carry, shared.data, key, span, settings)
            finite = bool(finite)
            steps_per_second = len(chunk) / (time.perf_counter() - started)
            self._steps_per_call = math.ceil(_MAX_CALL_SECONDS * steps_per_second)
            indices = indices[len(chunk) :]
        return carry, finite

    def _read(self, carry: _Carry, key: Any, progress: float, finite: bool) -> dict[str, float]:
        """The task's metrics at the weights that the optimizer predicts from."""
        shared, params, aux = self._shared, carry.params, carry.aux
        if (average := self._average(carry.opt_state, params)) is not None:

            def forward(aux: Tree, batch: int) -> Tree:
                batch_key = jax.random.fold_in(key, batch)
                return shared.forward(average, aux, shared.data, batch_key, np.float32(progress))

            params, aux = average, weights.recompute_batch_statistics(forward, aux)
        metrics = shared.evaluate(params, aux, shared.data)
        return {name: float(x) if finite else math.nan for name, x in metrics.items()}


def _curves(carry: _Carry, stride: int, trained: int) -> dict[str, list[float]]:
    ends = np.minimum(np.arange(stride, trained + stride, stride), trained)
    return {
        "step": [int(end) for end in ends],
        "loss": (np.asarray(carry.loss_sums)[: len(ends)] / np.diff(ends, prepend=0)).tolist(),
        "step_size": np.asarray(carry.step_sizes)[: len(ends)].tolist(),
    }


def _as_arrays(settings: dict[str, float]) -> dict[str, np.float32]:
    return {name: np.float32(value) for name, value in settings.items()}


def _hash(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()


def _step_size(opt_state: Tree) -> jax.Array:
    """`stepadapt.step_size`, times Prodigy's or D-Adapt's estimate if there is one; or NaN."""
    try:
        step_size = stepadapt.step_size(opt_state)
    except ValueError:  # the state has no step size, or several
        return jnp.asarray(jnp.nan)
    estimates = [value for _, value in optax.tree.get_all_with_path(opt_state, "estim_lr")]
    return math.prod(estimates, start=step_size)
