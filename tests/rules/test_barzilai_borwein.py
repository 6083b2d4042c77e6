import numpy as np
import optax
import pytest

import stepadapt
from tests import problems
from tests.references import assert_follows, barzilai_borwein, baydin, thesis

pytestmark = pytest.mark.usefixtures("float64")

BB = stepadapt.scale_by_barzilai_borwein
AS_PRINTED = {"max_change": None, "brake": None}


@pytest.mark.parametrize("smooth", [False, True])
def test_is_algorithm_2(smooth):
    problem = problems.Quadratic(np.linspace(0.1, 2, 6), noise=0.1)
    rule = BB(20, 0.05, average_decay=0.8, smooth=smooth, **AS_PRINTED)
    reference = thesis.momentum_bb(problem, 0.05, 0.8, 20, smooth)
    log = assert_follows(problem, optax.chain(stepadapt.momentum(0.8), rule), reference)
    assert set(np.asarray(log["alpha"][:40])) == {0.05}


def test_default_average_is_that_of_tan_et_al():
    problem = problems.Quadratic(np.linspace(0.1, 2, 6), noise=0.1)
    tx = optax.chain(stepadapt.momentum(0.75), BB(40, 0.05, **AS_PRINTED))
    assert_follows(problem, tx, thesis.momentum_bb(problem, 0.05, 1 - 10 / 40, 40))


def test_the_defaults_follow_their_reference():
    problem = problems.Quadratic(np.linspace(0.1, 2, 6), noise=0.1, steps=600)
    problem.noise[350:] *= 30  # so that the brake and the ceilings act
    tx = stepadapt.adapt(optax.sgd(1.0, 0.9, nesterov=True), BB(20))
    expected = barzilai_borwein.train(problem, baydin.nesterov(), 20)
    assert_follows(problem, tx, expected, rtol=1e-5)


def test_brake_stops_an_unstable_epoch():
    problem = problems.Quadratic([1.0, 10.0], steps=100)
    braked, free = (
        problem.train(optax.chain(optax.sgd(1.0), BB(100, 0.5, **options)))[0]
        for options in ({}, AS_PRINTED)
    )
    assert np.abs(braked).max() < 1e-3
    assert np.abs(free).max() > 1e6


def test_the_step_size_stays_below_twice_its_smoothed_value():
    problem = problems.Quadratic(np.linspace(0.1, 2, 6), noise=1.0, steps=4000)
    log = problem.train(stepadapt.bb_momentum(50))[2]
    epochs = np.arange(2, 80)
    alphas, raw = log["alpha"][50 * epochs], 1 / (50 * log["curvature"][50 * epochs])
    smoothed = np.exp(np.cumsum(np.log(raw * (epochs + 1))) / (epochs - 1)) / (epochs + 1)
    assert (alphas <= 2.001 * smoothed).all()
    assert (raw > 6 * smoothed).any()
