"""Optax transformations that set the step size during training."""

import importlib
from typing import Any

from stepadapt import models
from stepadapt.averaging import eval_params
from stepadapt.checkpoints import upgrade
from stepadapt.core.adapt import adapt
from stepadapt.core.options import Options
from stepadapt.core.rule import Rule
from stepadapt.core.step import Step
from stepadapt.diagnostics import diagnostics, step_size, step_sizes
from stepadapt.directions.layout import layout
from stepadapt.directions.momentum import momentum
from stepadapt.directions.muon import muon
from stepadapt.optimizers import (
    auto,
    bb_momentum,
    expected_descent_sgd,
    hd_momentum,
    pq_momentum,
)
from stepadapt.rules.barzilai_borwein import scale_by_barzilai_borwein
from stepadapt.rules.expected_descent import scale_by_expected_descent
from stepadapt.rules.horizon import scale_by_horizon
from stepadapt.rules.hypergradient import scale_by_hypergradient
from stepadapt.rules.proximal import scale_by_proximal
from stepadapt.rules.proximal_quadratic import scale_by_proximal_quadratic
from stepadapt.rules.weight_decay import observe_validation
from stepadapt.tuning import tune_step_size

__version__ = "0.1.0"

__all__ = [
    "Options",
    "Rule",
    "Step",
    "adapt",
    "auto",
    "bb_momentum",
    "diagnostics",
    "eval_params",
    "expected_descent_sgd",
    "hd_momentum",
    "layout",
    "models",
    "momentum",
    "muon",
    "observe_validation",
    "pq_momentum",
    "scale_by_barzilai_borwein",
    "scale_by_expected_descent",
    "scale_by_horizon",
    "scale_by_hypergradient",
    "scale_by_proximal",
    "scale_by_proximal_quadratic",
    "step_size",
    "step_sizes",
    "tune_step_size",
    "upgrade",
]


def __getattr__(name: str) -> Any:
    """Loads `plot` and `bench` on first use, since they need Matplotlib and Flax."""
    if name in ("bench", "plot"):
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
