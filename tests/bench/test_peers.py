"""The peers and the baselines get a fair run."""

import dataclasses
import math

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from stepadapt import bench
from stepadapt.bench import candidates, directions, peers, tasks
from stepadapt.bench.scoring import weights
from stepadapt.bench.soap import soap
from stepadapt.bench.train import Trainer

ARGUMENTS = candidates.OptimizerFactoryArguments(total_steps=1000, weight_decay=0.5, warm_up=1)


def shrinkage(tx, steps=12):
    """Each step's relative pull on a weight without gradient, and the states before and after."""
    params = {"moving": jnp.ones(3), "idle": jnp.ones(())}
    grads = {"moving": jnp.ones(3), "idle": jnp.zeros(())}
    state, update = tx.init(params), jax.jit(optax.with_extra_args_support(tx).update)
    for _ in range(steps):
        updates, after = update(grads, state, params, value=1.0)
        yield -updates["idle"] / params["idle"], updates["moving"], state, after
        params, state = optax.apply_updates(params, updates), after


@pytest.mark.parametrize("name", ["prodigy", "d-adapt"])
def test_the_decay_is_not_scaled_by_the_bias_correction(name):
    for pull, _, before, after in shrinkage(candidates.NAMED[name].build(ARGUMENTS)):
        rate = before.inner_state.estim_lr * after.hyperparams["learning_rate"]
        assert pull == pytest.approx(0.5 * float(rate), rel=1e-3, abs=0)


@pytest.mark.parametrize("name", ["pq", "hd", "bb", "dog"])
def test_a_step_along_the_mean_gradient_decays_as_the_momentum_baseline_does(name):
    """For the same move under a steady gradient, the weights shrink by the same share."""

    def pull_for_each_move(tx):
        *_, (pull, move, _, _) = shrinkage(tx, 80)
        return float(pull / -move[0])

    small = ARGUMENTS._replace(total_steps=10**6, weight_decay=1e-6)
    expected = pull_for_each_move(directions.at_rate(optax.sgd(1.0, 0.9), 1e-3, 1e-6))
    assert pull_for_each_move(candidates.NAMED[name].build(small)) == pytest.approx(
        expected, rel=0.05, abs=0
    )


def test_dogs_decay_stays_out_of_its_gradient_norms():
    *_, (_, _, _, state) = shrinkage(peers.dog(0.5, batch_norm=False))
    assert optax.tree.get(state, "sum_sq_norm_grads") == pytest.approx(12 * 3)


@pytest.mark.parametrize("bound", [None, -20.0])
def test_momo_descends_below_zero_given_a_true_bound_or_none(bound):
    def trained(arguments):
        tx, x = candidates.NAMED["momo"].build(arguments._replace(weight_decay=0.0)), jnp.ones(2)
        updates, _ = tx.update(2 * x, tx.init(x), x, value=x @ x - 10)
        return x + updates

    np.testing.assert_allclose(trained(ARGUMENTS._replace(lower_bound=bound)), 0.99, rtol=1e-5)
    np.testing.assert_allclose(trained(ARGUMENTS._replace(lower_bound=0.0)), 1.0)


def test_a_task_with_a_negative_loss_offers_no_bound_of_zero():
    task = tasks.build("scalar")
    assert (
        candidates.OptimizerFactoryArguments.from_task(task, tasks.spec("flow")).lower_bound is None
    )


X = np.random.default_rng(0).normal(3, 1, size=(64, 4)).astype(np.float32)


class Normalised(nn.Module):
    @nn.compact
    def __call__(self, x, train):
        return nn.BatchNorm(use_running_average=not train, momentum=0.99)(nn.Dense(2)(x))


def normalised_task(model):
    return bench.Task.from_flax(model, optax.l2_loss, (X, X[:, :2] - 3), steps=3)


def test_dog_takes_a_longer_first_step_with_batch_normalisation():
    for model, relative in (Normalised(), 1e-4), (nn.Dense(2), 1e-6):
        tx = candidates.NAMED["dog"].build(
            candidates.OptimizerFactoryArguments.from_task(normalised_task(model), None)
        )
        assert optax.tree.get(tx.init(jnp.ones(1)), "max_dist") == pytest.approx(2 * relative)


@pytest.mark.parametrize("api", ["linen", "nnx"])
def test_averaged_weights_are_scored_with_their_own_batch_statistics(api, request):
    if api == "nnx":
        nnx = request.getfixturevalue("nnx")
        rngs = nnx.Rngs(0)
        model = nnx.Sequential(nnx.Linear(4, 2, rngs=rngs), nnx.BatchNorm(2, rngs=rngs))
    task = normalised_task(Normalised() if api == "linen" else model)

    def init(params):
        return weights.AveragedState(jnp.zeros(()), jax.tree.map(lambda x: 2 * x + 0.5, params))

    tx = optax.GradientTransformation(init, lambda g, state, _: (optax.tree.zeros_like(g), state))
    run, _, aux, state = Trainer(task, lambda: tx).train(0, 3)
    # A batch is all the data, so fresh statistics make the scored loss that of training mode.
    expected, _ = task.loss(state.average, aux, task.data, jax.random.key(0))
    assert run.metrics["loss"] == pytest.approx(float(expected), rel=1e-3)
    assert task.evaluate(state.average, aux, task.data)["loss"] > 2 * expected


def test_fresh_statistics_leave_the_rest_of_aux_alone():
    def forward(aux, batch):
        return {"batch_stats": 0.9 * aux["batch_stats"] + 0.1 * 7, "buffer": aux["buffer"] + 1}

    fresh = weights.recompute_batch_statistics(forward, {"batch_stats": jnp.ones(2), "buffer": 0})
    np.testing.assert_allclose(fresh["batch_stats"], 7, rtol=1e-6)
    assert fresh["buffer"] == 0


def test_a_run_stopped_early_does_not_spend_it_all_on_a_peers_warm_up():
    arguments = candidates.OptimizerFactoryArguments.from_task(
        tasks.build("scalar"), tasks.spec("mlp-stopped")
    )
    assert (arguments.total_steps, arguments.warm_up) == (10**6, 0.05 * tasks.spec("scalar").steps)


def reference_soap(gradients, b1, b2, every):
    """The paper's Algorithms 3 and 4 for one matrix, in float64."""
    first, *rest = gradients
    grams = [(1 - b2) * first @ first.T, (1 - b2) * first.T @ first]
    bases = [np.linalg.eigh(gram)[1][:, ::-1] for gram in grams]
    momentum = squares = np.zeros_like(first)
    yield momentum
    for t, g in enumerate(rest, start=1):
        left, right = bases
        momentum = b1 * momentum + (1 - b1) * g
        squares = b2 * squares + (1 - b2) * (left.T @ g @ right) ** 2
        step = left.T @ momentum @ right / (1 - b1**t) / (np.sqrt(squares / (1 - b2**t)) + 1e-8)
        yield -left @ step @ right.T
        grams = [b2 * grams[0] + (1 - b2) * g @ g.T, b2 * grams[1] + (1 - b2) * g.T @ g]
        for side in (0, 1) if t % every == 0 else ():
            order = np.argsort(-np.diag(bases[side].T @ grams[side] @ bases[side]))
            bases[side] = np.linalg.qr(grams[side] @ bases[side][:, order])[0]
            squares = np.take(squares, order, side)


def test_soap_follows_the_paper(float64):
    gradients = np.random.default_rng(0).normal(size=(12, 4, 5))
    tx = soap(0.9, 0.95, every=3)
    state, update = tx.init({"kernel": gradients[0]}), jax.jit(tx.update)
    for g, expected in zip(gradients, reference_soap(gradients, 0.9, 0.95, 3), strict=True):
        updates, state = update({"kernel": g}, state)
        np.testing.assert_allclose(updates["kernel"], expected, atol=1e-6)


def test_soap_is_adam_where_it_rotates_nothing():
    gradients = np.random.default_rng(0).normal(size=(5, 3, 3, 2, 4)).astype(np.float32)
    ours, adam = soap(0.9, 0.99, longest=1), optax.adam(1.0, 0.9, 0.99)
    trees = [{"conv": {"kernel": g}, "bias": g[0, 0, 0]} for g in gradients]
    update = jax.jit(ours.update)
    (_, state), adam_state = update(trees[0], ours.init(trees[0])), adam.init(trees[0])
    for tree in trees[1:]:
        (found, state), (expected, adam_state) = update(tree, state), adam.update(tree, adam_state)
        jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-5), found, expected)


@pytest.mark.parametrize(
    ("name", "decay", "expected"),
    [
        ("auto", 0.0, math.pi),
        ("auto", 0.3, 0.3),
        ("auto-same-decay", 0.0, 0.0),
        ("auto-validation", 0.3, math.pi),
    ],
)
def test_auto_keeps_its_default_decay_unless_one_is_asked_for(name, decay, expected):
    seen = []

    def auto(total_steps, weight_decay=math.pi):
        seen.append(weight_decay)
        return optax.identity()

    candidate = dataclasses.replace(candidates.NAMED[name], factory=auto)
    candidate.build(ARGUMENTS._replace(weight_decay=decay))
    assert seen == [expected]
