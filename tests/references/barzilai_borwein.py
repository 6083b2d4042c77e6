"""Barzilai-Borwein with its safeguards in NumPy float64, from docs/rules.md."""

import numpy as np

from tests.references.limits import StepSizeLimits


def train(problem, direction, epoch_length):
    theta, alphas, starts, averages, products = problem.start, [], [], [], np.zeros(0)
    limits, mean_norm, weight = StepSizeLimits(), 0.0, min(10 / epoch_length, 1)
    for t in range(len(problem.noise)):
        g = problem.gradient(theta, t)
        v, (n, position) = direction(g, t), divmod(t, epoch_length)
        if t == 0:
            alpha = 3e-3 / np.linalg.norm(v)
        if position == 0:
            if n >= 2:
                s, y = theta - starts[-1], averages[-1] - averages[-2]
                estimate = (s @ s) / (epoch_length * abs(s @ y))
                products = np.append(products, estimate * (n + 1))
                smoothed = np.exp(np.log(products).mean()) / (n + 1)
                alpha = np.clip(min(estimate, 2 * smoothed), alpha / 2, 2 * alpha)
            starts.append(theta)
            averages.append(0)
        averages[-1] = (1 - weight) * averages[-1] + weight * g

        norm_ratio, norm = limits.compute_norm_ratio(v), np.linalg.norm(g)
        mean_norm *= norm_ratio
        if norm > 3 * mean_norm > 0:
            alpha, norm_ratio = alpha / 2, 2 * norm_ratio if norm_ratio > 1 else 1
        mean_norm += (0.05 if mean_norm else 1) * (norm - mean_norm)
        products = products / norm_ratio
        alpha = limits(alpha, theta, g, v)
        theta = theta + alpha * v
        alphas.append(alpha)
    return theta, alphas
