"""The largest sizes that are accepted: far above real use, and short of a typing mistake."""

import numbers

from stepadapt.core import checks

LIMITS = {
    "steps": 100_000_000,
    "seeds": 1_000,
    "variations": 10_000,
    "processes": 1_024,
    "rounds": 100,
    "size": 1_000_000_000,  # parameters in a tree whose update is timed
    "leaves": 20_000,
    "shapes": 1_000,  # sizes × leaves × dtypes
    "runs": 1_000_000,  # tasks × optimizers × seeds
    "steps in all": 10_000_000_000,  # runs × steps
}


def check(kind: str, value: float, name: str | None = None) -> int:
    """Returns `value` if it is a whole number from 1 to its limit, and raises an error if not.

    Args:
        kind: A key of `LIMITS`.
        value: The number that was asked for.
        name: What the error calls it, if not `kind`.

    Examples:
        >>> check("seeds", 1_000_000)
        Traceback (most recent call last):
        ValueError: seeds must be at most 1,000, got 1000000.
    """
    # The limit comes first, since an integer can be too large for NumPy to see a number in it.
    if isinstance(value, numbers.Real) and value > LIMITS[kind]:
        raise ValueError(f"{name or kind} must be at most {LIMITS[kind]:,}, got {value}.")
    return int(checks.require_count(name or kind, value))
