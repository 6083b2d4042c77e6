"""Layouts of real models. A matrix is given as (layers, rows, columns), and Adam as `None`."""

from unittest import mock

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import traverse_util
from optax.contrib import MuonDimensionNumbers

import stepadapt
from stepadapt.directions import matrix_axes
from stepadapt.directions.leaf_info import get_leaf_paths


def get_matrix_shapes(params, overrides=None):
    """Each matrix's (layers, rows, columns), and `None` for what goes to Adam."""

    def describe(layout, leaf):
        if layout == "adam":
            return None
        rows, columns = (int(np.prod([leaf.shape[i] for i in side])) for side in layout)
        return leaf.size // (rows * columns), rows, columns

    actual = stepadapt.layout(params, overrides)
    return dict(zip(actual, map(describe, actual.values(), jax.tree.leaves(params)), strict=True))


def create_module(nnx, **children):
    class Model(nnx.Module):
        def __init__(self):
            for name, child in children.items():
                setattr(self, name, child)

    return Model()


class Linen(nn.Module):
    @nn.compact
    def __call__(self, tokens):
        x = nn.Embed(50, 16)(tokens) + self.param(
            "pos_embedding", nn.initializers.zeros, (1, 9, 16)
        )
        x = nn.MultiHeadDotProductAttention(2, name="attention")(nn.LayerNorm()(x))
        x = nn.Conv(16, (3, 3), name="stem")(nn.Conv(16, (3,))(x))
        return nn.Dense(1)(nn.Dense(32)(x))


def create_linen_params():
    return jax.eval_shape(Linen().init, jax.random.key(0), jnp.zeros((1, 9), int))["params"]


LINEN_MATRICES = {
    "Conv_0/kernel": (1, 48, 16),
    "stem/kernel": (1, 144, 16),
    "Dense_1/kernel": (1, 16, 32),
    **{f"attention/{name}/kernel": (1, 16, 16) for name in ("query", "key", "value", "out")},
}


def test_linen_layouts():
    assert list_matrices(create_linen_params()) == LINEN_MATRICES


def test_stacked_layers_are_treated_one_by_one():
    params = create_linen_params()
    layers = {name: params[name] for name in ("attention", "stem", "Dense_1", "LayerNorm_0")}
    stacked = jax.tree.map(lambda x: jax.ShapeDtypeStruct((12, *x.shape), x.dtype), layers)
    expected = {k: (12, *x[1:]) for k, x in LINEN_MATRICES.items() if not k.startswith("Conv")}
    assert list_matrices(stacked) == expected


def test_nnx_layouts_are_the_same_wrapped_and_unwrapped(nnx):
    rngs = nnx.Rngs(0)
    model = create_module(
        nnx,
        tokens=nnx.Embed(50, 16, rngs=rngs),
        mix=nnx.MultiHeadAttention(2, 16, decode=False, rngs=rngs),
    )
    state = nnx.state(model, nnx.Param)
    assert get_matrix_shapes(state) == get_matrix_shapes(nnx.to_pure_dict(state))
    assert {path for path, x in get_matrix_shapes(state).items() if x == (1, 16, 16)} == {
        f"mix/{name}/kernel" for name in ("query", "key", "value", "out")
    }
    assert get_matrix_shapes(state)["tokens/embedding"] is None


def test_equinox_layouts():
    key = jax.random.key(0)
    model = {
        "words": eqx.nn.Embedding(50, 16, key=key),
        "stem": eqx.nn.Conv2d(4, 16, 3, key=key),
        "stack": jax.vmap(lambda key: eqx.nn.Linear(16, 32, key=key))(jax.random.split(key, 5)),
        "norm": eqx.nn.LayerNorm((9, 16)),
    }
    params = eqx.filter(model, eqx.is_array)
    assert list_matrices(params) == {"stem/weight": (1, 16, 36), "stack/weight": (5, 32, 16)}


def test_overrides():
    params = {"head": {"kernel": jnp.ones((8, 8))}, "odd": jnp.ones((4, 2, 3))}
    overrides = {"head/*": "adam", "odd": MuonDimensionNumbers((0,), (1, 2))}
    assert get_matrix_shapes(params) == {"head/kernel": (1, 8, 8), "odd": None}
    assert get_matrix_shapes(params, overrides) == {"head/kernel": None, "odd": (1, 4, 6)}
    tx = stepadapt.muon(overrides)
    updates, _ = jax.jit(tx.update)(params, tx.init(params))
    np.testing.assert_allclose(updates["odd"], -0.4, rtol=1e-3)
    np.testing.assert_allclose(updates["head"]["kernel"], -1, rtol=1e-3)
    with pytest.raises(ValueError, match=r"'haed/\*' matches no parameter"):
        stepadapt.muon({"haed/*": "adam"}).init(params)
    with pytest.raises(ValueError, match="Unknown layout"):
        stepadapt.muon({"head/*": "sgd"})


@pytest.mark.parametrize(("shape", "axes"), [((), (0, 1)), ((4, 4), (0, 3)), ((4, 4), (1, -1))])
def test_an_override_with_axes_that_its_leaf_lacks_raises(shape, axes):
    with pytest.raises(ValueError, match="'w' must name different axes"):
        stepadapt.muon({"*": MuonDimensionNumbers(*axes)}).init({"w": jnp.ones(shape)})


@pytest.mark.parametrize("box", [nn.Partitioned, nn.LogicallyPartitioned])
def test_linens_partitioning_boxes_do_not_hide_names(box):
    params = {"Embed_0": {"embedding": jnp.ones((9, 8))}, "query": {"kernel": jnp.ones((8, 2, 4))}}
    boxed = jax.tree.map(lambda x: box(x, (None,) * x.ndim), params)
    assert stepadapt.layout(boxed) == stepadapt.layout(params)
    assert stepadapt.layout(boxed)["Embed_0/embedding"] == "adam"


def create_arrays(shapes):
    return {path: jax.ShapeDtypeStruct(shape, jnp.float32) for path, shape in shapes.items()}


def list_matrices(params):
    return {path: x for path, x in get_matrix_shapes(params).items() if x}


def get_axes(params):
    """Each leaf's (input axes, output axes), which tells apart axes of the same length."""
    return {path: x if x == "adam" else tuple(x) for path, x in stepadapt.layout(params).items()}


PLAIN, WINDOW_LAST = ((0,), (1,)), ((0,), (1, 2, 3))
TABLE, OTHER, AMBIGUOUS = "table", "other", "matrix"  # the roles of leaves that go to Adam

# Each leaf's shape, and either its axes or its role. The first are from Hugging Face's checkpoints.
MODELS = {
    "gpt2": {
        "transformer.wte.weight": ((50257, 768), TABLE),
        "transformer.wpe.weight": ((1024, 768), TABLE),
        "transformer.h.0.attn.bias": ((1, 1, 1024, 1024), OTHER),
        "transformer.h.0.attn.c_attn.weight": ((768, 2304), PLAIN),
        "transformer.h.0.mlp.c_proj.weight": ((3072, 768), PLAIN),
        "transformer.h.0.ln_1.weight": ((768,), OTHER),
    },
    "llama": {
        "model.embed_tokens.weight": ((49152, 576), TABLE),
        "model.layers.0.self_attn.k_proj.weight": ((192, 576), PLAIN),
        "model.layers.0.self_attn.k_proj.lora_A.weight": ((8, 576), PLAIN),
        "model.layers.0.self_attn.k_proj.lora_B.weight": ((192, 8), PLAIN),
        "model.layers.0.mlp.gate_proj.weight": ((1536, 576), PLAIN),
        "lm_head.weight": ((49152, 576), PLAIN),
    },
    "llama, stacked": {
        "model.embed_tokens.weight": ((49152, 576), TABLE),
        "model.layers.input_layernorm.weight": ((30, 576), OTHER),
        "model.layers.self_attn.k_proj.weight": ((30, 192, 576), ((1,), (2,))),
        "model.layers.self_attn.o_proj.weight": ((30, 576, 576), ((1,), (2,))),
    },
    "bert": {
        "bert.embeddings.word_embeddings.weight": ((30522, 768), TABLE),
        "bert.embeddings.token_type_embeddings.weight": ((2, 768), TABLE),
        "bert.encoder.layer.0.attention.self.query.weight": ((768, 768), PLAIN),
        "cls.predictions.transform.dense.weight": ((768, 768), PLAIN),
        "cls.seq_relationship.weight": ((2, 768), PLAIN),
    },
    "t5": {
        "shared.weight": ((32128, 512), TABLE),
        "encoder.block.0.layer.0.SelfAttention.o.weight": ((512, 512), PLAIN),
        "encoder.block.0.layer.0.SelfAttention.relative_attention_bias.weight": ((32, 8), TABLE),
    },
    "vit": {
        "vit.embeddings.cls_token": ((1, 1, 768), OTHER),
        "vit.embeddings.position_embeddings": ((1, 197, 768), TABLE),
        "vit.embeddings.patch_embeddings.projection.weight": ((768, 3, 16, 16), WINDOW_LAST),
        "classifier.weight": ((1000, 768), PLAIN),
    },
    "whisper": {
        "model.encoder.conv1.weight": ((384, 80, 3), ((0,), (1, 2))),
        "model.encoder.embed_positions.weight": ((1500, 384), TABLE),
    },
    "resnet": {
        "conv1.weight": ((64, 3, 7, 7), WINDOW_LAST),
        "layer2.0.downsample.0.weight": ((128, 64, 1, 1), WINDOW_LAST),
    },
    "haiku": {
        "net/~/embed/embeddings": ((1000, 64), TABLE),
        "net/~/conv1_d/w": ((5, 16, 32), ((0, 1), (2,))),
        "net/~/conv2_d/w": ((3, 5, 16, 32), ((0, 1, 2), (3,))),
        "net/~/conv3_d/w": ((3, 7, 7, 16, 32), ((0, 1, 2, 3), (4,))),
        "net/~/stem/w": ((7, 7, 3, 64), ((0, 1, 2), (3,))),
        "net/~/batch_norm/scale": ((1, 1, 1, 32), OTHER),
        "net/~/gru/w_h": ((64, 192), PLAIN),
        "net/stack/conv2_d/w": ((3, 3, 3, 16, 16), ((1, 2, 3), (4,))),
        "net/stack/linear/w": ((3, 64, 64), ((1,), (2,))),
        "net/stack/linear/b": ((3, 64), OTHER),
    },
    "gemma": {
        "embedder/input_embedding": ((256128, 2304), TABLE),
        "embedder/mm_input_projection/w": ((1152, 2304), PLAIN),
        "layer_0/attn/q_einsum/w": ((8, 2304, 256), ((1,), (0, 2))),
        "layer_0/attn/q_einsum/lora/b": ((4, 8, 256), AMBIGUOUS),
        "layer_0/attn/kv_einsum/w": ((2, 4, 2304, 256), ((2,), (1, 3))),
        "layer_0/attn/attn_vec_einsum/w": ((8, 256, 2304), ((0, 1), (2,))),
        "layer_0/mlp/gating_einsum": ((2, 2304, 9216), ((1,), (2,))),
        "layer_0/mlp/linear": ((9216, 2304), PLAIN),
        "layer_1/attn/qkv_einsum/w": ((3, 16, 3072, 256), ((2,), (1, 3))),
        "layer_1/mlp/gating_einsum/w": ((128, 2, 704, 2816), ((2,), (3,))),
        "layer_1/mlp/linear/w": ((128, 704, 2816), ((1,), (2,))),
    },
    "scanned, without biases or norms": {
        "a/q_proj/kernel": ((12, 768, 768), ((1,), (2,))),
        "a/o_proj/kernel": ((12, 768, 768), ((1,), (2,))),
        "b/query/kernel": ((12, 768, 12, 64), ((1,), (2, 3))),
        "b/out/kernel": ((12, 12, 64, 768), ((1, 2), (3,))),
        "c/qkv/kernel": ((12, 768, 3, 12, 64), ((1,), (2, 3, 4))),
        "d/lora_b": ((12, 4, 768), ((1,), (2,))),
        "e/Conv_0/kernel": ((12, 3, 3, 64, 64), ((1, 2, 3), (4,))),
        "f/experts/wo/kernel": ((8, 3072, 768), ((1,), (2,))),
    },
    "diffusion, without biases": {
        **{
            f"{name}/kernel": ((3, 3, 16, 32), ((0, 1, 2), (3,)))
            for name in ("down", "up_1", "gate", "out", "value", "blocks/0/fc")
        },
        "up_2/w": ((3, 3, 3, 16, 32), ((0, 1, 2, 3), (4,))),
        "up_3/weight": ((32, 16, 3, 3), WINDOW_LAST),
        "experts/down/kernel": ((4, 4, 16, 32), ((2,), (3,))),
        "attention/out/kernel": ((4, 4, 16, 64), AMBIGUOUS),
        **{
            name: ((32, 64), PLAIN)
            for name in ("time_embed/w", "t_embedder/0/weight", "patch_embed/w", "sigma_emb/w")
        },
        "class_embed/w": ((10, 64), TABLE),
        "timestep_embed/embedding": ((1000, 64), TABLE),
    },
    "miscellaneous": {
        "qkv/kernel": ((768, 3, 12, 64), ((0,), (1, 2, 3))),
        "Conv_0/kernel": ((3, 3, 3, 16, 32), ((0, 1, 2, 3), (4,))),
        "embedding/kernel": ((16, 16, 3, 768), ((0, 1, 2), (3,))),
        "embedding/bias": ((768,), OTHER),
        "time_embed/0/weight": ((1280, 320), PLAIN),
        "time_embed/0/bias": ((1280,), OTHER),
        "factors/a": ((64, 4), PLAIN),
        "factors/b": ((4, 64), PLAIN),
        "value/kernel": ((64, 1), AMBIGUOUS),
        "DenseGeneral_0/kernel": ((768, 12, 64), AMBIGUOUS),
        "Dense_0/kernel": ((768, 12, 3072), AMBIGUOUS),
        "out/kernel": ((12, 12, 64, 768), AMBIGUOUS),
        "Conv_1/kernel": ((4, 3, 3, 16, 16), AMBIGUOUS),
        "mystery": ((5, 64, 64), AMBIGUOUS),
        **{name: ((64, 32), PLAIN) for name in ("w", "kernel", "weight", "head", "W1", "w_mean")},
    },
}


@pytest.mark.parametrize("separator", [None, ".", "/"], ids=["flat", "by dots", "by slashes"])
@pytest.mark.parametrize("model", MODELS)
def test_real_names_and_shapes(model, separator):
    tree = create_arrays({path: shape for path, (shape, _) in MODELS[model].items()})
    tree = traverse_util.unflatten_dict(tree, separator) if separator else tree
    actual = get_axes(tree).values()
    actual = dict(zip((p.replace(".", "/") for p in get_leaf_paths(tree)), actual, strict=True))
    assert actual == {
        path.replace(".", "/"): "adam" if isinstance(x, str) else x
        for path, (_, x) in MODELS[model].items()
    }


# One of MaxText's layers, with as many heads as there are layers: shapes, axis names and matrices.
MAXTEXT = {
    "norm/scale": ((4096,), "norm", None),
    "self_attention/query/kernel": ((4096, 32, 128), "embed q_heads kv", ((0,), (1, 2))),
    "self_attention/key/kernel": ((4096, 8, 128), "embed kv_heads kv_head_dim", ((0,), (1, 2))),
    "self_attention/qkv_proj/kernel": ((4096, 48, 128), "embed heads kv", ((0,), (1, 2))),
    "self_attention/out/kernel": ((32, 128, 4096), "heads kv embed", ((0, 1), (2,))),
    "mlp/wi_0/kernel": ((4096, 11008), "embed mlp", PLAIN),
    "mlp/wo/kernel": ((11008, 4096), "mlp embed", PLAIN),
    "MoeBlock_0/gate/kernel": ((4096, 8), "embed -", PLAIN),
    "MoeBlock_0/wi_0": ((8, 4096, 14336), "exp embed_moe mlp_moe", ((1,), (2,))),
    "MoeBlock_0/wo": ((8, 14336, 4096), "exp mlp_moe embed_moe", ((1,), (2,))),
    "MoeBlock_0/wo_bias": ((8, 4096), "exp activation_embed", None),
}


@pytest.mark.parametrize("boxed", [False, True], ids=["bare", "boxed"])
@pytest.mark.parametrize("scan_axis", [None, 0, 1])
@pytest.mark.parametrize("part", ["", "self_attention", "mlp"])
def test_maxtext_never_mixes_layers_or_experts(part, scan_axis, boxed):
    tree, expected = {}, {}
    for path, (shape, names, matrix) in MAXTEXT.items():
        shape, names, kept = list(shape), names.split(), list(range(len(shape)))
        if scan_axis is not None:
            shape.insert(scan_axis, 32)
            names.insert(scan_axis, "layers")
            kept = [axis + (axis >= scan_axis) for axis in kept]
        if path.startswith(part):
            leaf, path = jax.ShapeDtypeStruct(shape, jnp.float32), f"decoder/layers/{path}"
            tree[path] = nn.LogicallyPartitioned(leaf, tuple(names)) if boxed else leaf
            expected[path] = tuple(tuple(kept[i] for i in x) for x in matrix) if matrix else "adam"
    assert get_axes(traverse_util.unflatten_dict(tree, "/")) == expected


def test_axis_names_and_module_types_come_before_names():
    def create_box(shape, *names):
        return nn.Partitioned(jnp.zeros(shape), names)

    tree = {
        "a": create_box((16, 40, 8), "embed", "layers", "mlp"),
        "b": create_box((3, 16), "layers", "embed"),
        "c": create_box((50, 16), "vocab", "embed"),
        "d": create_box((2, 16, 8), "heads", "embed", "kv"),
        "e": create_box((16, 2, 8), "data", "model", None),
        "embed": eqx.nn.Linear(8, 8, use_bias=False, key=jax.random.key(0)),
    }
    assert list(get_axes(tree).values()) == [
        ((0,), (2,)),
        "adam",
        "adam",
        ((1,), (0, 2)),
        "adam",
        PLAIN,
    ]


@pytest.mark.parametrize("scan_axis", [0, 1])
def test_linens_scan(scan_axis):
    class Block(nn.Module):
        @nn.compact
        def __call__(self, x, _):
            x = nn.MultiHeadDotProductAttention(4, name="attention")(nn.LayerNorm()(x))
            x = nn.DenseGeneral((2, 3, 4), name="split")(nn.Conv(16, (3,), name="mix")(x))
            return nn.Dense(16, name="q_proj")(x.reshape(1, 9, 24)), None

    options = {"variable_axes": {"params": scan_axis}, "split_rngs": {"params": True}}
    init = nn.scan(Block, length=4, **options)().init
    params = jax.eval_shape(init, jax.random.key(0), jnp.zeros((1, 9, 16)), None)["params"]
    assert list_matrices(params) == {
        **{f"attention/{name}/kernel": (4, 16, 16) for name in ("query", "key", "value", "out")},
        "mix/kernel": (4, 48, 16),
        "split/kernel": (4, 16, 24),
        "q_proj/kernel": (4, 24, 16),
    }
    assert all(scan_axis not in x[0] + x[1] for x in get_axes(params).values() if x != "adam")


@pytest.mark.parametrize("layers", [1, 5])
def test_nnx_modules_and_their_states(layers, nnx):
    def build(key):
        rngs = nnx.Rngs(key)
        return create_module(
            nnx,
            adapter=nnx.LoRA(16, 4, 32, rngs=rngs),
            cube=nnx.Conv(4, 16, (3, 3, 3), rngs=rngs),
            split=nnx.LinearGeneral(16, (2, 8), rngs=rngs),
            product=nnx.Einsum("btd,hdk->bthk", (2, 16, 8), rngs=rngs),
            words=nnx.Embed(50, 16, rngs=rngs),
        )

    keys = jax.random.split(jax.random.key(0), layers)
    model = nnx.eval_shape(lambda: nnx.vmap(build)(keys) if layers > 1 else build(keys[0]))
    expected = {
        "adapter/lora_a": (layers, 16, 4),
        "adapter/lora_b": (layers, 4, 32),
        "cube/kernel": (layers, 108, 16),
        "split/kernel": (layers, 16, 16),
    }
    # A state has lost the equation, without which the einsum's axes are ambiguous.
    assert list_matrices(nnx.state(model)) == expected
    assert list_matrices(model) == expected | {"product/kernel": (layers, 16, 16)}


def test_an_nnx_module_stacked_on_its_second_axis_is_not_mixed(nnx):
    def build(key):
        return nnx.Linear(16, 32, use_bias=False, rngs=nnx.Rngs(key))

    stack = nnx.vmap(build, out_axes=1)(jax.random.split(jax.random.key(0), 3))
    assert get_axes(stack) == {"kernel": "adam"}
    assert get_axes({"layers": {"wi": stack}}) == {"layers/wi/kernel": ((0,), (2,))}


@pytest.mark.filterwarnings("ignore:'sharding_names' is deprecated")
def test_init_and_update_see_one_layout_under_nnx(nnx):
    layouts_seen = []

    def init(params):
        layouts_seen.append(get_axes(params))
        return params

    def update(grads, state, params):
        layouts_seen.extend([get_axes(grads), get_axes(state)])
        return grads, state

    names = {"sharding_names": ("embed", "layers", "mlp"), "eager_sharding": False}
    model = create_module(
        nnx, odd=nnx.Param(jnp.ones((16, 2, 8)), **names), w=nnx.Param(jnp.ones((8, 8)))
    )
    optimizer = nnx.Optimizer(model, optax.GradientTransformation(init, update), wrt=nnx.Param)
    optimizer.update(model, nnx.state(model))
    assert layouts_seen == [{"odd": "adam", "w": PLAIN}] * 3


def test_muon_steps_each_layer_of_a_boxed_stack_as_it_would_alone():
    def compute_first_update(grads):
        tx = stepadapt.muon()
        return jax.jit(tx.update)(grads, tx.init(grads))[0]

    grads = jax.random.normal(jax.random.key(0), (8, 2, 12)) * jnp.array([[1.0], [100.0]])
    stacked = compute_first_update(nn.Partitioned(grads, ("embed", "layers", "mlp"))).value
    np.testing.assert_allclose(stacked[:, 0], compute_first_update(grads[:, 0]), atol=1e-4)


def test_paths_follow_the_order_of_the_leaves():
    tree = {"z": [1.0, None, np.ones((3, 3))], "a": {"embedding": np.ones((3, 3))}, "m": {}}
    assert get_leaf_paths(tree) == ["a/embedding", "z/0", "z/2"]


def test_an_update_of_auto_infers_the_layout_once():
    tx, params = stepadapt.auto(10), create_arrays({"a": (4, 4), "b": (4, 4), "bias": (4,)})
    state = jax.eval_shape(tx.init, params)
    with mock.patch.object(
        matrix_axes, "infer_matrix_axes", wraps=matrix_axes.infer_matrix_axes
    ) as spy:
        jax.eval_shape(tx.update, params, state, params)
    assert spy.call_count == 1
