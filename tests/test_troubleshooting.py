"""Each row of `docs/troubleshooting.md`: the symptom is reproduced, and the fix removes it."""

import functools
import re
from pathlib import Path
from typing import Any, NamedTuple

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import serialization
from sklearn.datasets import load_digits

import stepadapt
from tests import problems

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("troubleshooting")]  # share compilations

ROOT = Path(__file__).parent.parent
INPUT_SIZE, WIDTH, ROW_COUNT, BATCH_SIZE = 20, 64, 4000, 32
LOG_INTERVAL, VALIDATION_INTERVAL = 50, 10


class Dataset(NamedTuple):
    """Training uses the first `row_count` rows of `train`, so its size needs no recompilation."""

    train: Any
    validation: Any
    test: Any
    row_count: int


class Run(NamedTuple):
    params: Any
    opt_state: Any
    log: dict[str, np.ndarray]


def create_dataset(compute_target, noise=0.0, row_count=ROW_COUNT):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(3, ROW_COUNT, INPUT_SIZE))
    y = compute_target(x)
    y[:2] += noise * rng.normal(size=(2, ROW_COUNT))  # the test loss is the excess over the noise
    return Dataset(*zip(np.float32(x), np.float32(y), strict=True), row_count)


def compute_nonlinear_target(x):
    weights = np.random.default_rng(1).normal(size=(INPUT_SIZE, 16)) / INPUT_SIZE**0.5
    return np.tanh(2 * x @ weights).sum(-1) / 3


def compute_linear_target(x):
    return x[..., 0] + x[..., 1]


def create_mlp(input_size=INPUT_SIZE, output_shape=(WIDTH, 1)):
    rng = np.random.default_rng(2)
    return {
        "hidden": np.float32(rng.normal(size=(input_size, WIDTH)) / input_size**0.5),
        "output": np.float32(rng.normal(size=output_shape) / WIDTH**0.5),
    }


def predict(params, x):
    return (jax.nn.relu(x @ params["hidden"]) @ params["output"]).squeeze()


def compute_squared_error(params, x, y):
    return jnp.mean((predict(params, x) - y) ** 2)


@functools.partial(jax.jit, static_argnums=(0, 1))
def train_interval(create_optimizer, loss, settings, dataset, use_validation, carry, first_step):
    """Runs `LOG_INTERVAL` updates. `use_validation=None` compiles no `observe_validation`."""
    tx = create_optimizer(**settings)

    def compute_gradient(params, split, row_count, step):
        rows = jax.random.randint(jax.random.key(step), (BATCH_SIZE,), 0, row_count)
        return jax.grad(loss)(params, split[0][rows], split[1][rows])

    def observe_validation(params, opt_state, step):
        grads = compute_gradient(params, dataset.validation, len(dataset.validation[0]), step)
        return params, stepadapt.observe_validation(opt_state, grads, params)

    def train_step(step, carry):
        params, opt_state = carry
        grads = compute_gradient(params, dataset.train, dataset.row_count, step)
        updates, opt_state = tx.update(grads, opt_state, params)
        carry = optax.apply_updates(params, updates), opt_state
        if use_validation is None:
            return carry
        is_due = use_validation & ((step + 1) % VALIDATION_INTERVAL == 0)
        return jax.lax.cond(is_due, lambda: observe_validation(*carry, step), lambda: carry)

    params, opt_state = jax.lax.fori_loop(first_step, first_step + LOG_INTERVAL, train_step, carry)
    rows = jnp.arange(1000) % dataset.row_count
    losses = {
        "train": loss(params, *(x[rows] for x in dataset.train)),
        "test": loss(params, *(x[:1000] for x in dataset.test)),
    }
    return (params, opt_state), stepadapt.diagnostics(opt_state) | losses


@functools.partial(jax.jit, static_argnums=0)
def init_optimizer(create_optimizer, settings, params):
    return create_optimizer(**settings).init(params)


def train(
    create_optimizer,
    dataset,
    steps,
    *,
    params=None,
    opt_state=None,
    first_step=0,
    loss=compute_squared_error,
    use_validation=None,
    **settings,
):
    params = jax.device_put(params or create_mlp())
    carry, rows = (params, opt_state or init_optimizer(create_optimizer, settings, params)), []
    for step in range(first_step, first_step + steps, LOG_INTERVAL):
        carry, row = train_interval(
            create_optimizer, loss, settings, dataset, use_validation, carry, step
        )
        rows.append(row)
    return Run(*carry, {key: np.array([row[key] for row in rows]) for key in rows[0]})


def train_auto(dataset, steps, **arguments):
    defaults = {"total_steps": steps, "boldness": 1.0, "use_validation": False}
    return train(stepadapt.auto, dataset, steps, **defaults | arguments)


def resume(run, first_step):
    return {"params": run.params, "opt_state": run.opt_state, "first_step": first_step}


EXACT = create_dataset(compute_linear_target)
NOISY = create_dataset(compute_linear_target, noise=1.0)
SMALL = create_dataset(compute_nonlinear_target, noise=0.7, row_count=200)


def test_validation_gradients_stop_overfitting():
    log = train_auto(SMALL, 1500).log
    assert log["train"][-1] < 0.1 * log["train"][0]
    assert log["test"][-1] > 1.2 * log["test"].min()

    fixed = train_auto(SMALL, 1500, use_validation=True).log
    assert fixed["test"][-1] < 0.6 * log["test"][-1]


def test_an_output_vector_overfits_despite_validation_gradients():
    params = create_mlp(output_shape=(WIDTH,))
    vector = train_auto(SMALL, 1500, use_validation=True, params=params)
    assert vector.log["own_decay"][-1] > 1.5 * vector.log["own_decay"][5]
    assert jnp.linalg.norm(vector.params["output"]) > 3 * np.linalg.norm(params["output"])

    matrix = train_auto(SMALL, 1500, use_validation=True)
    assert matrix.log["test"][-1] < 0.6 * vector.log["test"][-1]


def test_the_estimate_of_overfitting_raises_the_training_loss():
    x, y = load_digits(return_X_y=True)
    rows = np.random.default_rng(0).permutation(len(y))
    splits = [(np.float32(x[each] / 16), y[each]) for each in np.split(rows, [1200, 1500])]
    dataset = Dataset(*splits, row_count=1200)

    def compute_loss(params, x, y):
        return optax.softmax_cross_entropy_with_integer_labels(predict(params, x), y).mean()

    arguments = {"params": create_mlp(64, (WIDTH, 10)), "loss": compute_loss}
    log = train_auto(dataset, 500, **arguments).log
    assert log["own_decay"].max() > 3 * log["own_decay"][0]
    assert log["train"][-1] > 0.5 * log["train"][3]

    validated = train_auto(dataset, 500, use_validation=True, **arguments).log
    undecayed = train_auto(dataset, 500, use_validation=None, weight_decay=0.0, **arguments).log
    assert max(validated["train"][-1], undecayed["train"][-1]) < 0.5 * log["train"][-1]


def test_a_higher_boldness_stops_underfitting():
    log = train_auto(EXACT, 500, boldness=0.01).log
    assert log["signal"].max() < -0.9
    assert min(log["train"][-1], log["test"][-1]) > 0.3 * log["train"][0]

    assert train_auto(EXACT, 500, boldness=0.1).log["test"][-1] < 0.1 * log["test"][-1]


def test_a_low_rank_initialization_is_taken_for_pretrained_weights():
    rng = np.random.default_rng(0)
    params = {"kernel": np.float32(rng.normal(size=(512, 4)) @ rng.normal(size=(4, 512)) / 45)}
    x = np.float32(rng.normal(size=(1000, 512)))
    dataset = Dataset(*[(x, x[:, :1])] * 3, row_count=len(x))

    def compute_loss(params, x, y):
        return jnp.mean((x @ params["kernel"] - y) ** 2)

    arguments = {"params": params, "loss": compute_loss, "total_steps": 150}
    log = train(stepadapt.auto, dataset, 150, **arguments).log
    assert log["pretrained"].all()
    assert log["signal"].max() < -0.9

    fixed = train(functools.partial(stepadapt.auto, pretrained=False), dataset, 150, **arguments)
    assert fixed.log["train"][-1] < 0.7 * log["train"][-1]


def test_a_lower_boldness_removes_the_noise_of_a_high_learning_rate():
    high, low = (train_auto(NOISY, 250, total_steps=1000, boldness=x).log for x in (30.0, 3.0))
    assert high["signal"].mean() > 0.5 > low["signal"].mean()
    assert low["test"].mean() < 0.5 * high["test"].mean()


def test_tuning_improves_an_accuracy_that_the_training_loss_does_not_predict():
    def compute_accuracy(run, split):
        return float(jnp.mean((predict(run.params, split[0]) > 0) == (split[1] > 0)))

    def train_with_boldness(boldness):
        return train_auto(SMALL, 500, boldness=float(boldness))

    result = stepadapt.tune_step_size(
        lambda x: compute_accuracy(train_with_boldness(x), SMALL.validation), maximize=True
    )
    default, tuned = train_with_boldness(1), train_with_boldness(result.boldness)
    assert default.log["train"][-1] < tuned.log["train"][-1]
    assert compute_accuracy(tuned, SMALL.test) > compute_accuracy(default, SMALL.test) + 0.02


def test_raising_total_steps_resumes_learning():
    first = train_auto(EXACT, 50, total_steps=4)  # the number of epochs in 500 steps
    slow = train_auto(EXACT, 450, total_steps=4, **resume(first, 50)).log
    assert slow["progress"].min() > 1

    fixed = train_auto(EXACT, 450, total_steps=500, **resume(first, 50)).log
    assert fixed["progress"][-1] == pytest.approx(1)
    assert fixed["test"][-1] < 0.2 * slow["test"][-1]


def test_setting_an_end_removes_the_noise_of_an_unfinished_decay():
    first = train_auto(NOISY, 1000, total_steps=10_000)
    noisy = train_auto(NOISY, 200, total_steps=10_000, **resume(first, 1000)).log
    assert noisy["progress"][-1] < 0.2

    fixed = train_auto(NOISY, 200, total_steps=1200, **resume(first, 1000)).log
    assert fixed["test"][-1] < 0.8 * noisy["test"][-1]


def test_eval_params_matches_a_planned_run():
    planned_loss = train_auto(NOISY, 500).log["test"][-1]
    run = train_auto(NOISY, 500, total_steps=None)
    assert run.log["test"][-5:].mean() > 1.3 * planned_loss

    averaged = stepadapt.eval_params(run.opt_state, run.params)
    assert compute_squared_error(averaged, *NOISY.test) < 1.1 * planned_loss


def test_restoring_the_optimizer_state_continues_the_run():
    uninterrupted, saved = train_auto(NOISY, 1000), train_auto(NOISY, 900, total_steps=1000)
    log = train_auto(NOISY, 100, total_steps=1000, params=saved.params, first_step=900).log
    assert log["steps"][-1] == 100
    assert log["test"].mean() > 1.1 * uninterrupted.log["test"][-2:].mean()

    restored = train_auto(NOISY, 100, total_steps=1000, **resume(saved, 900))
    chex.assert_trees_all_equal(restored.params, uninterrupted.params)


def test_float32_master_weights_keep_the_updates_that_bfloat16_rounds_away():
    def compute_loss(params, x, y):
        return compute_squared_error(optax.tree.cast(params, jnp.bfloat16), x, y)

    fine_tune = functools.partial(stepadapt.auto, 500, boldness=0.2, pretrained=True)
    rounded, master = (
        train(
            fine_tune, EXACT, 500, params=optax.tree.cast(create_mlp(), dtype), loss=compute_loss
        ).log
        for dtype in (jnp.bfloat16, jnp.float32)
    )
    assert master["test"][-1] < 0.5 * rounded["test"][-1]


def test_a_mask_keeps_an_explicit_weight_decay_from_a_constant():
    params = create_mlp() | {"constant": np.ones(3, np.float32)}
    arguments = {"params": params, "total_steps": 50, "weight_decay": 0.1}
    assert (train(stepadapt.auto, EXACT, 50, **arguments).params["constant"] < 0.99).all()

    masked = functools.partial(stepadapt.auto, mask={key: key != "constant" for key in params})
    assert (train(masked, EXACT, 50, **arguments).params["constant"] == 1).all()


def test_a_loss_on_logits_removes_the_skipped_steps_and_the_nan_parameters():
    def compute_unstable_loss(params, x, y):
        probability = jax.nn.sigmoid(predict(params, x))
        return -jnp.mean((y > 0) * jnp.log(probability) + (y <= 0) * jnp.log(1 - probability))

    def compute_stable_loss(params, x, y):
        return optax.sigmoid_binary_cross_entropy(predict(params, x), y > 0).mean()

    broken = train_auto(EXACT, 1500, loss=compute_unstable_loss)
    assert broken.log["skipped"][0] == 0
    assert broken.log["skipped"][-1] > 20
    assert all(jnp.isnan(x).all() for x in broken.params.values())

    fixed = train_auto(EXACT, 1500, loss=compute_stable_loss).log
    assert fixed["skipped"][-1] == 0
    assert fixed["train"][-1] < 0.1


def test_adam_as_the_direction_removes_the_matrix_products():
    params = create_mlp(input_size=256)
    x, y = np.zeros((4, 256), np.float32), np.zeros(4, np.float32)

    def count_flops(tx):
        def compute_update(params, opt_state, x, y):
            return tx.update(jax.grad(compute_squared_error)(params, x, y), opt_state, params)

        lowered = jax.jit(compute_update).lower(params, jax.eval_shape(tx.init, params), x, y)
        return lowered.compile().cost_analysis()["flops"]

    muon_flops = count_flops(stepadapt.auto(100))
    assert muon_flops > 5 * count_flops(optax.adam(1e-3))
    assert count_flops(stepadapt.auto(100, optax.adam(1.0))) < 0.5 * muon_flops


def expect_documented_error(message, error_type=ValueError):
    """`message` must be on the page, where `...` stands for any text."""
    assert message in (ROOT / "docs" / "troubleshooting.md").read_text(encoding="utf-8")
    return pytest.raises(error_type, match=".*".join(map(re.escape, message.split("..."))))


def test_upgrade_restores_the_checkpoint_of_an_earlier_release():
    content = (ROOT / "tests" / "fixtures" / "states-2" / "auto.msgpack").read_bytes()
    params = problems.start()
    target = {"params": params, "state": init_optimizer(stepadapt.auto, {}, params)}
    with expect_documented_error("The field names of the state dict and the named tuple do not"):
        serialization.from_bytes(target, content)

    restored = stepadapt.upgrade(serialization.msgpack_restore(content), target)
    assert stepadapt.diagnostics(restored["state"])["steps"] > 0


def test_eval_params_needs_the_tree_that_init_got():
    variables = {"params": create_mlp()}
    opt_state = init_optimizer(stepadapt.auto, {}, variables)
    with expect_documented_error("The optimizer averages ... which params lacks"):
        stepadapt.eval_params(opt_state, variables["params"])

    chex.assert_trees_all_equal(stepadapt.eval_params(opt_state, variables), variables)


@pytest.mark.parametrize("tx", [stepadapt.auto(weight_decay=0.1), optax.adam(1e-3)])
def test_observe_validation_needs_an_adaptive_weight_decay(tx):
    def observe_validation(tx, params):
        return stepadapt.observe_validation(tx.init(params), params, params)

    with expect_documented_error("No weight decay in this ... is adaptive"):
        jax.eval_shape(functools.partial(observe_validation, tx), create_mlp())

    assert jax.eval_shape(functools.partial(observe_validation, stepadapt.auto()), create_mlp())


def test_upgrade_converts_the_state_of_an_explicit_weight_decay():
    explicit = train(stepadapt.auto, EXACT, 50, total_steps=100, weight_decay=0.1)
    with expect_documented_error("The state was created with a `weight_decay`"):
        train_auto(EXACT, 50, total_steps=100, **resume(explicit, 50))

    same = train(
        stepadapt.auto, EXACT, 50, total_steps=100, weight_decay=0.1, **resume(explicit, 50)
    )
    target = init_optimizer(stepadapt.auto, {}, explicit.params)
    converted = explicit._replace(opt_state=stepadapt.upgrade(explicit.opt_state, target))
    for run in (same, train_auto(EXACT, 50, total_steps=100, **resume(converted, 50))):
        assert run.log["steps"][-1] == 100
        assert run.log["test"][-1] < explicit.log["test"][-1]


def test_adapt_passes_the_gradient_that_a_chain_lacks():
    def create_optimizer(combine):
        return lambda: combine(optax.adam(1.0), stepadapt.scale_by_hypergradient())

    with expect_documented_error("This step-size rule needs `grad=`", TypeError):
        train(create_optimizer(optax.chain), EXACT, 200)

    assert train(create_optimizer(stepadapt.adapt), EXACT, 200).log["test"][-1] < 0.1


each_published_rule = pytest.mark.parametrize(
    "create_optimizer", [stepadapt.hd_momentum, stepadapt.pq_momentum]
)


@each_published_rule
def test_auto_keeps_learning_where_a_one_step_rule_levels_off(create_optimizer):
    dataset = create_dataset(compute_linear_target, noise=0.1)
    log = train(create_optimizer, dataset, 1500).log
    assert log["step_size"][-5:].mean() < 0.3 * log["step_size"].max()
    assert log["test"][-1] > 0.7 * log["test"][14]

    assert train_auto(dataset, 1500).log["test"][-1] < 0.5 * log["test"][-1]


@each_published_rule
def test_the_default_beta_suits_every_loss_scale(create_optimizer):
    def compute_final_loss(loss_scale, **settings):
        # Scaling the gradients is scaling the loss, and needs no new compilation.
        run = train(create_scaled_optimizer, EXACT, 300, loss_scale=loss_scale, **settings)
        return run.log["test"][-1]

    def create_scaled_optimizer(loss_scale, **settings):
        return optax.chain(optax.scale(loss_scale), create_optimizer(**settings))

    thesis = {"init_step_size": 1e-3, "beta": 1e-3}
    assert compute_final_loss(1.0, **thesis) < 0.1
    assert compute_final_loss(1e-3, **thesis) > 1
    assert not compute_final_loss(1e3, **thesis) < 1  # it may be NaN

    assert all(compute_final_loss(loss_scale) < 0.1 for loss_scale in (1e-3, 1.0, 1e3))


def test_pq_holds_its_step_size_below_half_of_the_schedule_peak():
    schedule = optax.linear_schedule(1.0, 0.0, 400)
    log = train(functools.partial(stepadapt.pq_momentum, schedule=schedule), EXACT, 400).log
    assert log["held"][3] < 10
    assert (np.diff(log["held"][4:]) == LOG_INTERVAL).all()
    assert (np.diff(log["test"][4:]) < 0).all()
