"""`muon` on a mesh gives what one device does, and no device gathers a matrix."""

import functools
import pickle
import re

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import serialization
from jax import export
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from optax.contrib import MuonDimensionNumbers

import stepadapt

pytestmark = pytest.mark.several_devices

MATRIX, STACK = MuonDimensionNumbers(0, 1), MuonDimensionNumbers(1, 2)
HEADS = MuonDimensionNumbers((0, 1), 2)
each_mode = pytest.mark.parametrize("mode", ["automatic", "explicit", "shard_map"])


def create_mesh(mode, **sizes):
    sizes = sizes or {"x": 8}
    axis_type = AxisType.Explicit if mode == "explicit" else AxisType.Auto
    return jax.make_mesh(tuple(sizes.values()), tuple(sizes), (axis_type,) * len(sizes))


def create_gradient(shape):
    return np.random.default_rng(0).normal(size=shape).astype(np.float32)


def run_two_steps(tx, g, state):
    """The second direction depends on the norms of both the momentum and the gradient."""
    steps = jax.lax.scan(
        lambda state, power: tx.update(g + power * g**2, state)[::-1], state, jnp.arange(2.0)
    )
    return steps[1][-1]


def compile_on_mesh(mode, create_tx, g, spec, mesh, run=run_two_steps, **jit_options):
    """Returns the compiled program and its arguments."""
    tx = create_tx(axis_name=mesh.axis_names) if mode == "shard_map" else create_tx()
    state = tx.init(g)
    specs = spec, state._replace(count=P(), mu=spec, nu=spec)
    arguments = jax.device_put((g, state), jax.tree.map(lambda s: NamedSharding(mesh, s), specs))
    program = functools.partial(run, tx)
    if mode == "shard_map":
        out_specs = spec if run is run_two_steps else specs
        program = jax.shard_map(program, mesh=mesh, in_specs=specs, out_specs=out_specs)
    return jax.jit(program, **jit_options).lower(*arguments).compile(), arguments


@functools.cache
def run_on_one_device(shape, layout, strip):
    tx, g = stepadapt.muon({"*": layout}, strip=strip), create_gradient(shape)
    return jax.jit(functools.partial(run_two_steps, tx))(g, tx.init(g))


def list_collectives(program):
    return set(re.findall(r" (all-[a-z-]+|collective-permute)\(", program.as_text()))


def check_on_mesh(mode, shape, layout, strip, spec, mesh, **options):
    create_tx = functools.partial(stepadapt.muon, {"*": layout}, strip=strip, **options)
    program, arguments = compile_on_mesh(mode, create_tx, create_gradient(shape), spec, mesh)
    actual = program(*arguments)
    np.testing.assert_allclose(actual, run_on_one_device(shape, layout, strip), atol=5e-4)
    assert actual.sharding.is_equivalent_to(arguments[0].sharding, len(shape))
    return list_collectives(program)


@each_mode
@pytest.mark.parametrize(
    ("shape", "layout", "strip", "spec", "collectives"),
    [
        ((8, 16, 24), STACK, 6, P(), set()),
        ((8, 16, 24), STACK, 6, P("x"), set()),
        ((8, 16, 24), STACK, 6, P(None, "x"), {"all-reduce", "all-to-all"}),
        ((8, 16, 24), STACK, 6, P(None, None, "x"), {"all-reduce"}),
        ((43, 32), MATRIX, 4, P(None, "x"), {"all-reduce"}),
        ((2, 8, 19), HEADS, 2, P(None, "x"), {"all-reduce", "all-to-all"}),
    ],
    ids=["replicated", "layers", "short side", "long side", "whole strips", "inner axis"],
)
def test_any_partition_matches_one_device(mode, shape, layout, strip, spec, collectives):
    assert check_on_mesh(mode, shape, layout, strip, spec, create_mesh(mode)) == collectives


@each_mode
@pytest.mark.parametrize("spec", [P("y", None, "x"), P(None, "x", "y"), P(None, ("y", "x"))])
def test_two_mesh_axes(mode, spec):
    options = {"specs": spec} if mode == "shard_map" and isinstance(spec[1], tuple) else {}
    collectives = check_on_mesh(
        mode, (8, 16, 24), STACK, 6, spec, create_mesh(mode, x=2, y=4), **options
    )
    assert "all-gather" not in collectives


@each_mode
@pytest.mark.parametrize(
    ("shape", "axis"),
    [(shape, axis) for shape in [(1024, 1024), (8, 256, 256)] for axis in range(len(shape))],
)
def test_temporary_memory_is_a_few_shards(mode, shape, axis):
    create_tx = functools.partial(stepadapt.muon, {"*": MuonDimensionNumbers(-2, -1)})
    g, spec = np.zeros(shape, np.float32), P(*[None] * axis, "x")
    program, _ = compile_on_mesh(
        mode, create_tx, g, spec, create_mesh(mode), lambda tx, *x: tx.update(*x), donate_argnums=1
    )
    assert program.memory_analysis().temp_size_in_bytes <= 5 * g.nbytes / 8
    assert "all-gather" not in program.as_text()


def compute_first_direction(g, **options):
    tx = stepadapt.muon(**options)
    return tx.update(g, tx.init(g))[0]


@pytest.mark.parametrize("mode", ["automatic", "explicit"])
def test_a_sharded_matrix_can_be_mapped_differentiated_and_updated_without_jit(mode):
    def apply_transforms(g):
        def loss(g):
            return jnp.sum(compute_first_direction(g) * g)

        mapped = jax.vmap(lambda power: compute_first_direction(g + power * g**2))
        return (
            jax.jit(mapped)(np.arange(2.0)),
            jax.jit(jax.grad(loss))(g),
            compute_first_direction(g),
        )

    g, mesh = create_gradient((8, 12)), create_mesh(mode)
    expected = jax.device_get(apply_transforms(g))
    with jax.set_mesh(mesh):
        actual = apply_transforms(jax.device_put(g, NamedSharding(mesh, P("x"))))
    for pair in zip(actual, expected, strict=True):
        np.testing.assert_allclose(*pair, atol=2e-3)


def test_a_mesh_whose_size_is_not_a_power_of_two():
    mesh = jax.sharding.Mesh(np.reshape(jax.devices()[:6], (3, 2)), ("x", "y"))
    assert "all-gather" not in check_on_mesh("automatic", (4, 9, 12), STACK, 6, P("y", "x"), mesh)


def test_devices_in_any_order():
    mesh = jax.sharding.Mesh(np.array(jax.devices())[[5, 2, 7, 0, 1, 6, 3, 4]], "x")
    assert "all-gather" not in check_on_mesh("automatic", (8, 16, 24), STACK, 6, P(None, "x"), mesh)


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit], ids=["auto", "explicit"])
def test_a_shard_map_over_part_of_the_mesh(axis_type):
    mesh, spec = jax.make_mesh((2, 4), ("x", "y"), (axis_type,) * 2), P("x", "y")
    g = create_gradient((8, 12))
    expected = np.asarray(jax.jit(compute_first_direction)(g))
    run = functools.partial(compute_first_direction, specs=spec)
    with jax.set_mesh(mesh):
        mapped = jax.shard_map(run, in_specs=P("x"), out_specs=P("x"), axis_names={"x"})
        actual = jax.jit(mapped)(jax.device_put(g, NamedSharding(mesh, spec)))
    np.testing.assert_allclose(actual, expected, atol=2e-3)


def test_specs_avoid_the_compiler_callback():
    mesh = create_mesh("automatic")
    assert "all-gather" not in check_on_mesh(
        "automatic", (8, 16, 24), STACK, 6, P(None, "x"), mesh, specs=P(None, "x")
    )
    g = jax.device_put(create_gradient((8, 12)), NamedSharding(mesh, P("x")))
    exported = export.export(jax.jit(functools.partial(compute_first_direction, specs=P("x"))))(g)
    assert exported.nr_devices == 8


def run_in_shard_map(g, spec, mesh=None, check_vma=True, **options):
    """Calls `init` on the shards."""
    run = functools.partial(compute_first_direction, **options)
    mesh = mesh or create_mesh("shard_map")
    mapped = jax.shard_map(run, mesh=mesh, in_specs=(spec,), out_specs=spec, check_vma=check_vma)
    return jax.jit(mapped)(g)


@pytest.mark.parametrize("check_vma", [True, False])
def test_specs_allow_init_inside_shard_map(check_vma):
    grads = {
        "a": create_gradient((8, 12)),
        "b": create_gradient((8, 12)) ** 3,
        "c": create_gradient((8, 12)) ** 2,
    }
    specs = {"a": P("x"), "b": P("x"), "c": P()}
    actual = run_in_shard_map(grads, specs, check_vma=check_vma, specs=specs)
    for name, expected in jax.jit(compute_first_direction)(grads).items():
        np.testing.assert_allclose(actual[name], expected, atol=2e-3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"axis_name": "x"}, r"Cannot infer the PartitionSpec .* shard shape \(1, 12\)"),
        ({"axis_name": "x", "specs": P()}, "which is sharded over 'x'"),
        ({"specs": P(None, None, "x")}, "a PartitionSpec that fits shape"),
        ({"specs": "x"}, "a PartitionSpec that fits shape"),
        ({"specs": {"w": P("x")}}, "a prefix of the parameters"),
    ],
)
def test_an_unknown_or_wrong_partition_raises(options, message):
    with pytest.raises(ValueError, match=message):
        run_in_shard_map(create_gradient((8, 12)), P("x"), **options)


def test_an_ambiguous_partition_raises():
    with pytest.raises(ValueError, match="specs"):
        check_on_mesh(
            "shard_map", (8, 16), MATRIX, 6, P("x", "y"), create_mesh("shard_map", x=2, y=2)
        )


@pytest.fixture(params=[True, False], ids=["Shardy", "GSPMD"])
def partitioner(request):
    previous = jax.config.jax_use_shardy_partitioner
    jax.config.update("jax_use_shardy_partitioner", request.param)
    yield
    jax.config.update("jax_use_shardy_partitioner", previous)


# The three matrices have one shape, so they are in one batch despite their different partitions.
GRADS = {"a": create_gradient((8, 16)), "b": create_gradient((8, 16)) ** 3}
GRADS |= {"c": create_gradient((8, 16)) ** 2, "bias": create_gradient(8)}
SPECS = {"a": P("x"), "b": P(None, "x"), "c": P("x"), "bias": P()}


def create_shardings(specs):
    return jax.tree.map(lambda spec: NamedSharding(create_mesh("automatic"), spec), specs)


def assert_matches_one_device(actual):
    expected = jax.jit(compute_first_direction)(GRADS)
    chex.assert_trees_all_close(*jax.device_get((actual, expected)), atol=2e-3)


@pytest.mark.parametrize("specs", ["none", "PartitionSpec", "NamedSharding"])
def test_a_mesh_that_only_in_shardings_names(specs, partitioner):
    shardings = create_shardings(SPECS)
    tx = stepadapt.muon(specs={"PartitionSpec": SPECS, "NamedSharding": shardings}.get(specs))
    state_shardings = optax.ScaleByAdamState(shardings["bias"], shardings, shardings)
    update = jax.jit(tx.update, in_shardings=(shardings, state_shardings))
    state = jax.device_get(tx.init(GRADS))
    lowered = update.lower(*jax.eval_shape(lambda: (GRADS, state)))
    assert ("CustomSPMDPartitioning" in lowered.as_text()) == (specs != "NamedSharding")
    program = lowered.compile()
    assert list_collectives(program) == {"all-reduce", "all-to-all"}
    assert_matches_one_device(program(GRADS, state)[0])


def test_data_parallelism_needs_only_the_all_reduce_of_the_gradient(partitioner):
    def step(batch):
        return compute_first_direction(jax.tree.map(lambda x: x.mean(0), batch))

    batch = jax.tree.map(lambda g: np.stack([g] * 8), GRADS)
    batch = jax.device_put(batch, create_shardings(P("x")))
    program = jax.jit(step).lower(batch).compile()
    assert list_collectives(program) == {"all-reduce"}
    assert_matches_one_device(program(batch))


def test_an_unsharded_program_can_be_exported_on_a_host_with_several_devices():
    assert_matches_one_device(export.export(jax.jit(compute_first_direction))(GRADS).call(GRADS))


def test_specs_may_be_the_partition_spec_of_an_nnx_state(nnx):
    class Model(nnx.Module):
        def __init__(self):
            for name, g in GRADS.items():
                setattr(self, name, nnx.Param(jnp.zeros_like(g), eager_sharding=False))

    model = Model()
    state = nnx.state(model)
    specs, grads = nnx.get_partition_spec(state), jax.tree.map(jnp.copy, state)
    nnx.replace_by_pure_dict(specs, SPECS)
    nnx.replace_by_pure_dict(grads, jax.device_put(GRADS, create_shardings(SPECS)))
    with jax.set_mesh(create_mesh("automatic")):
        optimizer = nnx.Optimizer(model, stepadapt.muon(specs=specs), wrt=nnx.Param)
        nnx.jit(nnx.Optimizer.update)(optimizer, model, grads)
    assert_matches_one_device(nnx.to_pure_dict(nnx.state(model)))


def test_specs_may_cover_leaves_that_partition_masks_and_omit_linen_boxes():
    parts = {"muon": stepadapt.muon(specs=SPECS | {"frozen": P()}), "frozen": optax.set_to_zero()}
    tx = optax.partition(parts, dict.fromkeys(GRADS, "muon") | {"frozen": "frozen"})
    grads = jax.device_put(GRADS, create_shardings(SPECS)) | {"frozen": np.ones(2, np.float32)}
    grads["a"] = nn.Partitioned(grads["a"], ("x", None))
    updates = nn.meta.unbox(jax.jit(lambda g: tx.update(g, tx.init(g))[0])(grads))
    assert not updates.pop("frozen").any()
    assert_matches_one_device(updates)


@pytest.mark.parametrize("restore", ["none", "pickle", "msgpack"])
def test_update_depends_on_the_state_and_not_on_earlier_calls_of_init(restore):
    state = stepadapt.muon(axis_name="x").init(GRADS)
    if restore == "pickle":
        state = pickle.loads(pickle.dumps(state))
    elif restore == "msgpack":
        state = serialization.from_bytes(
            state, serialization.to_bytes(stepadapt.muon().init(GRADS))
        )
    tx = stepadapt.muon(axis_name="x")
    tx.init(GRADS | {"a": np.ones((1, 128), np.float32)})  # it could have the same shards
    state_specs = optax.tree_map_params(
        tx, lambda _, spec: spec, state, SPECS, transform_non_params=lambda _: P()
    )
    update = jax.shard_map(
        tx.update,
        mesh=create_mesh("shard_map"),
        in_specs=(SPECS, state_specs),
        out_specs=(SPECS, state_specs),
    )
    updates, new_state = jax.jit(update)(GRADS, state)
    assert_matches_one_device(updates)
    assert type(new_state) is type(state)
