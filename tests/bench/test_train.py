import jax.numpy as jnp
import optax
import pytest

import stepadapt
from stepadapt import bench
from stepadapt.bench import peers, train
from stepadapt.bench.scoring import weights
from stepadapt.bench.train import SHARES, Trainer


def falling(**options):
    """Its gradient is 3 throughout, and `aux` is the last progress that its loss was told."""
    return bench.Task(
        "falling",
        lambda data, key: (jnp.zeros(()), jnp.zeros(())),
        lambda x, aux, data, key: (3 * x, data.get("progress", aux)),
        lambda x, aux, data: {"loss": x, "progress": aux},
        data={},
        **options,
    )


def test_one_run_is_read_on_the_way_and_the_task_is_told_its_progress():
    trainer = Trainer(falling(reads_progress=True), optax.sgd, shares=SHARES)
    run = trainer.run(0, 100, learning_rate=1.0)
    stops = [run.at(share) for share in SHARES]
    assert [stop.steps for stop in stops] == [13, 25, 50, 100]
    assert [stop.loss for stop in stops] == [-39, -75, -150, -300]
    assert [stop.metrics["progress"] for stop in stops] == pytest.approx([0.12, 0.24, 0.49, 0.99])
    with pytest.raises(ValueError, match="not read after 75 steps"):
        run.at(0.75)


def test_gradients_are_clipped_before_the_optimizer():
    assert Trainer(falling(), lambda: optax.sgd(1.0), clip=0.5).run(0, 10).loss == -5


def test_a_run_that_blows_up_keeps_its_earlier_stops():
    def tx():
        return optax.sgd(lambda step: jnp.where(step < 30, 1.0, jnp.nan))

    run = Trainer(falling(), tx, shares=SHARES).run(0, 100)
    assert [run.at(share).diverged for share in SHARES] == [False, False, True, True]
    assert run.measure("held_out") == float("inf")


def test_a_change_to_the_scored_weights_is_another_run(monkeypatch):
    task = falling()
    before = Trainer(task, lambda: optax.sgd(1.0)).key(0, 10)
    monkeypatch.setattr(weights, "get_eval_params", lambda state, params: params / 2)
    trainer = Trainer(task, lambda: optax.sgd(1.0))
    assert trainer.key(0, 10) != before
    assert trainer.run(0, 10).loss == -15


def test_validation_gradients_are_taken_every_ten_steps_at_the_evaluated_weights(monkeypatch):
    def observe_validation(state, grads, params):
        return {"count": state["count"] + 1, "grads": grads, "params": params}

    monkeypatch.setattr(stepadapt, "observe_validation", observe_validation, raising=False)
    monkeypatch.setattr(stepadapt, "eval_params", lambda state, params: params / 2)
    tx = optax.GradientTransformation(
        lambda x: {"count": 0, "grads": x, "params": x}, lambda grads, state, _: (-grads, state)
    )
    task = falling(
        reads_progress=True, validation_batch_loss=lambda x, aux, data, key: data["progress"] * x**2
    )
    _, params, _, state = Trainer(task, lambda: tx, observes_validation=True).train(0, 25)
    assert params == -75
    assert state == pytest.approx({"count": 2, "grads": 19 / 25 * 2 * -30, "params": -30})
    assert Trainer(task, lambda: tx).train(0, 25)[3]["count"] == 0


def test_the_length_of_a_compiled_call_does_not_change_the_run(monkeypatch):
    trainer = Trainer(bench.tasks.build("scalar"), lambda: optax.adam(0.1))
    expected = trainer.run(0, 200)
    monkeypatch.setattr(train, "_MAX_CALL_SECONDS", 1e-9)
    run = trainer.run(0, 200)
    assert (run.metrics, run.curves["loss"]) == (expected.metrics, expected.curves["loss"])


def test_prodigys_step_size_includes_its_estimate():
    run = Trainer(falling(), lambda: peers.prodigy(10, 0.0)).run(0, 10)
    assert run.curves["step_size"][0] == pytest.approx(1e-6)


def test_the_best_checkpoint_is_selected_by_the_validation_split():
    stops = [
        {"selection": selection, "held_out": held_out, "steps": steps}
        for steps, selection, held_out in [(1, float("nan"), 0), (2, 1, 5), (3, 2, 1)]
    ]
    run = bench.Run(0, 4, 1.0, {"selection": 3, "held_out": 4}, 0.0, 0.0, {}, stops)
    assert run.find_best_checkpoint()["held_out"] == 5
