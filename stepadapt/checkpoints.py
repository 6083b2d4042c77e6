"""Restores optimizer states that an earlier release saved.

A state is handled as a flat dict from paths to arrays. Every path ends in a slash, so that a
prefix matches whole components.
"""

import re
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from stepadapt.core.numerics import Tree

Arrays = dict[str, Any]

# Each table lists regular-expression substitutions on a path within one rule's state, in order.
_FORMAT_1_TO_2 = (
    (r"^(?!alpha/|schedule_peak/|ledger/)", "inner/"),
    (r"^ledger/updates_seen/", "steps/"),
    (r"^ledger/", ""),
    (r"^inner/floor/", "inner/limits/"),
)
_PROXIMAL_FORMAT_1_TO_2 = ((r"^inner/(?=typical_slope/|v_norm/|reach/|limits/)", "inner/region/"),)
_FORMAT_2_TO_3 = (
    (r"^(?!alpha/|inner/)", "driver/"),
    (r"^driver/applied/", "driver/multiplier/"),
    (r"^driver/leaf_alphas/", "driver/leaf_ratios/"),
)
_LIMITS_FORMAT_2_TO_3 = (
    (r"^region/typical_slope/", "region/mean_slope/"),
    (r"^region/reach/", "region/expected_v_dot_params/"),
    (r"limits/mean_move/$", "limits/mean_update_norm/"),
    (r"limits/usual_norm/$", "limits/mean_v_norm/"),
    (r"limits/game/age/$", "limits/norm_limit/active_steps/"),
    (r"limits/game/level/$", "limits/norm_limit/log_norm/"),
    (r"limits/game/first_level/$", "limits/norm_limit/initial_log_norm/"),
    (r"limits/game/lowest_level/$", "limits/norm_limit/min_log_norm/"),
    (r"limits/game/rise/$", "limits/norm_limit/max_increase/"),
    (r"limits/game/size/$", "limits/norm_limit/params_norm/"),
)
# Fields that a format lacks, which start as in a new run.
_ABSENT_FROM_FORMAT_2 = r"driver/(output_sign|report)/"
_ABSENT_FROM_FORMAT_1 = r"driver/schedule_peak/|(region/)?limits/(mean_v_norm|norm_limit)/"


def _flatten(tree: Tree) -> Arrays:
    """The leaves by path, without the trailing `value` that some serializers give Flax's boxes.

    Repeats are removed too, since a field can itself be named `value`.
    """
    return {
        re.sub(r"(/value)+$", "", jax.tree_util.keystr(path, simple=True, separator="/")) + "/": x
        for path, x in jax.tree.leaves_with_path(tree)
    }


def _get_subtree(arrays: Arrays, prefix: str) -> Arrays:
    return {path.removeprefix(prefix): x for path, x in arrays.items() if path.startswith(prefix)}


def _select(arrays: Arrays, pattern: str) -> Arrays:
    return {path: x for path, x in arrays.items() if re.match(pattern, path)}


def _rename(arrays: Arrays, substitutions: tuple[tuple[str, str], ...]) -> Arrays:
    for pattern, replacement in substitutions:
        arrays = {re.sub(pattern, replacement, path): x for path, x in arrays.items()}
    return arrays


def _migrate_horizon(saved: Arrays, fresh: Arrays) -> Arrays:
    """Keeps `θ₀`, the average, the counts and the step sizes. The rest starts as in a new run.

    The next update measures `θ₀` again, and sets the multipliers that give the same step sizes.
    """
    kept = _select(saved, r"alpha/|origin/|average/mean/|driver/")
    kept = {path: x for path, x in kept.items() if path in fresh or "driver/" not in path}
    steps = np.full(np.shape(fresh["ages/"]), saved["driver/steps/"])
    kept["ages/"] = np.maximum(steps - saved.get("leaves/idle/", 0), 0)
    if "average/next_weight/" in saved:
        kept["average/next_weights/"] = np.full(steps.shape, saved["average/next_weight/"])
        kept["average/is_relative/"], kept["average/is_enabled/"] = saved["average/relative/"], True
    return _select(fresh, "(?!origin/)") | kept


def _migrate_expected_descent(saved: Arrays, fresh: Arrays) -> Arrays:
    """Keeps the estimates that the rule still has. The others start as in a new run."""
    return fresh | {path: x for path, x in saved.items() if path in fresh}


def _migrate_rule(saved: Arrays, fresh: Arrays) -> Arrays:
    """One rule's state in format 3, from format 1 or 2. `fresh` is its state in a new run."""
    is_format_1 = "ledger/updates_seen/" in saved
    if is_format_1:
        saved = _rename(saved, _FORMAT_1_TO_2)
        saved = _rename(saved, _PROXIMAL_FORMAT_1_TO_2 if "inner/line/step/" in saved else ())
    saved = _rename(saved, _FORMAT_2_TO_3)
    if not _select(fresh, "inner/"):
        saved = _rename(saved, ((r"^inner/", ""),))
    if "limits/mean_alpha/" in saved or "region/limits/mean_alpha/" in saved:
        saved = _rename(saved, _LIMITS_FORMAT_2_TO_3)

    alpha = np.asarray(saved["alpha/"])
    for path in saved.keys() & {"driver/multiplier/", "driver/leaf_ratios/"}:
        saved[path] = np.asarray(saved[path]) / np.where(alpha == 0, 1, alpha)
    saved = _select(fresh, _ABSENT_FROM_FORMAT_2) | saved

    if "log_move/" in saved and "driver/report/progress/" in fresh:
        saved = _migrate_horizon(saved, fresh)
    elif "smoothness/" in saved and "driver/report/L/" in fresh:
        saved = _migrate_expected_descent(saved, fresh)
    if is_format_1:
        # Format 1 stored scalars that a configuration did not use, and skip counts inside `adapt`.
        saved = {path: x for path, x in saved.items() if path in fresh or np.ndim(x)}
        saved = _select(fresh, _ABSENT_FROM_FORMAT_1) | saved
    return saved


def upgrade(saved: Any, like: Tree) -> Tree:
    """A state in the current format, from a checkpoint of this release or an earlier one.

    Training resumes from the same step size and count. A current state is returned unchanged.

    Args:
        saved: What `flax.serialization.msgpack_restore`, or Orbax without a target, gives.
        like: `tx.init(params)`; or whatever was saved around it, such as a `TrainState`. The
            result has its structure, dtypes and shardings.

    Raises:
        ValueError: The checkpoint is of another optimizer, or of other parameters.

    Examples:
        >>> import jax.numpy as jnp, stepadapt
        >>> from flax import serialization
        >>> tx, x = stepadapt.pq_momentum(), jnp.ones(3)
        >>> content = serialization.to_bytes(tx.update(x, tx.init(x))[1])
        >>> state = stepadapt.upgrade(serialization.msgpack_restore(content), tx.init(x))
        >>> print(stepadapt.diagnostics(state)["steps"])
        1
    """
    arrays, fresh = _flatten(saved), _flatten(like)
    marker = "driver/orientation/"
    for prefix in [path.removesuffix(marker) for path in fresh if path.endswith(marker)]:
        rule = _get_subtree(arrays, prefix)
        if rule.keys() & {"orientation/", "ledger/orientation/"}:
            rule = _migrate_rule(rule, _get_subtree(fresh, prefix))
            arrays = {path: x for path, x in arrays.items() if not path.startswith(prefix)}
            arrays |= {prefix + path: x for path, x in rule.items()}
    for path in arrays.keys() - fresh.keys():
        # `inject_hyperparams` saved the default of 0 that is now `None`.
        if path.endswith("hyperparams/weight_decay/") and not np.any(arrays[path]):
            del arrays[path]
    arrays = _select(fresh, r"(.*/)?hyperparams/boldness/") | arrays
    for prefix in [path.removesuffix("priors/") for path in fresh if path.endswith("priors/")]:
        # An explicit `weight_decay` leaves the adaptive one out of the horizon rule's state.
        if prefix + "direction_rms/" in arrays:
            decay = _select(fresh, re.escape(prefix + "decay/"))
            unused = _select(arrays, re.escape(prefix + "decay/")).keys() - decay.keys()
            arrays = {path: x for path, x in (decay | arrays).items() if path not in unused}

    if differences := sorted(arrays.keys() ^ fresh.keys()):
        path = differences[0]
        raise ValueError(
            f"The checkpoint {'lacks' if path in fresh else 'has'} {path[:-1]!r}, unlike this "
            "optimizer's state. Build `like` with the optimizer and parameters that were saved."
        )
    leaves = [_restore_leaf(arrays[path], x, path) for path, x in fresh.items()]
    return jax.tree.structure(like).unflatten(leaves)


def _restore_leaf(saved: Any, like: Any, path: str) -> Any:
    """`saved`, with the dtype and sharding of `like`."""
    if np.shape(saved) == (0,) and np.shape(like) == (1,):
        return like  # a per-leaf vector of a rule without parameters, which is now padded
    if np.shape(saved) != np.shape(like):
        raise ValueError(
            f"The checkpoint's {path[:-1]!r} has shape {np.shape(saved)}, and this optimizer's "
            f"has {np.shape(like)}. Build `like` with the parameters that were saved."
        )
    if not isinstance(like, jax.Array | jax.ShapeDtypeStruct):
        return saved
    sharding = like.sharding if getattr(like, "committed", True) else None
    return jax.device_put(jnp.asarray(saved, like.dtype), sharding)
