"""`Rule`, which makes an Optax transformation from a formula for the step size."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, Unpack

import jax
import jax.numpy as jnp
import optax

from stepadapt.core import checks, guard, numerics, output_sign
from stepadapt.core.numerics import Scalar, Tree
from stepadapt.core.options import Options, validate_options, with_options
from stepadapt.core.state import (
    DriverState,
    RuleState,
    get_formula_state,
    get_formula_type,
    pack_state,
)
from stepadapt.core.step import Step, clip_step_size, has_weight_decay

Init = Callable[[Tree], Any]
Update = Callable[[Any, Step], tuple[Any, Any, dict[str, Any]]]

# With no `init_step_size`, the first update has this Euclidean length: short for any model.
FIRST_MOVE = 1e-3
# The placeholder for `alpha` until the first non-zero direction, whose norm sets the real value.
_UNSET_STEP_SIZE = 1e-6


class Rule(optax.GradientTransformationExtraArgs):
    """A step-size rule, from its formula. It follows a direction in `adapt` or `optax.chain`.

    The formula only says how far. `Rule` points the direction downhill, applies the bounds, the
    schedule and weight decay, skips non-finite gradients and keeps the diagnostics.

    Args:
        init: `init(params) -> state`, any tree. Python numbers in it become arrays in the step
            size's precision. A `NamedTuple`'s fields become fields of the rule's state, after
            `alpha`; any other tree is kept in the field `inner`.
        update: `update(state, step) -> (alpha, state, diagnostics)`, where `step` is a `Step`.
            `alpha` is a scalar, or one for each leaf as a vector or a tree. `diagnostics` is a
            dict of scalars; a true `"held"` in it is counted as a step with no usable estimate,
            and a `"weight_decay"`, which may be by leaf too, is applied unless the user gave one.
            A `"direction"`, a tree like `step.v`, replaces that in the update.
            `Rule.init` traces it once, for the shapes.
        init_step_size: The first `step.alpha`. By default, the one that moves by `first_move`.
        first_move: A Euclidean length.
        keep_positive: Halve `alpha` where the formula would make it zero or negative. Turning
            this off also turns off the bounds.
        **options: See `Options`. Decorate a factory that passes them on with `Rule.with_options`,
            so that `optax.inject_hyperparams` can set them.

    Examples:
        >>> import jax.numpy as jnp, optax, stepadapt
        >>> def update(v, step):  # longer while the last direction still points downhill
        ...     slope = step.dot(step.g, v)
        ...     return step.alpha * (1 - 0.05 * jnp.sign(slope)), step.v, {"slope": slope}
        >>> rule = stepadapt.Rule(optax.tree.zeros_like, update, init_step_size=0.2)
        >>> tx, g = stepadapt.adapt(optax.scale_by_adam(), rule), jnp.ones(2)
        >>> state = tx.init(g)
        >>> for _ in range(2):
        ...     updates, state = tx.update(g, state)
        >>> print(f"{updates[0]:.3f}")
        -0.210
    """

    with_options = staticmethod(with_options)

    def __new__(
        cls,
        init: Init,
        update: Update,
        init_step_size: Scalar | None = None,
        *,
        first_move: float = FIRST_MOVE,
        keep_positive: bool = True,
        **options: Unpack[Options],
    ) -> "Rule":
        """Wraps the formula, unless JAX or `pickle` is rebuilding this tuple from its fields."""
        if isinstance(getattr(update, "__self__", None), _Driver):
            return tuple.__new__(cls, (init, update))
        if init_step_size is not None:
            checks.require_positive("init_step_size", init_step_size)
        checks.require_positive("first_move", first_move)
        driver = _Driver(
            init, update, init_step_size, first_move, keep_positive, validate_options(options)
        )
        return tuple.__new__(cls, (driver.init, driver.update))

    @property
    def options(self) -> dict[str, Any]:
        """The shared options, with `None` for those not given."""
        return self.update.__self__.options  # pyright: ignore


@dataclasses.dataclass(frozen=True, eq=False)
class _Driver:
    """Everything that a rule does around its formula."""

    init_formula: Init
    formula: Update
    init_step_size: Scalar | None
    first_move: float
    keep_positive: bool
    options: dict[str, Any]

    def _get_initial_alpha(self, dtype: Any) -> jax.Array:
        alpha = _UNSET_STEP_SIZE if self.init_step_size is None else self.init_step_size
        return clip_step_size(jnp.asarray(alpha).astype(dtype), self.options)

    def init(self, params: optax.Params) -> RuleState:
        params, dtype = numerics.materialize_params(params), numerics.get_scalar_dtype(params)
        formula_state = self.init_formula(params)
        counters: dict[str, Any] = {"steps": 0, "held": 0, "orientation": 0.0, "multiplier": 1.0}
        counters |= {"schedule_peak": 0.0, "update_rms": 0.0, "leaf_ratios": None, "report": {}}
        driver = DriverState(
            **counters,
            skips=guard.init_skip_counts(),
            output_sign=output_sign.init_output_sign(dtype),
        )
        formula_type = get_formula_type(formula_state, params)
        state = pack_state(formula_type, self._get_initial_alpha(dtype), formula_state, driver)
        state = numerics.copy_aliased_buffers(state, dtype, params)

        # Only the formula knows its diagnostics, and whether each leaf has a step size.
        def trace_update(x: Tree, state: RuleState) -> DriverState:
            norms = jnp.zeros(len(jax.tree.leaves(x)), dtype)
            extra = {"value": jnp.zeros((), dtype), "value_fn": lambda params: 0.0}
            extra["squared_norms"] = norms, norms
            step = Step(x, x, x, state, extra, self.options | {"axis_name": None})
            return self._apply_formula(step, state)[1].driver

        shapes = jax.tree.map(
            lambda x: jax.ShapeDtypeStruct(jnp.shape(x), jnp.result_type(x)), (params, state)
        )
        traced = jax.eval_shape(trace_update, *shapes)
        driver = state.driver._replace(
            leaf_ratios=optax.tree.ones_like(traced.leaf_ratios),
            report=optax.tree.zeros_like(traced.report),
        )
        state = state._replace(driver=driver)
        if jax.tree.leaves(params):
            return state
        # Under an unused `optax.partition` label, per-leaf vectors are empty, which Orbax rejects.
        return jax.tree.map(lambda x: x if x.size else jnp.zeros(1, x.dtype), state)

    def update(
        self,
        updates: optax.Updates,
        state: RuleState,
        params: optax.Params | None = None,
        *,
        grad: optax.Updates | None = None,
        **extra: Any,
    ) -> tuple[optax.Updates, RuleState]:
        if grad is None:
            raise TypeError(
                "This step-size rule needs `grad=`: call tx.update(grads, state, params, "
                "grad=grads). For a loop that passes no keywords, such as TrainState, use "
                "stepadapt.adapt(direction, rule) in place of optax.chain."
            )
        grad = numerics.match_structure("grad", grad, updates)
        params = None if params is None else numerics.match_structure("params", params, updates)
        if not jax.tree.leaves(updates):
            steps = optax.safe_increment(state.driver.steps)
            return updates, state._replace(driver=state.driver._replace(steps=steps))
        with numerics.explain_state_mismatch(self.init, state, updates):
            step = Step(updates, grad, params, state, extra, self.options)
            if state.driver.skips is not None:
                return self._update_in_chain(step, grad, state)
            updates, state = self._apply_formula(step, state)
            return numerics.cast_updates(updates, grad), state

    def _update_in_chain(self, step: Step, grad: Tree, state: Any) -> tuple[Tree, RuleState]:
        """Adds the non-finite guard and the sign correction that a rule needs outside `adapt`."""
        is_finite = jnp.isfinite(step.dot(step.g, step.g) + step.dot(step.v, step.v))
        updates, state, skips = guard.skip_unless_finite(
            is_finite, lambda: self._apply_formula(step, state), grad, state, state.driver.skips
        )
        sign = state.driver.output_sign
        if step.params is not None:
            is_uphill = state.driver.orientation < 0
            updates, sign = output_sign.correct_output_sign(
                sign, updates, step.params, is_uphill & is_finite, step.dot
            )
        driver = state.driver._replace(skips=skips, output_sign=sign)
        return numerics.cast_updates(updates, grad), state._replace(driver=driver)

    def _apply_formula(self, step: Step, state: RuleState) -> tuple[Tree, RuleState]:
        """The updates and the next state, assuming that the gradient is finite."""
        is_unset = False
        if self.init_step_size is None:
            is_unset = ~step.started & (state.alpha == self._get_initial_alpha(step.dtype))
            first = step.bounded(numerics.safe_divide(self.first_move, step.norm(step.v)))
            step.alpha = jnp.where(is_unset & (step.orientation != 0), first, step.alpha)
        rates = None
        if has_weight_decay(self.options):
            rates = step.decay_rates
            step.alpha = step.bounded(step.alpha) if self.keep_positive else step.alpha

        old_formula_state = get_formula_state(state)
        alpha, formula_state, report = self.formula(old_formula_state, step)
        formula_state = jax.tree.map(
            functools.partial(_revert_overflow, leaf_count=len(jax.tree.leaves(step.g))),
            formula_state,
            old_formula_state,
        )
        alpha, report = _as_scalar_or_vector(alpha, step), dict(report)
        held = jnp.asarray(report.pop("held", False)) | ~jnp.isfinite(alpha).all()
        alpha = jnp.where(jnp.isfinite(alpha), alpha, step.alpha)
        if self.keep_positive:
            alpha = step.bounded(jnp.where(alpha > 0, alpha, step.alpha / 2))

        direction = report.pop("direction", None)
        if direction is None:
            updates = step.move(alpha)
        else:
            updates = numerics.scale(alpha * step.multiplier, direction)
        formula_rates = report.pop("weight_decay", None)
        if formula_rates is not None and self.options["weight_decay"] is None:
            rates = formula_rates * step.decay_mask
        if rates is not None:
            decay = numerics.scale(alpha * step.multiplier * rates, step.params)
            updates = optax.tree.sub(updates, numerics.cast_like(decay, updates))

        squares, rms_alpha = step.leaf_dots(step.v, step.v), alpha
        if alpha.ndim:
            weights = jnp.where(squares.sum() > 0, squares, 1)
            mean_square = numerics.safe_divide(jnp.sum(weights * alpha**2), weights.sum())
            rms_alpha = numerics.safe_sqrt(mean_square)
            rms_alpha = clip_step_size(rms_alpha, self.options) if self.keep_positive else rms_alpha
        v_rms = numerics.safe_sqrt(numerics.safe_divide(squares.sum(), step.sizes.sum()))
        old = state.driver
        driver = old._replace(
            steps=optax.safe_increment(old.steps),
            held=jnp.where(held & step.started, optax.safe_increment(old.held), old.held),
            orientation=step.orientation,
            multiplier=step.multiplier,
            schedule_peak=jnp.maximum(old.schedule_peak, step.multiplier),
            update_rms=abs(rms_alpha * step.multiplier) * v_rms,
            leaf_ratios=numerics.safe_divide(alpha, rms_alpha) if alpha.ndim else None,
            # An overflow saturates, and a NaN stays visible.
            report={key: jnp.nan_to_num(step.scalar(x), nan=jnp.nan) for key, x in report.items()},
        )
        rms_alpha = jnp.where(is_unset & (step.orientation == 0), state.alpha, rms_alpha)
        return updates, pack_state(state.formula_type, rms_alpha, formula_state, driver)


def _as_scalar_or_vector(alpha: Any, step: Step) -> jax.Array:
    if not isinstance(alpha, jax.Array | float | int):
        alpha = jnp.asarray(jax.tree.leaves(alpha))
    leaf_count = len(jax.tree.leaves(step.g))
    if jnp.shape(alpha) not in ((), (leaf_count,)):
        raise ValueError(
            f"A rule must return one step size, or one for each of the {leaf_count} leaves, "
            f"got shape {jnp.shape(alpha)}."
        )
    return step.scalar(alpha)


def _revert_overflow(new: Any, old: jax.Array, leaf_count: int) -> jax.Array:
    """Keeps scalars and per-leaf vectors finite: a moving average of a product can overflow."""
    if new is old:
        return old
    if jnp.shape(new) != jnp.shape(old):
        raise ValueError(
            f"A rule's state must keep its shapes, but {jnp.shape(old)} became {jnp.shape(new)}."
        )
    new = jnp.asarray(new, jnp.result_type(old))
    return jnp.where(jnp.isfinite(new), new, old) if new.shape in ((), (leaf_count,)) else new
