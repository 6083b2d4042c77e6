"""Fine-tuning BERT encoders to predict which of Tiny Shakespeare's speakers says a line."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax

from stepadapt.bench import data as sources
from stepadapt.bench.task import Task, Tree
from stepadapt.bench.tasks import datasets, parts, pretrained

_HEAD_SIZES = {"minilm": 32, "bert-tiny": 64}
_EPSILON = 1e-12
_TOKENS, _SPEAKERS = 16, 16
_UNITS = 256


class BERT(nn.Module):
    """BERT's layers under their published names, with a new head."""

    vocabulary: int
    positions: int
    width: int
    depth: int
    head_size: int

    @nn.compact
    def __call__(self, tokens: jax.Array, features: bool = False) -> Tree:
        """Logits; or, as `features`, the last feed-forward layer's input and the sum after it."""

        def embed(kind: str, count: int, index: jax.Array) -> jax.Array:
            return nn.Embed(count, self.width, name=f"embeddings.{kind}_embeddings")(index)

        def norm(x: jax.Array, name: str) -> jax.Array:
            return nn.LayerNorm(_EPSILON, name=f"{name}.LayerNorm")(x)

        x = embed("word", self.vocabulary, tokens) + embed("token_type", 2, jnp.zeros_like(tokens))
        x += embed("position", self.positions, jnp.arange(_TOKENS)[None])
        attended = total = x = norm(x, "embeddings")
        present = tokens > 0
        for layer in (f"encoder.layer.{i}" for i in range(self.depth)):
            query, key, value = (
                nn.Dense(self.width, name=f"{layer}.attention.self.{part}")(x).reshape(
                    *tokens.shape, -1, self.head_size
                )
                for part in ("query", "key", "value")
            )
            mixed = nn.dot_product_attention(query, key, value, mask=present[:, None, None])
            x += nn.Dense(self.width, name=f"{layer}.attention.output.dense")(
                mixed.reshape(x.shape)
            )
            attended = norm(x, f"{layer}.attention.output")
            hidden = nn.Dense(4 * self.width, name=f"{layer}.intermediate.dense")(attended)
            hidden = nn.gelu(hidden, approximate=False)
            total = attended + nn.Dense(self.width, name=f"{layer}.output.dense")(hidden)
            x = norm(total, f"{layer}.output")
        if features:
            return attended, total
        return nn.Dense(_SPEAKERS, name="head")(jnp.mean(x, axis=1, where=present[..., None]))


def _load(model_name: str = "minilm") -> tuple[BERT, Tree]:
    arrays = {key.removeprefix("bert."): x for key, x in sources.load(model_name).items()}
    published = {
        key: array
        for key, array in arrays.items()
        if key.endswith(("weight", "bias")) and key.startswith(("embeddings", "encoder"))
    }
    weights = pretrained.as_linen(published, ("_embeddings",), transposed=True)
    vocabulary, width = published["embeddings.word_embeddings.weight"].shape
    positions = len(published["embeddings.position_embeddings.weight"])
    depth = sum("intermediate" in name for name in weights)
    return BERT(vocabulary, positions, width, depth, _HEAD_SIZES[model_name]), weights


def _lines() -> datasets.Pair:
    lines, who = datasets.spoken_lines(_SPEAKERS)
    return datasets.padded(pretrained.encode("minilm", lines), _TOKENS), who


def _frozen_part() -> pretrained.Arrays:
    (model, weights), (tokens, who) = _load(), _lines()
    last = f"encoder.layer.{model.depth - 1}"
    layers = weights[f"{last}.intermediate.dense"], weights[f"{last}.output.dense"]
    arrays, norm = pretrained.some_units(*layers, _UNITS), weights[f"{last}.output.LayerNorm"]

    def features(weights: Tree, rows: jax.Array) -> jax.Array:
        found: Tree = model.apply({"params": weights}, rows, features=True)
        inputs, total = (x[:, 0] for x in found)
        rest = total - pretrained.feed_forward(pretrained.unit_params(arrays), inputs, False)
        return jnp.stack([inputs, rest], axis=1)

    return arrays | {
        "features": pretrained.in_pieces(features, weights, tokens),
        "labels": who,
        "norm_scale": norm["scale"],
        "norm_bias": norm["bias"],
    }


class LastLayer(nn.Module):
    """A new head on the first token, after the trained units of the last feed-forward layer."""

    frozen: pretrained.Arrays
    rank: int

    def embed(self, trained: Tree, features: jax.Array) -> jax.Array:
        units, adapters = pretrained.with_adapters(self.frozen, trained, self.rank)
        x = features[:, 1] + pretrained.feed_forward(units, features[:, 0], False, adapters)
        return pretrained.layer_norm(x, self.frozen, _EPSILON)

    @nn.compact
    def __call__(self, features: jax.Array, drift: bool = False) -> jax.Array:
        """Logits; or, as `drift`, each embedding's cosine distance from the pretrained one."""
        trained = self.param("mlp", lambda key: pretrained.start(self.frozen, self.rank, key))
        x = self.embed(trained, features)
        if drift:
            start = pretrained.start(self.frozen, self.rank, jax.random.key(0))
            return optax.cosine_distance(x, self.embed(start, features))
        return nn.Dense(_SPEAKERS, kernel_init=nn.initializers.normal(0.02), name="head")(x)


def last_layer(batch_size: int, rows: int, rank: int = 0) -> Task:
    """Trains a head and some units of the last layer; with a `rank`, those through LoRA."""
    arrays = pretrained.cached("minilm", (_UNITS, _TOKENS, _SPEAKERS), _frozen_part)
    splits = datasets.first_rows(datasets.split(arrays.pop("features"), arrays.pop("labels")), rows)
    model = LastLayer(jax.tree.map(jnp.asarray, arrays), rank)
    task = parts.supervised(model, parts.cross_entropy, splits, batch_size)

    def forgetting(params: Tree, data: Tree) -> jax.Array:
        return parts.call(model, {"params": params}, data["validation"][0][:512], True).mean()

    return pretrained.with_forgetting(task, forgetting)


def whole(batch_size: int) -> Task:
    """Trains every weight, and a head on the mean of the tokens."""
    (model, weights), splits = _load(), datasets.split(*_lines())
    task = parts.supervised(model, parts.cross_entropy, splits, batch_size, scored_rows=2048)
    return parts.starting_from(task, weights)


def build_bert_tiny_classifier(batch_size: int, rows: int) -> Task:
    """Trains every weight of BERT-Tiny (Turc et al. 2019) and a new head on `rows` lines.

    Its embedding tables keep only the rows that the lines use. Its vocabulary is MiniLM's.
    """
    (model, weights), (tokens, speakers) = _load("bert-tiny"), _lines()
    # The padding token is always included, so that it keeps index 0.
    used_tokens = np.union1d(tokens, [0])
    for kind, indices in (("word", used_tokens), ("position", np.arange(_TOKENS))):
        table = weights[f"embeddings.{kind}_embeddings"]
        table["embedding"] = table["embedding"][indices]
    model = model.clone(vocabulary=len(used_tokens), positions=_TOKENS)
    splits = datasets.split(np.searchsorted(used_tokens, tokens).astype(np.int32), speakers)
    limits = {"scored_rows": 1024, "scored_training_rows": 128}
    task = parts.supervised(
        model, parts.cross_entropy, datasets.first_rows(splits, rows), batch_size, **limits
    )
    return parts.starting_from(task, weights)
