"""Every listed task, one a line."""

import dataclasses
from collections.abc import Callable
from typing import Any

from stepadapt.bench.task import Task
from stepadapt.bench.tasks import (
    adversarial,
    autoencoder,
    bag,
    crossing,
    curves,
    decoder,
    deterministic,
    diffusion,
    distributional,
    dynamics,
    embedding,
    encoder,
    experts,
    graph,
    large,
    likelihood,
    lipschitz,
    mixer,
    mlp,
    physics,
    policy,
    recurrent,
    residual,
    transformer,
    value,
    variational,
    vector,
)
from stepadapt.bench.tasks.recipe import DefaultAdamConfig, Spec


def _define_workload(workload: str, **usual: Any) -> Callable[..., Spec]:
    """Makes a workload's recipes. A keyword sets the field of `Spec` of that name, or else an option."""
    fields = {field.name for field in dataclasses.fields(Spec)}

    def recipe(builder: Callable[..., Task], steps: int, **given: Any) -> Spec:
        settings = {name: given.pop(name) for name in fields & set(given)}
        return Spec(builder, steps, given, workload=workload, **(usual | settings))

    return recipe


_EXCESS, _DISTANCE = "excess loss", "relative error against the true solution"
_DQN = DefaultAdamConfig(2.5e-4)
_PPO = DefaultAdamConfig(2.5e-4, linear_decay=True, eps=1e-5)
_WGAN = DefaultAdamConfig(1e-4, b1=0.0, b2=0.9)
_SNGAN = DefaultAdamConfig(2e-4, b1=0.0, b2=0.9)
_DCGAN = DefaultAdamConfig(2e-4, b1=0.5)

_scratch, _short, _sparse, _drift = map(
    _define_workload, ("scratch", "short-data", "sparse", "drift")
)
_tuning = _define_workload(
    "fine-tune", default_adam=DefaultAdamConfig(2e-4, linear_decay=True, weight_decay=0.01)
)
_acting = _define_workload(
    "reinforcement", measure="shortfall of the run's mean return", seeds=5, lower_bound=None
)
_game = _define_workload("game", measure="sliced Wasserstein distance", seeds=7)
_science = _define_workload("science", measure=_DISTANCE)

# fmt: off
DEVELOPMENT = {
    "mlp-stopped": _scratch(mlp.classifier, 1000, data="mnist", batch_size=64, declared_steps=10**6),
    "resmlp-deep": _scratch(residual.resmlp, 300, batch_size=128, width=16, depth=6, weight_decay=1.0),
    "resnet": _scratch(residual.resnet, 500, batch_size=24, weight_decay=0.1),
    "transformer-text": _scratch(transformer.language_model, 600, batch_size=8, weight_decay=0.1),
    "transformer-sort": _scratch(transformer.sorter, 400, batch_size=12),
    "gru": _scratch(recurrent.gru, 600, batch_size=16),
    "flow": _scratch(likelihood.flow, 800, batch_size=64, measure="held-out bits for each pixel", lower_bound=None),
    "noisy-quadratic": _scratch(vector.noisy_quadratic, 2000, batch_size=16, measure=_EXCESS, lower_bound=None),
    "rosenbrock": _scratch(vector.rosenbrock, 500, measure=_EXCESS),
    "mixer": _scratch(mixer.classifier, 1000, batch_size=32, weight_decay=0.05),
    "diffusion": _scratch(diffusion.denoiser, 1500, batch_size=32),

    "digits": _short(mlp.classifier, 400, data="digits", batch_size=32, width=64, dropout=0.2),
    "few-images": _short(mlp.classifier, 2000, data="fashion-mnist", batch_size=64, rows=3000),
    "census": _short(mlp.classifier, 1000, data="a9a", batch_size=64, width=32, rows=3000),
    "experts-few-digits": _short(experts.classifier, 2000, data="mnist", batch_size=32, rows=2000),
    "friedman": _short(crossing.friedman, 1500, batch_size=32, rows=1000),

    "gpt2-one-epoch": _tuning(decoder.last_layer, 200, batch_size=64, tokens=12_800),
    "gpt2-epochs": _tuning(decoder.last_layer, 200, batch_size=64, tokens=2560),
    "gpt2-lora": _tuning(decoder.last_layer, 300, batch_size=64, tokens=2400, rank=8),
    "minilm-epochs": _tuning(encoder.last_layer, 1000, batch_size=32, rows=4000),
    "minilm-lora": _tuning(encoder.last_layer, 1200, batch_size=16, rows=6400, rank=8),

    "dqn": _acting(value.dqn, 20_000, environment="CartPole-v1", batch_size=64, default_adam=_DQN, lower_bound=0.0),
    "ppo": _acting(policy.ppo, 4000, environment="CartPole-v1", batch_size=128, default_adam=_PPO, clip=0.5),
    "sac": _acting(policy.sac, 8000, batch_size=48, seeds=3),
    "quantile-dqn": _acting(distributional.quantile_dqn, 20_000, environment="Acrobot-v1", batch_size=32, default_adam=_DQN, lower_bound=0.0),
    "ddpg": _acting(deterministic.ddpg, 14_000, batch_size=48),

    "gan-digits": _game(adversarial.digits, 6000, batch_size=32, depth=2, default_adam=_DCGAN),
    "gan-ring": _game(adversarial.ring, 8000, batch_size=64, default_adam=_DCGAN),
    "wgan-gp": _game(lipschitz.gradient_penalty, 8000, batch_size=32, default_adam=_WGAN, lower_bound=None),
    "spectral-gan": _game(lipschitz.spectral_norm, 6000, batch_size=32, default_adam=_SNGAN, lower_bound=None),

    "pinn-poisson": _science(physics.poisson, 2000, batch_size=48),
    "decay-fit": _science(curves.decay, 20_000, seeds=5),
    "scalar": _science(vector.scalar, 200, batch_size=8, measure=_EXCESS, lower_bound=None),
    "neural-ode": _science(dynamics.neural_ode, 2000, batch_size=16),
    "spring": _science(dynamics.spring, 10_000, batch_size=16, seeds=5),
    "variational": _science(variational.regression, 5000, batch_size=32, measure="KL divergence to the true posterior", lower_bound=None),

    "ratings": _sparse(embedding.ratings, 5000, batch_size=64),
    "word-pairs": _sparse(embedding.word_pairs, 3000, batch_size=64),
    "bag-of-words": _sparse(bag.speakers, 2500, batch_size=32),
    "clicks": _sparse(crossing.clicks, 4000, batch_size=64),

    "late-data": _drift(mlp.late_data, 2000, batch_size=32),
    "late-unfreezing": _drift(mlp.late_unfreezing, 6000, batch_size=32),
    "late-term": _drift(mlp.late_term, 2000, batch_size=32),
    "late-classes": _drift(mixer.late_classes, 2000, batch_size=24),
    "late-stem": _drift(experts.late_stem, 4000, batch_size=32),
}

# These recipes were fixed before any run of ours on them, and must not influence the design.
_GPT = {"batch_size": 16, "width": 64, "depth": 2, "length": 32, "heads": 4, "scored_rows": 768, "scored_training_rows": 128, "weight_decay": 0.1, "clip": 1.0}
TEST = {
    "gpt-one-epoch": _scratch(transformer.language_model, 560, **_GPT),
    "gpt-many-epochs": _short(transformer.language_model, 560, rows=448, **_GPT),
    "cifar-resnet": _short(residual.build_cifar_resnet, 1000, batch_size=64, rows=2560, width=24, depth=2),
    "bert-fine-tune": _tuning(encoder.build_bert_tiny_classifier, 192, batch_size=32, rows=2048, clip=1.0),
    "movielens": _sparse(embedding.build_movie_recommender, 3600, batch_size=256, width=64),
    "cora-gcn": _short(graph.build_node_classifier, 500, rows=140, width=64, default_adam=DefaultAdamConfig(0.01)),
    "diamonds": _scratch(mlp.build_price_regressor, 4500, batch_size=512, width=128, depth=2),
    "vae": _scratch(autoencoder.build_vae, 3000, batch_size=256, width=96, latent_size=16),
    "ppo-breakout": _acting(policy.ppo, 3200, environment="Breakout-MinAtar", batch_size=256, default_adam=_PPO, clip=0.5, seeds=3, measure="negated mean return of the run"),
    "gan-fashion": _game(adversarial.digits, 6000, data="fashion-mnist", batch_size=128, width=64, depth=2, default_adam=_DCGAN, seeds=3),
}

LARGE = {
    "2c2d-mnist": _scratch(large.two_c_two_d, 480, data="mnist", batch_size=64),
    "2c2d-fashion": _scratch(large.two_c_two_d, 480, data="fashion-mnist", batch_size=64),
    "3c3d-cifar10": _scratch(large.three_c_three_d, 640, data="cifar10", batch_size=32),
    "3c3d-cifar100": _scratch(large.three_c_three_d, 640, data="cifar100", batch_size=32),
    "3c3d-svhn": _scratch(large.three_c_three_d, 640, data="svhn", batch_size=32),
    "transformer-large": _scratch(transformer.language_model, 320, weight_decay=0.1, batch_size=8, width=256, depth=4, length=64, heads=4, scored_rows=256),
    "distilgpt2-fine-tune": _tuning(decoder.whole, 96, batch_size=8, passages=256, clip=1.0),
    "distilgpt2-last-block": _tuning(decoder.whole, 96, batch_size=8, passages=256, last_block=True, clip=1.0),
    "minilm-fine-tune": _tuning(encoder.whole, 240, batch_size=16),
    "resnet18-fine-tune": _tuning(large.fine_tuned_resnet18, 200),
}
# fmt: on
