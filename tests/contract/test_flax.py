"""Stock Flax training loops."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from flax.training.train_state import TrainState

import stepadapt
from tests import problems
from tests.contract import table

X, Y = problems.X.reshape(-1, 8), problems.Y.reshape(-1, 4)


@table.each_driver
def test_train_state(name):
    model, traces = nn.Sequential([nn.Dense(16), nn.tanh, nn.Dense(4)]), []
    params = jax.jit(model.init)(jax.random.key(0), X)
    state = TrainState.create(apply_fn=model.apply, params=params, tx=table.make(name))

    @jax.jit
    def step(state):
        traces.append(None)
        loss, grads = jax.value_and_grad(lambda p: jnp.mean((model.apply(p, X) - Y) ** 2))(
            state.params
        )
        return state.apply_gradients(grads=grads), loss

    for _ in range(table.STEPS):
        state, loss = step(state)
    assert loss < 0.05
    assert len(traces) == 1
    assert stepadapt.step_size(state.opt_state) > 0


@table.among(["pq_momentum", "auto", "expected_descent_sgd"])
def test_nnx_optimizer(name):
    model, traces = nnx.Linear(8, 4, rngs=nnx.Rngs(0)), []
    optimizer = nnx.Optimizer(model, table.make(name), wrt=nnx.Param)

    def loss(model):
        return jnp.mean((model(X) - Y) ** 2)

    @nnx.jit
    def step(model, optimizer):
        traces.append(None)
        graph = nnx.graphdef(model)
        value, grads = nnx.value_and_grad(loss)(model)
        optimizer.update(model, grads, value=value, value_fn=lambda p: loss(nnx.merge(graph, p)))
        return stepadapt.step_size(optimizer.opt_state)

    for _ in range(table.STEPS):
        inside = step(model, optimizer)
    assert loss(model) < problems.SOLVED
    assert len(traces) == 1
    log = stepadapt.diagnostics(optimizer.opt_state)
    assert inside == stepadapt.step_size(optimizer.opt_state) == log["step_size"]
    assert log["steps"] == table.STEPS


def hard_problem(kind):
    from sklearn import datasets

    if kind == "unscaled":
        x, y = datasets.load_diabetes(return_X_y=True, scaled=False)
        return nn.Dense(1), x, y[:, None], 32, 0.2 * np.mean(y**2)
    x, y = datasets.load_digits(return_X_y=True)
    model = nn.Sequential([nn.Dense(32), nn.relu, nn.Dense(10)])
    return model, x / 16, np.eye(10)[y], 8, 0.06  # the best constant prediction gives 0.09


@table.each_ready_made
@pytest.mark.parametrize("kind", ["unscaled", "batch of 8"])
def test_defaults_are_safe_on_hard_problems_at_any_loss_scale(name, kind):
    model, x, y, size, good = hard_problem(kind)
    x, y = jnp.asarray(x, jnp.float32), jnp.asarray(y, jnp.float32)

    def error(params, rows):
        return jnp.mean((model.apply(params, x[rows]) - y[rows]) ** 2)

    @jax.jit
    def run(scale):
        def loss(params, t):
            return scale * error(params, jax.random.randint(jax.random.key(t), (size,), 0, len(x)))

        start = model.init(jax.random.key(0), x)
        params, _, log = problems.train(table.make(name), start, 1500, loss)
        return error(params, slice(None)), log["alpha"]

    for scale in (1.0, 1e6, 1e-6):
        final, alphas = run(scale)
        assert final < good
        assert np.isfinite(alphas).all()
        assert alphas[-300:].max() > 1e-3 * alphas.max()
