"""The adaptive weight decay of the horizon rule: hypergradient descent on its logarithm.

Validation gradients drive it. Without them, an estimate of overfitting does.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from stepadapt.averaging import index_by_path
from stepadapt.core import inner_products, numerics
from stepadapt.core.numerics import AxisName, Scalar, Tree, safe_divide, unwrap_leaf
from stepadapt.core.state import map_rule_states
from stepadapt.core.step import Step
from stepadapt.rules.constants import HORIZON_OFFSET, Constants
from stepadapt.rules.prior import Prior, find_matrices

# Above the prior, the decay per step grows with this power of the multiplier. Below 1, the
# training signal can offset a decay that is too strong.
_DECAY_EXPONENT = 0.75
# The drift is averaged over the last fifth of the run.
_DRIFT_WEIGHT = 5
# The estimate's rate on the log weight decay, times the horizon.
_DRIFT_RATE = 32.0
# A step-size signal below this means that the weights lag behind the data: underfitting.
_UNDERFITTING_SIGNAL = -0.4
# The relative excess of the drift that a step-size signal of about -1 cancels.
_MAX_EXCESS_DRIFT = 1.15
# The estimate takes over again once this fraction of the horizon has passed without validation.
_VALIDATION_TIMEOUT = 0.25
# The hypergradient rate on validation slopes, times the horizon.
_VALIDATION_RATE = 8.0
# Validation gradients may raise the decay until a step removes this fraction of the weights.
_MAX_DECAY_PER_STEP = 0.2


class DecayState(NamedTuple):
    """The adaptive weight decay.

    Attributes:
        log_strength: The logarithm of the decay per step, times the horizon, over `min_decay`.
        is_decayed: 1 for each leaf that the last update decayed.
        is_pretrained: 1 for each leaf that decays towards its initial values.
        mean_growth: A moving average of the squared displacement that updates add.
        mean_squared_update: The same average of the updates' squared norm.
        mean_abs_slope: A moving average of the validation slope's magnitude; 0 before the first.
        last_validation_step: The update count at the last validation gradient.
    """

    log_strength: Scalar
    is_decayed: jax.Array
    is_pretrained: jax.Array
    mean_growth: Scalar = 0.0
    mean_squared_update: Scalar = 0.0
    mean_abs_slope: Scalar = 0.0
    last_validation_step: Scalar = 0.0


def subtract_target(x: jax.Array, origin: jax.Array, mean: Any, is_pretrained: Any) -> jax.Array:
    """`x` minus what it decays towards: its initial values if pretrained, or else their mean."""
    return x - jnp.where(is_pretrained > 0, origin, mean.astype(x.dtype))


def select_leaves(
    state: DecayState | None, step: Step, is_active: jax.Array, prior: Prior
) -> DecayState:
    """Marks the leaves to decay: those with a gradient and two or more axes, unless masked."""
    if state is None:
        raise ValueError(
            "The state was created with a `weight_decay`, and has no adaptive one. Pass "
            "`weight_decay` again, or convert it with stepadapt.upgrade(state, tx.init(params))."
        )
    is_decayed = is_active * step.scalar(find_matrices(step.g)) * step.decay_mask
    return state._replace(is_decayed=is_decayed, is_pretrained=prior.is_pretrained)


def compute_rates(
    state: DecayState, ages: jax.Array, priors: jax.Array, log_multipliers: jax.Array, c: Constants
) -> jax.Array:
    """Each leaf's weight decay in AdamW's units. At the prior, a step removes `strength / H`."""
    logs = state.log_strength + (_DECAY_EXPONENT - 1) * jnp.maximum(log_multipliers, 0)
    strengths = state.is_decayed * c.min_decay * jnp.exp(logs)
    return safe_divide(strengths, (ages + HORIZON_OFFSET) * priors)


def estimate_overfitting(
    state: DecayState,
    step: Step,
    alpha: jax.Array,
    v_dot_displacement: jax.Array,
    step_signal: Scalar,
    constants: Constants,
) -> DecayState:
    """Raises the decay while the weights drift further than noise explains, and else lowers it.

    On fresh batches, noise adds a fixed multiple of `‖update‖²` to `‖θ − θ₀‖²` at each step, or
    less where the loss has curvature. The noise of repeated examples accumulates, and adds more.
    The drift is that multiple, weight decay aside.
    """
    count, lengths = step.scalar(step.count), state.is_decayed * alpha * step.multiplier
    squared_update = jnp.sum(lengths**2 * step.leaf_dots(step.v, step.v))
    growth = 2 * jnp.sum(lengths * v_dot_displacement) + squared_update
    weight = jnp.minimum(_DRIFT_WEIGHT / (count + 1), 1)
    growth = numerics.update_average(state.mean_growth, growth, weight)
    squared_update = numerics.update_average(state.mean_squared_update, squared_update, weight)
    drift = safe_divide(growth, squared_update)
    underfitting = jnp.maximum(_UNDERFITTING_SIGNAL - step_signal, 0)
    # The bound lets underfitting outweigh the unlimited drift of a run without noise.
    excess = jnp.minimum(drift / constants.max_drift - 1, _MAX_EXCESS_DRIFT)
    signal = jnp.clip(4 * (excess - 2 * underfitting), -1, 1)

    # Drift in the first steps is learning. Drift that begins late means a large dataset, which
    # needs less decay. So the rate peaks in between.
    horizon = count + HORIZON_OFFSET
    rate = _DRIFT_RATE / horizon * jnp.minimum(constants.decay_steps / horizon, 1)
    rate *= step.share_of_peak * jnp.minimum(safe_divide(count, constants.decay_steps), 1) ** 2
    is_recent = count - state.last_validation_step < _VALIDATION_TIMEOUT * horizon
    rate = jnp.where((state.mean_abs_slope > 0) & is_recent, 0, rate)
    limit = jnp.maximum(jnp.log(constants.max_decay / constants.min_decay), state.log_strength)
    return state._replace(
        log_strength=jnp.clip(state.log_strength + rate * signal, 0, limit),
        mean_growth=growth,
        mean_squared_update=squared_update,
    )


def _compute_validation_slope(rule_state: Any, grads: Tree, axis_name: AxisName) -> jax.Array:
    """The validation loss's derivative as the decayed weights move away from their targets.

    It is taken along the averaged weights. The iterate's own noise would always favor decay.
    """
    decay, average = rule_state.decay, rule_state.average.mean
    indices = index_by_path(average, grads, "validation_grads")
    offsets = numerics.map_leaves(
        subtract_target,
        (average, rule_state.origin),
        (unwrap_leaf(rule_state.statistics.mean), unwrap_leaf(decay.is_pretrained)),
    )
    leaves, is_decayed = jax.tree.leaves(grads), unwrap_leaf(decay.is_decayed)
    if axis_name is None:
        axis_name = jax.sharding.get_abstract_mesh().manual_axes
    slopes = inner_products.leaf_dots(
        offsets, [leaves[i] for i in indices], is_decayed.dtype, axis_name
    )
    return jnp.sum(is_decayed * slopes)


def _step_on_validation_slope(rule_state: Any, slope: jax.Array) -> Any:
    """One hypergradient step on `log_strength`."""
    old = DecayState(*map(unwrap_leaf, rule_state.decay))
    count = unwrap_leaf(rule_state.driver.steps).astype(slope.dtype)
    signal, mean_abs = numerics.normalize_slope(slope, old.mean_abs_slope)
    horizon = count + HORIZON_OFFSET
    rate = jnp.minimum(_VALIDATION_RATE * (count - old.last_validation_step) / horizon, 1)
    limit = jnp.log(_MAX_DECAY_PER_STEP * horizon / Constants().min_decay)
    new = old._replace(
        log_strength=jnp.clip(old.log_strength + rate * signal, 0, limit),
        mean_abs_slope=mean_abs,
        last_validation_step=count,
    )
    is_usable = jnp.isfinite(slope) & (slope != 0)
    new = jax.tree.map(lambda x, y: jnp.where(is_usable, x, y), new, old)

    # Mapping over the old fields keeps NNX's variables around the new arrays.
    driver, factor = rule_state.driver, jnp.exp(new.log_strength - old.log_strength)
    own_decay = jax.tree.map(lambda x: factor * x, driver.report["own_decay"])
    return rule_state._replace(
        decay=jax.tree.structure(rule_state.decay).unflatten(new),
        driver=driver._replace(report=driver.report | {"own_decay": own_decay}),
    )


def observe_validation(
    opt_state: Tree, validation_grads: Tree, params: Tree, *, axis_name: AxisName = None
) -> Tree:
    """Returns `opt_state` after one hypergradient step on the weight decay. It works under `jit`.

    The decay rises if smaller weights would lower the validation loss, and falls if larger ones
    would. Call it at any interval from one batch every 10 updates to the whole split once an
    epoch. A gradient that is not finite is ignored.

    Args:
        opt_state: An optimizer state with `auto` or `scale_by_horizon` in it, at any depth.
        validation_grads: The gradient of the loss on validation data, at `params`.
        params: The current parameters, or `eval_params` of them.
        axis_name: Inside `pmap`, the axes that parameters are sharded over. `shard_map`'s are
            found without it.

    Raises:
        ValueError: No weight decay in `opt_state` is adaptive, or the trees do not match.

    Examples:
        >>> import jax.numpy as jnp, stepadapt
        >>> tx, w = stepadapt.auto(100), jnp.eye(2)
        >>> updates, state = tx.update(w, tx.init(w), w)
        >>> before = stepadapt.diagnostics(state)["own_decay"]
        >>> state = stepadapt.observe_validation(state, w, w)  # ½‖w‖² favors smaller weights
        >>> print(stepadapt.diagnostics(state)["own_decay"] > before)
        True
    """
    adaptive_states = []

    def observe(rule_state: Any) -> Any:
        is_adaptive = isinstance(getattr(rule_state, "decay", None), DecayState)
        if not is_adaptive or not jax.tree.leaves(rule_state.origin):
            return rule_state
        adaptive_states.append(rule_state)
        index_by_path(rule_state.origin, params, "params")
        slope = _compute_validation_slope(rule_state, validation_grads, axis_name)
        return _step_on_validation_slope(rule_state, slope)

    new_state = map_rule_states(observe, opt_state)
    if not adaptive_states:
        raise ValueError(
            f"No weight decay in this {type(opt_state).__name__} is adaptive. observe_validation "
            "needs the state of stepadapt.auto or scale_by_horizon, built without `weight_decay`."
        )
    return new_state
