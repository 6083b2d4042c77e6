"""Multi-layer perceptrons."""

import jax
import numpy as np
import optax

from stepadapt.bench import data as sources
from stepadapt.bench.task import Task
from stepadapt.bench.tasks import datasets, events, parts


def classifier(
    data: str,
    batch_size: int,
    width: int = 48,
    depth: int = 2,
    norm: str = "none",
    init_scale: float = 1.0,
    dropout: float = 0.0,
    rows: int | None = None,
) -> Task:
    """A ReLU network that learns from all the training data, or from so many `rows`."""
    splits = datasets.first_rows(datasets.supervised(data), rows)
    classes = int(splits[1][1].max()) + 1
    model = parts.MLP([width] * depth + [classes], norm, init_scale, dropout=dropout)
    return parts.supervised(model, parts.cross_entropy, splits, batch_size)


def build_price_regressor(batch_size: int, width: int, depth: int) -> Task:
    """Predicts a diamond's log price from standardized numeric and one-hot categorical columns."""

    def encode_column(column: np.ndarray) -> np.ndarray:
        if column.dtype.kind == "U":
            return (column[:, None] == np.unique(column)).astype(np.float32)
        return ((column - column.mean()) / column.std()).astype(np.float32)[:, None]

    columns = dict(sources.load("diamonds"))
    targets = encode_column(np.log(columns.pop("price")))
    splits = datasets.split(np.hstack(list(map(encode_column, columns.values()))), targets)
    model = parts.MLP([width] * depth + [1])
    return parts.supervised(model, optax.squared_error, splits, batch_size)


def late_data(batch_size: int, width: int = 48, depth: int = 2) -> Task:
    """A network that knows MNIST goes on with it, and meets Fashion-MNIST at 70% of the run."""
    old, new = (classifier(data, batch_size, width, depth) for data in ("mnist", "fashion-mnist"))
    return events.switching(parts.starting_from(old, parts.pretrain(old, 3000)), new, at=0.7)


def late_unfreezing(batch_size: int, width: int = 48, depth: int = 2) -> Task:
    """A network moves from MNIST to Fashion-MNIST. Only its head trains for 75% of the run."""
    old, new = (classifier(data, batch_size, width, depth) for data in ("mnist", "fashion-mnist"))
    body = parts.pretrain(old, 3000)
    del body[f"Dense_{depth}"]
    return events.unfreezing(parts.starting_from(new, body), list(body), at=0.75)


def late_term(batch_size: int, width: int = 48, depth: int = 2) -> Task:
    """An autoencoder of MNIST, whose loss gains a term for naming the digit at 70% of the run."""
    model = parts.MLP([width] * depth + [10 + 14 * 14])
    train, held_out = ((x, (x.reshape(len(x), -1), y)) for x, y in datasets.supervised("mnist"))

    def with_weight(weight: float) -> Task:
        def loss(outputs: jax.Array, targets: tuple[jax.Array, jax.Array]) -> jax.Array:
            rebuilt = optax.squared_error(outputs[:, 10:], targets[0]).mean(1)
            return rebuilt + weight * parts.cross_entropy(outputs[:, :10], targets[1])

        return Task.from_flax(model, loss, train, validation=held_out, batch_size=batch_size)

    return events.switching(with_weight(0.0), with_weight(1.0), at=0.7)
