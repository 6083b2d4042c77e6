"""Baydin et al. (2018) in NumPy float64: hypergradient descent over three directions."""

import numpy as np


def sgd():
    return lambda g, t: -g


def nesterov(mu=0.9):
    b = 0

    def direction(g, t):
        nonlocal b
        b = mu * b + g
        return -(g + mu * b)

    return direction


def adam(b1=0.9, b2=0.999, eps=1e-8):
    m = v = 0

    def direction(g, t):
        nonlocal m, v
        m, v = b1 * m + (1 - b1) * g, b2 * v + (1 - b2) * g**2
        return -m / (1 - b1 ** (t + 1)) / (np.sqrt(v / (1 - b2 ** (t + 1))) + eps)

    return direction


def hypergradient_descent(problem, direction, alpha, beta, multiplicative=False):
    theta, u, alphas = problem.start, 0 * problem.start, []
    for t in range(len(problem.noise)):
        g = problem.gradient(theta, t)
        if not multiplicative:
            alpha = alpha - beta * (g @ u)
        elif t > 0:
            alpha = alpha * (1 - beta * (g @ u) / (np.linalg.norm(g) * np.linalg.norm(u)))
        u = direction(g, t)
        theta = theta + alpha * u
        alphas.append(alpha)
    return theta, alphas
