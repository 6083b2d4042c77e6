"""Saving and resuming. `python -m tests.contract.test_checkpoints` writes missing fixtures."""

import functools
import pickle
import subprocess
import sys
from pathlib import Path

import chex
import flax.serialization
import jax
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest

import stepadapt
from tests import problems
from tests.contract import sharded, table
from tests.rules.own import scale_by_leaf_signs

FIXTURES = Path(__file__).parent.parent / "fixtures"
CURRENT = FIXTURES / "states-3"
EARLIER = [(v, path.stem) for v in (1, 2) for path in sorted(FIXTURES.glob(f"states-{v}/*"))]
SAVED_AT, RESUMED_FOR = 25, 10


@functools.cache
def compile_trainer(name):
    tx = table.make(name)
    step = jax.jit(lambda p, s, t: problems.step(tx, p, s, lambda p: problems.regression(p, t)))

    def advance(saved, first, steps):
        params, state = saved["params"], saved["state"]
        for t in range(first, first + steps):
            params, state = step(params, state, t)
        return {"params": params, "state": state}

    return advance


def create_checkpoint(tx):
    return {"params": problems.start(), "state": tx.init(problems.start())}


@table.each
def test_resuming_equals_the_unbroken_run(name, tmp_path):
    tx = table.make(name)
    advance = compile_trainer(name)
    saved = advance(create_checkpoint(tx), 0, SAVED_AT)
    unbroken = advance(saved, SAVED_AT, RESUMED_FOR)
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "checkpoint", saved)
        checkpointer.wait_until_finished()
        from_orbax = checkpointer.restore(tmp_path / "checkpoint", create_checkpoint(tx))
        untyped = checkpointer.restore(tmp_path / "checkpoint")
    chex.assert_trees_all_equal(stepadapt.upgrade(untyped, create_checkpoint(tx)), saved)
    from_flax = flax.serialization.from_bytes(
        create_checkpoint(tx), flax.serialization.to_bytes(saved)
    )
    for restored in (from_orbax, from_flax, pickle.loads(pickle.dumps(saved))):
        chex.assert_trees_all_equal(advance(restored, SAVED_AT, RESUMED_FOR), unbroken)


def assert_training_resumes(name, restored):
    chex.assert_trees_all_equal_shapes_and_dtypes(restored, create_checkpoint(table.make(name)))
    resumed = compile_trainer(name)(restored, SAVED_AT, table.STEPS - SAVED_AT)
    assert stepadapt.diagnostics(resumed["state"])["steps"] == table.STEPS
    assert problems.regression(resumed["params"], np.int32(0)) < problems.SOLVED


def load_fixture(version, name):
    content = (FIXTURES / f"states-{version}/{name}.msgpack").read_bytes()
    return flax.serialization.msgpack_restore(content)


@table.each
def test_the_current_format_restores_completely_and_resumes(name):
    saved = load_fixture(3, name)
    restored = flax.serialization.from_state_dict(create_checkpoint(table.make(name)), saved)
    chex.assert_trees_all_equal(flax.serialization.to_state_dict(restored), saved)
    assert_training_resumes(name, restored)


@pytest.mark.parametrize(
    ("version", "name"),
    [pytest.param(*case, marks=pytest.mark.xdist_group(case[1])) for case in EARLIER],
)
def test_an_earlier_format_upgrades_completely_and_resumes(version, name):
    tx, saved = table.make(name), load_fixture(version, name)
    restored = stepadapt.upgrade(saved, create_checkpoint(tx))
    old, log = saved["state"]["rule_state"], stepadapt.diagnostics(restored["state"])
    counters = old.get("ledger", old)
    assert (log["alpha"], log["step_size"]) == (old["alpha"], counters["applied"])
    assert (log["steps"], log["held"]) == (SAVED_AT, counters["held"])

    # Every array is kept, and from format 2 every scalar of the formula too.
    kept = {np.asarray(x).tobytes() for x in jax.tree.leaves(restored)}
    old.pop("leaf_alphas", None)  # now stored relative to `alpha`
    is_horizon = "horizon" in name or name == "auto"
    if is_horizon:  # whose formula has changed: only the parameter-shaped arrays still apply
        shapes = {x.shape for x in jax.tree.leaves(saved["params"])}
        assert all(x.tobytes() in kept for x in jax.tree.leaves(saved) if x.shape in shapes)
    else:
        assert all(x.tobytes() in kept for x in jax.tree.leaves(saved) if x.ndim)
        assert all(x.tobytes() in kept for x in jax.tree.leaves(old.get("inner")))

    # The next step is the one that the uninterrupted run takes.
    advance = compile_trainer(name)
    following = float(stepadapt.step_size(advance(restored, SAVED_AT, 1)["state"]))
    if is_horizon:
        assert following == pytest.approx(float(log["step_size"]), rel=0.35)
    elif name == "users_own":  # saved under other constants; a step changes it by under 4%
        assert following == pytest.approx(float(log["step_size"]), rel=0.04)
    elif name.startswith("expected_descent"):  # saved without the floor, which then warms up
        log = problems.train(table.make(name, floor=False), problems.start(), SAVED_AT + 1)[2]
        assert following == pytest.approx(float(log["step_size"][-1]), rel=0.01)
    else:
        unbroken = advance(create_checkpoint(tx), 0, SAVED_AT + 1)["state"]
        assert following == pytest.approx(float(stepadapt.step_size(unbroken)), rel=0.01)
    assert_training_resumes(name, restored)


@pytest.mark.parametrize("version", [1, 2])
def test_an_average_that_was_not_saved_starts_at_the_parameters(version):
    tx = stepadapt.auto()
    restored = stepadapt.upgrade(load_fixture(version, "auto"), create_checkpoint(tx))
    params = restored["params"]
    state = jax.jit(tx.update)(params, restored["state"], params)[1]
    chex.assert_trees_all_equal(state.rule_state.average.mean, params)


@pytest.mark.parametrize(("before", "after"), [(0.1, None), (None, 0.1)])
def test_upgrade_adds_and_removes_the_adaptive_weight_decay(before, after):
    source, target = (stepadapt.auto(100, weight_decay=x) for x in (before, after))
    params, state, log = problems.train(source, problems.start(), SAVED_AT)
    if after is None:
        with pytest.raises(ValueError, match=r"convert it with stepadapt\.upgrade"):
            jax.eval_shape(target.update, params, state, params)
    state = stepadapt.upgrade(state, target.init(params))
    resumed = problems.train(target, params, 1, state=state, first=SAVED_AT)[2]
    assert resumed["steps"][0] == SAVED_AT + 1
    assert resumed["step_size"][0] == pytest.approx(float(log["step_size"][-1]), rel=0.35)
    assert (resumed["own_decay"][0] > 0) == (after is None)


def test_a_state_restores_with_and_without_total_steps():
    planned, unbounded = stepadapt.auto(1000), stepadapt.auto()
    results = []
    for source, target in ((planned, unbounded), (unbounded, planned)):
        params, state, _ = problems.train(source, problems.start(), SAVED_AT)
        state = flax.serialization.from_bytes(
            target.init(params), flax.serialization.to_bytes(state)
        )
        params, state, _ = problems.train(target, params, 1, state=state, first=SAVED_AT)
        results.append((params, state, stepadapt.eval_params(state, params)))
    (params, _, averaged), (planned_params, planned_state, unaveraged) = results
    chex.assert_trees_all_equal(unaveraged, planned_params)
    assert abs(averaged["w"] - params["w"]).max() > 0.01
    expected = planned_state.rule_state.average.mean["w"]
    expected += 5 / (SAVED_AT + 6) * (params["w"] - expected)
    np.testing.assert_allclose(averaged["w"], expected, atol=1e-3)


def save_with_orbax(directory, tree):
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(directory, tree)


@table.each_driver
@pytest.mark.parametrize("version", [1, 2])
def test_an_earlier_format_upgrades_from_orbax_and_fails_without(name, version, tmp_path):
    tx, saved = table.make(name), load_fixture(version, name)
    with pytest.raises(ValueError, match="field names"):
        flax.serialization.from_state_dict(create_checkpoint(tx), saved)
    save_with_orbax(tmp_path / "old", saved)
    with ocp.StandardCheckpointer() as checkpointer:
        with pytest.raises(ValueError, match="do not match"):
            checkpointer.restore(tmp_path / "old", create_checkpoint(tx))
        untyped = checkpointer.restore(tmp_path / "old")
    chex.assert_trees_all_equal(
        *(stepadapt.upgrade(x, create_checkpoint(tx)) for x in (untyped, saved))
    )


def test_a_bare_rule_upgrades_with_its_skip_counts():
    saved = load_fixture(2, "hypergradient")["state"]["rule_state"]
    saved["skips"] = {"skipped": np.int32(3), "skipped_in_a_row": np.int32(0)}
    restored = stepadapt.upgrade(saved, table.factory("hypergradient")().init(problems.start()))
    assert stepadapt.diagnostics(restored)["skipped"] == 3


@table.each_driver
def test_an_nnx_pure_dict_is_returned_unchanged(name, nnx):
    model = nnx.Linear(8, 4, rngs=nnx.Rngs(0))
    optimizer, other = (nnx.Optimizer(model, table.make(name), wrt=nnx.Param) for _ in range(2))
    nnx.jit(lambda model, optimizer: optimizer.update(model, nnx.state(model)))(model, optimizer)
    saved = nnx.to_pure_dict(nnx.state(optimizer))
    for like in (nnx.state(other), nnx.to_pure_dict(nnx.state(other))):
        restored = stepadapt.upgrade(saved, like)
        chex.assert_trees_all_equal(jax.tree.leaves(restored), jax.tree.leaves(saved))


def test_orbax_saves_a_state_with_an_unused_partition_label(tmp_path):
    parts = {"used": optax.sgd(0.1), "auto": stepadapt.auto()}
    parts["own"] = stepadapt.adapt(optax.sgd(1.0), scale_by_leaf_signs())
    tx, params = optax.partition(parts, {"w": "used", "b": "used"}), problems.start()
    state = jax.jit(tx.update)(params, tx.init(params), params)[1]
    save_with_orbax(tmp_path / "checkpoint", state)
    with ocp.StandardCheckpointer() as checkpointer:
        restored = checkpointer.restore(tmp_path / "checkpoint", tx.init(params))
    chex.assert_trees_all_equal(restored, state)


RESTORE_ON_ONE_DEVICE = """
import sys, jax, numpy as np, orbax.checkpoint as ocp, stepadapt
with ocp.PyTreeCheckpointer() as checkpointer:
    tree = checkpointer.metadata(sys.argv[1]).item_metadata.tree
    arguments = jax.tree.map(lambda _: ocp.RestoreArgs(restore_type=np.ndarray), tree)
    saved = checkpointer.restore(sys.argv[1], restore_args=arguments)
like = stepadapt.pq_momentum().init({"w": np.zeros((8, 4), "float32"), "b": np.zeros(4, "float32")})
print(jax.device_count(), stepadapt.step_size(stepadapt.upgrade(saved, like)))
"""


@pytest.mark.several_devices
def test_the_orbax_recipe_restores_on_another_number_of_devices(tmp_path):
    state = stepadapt.pq_momentum(0.25).init(problems.start())
    state = sharded.place(state, sharded.state_specs(state), sharded.mesh())
    save_with_orbax(tmp_path / "checkpoint", state)
    command = [sys.executable, "-c", RESTORE_ON_ONE_DEVICE, tmp_path / "checkpoint"]
    assert subprocess.check_output(command, text=True).split() == ["1", "0.25"]


@pytest.mark.parametrize(
    ("saved", "tx", "message"),
    [
        ("auto", stepadapt.pq_momentum(), "The checkpoint (has|lacks) 'state/direction_state"),
        ("proximal_quadratic", table.make("hypergradient"), "has 'state/rule_state/g_old/b'"),
        ("hypergradient", table.make("barzilai_borwein"), "(has|lacks) 'state/rule_state/"),
        ("hypergradient", table.make("expected_descent"), "(has|lacks) 'state/rule_state/"),
        ("auto", optax.adam(1.0), "Build `like` with the optimizer"),
    ],
)
@pytest.mark.parametrize("version", [1, 2, 3])
def test_upgrading_into_another_optimizer_is_refused(version, saved, tx, message):
    with pytest.raises(ValueError, match=message):
        stepadapt.upgrade(load_fixture(version, saved), create_checkpoint(tx))


def test_upgrading_into_other_shapes_is_refused():
    like = stepadapt.pq_momentum().init(problems.start() | {"b": np.zeros(5, np.float32)})
    with pytest.raises(ValueError, match=r"has shape \(4,\), and this optimizer's has \(5,\)"):
        stepadapt.upgrade(load_fixture(1, "pq_momentum")["state"], like)


if __name__ == "__main__":
    CURRENT.mkdir(exist_ok=True)
    for name in [*table.RULES, *table.READY_MADE]:
        if not (path := CURRENT / f"{name}.msgpack").exists():
            saved = compile_trainer(name)(create_checkpoint(table.make(name)), 0, SAVED_AT)
            path.write_bytes(flax.serialization.to_bytes(saved))
