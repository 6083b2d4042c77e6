"""MLP-Mixers (Tolstikhin et al. 2021), which mix an image's patches and channels in turn."""

import flax.linen as nn
import jax

from stepadapt.bench.task import Task, split_held_out_rows
from stepadapt.bench.tasks import datasets, events, parts


class Mixer(nn.Module):
    """One block on the nine overlapping patches of a 14×14 image."""

    width: int

    @nn.compact
    def __call__(self, images: jax.Array) -> jax.Array:
        def mix(x: jax.Array) -> jax.Array:
            return nn.Dense(x.shape[-1])(nn.gelu(nn.Dense(2 * x.shape[-1])(x)))

        x = parts.Conv(self.width, 6, stride=4)(images).reshape(len(images), -1, self.width)
        x += mix(nn.LayerNorm()(x).mT).mT
        x += mix(nn.LayerNorm()(x))
        return nn.Dense(10)(nn.LayerNorm()(x).mean(1))


def classifier(batch_size: int, width: int = 24) -> Task:
    """Classifies Fashion-MNIST."""
    splits = datasets.supervised("fashion-mnist")
    return parts.supervised(Mixer(width), parts.cross_entropy, splits, batch_size)


def late_classes(batch_size: int, width: int = 24) -> Task:
    """Learns the digits 0 to 4, and all ten from 80% of the run on."""
    (x, y), held_out = datasets.supervised("mnist")
    # Before the switch, validation batches have no later class and no row of the test split.
    _, indices = split_held_out_rows(held_out)
    indices = indices[held_out[1][indices] < 5]
    early_splits = (x[y < 5], y[y < 5]), (held_out[0][indices], held_out[1][indices])
    before, after = (
        parts.supervised(Mixer(width), parts.cross_entropy, splits, batch_size)
        for splits in (early_splits, ((x, y), held_out))
    )
    return events.switching(before, after, at=0.8)
