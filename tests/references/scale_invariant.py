"""HD and PQ without a `beta` in NumPy float64, from docs/rules.md."""

import numpy as np

from tests.references.limits import StepSizeLimits


def train(problem, direction, quadratic, multiplicative=False, trust=0.05):
    theta, alphas, mean_slope, limits = problem.start, [], 0.0, StepSizeLimits()
    v = g_old = None
    for t in range(len(problem.noise)):
        g = problem.gradient(theta, t)
        new_v = direction(g, t)
        if t == 0:
            alpha = 1e-3 / np.linalg.norm(new_v)
        else:
            size = np.linalg.norm(g) * np.linalg.norm(v) if multiplicative else abs(g @ v)
            mean_slope += (0.1 if mean_slope else 1) * (size - mean_slope)
            beta, c = trust * alpha / mean_slope, (g @ v - g_old @ v) / alpha
            c = c if quadratic and c >= 0 and g_old @ v < 0 else 0
            alpha = np.clip(alpha - g @ v / (c + 1 / beta), alpha / 2, 2 * alpha)
        alpha = limits(alpha, theta, g, new_v)
        v, g_old = new_v, g
        theta = theta + alpha * v
        alphas.append(alpha)
    return theta, alphas
