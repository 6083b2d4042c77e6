"""Inferring the input and output axes of a layer's weights. Other axes index stacked layers.

In order of precedence, it uses logical axis names, the module's type, the siblings' shapes and
the layer's name. If none of them is conclusive, the result is `None`.
"""

import collections
import functools
import math
import re
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import numpy as np
from optax.contrib import MuonDimensionNumbers

from stepadapt.directions.leaf_info import WEIGHT_NAMES, Leaf

Shape = tuple[int, ...]
Scope = tuple[str, ...]  # a prefix of `Leaf.parts`
# The input axes and the output axes of a matrix. They are swapped for PyTorch's weights.
Sides = tuple[Sequence[int], Sequence[int]]

_QKV = re.compile(r"(w_?)?(query|key|value|[qkv]|q?kv|query_key_value)(_proj|_b)?")
_ATTENTION_OUTPUT = re.compile(r"(w_?)?(out|o)(_proj)?")
_CONVOLUTION = re.compile(r"conv|patch")
_EXPERTS = re.compile(r"expert|moe", re.IGNORECASE)
_DENSE = re.compile(
    r"(^|_)(dense(?!_general)|linear(?!_general)|fc|mlp|ffn|w[io]|gating|gate|up|down)($|_)"
    r"|^(w|kernel|weight)_(\d+|in|out|[ih]h)$"
)
# The names of a scope, and of a logical axis, that indexes layers or experts.
_STACK = re.compile(r"(^|[_/])(layers|blocks|experts|moe|mlp|stack(ed)?|scan(ned)?|vmap)($|[_/])")
_STACK_AXIS = re.compile(r"(^|_)(layers?|blocks?|exp|experts?|stages?|repeats|stack|scan)($|_)")
# Most convolution windows are smaller than this, and most sides of a matrix are not.
_MAX_WINDOW = 8


def _take_last_axes(input_count: int, output_count: int) -> Sides:
    return range(-output_count - input_count, -output_count), range(-output_count, 0)


def _is_qkv_kernel(leaf: Leaf) -> bool:
    return leaf.name == "kernel" and bool(_QKV.fullmatch(leaf.layer))


def _guess_layer_axis(leaf: Leaf) -> int | None:
    """Returns the axis that appears to index layers: 0 for `scan`, and 1 for MaxText."""
    shape, is_kernel = leaf.shape, leaf.name == "kernel"
    # These have the model's width on the other of their first two axes, and it exceeds the depth.
    if (len(shape) == 2 and leaf.is_norm) or (
        len(shape) == 4 and _is_qkv_kernel(leaf) and "kv" not in leaf.layer
    ):
        return None if shape[0] == shape[1] else int(shape[1] < shape[0])
    if len(shape) == 3 and is_kernel and _DENSE.search(leaf.layer) and "layers" in leaf.path:
        return 1 if 4 * shape[1] <= min(shape[0], shape[2]) else None
    return None


def _find_stacked_scopes(leaves: Sequence[Leaf]) -> dict[Scope, int]:
    """Returns the layer axis of each scope in which a leaf appears stacked and all others agree."""
    scopes = collections.defaultdict(list)
    for leaf in leaves:
        for depth in range(len(leaf.parts) + 1):
            scopes[leaf.parts[:depth]].append(leaf)

    @functools.cache
    def is_consistent(scope: Scope, axis: int, length: int) -> bool:
        return all(
            len(leaf.shape) >= 2 + (leaf.name in WEIGHT_NAMES and leaf.role != "other")
            and leaf.shape[axis] == length
            for leaf in scopes[scope]
        )

    stacked: dict[Scope, int] = {}
    for leaf in leaves:
        if (axis := _guess_layer_axis(leaf)) is not None:
            scope = leaf.parts[:-1]
            while scope not in stacked and is_consistent(scope, axis, leaf.shape[axis]):
                stacked[scope], scope = axis, scope[:-1]
    return stacked


def _infer_from_axis_names(names: Sequence[str]) -> Sides | None:
    """Reads logical names, as in T5X and MaxText: the model's width against heads or features."""
    width = [axis for axis, name in enumerate(names) if name.startswith("embed")]
    rest = [axis for axis in range(len(names)) if axis not in width]
    if len(width) != 1 or not all(
        re.search("head|kv|mlp|activations", names[axis]) for axis in rest
    ):
        return None
    return (rest, width) if width[0] > rest[-1] else (width, rest)


def _get_declared_shape(parent: Any) -> list[Any]:
    """Returns the axis lengths that a module declares for its weights, in any order."""
    features = [getattr(parent, side, ()) for side in ("in_features", "out_features")]
    lengths = jax.tree.leaves(getattr(parent, "kernel_shape", features))
    return [1 if length == "scalar" else length for length in lengths]


def _infer_from_module(leaf: Leaf, shape: Shape) -> Sides | None:
    parent, module_type, ndim = leaf.parent, type(leaf.parent).__name__, len(shape)
    declared = _get_declared_shape(parent) if leaf.name in WEIGHT_NAMES else []
    if declared and collections.Counter(shape[-len(declared) :]) != collections.Counter(declared):
        return None  # the stack axis lies between the module's own axes
    if spatial := getattr(parent, "num_spatial_dims", 0):  # Equinox: (out, in, *window)
        counts = 1, spatial + 1
    elif module_type.startswith("Conv") and hasattr(parent, "kernel_shape"):
        counts = len(parent.kernel_shape) - 1, 1  # NNX: (*window, in, out)
    elif module_type == "LinearGeneral" and declared:
        counts = np.size(parent.in_features), np.size(parent.out_features)
    elif module_type in ("Linear", "LoRA", "GRUCell", "LSTMCell"):
        counts = 1, 1
    elif module_type == "Einsum" and hasattr(parent, "einsum_str"):
        inputs, kernel, outputs = re.split(",|->", parent.einsum_str.replace(" ", ""))
        if "." in kernel or len(kernel) > ndim:
            return None
        axes = dict(enumerate(kernel, start=ndim - len(kernel)))
        summed = [axis for axis, letter in axes.items() if letter not in outputs]
        return summed, [axis for axis, letter in axes.items() if letter not in inputs]
    else:
        return None
    return _take_last_axes(*counts) if sum(counts) <= ndim else None


def _infer_from_bias(shape: Shape, bias: Shape) -> Sides | None:
    """In `(*layers, *inputs, *outputs)`, the bias lacks the inputs and nothing else."""
    inputs = len(shape) - len(bias)
    starts = [i for i in range(len(bias)) if shape[:i] + shape[i + inputs :] == bias]
    if inputs < 1 or len(starts) != 1:
        return None
    return _take_last_axes(inputs, len(bias) - starts[0])


def _infer_qkv_axes(shape: Shape, is_fused: bool) -> Sides:
    """`(width, heads, size)`, where the width is the longest axis before the last."""
    ndim = len(shape)
    width = max(range(ndim - 1), key=lambda axis: shape[axis])
    outputs = 3 if is_fused and shape[-3] <= 3 else 2
    return [width], range(max(width + 1, ndim - outputs), ndim)


def _find_head_axes(shape: Shape, heads: set[Shape]) -> list[int]:
    """In `(..., size, width)`, finds axes that match a query's heads or multiply to the width."""
    *outer, size, width = shape
    return [axis for axis, n in enumerate(outer) if (n, size) in heads or n * size == width]


def _get_window(leaf: Leaf, shape: Shape) -> Shape:
    """A convolution is `(out, in, *window)` in PyTorch, and otherwise `(*window, in, out)`."""
    return shape[2:] if leaf.name == "weight" else shape[:-2]


def _infer_convolution_axes(leaf: Leaf, shape: Shape, is_unstacked: bool) -> Sides | None:
    ndim, window = len(shape), _get_window(leaf, shape)
    is_convolution = is_small = max(window) < _MAX_WINDOW
    if _CONVOLUTION.search("/".join(leaf.parts[-3:])):
        is_convolution |= max(window) <= shape[0 if leaf.name == "weight" else -1]
    elif ndim == 3:
        return None
    if leaf.name == "weight":
        is_plausible = is_small or (is_convolution and len(set(window)) == 1)
        return _take_last_axes(1, ndim - 1) if is_plausible else None
    if is_convolution and (match := re.search(r"conv_([1-3])_?d", leaf.layer)):  # Haiku
        return _take_last_axes(int(match[1]) + 1, 1) if int(match[1]) <= len(window) else None
    if is_convolution and (is_unstacked or len(set(window) - {1}) <= 1):
        return _take_last_axes(ndim - 1, 1)
    # A stack of square windows: (layers, height, width, in, out).
    is_stack = ndim == 5 and shape[0] >= _MAX_WINDOW > shape[1] == shape[2]
    return _take_last_axes(3, 1) if is_stack else None


def _infer_from_name(
    leaf: Leaf, shape: Shape, heads: set[Shape], is_unstacked: bool
) -> Sides | None:
    ndim, layer, matrix_stack = len(shape), leaf.layer, _take_last_axes(1, 1)
    if re.fullmatch(r"(q|kv|qkv)_einsum", layer):  # Gemma: (heads, width, size)
        return [-2], [-3, -1]
    if layer == "attn_vec_einsum":
        return _take_last_axes(2, 1)
    if layer in ("lora_a", "lora_b") and (ndim == 3 or leaf.name == layer):
        return matrix_stack
    # A small square window outweighs a name such as "down", "out" or "value", unless its axes
    # could index layers and experts, or layers and heads.
    window, is_output = _get_window(leaf, shape), _ATTENTION_OUTPUT.fullmatch(layer)
    has_window = len(window) > 1 and len(set(window)) == 1 and window[0] < _MAX_WINDOW
    head_axes = _find_head_axes(shape, heads) if is_output else []
    has_experts = _EXPERTS.search(leaf.path)
    if _CONVOLUTION.search(layer) or (has_window and not head_axes and not has_experts):
        return _infer_convolution_axes(leaf, shape, is_unstacked)
    if _is_qkv_kernel(leaf):
        return _infer_qkv_axes(shape, is_fused="kv" in layer or layer == "query_key_value")
    if leaf.name == "kernel" and layer == "wi" and shape[1:-1] == (2,):  # MaxText's fused gate
        return [0], [2]
    if is_output and not has_experts and "mlp" not in leaf.path.lower():
        if leaf.name != "weight" and len(head_axes) == 1:
            return [*head_axes, -2], [-1]
        return matrix_stack if shape[-2] >= shape[-1] and shape[-2] > shape[0] else None
    is_dense = _DENSE.search(layer)
    if not is_dense and (sides := _infer_convolution_axes(leaf, shape, is_unstacked)):
        return sides
    # A stack has fewer layers or experts than inputs, unlike a leading model width.
    in_stack = ndim == 3 and min(shape[1:]) >= _MAX_WINDOW and _STACK.search("/".join(leaf.parts))
    if is_dense or in_stack or "expert" in leaf.path.lower() or _QKV.fullmatch(layer):
        return matrix_stack if max(shape[:-2]) <= shape[-2] else None
    return None


def _infer_leaf_axes(
    leaf: Leaf, stacked: dict[Scope, int], heads: set[Shape]
) -> MuonDimensionNumbers | None:
    scopes = (leaf.parts[:depth] for depth in range(len(leaf.parts)))
    stack_axes = [axis for axis, name in enumerate(leaf.axis_names) if _STACK_AXIS.search(name)]
    stack_axes = stack_axes or [stacked[scope] for scope in scopes if scope in stacked][:1]

    def remove_stack_axes(values: Iterable[Any]) -> tuple[Any, ...]:
        return tuple(x for axis, x in enumerate(values) if axis not in stack_axes)

    axes, shape = remove_stack_axes(range(len(leaf.shape))), remove_stack_axes(leaf.shape)
    sides = _take_last_axes(1, 1) if len(shape) == 2 else None
    if len(shape) > 2:
        bias = () if leaf.name == "weight" else leaf.bias or ()
        sides = (
            _infer_from_axis_names(remove_stack_axes(leaf.axis_names))
            or _infer_from_module(leaf, shape)
            or _infer_from_bias(shape, remove_stack_axes(bias))
            or _infer_from_name(leaf, shape, heads, bool(stack_axes))
        )
    if not sides or any(math.prod(shape[i] for i in side) <= 1 for side in sides):
        return None
    return MuonDimensionNumbers(*(tuple(axes[i] for i in side) for side in sides))


def infer_matrix_axes(leaves: Sequence[Leaf]) -> list[MuonDimensionNumbers | None]:
    """Returns each leaf's axes; `None` for a non-matrix, one row or column, or if ambiguous."""
    stacked = _find_stacked_scopes(leaves)
    heads = {leaf.shape[-2:] for leaf in leaves if len(leaf.shape) > 2 and _is_qkv_kernel(leaf)}
    return [_infer_leaf_axes(x, stacked, heads) if x.role == "matrix" else None for x in leaves]
