"""Each mistake gives one error that names the value and the fix."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import stepadapt
from stepadapt import models
from tests import problems
from tests.contract import table


@table.each
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"min_step_size": -1.0}, "min_step_size must be .*0 or more, got -1.0"),
        ({"max_step_size": np.nan}, "max_step_size must be .*above 0.*got nan"),
        ({"min_step_size": 2.0, "max_step_size": 1.0}, "min_step_size must be at most 1.0, got 2"),
        ({"weight_decay": -0.1}, "weight_decay must be .*got -0.1"),
        ({"schedule": "cosine"}, "schedule must be .*got 'cosine'"),
    ],
)
def test_common_arguments(name, options, message):
    with pytest.raises(ValueError, match=message):
        table.factory(name)(**options)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: stepadapt.hd_momentum(-1e-3), "init_step_size must be .*above 0, got -0.001"),
        (lambda: stepadapt.pq_momentum(np.nan), "init_step_size must be .*got nan"),
        (lambda: stepadapt.pq_momentum(jnp.zeros(())), "init_step_size must be"),
        (lambda: stepadapt.hd_momentum(optax.constant_schedule(1)), "init_step_size must be"),
        (lambda: stepadapt.pq_momentum(beta=0), "beta must be .*above 0.*got 0"),
        (lambda: stepadapt.hd_momentum(beta=np.inf), "beta must be a finite"),
        (lambda: stepadapt.pq_momentum(max_curvature=-1), "max_curvature must be"),
        (lambda: stepadapt.momentum(1.0), "decay must be at least 0 and below 1, got 1.0"),
        (lambda: stepadapt.auto(0), "total_steps must be a whole number, 1 or more, got 0"),
        (lambda: stepadapt.auto(1e-3), "total_steps must be a whole number.*got 0.001"),
        (lambda: stepadapt.auto(100, schedule=optax.cosine_decay_schedule(1e-3, 100)), "of 0.001"),
        (lambda: stepadapt.auto(schedule=optax.linear_schedule(0, 50, 9)), "a peak of 50"),
        (lambda: stepadapt.auto(100, schedule=3e-4), "must peak near 1; got a peak of 0.0003"),
        (lambda: stepadapt.auto(downhill=False), "downhill=False contradicts"),
        (lambda: stepadapt.hd_momentum(downhill=False), "downhill=False contradicts"),
        (lambda: stepadapt.pq_momentum(downhill=False), "downhill=False contradicts"),
        (lambda: stepadapt.bb_momentum(10, downhill=False), "downhill=False contradicts"),
        (lambda: stepadapt.expected_descent_sgd(downhill=False), "downhill=False contradicts"),
        (lambda: stepadapt.bb_momentum(2.5), "steps_per_epoch must be a whole number"),
        (lambda: stepadapt.scale_by_expected_descent(power=0.5), "power must be above 0.5"),
        (lambda: stepadapt.scale_by_expected_descent(variance_from="x"), "gradient, loss"),
        (lambda: stepadapt.scale_by_proximal(models.Quadratic), "model must be an instance"),
        (lambda: models.WeightedQuadratic(value_noise=1.0), "Pass both"),
        (lambda: stepadapt.adapt(optax.adam, stepadapt.scale_by_hypergradient()), "direction must"),
        (lambda: stepadapt.step_size(optax.adam(1.0).init(jnp.ones(2))), "no stepadapt rule"),
    ],
)
def test_particular_arguments(build, message):
    with pytest.raises(ValueError, match=message):
        build()


@pytest.mark.parametrize("name", ["init_step_size", "first_move", "keep_positive"])
def test_auto_rejects_arguments_that_it_would_ignore(name):
    with pytest.raises(TypeError, match=f"Unexpected keyword argument '{name}'"):
        stepadapt.auto(**{name: 5.0})


def test_auto_accepts_a_warm_up_that_is_longer_than_the_run_and_a_traced_schedule():
    def get_first_step_size(peak):
        tx, g = stepadapt.auto(10, schedule=lambda t: peak * (t + 1) / 5000), jnp.ones(2)
        return stepadapt.step_size(tx.update(g, tx.init(g))[1])

    stepadapt.auto(10, schedule=optax.linear_schedule(0.0, 1.0, 5000))
    small, large = jax.jit(jax.vmap(get_first_step_size))(jnp.array([0.5, 1.0]))
    assert large == pytest.approx(2 * small)


WRONG = [{"w": jnp.ones((8, 4))}, {"w": jnp.ones((1, 4)), "b": jnp.ones(4)}, [jnp.ones(2)]]
EXTRA = {"value": 1.0, "value_fn": lambda params: 1.0}


@table.among(["pq_momentum", "auto", "proximal_quadratic", "barzilai_borwein"])
@pytest.mark.parametrize("wrong", WRONG, ids=["missing leaf", "other shape", "other type"])
def test_trees_that_do_not_match(name, wrong):
    tx, right = table.make(name), problems.start()
    with pytest.raises(ValueError, match="do not match: params must"):
        tx.update(right, tx.init(right), wrong, **EXTRA)
    with pytest.raises(ValueError, match="do not match: the parameters given to `init`"):
        tx.update(wrong, tx.init(right), wrong, **EXTRA)
    if name in table.RULES:
        rule = table.factory(name)()
        with pytest.raises(ValueError, match="do not match: grad must"):
            rule.update(right, rule.init(right), right, grad=wrong, **EXTRA)


@table.each_driver
def test_weight_decay_without_parameters(name):
    tx, g = table.make(name, weight_decay=0.1), problems.start()
    with pytest.raises(ValueError, match="weight_decay needs the parameters"):
        tx.update(g, tx.init(g), **EXTRA)
