"""The running average of the weights, which replaces the final decay in a run without a length."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from stepadapt.core import numerics
from stepadapt.core.numerics import Tree, unwrap_leaf
from stepadapt.core.step import Step
from stepadapt.directions.leaf_info import get_leaf_paths

# The `t`-th weights count `5/(t + 5)`, so the average spans about the last fifth of any run.
_WEIGHT_SCALE = 5


class Average(NamedTuple):
    """A running average of the parameters that the updates were given.

    Attributes:
        mean: The average. If `update` gets no parameters, it is their difference from that.
        next_weights: The weight of the next parameters, for each leaf.
        is_relative: Whether `mean` is such a difference.
        is_enabled: Whether `eval_params` returns the average. With `total_steps` it does not.
    """

    mean: Tree
    next_weights: jax.Array
    is_relative: jax.Array | bool = False
    is_enabled: jax.Array | bool = False


def _update_mean(mean: jax.Array, x: jax.Array, weight: jax.Array) -> jax.Array:
    x = x.astype(mean.dtype)
    return x + numerics.multiply(1 - weight, mean - x)


def update_average(average: Average, step: Step, is_active: jax.Array) -> Average:
    """Adds this step's parameters. A leaf's average starts at its first gradient."""
    weights = average.next_weights
    mean = numerics.map_leaves(_update_mean, (average.mean, step.position), (weights,))
    weights = weights / (1 + is_active * weights / _WEIGHT_SCALE)
    return Average(mean, weights, step.params is None)


def index_by_path(state_tree: Tree, tree: Tree, name: str) -> list[int]:
    """For each leaf of a state's copy of the parameters, the index of that leaf in `tree`."""
    leaves = jax.tree.leaves(tree)
    indices = {path: index for index, path in enumerate(get_leaf_paths(tree))}
    paths = get_leaf_paths(state_tree)
    for path, x in zip(paths, jax.tree.leaves(state_tree), strict=True):
        if path not in indices or jnp.shape(leaves[indices[path]]) != x.shape:
            raise ValueError(
                f"The optimizer averages {path!r} of shape {x.shape}, which {name} lacks. "
                "Pass a tree with the structure of the parameters that were given to `init`."
            )
    return [indices[path] for path in paths]


def eval_params(opt_state: Tree, params: Any) -> Any:
    """The weights to evaluate or ship at this moment. It works under `jit`.

    For `auto()` without `total_steps` they are a running average, which is about as good as the
    end of a run that was planned to stop here. Otherwise they equal `params`. Continue training
    from `params`, and recompute batch statistics for the average.

    Args:
        opt_state: Any optimizer state. Averages are found at any depth.
        params: The current parameters. The result has their structure and dtypes.

    Examples:
        >>> import jax.numpy as jnp, optax, stepadapt
        >>> tx, x = stepadapt.auto(), jnp.ones(2)
        >>> updates, state = tx.update(x, tx.init(x), x)
        >>> print(f"{stepadapt.eval_params(state, jnp.zeros(2))[0]:.3f}")  # a sixth of the way back
        0.167
    """

    def is_average(node: Any) -> bool:
        return isinstance(node, Average)

    leaves, structure = jax.tree.flatten(params)
    for average in filter(is_average, jax.tree.leaves(opt_state, is_leaf=is_average)):
        indices = index_by_path(average.mean, params, "params")
        means, scalars = jax.tree.leaves(average.mean), map(unwrap_leaf, average[1:])
        inputs = [leaves[i] if numerics.is_float(leaves[i]) else None for i in indices]
        for index, x in zip(indices, _read_average(inputs, means, *scalars), strict=True):
            leaves[index] = leaves[index] if x is None else x
    return structure.unflatten(leaves)


@jax.jit
def _read_average(
    leaves: list[Any], means: list[jax.Array], weights: Any, is_relative: Any, is_enabled: Any
) -> list[jax.Array | None]:
    """The average with `leaves` as its next parameters, in their dtypes. A `None` is skipped."""

    def read_leaf(x: jax.Array, mean: jax.Array, weight: jax.Array) -> jax.Array:
        mean = jnp.where(is_relative, mean + x.astype(mean.dtype), mean)
        return jnp.where(is_enabled, _update_mean(mean, x, weight).astype(x.dtype), x)

    return [x if x is None else read_leaf(x, means[i], weights[i]) for i, x in enumerate(leaves)]
