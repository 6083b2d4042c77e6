"""The horizon rule in NumPy float64, for one newly initialized leaf without validation data."""

import numpy as np


def normalize_slope(slope, mean_abs):
    mean_abs = mean_abs + (0.15 if mean_abs else 1) * (abs(slope) - mean_abs)
    return np.clip(slope / mean_abs, -2, 2) if mean_abs else 0.0, mean_abs


def run_horizon(problem, direction, c, is_matrix):
    """The last parameters and each step size. The leaf's entries must be of similar magnitude."""
    total_steps, origin = len(problem.noise), problem.start
    theta, average, step_sizes = origin, origin, []
    scale = max(np.sqrt(np.mean(origin**2)), is_matrix * 0.5 * origin.size**-0.25)
    mean_rms = peak_rms = mean_abs = recent_mean_abs = mean_signal = recent_signal = 0.0
    log_multiplier = log_strength = mean_growth = mean_squared_update = 0.0
    for t in range(total_steps):
        g, horizon = problem.gradient(theta, t), t + 100
        v = direction(g, t)
        schedule = min((total_steps - t) / ((1 - c.hold) * total_steps), 1)

        rms = np.sqrt(np.mean(v**2))
        sample = min(rms, 2 * peak_rms or rms)
        mean_rms += 2 / (t + 2) * (sample - mean_rms)
        unit = min(max(mean_rms, rms / 2), 0.3 * max(peak_rms, rms))
        peak_rms = max(peak_rms, sample)
        prior = c.gain * scale / np.sqrt(horizon) / unit
        warmup = min((t + 1) / c.warmup_steps, 1)
        decay = c.min_decay * np.exp(log_strength - 0.25 * max(log_multiplier, 0))
        decay *= is_matrix / (horizon * prior)

        signal, mean_abs = normalize_slope(g @ (theta - origin), mean_abs)
        average = average + 5 / (t + 5) * (theta - average)
        recent, recent_mean_abs = normalize_slope(g @ (theta - average), recent_mean_abs)
        mean_signal += max(0.02, 1 / (t + 10)) * (signal - mean_signal)
        recent_signal += 0.05 * (recent - recent_signal)
        rate = c.step_size_rate / horizon
        log_multiplier -= rate * (signal + c.lag_gain * min(recent_signal, 0))
        ceiling = 3 * max(t / (t + c.ceiling_steps), warmup * (mean_rms / peak_rms) ** 8)
        log_multiplier = min(log_multiplier / (1 + rate / c.prior_width), ceiling)
        step_size = schedule * warmup * prior * np.exp(log_multiplier)

        update, weight = step_size * v, min(5 / (t + 1), 1)
        mean_growth += weight * (update @ (2 * (theta - origin) + update) - mean_growth)
        mean_squared_update += weight * (update @ update - mean_squared_update)
        excess = min(mean_growth / mean_squared_update / c.max_drift - 1, 1.15)
        overfitting = np.clip(4 * (excess - 2 * max(-0.4 - mean_signal, 0)), -1, 1)
        rate = 32 / horizon * min(c.decay_steps / horizon, 1) * min(t / c.decay_steps, 1) ** 2
        log_strength += schedule * rate * overfitting
        log_strength = np.clip(log_strength, 0, np.log(c.max_decay / c.min_decay))

        entry_scales = np.maximum(1, 0.15 * np.maximum(abs(theta), abs(origin)) / scale)
        slow = c.slow_momentum * np.clip(recent_signal / 0.2, 0, 1) * min(5 / (t + 5), 0.02)
        slow *= np.clip(1 - 2 * mean_signal, 0, 1)
        slow *= (theta - average) * schedule / step_size
        slow = np.clip(slow, -unit * entry_scales, unit * entry_scales)
        theta = theta + step_size * (entry_scales * v + slow - decay * (theta - origin.mean()))
        step_sizes.append(step_size)
    return theta, step_sizes
