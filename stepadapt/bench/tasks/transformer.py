"""Causal transformers."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from stepadapt.bench.task import Task
from stepadapt.bench.tasks import datasets, parts


class Transformer(nn.Module):
    """A pre-normalised decoder with learnt positions."""

    vocabulary: int
    width: int
    depth: int
    heads: int = 2
    init_scale: float = 1.0

    @nn.compact
    def __call__(self, tokens: jax.Array) -> jax.Array:
        init = parts.kernel_init(self.init_scale)
        x = nn.Embed(self.vocabulary, self.width)(tokens)
        x += nn.Embed(tokens.shape[1], self.width)(jnp.arange(tokens.shape[1])[None])
        for _ in range(self.depth):
            attention = nn.MultiHeadDotProductAttention(self.heads, kernel_init=init)
            x += attention(nn.LayerNorm()(x), mask=nn.make_causal_mask(tokens))
            hidden = nn.gelu(nn.Dense(4 * self.width, kernel_init=init)(nn.LayerNorm()(x)))
            x += nn.Dense(self.width, kernel_init=init)(hidden)
        return nn.Dense(self.vocabulary, kernel_init=init)(nn.LayerNorm()(x))


def language_model(
    batch_size: int,
    width: int = 32,
    depth: int = 1,
    init_scale: float = 1.0,
    length: int = 16,
    heads: int = 2,
    scored_rows: int = 2048,
    scored_training_rows: int | None = None,
    rows: int | None = None,
) -> Task:
    """Predicts the next character of Tiny Shakespeare, from all passages or the first `rows`."""
    model = Transformer(datasets.VOCABULARY, width, depth, heads, init_scale)
    splits = datasets.first_rows(datasets.next_characters(length), rows)
    limits = {"scored_rows": scored_rows, "scored_training_rows": scored_training_rows}
    return parts.supervised(model, parts.cross_entropy, splits, batch_size, **limits)


def sorter(batch_size: int, width: int = 16, depth: int = 2, init_scale: float = 1.0) -> Task:
    """Reads five digits and writes them in order. The loss can reach zero."""
    digits = np.random.default_rng(0).integers(10, size=(20_000, 5), dtype=np.int32)
    ordered = np.sort(digits, axis=1)
    tokens = np.concatenate([digits, ordered[:, :-1]], axis=1)
    return parts.supervised(
        Transformer(10, width, depth, init_scale=init_scale),
        lambda logits, y: parts.cross_entropy(logits[:, 4:], y),
        ((tokens[2048:], ordered[2048:]), (tokens[:2048], ordered[:2048])),
        batch_size,
        scored_rows=2048,
    )
