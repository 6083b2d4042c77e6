import jax.numpy as jnp
import numpy as np
import pytest

from stepadapt.core import inner_products


@pytest.mark.parametrize("shape", [(), (0, 3), (5,), (3, 4, 5), (2000, 2000), (10**6,), (2, 10**5)])
def test_products_keep_float32s_precision_at_any_shape(shape):
    a = np.random.default_rng(0).uniform(0.9, 1.1, shape).astype(np.float32)
    actual = inner_products.leaf_dots([a, a], [a, np.ones_like(a)], jnp.float32)
    wide = a.astype(np.float64)
    np.testing.assert_allclose(actual, [np.sum(wide**2), wide.sum()], rtol=1e-5)


def test_products_are_in_the_order_of_the_leaves():
    shapes = [(3, 2), (), (5,), (3, 2), (0,)] * 9 + [(4,)]
    a = [np.full(shape, i, np.float32) for i, shape in enumerate(shapes)]
    actual = inner_products.leaf_dots(a, [x + 1 for x in a], jnp.float32)
    np.testing.assert_array_equal(actual, [np.sum(x * (x + 1)) for x in a])


def test_a_nan_or_complex_leaf_does_not_affect_the_others():
    shapes = [(), (3, 2), (6,), (2, 3), (4000,), (40, 100), (9,), (1, 1), (70, 70)]
    a = [np.full(shape, i + 1, np.float32) for i, shape in enumerate(shapes)]
    a[3][0, 0], a[6] = np.nan, 1j * a[6]
    actual = inner_products.leaf_dots(a, a, jnp.float32)
    np.testing.assert_array_equal(actual, [np.sum(abs(x) ** 2) for x in a])


@pytest.mark.parametrize("shape", [(), (0, 3), (5,), (256, 256), (2000, 2000)])
def test_several_products_share_a_reduction_on_one_device(shape, one_device):
    a, b = np.random.default_rng(0).uniform(0.9, 1.1, (2, *shape))
    pairs = [(a, a), (a, b), (b, np.ones_like(b))]
    actual = inner_products.compute_leaf_dots(pairs, jnp.float32)
    np.testing.assert_allclose(np.ravel(actual), [np.sum(x * y) for x, y in pairs], rtol=1e-4)
