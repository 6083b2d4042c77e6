"""Each leaf's path, module and siblings, and the role that they imply."""

import collections
import dataclasses
import functools
import re
from collections.abc import Iterator
from typing import Any

import jax

from stepadapt.core.numerics import Tree

WEIGHT_NAMES = ("kernel", "weight", "w")

_VECTOR = re.compile(
    r"(^|_)(bias(es)?|scale|gain|gamma|beta|offset|log|sinks|cls|token)(_\d+)*$"
    r"|^(bias|scale|gain|gamma|beta|offset|log|cls)_|_bias_|^(running_)?(mean|var|shift)$"
)
_BIAS_NAMED_B = re.compile(r"(^|_)b($|_)")
_NORM = re.compile(r"norm(_\d+|_f)?$|^(ln|bn|gn)($|_)|_(ln|bn)(_\d+)?$")
_TABLE = re.compile(
    r"(?<!un)embed|(^|_)(embs?|wte|wpe|table|codebook)($|_)"
    r"|^(shared|tokens|vocab|pos|positions?|w_e|w_pos)$|(^|_)pos(_enc.*)?$|_bias$"
)
# An "embedding" of a continuous input is a dense layer or a convolution, not a lookup table.
_CONTINUOUS_INPUT = re.compile(r"(^|_)(t|time|timesteps?|sigma|noise|fourier|patch(es)?)($|_)")


@dataclasses.dataclass
class Leaf:
    """One array of a tree.

    Attributes:
        path: Its keys, joined by slashes.
        shape: Its shape.
        parent: Its parent node, which in Equinox and NNX may be a module.
        axis_names: The logical axis names from its Linen box, with "" for an unnamed axis.
        siblings: The shapes of the leaves of its module, by `name`.
    """

    path: str
    shape: tuple[int, ...]
    parent: Any
    axis_names: tuple[str, ...]
    siblings: dict[str, tuple[int, ...]] = dataclasses.field(default_factory=dict)

    @functools.cached_property
    def parts(self) -> tuple[str, ...]:
        """The path's components in snake case, with flat keys (Haiku, checkpoints) split."""
        spaced = re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Za-z])(?=\d)", "_", self.path)
        return tuple(re.split(r"[./]", spaced.lower()))

    @functools.cached_property
    def name(self) -> str:
        """The last of `parts`."""
        return self.parts[-1]

    @functools.cached_property
    def layer(self) -> str:
        """The module's name if `name` is in `WEIGHT_NAMES`, or else `name`."""
        names = [part for part in self.parts if not part.isdigit()] or [""]
        return names[-2] if names[-1] in WEIGHT_NAMES and len(names) > 1 else names[-1]

    @property
    def bias(self) -> tuple[int, ...] | None:
        """The shape of the layer's bias, if it has one."""
        return (
            self.siblings.get("bias", self.siblings.get("b")) if self.name in WEIGHT_NAMES else None
        )

    @property
    def is_norm(self) -> bool:
        """Whether it is the scale of a normalization layer."""
        if self.name == "weight" and "Norm" in type(self.parent).__name__:
            return True
        return self.name == "scale" or (self.name != "kernel" and bool(_NORM.search(self.layer)))

    @functools.cached_property
    def role(self) -> str:
        """One of "matrix", "table" and "other", from its module's type and its names."""
        module_type = type(self.parent).__name__
        if len(self.shape) < 2:
            return "other"
        if module_type in ("Embed", "Embedding"):
            return "table"
        if self.name in WEIGHT_NAMES and re.fullmatch(
            r"Linear(General)?|Conv(Transpose)?(\dd)?", module_type
        ):
            return "matrix"
        if self.is_norm or _VECTOR.search(self.name) or self._is_bias_named_b():
            return "other"
        is_dense = self.name in WEIGHT_NAMES and _CONTINUOUS_INPUT.search(self.layer)
        if is_dense or self.name == "kernel" or self.bias is not None or "proj" in self.layer:
            return "matrix"
        named_axes = [name for name in self.axis_names if name]
        return "table" if named_axes[:1] == ["vocab"] or _TABLE.search(self.layer) else "matrix"

    def _is_bias_named_b(self) -> bool:
        """A "b" is a bias, unless it is the second factor of a low-rank product."""
        if not _BIAS_NAMED_B.search(self.name) or "lora" in "".join(self.parts[-2:]):
            return False
        first = self.siblings.get(_BIAS_NAMED_B.sub(r"\1a\2", self.name), ())
        return len(first) != len(self.shape) or (
            first[-1] != self.shape[-2] and first[-2] != self.shape[-1]
        )


def _walk_tree(node: Any, keys: tuple[str, ...], parent: Any, names: Any) -> Iterator[Leaf]:
    for path, child in jax.tree.leaves_with_path(node, is_leaf=lambda x: x is not node):
        if child is node:
            shape = tuple(getattr(node, "shape", ()))
            names = names if len(names) == len(shape) else [None] * len(shape)
            axis_names = tuple(name.lower() if isinstance(name, str) else "" for name in names)
            yield Leaf("/".join(keys), shape, parent, axis_names)
        elif hasattr(node, "get_metadata"):
            # An NNX variable. `nnx.Optimizer` shows its metadata to `init` and strips it for
            # `update`, so reading it would give the two different layouts.
            yield from _walk_tree(child, keys, parent, ())
        elif hasattr(node, "unbox"):  # Linen's box, which stays in the optimizer's state
            yield from _walk_tree(child, keys, parent, getattr(node, "names", ()))
        else:
            yield from _walk_tree(child, (*keys, jax.tree_util.keystr(path, simple=True)), node, ())


def describe_leaves(tree: Tree) -> list[Leaf]:
    """Returns the leaves in the order of `jax.tree.leaves`."""
    leaves, modules = list(_walk_tree(tree, (), None, ())), collections.defaultdict(dict)
    for leaf in leaves:
        leaf.siblings = modules[leaf.parts[:-1]]
        leaf.siblings[leaf.name] = leaf.shape
    return leaves


def get_leaf_paths(tree: Tree) -> list[str]:
    """Returns each leaf's path, as overrides match it, in the order of `jax.tree.leaves`."""
    return [leaf.path for leaf in _walk_tree(tree, (), None, ())]
