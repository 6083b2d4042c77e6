"""Checks on arguments, made when an optimizer is built.

`optax.inject_hyperparams` and `jax.vmap` call the factories with tracers, whose values are
unknown, so only concrete values are checked.
"""

import math
from collections.abc import Callable, Collection
from typing import Any

import jax
import numpy as np

# A schedule whose peak is further than this factor from 1 is taken for a learning rate.
_MAX_PEAK_FACTOR = 10


def is_traced(value: Any) -> bool:
    """Whether the value is unknown until the compiled program runs."""
    return isinstance(value, jax.core.Tracer)  # pyright: ignore


def require[T](name: str, value: T, predicate: Callable[[float], bool], expected: str) -> T:
    """Returns `value` if it is a number that satisfies `predicate`, or else raises `ValueError`."""
    if is_traced(value):
        return value
    array = np.asarray(value)
    is_number = array.ndim == 0 and array.dtype.kind in "iufV"  # "V" is bfloat16
    if not is_number or not predicate(float(array)):
        raise ValueError(f"{name} must be {expected}, got {value!r}.")
    return value


def require_positive[T](name: str, value: T) -> T:
    """Requires a finite number above 0."""
    return require(name, value, lambda x: 0 < x < math.inf, "a finite number above 0")


def require_positive_or_infinite[T](name: str, value: T) -> T:
    """Requires a number above 0, where infinity means no limit."""
    return require(name, value, lambda x: x > 0, "a number above 0, or inf")


def require_non_negative[T](name: str, value: T) -> T:
    """Requires a finite number that is 0 or more."""
    return require(name, value, lambda x: 0 <= x < math.inf, "a finite number, 0 or more")


def require_decay_rate[T](name: str, value: T) -> T:
    """Requires the decay rate of a moving average."""
    return require(name, value, lambda x: 0 <= x < 1, "at least 0 and below 1")


def require_factor[T](name: str, value: T) -> T:
    """Requires a limit on a ratio, or `None` for no limit."""
    return value if value is None else require(name, value, lambda x: x > 1, "above 1, or None")


def require_count[T](name: str, value: T) -> T:
    """Requires a whole number that is 1 or more."""
    return require(name, value, lambda x: x >= 1 and x.is_integer(), "a whole number, 1 or more")


def require_unit_peak(schedule: Any, total_steps: Any) -> None:
    """Requires a multiplier whose peak is near 1, for a rule that would not adapt to its scale."""
    if callable(schedule):
        # Beyond `total_steps` too, since a short trial run may end during the warm-up.
        counts = np.union1d(np.arange(1000), np.geomspace(1e3, 1e9, 1000)).astype(np.int32)
        with jax.ensure_compile_time_eval():
            values = jax.jit(jax.vmap(schedule))(counts)
        if is_traced(values):
            return
        length = 1000 if total_steps is None or is_traced(total_steps) else float(total_steps)
        values = np.asarray(values, float)
        peak, peak_in_run = np.nanmax(values), np.nanmax(values[counts < length])
    elif isinstance(schedule, int | float):
        peak = peak_in_run = schedule
    else:  # `None`, or one step's value from `optax.inject_hyperparams`
        return
    if peak < 1 / _MAX_PEAK_FACTOR or peak_in_run > _MAX_PEAK_FACTOR:
        raise ValueError(
            "schedule is a multiplier on the step size, not a learning rate, and must peak near 1; "
            f"got a peak of {peak_in_run:.3g}. Use, for example, optax.cosine_decay_schedule(1.0, "
            "steps), and set `boldness` to scale the whole run."
        )


def require_one_of[T](name: str, value: T, choices: Collection[Any]) -> T:
    """Requires one of `choices`."""
    if value not in choices:
        raise ValueError(f"Unknown {name} {value!r}. Choose from: {', '.join(map(str, choices))}.")
    return value
