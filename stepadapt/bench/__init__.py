"""Comparing optimizers on your own model, and scoring them on the benchmark.

This needs the `bench` extra.
"""

from stepadapt.bench.comparison import Comparison, compare
from stepadapt.bench.scoring.report import Report
from stepadapt.bench.suite import score
from stepadapt.bench.task import Task
from stepadapt.bench.train import Run

__all__ = ["Comparison", "Report", "Run", "Task", "compare", "score"]
