import dataclasses
import subprocess
import sys

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.sparse
from flax import traverse_util
from tokenizers import Tokenizer
from tokenizers.models import WordLevel
from tokenizers.pre_tokenizers import Whitespace

from stepadapt.bench import data, tasks
from stepadapt.bench.task import Task, split_held_out_rows
from stepadapt.bench.tasks import (
    datasets,
    decoder,
    encoder,
    events,
    games,
    graph,
    large,
    parts,
    pretrained,
    worlds,
)

KEY = jax.random.key(0)
WORDS = ["to", "be", "or", "not", "the", "a", "is"]
GPT2, MINILM = decoder.GPT2(9, 32, 64, 2), encoder.BERT(9, 16, 96, 2, 32)
BERT_TINY = encoder.BERT(12, 20, 64, 1, 64)


def published(model, prefix="", transposed=False):
    """Random weights for a small model, under the names and in the layout of its publisher."""
    rng, weights = np.random.default_rng(0), {}
    shapes = jax.eval_shape(model.init, KEY, np.ones((1, 16), np.int32))["params"]
    for (layer, name), leaf in traverse_util.flatten_dict(shapes).items():
        array = rng.normal(name == "scale", 0.1, leaf.shape).astype(np.float32)
        key = f"{prefix}{layer}.{'bias' if name == 'bias' else 'weight'}"
        if layer != "head":
            weights[key] = array.T if name == "kernel" and transposed else array
    return weights


def made_up(name, split="train"):
    rng = np.random.default_rng(0)
    if name == "shakespeare":
        return "HAMLET:\n" + "\n".join(map(" ".join, rng.choice(WORDS, (128, 8))))
    if name.endswith("tokenizer"):
        tokenizer = Tokenizer(WordLevel({w: i for i, w in enumerate(["#", "?", *WORDS])}, "?"))
        tokenizer.pre_tokenizer = Whitespace()
        return tokenizer.to_str()
    if name == "distilgpt2":
        return published(GPT2, "transformer.")
    if name == "minilm":
        return published(MINILM, transposed=True)
    if name == "bert-tiny":
        return published(BERT_TINY, "bert.", transposed=True) | {"cls.bias": np.ones(9)}
    if name == "diamonds":
        return {"price": np.arange(1.0, 61), "x": rng.normal(size=60), "cut": rng.choice(WORDS, 60)}
    if name == "movielens":
        return {name: rng.integers(1, 20, 60) for name in ("userId", "movieId", "rating")}
    if name == "cora":
        edges, features = (scipy.sparse.csr_array(rng.random((30, n)) < 0.5) for n in (30, 20))
        return data.Graph(edges, features, np.arange(30, dtype=np.int32) % 3)
    if name == "resnet18":
        return {"conv1.weight": np.ones((64, 3, 7, 7), np.float32), "fc.bias": np.ones(1000)}
    shape = (123,) if name == "a9a" else (28, 28, 1) if "mnist" in name else (32, 32, 3)
    x = rng.integers(256, size=(300, *shape), dtype=np.uint8)
    return data.Labelled(x, np.arange(300, dtype=np.int32) % 10)


@pytest.fixture(scope="module", autouse=True)
def made_up_data(tmp_path_factory):
    """Stands in for every download, so that each task can be built anywhere."""

    def untrained(task, *_):
        shapes = jax.eval_shape(task.init, task.data, KEY)[0]
        return jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), shapes)

    def clear():
        for cached in (tasks.build, datasets.supervised, datasets.characters):
            cached.cache_clear()

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv(data.FOLDER_VARIABLE, str(tmp_path_factory.mktemp("data")))
        patch.setattr(data, "load", made_up)
        patch.setattr(parts, "pretrain", untrained)
        patch.setattr(decoder, "_TOKENS", dict.fromkeys(decoder._TOKENS, 64))
        clear()
        yield
    clear()


def at(task, progress):
    return {**task.data, "progress": jnp.float32(progress)} if task.reads_progress else task.data


@pytest.mark.parametrize("name", [*tasks.SPECS, *(f"variation-{seed}" for seed in range(100, 122))])
def test_every_task_has_a_scalar_loss_with_gradients_and_a_held_out_measure(name):
    if tasks.needs_gymnax(name):
        pytest.importorskip("gymnax")
    task = tasks.build(name)
    params, aux = jax.eval_shape(task.init, task.data, KEY)
    step = jax.value_and_grad(task.loss, has_aux=True)
    (loss, new_aux), grads = jax.eval_shape(step, params, aux, at(task, 0.5), KEY)
    metrics = jax.eval_shape(task.evaluate, params, aux, task.data)
    assert {
        x.shape for x in (loss, metrics["loss"], metrics["held_out"], metrics["selection"])
    } == {()}
    before, after = (
        jax.tree.map(lambda x: (x.shape, x.dtype), tree)
        for tree in ((params, aux), (grads, new_aux))
    )
    assert after == before
    assert (task.validation_batch_loss is not None) == (
        tasks.spec(name).measure.startswith("held-out")
    )
    if task.validation_batch_loss:
        assert (
            jax.eval_shape(task.validation_batch_loss, params, aux, at(task, 0.5), KEY).shape == ()
        )


@pytest.mark.parametrize(
    ("name", "count"), [("2c2d-mnist", 3_274_634), ("3c3d-cifar10", 895_210), ("scalar", 1)]
)
def test_parameter_counts(name, count):
    task = tasks.build(name)
    params, _ = jax.eval_shape(task.init, task.data, KEY)
    assert sum(leaf.size for leaf in jax.tree.leaves(params)) == count


def test_every_small_task_is_a_development_task():
    by_workload = [tasks.expand(workload) for workload in tasks.WORKLOADS]
    assert min(map(len, by_workload)) >= 4
    assert [name for names in by_workload for name in names] == tasks.expand("small")
    assert [tasks.group(name) for name in tasks.expand("small")] == ["development"] * 45


def test_only_their_own_group_selects_the_test_tasks():
    names = tasks.expand("test")
    assert [tasks.group(name) for name in names] == ["test"] * 10
    assert not set(names) & set(tasks.expand(["small", "development", "large", *tasks.WORKLOADS]))


def test_graph_convolution_matches_the_dense_formula():
    edges = scipy.sparse.csr_array([[0, 1, 0], [1, 0, 1], [0, 0, 0]])
    x = np.arange(6, dtype=np.float32).reshape(3, 2)
    adjacency, degrees = np.array([[1, 1, 0], [1, 1, 1], [0, 1, 1]]), np.array([2, 3, 2])
    expected = adjacency / np.sqrt(np.outer(degrees, degrees)) @ x
    actual = graph.multiply_sparse(graph.normalize_adjacency(edges), jnp.asarray(x))
    np.testing.assert_allclose(actual, expected, rtol=1e-6)


def test_trimming_the_embedding_tables_keeps_the_pretrained_models_loss():
    (model, weights), task = encoder._load("bert-tiny"), tasks.build("bert-fine-tune")
    params, aux = jax.jit(task.init)(task.data, KEY)
    assert params["embeddings.word_embeddings"]["embedding"].shape == (1 + len(WORDS), 64)
    (tokens, speakers), _ = datasets.split(*encoder._lines())
    logits = jax.jit(model.apply)({"params": weights | {"head": params["head"]}}, tokens)
    expected = float(parts.cross_entropy(logits, speakers).mean())
    assert jax.jit(task.evaluate)(params, aux, task.data)["loss"] == pytest.approx(expected, 1e-5)


def test_scored_training_rows_does_not_limit_the_validation_rows():
    rows = np.zeros((8, 1), np.float32), np.arange(8, dtype=np.float32)
    task = Task.from_flax(
        nn.Dense(1), lambda _, y: y, rows, validation=rows, scored_training_rows=2
    )
    metrics = task.evaluate(*task.init(task.data, KEY), task.data)
    assert (metrics["loss"], metrics["validation_loss"]) == (2, 3.5)


def test_variations_are_distinct_and_reproducible():
    variations = [tasks.variation(seed) for seed in range(500)]
    assert len(set(map(str, variations))) > 400
    assert variations[7] == tasks.variation(7)
    assert not any(tasks.needs_gymnax(f"variation-{seed}") for seed in range(50))


@pytest.mark.parametrize("count", ["1000000000", "9" * 400])
def test_an_absurd_number_of_variations_is_refused(count):
    with pytest.raises(ValueError, match="variations-N must be at most 10,000"):
        tasks.expand(f"variations-{count}")
    assert tasks.expand("variations-2") == ["variation-0", "variation-1"]


def test_default_adam_reads_as_what_a_user_types():
    assert str(tasks.spec("digits").default_adam) == "Adam at 0.001"
    assert str(tasks.spec("gan-ring").default_adam) == "Adam at 0.0002, b1=0.5"
    assert (
        str(tasks.spec("gpt2-lora").default_adam)
        == "AdamW at 0.0002, linear decay, weight_decay=0.01"
    )


def test_nnx_is_not_imported_for_a_linen_model():
    program = (
        "import sys; sys.modules['flax.nnx'] = None\n"
        "from stepadapt.bench import tasks; print(tasks.build('digits').steps)"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == "400"


@pytest.mark.parametrize("rows", [2, 5, 12])
def test_the_validation_rows_are_shared_out_and_scored_without_the_penalty(rows):
    x, y = np.zeros((rows, 1), np.float32), 2.0 ** np.arange(rows, dtype=np.float32)
    task = Task.from_flax(
        nn.Dense(1), lambda _, y: y, (x, y), validation=(x, y), penalty=lambda params: 100.0
    )
    metrics = task.evaluate(*task.init(task.data, KEY), task.data)
    # Each row is one bit of its half's sum.
    first = round(float(metrics["held_out"]) * (rows - rows // 2))
    second = round(float(metrics["selection"]) * (rows // 2))
    assert (first & second, first | second) == (0, 2**rows - 1)
    assert metrics["validation_loss"] == pytest.approx(y.mean() + 100)


def test_validation_batches_are_of_the_validation_split_in_evaluation_mode():
    x, y = np.ones((12, 1), np.float32), 2.0 ** np.arange(12, dtype=np.float32)
    task = Task.from_flax(
        parts.MLP([16, 1], dropout=0.5),
        lambda outputs, y: y + outputs[:, 0],
        (x, y),
        validation=(x, y),
        penalty=lambda params: 100.0,
    )
    start = task.init(task.data, KEY)
    expected = float(task.evaluate(*start, task.data)["selection"])
    assert task.validation_batch_loss(*start, task.data, KEY) == pytest.approx(expected, rel=1e-6)
    one_row = Task.from_flax(nn.Dense(1), optax.l2_loss, (x, x), validation=(x[:1], x[:1]))
    assert one_row.validation_batch_loss is None


def test_validation_batches_have_no_later_class_and_no_test_row():
    data = tasks.build("late-classes").data
    (early_images, early_labels), rows = data["before"]["validation"], data["after"]["validation"]
    assert set(early_labels.tolist()) == set(range(5))
    test_images = np.asarray(rows[0])[split_held_out_rows(rows)[0]]
    assert not {x.tobytes() for x in test_images} & {x.tobytes() for x in np.asarray(early_images)}


def test_the_fast_pooling_is_flaxs():
    x = np.random.default_rng(0).uniform(size=(2, 12, 7, 3)).astype(np.float32)
    expected = nn.max_pool(x, (3, 3), (2, 2), "SAME")
    np.testing.assert_array_equal(large._overlapping_max_pool(x), expected)


@pytest.mark.parametrize(("side", "stride", "padding"), [(5, 3, 0), (3, 1, 1)])
def test_the_convolution_by_patches_is_flaxs(side, stride, padding):
    x = np.random.default_rng(0).normal(size=(2, 14, 11, 3)).astype(np.float32)
    found, weights = parts.Conv(4, side, stride, padding).init_with_output(KEY, x)
    expected = nn.Conv(4, (side, side), stride, padding, use_bias=False).apply(weights, x)
    np.testing.assert_allclose(found, expected, atol=1e-5)


def test_events_come_at_their_share_of_the_run():
    def linear(slope):
        task = parts.sampled(
            lambda key: {"a": 1.0, "b": 1.0}, lambda p, *_: slope * sum(p.values()), 1
        )
        return dataclasses.replace(
            task, data={}, validation_batch_loss=lambda *args: -task.loss(*args)[0]
        )

    def gradients(task, progress):
        arguments = {"a": 1.0, "b": 1.0}, (), at(task, progress), KEY
        grads, _ = jax.grad(task.loss, has_aux=True)(*arguments)
        assert jax.grad(task.validation_batch_loss)(*arguments) == optax.tree.scale(-1, grads)
        return grads["a"], grads["b"]

    switched = events.switching(linear(2.0), linear(3.0), at=0.7)
    assert [gradients(switched, t) for t in (0.69, 0.71)] == [(2, 2), (3, 3)]
    assert switched.evaluate({"a": 1.0}, (), switched.data)["held_out"] == 3
    thawed = events.unfreezing(linear(2.0), ["a"], at=0.7)
    assert [gradients(thawed, t) for t in (0.69, 0.71)] == [(0, 2), (2, 2)]


def test_each_player_of_a_game_follows_its_own_loss():
    task = games.game(
        nn.Dense(1),
        nn.Dense(1),
        lambda critic, real, fake, key: 3 * critic(fake).mean(),
        jnp.negative,
        np.ones((40, 1)),
        batch_size=4,
    )
    params, _ = task.init(task.data, KEY)
    grads, _ = jax.grad(task.loss, has_aux=True)(params, (), task.data, KEY)
    assert grads["critic"]["params"]["bias"] == pytest.approx(3)
    slope = params["critic"]["params"]["kernel"][0]
    np.testing.assert_allclose(grads["generator"]["params"]["bias"], -slope, rtol=1e-6)


def test_the_sliced_distance_on_a_line_is_the_shift():
    x = np.random.default_rng(0).normal(size=(50, 1))
    assert games.sliced_distance(x, x[::-1] + 0.25) == pytest.approx(0.25, rel=1e-5)


def test_the_variational_task_reaches_the_true_posterior():
    task, tx = (
        tasks.spec("variational").builder(1000),
        optax.adam(optax.linear_schedule(0.02, 0, 4000)),
    )

    def step(t, carry):
        grads, _ = jax.grad(task.loss, has_aux=True)(carry[0], (), None, jax.random.fold_in(KEY, t))
        updates, state = tx.update(grads, carry[1])
        return optax.apply_updates(carry[0], updates), state

    params, _ = task.init(None, KEY)
    params, _ = jax.lax.fori_loop(0, 4000, step, (params, tx.init(params)))
    assert 0 < task.evaluate(params, (), None)["held_out"] < 0.1


def test_gymnax_episodes_count_by_their_length():
    pytest.importorskip("gymnax")
    world = worlds.World("CartPole-v1", copies=2)
    start = world.start(KEY)
    play, steps = jax.lax.scan(
        lambda play, key: world.step(play, jnp.zeros(2, int), key), start, jax.random.split(KEY, 60)
    )
    ends = (np.flatnonzero(ended) + 1 for ended in np.asarray(steps.ended).T)
    lengths = np.concatenate([np.diff(each, prepend=0) for each in ends])
    assert len(lengths) >= 10
    assert world.judge(play)["held_out"] == pytest.approx(500 - lengths @ lengths / lengths.sum())
    assert world.judge(start)["held_out"] == 500


def test_missing_gymnax_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "gymnax", None)
    with pytest.raises(ValueError, match=r"need Gymnax.*pip install '\.\[rl\]'"):
        tasks.build.__wrapped__("dqn")


def test_text_is_encoded_by_the_installed_tokenizers():
    assert pretrained.encode("minilm", ["to be", "not so"]) == [[2, 3], [5, 1]]


@pytest.mark.parametrize("rank", [0, 4])
def test_the_cached_decoder_starts_at_the_whole_models_loss(rank):
    (model, weights), (own, _) = decoder._load(), decoder._passages()
    assert model == GPT2
    rows = np.array_split(own, 3)[1][:2]
    logits = jax.jit(model.apply)({"params": weights}, rows[:, :-1])
    task = decoder.last_layer(8, 64, rank)
    metrics = jax.jit(lambda data: task.evaluate(*task.init(data, KEY), data))(task.data)
    expected = parts.cross_entropy(logits, rows[:, 1:]).mean()
    assert metrics["held_out"] == pytest.approx(float(expected), rel=1e-5)
    assert metrics["forgetting"] == pytest.approx(0, abs=1e-5)
    task = decoder.last_layer(64, 64, rank)
    loss = jax.jit(lambda data: task.validation_batch_loss(*task.init(data, KEY), data, KEY))
    assert loss(task.data) == pytest.approx(float(metrics["selection"]), rel=1e-5)


def test_the_cached_encoder_starts_at_the_whole_models_embedding():
    (model, weights), (tokens, _) = encoder._load(), encoder._lines()
    assert model == MINILM
    _, total = jax.jit(lambda w: model.apply({"params": w}, tokens, features=True))(weights)
    norm = {"params": weights["encoder.layer.1.output.LayerNorm"]}
    arrays = encoder._frozen_part()
    found = encoder.LastLayer(arrays, 0).embed(pretrained.unit_params(arrays), arrays["features"])
    np.testing.assert_allclose(found, nn.LayerNorm(1e-12).apply(norm, total[:, 0]), atol=1e-4)


def test_frozen_outputs_are_computed_once_and_damage_is_named(tmp_path, monkeypatch):
    monkeypatch.setenv(data.FOLDER_VARIABLE, str(tmp_path))
    x = np.arange(6).reshape(2, 3).T
    np.testing.assert_array_equal(pretrained.cached("model", 1, lambda: {"x": x})["x"], x)
    np.testing.assert_array_equal(pretrained.cached("model", 1, lambda: {"x": -x})["x"], x)
    (file,) = (tmp_path / "cache").iterdir()
    np.testing.assert_array_equal(pretrained.cached("model", 2, lambda: {"x": -x})["x"], -x)
    file.write_bytes(file.read_bytes()[:-8])
    with pytest.raises(data.DataError, match="is damaged"):
        pretrained.cached("model", 1, dict)
