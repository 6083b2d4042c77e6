"""Variational autoencoders (Kingma and Welling 2014)."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax

from stepadapt.bench.task import Task
from stepadapt.bench.tasks import datasets, parts


class VAE(nn.Module):
    """Returns each image's negative evidence lower bound, from one latent sample."""

    width: int
    latent_size: int

    @nn.compact
    def __call__(self, images: jax.Array) -> jax.Array:
        encoded = parts.MLP([self.width, 2 * self.latent_size])(images)
        mean, log_variance = jnp.split(encoded, 2, axis=1)
        noise = jax.random.normal(self.make_rng("noise"), mean.shape)
        logits = parts.MLP([self.width, images.shape[1]])(mean + jnp.exp(log_variance / 2) * noise)
        divergence = 0.5 * (mean**2 + jnp.exp(log_variance) - log_variance - 1)
        return optax.sigmoid_binary_cross_entropy(logits, images).sum(1) + divergence.sum(1)


def build_vae(batch_size: int, width: int, latent_size: int) -> Task:
    """Fits a VAE with a Bernoulli decoder to MNIST."""
    model, splits = VAE(width, latent_size), datasets.unlabelled("mnist")
    return parts.supervised(model, lambda loss, _: loss, splits, batch_size)
