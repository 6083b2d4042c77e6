"""Thesis, Fig. 4.1, 4.2 and 5.2: the loss along one real step, and the models fitted to it."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

import stepadapt
from stepadapt import models, plot
from stepadapt.bench.studies import printed
from stepadapt.bench.studies.runner import Claim, ExperimentRunner, StudyResult
from stepadapt.bench.task import Tree
from stepadapt.bench.train import Trainer

_MODELS = {"linear": models.Linear(), "quadratic": models.Quadratic()}


class _LastStep(NamedTuple):
    """An optimizer's state, with its last step `alpha·v` and the slope at that step's start."""

    inner: optax.OptState
    alpha: jax.Array
    v: Tree
    initial_slope: Any


def _build_recording_pq(**settings: Any) -> optax.GradientTransformation:
    tx = optax.with_extra_args_support(printed.pq(**settings))

    def init(params: Tree) -> _LastStep:
        return _LastStep(
            tx.init(params), jnp.zeros(()), optax.tree.zeros_like(params), jnp.zeros(())
        )

    def update(updates: Tree, state: Any, params: Tree = None, **extra: Any) -> tuple[Tree, Any]:
        step, inner = tx.update(updates, state.inner, params, **extra)
        alpha = stepadapt.step_size(inner)
        v = optax.tree.scale(1 / alpha, step)
        return step, _LastStep(inner, alpha, v, optax.tree.vdot(updates, v))

    return optax.GradientTransformationExtraArgs(init, update)


def _compute_max_error(model: models.Model, line: models.Line, loss_along: Any) -> float:
    """The model's largest error along the step, with its height taken from the step's end."""
    coefficients, end = model.fit(line, ()).coefficients, line.step
    return max(
        abs(
            model.loss(coefficients, a) - model.loss(coefficients, end) - loss_along(a) + line.value
        )
        for a in end * jnp.array([0, 0.5])
    ).item()


def run_study(runner: ExperimentRunner) -> StudyResult:
    """Stops PQ early in a run, and measures its last step on a large sample and on batches."""
    trial = printed.create_trial(runner, runner.data_sets[0], printed.pq, 1e-2, 0.06)
    trainer = Trainer(task := trial.problem.build(), _build_recording_pq)

    @jax.jit
    def compute_loss(a: Any, params: Any, aux: Any, state: Any, data: Any) -> jax.Array:
        moved = optax.tree.add_scale(params, a - state.alpha, state.v)
        return task.evaluate(moved, aux, data)["loss"]

    @jax.jit
    def compute_batch_slope(params: Any, aux: Any, state: Any, data: Any) -> Any:
        grads, _ = jax.grad(task.loss, has_aux=True)(params, aux, data, jax.random.key(0))
        return optax.tree.vdot(grads, state.v)

    figure = plot.new_figure(10, 7)
    axes, errors = figure.subplots(2, 2), {}
    for seed in runner.seeds:
        _, params, aux, state = trainer.train(
            seed, -(-runner.size.steps // 4), lambda _: None, **trial.settings
        )
        point = {"params": params, "aux": aux, "state": state, "data": task.data}
        loss_along, alpha = functools.partial(compute_loss, **point), state.alpha
        ends = [jax.jvp(loss_along, (a,), (jnp.ones_like(a),)) for a in (0 * alpha, alpha)]
        exact = models.Line(alpha, ends[0][1], ends[1][1], ends[0][0], ends[1][0])
        noisy = exact._replace(
            initial_slope=state.initial_slope, slope=compute_batch_slope(**point)
        )
        for row, (source, line) in zip(axes, {"exact": exact, "batch": noisy}.items(), strict=True):
            for ax, (name, model) in zip(row, _MODELS.items(), strict=True):
                errors.setdefault((source, name), []).append(
                    _compute_max_error(model, line, loss_along)
                )
                if seed == runner.seeds[0]:  # with a `beta` large enough for the move to show
                    plot.fitted_model(
                        model, line, float(alpha / abs(line.slope)) / 2, ax, loss_along
                    )
                    ax.set_title(f"{name} model, {source} slopes")

    def check_claim(source: str) -> Claim:
        linear, quadratic = (np.median(errors[source, name]) for name in _MODELS)
        return Claim(
            f"With {source} slopes, the quadratic model is closer to the loss than the linear",
            f"largest error {quadratic:.1e} against {linear:.1e}",
            quadratic < linear,
        )

    return StudyResult(figure, [check_claim("exact"), check_claim("batch")])
