"""A whole training step, through Optax alone, `TrainState` and `nnx.Optimizer`."""

import functools
import importlib
from collections.abc import Callable
from typing import Any

import jax
import optax
from flax.training.train_state import TrainState

from stepadapt.bench.speed import models, timing, updates
from stepadapt.bench.tables import Table, fixed, number
from stepadapt.bench.task import Task, Tree

_ROUNDS = 7


def _create_optax_step(task: Task, tx: Any, params: Tree, aux: Tree) -> Callable[[], Any]:
    def step(carry: Any, data: Tree) -> Any:
        params, state = carry
        deltas, state = tx.update(
            updates.create_gradient_fn(task, aux)(params, data), state, params
        )
        return optax.apply_updates(params, deltas), state

    jitted = jax.jit(step, donate_argnums=0)
    return timing.create_stepper(lambda carry: jitted(carry, task.data), (params, tx.init(params)))


def _create_train_state_step(task: Task, tx: Any, params: Tree, aux: Tree) -> Callable[[], Any]:
    def step(state: TrainState, data: Tree) -> TrainState:
        key = jax.random.key(state.step)
        grads, _ = jax.grad(task.loss, has_aux=True)(state.params, aux, data, key)
        return state.apply_gradients(grads=grads)

    jitted = jax.jit(step, donate_argnums=0)
    state = TrainState.create(apply_fn=None, params=params, tx=tx)
    return timing.create_stepper(lambda state: jitted(state, task.data), state)


def _create_nnx_step(task: Task, tx: Any, params: Tree, aux: Tree) -> Callable[[], Any]:
    from flax import nnx

    class Weights(nnx.Module):
        def __init__(self) -> None:
            self.tree = nnx.data(jax.tree.map(nnx.Param, params))

    @nnx.jit(donate_argnums=(0, 1))
    def step(model: Weights, optimizer: nnx.Optimizer, data: Tree) -> jax.Array:
        def loss(model: Weights) -> jax.Array:
            arrays = jax.tree.unflatten(structure, jax.tree.leaves(model.tree))
            return task.loss(arrays, aux, data, key)[0]

        key = jax.random.key(optimizer.step[...])
        value, grads = nnx.value_and_grad(loss)(model)
        optimizer.update(model, grads)
        return value

    structure, model = jax.tree.structure(params), Weights()
    optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
    return lambda: step(model, optimizer, task.data)


def tabulate_steps(model: str) -> Table:
    """Times Adam's step and `auto`'s. The large batch hides the interface, so it runs once."""
    build, small, large, unit = models.MODELS[model]
    rows, cases = [], [("Optax", _create_optax_step, batch) for batch in (large, small)]
    cases.append(("TrainState", _create_train_state_step, small))
    try:
        importlib.import_module("flax.nnx")
        cases.append(("NNX", _create_nnx_step, small))
    except ImportError:
        rows.append(["NNX does not import with this JAX: install the nnx extra", "–", "–", "–"])
    first = build(small)
    start = functools.partial(jax.jit(first.init), first.data, jax.random.key(0))
    for interface, create_step, batch in cases:
        calls = {
            name: create_step(build(batch), updates.SUBJECTS[name](updates.TOTAL_STEPS), *start())
            for name in ("adam", "auto")
        }
        adam, auto = timing.time_interleaved(calls, _ROUNDS).values()
        figures = number(1e3 * adam), number(1e3 * auto), fixed(auto / adam)
        rows.append([f"{batch:,} {unit}, {interface}", *figures])
    return Table(["batch, interface", "Adam ms", "auto ms", "ratio"], rows)
