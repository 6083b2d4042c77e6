"""Small problems, and a training loop that passes everything that any rule needs."""

import jax
import jax.numpy as jnp
import numpy as np
import optax

import stepadapt

_rng = np.random.default_rng(0)
X = _rng.normal(size=(16, 32, 8)).astype(np.float32)
Y = X @ _rng.normal(size=(8, 4)).astype(np.float32) * 0.3 + 0.5
Y += 0.05 * _rng.normal(size=Y.shape).astype(np.float32)
W = 0.3 * _rng.normal(size=(8, 4)).astype(np.float32)


def start(dtype=jnp.float32):
    return {"w": jnp.array(W, dtype), "b": jnp.zeros(4, dtype)}


def regression(params, t):
    """Least squares on batch `t`: about 0.8 at the start, and 0.0025 at best."""
    w, b = params["w"].astype(jnp.float32), params["b"].astype(jnp.float32)
    x, y = jnp.asarray(X)[t % len(X)], jnp.asarray(Y)[t % len(X)]
    return jnp.mean((x @ w + b[None] - y) ** 2)


SOLVED = 0.02


def step(tx, params, state, loss):
    value, grads = jax.value_and_grad(loss, allow_int=True)(params)
    updates, state = tx.update(grads, state, params, grad=grads, value=value, value_fn=loss)
    return optax.apply_updates(params, updates), state


def train(tx, params, steps, loss=regression, state=None, first=0):
    """Returns the parameters, the state, and the diagnostics after each step."""

    def body(carry, t):
        params, state = step(tx, *carry, lambda params: loss(params, t))
        return (params, state), stepadapt.diagnostics(state)

    state = tx.init(params) if state is None else state
    (params, state), log = jax.lax.scan(body, (params, state), first + jnp.arange(steps))
    return params, state, log


class Quadratic:
    """`½xᵀHx + noise[t]·x`, which works on NumPy and JAX arrays alike."""

    def __init__(self, curvatures, noise=0.0, steps=200):
        rng = np.random.default_rng(1)
        rotation = np.linalg.qr(rng.normal(size=(len(curvatures),) * 2))[0]
        self.hessian = rotation @ np.diag(curvatures) @ rotation.T
        self.noise = noise * rng.normal(size=(steps, len(curvatures)))
        self.start = rng.normal(size=len(curvatures))

    def value(self, x, t):
        noise = jnp.asarray(self.noise) if isinstance(t, jax.Array) else self.noise
        return x @ (0.5 * (x @ self.hessian) + noise[t])

    def gradient(self, x, t):
        return self.hessian @ x + self.noise[t]

    def train(self, tx):
        return train(tx, jnp.asarray(self.start), len(self.noise), self.value)
