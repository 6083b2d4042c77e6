"""Products of two embedding tables, most of whose rows are seldom seen."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax

from stepadapt.bench import data
from stepadapt.bench.task import Task
from stepadapt.bench.tasks import datasets, parts

_USERS, _RATINGS, _TRUE_RANK = 1500, 200_000, 6
_WORDS, _NEGATIVES = 2000, 4


class Factorisation(nn.Module):
    """Scores a row's first index against each of its others."""

    choices: int
    rank: int
    init_scale: float

    @nn.compact
    def __call__(self, index: jax.Array) -> jax.Array:
        init = nn.initializers.normal(0.1 * self.init_scale)
        first, others = (
            nn.Embed(self.choices, self.rank, embedding_init=init)(columns)
            for columns in (index[:, :1], index[:, 1:])
        )
        return jnp.sum(first * others, axis=-1)


class NeuralRecommender(nn.Module):
    """Predicts a rating from the product of two embeddings and an MLP on both (He et al. 2017)."""

    table_sizes: tuple[int, ...]
    width: int

    @nn.compact
    def __call__(self, index: jax.Array) -> jax.Array:
        init = nn.initializers.normal(0.05)
        user, item = (
            nn.Embed(size, self.width, embedding_init=init)(column)
            for size, column in zip(self.table_sizes, index.T, strict=True)
        )
        hidden = nn.relu(parts.MLP([2 * self.width, self.width])(jnp.hstack([user, item])))
        return nn.Dense(1)(jnp.hstack([user * item, hidden]))


def build_movie_recommender(batch_size: int, width: int) -> Task:
    """Predicts MovieLens ratings, less their mean."""
    columns = data.load("movielens")
    ids = [np.unique(columns[name], return_inverse=True)[1] for name in ("userId", "movieId")]
    targets = (columns["rating"] - columns["rating"].mean()).astype(np.float32)[:, None]
    splits = datasets.split(np.stack(ids, axis=1).astype(np.int32), targets)
    model = NeuralRecommender(tuple(int(column.max()) + 1 for column in ids), width)
    return parts.supervised(model, optax.squared_error, splits, batch_size)


def ratings(batch_size: int, width: int = 8, init_scale: float = 1.0) -> Task:
    """Completes a noisy low-rank matrix, whose users and items both have a long tail."""
    rng = np.random.default_rng(0)
    users, items = rng.normal(size=(2, _USERS, _TRUE_RANK)) / _TRUE_RANK**0.25
    index = datasets.long_tail(rng, _USERS, (_RATINGS, 2))
    rated = (users[index[:, 0]] * items[index[:, 1]]).sum(1) + rng.normal(0, 0.1, _RATINGS)
    splits = datasets.split(index, rated[:, None].astype(np.float32))
    model = Factorisation(_USERS, width, init_scale)
    return parts.supervised(model, optax.squared_error, splits, batch_size)


def word_pairs(batch_size: int, width: int = 8, init_scale: float = 1.0) -> Task:
    """Tells each word's successor in Tiny Shakespeare from a few words drawn from the text."""
    words = datasets.words(data.load("shakespeare"))
    rank = datasets.ranks(words)
    text = np.array([rank[word] for word in words], np.int32)
    pairs = np.stack([text[:-1], text[1:]], axis=1)
    pairs = pairs[pairs.max(1) < _WORDS]
    negatives = np.random.default_rng(0).choice(pairs[:, 1], (len(pairs), _NEGATIVES))
    splits = datasets.split(np.hstack([pairs, negatives]), np.zeros(len(pairs), np.int32))
    model = Factorisation(_WORDS, width, init_scale)
    return parts.supervised(model, parts.cross_entropy, splits, batch_size)
