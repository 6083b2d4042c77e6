"""A rule's state: `alpha`, the formula's fields and the driver's, in one flat `NamedTuple`."""

import collections
import functools
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import jax

from stepadapt.core.guard import SkipCounts
from stepadapt.core.numerics import Tree
from stepadapt.core.output_sign import OutputSign


class DriverState(NamedTuple):
    """What `Rule` tracks for every formula.

    Attributes:
        steps: The number of updates applied, excluding skipped ones.
        held: The number of updates on which the formula had no usable estimate.
        orientation: 1 if the direction points downhill, -1 if uphill, 0 until that is known.
        multiplier: The schedule's value at the last update.
        schedule_peak: The schedule's maximum so far.
        update_rms: The root mean square of the last update, excluding weight decay.
        leaf_ratios: Each leaf's step size divided by `alpha`, or `None` if they share one.
        report: The formula's latest diagnostics.
        skips: The non-finite guard's counts; `None` inside `adapt`, which has its own guard.
        output_sign: Whether a later transformation negates the updates; `None` inside `adapt`.
    """

    steps: jax.Array
    held: jax.Array
    orientation: jax.Array
    multiplier: jax.Array
    schedule_peak: jax.Array
    update_rms: jax.Array
    leaf_ratios: jax.Array | None
    report: dict[str, jax.Array]
    skips: SkipCounts | None
    output_sign: OutputSign | None


class RuleState(tuple[Any, ...]):
    """The base class of every rule's state, which is `(alpha, *formula's fields, driver)`.

    A formula whose state is not a `NamedTuple` of its own has the single field `inner`.

    Attributes:
        alpha: The step size, before the schedule. With one for each leaf, their root mean square,
            weighted by the direction.
        driver: The counters that every rule has.
        formula_type: The formula's `NamedTuple` class, or `None` if its state is in `inner`.
    """

    __slots__ = ()
    alpha: jax.Array
    driver: DriverState
    formula_type: ClassVar[Any]
    _replace: Callable[..., "RuleState"]

    def __reduce__(self) -> tuple[Any, ...]:
        # `pickle` cannot import a generated class by name.
        return _create_state, (self.formula_type, *self)


@functools.cache
def _create_state_type(formula_type: Any) -> type:
    name = formula_type.__name__ if formula_type else "RuleState"
    fields = ("alpha", *(formula_type._fields if formula_type else ["inner"]), "driver")
    bases = (collections.namedtuple(name, fields), RuleState)  # pyright: ignore
    return type(name, bases, {"__slots__": (), "formula_type": formula_type})


def _create_state(formula_type: Any, *values: Any) -> RuleState:
    return _create_state_type(formula_type)(*values)


def get_formula_type(formula_state: Any, params: Tree) -> Any:
    """The class of `formula_state` if its fields can be the rule's, or else `None`."""
    fields = getattr(formula_state, "_fields", None) if isinstance(formula_state, tuple) else None
    # Parameters can be a `NamedTuple` too, and `optax.tree_map_params` needs a copy of them whole.
    if fields is None or type(formula_state) is type(params) or {"alpha", "driver"} & set(fields):
        return None
    return type(formula_state)


def pack_state(formula_type: Any, alpha: Any, formula_state: Any, driver: DriverState) -> RuleState:
    """A rule's state from its three parts."""
    values = formula_state if formula_type else [formula_state]
    return _create_state(formula_type, alpha, *values, driver)


def get_formula_state(state: RuleState) -> Any:
    """The formula's part of `state`, in the type that the formula's `init` returned."""
    return state.formula_type(*state[1:-1]) if state.formula_type else state[1]


def is_rule_state(node: Any) -> bool:
    """Whether `node` is a rule's state; for `is_leaf`."""
    return isinstance(node, RuleState)


def map_rule_states(function: Callable[[Any], Any], opt_state: Tree) -> Tree:
    """`opt_state` with `function` applied to each rule's state in it, at any depth."""
    return jax.tree.map(
        lambda node: function(node) if is_rule_state(node) else node,
        opt_state,
        is_leaf=is_rule_state,
    )
