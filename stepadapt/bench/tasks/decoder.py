"""Fine-tuning distilgpt2 on Shakespeare. Forgetting is the rise of its loss on other text."""

import dataclasses
from pydoc_data.topics import topics

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from stepadapt.bench import data as sources
from stepadapt.bench.task import Metrics, Task, Tree, draw, mean_over_rows
from stepadapt.bench.tasks import datasets, parts, pretrained

_HEAD_SIZE, _EPSILON, _LENGTH = 64, 1e-5, 32
_UNITS = 192
# The small tasks predict among Shakespeare's commonest tokens, wherever one of those comes next.
_VOCABULARY = 768
_TOKENS = {"train": 12_800, "held_out": 4096, "selection": 4096, "other": 1024}
_SCORED_TRAINING_TOKENS = 2048


class GPT2(nn.Module):
    """GPT-2 under its published names, with its output tied to its token table."""

    vocabulary: int
    positions: int
    width: int
    depth: int

    @nn.compact
    def __call__(self, tokens: jax.Array, features: bool = False) -> Tree:
        """Logits; or, as `features`, the last feed-forward layer's input and the sum after it."""
        table = nn.Embed(self.vocabulary, self.width, name="wte")
        places = jnp.arange(tokens.shape[1])[None]
        x = normed = table(tokens) + nn.Embed(self.positions, self.width, name="wpe")(places)
        for block in (f"h.{i}" for i in range(self.depth)):
            normed = nn.LayerNorm(_EPSILON, name=f"{block}.ln_1")(x)
            fused = nn.Dense(3 * self.width, name=f"{block}.attn.c_attn")(normed)
            query, key, value = jnp.split(fused.reshape(*tokens.shape, -1, _HEAD_SIZE), 3, axis=2)
            mixed = nn.dot_product_attention(query, key, value, mask=nn.make_causal_mask(tokens))
            x += nn.Dense(self.width, name=f"{block}.attn.c_proj")(mixed.reshape(x.shape))
            normed = nn.LayerNorm(_EPSILON, name=f"{block}.ln_2")(x)
            hidden = nn.gelu(nn.Dense(4 * self.width, name=f"{block}.mlp.c_fc")(normed))
            x += nn.Dense(self.width, name=f"{block}.mlp.c_proj")(hidden)
        return (normed, x) if features else table.attend(nn.LayerNorm(_EPSILON, name="ln_f")(x))


def _load() -> tuple[GPT2, Tree]:
    published = {
        key.removeprefix("transformer."): array
        for key, array in sources.load("distilgpt2").items()
        if not key.endswith(".attn.bias")  # the causal mask
    }
    weights = pretrained.as_linen(published, ("wte", "wpe"), transposed=False)
    (vocabulary, width), positions = published["wte.weight"].shape, len(published["wpe.weight"])
    return GPT2(vocabulary, positions, width, sum("ln_1" in name for name in weights)), weights


def _passages() -> tuple[np.ndarray, np.ndarray]:
    """Shuffled rows of tokens from Shakespeare, and from Python's language reference."""
    texts = sources.load("shakespeare"), " ".join(" ".join(topics.values()).split())
    own, other = (
        np.random.default_rng(0).permutation(datasets.in_rows(tokens, _LENGTH + 1))
        for tokens in pretrained.encode("distilgpt2", texts)
    )
    return own, other


def _frozen_part() -> pretrained.Arrays:
    (model, weights), (own, other) = _load(), _passages()
    last = f"h.{model.depth - 1}.mlp"
    arrays = pretrained.some_units(weights[f"{last}.c_fc"], weights[f"{last}.c_proj"], _UNITS)
    units = pretrained.unit_params(arrays)
    commonest = np.argsort(-np.bincount(own.ravel()), kind="stable")[:_VOCABULARY]
    label = np.full(model.vocabulary, -1, np.int32)
    label[commonest] = np.arange(len(commonest))

    def features(weights: Tree, rows: jax.Array) -> Tree:
        found: Tree = model.apply({"params": weights}, rows[:, :-1], features=True)
        inputs, total = (x.reshape(-1, model.width) for x in found)
        return inputs, total - pretrained.feed_forward(units, inputs, approximate=True)

    for (split, count), rows in zip(_TOKENS.items(), [*np.array_split(own, 3), other], strict=True):
        rows = rows[: np.searchsorted((label[rows[:, 1:]] >= 0).sum(1).cumsum(), count) + 1]
        labels = label[rows[:, 1:]].ravel()
        kept = np.flatnonzero(labels >= 0)[:count]
        inputs, rest = pretrained.in_pieces(features, weights, rows)
        for name, x in (("inputs", inputs), ("rest", rest), ("labels", labels)):
            arrays[f"{split}.{name}"] = x[kept]
    return arrays | {
        "head": weights["wte"]["embedding"][commonest].T,
        "norm_scale": weights["ln_f"]["scale"],
        "norm_bias": weights["ln_f"]["bias"],
    }


def last_layer(batch_size: int, tokens: int, rank: int = 0) -> Task:
    """Trains some units of the last layer on so many `tokens`; with a `rank`, through LoRA."""
    settings = (_UNITS, _LENGTH, _VOCABULARY, _TOKENS)
    arrays = pretrained.cached("distilgpt2", settings, _frozen_part)
    data: Tree = {name: x for name, x in arrays.items() if "." not in name}
    for split in _TOKENS:
        rows = slice(tokens if split == "train" else None)
        data[split] = [arrays[f"{split}.{name}"][rows] for name in ("inputs", "rest", "labels")]

    def objective(params: Tree, data: Tree, rows: Tree) -> jax.Array:
        inputs, rest, labels = rows
        units, adapters = pretrained.with_adapters(data, params, rank)
        x = rest + pretrained.feed_forward(units, inputs, True, adapters)
        logits = pretrained.layer_norm(x, data, _EPSILON) @ data["head"]
        return parts.cross_entropy(logits, labels).mean()

    def score(params: Tree, data: Tree, split: str, limit: int | None = None) -> jax.Array:
        index = np.arange(len(data[split][0]))[:limit]
        return mean_over_rows(lambda rows: objective(params, data, rows), data[split], index)

    def init(data: Tree, key: jax.Array) -> tuple[Tree, Tree]:
        params = pretrained.start(data, rank, key)
        return params, score(params, data, "other")

    def loss(params: Tree, aux: Tree, data: Tree, key: jax.Array) -> tuple[jax.Array, Tree]:
        return objective(params, data, draw(key, data["train"], batch_size)), aux

    def evaluate(params: Tree, before: jax.Array, data: Tree) -> Metrics:
        return {
            "loss": score(params, data, "train", _SCORED_TRAINING_TOKENS),
            "held_out": score(params, data, "held_out"),
            "selection": score(params, data, "selection"),
            "forgetting": score(params, data, "other") - before,
        }

    def validation_loss(params: Tree, aux: Tree, data: Tree, key: jax.Array) -> jax.Array:
        return objective(params, data, draw(key, data["selection"], batch_size))

    data = jax.tree.map(jnp.asarray, data)
    return Task("distilgpt2", init, loss, evaluate, data, validation_batch_loss=validation_loss)


def whole(batch_size: int, passages: int, last_block: bool = False, scored_rows: int = 256) -> Task:
    """Trains every weight, or the last block's, on passages of 32 tokens. Nothing is cut down."""
    (model, weights), (own, other) = _load(), _passages()
    splits = datasets.first_rows(datasets.split(own[:, :-1], own[:, 1:]), passages)
    task = parts.supervised(model, parts.cross_entropy, splits, batch_size, scored_rows=scored_rows)
    other = other[: scored_rows // 8]

    def on_other_text(params: Tree) -> jax.Array:
        logits = parts.call(model, {"params": params}, other[:, :-1])
        return parts.cross_entropy(logits, other[:, 1:]).mean()

    task = pretrained.with_forgetting(
        task, lambda params, data: on_other_text(params) - on_other_text(data["weights"])
    )
    prefix = f"h.{model.depth - 1}." if last_block else ""
    return dataclasses.replace(
        parts.map_loss_params(task, lambda params, data: data["weights"] | params),
        init=lambda data, key: (
            {k: x for k, x in data["weights"].items() if k.startswith(prefix)},
            {},
        ),
        evaluate=lambda params, aux, data: task.evaluate(data["weights"] | params, aux, data),
        data={**task.data, "weights": jax.tree.map(jnp.asarray, weights)},
    )
