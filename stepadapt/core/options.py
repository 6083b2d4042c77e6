"""The keyword arguments that every rule and ready-made optimizer takes."""

import inspect
from collections.abc import Callable
from typing import Any, TypedDict

import optax

from stepadapt.core import checks
from stepadapt.core.numerics import AxisName, Scalar


class Options(TypedDict, total=False):
    """The keyword arguments that every rule and ready-made optimizer takes.

    Attributes:
        min_step_size: A lower bound on `alpha`, before the schedule.
        max_step_size: An upper bound on `alpha`, before the schedule.
        schedule: A multiplier on `alpha`: a number, or a function of the count of updates.
        weight_decay: As in AdamW, the update gains `-step_size * weight_decay * params`.
        mask: As in AdamW, a tree of booleans, or a function of the parameters that gives one,
            which is true for the leaves to decay.
        axis_name: Inside `shard_map` or `pmap`, the axes that parameters are sharded over.
        downhill: Whether the direction points downhill, like `optax.adam(1.0)`, or uphill, like
            `optax.scale_by_adam()`. By default the first non-zero `g·d` decides.
    """

    min_step_size: Scalar | None
    max_step_size: Scalar | None
    schedule: optax.ScalarOrSchedule | None
    weight_decay: Scalar | None
    mask: Any
    axis_name: AxisName
    downhill: bool | None


def with_options[Factory: Callable[..., Any]](factory: Factory) -> Factory:
    """Lists the options in the signature of a factory that takes them as `**options`.

    `optax.inject_hyperparams` sees only the arguments that are listed.
    """
    signature = inspect.signature(factory)
    named = [each for each in signature.parameters.values() if each.kind != each.VAR_KEYWORD]
    keywords = [
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=hint)
        for name, hint in Options.__annotations__.items()
    ]
    factory.__signature__ = signature.replace(parameters=named + keywords)  # pyright: ignore
    return factory


def validate_options(options: Options) -> dict[str, Any]:
    """Every option, with `None` for those not given, or an error for an invalid one."""
    if unknown := [name for name in options if name not in Options.__annotations__]:
        known = ", ".join(Options.__annotations__)
        raise TypeError(f"Unexpected keyword argument {unknown[0]!r}. The options are {known}.")
    values: dict[str, Any] = dict.fromkeys(Options.__annotations__) | dict(options)
    for name in ("min_step_size", "weight_decay", "schedule"):
        if values[name] is not None and not (name == "schedule" and callable(values[name])):
            checks.require_non_negative(name, values[name])
    low, high = values["min_step_size"], values["max_step_size"]
    if high is not None:
        checks.require_positive_or_infinite("max_step_size", high)
    if low is not None and high is not None and not checks.is_traced(high):
        checks.require("min_step_size", low, lambda x: x <= high, f"at most {high}")
    checks.require_one_of("value of downhill", values["downhill"], (None, True, False))
    return values
