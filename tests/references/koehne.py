"""The rule (3) of Köhne et al.'s poster in NumPy float64, with the estimators of docs/rules.md."""

import numpy as np


def expected_descent(problem, alpha, variance_from, inverse_preconditioner=1.0, p=0.7):
    x, alphas, last = problem.start, [], None
    smoothness = variance = moment = 0.0
    for k in range(len(problem.noise)):
        f, g = problem.value(x, k), problem.gradient(x, k)
        if last:
            if variance_from == "loss":
                sample = (f - last["reached"]) / alpha
            else:
                sample = last["G"] + g @ last["d"] - alpha * smoothness * last["G"]
            variance += k**-p * (sample - variance)
            moment += k**-p * (last["G"] - moment)
            alpha = (moment - np.clip(variance, 0, 0.999 * moment)) / (smoothness * moment)
        d = -inverse_preconditioner * g
        x = x + alpha * d
        last = {"d": d, "G": -g @ d, "reached": problem.value(x, k)}
        last["L"] = 2 * (last["reached"] - f + alpha * last["G"]) / (alpha**2 * last["G"])
        smoothness += (k + 1) ** -p * (last["L"] - smoothness)
        alphas.append(alpha)
    return x, alphas


def expected_descent_with_floor(problem, alpha, p=0.7):
    """The default rule of docs/rules.md, on a quadratic without outlier gradients."""
    x, alphas, last = problem.start, [], None
    smoothness = variance = moment = decrease = deviation = 0.0
    mean_loss = problem.value(x, 0)
    for k in range(len(problem.noise)):
        f, g = problem.value(x, k), problem.gradient(x, k)
        floor = 0.0
        if last:
            limit = 10 * moment / smoothness if moment else np.inf
            increase, weight = np.clip(f - mean_loss, -np.inf, limit), 6 / (k + 6)
            mean_loss += weight * increase
            decrease += weight * (-6 * increase - decrease)
            deviation += weight * (abs(increase) - deviation)
            sample = last["G"] - g @ last["g"] - alpha * smoothness * last["G"]
            variance += k**-p * (sample - variance)
            moment += k**-p * (last["G"] - moment)
            significant = decrease - 12 * deviation / np.sqrt(k + 1)
            floor = min(3 * significant / moment, 1.5 * min((k + 1) / 10, 1) / smoothness)
            formula = (moment - np.clip(variance, 0, 0.999 * moment)) / (smoothness * moment)
            alpha = min(max(formula, floor), 2 * alpha)
        last = {"g": g, "G": g @ g}
        curvature = g @ problem.hessian @ g / last["G"]
        if alpha * curvature > 2:
            alpha = max(floor * smoothness, 1) / curvature
        smoothness += (k + 1) ** -p * (curvature - smoothness)
        x = x - alpha * g
        alphas.append(alpha)
    return x, alphas
