"""The default direction in NumPy float64, from docs/auto.md, by singular value decomposition."""

import numpy as np

POLYNOMIALS = (7.5738, -20.8914, 14.7576), (3.1843, -2.3021, 0.4596), (2.2175, -1.5522, 0.3838)


def orthogonalize(x):
    if x.shape[0] > x.shape[1]:
        return orthogonalize(x.T).T
    x = x / np.sqrt(np.abs(x @ x.T).sum(1, keepdims=True))
    left, s, right = np.linalg.svd(x, full_matrices=False)
    for a, b, c in POLYNOMIALS:
        s = a * s + b * s**3 + c * s**5
    return left * s @ right


def directions(grads):
    """One direction for each gradient of a matrix or a vector."""
    m = square = 0
    for t, g in enumerate(grads, start=1):
        m = 0.9 * m + 0.1 * g
        trend, sample = 0.9 * m / (1 - 0.9**t) + 0.1 * g, g
        if g.ndim == 2:
            shape, sizes = orthogonalize(trend), np.sqrt([np.linalg.norm(x) for x in (trend, g)])
            trend, sample = 0.4 * sizes[0] * shape, sizes.max() * shape
        square = 0.99 * square + 0.01 * sample**2
        yield -trend / np.sqrt(square / (1 - 0.99**t))
