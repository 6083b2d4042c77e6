"""The shared limits of HD, PQ and Barzilai-Borwein in NumPy float64, from docs/rules.md."""

import numpy as np


class UpdateNormLimit:
    """Called once a step, it gives the longest update allowed."""

    def __init__(self):
        self.logs, self.mean_logs, self.sizes, self.activations = [], [], [], []

    def __call__(self, theta, g):
        self.logs.append(np.log(np.linalg.norm(g)))
        if 1 not in self.activations:
            self.sizes.append(np.linalg.norm(theta))
        if len(self.logs) <= 10:
            self.mean_logs = [np.mean(self.logs)]
            return np.inf
        self.mean_logs.append(
            self.mean_logs[-1] + np.clip(self.logs[-1] - self.mean_logs[-1], -1, 1) / 10
        )
        lows = np.maximum(np.minimum.accumulate(self.mean_logs), self.mean_logs[0] - 1)
        self.activations.append(activation := min(np.max(self.mean_logs - lows) / 0.7, 1) ** 4)
        size, active_steps = max(np.linalg.norm(theta), *self.sizes), 10 + sum(self.activations)
        if size > 1.5 * max(self.sizes):
            self.__init__()
        return 0.05 * size / (activation * np.sqrt(active_steps)) if activation else np.inf


class StepSizeLimits:
    """Called once a step, it gives the step size within the ceilings and the floor."""

    def __init__(self):
        self.mean_v_norm, self.mean_alpha, self.update_norms, self.norm_limit = (
            0.0,
            0.0,
            [],
            UpdateNormLimit(),
        )

    def compute_norm_ratio(self, v):
        return max(np.linalg.norm(v) / (2 * self.mean_v_norm), 1) if self.update_norms else 1

    def __call__(self, alpha, theta, g, v):
        norm, norm_ratio, count = (
            np.linalg.norm(v),
            self.compute_norm_ratio(v),
            len(self.update_norms) + 1,
        )
        self.mean_v_norm *= norm_ratio
        alpha = min(alpha / norm_ratio, self.norm_limit(theta, g) / norm)
        if self.update_norms:
            reference = min(self.mean_alpha, np.mean(self.update_norms) / norm)
            alpha = max(alpha, reference if self.last < 0.003 * reference else 0.03 * reference)
        self.mean_v_norm += max(1 / count, 0.01) * (norm - self.mean_v_norm)
        self.mean_alpha += (alpha - self.mean_alpha) / count
        self.update_norms.append(alpha * norm)
        self.last = alpha
        return alpha
