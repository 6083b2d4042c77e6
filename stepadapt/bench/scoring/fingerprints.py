"""Fingerprints that tell whether a stored score or baseline is still current."""

import hashlib
import math
from typing import Any

import jax
import jax.numpy as jnp
import optax

import stepadapt
from stepadapt.bench import tasks
from stepadapt.bench.candidates import Candidate, OptimizerFactoryArguments
from stepadapt.bench.scoring import weights
from stepadapt.bench.task import Tree
from stepadapt.bench.train import VALIDATION_INTERVAL

_PROTOCOL_VERSION = 2  # incremented when the tuning protocol changes, so that baselines are retuned
# One leaf of each kind that a direction treats differently.
_PROBE_SHAPES = {
    "conv": {"kernel": (3, 3, 4, 8)},
    "dense": {"kernel": (16, 32), "bias": (32,)},
    "embed": {"embedding": (64, 16)},
}
# `auto` takes other branches on a tree without matrices, such as a curve's parameters.
_MATRIX_FREE_PROBE_SHAPES = {"curve": {"offset": (), "coefficients": (4,)}}


def compute_task_fingerprint(task_name: str) -> str:
    """Returns the task's settings and the protocol version, without its builder's name."""
    spec = tasks.spec(task_name)
    return f"{spec.format_settings()}, {spec.default_adam}, format {_PROTOCOL_VERSION}"


def compute_optimizer_fingerprint(candidate: Candidate) -> str:
    """Hashes the optimizer's program, lowered for the CPU on a small fixed parameter tree.

    The program covers `init`, `update`, the evaluated weights and, if the candidate uses it,
    `observe_validation`. Its text can differ between versions of JAX and Optax. A search over
    boldness is Python code, so it contributes its trials on a fixed metric.
    """
    arguments = OptimizerFactoryArguments(1000, 0.0 if candidate.default_decay else 0.1, 50.0)

    def run_probe(params: Tree, grads: Tree, value: jax.Array, settings: dict[str, Any]) -> Any:
        tx = optax.with_extra_args_support(candidate.build(arguments, **settings))
        state = tx.init(params)
        updates, state = tx.update(
            grads, state, params, value=value, grad=grads, value_fn=optax.tree.norm
        )
        if candidate.observes_validation:
            state = stepadapt.observe_validation(state, grads, params)
        return jax.tree.leaves((updates, state, weights.get_eval_params(state, params)))

    def lower_probe(layers: Tree) -> str:
        params = {
            layer: {name: jax.ShapeDtypeStruct(x, jnp.float32) for name, x in shapes.items()}
            for layer, shapes in layers.items()
        }
        traced = jax.jit(run_probe).trace(params, params, 1.0, candidate.get_default_settings())
        return traced.lower(lowering_platforms=("cpu",)).as_text()

    parts = [lower_probe(_PROBE_SHAPES)]
    if candidate.factory is stepadapt.auto:
        parts.append(lower_probe(_MATRIX_FREE_PROBE_SHAPES))
    if candidate.observes_validation:
        parts.append(f"interval {VALIDATION_INTERVAL}")
    if candidate.search:

        def record_trial(boldness: float) -> float:
            parts.append(f"{boldness:.4g}")
            return math.log(2 * boldness) ** 2

        candidate.search(record_trial, 0)
    return hashlib.sha256("\n".join(parts).encode()).hexdigest()[:32]
