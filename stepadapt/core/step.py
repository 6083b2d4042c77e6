"""What a rule's formula sees of one update."""

import inspect
from typing import Any

import jax
import jax.numpy as jnp
import optax

from stepadapt.core import checks, inner_products, numerics
from stepadapt.core.numerics import Tree
from stepadapt.core.state import RuleState

# A step size keeps this far inside float32's range, so that its inverse is finite too.
_MIN_STEP_SIZE = 1e-30
# Weight decay removes at most this fraction of the weights in a step; at 2 they would diverge.
MAX_DECAY = 0.5
# Once the schedule is below this fraction of its peak, adapting would only undo it.
_ANNEALING_THRESHOLD = 0.5


class Step:
    """One update, as a rule's formula sees it. Its scalars are float32 or wider.

    Attributes:
        g: The gradient.
        v: The new direction, pointing downhill, in float32 or wider.
        params: The parameters, or `None` if the caller passed none.
        alpha: The last `alpha`, within its bounds; at the first update, the initial one.
        last_step_size: The step size last applied, schedule included; 0 before the first move.
        multiplier: The schedule's value for this update.
        share_of_peak: That, over its highest value so far.
        annealing: Whether that share is below a half.
        count: The number of updates before this one.
        started: Whether any of those had a non-zero direction.
    """

    def __init__(
        self,
        d: Tree,
        grad: Tree,
        params: Tree | None,
        state: RuleState,
        extra: dict[str, Any],
        options: dict[str, Any],
    ) -> None:
        self._grad, self.params, self._extra, self.options = grad, params, extra, options
        self._d, self.g = numerics.replace_integer_leaves((d, grad))
        driver = state.driver
        self.dtype, self.count = driver.multiplier.dtype, driver.steps
        self.started = driver.orientation != 0
        alpha = self.scalar(state.alpha)
        self.alpha = alpha if driver.leaf_ratios is None else alpha * driver.leaf_ratios
        self.last_step_size = jnp.where(self.started, alpha * driver.multiplier, 0)

        schedule, downhill = options["schedule"], options["downhill"]
        multiplier = schedule(driver.steps) if callable(schedule) else schedule
        self.multiplier = self.scalar(1 if multiplier is None else multiplier)
        peak = jnp.maximum(driver.schedule_peak, self.multiplier)
        self.share_of_peak = jnp.where(peak > 0, numerics.safe_divide(self.multiplier, peak), 1)
        self.annealing = self.share_of_peak < _ANNEALING_THRESHOLD

        # `adapt` has already computed the squared norms for its guard.
        self._g_dot_g, self._d_dot_d = extra.get("squared_norms") or (
            self._compute_dots(self.g, self.g),
            self._compute_dots(self._d, self._d),
        )
        self._g_dot_d = self._compute_dots(self.g, self._d) if downhill is None else None
        sign = (1 if downhill else -1) if self._g_dot_d is None else -jnp.sign(self._g_dot_d.sum())
        sign = jnp.where(self._d_dot_d.sum() == 0, 0, self.scalar(sign))
        self.orientation = jnp.where(self.started, driver.orientation, sign)
        self._sign = self.orientation if downhill is None else 2.0 * downhill - 1
        if downhill:
            self.v = jax.tree.map(numerics.promote_to_float32, self._d)
        else:
            self.v = numerics.scale(self._sign, self._d)

    def scalar(self, x: Any) -> jax.Array:
        """A number in the precision of the step size."""
        return jnp.asarray(x, self.dtype)

    def _compute_dots(self, a: Tree, b: Tree) -> jax.Array:
        return inner_products.leaf_dots(a, b, self.dtype, self.options["axis_name"])

    def leaf_dots(self, a: Tree, b: Tree) -> jax.Array:
        """The inner product of two trees like the parameters, with an entry for each leaf."""
        if a is b is self.g:
            return self._g_dot_g
        if a is b is self.v:
            return self._sign**2 * self._d_dot_d
        if self._g_dot_d is not None and {id(a), id(b)} == {id(self.g), id(self.v)}:
            return self._sign * self._g_dot_d
        return self.compute_leaf_dots((a, b))[0]

    def compute_leaf_dots(self, *pairs: tuple[Tree, Tree]) -> list[jax.Array]:
        """`leaf_dots` for several pairs of trees, in one pass over each leaf."""
        # With the sign of `v` applied afterwards, no product depends on another, and on a mesh
        # they all share one all-reduce.
        unsigned: Any = [[self._d if x is self.v else x for x in pair] for pair in pairs]
        dots = inner_products.compute_leaf_dots(unsigned, self.dtype, self.options["axis_name"])
        powers = [sum(x is self.v for x in pair) for pair in pairs]
        return [self._sign**n * dot if n else dot for n, dot in zip(powers, dots, strict=True)]

    def dot(self, a: Tree, b: Tree) -> jax.Array:
        """The inner product of two trees like the parameters, over all leaves and devices."""
        return self.leaf_dots(a, b).sum()

    def norm(self, tree: Tree) -> jax.Array:
        """The tree's length over the leaves that move, so that frozen ones do not count."""
        moving = self.leaf_dots(self.v, self.v) != 0
        return numerics.safe_sqrt(jnp.sum(self.leaf_dots(tree, tree), where=moving))

    @property
    def sizes(self) -> jax.Array:
        """The number of entries in each whole leaf."""
        return jnp.asarray(
            inner_products.count_entries(self.g, self.options["axis_name"]), self.dtype
        )

    def _get_keyword(self, name: str) -> Any:
        if self._extra.get(name) is None:
            raise TypeError(
                f"This step-size rule needs `{name}=`: call tx.update(grads, state, params, "
                "value=loss), and for expected descent add value_fn=loss_fn. "
                "TrainState.apply_gradients cannot pass these; nnx.Optimizer.update can."
            )
        return self._extra[name]

    @property
    def value(self) -> jax.Array:
        """This batch's loss, which the caller must pass as `value=`."""
        return jnp.asarray(self._get_keyword("value"))

    def value_after(self, alpha: jax.Array) -> jax.Array:
        """This batch's loss after a step of `alpha`, from the caller's `value_fn=`.

        As in Optax's line searches, that also gets the keyword arguments that it names.
        """
        value_fn = self._get_keyword("value_fn")
        if self.params is None:
            raise ValueError("This rule needs the parameters: call update(grads, state, params).")
        updates = numerics.cast_updates(self.move(alpha), self._grad)
        params = optax.apply_updates(self.params, updates)
        names = list(inspect.signature(value_fn).parameters)[1:]
        keywords = {name: self._extra[name] for name in names if name in self._extra}
        return self.scalar(value_fn(params, **keywords))

    def bounded(self, alpha: jax.Array) -> jax.Array:
        """`alpha` within the user's bounds, as it will be applied."""
        alpha = self.scalar(alpha)
        if has_weight_decay(self.options):
            rates = self.decay_rates if alpha.ndim else self.decay_rates.max(initial=0)
            limit = numerics.safe_divide(MAX_DECAY, rates)
            alpha = jnp.where(alpha * rates > MAX_DECAY, limit, alpha)
        return clip_step_size(alpha, self.options)

    def move(self, alpha: jax.Array) -> Tree:
        """The update that this `alpha` gives, weight decay aside."""
        return numerics.scale(alpha * self.multiplier * self._sign, self._d)

    @property
    def position(self) -> Tree:
        """The parameters in the dtypes of `v`, or zeros if the caller passed none."""
        if self.params is None:
            return optax.tree.zeros_like(self.v)
        return numerics.cast_like(jax.tree.map(numerics.promote_to_float32, self.params), self.v)

    def since(self, point: Tree) -> Tree:
        """The move from an earlier `position` to this one."""
        return optax.tree.sub(self.position, numerics.cast_like(point, self.v))

    def seen_from_next(self, point: Tree, alpha: jax.Array) -> Tree:
        """A fixed point in parameter space, as the next update must see it.

        Absent parameters count as zero, so the point then moves back by this update.
        """
        if self.params is not None:
            return point
        return optax.tree.sub(point, numerics.cast_like(self.move(self.bounded(alpha)), point))

    @property
    def decay_mask(self) -> jax.Array:
        """1 for each leaf that `mask` lets decay, and 0 for the others."""
        mask = self.options["mask"]
        if mask is None or not jax.tree.leaves(self.g):
            return jnp.ones_like(self._g_dot_g)
        # As in `optax.masked`: an NNX or Equinox module of booleans is callable, but is a tree.
        if callable(mask) and all(map(callable, jax.tree.leaves(mask))):
            mask = mask(self.params)
        return self.scalar(jnp.asarray(jax.tree.leaves(jax.tree.broadcast(mask, self.g)), bool))

    @property
    def decay_rates(self) -> jax.Array:
        """The user's weight decay for each leaf, after the mask."""
        if not has_weight_decay(self.options):
            return jnp.zeros_like(self.sizes)
        if self.params is None:
            raise ValueError(
                "weight_decay needs the parameters: call update(grads, state, params)."
            )
        return self.scalar(self.options["weight_decay"]) * self.decay_mask


def has_weight_decay(options: dict[str, Any]) -> bool:
    """Whether the update has, or may have, a weight decay term."""
    return checks.is_traced(options["weight_decay"]) or bool(options["weight_decay"])


def clip_step_size(alpha: jax.Array, options: dict[str, Any]) -> jax.Array:
    """`alpha`, positive, finite and between `min_step_size` and `max_step_size`."""
    alpha = jnp.clip(alpha, _MIN_STEP_SIZE, 1 / _MIN_STEP_SIZE)
    low, high = (
        None if options[name] is None else jnp.asarray(options[name], alpha.dtype)
        for name in ("min_step_size", "max_step_size")
    )
    return jnp.clip(alpha, low, high)
