"""The large tier: the thesis's networks, as DeepOBS details them, and a pretrained ResNet."""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

from stepadapt.bench import data as sources
from stepadapt.bench.task import Task, Tree
from stepadapt.bench.tasks import parts

_SCORED_ROWS = 2048
_IMAGENET_MEAN, _IMAGENET_SD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


class TwoCTwoD(nn.Module):
    """Two convolutions and two dense layers, at a share of the thesis's `width`."""

    width: float = 1.0

    @nn.compact
    def __call__(self, images: jax.Array) -> jax.Array:
        def init(width: float) -> dict[str, Any]:
            """Fewer inputs get larger weights, or a narrow network would start on a plateau."""
            return {
                "kernel_init": nn.initializers.truncated_normal(0.05 / width**0.5),
                "bias_init": nn.initializers.constant(0.05),
            }

        x = images.astype(jnp.float32) / 255
        for channels, inputs in ((32, 1.0), (64, self.width)):
            x = nn.Conv(int(channels * self.width), (5, 5), **init(inputs))(x)
            half = x.shape[1] // 2  # 2×2 max-pooling, in the form with the cheapest gradient
            x = nn.relu(x.reshape(len(x), half, 2, half, 2, -1).max((2, 4)))
        head, hidden = (nn.Dense(n, **init(self.width)) for n in (10, int(1024 * self.width)))
        return head(nn.relu(hidden(x.reshape(len(x), -1))))


def _overlapping_max_pool(x: jax.Array) -> jax.Array:
    """3×3 SAME max-pooling with stride 2, of values from 0 up. Its gradient is cheap on a CPU."""
    for axis in (1, 2):
        size = x.shape[axis]
        padding = [(size % 2, 1) if each == axis else (0, 0) for each in range(x.ndim)]
        padded = jnp.pad(x, padding)
        first, second, third = (
            jax.lax.slice_in_dim(padded, i, i + size - 1 + size % 2, 2, axis) for i in range(3)
        )
        x = jnp.maximum(jnp.maximum(first, second), third)
    return x


class ThreeCThreeD(nn.Module):
    """Three convolutions and three dense layers, on standardised and augmented images."""

    classes: int
    flip: bool
    width: float = 1.0

    @nn.compact
    def __call__(self, images: jax.Array, train: bool) -> jax.Array:
        x = jax.nn.standardize(images.astype(jnp.float32), axis=(1, 2, 3))
        if train:
            x = jax.vmap(self._augment)(jax.random.split(self.make_rng("augment"), len(x)), x)
        init = nn.initializers.glorot_normal()
        for channels, side, padding in ((64, 5, "VALID"), (96, 3, "VALID"), (128, 3, "SAME")):
            x = nn.relu(
                nn.Conv(
                    int(channels * self.width), (side, side), padding=padding, kernel_init=init
                )(x)
            )
            x = _overlapping_max_pool(x)
        x = x.reshape(len(x), -1)
        for size in (512, 256):
            x = nn.relu(nn.Dense(int(size * self.width), kernel_init=init)(x))
        return nn.Dense(self.classes, kernel_init=init)(x)

    @nn.nowrap
    def _augment(self, key: jax.Array, image: jax.Array) -> jax.Array:
        row, column, mirrored = jax.random.randint(key, (3,), 0, jnp.array([5, 5, 2]))
        padded = jnp.pad(image, ((2, 2), (2, 2), (0, 0)))
        image = jax.lax.dynamic_slice(padded, (row, column, 0), image.shape)
        return jnp.where(mirrored, image[:, ::-1], image) if self.flip else image


class ResNet18(nn.Module):
    """The layers of timm's `resnet18` under its names, with batch statistics frozen."""

    classes: int

    @nn.compact
    def __call__(self, images: jax.Array) -> jax.Array:
        def layer(x: jax.Array, conv: str, norm: str, width: int, side: int, stride: int) -> Any:
            x = nn.Conv(width, (side, side), stride, side // 2, use_bias=False, name=conv)(x)
            return FrozenBatchNorm(name=norm)(x)

        x = images.astype(jnp.float32) / 255
        x = (x - jnp.array([[[_IMAGENET_MEAN]]])) / jnp.array([[[_IMAGENET_SD]]])
        x = jax.image.resize(x, (len(x), 64, 64, 3), "bilinear")
        x = nn.max_pool(nn.relu(layer(x, "conv1", "bn1", 64, 7, 2)), (3, 3), (2, 2), [(1, 1)] * 2)  # pyright: ignore
        for stage, width in enumerate((64, 128, 256, 512), start=1):
            for block in (0, 1):
                name, stride = f"layer{stage}.{block}", 2 if stage > 1 and block == 0 else 1
                y = nn.relu(layer(x, f"{name}.conv1", f"{name}.bn1", width, 3, stride))
                y = layer(y, f"{name}.conv2", f"{name}.bn2", width, 3, 1)
                if stride == 2:
                    x = layer(x, f"{name}.downsample.0", f"{name}.downsample.1", width, 1, 2)
                x = nn.relu(x + y)
        return nn.Dense(self.classes, kernel_init=nn.initializers.normal(0.01))(x.mean((1, 2)))


class FrozenBatchNorm(nn.Module):
    """Batch normalisation whose statistics are constants among the parameters."""

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        weight, bias, mean, variance = (
            self.param(name, nn.initializers.ones, x.shape[-1:])[None, None, None]
            for name in ("weight", "bias", "running_mean", "running_var")
        )
        mean, variance = jax.lax.stop_gradient((mean, variance))
        return (x - mean) * (weight * jax.lax.rsqrt(variance + 1e-5)) + bias


def _classifier(model: nn.Module, data: str, batch_size: int, **more: Any) -> Task:
    splits = tuple(sources.load(data, "train")), tuple(sources.load(data, "test"))
    return parts.supervised(model, parts.cross_entropy, splits, batch_size, **more)


def two_c_two_d(
    data: str, batch_size: int, scored_rows: int | None = _SCORED_ROWS, width: float = 1.0
) -> Task:
    """2c2d on MNIST or Fashion-MNIST."""
    return _classifier(TwoCTwoD(width), data, batch_size, scored_rows=scored_rows)


def three_c_three_d(
    data: str, batch_size: int, scored_rows: int | None = _SCORED_ROWS, width: float = 1.0
) -> Task:
    """3c3d on CIFAR-10, CIFAR-100 or SVHN, with L2 on the kernels."""

    def penalty(params: Tree) -> jax.Array:
        return parts.l2_penalty(0.002)([layer["kernel"] for layer in params.values()])

    model = ThreeCThreeD(100 if data == "cifar100" else 10, flip=data != "svhn", width=width)
    return _classifier(model, data, batch_size, penalty=penalty, scored_rows=scored_rows)


def fine_tuned_resnet18() -> Task:
    """ImageNet's ResNet-18 with a new head, on CIFAR-10 enlarged to 64×64."""
    weights: Tree = {}
    for key, array in sources.load("resnet18").items():
        layer, _, name = key.rpartition(".")
        if array.ndim == 4:
            weights[layer] = {"kernel": array.transpose(2, 3, 1, 0)}
        elif layer != "fc" and name != "num_batches_tracked":
            weights.setdefault(layer, {})[name] = array
    return parts.starting_from(_classifier(ResNet18(10), "cifar10", 32, scored_rows=512), weights)
