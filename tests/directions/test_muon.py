import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from optax.contrib import MuonDimensionNumbers

import stepadapt
from stepadapt.directions.newton_schulz import orthogonalize
from stepadapt.directions.precision import in_float32
from tests.references import muon


def test_momentum_does_not_stall_in_bfloat16():
    tx, ones = stepadapt.momentum(0.99), jnp.ones(2, jnp.bfloat16)
    _, directions = jax.lax.scan(lambda s, _: tx.update(ones, s)[::-1], tx.init(ones), length=1000)
    np.testing.assert_allclose(directions[-1], -1, rtol=1e-3)


def compute_directions(grads):
    tx = stepadapt.muon({"*": MuonDimensionNumbers(-2, -1)} if grads.ndim > 2 else None)
    return jax.lax.scan(lambda s, g: tx.update(g, s)[::-1], tx.init(grads[0]), grads)[1]


def test_a_matrix_without_gradients_stops_moving():
    grads = jax.random.normal(jax.random.key(0), (200, 2, 8, 8)).at[20:, 1].set(0)
    size = jnp.abs(compute_directions(grads)).max((2, 3))
    assert size[20:, 1].max() <= size[:20, 1].max()
    assert size[-1, 1] < 1e-3 * size[-1, 0]


def test_a_matrix_moves_like_adam_under_noise_and_further_where_gradients_agree():
    noise = jax.random.normal(jax.random.key(0), (300, 16, 24))
    noisy, vector, steady = (
        jnp.sqrt(jnp.mean(compute_directions(grads)[-50:] ** 2))
        for grads in (noise, noise.reshape(300, -1), noise[0] + 0 * noise)
    )
    np.testing.assert_allclose(noisy, vector, rtol=0.35)
    assert steady > 1.7 * noisy


def create_matrix(values, columns, seed=0):
    rng = np.random.default_rng(seed)
    left = np.linalg.qr(rng.normal(size=(len(values), len(values))))[0]
    right = np.linalg.qr(rng.normal(size=(columns, len(values))))[0]
    return (left * values @ right.T).astype(np.float32)


@pytest.mark.parametrize("scale", [1e-10, 1.0, 1e15])
def test_orthogonalizing_equalizes_the_singular_values(scale):
    x = scale * create_matrix(np.geomspace(0.05, 1, 12), 30)
    wide, tall = (orthogonalize(each, MuonDimensionNumbers(), 256) for each in (x, x.T))
    np.testing.assert_allclose(np.linalg.svd(wide, compute_uv=False), 1, atol=0.125)
    np.testing.assert_allclose(tall.T, wide, atol=1e-3)
    assert np.sum(wide * x) > 0.85 * np.linalg.norm(x.astype(float), "nuc")


def test_layers_and_uneven_strips_are_orthogonalized_independently():
    x = np.random.default_rng(0).normal(size=(20, 3, 11)).astype(np.float32)
    actual = orthogonalize(x, MuonDimensionNumbers(0, -1), 4)
    for layer in range(3):
        for strip in (slice(0, 4), slice(4, 8), slice(8, 11)):
            alone = orthogonalize(x[:, layer, strip], MuonDimensionNumbers(), 256)
            np.testing.assert_allclose(actual[:, layer, strip], alone, atol=1e-4)


@pytest.mark.parametrize(("bits", "error"), [(7, 0.15), (10, 0.03)], ids=["bfloat16", "TF32"])
@pytest.mark.parametrize("rows", [2, 8, 128])
def test_orthogonalizing_tolerates_the_rounding_of_accelerators(bits, error, rows, monkeypatch):
    spectra = [np.geomspace(1, smallest, rows) for smallest in (1, 0.02, 1e-4)]
    spectra += [np.r_[1, np.full(rows - 1, rest)] for rest in (0, 0.03)]
    x = [create_matrix(each, 3 * rows, seed) for each in spectra for seed in range(4)]
    x = np.stack([*x, np.full_like(x[0], 1.3)])

    def run():
        return np.asarray(jax.jit(lambda x: orthogonalize(x, MuonDimensionNumbers(1, 2), 256))(x))

    def multiply_rounded(a, b, precision=None):
        if precision == "highest":
            return a @ b
        return jax.lax.reduce_precision(a, 8, bits) @ jax.lax.reduce_precision(b, 8, bits)

    exact = run()
    monkeypatch.setattr(jnp, "matmul", multiply_rounded)
    actual = run()
    errors = np.linalg.norm(actual - exact, axis=(1, 2)) / np.linalg.norm(exact, axis=(1, 2))
    assert 1e-4 < np.median(errors) < error / 3
    assert errors.max() < error
    assert np.linalg.norm(actual, 2, axis=(1, 2)).max() < 1.15


def compute_first_direction(grads, **options):
    tx = stepadapt.muon(**options)
    return jax.jit(lambda g: tx.update(g, tx.init(g))[0])(grads)


def test_matrices_of_one_shape_are_batched_and_keep_their_own_results():
    rng = np.random.default_rng(0)
    shapes = [(6, 9), (9,), (9, 6)] * 3
    grads = [10.0**-i * rng.normal(size=shape).astype(np.float32) for i, shape in enumerate(shapes)]
    for actual, g in zip(compute_first_direction(grads), grads, strict=True):
        np.testing.assert_allclose(actual, next(muon.directions([g.astype(float)])), atol=1e-3)


@pytest.mark.parametrize("shape", [(6, 6), (4, 30), (30, 4)])
def test_several_steps_match_the_reference(shape):
    grads = np.random.default_rng(0).normal(size=(5, *shape))
    expected = list(muon.directions(grads))
    actual = jax.jit(compute_directions)(grads.astype(np.float32))
    np.testing.assert_allclose(actual, expected, atol=2e-3)


def test_a_large_stack_is_orthogonalized_in_chunks():
    x = np.random.default_rng(0).normal(size=(1100, 32, 32)).astype(np.float32)
    run = jax.jit(lambda x: orthogonalize(x, MuonDimensionNumbers(1, 2), 256))
    np.testing.assert_allclose(run(x)[::100], run(x[::100]), atol=1e-4)


def test_the_cost_of_a_wide_matrix_or_a_table_is_in_proportion_to_its_size():
    def count_flops(name, shape):
        tx, g = stepadapt.muon(), {name: jax.ShapeDtypeStruct(shape, jnp.float32)}
        lowered = jax.jit(tx.update).lower(g, jax.eval_shape(tx.init, g))
        return lowered.cost_analysis()["flops"] / np.prod(shape)

    assert count_flops("kernel", (4096, 250_000)) < count_flops("kernel", (256, 1024)) < 3000
    assert count_flops("embedding", (250_000, 4096)) < 30


def test_strip_must_be_positive():
    with pytest.raises(ValueError, match="strip"):
        stepadapt.muon(strip=0)


def test_a_float32_direction_receives_the_parameters():
    tx, x = in_float32(optax.add_decayed_weights(0.5)), jnp.ones(2)
    np.testing.assert_allclose(tx.update(x, tx.init(x), 4 * x)[0], 3)


def test_inject_hyperparams_under_jit():
    g = create_matrix([1.0, 0.5, 0.3, 0.2], 6)

    def run(tx):
        return jax.jit(tx.update)(g, tx.init(g))[0]

    default = run(optax.inject_hyperparams(stepadapt.muon)())
    np.testing.assert_allclose(default, run(stepadapt.muon()), atol=1e-5)
    static = run(optax.inject_hyperparams(stepadapt.muon, static_args="strip")(strip=2))
    np.testing.assert_allclose(static, run(stepadapt.muon(strip=2)), atol=1e-5)
    with pytest.raises(ValueError, match="static_args='strip'"):
        run(optax.inject_hyperparams(stepadapt.muon)(strip=2))
