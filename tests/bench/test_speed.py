import operator
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from stepadapt.bench import cli, speed
from stepadapt.bench.speed import accelerator, models, steps, updates

# Runs the command as if these were not installed.
WITHOUT_EXTRAS = """
import sys
absent = "chex equinox flax.nnx gymnax loky pooch psutil safetensors tokenizers tqdm"
sys.modules.update(dict.fromkeys(absent.split()))
from stepadapt.__main__ import main
sys.exit(main())
"""


def read_tables(output_directory):
    """Each table's rows by their first cell, without the header."""
    sections = (output_directory / "speed.md").read_text(encoding="utf-8").split("## ")[1:]
    tables = [[line.split("|")[1:-1] for line in text.splitlines()[4:]] for text in sections]
    return [{row[0].strip(): [x.strip() for x in row[1:]] for row in t if row} for t in tables]


def test_every_usual_part_runs_and_is_saved(tmp_path, capsys, nnx, monkeypatch):
    monkeypatch.setitem(updates.SUBJECTS, "auto", updates.SUBJECTS["hd"])  # it compiles faster
    assert cli.main(f"speed --quick --sizes 1e4 --optimizers pq --out {tmp_path}".split()) == 0
    update, compiling, step, surroundings = read_tables(tmp_path)
    for row in (
        update["pq"],
        compiling["pq"],
        step["32 tokens, NNX"],
        surroundings["import stepadapt"],
    ):
        assert float(row[0]) > 0
    assert "peak memory" in capsys.readouterr().out


def test_a_models_table_counts_memory_in_copies_and_has_a_share_for_each_batch():
    [(title, table)] = speed.tables(["updates"], ["tiny"], dtypes=["bfloat16"], optimizers=["adam"])
    row = dict(zip(table.header, table.rows[0], strict=True))
    assert "bfloat16 parameters" in title
    assert row["state"] == "2.0"
    assert 4 <= float(row["peak memory"]) < 8  # with the parameters and the gradient
    assert 0 < float(row["share at 512 tokens"].rstrip("%")) < 100


def test_steps_are_timed_without_nnx_where_it_does_not_import(monkeypatch):
    monkeypatch.setitem(sys.modules, "flax.nnx", None)
    monkeypatch.setitem(updates.SUBJECTS, "auto", updates.SUBJECTS["sgd"])  # it compiles faster
    assert [row[0] for row in steps.tabulate_steps("tiny").rows] == [
        "NNX does not import with this JAX: install the nnx extra",
        "512 tokens, Optax",
        "32 tokens, Optax",
        "32 tokens, TrainState",
    ]


@pytest.mark.several_devices
def test_auto_needs_a_few_shards_where_optaxs_muon_gathers_the_matrix():
    [(_, table)] = speed.tables(["shards"], quick=True)
    muon, *ours = map(float, table.rows[0][1:])
    assert len(ours) == 3
    assert 1 < min(ours) <= max(ours) <= 6 < 8 < muon


def test_too_few_devices_raise_before_any_work(monkeypatch):
    monkeypatch.setattr(jax, "devices", lambda: [None])
    with pytest.raises(ValueError, match="JAX_NUM_CPU_DEVICES=8"):
        next(speed.tables(["updates", "shards"]))


def test_the_command_does_not_import_nnx():
    program = "import sys, stepadapt.bench.cli; print('flax.nnx' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "False\n"


@pytest.mark.slow
def test_the_accelerator_part_needs_no_download_and_few_packages(tmp_path):
    arguments = ["speed", "--parts", "accelerator", "--out", tmp_path, "--data", tmp_path / "none"]
    subprocess.run([sys.executable, "-c", WITHOUT_EXTRAS, *arguments], check=True)
    agreement, costs, few_epochs, many_epochs = read_tables(tmp_path)
    verdict = "no accelerator" if jax.default_backend() == "cpu" else "agrees"
    verdicts = {name: row[-1] for name, row in agreement.items()}
    assert verdicts == dict.fromkeys(accelerator.CHECKED, verdict)
    assert list(costs) == list(accelerator.TIMED)
    assert all(float(cell) > 0 for row in costs.values() for cell in row[:-1])
    assert list(few_epochs) == ["auto", "adamw", "muon"]
    assert list(many_epochs) == ["auto", "auto-validation", "adamw", "muon"]
    assert all(float(row[2]) < 0.8 * np.log(256) for row in few_epochs.values())
    assert float(many_epochs["auto"][1]) < float(many_epochs["auto"][2])  # it overfits
    assert not (tmp_path / "none").exists()


@pytest.mark.several_devices
@pytest.mark.parametrize(("mantissa_bits", "verdict"), [(10, "agrees"), (1, "DIFFERS")])
def test_the_verdict_depends_on_the_devices_matmul_precision(mantissa_bits, verdict, monkeypatch):
    compute_displacement, rounding_device = accelerator.compute_displacement, jax.devices()[1]

    def multiply_rounded(a, b, precision=None):
        return operator.matmul(*(jax.lax.reduce_precision(x, 8, mantissa_bits) for x in (a, b)))

    def simulate_device(name, start, device):
        with monkeypatch.context() as patch:
            if device == rounding_device:
                patch.setattr(jnp, "matmul", multiply_rounded)
            jax.clear_caches()
            return compute_displacement(name, start, device)

    monkeypatch.setattr(accelerator, "compute_displacement", simulate_device)
    [row] = accelerator.compare_with_cpu(
        accelerator.SMALL, ["auto-direction"], rounding_device
    ).rows
    assert row[-1] == verdict
    assert float(row[1]) != 0


def test_kernels_and_bytes_are_counted_for_a_known_update():
    params = {"a": np.ones(1000, np.float32), "b": np.ones(3000, np.float32)}
    cost = updates.measure_updates(["sgd"], params)["sgd"]
    assert cost.kernel_count == 2
    assert cost.accessed_bytes == pytest.approx(3 * updates.count_bytes(params), rel=0.01)


def test_the_tree_of_many_shapes():
    shapes = [
        x.shape for x in jax.tree.leaves(jax.eval_shape(lambda: models.create_dense_layers(20)))
    ]
    assert (len(shapes), len(set(shapes))) == (80, 40)


def test_strips_change_the_loss_and_a_longer_run_lowers_it():
    [(_, table)] = speed.tables(["strips"], quick=True)
    loss = {(int(row[0]), int(row[1])): float(row[3]) for row in table.rows}
    assert loss[4, 60] < loss[4, 42] < 0.8 * np.log(256)
    assert loss[4, 60] != loss[12, 60] < loss[12, 42]


def test_the_full_size_has_100_million_parameters_and_a_batch_that_fits():
    size = accelerator.FULL
    task = models.create_language_task(size.timed_model, size.training.length, size.max_tokens)
    params, _ = jax.eval_shape(task.init, task.data, jax.random.key(0))
    assert sum(x.size for x in jax.tree.leaves(params)) == pytest.approx(1e8, rel=0.05)
    assert [accelerator.fit_token_count(size, 1e9 * gb) for gb in (60, 11, 2)] == [8192, 4096, 256]


@pytest.mark.parametrize(("content", "message"), [(None, "Cannot read"), (b"few", "has 3 bytes")])
def test_a_bad_text_raises_before_any_work(content, message, tmp_path):
    if content:
        (tmp_path / "text").write_bytes(content)
    with pytest.raises(ValueError, match=message):
        next(speed.tables(["updates", "accelerator"], text=str(tmp_path / "text")))
