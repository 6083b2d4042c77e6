"""Residual networks."""

import flax.linen as nn
import jax

from stepadapt.bench.task import Task
from stepadapt.bench.tasks import datasets, parts


class ResNet(nn.Module):
    """Convolutional blocks with batch normalisation, then global pooling."""

    width: int
    depth: int

    @nn.compact
    def __call__(self, x: jax.Array, train: bool) -> jax.Array:
        x = parts.Conv(self.width, 5, stride=3)(x)
        for _ in range(self.depth):
            branch = x
            for _ in range(2):
                branch = nn.relu(parts.normalise(branch, "batch", train))
                branch = parts.Conv(self.width, 3, padding=1)(branch)
            x += branch
        return nn.Dense(10)(nn.relu(parts.normalise(x, "batch", train)).mean((1, 2)))


class ResMLP(nn.Module):
    """Gated dense blocks with layer normalisation, each of which starts as the identity."""

    width: int
    depth: int

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        x = nn.Dense(self.width)(x.reshape(len(x), -1))
        for _ in range(self.depth):
            hidden = nn.glu(nn.Dense(2 * self.width)(nn.LayerNorm()(x)))
            x += nn.Dense(self.width, kernel_init=nn.initializers.zeros)(hidden)
        return nn.Dense(10)(nn.LayerNorm()(x))


def resnet(batch_size: int, width: int = 12, depth: int = 1) -> Task:
    """Classifies Fashion-MNIST."""
    splits = datasets.supervised("fashion-mnist")
    return parts.supervised(ResNet(width, depth), parts.cross_entropy, splits, batch_size)


def build_cifar_resnet(batch_size: int, rows: int, width: int, depth: int) -> Task:
    """Classifies CIFAR-10 at 16×16 pixels, from `rows` training images."""
    splits = datasets.first_rows(datasets.supervised("cifar10"), rows)
    limits = {"scored_rows": 3072, "scored_training_rows": 512}
    return parts.supervised(ResNet(width, depth), parts.cross_entropy, splits, batch_size, **limits)


def resmlp(batch_size: int, width: int = 24, depth: int = 3) -> Task:
    """Classifies MNIST."""
    splits = datasets.supervised("mnist")
    return parts.supervised(ResMLP(width, depth), parts.cross_entropy, splits, batch_size)
