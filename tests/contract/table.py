"""Everything that the contract holds for. A new rule or optimizer is one more line here."""

import functools

import optax
import pytest

import stepadapt
from stepadapt import models
from tests.rules.own import scale_by_agreement

STEPS = 400

RULES = {
    "hypergradient": stepadapt.scale_by_hypergradient,
    "multiplicative": functools.partial(stepadapt.scale_by_hypergradient, multiplicative=True),
    "proximal_quadratic": stepadapt.scale_by_proximal_quadratic,
    "weighted": functools.partial(stepadapt.scale_by_proximal, models.WeightedQuadratic()),
    "pseudo_huber": functools.partial(stepadapt.scale_by_proximal, models.PseudoHuber()),
    "barzilai_borwein": functools.partial(stepadapt.scale_by_barzilai_borwein, 10),
    "expected_descent": stepadapt.scale_by_expected_descent,
    "horizon": functools.partial(stepadapt.scale_by_horizon, STEPS),
    "open_horizon": stepadapt.scale_by_horizon,
    "users_own": scale_by_agreement,
}
READY_MADE = {
    "auto": functools.partial(stepadapt.auto, STEPS),
    "hd_momentum": stepadapt.hd_momentum,
    "pq_momentum": stepadapt.pq_momentum,
    "bb_momentum": functools.partial(stepadapt.bb_momentum, 10),
    "expected_descent_sgd": stepadapt.expected_descent_sgd,
}
NEED_VALUES = {"weighted", "expected_descent", "expected_descent_sgd"}


def factory(name):
    return (RULES | READY_MADE)[name]


def complete(name, built):
    """A whole optimizer from what `factory(name)` built."""
    return stepadapt.adapt(optax.sgd(1.0), built) if name in RULES else built


def make(name, **options):
    return complete(name, factory(name)(**options))


def among(names):
    # One worker takes all of a name's cases, and so compiles their shared programs once.
    cases = [pytest.param(name, marks=pytest.mark.xdist_group(name)) for name in names]
    return pytest.mark.parametrize("name", cases)


# The driver is the same code under every formula, so its properties are tested with one shared
# step size (PQ) and with one for each leaf (`auto`). Descent, dtypes and resuming run on all.
each_driver = among(["pq_momentum", "auto"])
each_driver_rule = among(["proximal_quadratic", "horizon"])
each = among([*RULES, *READY_MADE])
each_rule = among(RULES)
each_ready_made = among(READY_MADE)
each_gradient_only = among([name for name in [*RULES, *READY_MADE] if name not in NEED_VALUES])
