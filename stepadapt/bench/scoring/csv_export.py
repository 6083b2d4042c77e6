"""Formats scores as the CSV file that accompanies a report."""

import csv
import io
import itertools
import math
from collections.abc import Iterator, Sequence

from stepadapt.bench import tasks
from stepadapt.bench.scoring import statistics
from stepadapt.bench.scoring.evaluation import MUON_OR_SOAP, OptimizerScores
from stepadapt.bench.scoring.results import REPORTED_METRICS
from stepadapt.bench.train import SHARES


def format_csv(optimizers: Sequence[OptimizerScores]) -> str:
    """Returns CSV text with a row for each optimizer, task and one of `SHARES`."""
    records = [
        record
        for scores, share in itertools.product(optimizers, SHARES)
        for record in _generate_records(scores, share)
    ]
    text = io.StringIO()
    writer = csv.DictWriter(text, list(records[0]) if records else [], lineterminator="\n")
    writer.writeheader()
    writer.writerows(records)
    return text.getvalue()


def _generate_records(scores: OptimizerScores, share: float) -> Iterator[dict[str, str | None]]:
    """Yields a record for each task. A figure that does not exist is empty."""
    # The quote keeps a spreadsheet from evaluating the label as a formula.
    label = "'" * scores.label.lstrip().startswith(("=", "+", "-", "@")) + scores.label
    baselines = {"muon_or_soap": MUON_OR_SOAP, "own_baseline": None}
    time_ratios = {
        f"time_ratio_vs_{'search' if x else 'one_run'}{'_with_compilation' * y}": (
            scores.compute_time_ratios(share, include_search=x, include_compilation=y)
        )
        for x, y in itertools.product((False, True), repeat=2)
    }
    for name, evaluation in scores.evaluate_tasks(share).items():
        result, measurement = scores.results[name], scores.results[name].get_measurement(share)
        figures = {
            "share": share,
            "test_metric": statistics.compute_mean(measurement.held_out),
            "training_loss": statistics.compute_mean(measurement.losses),
            "speedup": evaluation.speedup,
            "is_capped": evaluation.is_capped,
            "training_speedup": evaluation.training_speedup,
            **{column: ratios.get(name, math.nan) for column, ratios in time_ratios.items()},
            "is_plain_run": result.is_plain_run,
            "seed_count": len(measurement.losses),
            "diverged_count": sum(not math.isfinite(loss) for loss in measurement.losses),
            "seconds": measurement.seconds,
            "compile_seconds": measurement.compile_seconds,
            **{key: measurement.reported.get(key, math.nan) for key in REPORTED_METRICS},
            **{
                key: measurement.settings.get(key, math.nan)
                for key in ("rate", "weight_decay", "momentum", "boldness")
            },
        }
        yield {
            "optimizer": label,
            "task": name,
            "workload": tasks.spec(name).workload,
            "group": tasks.group(name),
            "own_baseline": result.baseline,
            "vs_adam": evaluation.outcome,
            "vs_default_adam": evaluation.default_adam_outcome,
            **{
                f"vs_{column}": getattr(scores.evaluate_tasks(share, x).get(name), "outcome", "")
                for column, x in baselines.items()
            },
            **{key: "" if math.isnan(x) else f"{x:.5g}" for key, x in figures.items()},
        }
