"""Baydin et al., logistic regression on MNIST: HD against their published results."""

import jax
import jax.numpy as jnp
import numpy as np
import optax

import stepadapt
from stepadapt.bench import data
from stepadapt.bench.studies.runner import Claim, ExperimentRunner, Size, StudyResult, plot_curves

# Ten epochs of 468 batches.
SIZE = Size(4680, 128, 1.0, 10_000)
_L2_STRENGTH, _INIT_STEP_SIZE = 1e-4, 1e-3
# The tolerance is absolute for a loss and relative for the step size.
_LOSS_TOLERANCE, _STEP_SIZE_TOLERANCE = 0.01, 0.2
# The direction, its beta, and the published training loss, test loss and maximum step size.
_PUBLISHED = {
    "SGD-HD": (optax.sgd(1.0), 1e-3, (0.293, 0.288, 0.047)),
    "Nesterov-HD": (optax.sgd(1.0, 0.9, nesterov=True), 1e-3, (0.261, 0.272, 0.049)),
    "Adam-HD": (optax.adam(1.0), 1e-7, (0.258, 0.272, 0.00116)),
}

Pair = tuple[jax.Array, jax.Array]


def _load_split(split: str) -> Pair:
    """Flattened, standardized images and their labels."""
    x, y = data.load("mnist", split)
    return jnp.asarray((x.reshape(len(x), -1) / 255 - 0.1307) / 0.3081), jnp.asarray(y)


def _compute_loss(params: Pair, x: jax.Array, y: jax.Array) -> jax.Array:
    """The mean cross-entropy, without the L2 term."""
    return optax.softmax_cross_entropy_with_integer_labels(x @ params[0] + params[1], y).mean()


def _train_model(
    tx: optax.GradientTransformation, train_split: Pair, test_split: Pair, steps: int, seed: int
) -> tuple[list[float], dict[str, jax.Array]]:
    """The last epoch's mean loss, the test loss and the maximum step size; and the run's log.

    The published protocol shuffles each epoch and uses PyTorch's initialization. `Trainer` samples
    with replacement, so this has its own loop.
    """
    rng, row_count = np.random.default_rng(seed), len(train_split[0])
    epoch_steps = row_count // SIZE.batch_size
    weights, bias = (jnp.asarray(rng.uniform(-1, 1, shape) / 28) for shape in ((784, 10), (10,)))
    params = weights, bias
    epochs = [
        rng.permutation(row_count)[: epoch_steps * SIZE.batch_size]
        for _ in range(0, steps, epoch_steps)
    ]

    def apply_step(carry: tuple, indices: jax.Array) -> tuple[tuple, dict[str, jax.Array]]:
        params, state = carry
        loss, grads = jax.value_and_grad(_compute_loss)(params, *(x[indices] for x in train_split))
        updates, state = tx.update(optax.tree.add_scale(grads, _L2_STRENGTH, params), state)
        log = {"loss": loss, "step_size": stepadapt.step_size(state)}
        return (optax.apply_updates(params, updates), state), log

    batches = jnp.asarray(np.reshape(epochs, (-1, SIZE.batch_size))[:steps])
    (params, _), log = jax.lax.scan(apply_step, (params, tx.init(params)), batches)
    training_loss, test_loss = log["loss"][-epoch_steps:].mean(), _compute_loss(params, *test_split)
    return [float(training_loss), float(test_loss), float(log["step_size"].max())], log


def run_study(runner: ExperimentRunner) -> StudyResult:
    """Compares the mean over seeds with each published figure."""
    splits, claims, logs = (_load_split("train"), _load_split("test")), [], {}
    for name, (direction, beta, published) in _PUBLISHED.items():
        tx = stepadapt.adapt(direction, stepadapt.scale_by_hypergradient(_INIT_STEP_SIZE, beta))
        runs = [_train_model(tx, *splits, runner.size.steps, seed) for seed in runner.seeds]
        measured, logs[name] = np.mean([metrics for metrics, _ in runs], axis=0), runs[0][1]
        tolerances = (_LOSS_TOLERANCE, _LOSS_TOLERANCE, _STEP_SIZE_TOLERANCE * published[2])
        labels = ("training loss", "test loss", "maximum step size")
        measurement = "; ".join(
            f"{label} {actual:.3g} ({expected})"
            for label, actual, expected in zip(labels, measured, published, strict=True)
        )
        matches = bool((np.abs(measured - published) <= tolerances).all())
        claims.append(Claim(f"{name} matches the published results", measurement, matches))
    figure = plot_curves(logs)
    return StudyResult(figure, claims)
