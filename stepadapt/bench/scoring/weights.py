"""Selects the weights and the batch statistics that a run is evaluated with."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

import stepadapt
from stepadapt.bench.task import Tree

# About the effective window of a running average of batch statistics.
_BATCH_COUNT = 32


class AveragedState(NamedTuple):
    """The state of an optimizer that is evaluated at an average of its iterates."""

    sample_count: jax.Array
    average: Tree


def _find_nodes(tree: Tree, node_type: type) -> list[Any]:
    nodes = jax.tree.leaves(tree, is_leaf=lambda node: isinstance(node, node_type))
    return [node for node in nodes if isinstance(node, node_type)]


def get_eval_params(opt_state: Tree, params: Tree) -> Tree:
    """Returns the average that `opt_state` predicts from, or `params` if it keeps none."""
    for state in _find_nodes(opt_state, AveragedState):
        return state.average
    for state in _find_nodes(opt_state, optax.contrib.ScheduleFreeState):
        return optax.contrib.schedule_free_eval_params(state, params)
    return stepadapt.eval_params(opt_state, params)


def get_batch_statistics_mask(aux: Tree) -> list[bool]:
    """Returns, for each leaf of `aux`, whether it is a Linen or NNX running statistic."""

    def is_nnx_statistic(node: Any) -> bool:
        return type(node).__name__ == "BatchStat"  # by name, since NNX may not be importable

    return [
        is_nnx_statistic(node) or "batch_stats" in jax.tree_util.keystr(path)
        for path, node in jax.tree.leaves_with_path(aux, is_leaf=is_nnx_statistic)
        for _ in jax.tree.leaves(node)
    ]


def recompute_batch_statistics(forward: Callable[[Tree, int], Tree], aux: Tree) -> Tree:
    """Returns `aux` with its batch statistics recomputed and its other leaves unchanged.

    Args:
        forward: `(aux, batch_index) -> aux`, at the weights to evaluate.
        aux: The value after training, which has the statistics of the last iterate.
    """
    (leaves, treedef), mask = jax.tree.flatten(aux), get_batch_statistics_mask(aux)
    if not any(mask):
        return aux

    def replace_statistics(statistics: Any) -> Tree:
        replacements = iter(statistics)
        return treedef.unflatten(
            next(replacements) if is_statistic else leaf
            for leaf, is_statistic in zip(leaves, mask, strict=True)
        )

    def get_statistics(tree: Tree) -> list[np.ndarray]:
        pairs = zip(jax.tree.leaves(tree), mask, strict=True)
        return [np.asarray(leaf) for leaf, is_statistic in pairs if is_statistic]

    # A batch maps `s` to `m·s + (1 − m)·batch_value`. Starting from 0 and from 1 gives `m`, and so
    # `batch_value`; letting the old value decay instead would take hundreds of batches.
    old_values = get_statistics(aux)
    zeros, ones = (replace_statistics(map(f, old_values)) for f in (np.zeros_like, np.ones_like))
    from_zero = [get_statistics(forward(zeros, index)) for index in range(_BATCH_COUNT)]
    new_values = []
    for old_value, from_one, *samples in zip(
        old_values, get_statistics(forward(ones, 0)), *from_zero, strict=True
    ):
        weight = 1 - np.median(from_one - samples[0])  # 0 for a frozen layer
        new_value = np.mean(samples, axis=0) / weight if weight > 0 else old_value
        new_values.append(jnp.asarray(new_value, old_value.dtype))
    return replace_statistics(new_values)
