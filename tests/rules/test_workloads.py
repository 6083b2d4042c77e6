"""`auto` on small versions of common workloads, against Adam at its default step size."""

import itertools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import random

import stepadapt


def create_mlp(seed, sizes=(12, 32, 4)):
    rng = np.random.default_rng(seed)
    return [
        {"kernel": jnp.asarray(rng.normal(size=(a, b)) / a**0.5, "float32"), "bias": jnp.zeros(b)}
        for a, b in itertools.pairwise(sizes)
    ]


def forward(layers, x, activation=jax.nn.gelu):
    for layer in layers[:-1]:
        x = activation(x @ layer["kernel"] + layer["bias"][None])
    return x @ layers[-1]["kernel"] + layers[-1]["bias"][None]


INITIAL_PARAMS, TEACHER, OTHER_TEACHER = create_mlp(0), create_mlp(1), create_mlp(2)


def compute_error(params, teacher=TEACHER, key=None, batch=2048, noise=0.0):
    a, b = random.split(random.key(99) if key is None else key)
    x, noise = random.normal(a, (batch, 12)), noise * random.normal(b, (batch, 4))
    return jnp.mean((forward(params, x) - forward(teacher, x) - noise) ** 2)


def compute_batch_loss(params, key, t):
    return compute_error(params, TEACHER, key, 32, 0.2)


def train(tx, params, loss, steps, after=lambda params: params):
    """The last parameters and state, and the step size of each step if the optimizer has one."""

    def step(carry, t):
        params, state = carry
        grads = jax.grad(loss)(params, random.fold_in(random.key(5), t), t)
        updates, state = tx.update(grads, state, params)
        log = stepadapt.diagnostics(state) if hasattr(state, "rule_state") else None
        return (after(optax.apply_updates(params, updates)), state), log

    run = jax.jit(lambda params: jax.lax.scan(step, (params, tx.init(params)), jnp.arange(steps)))
    (params, state), log = run(params)
    return params, state, log


def train_default_adam(*arguments):
    return train(optax.adam(1e-3), *arguments)[0]


def test_total_steps_only_adds_the_final_decay_and_averaging_replaces_it():
    short, _, planned = train(stepadapt.auto(1000), INITIAL_PARAMS, compute_batch_loss, 1000)
    params, state, log = train(stepadapt.auto(), INITIAL_PARAMS, compute_batch_loss, 1000)
    capped = train(stepadapt.auto(10**6), INITIAL_PARAMS, compute_batch_loss, 1000)
    for other in (planned, capped[2]):
        np.testing.assert_allclose(other["step_size"][:100], log["step_size"][:100], rtol=1e-3)
    assert compute_error(capped[0]) < compute_error(
        train_default_adam(INITIAL_PARAMS, compute_batch_loss, 1000)
    )
    assert compute_error(stepadapt.eval_params(state, params)) < min(
        1.15 * compute_error(short), compute_error(params)
    )
    chex.assert_trees_all_equal(stepadapt.eval_params(capped[1], capped[0]), capped[0])
    assert log["pretrained"][-1] == 0


def test_adapts_to_a_late_distribution_shift():
    def loss(params, key, t):
        return compute_error(
            params, optax.tree.where(t < 2100, TEACHER, OTHER_TEACHER), key, 32, 0.15
        )

    params = train(stepadapt.auto(3000), TEACHER, loss, 3000)[0]
    assert compute_error(params, OTHER_TEACHER) < 0.5 * compute_error(
        train_default_adam(TEACHER, loss, 3000), OTHER_TEACHER
    )


def test_a_layer_that_is_unfrozen_late_gets_longer_steps():
    def loss(params, key, t):
        body = optax.tree.where(t < 1200, jax.lax.stop_gradient(params[0]), params[0])
        return compute_error([body, params[1]], TEACHER, key, 32)

    params, state, _ = train(stepadapt.auto(1600), INITIAL_PARAMS, loss, 1600)
    assert compute_error(params) < compute_error(train_default_adam(INITIAL_PARAMS, loss, 1600))
    sizes = stepadapt.step_sizes(state, params)
    assert sizes["0/kernel"] > 2 * sizes["1/kernel"]


def test_a_sparse_table_is_learnt():
    truth = random.normal(random.key(0), (2, 1000, 4)) / 4**0.25

    def loss(params, key, t, batch=64):
        i, j = random.randint(key, (2, batch), 0, 1000)
        prediction = params["user_embedding"][i] * params["item_embedding"][j]
        return jnp.mean((prediction - truth[0, i] * truth[1, j]).sum(-1) ** 2)

    start = 0.1 * random.normal(random.key(3), truth.shape)
    start = {"user_embedding": start[0], "item_embedding": start[1]}
    params = train(stepadapt.auto(4000), start, loss, 4000)[0]
    assert loss(params, random.key(9), 0, 5000) < 0.02 * loss(start, random.key(9), 0, 5000)


def test_rows_that_the_loop_restores_do_not_slow_the_others():
    table = 0.02 * random.normal(random.key(6), (1000, 12))
    new, target = (jnp.arange(1000) == 0)[:, None], table.at[0].set(table[1])

    def loss(params, key, t):
        rows = random.randint(key, (8, 3), 1, 1000)
        actual, expected = (25 * (x[:1] + x[rows].sum(1)) for x in (params["embedding"], target))
        return jnp.mean((forward(TEACHER, actual) - forward(TEACHER, expected)) ** 2)

    def restore_rows(params):
        return {"embedding": jnp.where(new, params["embedding"], table)}

    params = train(stepadapt.auto(300), {"embedding": table}, loss, 300, restore_rows)[0]
    assert jnp.linalg.norm(params["embedding"] - target) < 0.05 * jnp.linalg.norm(table - target)


@pytest.mark.parametrize("pack", [list, jnp.stack], ids=["leaves", "one vector"])
def test_physical_units_are_fitted_without_bias(pack):
    def evaluate_curve(p):
        return p[0] * jnp.exp(-p[1] * jnp.linspace(0, 3e4, 50)) + p[2]

    truth = np.array([2e3, 2e-4, 7.0], np.float32)
    start = pack([jnp.float32(x) for x in (1e3, 5e-4, 3.0)])
    fit = train(
        stepadapt.auto(2000),
        start,
        lambda p, *_: jnp.mean((evaluate_curve(p) - evaluate_curve(truth)) ** 2),
        2000,
    )[0]
    np.testing.assert_allclose(fit, truth, rtol=0.01)


@pytest.mark.xfail(strict=True, reason="the estimate of overfitting misses a noisy regression")
def test_overfitting_raises_the_decay_unless_one_is_given():
    x = random.normal(random.key(1), (1500, 12))
    y = forward(TEACHER, x) + random.normal(random.key(2), (1500, 4))

    def loss(params, key, t):
        rows = random.randint(key, (64,), 0, len(x))
        return jnp.mean((forward(params["net"], x[rows]) - y[rows]) ** 2)

    start = {"net": create_mlp(0, (12, 64, 64, 4)), "constant": {"kernel": jnp.ones((3, 3))}}
    own, _, log = train(stepadapt.auto(1500, stepadapt.muon(strip=512)), start, loss, 1500)
    none, _, plain = train(stepadapt.auto(1500, weight_decay=0.0), start, loss, 1500)
    assert log["own_decay"][-1] >= 0.1
    assert not plain["own_decay"].any()
    assert (
        compute_error(own["net"])
        < compute_error(train_default_adam(start, loss, 1500)["net"])
        < compute_error(none["net"])
    )
    np.testing.assert_array_equal(own["constant"]["kernel"], 1)


@pytest.mark.xfail(strict=True, reason="the estimate of overfitting takes fine detail for noise")
@pytest.mark.parametrize("name", ["kernel", "weight"])
def test_a_coordinate_network_fits_high_frequencies(name):
    x = jnp.linspace(1, np.pi, 256)[:, None]
    y = jnp.sin(9 * x) + 0.2 * random.normal(random.key(0), x.shape)

    def convert_layout(layers, old, new):  # a "weight" has PyTorch's order
        return [{new: z[old].T if name == "weight" else z[old], "bias": z["bias"]} for z in layers]

    def loss(params, *_):
        return jnp.mean(
            (forward(convert_layout(params, name, "kernel"), x, jax.nn.sigmoid) - y) ** 2
        )

    start = convert_layout(create_mlp(0, (1, 24, 24, 1)), "kernel", name)
    params = train(stepadapt.auto(4000), start, loss, 4000)[0]
    assert loss(params) < 0.2**2


def test_slow_momentum_does_not_feed_back_on_updates_that_are_scaled_afterwards():
    def compute_final_error(tx):
        return compute_error(train(tx, INITIAL_PARAMS, compute_batch_loss, 1000)[0])

    scaled = optax.chain(stepadapt.auto(1000, boldness=0.1), optax.scale(10.0))
    assert compute_final_error(scaled) < compute_final_error(optax.adam(1e-3))


def test_a_gan_does_not_diverge_in_its_first_steps():
    def loss(params, key, t):
        real, noise = random.normal(key, (2, 32, 12))
        fake, critic = forward(params["generator"], noise), params["critic"]
        critic_loss = jax.nn.softplus(-forward(critic, 1 + 0.3 * real))
        critic_loss += jax.nn.softplus(forward(critic, jax.lax.stop_gradient(fake)))
        return jnp.mean(
            critic_loss + jax.nn.softplus(-forward(jax.lax.stop_gradient(critic), fake))
        )

    start = {"generator": create_mlp(0, (12, 32, 32, 12)), "critic": create_mlp(1, (12, 32, 32, 1))}
    params = train(stepadapt.auto(), start, loss, 300)[0]
    assert optax.tree.norm(params) < 5 * optax.tree.norm(start)


def test_boldness_is_not_adapted_away():
    def compute_late_step_size(boldness):
        tx = stepadapt.auto(boldness=boldness, weight_decay=0.0)
        return train(tx, INITIAL_PARAMS, compute_batch_loss, 2000)[2]["step_size"][1000:].mean()

    low, default, high = jax.vmap(compute_late_step_size)(jnp.array([0.25, 1.0, 4.0]))
    assert 0.125 < low / default < 0.5
    assert 2 < high / default < 8


def test_a_low_boldness_does_not_freeze_a_start_from_zero():
    truth = 3 * random.normal(random.key(0), (20,))

    def loss(w, key, t):
        x = random.normal(key, (32, 21))
        return jnp.mean((x[:, 1:] @ (w - truth) + x[:, 0]) ** 2)

    def compute_distance(boldness):
        w = train(stepadapt.auto(1000, boldness=boldness), jnp.zeros(20), loss, 1000)[0]
        return jnp.sum((w - truth) ** 2)

    assert (jax.vmap(compute_distance)(jnp.array([0.1, 0.3])) < 0.02).all()


def test_a_short_full_batch_run_on_small_inputs_classifies():
    rng = np.random.default_rng(1)
    topics, labels = rng.dirichlet(np.full(600, 0.05), 5), rng.integers(0, 5, 400)
    x = np.float32([rng.multinomial(80, 0.4 * topics[i] + 0.6 / 600) / 80 for i in labels])

    def loss(params, *_):
        logits = forward(params, x[:100], jax.nn.relu)
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels[:100]).mean()

    params = train(stepadapt.auto(200), create_mlp(0, (600, 16, 5)), loss, 200)[0]
    assert np.mean(forward(params, x[100:], jax.nn.relu).argmax(1) != labels[100:]) < 0.05


def test_the_adaptive_decay_costs_little_on_fresh_batches():
    initial = jax.tree.map(lambda *x: jnp.stack(x), *map(create_mlp, range(3, 7)))

    def compute_worst_error(tx):
        return jax.lax.map(
            lambda params: compute_error(train(tx, params, compute_batch_loss, 2000)[0]), initial
        ).max()

    baseline = compute_worst_error(stepadapt.auto(2000, weight_decay=0))
    assert compute_worst_error(stepadapt.auto(2000)) < 4 * baseline


@pytest.mark.parametrize("pack", [list, jnp.asarray], ids=["leaves", "one vector"])
def test_a_curve_is_fitted_from_initial_values_within_a_factor_of_three(pack):
    times, noise = jnp.linspace(0, 400, 100), random.normal(random.key(1), (100,))
    y = 300 * jnp.exp(-0.008 * times) + 30 + noise

    def loss(params, *_):
        amplitude, rate, offset = params["coefficients"]
        return jnp.mean((amplitude * jnp.exp(-rate * times) + offset - y) ** 2)

    def compute_final_loss(initial):
        params = {"coefficients": pack(initial), "unused": jnp.eye(2)}
        return loss(train(stepadapt.auto(2000), params, loss, 2000)[0])

    initial = jnp.array([[800, 0.01, 15], [700, 0.004, 12], [120, 0.02, 80]])
    np.testing.assert_array_less(jax.lax.map(compute_final_loss, initial), 1.05 * np.mean(noise**2))


def test_a_point_cloud_far_from_the_origin_is_fitted():
    scales = {"positions": 300.0, "colors": 1.0}
    truth = random.uniform(random.key(0), (2, 64, 3))
    perturbed = truth + 0.05 * random.normal(random.key(1), truth.shape)
    initial = {name: scales[name] * x for name, x in zip(scales, perturbed, strict=True)}

    def compute_residuals(params):
        return jnp.stack([params[name] / scale for name, scale in scales.items()]) - truth

    def loss(params, key, t):
        row_key, noise_key = random.split(key)
        residuals = compute_residuals(params)[:, random.randint(row_key, (16,), 0, 64)]
        return jnp.mean((residuals - 0.02 * random.normal(noise_key, residuals.shape)) ** 2)

    adams = {
        name: optax.adam(optax.linear_schedule(1e-3 * x, 0, 1000)) for name, x in scales.items()
    }
    actual, baseline = (
        jnp.linalg.norm(compute_residuals(train(tx, initial, loss, 1000)[0]))
        for tx in (stepadapt.auto(1000), optax.partition(adams, {name: name for name in scales}))
    )
    assert actual < 2 * baseline
