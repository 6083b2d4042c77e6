"""Zadaianchuk (2018) in NumPy float64. Each returns the last point and every step size."""

import numpy as np


def momentum_hd(problem, alpha, beta, mu):
    """Algorithm 1."""
    theta, v, m, alphas = problem.start, 0 * problem.start, 0, []
    for t in range(len(problem.noise)):
        g = problem.gradient(theta, t)
        alpha = alpha - beta * (g @ v)
        m = mu * m + (1 - mu) * g
        v = -m
        theta = theta + alpha * v
        alphas.append(alpha)
    return theta, alphas


def momentum_pq(problem, alpha, beta, mu, bound=np.inf):
    """Algorithm 3, with line 5 as its own reasoning needs it; Algorithm 4 if `beta` is infinite."""
    theta, m, alphas = problem.start, 0, []
    v = g_old = 0 * theta
    for t in range(len(problem.noise)):
        g = problem.gradient(theta, t)
        at_alpha, at_zero = g @ v, g_old @ v
        curvature = (at_alpha - at_zero) / alpha
        if 0 <= curvature <= bound and at_zero < 0:
            if beta == np.inf:
                alpha = -alpha * at_zero / (at_alpha - at_zero)
            else:
                alpha = (alpha / beta - at_zero) / (curvature + 1 / beta)
        m = mu * m + (1 - mu) * g
        v = -m
        theta = theta + alpha * v
        g_old = g
        alphas.append(alpha)
    return theta, alphas


def weighted_fit(alpha, values, slopes, value_noise, slope_noise):
    """(5.3) to (5.6): `w0, w1, w2` from the values and the slopes, each at `alpha` and at 0."""
    x = np.array([[1, alpha, alpha**2], [1, 0, 0], [0, 1, 2 * alpha], [0, 1, 0]])
    sigma = np.array([value_noise, value_noise, slope_noise, slope_noise])
    return np.linalg.lstsq(x / sigma[:, None], np.array([*values, *slopes]) / sigma)[0]


def momentum_weighted(problem, alpha, beta, mu, value_noise, slope_noise):
    """Algorithm 3 with the full fit, and (5.14) as its step."""
    theta, m, alphas, f_old = problem.start, 0, [], 0
    v = g_old = 0 * theta
    for t in range(len(problem.noise)):
        f, g = problem.value(theta, t), problem.gradient(theta, t)
        _, w1, w2 = weighted_fit(alpha, (f, f_old), (g @ v, g_old @ v), value_noise, slope_noise)
        if t > 0 and w2 >= 0 and w1 < 0:
            alpha = (alpha / beta - w1) / (2 * w2 + 1 / beta)
        m = mu * m + (1 - mu) * g
        v = -m
        theta = theta + alpha * v
        f_old, g_old = f, g
        alphas.append(alpha)
    return theta, alphas


def momentum_bb(problem, alpha, mu, epoch_length, smooth=False):
    """Algorithm 2, with Tan et al.'s absolute value and, if asked for, their smoothing."""
    theta, v, alphas, starts, averages, products = problem.start, 0, [], [], [], []
    for n in range(len(problem.noise) // epoch_length):
        starts.append(theta)
        if n >= 2:
            s, y = starts[n] - starts[n - 1], averages[n - 1] - averages[n - 2]
            alpha = (s @ s) / (epoch_length * abs(s @ y))
            products.append(alpha * (n + 1))
            if smooth:
                alpha = np.prod(products) ** (1 / len(products)) / (n + 1)
        average = 0
        for m in range(epoch_length):
            g = problem.gradient(theta, n * epoch_length + m)
            average = mu * average + (1 - mu) * g
            v = mu * v + (1 - mu) * -g
            theta = theta + alpha * v
            alphas.append(alpha)
        averages.append(average)
    return theta, alphas
