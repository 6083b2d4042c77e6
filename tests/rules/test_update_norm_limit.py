"""The update norm limit, which keeps HD, PQ and Barzilai-Borwein stable in adversarial training."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import stepadapt
from stepadapt.rules.trust_region import UpdateNormLimit
from tests import problems
from tests.references import limits

DEFAULTS = {
    "hd": stepadapt.hd_momentum,
    "pq": stepadapt.pq_momentum,
    "bb": functools.partial(stepadapt.bb_momentum, 10),
}
each_rule = pytest.mark.parametrize("name", DEFAULTS)


def compute_gan_loss(params, t):
    """A generator must shift and stretch its noise into N(1, ½²), against a small critic."""
    real, noise = jax.random.normal(jax.random.key(t), (2, 32, 1))
    real, fake = 1 + real / 2, params["generator"][0] + params["generator"][1] * noise

    def score(critic, x):
        return jax.nn.leaky_relu(x * critic[0] + critic[1], 0.2) @ critic[2]

    critic, stop_gradient = params["critic"], jax.lax.stop_gradient
    losses = (
        -score(critic, real),
        score(critic, stop_gradient(fake)),
        -score(stop_gradient(critic), fake),
    )
    return sum(jax.nn.softplus(x).mean() for x in losses)


@each_rule
def test_a_gan_finds_its_data(name):
    @jax.vmap
    def compute_error(key):
        start = {"generator": jnp.array([-1.0, 1.0]), "critic": jax.random.normal(key, (3, 16)) / 3}
        mean, deviation = problems.train(DEFAULTS[name](), start, 2000, compute_gan_loss)[0][
            "generator"
        ]
        return jnp.hypot(mean - 1, abs(deviation) - 0.5)

    errors = compute_error(jax.random.split(jax.random.key(0), 8))
    assert errors.max() < np.hypot(2, 0.5)  # where each began
    assert errors.mean() < 0.5  # that of a generator that knows only the data's mean


def test_the_limit_matches_its_reference(float64):
    def update(limit, step):
        return *limit.apply(step.scalar(1e3), step), {}

    rule = stepadapt.Rule(lambda params: UpdateNormLimit(), update)
    # The gradient falls far, spikes, rises and falls back. Then weight growth resets the limit.
    norms = np.exp(np.interp(range(200), [0, 10, 40, 60, 100, 120], [0, 0, -2, -2, 0.3, -1]))
    norms[50] *= 1e6
    sizes = np.interp(range(200), [0, 10, 130, 200], [2, 3, 1, 6])

    def body(state, x):
        updates, state = rule.update(x[0], state, x[1], grad=x[0])
        return state, abs(updates)

    update_norms = jax.lax.scan(body, rule.init(sizes[0]), (norms, sizes))[1]
    max_norms = np.array(list(map(limits.UpdateNormLimit(), sizes, norms)))
    assert np.isinf(max_norms[-1])
    assert max_norms[130] < 0.03 < 1 < max_norms[60]
    np.testing.assert_allclose(update_norms, np.minimum(1e3 * norms, max_norms), rtol=1e-8)


@each_rule
def test_starts_at_zero_or_far_away_are_untouched_and_tiny_weights_grow(name, monkeypatch):
    def count_steps_to_solve(start, offset, target):
        def loss(x):  # the gradient of the three factors grows with them
            return (x[0] * x[1] * x[2] + offset * x[3] - target) ** 2

        def body(carry, _):
            return problems.step(tx, *carry, loss), loss(carry[0])

        tx = DEFAULTS[name]()
        losses = jax.lax.scan(body, (start, tx.init(start)), length=1000)[1]
        return jnp.argmax(losses < 1e-3 * losses[0])

    starts = jnp.array([[0, 0, 0, 0], [0, 0, 0, 1], [0.01, 0.02, 0.03, 0]])
    cases = starts, jnp.array([1.0, 1, 0]), jnp.array([1.0, 1e3, 1])
    steps = jax.vmap(count_steps_to_solve)(*cases)
    assert 0 < steps.min() <= steps.max() < 200
    monkeypatch.setattr(UpdateNormLimit, "apply", lambda self, alpha, step: (alpha, self))
    np.testing.assert_array_equal(steps[:2], jax.vmap(count_steps_to_solve)(*cases)[:2])
