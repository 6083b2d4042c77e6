"""Reads a rule's step size and diagnostics from any optimizer state."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from stepadapt.core.adapt import AdaptState
from stepadapt.core.numerics import Tree, unwrap_leaf
from stepadapt.core.state import RuleState, is_rule_state
from stepadapt.directions.leaf_info import get_leaf_paths


def _find_nodes(tree: Tree, predicate: Callable[[Any], bool]) -> dict[str, Any]:
    """The outermost nodes of `tree` that satisfy `predicate`, by path."""
    return {
        jax.tree_util.keystr(path, simple=True, separator="/"): node
        for path, node in jax.tree.leaves_with_path(tree, is_leaf=predicate)
        if predicate(node)
    }


def _find_rule_states(opt_state: Tree) -> dict[str, RuleState]:
    """Every rule's state in `opt_state`, at any depth, by path.

    A state inside `adapt` is given that guard's `driver.skips`.
    """
    states = _find_nodes(opt_state, is_rule_state)
    for prefix, outer in _find_nodes(opt_state, lambda x: isinstance(x, AdaptState)).items():
        for path, state in _find_rule_states(outer._asdict()).items():
            driver = state.driver._replace(skips=state.driver.skips or outer.skips)
            states[f"{prefix}/{path}".removeprefix("/")] = state._replace(driver=driver)
    return states


@functools.lru_cache(maxsize=16)
def _index_rule_states(structure: Any) -> dict[str, RuleState]:
    """The rules' states, with leaf indices for arrays. Cached, to keep a logging loop fast."""
    return _find_rule_states(structure.unflatten(range(structure.num_leaves)))


def _get_diagnostics_by_path(opt_state: Tree) -> dict[str, dict[str, jax.Array]]:
    leaves, structure = jax.tree.flatten(opt_state)
    scalars = {}
    for path, state in _index_rule_states(structure).items():
        driver = state.driver
        indices = driver.report | {"alpha": state.alpha, "skipped": driver.skips.skipped}  # pyright: ignore
        indices |= {name: getattr(driver, name) for name in ("update_rms", "steps", "held")}
        arrays = {name: leaves[unwrap_leaf(index)] for name, index in indices.items()}
        scalars[path] = _add_step_size(arrays, leaves[unwrap_leaf(driver.multiplier)])
    return scalars


@jax.jit
def _add_step_size(scalars: dict[str, Any], multiplier: jax.Array) -> dict[str, jax.Array]:
    """Also copies the scalars, so that they outlive a state that is donated to the next step."""
    return jax.tree.map(jnp.copy, scalars) | {"step_size": scalars["alpha"] * multiplier}


def _require_rules[T](by_path: dict[str, T], opt_state: Tree) -> dict[str, T]:
    if not by_path:
        raise ValueError(
            f"Found no stepadapt rule in this {type(opt_state).__name__}. Pass the optimizer's "
            "state: what `tx.init` returned, `state.opt_state` or `optimizer.opt_state`. For a "
            "plain Optax optimizer, `step_size` needs `optax.inject_hyperparams`."
        )
    return by_path


def _has_learning_rate(node: Any) -> bool:
    return isinstance(node, tuple) and "learning_rate" in getattr(node, "hyperparams", ())


def step_size(opt_state: Tree) -> jax.Array:
    """The step size last applied, schedule included. It works under `jit`.

    Where leaves have step sizes of their own, it is the one that would give an update of the same
    length. `step_sizes` gives them all.

    Args:
        opt_state: An optimizer state with one rule in it, at any depth. Without a rule, one
            `learning_rate` of `optax.inject_hyperparams` is read instead.

    Examples:
        >>> import jax.numpy as jnp, stepadapt
        >>> tx, x = stepadapt.hd_momentum(init_step_size=0.5, schedule=lambda t: 0.5), jnp.ones(3)
        >>> updates, state = tx.update(x, tx.init(x))
        >>> print(stepadapt.step_size(state))
        0.25
    """
    values = {path: x["step_size"] for path, x in _get_diagnostics_by_path(opt_state).items()}
    kind = "rules" if values else "learning rates"
    values = values or {
        path: jnp.copy(unwrap_leaf(state.hyperparams["learning_rate"]))
        for path, state in _find_nodes(opt_state, _has_learning_rate).items()
    }
    if len(_require_rules(values, opt_state)) > 1:
        raise ValueError(
            f"Found {len(values)} {kind}, at {' and '.join(values)}. Pass the part of the state "
            "that holds one, or use `diagnostics` to read every rule."
        )
    return values.popitem()[1]


def step_sizes(opt_state: Tree, params: Tree) -> dict[str, jax.Array]:
    """The step size last applied to each parameter, by path. It works under `jit`.

    Args:
        opt_state: An optimizer state with rules in it, at any depth.
        params: The parameters, for their paths. Those that no rule trains are left out.

    Examples:
        >>> import jax.numpy as jnp, stepadapt
        >>> tx, params = stepadapt.hd_momentum(0.5), {"layer": {"bias": jnp.ones(3)}}
        >>> print(stepadapt.step_sizes(tx.init(params), params)["layer/bias"])
        0.5
    """
    states = _require_rules(_find_rule_states(opt_state), opt_state)
    paths, result = get_leaf_paths(params), {}
    for state in states.values():
        # Under `optax.partition`, the rule's copies of the parameters show which leaves it trains.
        fields = [set(get_leaf_paths(field)) for field in state[1:-1] if field is not None]
        subset = max(filter(set(paths).issuperset, fields), key=len, default=None)
        if subset == set() and len(states) > 1:
            continue
        trained = [path for path in paths if not subset or path in subset]
        driver = state.driver
        applied = unwrap_leaf(state.alpha) * unwrap_leaf(driver.multiplier)
        ratios = jnp.ones_like(applied, shape=len(trained))
        ratios = ratios if driver.leaf_ratios is None else unwrap_leaf(driver.leaf_ratios)
        if len(ratios) != len(trained):
            raise ValueError(
                f"The rule has step sizes for {len(ratios)} leaves, but params has {len(trained)}. "
                "Pass the parameters that were given to `init`."
            )
        result |= dict(zip(trained, jnp.unstack(applied * ratios), strict=True))
    return result


def diagnostics(opt_state: Tree) -> dict[str, jax.Array]:
    """A flat dict of scalars for any logger. It works under `jit`.

    Every rule gives `step_size`, `alpha` (the same before the schedule), `update_rms`, `steps`,
    `held` and `skipped`, and adds its own. With several rules, each key starts with its rule's
    path in the state.

    Args:
        opt_state: An optimizer state with rules in it, at any depth.

    Examples:
        >>> import jax.numpy as jnp, stepadapt
        >>> tx, x = stepadapt.pq_momentum(), jnp.ones(3)
        >>> updates, state = tx.update(x * jnp.nan, tx.init(x))
        >>> print(stepadapt.diagnostics(state)["skipped"])
        1
    """
    by_path = _require_rules(_get_diagnostics_by_path(opt_state), opt_state)
    return {
        f"{path}/{name}" if len(by_path) > 1 else name: value
        for path, scalars in by_path.items()
        for name, value in scalars.items()
    }
