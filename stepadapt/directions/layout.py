"""Which parameters are matrices, and along which axes: inference, and overrides."""

from collections.abc import Mapping
from fnmatch import fnmatchcase

import numpy as np
from optax.contrib import MuonDimensionNumbers

from stepadapt.core import checks
from stepadapt.core.numerics import Tree
from stepadapt.directions import leaf_info, matrix_axes

Layout = MuonDimensionNumbers | str
Overrides = Mapping[str, Layout]

ADAM = "adam"


def check_overrides(overrides: Overrides) -> None:
    """Raises `ValueError` unless each override is a layout."""
    for pattern, value in overrides.items():
        if not isinstance(value, MuonDimensionNumbers):
            choices = (ADAM, "an optax.contrib.MuonDimensionNumbers")
            checks.require_one_of(f"layout for {pattern!r}:", value, choices)


def _check_axes(path: str, shape: tuple[int, ...], layout: Layout) -> None:
    if isinstance(layout, str):
        return
    axes, ndim = [axis for side in layout for axis in np.ravel(side)], len(shape)
    if len({axis % ndim for axis in axes if -ndim <= axis < ndim}) < len(axes):
        raise ValueError(
            f"The override for {path!r} must name different axes of {shape}, got {layout}."
        )


def infer_layouts(params: Tree, overrides: Overrides) -> list[Layout]:
    """Returns each leaf's layout, in the order of `jax.tree.leaves`."""
    leaves, layouts = leaf_info.describe_leaves(params), []
    for leaf, inferred in zip(leaves, matrix_axes.infer_matrix_axes(leaves), strict=True):
        matches = [value for pattern, value in overrides.items() if fnmatchcase(leaf.path, pattern)]
        if matches:
            _check_axes(leaf.path, leaf.shape, matches[-1])
        layouts.append(matches[-1] if matches else inferred or ADAM)
    return layouts


def layout(params: Tree, overrides: Overrides | None = None) -> dict[str, Layout]:
    """How `muon` treats each parameter, by path.

    Args:
        params: A tree of parameters.
        overrides: As for `muon`.

    Returns:
        For each leaf, the `MuonDimensionNumbers` that make it a matrix for Muon, or `"adam"`.

    Examples:
        >>> import jax.numpy as jnp, stepadapt
        >>> stepadapt.layout({"Embed_0": {"embedding": jnp.ones((9, 4))}, "bias": jnp.ones(4)})
        {'Embed_0/embedding': 'adam', 'bias': 'adam'}
    """
    check_overrides(overrides := overrides or {})
    layouts = dict(
        zip(leaf_info.get_leaf_paths(params), infer_layouts(params, overrides), strict=True)
    )
    for pattern in overrides:
        if layouts and not any(fnmatchcase(path, pattern) for path in layouts):
            raise ValueError(
                f"The override {pattern!r} matches no parameter. Paths look like "
                f"{next(iter(layouts))!r}; stepadapt.layout(params) lists them."
            )
    return layouts
