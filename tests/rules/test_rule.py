"""`Rule`, as someone who writes one meets it."""

import copy
import pickle
from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import stepadapt
from tests import problems
from tests.rules.own import scale_by_agreement, scale_by_leaf_signs

PARAMS = {"b": jnp.ones(2), "w": jnp.ones((2, 2))}


def constant(alpha, **options):
    return stepadapt.Rule(lambda params: (), lambda state, step: (alpha, (), {}), 0.5, **options)


def first_update(rule):
    tx = stepadapt.adapt(optax.identity(), rule)
    return jax.jit(tx.update)(PARAMS, tx.init(PARAMS), PARAMS)


@pytest.mark.parametrize("alpha", [jnp.array([0.1, 4.0]), {"b": 0.1, "w": 4.0}])
def test_a_step_size_for_each_leaf_gets_bounds_schedule_and_decay(alpha):
    updates, state = first_update(
        constant(alpha, max_step_size=2.0, schedule=0.5, weight_decay=0.1)
    )
    np.testing.assert_allclose([updates["b"][0], updates["w"][0, 0]], [-0.055, -1.1], rtol=1e-6)
    assert stepadapt.step_sizes(state, PARAMS) == pytest.approx({"b": 0.05, "w": 1.0})
    assert stepadapt.step_size(state) == pytest.approx(np.sqrt((2 * 0.05**2 + 4) / 6))


def test_each_leaf_finds_its_own_step_size():
    def loss(params, t):
        return jnp.sum(1e3 * params["b"] ** 2) + jnp.sum(1e-3 * params["w"] ** 2)

    tx = stepadapt.adapt(optax.sgd(1.0), scale_by_leaf_signs(1e-4))
    params, _, _ = problems.train(tx, PARAMS, 400, loss)
    assert optax.tree.norm(params) < 1e-3


def test_step_sizes_by_path_under_partition():
    parts = {"one": stepadapt.adapt(optax.sgd(1.0), scale_by_leaf_signs(0.1))}
    parts |= {"two": stepadapt.hd_momentum(0.2), "none": optax.set_to_zero()}
    params = PARAMS | {"frozen": jnp.ones(3)}
    tx = optax.partition(
        parts | {"empty": parts["one"]}, {"b": "two", "w": "one", "frozen": "none"}
    )
    _, state = tx.update(params, tx.init(params))
    assert stepadapt.step_sizes(state, params) == pytest.approx({"b": 0.2, "w": 0.1})


@pytest.mark.parametrize(("alpha", "applied"), [(-1.0, 0.25), (np.nan, 0.5), (np.inf, 0.5)])
def test_a_step_size_that_makes_no_sense_is_not_applied(alpha, applied):
    assert first_update(constant(alpha))[0]["b"][0] == -applied


def test_mistakes_in_a_formula_are_named():
    with pytest.raises(ValueError, match="one for each of the 2 leaves, got shape"):
        constant(jnp.ones(3)).init(PARAMS)
    with pytest.raises(ValueError, match=r"must keep its shapes, but \(\) became \(2,\)"):
        stepadapt.Rule(lambda params: 0.0, lambda _, step: (1.0, step.sizes, {})).init(PARAMS)
    with pytest.raises(TypeError, match="Unexpected keyword argument 'learning_rate'"):
        stepadapt.auto(learning_rate=0.1)


def test_a_state_that_starts_as_the_parameters_can_be_donated():
    tx = stepadapt.Rule(lambda params: (params, params, 0), lambda state, step: (1.0, state, {}))
    params = jax.tree.map(jnp.copy, PARAMS)
    step = jax.jit(lambda p, state: tx.update(p, state, grad=p), donate_argnums=(0, 1))
    assert step(params, tx.init(params))[1].inner[0]["b"][0] == 1


def test_a_rule_survives_being_rebuilt_from_its_fields():
    rule = scale_by_agreement(0.5, axis_name=None, max_step_size=0.25)
    for rebuilt in (copy.copy(rule), jax.tree.map(lambda x: x, rule)):
        assert first_update(rebuilt)[0]["b"][0] == -0.25


class Counter(NamedTuple):
    total: float = 0.0
    increment: float = 1.0


class ShadowsAlpha(NamedTuple):
    alpha: float = 7.0


def test_a_named_tuple_state_is_flat_and_replaceable():
    def update(state, step):
        assert type(state) is Counter
        return step.alpha, state._replace(total=state.total + state.increment), {}

    rule = stepadapt.Rule(lambda params: Counter(), update)
    state = rule.init(PARAMS)
    assert state._fields == ("alpha", "total", "increment", "driver")
    state = state._replace(alpha=0.25, increment=3.0)
    updates, state = jax.jit(rule.update)(PARAMS, state, grad=PARAMS)
    assert (updates["b"][0], state.total) == (-0.25, 3)
    chex.assert_trees_all_equal(pickle.loads(pickle.dumps(state)), state)


def test_a_field_named_alpha_does_not_collide():
    rule = stepadapt.Rule(lambda params: ShadowsAlpha(), lambda state, step: (0.5, state, {}))
    state = first_update(rule)[1][-1]
    assert (state.alpha, state.inner.alpha) == (0.5, 7)


@pytest.mark.parametrize(
    "rule", [stepadapt.scale_by_hypergradient(), stepadapt.scale_by_proximal_quadratic()]
)
def test_the_proximal_rules_states_start_with_the_papers_fields(rule):
    assert rule.init(PARAMS)._fields[:3] == ("alpha", "g_old", "v")


def test_replacing_alpha_scales_every_leafs_step_size():
    rule = stepadapt.Rule(lambda _: (), lambda _, step: (step.alpha * jnp.array([1, 2]), (), {}), 1)
    update = jax.jit(lambda state: rule.update(PARAMS, state, grad=PARAMS))
    state = update(rule.init(PARAMS))[1]
    updates, _ = update(state._replace(alpha=state.alpha / 2))
    np.testing.assert_allclose([updates["b"][0], updates["w"][0, 0]], [-0.5, -2], rtol=1e-6)


def test_weight_decay_caps_only_the_leaves_that_it_decays():
    rule = constant(jnp.array([4.0, 4.0]), weight_decay=1.0, mask={"b": False, "w": True})
    assert stepadapt.step_sizes(first_update(rule)[1], PARAMS) == pytest.approx({"b": 4, "w": 0.5})


class Plain(NamedTuple):
    alpha: jax.Array


def test_a_plain_transformation_can_still_follow_a_direction():
    def update(v, state, params=None, *, grad, **extra):
        return optax.tree.scale(state.alpha, v), Plain(state.alpha + grad["b"][0])

    plain = optax.GradientTransformationExtraArgs(lambda params: Plain(jnp.float32(2)), update)
    tx = stepadapt.adapt(optax.sgd(1.0), plain)
    updates, state = tx.update(PARAMS, tx.init(PARAMS))
    assert (updates["b"][0], state[-1].alpha) == (-2, 3)
    updates, state = tx.update(optax.tree.scale(np.nan, PARAMS), state)
    assert (updates["b"][0], state[-1].alpha) == (0, 3)
