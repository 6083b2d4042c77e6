"""The default direction of `auto`."""

import functools
import itertools
from typing import Any

import jax
import jax.numpy as jnp
import optax
from optax.contrib import MuonDimensionNumbers

from stepadapt.core import checks, numerics
from stepadapt.core.adapt import assume_finite
from stepadapt.core.numerics import AxisName, Tree
from stepadapt.directions import layout as layouts
from stepadapt.directions import newton_schulz, sharding
from stepadapt.directions.leaf_info import get_leaf_paths
from stepadapt.directions.precision import in_float32
from stepadapt.directions.sharding import LeafSharding, Pair

# Muon's usual 0.95 lags too much in runs of a few thousand steps.
_B1 = 0.9
# Adam's usual 0.999 cannot track gradients that shrink during training.
_B2 = 0.99
# Under noise, this gives a matrix's update the RMS of Adam's, so one learning rate suits both.
_MATRIX_SCALE = 0.4
# Far below Optax's 1e-8, so that scaling the loss by 1e-6 changes nothing.
_EPSILON = 1e-14
# Above 256, Newton-Schulz dominates a training step on a CPU.
_DEFAULT_STRIP = 256
# A batch of matrices holds at most this fraction of the parameters, or this many if that is more.
# So neither the number of batches nor their relative memory grows with the model's depth.
_BATCH_FRACTION, _MIN_BATCH_SIZE = 1 / 8, 2**20

# A matrix's row axes and column axes. They are negative, so that they also hold for a stack.
MatrixAxes = tuple[tuple[int, ...], ...]


def muon(
    overrides: layouts.Overrides | None = None,
    *,
    strip: int | None = None,
    axis_name: AxisName = None,
    specs: Tree | None = None,
) -> optax.GradientTransformation:
    """The default direction of `auto`: Muon on matrices, and Adam on everything else.

    It is Adam with Nesterov momentum, in which a matrix's momentum is first orthogonalized. As in
    Adam, an update grows where gradients agree, which balances weight decay, and vanishes when
    they do. Vectors, embeddings and ambiguous leaves are not orthogonalized. The state is Adam's:
    two float32 copies of the parameters. No device gathers a sharded matrix.

    Args:
        overrides: Maps path patterns, such as `"*/router/*"`, to `"adam"` or to an
            `optax.contrib.MuonDimensionNumbers`. The last match applies. `layout` shows the paths
            and the result.
        strip: A matrix whose sides are both longer than this, by default 256, is orthogonalized
            in strips no wider. Narrower strips make a step cheaper, and a run needs more steps.
        axis_name: Inside `shard_map` or `pmap`, the axes that parameters are sharded over. The
            sharded dimensions are inferred if `init` was called outside, on the unsharded
            parameters. Otherwise, or if that is ambiguous, pass `specs`.
        specs: The parameters' `PartitionSpec`s or `NamedSharding`s, as a tree or a prefix of one.
            Under `jit` they are optional: on automatic axes they avoid a compiler callback, which
            `jax.export` and the persistent compilation cache do not support.

    Examples:
        >>> import stepadapt
        >>> tx = stepadapt.auto(1000, stepadapt.muon({"head/*": "adam"}))
    """
    layouts.check_overrides(overrides := overrides or {})
    if checks.is_traced(strip):
        raise ValueError(
            "strip determines array shapes and cannot be traced. With optax.inject_hyperparams, "
            "pass static_args='strip'."
        )
    strip = int(checks.require_count("strip", _DEFAULT_STRIP if strip is None else strip))

    def find_shardings(tree: Tree, shapes: tuple[sharding.Shape, ...]) -> list[LeafSharding]:
        if specs is not None:
            return sharding.read_specs(tree, specs, axis_name)
        pairs = itertools.zip_longest(jax.tree.leaves(tree), shapes)
        return [sharding.infer_sharding(x, shape, axis_name) for x, shape in pairs]

    def init(params: Tree) -> optax.ScaleByAdamState:
        layouts.layout(params, overrides)  # raises if an override matches nothing
        state: Any = optax.scale_by_adam().init(params)
        shapes = tuple(x.shape for x in jax.tree.leaves(params))
        if axis_name is None or specs is not None or not shapes:
            return state
        if sharding.is_bound(axis_name):
            _find_matrix_axes(params, find_shardings(params, ()), overrides)  # raises if sharded
            return state
        return sharding.attach_global_shapes(shapes, *state)

    def update(updates: Tree, state: Any, params: Tree | None = None) -> tuple[Tree, Any]:
        count = optax.safe_increment(state.count)
        mu_correction, nu_correction = (1 / (1 - decay**count) for decay in (_B1, _B2))
        grads, treedef = jax.tree.flatten(updates)
        mus, nus = treedef.flatten_up_to(state.mu), treedef.flatten_up_to(state.nu)
        pairs, directions = [], []
        for i, g in enumerate(grads):
            mus[i], momentum = _update_momentum(g, mus[i], mu_correction)
            pairs.append((momentum, g))
        mu = treedef.unflatten(mus)
        shardings = find_shardings(mu, getattr(state, "global_shapes", ()))
        axes = _find_matrix_axes(mu, shardings, overrides)
        for i, pair in enumerate(_orthogonalize_matrices(pairs, axes, shardings, strip)):
            direction, nus[i] = _normalize(*pair, nus[i], nu_correction)
            directions.append(direction)
        state = state._replace(count=count, mu=mu, nu=treedef.unflatten(nus))
        return treedef.unflatten(directions), state

    return assume_finite(in_float32(optax.GradientTransformation(init, update)))


def _find_matrix_axes(
    tree: Tree, shardings: list[LeafSharding], overrides: layouts.Overrides
) -> list[MatrixAxes]:
    """Returns each leaf's matrix axes, or `()` for Adam. A matrix's partition must be known."""
    leaves, treedef = jax.tree.flatten(tree)
    unsharded = [jax.ShapeDtypeStruct(each.global_shape, jnp.float32) for each in shardings]
    axes = []
    for index, layout in enumerate(layouts.infer_layouts(treedef.unflatten(unsharded), overrides)):
        x = leaves[index]
        sides = () if isinstance(layout, str) else newton_schulz.matrix_axes(layout, x.ndim)
        if sides and shardings[index].manual is None:
            raise ValueError(
                f"Cannot infer the PartitionSpec of {get_leaf_paths(tree)[index]!r} from shard "
                f"shape {x.shape}; pass direction=stepadapt.muon(specs=...). With one mesh axis, "
                "it is enough to use a state that `init` created outside shard_map."
            )
        axes.append(tuple(tuple(axis - x.ndim for axis in side) for side in sides))
    return axes


@jax.jit
def _update_momentum(g: jax.Array, mu: jax.Array, correction: jax.Array) -> tuple[Any, Any]:
    """Returns the new `mu`, and the bias-corrected Nesterov momentum."""
    mu = optax.tree.update_moment(g, mu, _B1, 1)
    return mu, optax.tree.update_moment(g, mu * correction.astype(mu.dtype), _B1, 1)


@jax.jit
def _normalize(
    momentum: jax.Array, g: jax.Array, nu: jax.Array, correction: jax.Array
) -> tuple[jax.Array, Any]:
    """Returns the direction, which is `−momentum` over the running RMS of `g`, and the new `nu`.

    One `nu` for each matrix or row would save a copy of the parameters. It does as well in
    supervised training, but much worse on GANs and DQN.
    """
    nu = optax.tree.update_moment_per_elem_norm(g, nu, _B2, 2)
    return -momentum / (jnp.sqrt(nu * correction.astype(nu.dtype)) + _EPSILON), nu


def _orthogonalize_matrices(
    pairs: list[Pair], axes: list[MatrixAxes], shardings: list[LeafSharding], strip: int
) -> list[Pair]:
    """Applies `_orthogonalize_shards` to the matrices, in batches that are each compiled once."""
    max_size = max(int(_BATCH_FRACTION * sum(g.size for _, g in pairs)), _MIN_BATCH_SIZE)

    def process_group(group: list[Pair], key: Any) -> list[Pair]:
        array_type, matrix_axes, leaf_sharding = key
        if not matrix_axes:
            return group
        size, results = max(max_size // max(array_type.size, 1), 1), []
        for start in range(0, len(group), size):
            batch = group[start : start + size]
            results += _orthogonalize_batch(batch, matrix_axes, leaf_sharding, strip)
        return results

    keys = zip((jax.typeof(momentum) for momentum, _ in pairs), axes, shardings, strict=True)
    return sharding.map_groups(process_group, pairs, keys)


@functools.partial(jax.jit, static_argnums=(1, 2, 3))
def _orthogonalize_batch(
    pairs: list[Pair], axes: MatrixAxes, leaf_sharding: LeafSharding, strip: int
) -> list[Pair]:
    function = functools.partial(_orthogonalize_shards, axes=axes, strip=strip)
    return sharding.map_shards(function, pairs, leaf_sharding)


def _orthogonalize_shards(
    pairs: list[Pair], partition: sharding.Partition, axes: MatrixAxes, strip: int
) -> list[Pair]:
    """Replaces each `(momentum, gradient)` by two multiples of the orthogonalized momentum.

    After `_normalize`, the direction's entries are about `√(‖momentum‖ / ‖gradient‖)`. Without the
    root, a few layers would get much larger steps than the rest.
    """
    summed_axes = sum(axes, ())

    def sum_squares(x: jax.Array) -> jax.Array:
        return jnp.sum((x.conj() * x).real, summed_axes, keepdims=True)

    momenta = jnp.stack([momentum for momentum, _ in pairs])
    squares = jnp.stack([sum_squares(momenta), jnp.stack([sum_squares(g) for _, g in pairs])], 1)
    squares = jax.lax.psum(squares, sum((partition[axis] for axis in summed_axes), ()))
    scales = (squares + jnp.finfo(squares.dtype).tiny) ** 0.25
    layout = MuonDimensionNumbers(*axes)
    orthogonal = newton_schulz.orthogonalize(momenta, layout, strip, ((), *partition))
    # The maximum bounds the direction when the gradient suddenly shrinks.
    return [
        (_MATRIX_SCALE * scale[0] * x, jnp.maximum(scale[0], scale[1]) * x)
        for x, scale in zip(numerics.unstack(orthogonal), numerics.unstack(scales), strict=True)
    ]
