"""Tuned baselines: the best settings at each budget of steps, found by a local search."""

import collections
import dataclasses
import functools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from stepadapt.bench import directions, files, tasks, workers
from stepadapt.bench.scoring.fingerprints import compute_task_fingerprint
from stepadapt.bench.scoring.results import Measurement
from stepadapt.bench.store import stored_run
from stepadapt.bench.train import CHECKPOINT_SHARES, SHARES, Build, Run, Trainer, steps_at

SHIPPED = Path(__file__).parent / "baselines"
TUNING_SEED = 0

# These are stored beside the tuned directions. The first is Adam tuned on the training loss, and
# the second default Adam, as read at each of `SHARES`.
TRAINING, DEFAULT_ADAM = "adam-training", "default-adam"

_LAST_EXPONENT = 40  # where a search stops if the result never turns up again
_SWEPT_AT = -3  # runs this short are cheap, and their best rate is near that of longer ones
_WIDE = (1 / 64, 1 / 16, 1 / 4, 1, 4, 16)
_WEIGHT_DECAYS = (0.0, 0.1)
_ONE_LENGTH_WEIGHT_DECAYS = (0.0, 0.1, 1.0)
_EARLY_STOPPING_SHARES = CHECKPOINT_SHARES[1::2]
MAX_ONE_LENGTH_RUNS = 12
_MOMENTA = (0.5, 0.8, 0.9, 0.95, 0.98)
_DEFAULT_ADAM_SEEDS = 5  # at least, since their spread decides what counts as a loss
_SPARE_SEEDS = 10_000  # further tuning seeds start here, where no reporting seed reaches

Settings = dict[str, float]


def best_exponent(loss: Callable[[int], float], start: Sequence[int], margin: int) -> int:
    """The exponent with the lowest loss, once the `margin` on each side of it have been tried."""
    losses = {exponent: loss(exponent) for exponent in start}
    while True:
        best = min(sorted(losses), key=losses.__getitem__)
        around = range(max(best - margin, -_LAST_EXPONENT), min(best + margin, _LAST_EXPONENT) + 1)
        if not (missing := [exponent for exponent in around if exponent not in losses]):
            return best
        losses |= {exponent: loss(exponent) for exponent in missing}


def trainer(
    name: str,
    build: Build,
    shares: Sequence[float] | None = None,
    *,
    observes_validation: bool = False,
) -> Trainer:
    """A trainer that follows a task's recipe.

    By default it evaluates a run at `SHARES`, and a GAN at all of `CHECKPOINT_SHARES`.
    """
    spec = tasks.spec(name)
    if shares is None:
        shares = CHECKPOINT_SHARES if spec.workload == "game" else SHARES
    options = {"clip": spec.clip, "shares": shares, "observes_validation": observes_validation}
    return Trainer(tasks.build(name), build, workers.clock(), **options)


@functools.lru_cache(maxsize=1)
def _baseline_trainer(name: str, baseline: str, shares: Sequence[float]) -> Trainer:
    return trainer(name, functools.partial(directions.baseline, baseline), shares)


def baseline_runner(
    name: str, baseline: str, store: Path, shares: Sequence[float] = ()
) -> Callable[[int, int, Settings], Run]:
    """`run(seed, steps, settings)` for one baseline on one task, all on one compilation."""
    shared = _baseline_trainer(name, baseline, shares)
    return lambda seed, steps, settings: stored_run(
        store, shared, seed, steps, total_steps=steps, **settings
    )


class Plan(NamedTuple):
    """How a baseline is tuned.

    Attributes:
        doublings: The budgets, as powers of 2 times the task's steps.
        sweep: The rates tried at the first budget, as powers of 2. The search goes on past either
            end if it must.
        seeds: The number that the best settings are reported on.
        varied: The budgets at which decay and momentum are searched, besides the rate.
        wide: Whether far-off rates are tried at the task's own length, with each decay.
    """

    doublings: Sequence[int]
    sweep: Sequence[int]
    seeds: int
    varied: Sequence[int]
    wide: bool


def plan(name: str, baseline: str) -> Plan:
    """Adam gets the most, since it is the measure of the headline and of the early stops."""
    spec, sweep = tasks.spec(name), range(-16, 3, 2)
    if baseline in ("adam", TRAINING):
        whole = Plan((-6, -4, -3, -2, -1, 0, 1, 2), sweep, spec.seeds, range(-3, 3), True)
    else:
        overfits = spec.workload in ("short-data", "fine-tune")
        whole = Plan(range(-3, 2), sweep, spec.seeds, range(-3, 1), overfits)
    match tasks.group(name):
        case "large":  # minutes a run
            doublings = [each for each in whole.doublings if each <= 1]
            return Plan(doublings, range(-13, -6, 2), 1, (-3, 0), False)
        case "generated":  # only ever one of many in a mean
            return whole._replace(seeds=1)
    return whole


def _get_margin(doubling: int) -> int:
    """Short runs are cheap and noisy, so two learning rates on each side must be worse."""
    return 2 if doubling < -1 else 1


def _get_weight_decays(name: str) -> list[float]:
    return sorted({*_WEIGHT_DECAYS, tasks.spec(name).weight_decay})


def _get_tuning_seeds(seed_count: int) -> list[int]:
    """One seed, unless the task is so noisy that its recipe asks for six or more."""
    return [TUNING_SEED, *range(_SPARE_SEEDS, _SPARE_SEEDS + seed_count // 3 - 1)]


def count_minimum_runs(name: str, baseline: str, doubling: int) -> int:
    """Returns a lower bound on the runs of `search` at a budget up to the task's own length."""
    protocol, decay_count = plan(name, baseline), len(_get_weight_decays(name))
    # The sweep and the wide grid skip every other exponent, so the best one's neighbors are extra.
    if protocol.wide and doubling == 0:
        count = decay_count * len(_WIDE) + 2
    else:
        count = len(protocol.sweep) + 2 if doubling == _SWEPT_AT else 2 * _get_margin(doubling) + 1
        count += doubling in protocol.varied  # one other weight decay
    count += baseline == "muon" and doubling in protocol.varied  # one other momentum
    return count * len(_get_tuning_seeds(protocol.seeds))


class SearchCost(NamedTuple):
    """What it took to tune a baseline for the task's own length.

    Attributes:
        full_run_count: The runs of that length.
        shorter_run_count: The shorter runs that gave that search its starting point.
        relative_steps: The steps of all those runs, over the task's length.
        is_lower_bound: Whether a count was not recorded, and is `count_minimum_runs` instead.
    """

    full_run_count: int
    shorter_run_count: int
    relative_steps: float
    is_lower_bound: bool


def compute_search_cost(name: str, baseline: str, budgets: Sequence[Measurement]) -> SearchCost:
    """Sums the runs from the initial sweep up to the task's own length."""
    steps = tasks.spec(name).steps
    if is_tuned_at_one_length(name):
        run_count = at_steps(budgets, steps).search_run_count
        return SearchCost(run_count, 0, run_count, False)
    recorded = {
        doubling: at_steps(budgets, steps_at(2.0**doubling, steps)).search_run_count
        for doubling in range(_SWEPT_AT, 1)
    }
    counts = {x: count or count_minimum_runs(name, baseline, x) for x, count in recorded.items()}
    relative_steps = sum(count * 2.0**doubling for doubling, count in counts.items())
    shorter_run_count = sum(counts.values()) - counts[0]
    return SearchCost(counts[0], shorter_run_count, relative_steps, not all(recorded.values()))


def search(
    result: Callable[[Settings], float],
    start: Settings,
    choices: Mapping[str, Sequence[float]],
    doubling: int,
    also: Sequence[int] = (),
    wide: bool = False,
) -> Settings:
    """The best settings that can be reached from `start` by moving to a better neighbour.

    Args:
        result: Lower is better.
        start: The rate, and a value for each of `choices`.
        choices: For each setting but the rate, its values in order.
        doubling: The budget, as a power of 2 times the task's steps.
        also: Other rates to start from, as powers of 2.
        wide: Whether to try far-off rates, with each weight decay.
    """
    # A run longer than the task's is dear, and its best rate is seldom above a shorter one's.
    highest = start["rate"] if doubling > 0 else math.inf

    def with_best_rate(settings: Settings, others: Sequence[int] = ()) -> Settings:
        def at(exponent: int) -> float:
            return (
                result(settings | {"rate": 2.0**exponent}) if 2**exponent <= highest else math.inf
            )

        exponents = [round(math.log2(settings["rate"])), *others]
        return settings | {"rate": 2.0 ** best_exponent(at, exponents, _get_margin(doubling))}

    best = with_best_rate(start, also)
    if wide:
        # Held-out results can have several valleys: a low rate limits overfitting, and so does a
        # high one with decay.
        distant = [
            best | {"rate": best["rate"] * factor, "weight_decay": decay}
            for decay in choices["weight_decay"]
            for factor in _WIDE
        ]
        best = with_best_rate(min([best, *distant], key=result))
    for key, values in choices.items():
        index = values.index(best[key])
        rivals = [best | {key: values[i]} for i in (index - 1, index + 1) if 0 <= i < len(values)]
        if rivals and result(rival := min(rivals, key=result)) < result(best):
            best = with_best_rate(rival)
    return best


def tune(
    name: str, baseline: str, store: Path, weight_decay: float | None = None
) -> list[Measurement]:
    """The best settings at each of the `plan`'s budgets, and their results on other seeds.

    Args:
        name: The task.
        baseline: One of `directions.BASELINES`, or `TRAINING`.
        store: The folder for runs.
        weight_decay: Holds the decay at this value.
    """
    spec, (doublings, sweep, seeds, varied, wide) = tasks.spec(name), plan(name, baseline)
    run = baseline_runner(name, "adam" if baseline == TRAINING else baseline, store)
    decays = _get_weight_decays(name)
    choices: dict[str, Any] = {"weight_decay": decays if weight_decay is None else [weight_decay]}
    start = {
        "rate": 2.0 ** sweep[0],
        "weight_decay": spec.weight_decay if weight_decay is None else weight_decay,
    }
    if baseline == "muon":
        choices["momentum"], start["momentum"] = _MOMENTA, 0.9
    tuning_seeds, tried = _get_tuning_seeds(seeds), collections.defaultdict(set)

    def result(steps: int, settings: Settings) -> float:
        tried[steps].add(frozenset(settings.items()))
        runs = [run(seed, steps, settings) for seed in tuning_seeds]
        return sum(x.loss if baseline == TRAINING else x.measure("selection") for x in runs)

    # In a short run of reinforcement learning the best rate may be one that learns nothing, and
    # from there no neighbour is better. So longer runs also start from default Adam's rate.
    usual = [round(math.log2(spec.default_adam.rate)) + up for up in (0, 2)]
    found: dict[int, Measurement] = {}
    for doubling in sorted(doublings, key=lambda each: abs(each - _SWEPT_AT)):
        steps = steps_at(2.0**doubling, spec.steps)
        nearest = min(found, key=lambda each: abs(each - doubling), default=None)
        best = search(
            functools.partial(result, steps),
            start if nearest is None else found[nearest].settings,
            choices if doubling in varied else {},
            doubling,
            sweep if nearest is None else usual if _SWEPT_AT < doubling <= 0 else (),
            wide and doubling == 0,
        )
        measurement = Measurement.from_runs([run(1 + i, steps, best) for i in range(seeds)], best)
        run_count = len(tried[steps]) * len(tuning_seeds)
        found[doubling] = measurement._replace(search_run_count=run_count)
    return [found[doubling] for doubling in sorted(found)]


def is_tuned_at_one_length(name: str) -> bool:
    """Returns whether the task's baselines come from `tune_at_one_length`, as a test task's do."""
    return tasks.group(name) == "test"


def get_baseline_shares(name: str) -> Sequence[float]:
    """Returns the checkpoints among which a tuned baseline's run may stop early.

    An agent's metric is a mean over the whole run, and it has no validation split to stop by.
    """
    stops_early = is_tuned_at_one_length(name) and tasks.spec(name).workload != "reinforcement"
    return _EARLY_STOPPING_SHARES if stops_early else ()


def search_with_run_limit(
    compute_metric: Callable[[Settings], float], start: Settings, max_run_count: int
) -> tuple[Settings, int]:
    """Searches the rate and the weight decay from `start`. Returns the best, and the run count."""
    metrics: dict[frozenset[tuple[str, float]], float] = {}

    def get_metric(settings: Settings) -> float:
        key = frozenset(settings.items())
        if key not in metrics and len(metrics) < max_run_count:
            metrics[key] = compute_metric(settings)
        return metrics.get(key, math.inf)

    return search(get_metric, start, {"weight_decay": _ONE_LENGTH_WEIGHT_DECAYS}, 0), len(metrics)


def tune_at_one_length(name: str, baseline: str, store: Path, initial_rate: float) -> Measurement:
    """Tunes a baseline at the task's length, and measures its best checkpoint on other seeds."""
    spec = tasks.spec(name)
    run = baseline_runner(name, baseline, store, get_baseline_shares(name))

    def compute_metric(settings: Settings) -> float:
        return _stop_early(run(TUNING_SEED, spec.steps, settings)).measure("selection")

    # Both other weight decays are neighbors of the middle one.
    start = {"rate": initial_rate, "weight_decay": _ONE_LENGTH_WEIGHT_DECAYS[1]}
    best, run_count = search_with_run_limit(compute_metric, start, MAX_ONE_LENGTH_RUNS)
    runs = [_stop_early(run(1 + index, spec.steps, best)) for index in range(spec.seeds)]
    return Measurement.from_runs(runs, best)._replace(search_run_count=run_count)


def _stop_early(run: Run) -> Run:
    """Returns the run with its best checkpoint's metrics, and the whole run's steps and time."""
    checkpoint = run.find_best_checkpoint()
    return dataclasses.replace(run, metrics={name: checkpoint[name] for name in run.metrics})


def run_default_adam(name: str, store: Path, seeds: Iterable[int]) -> list[Run]:
    """Runs the task's default Adam once for each seed."""
    spec = tasks.spec(name)
    arguments = spec.default_adam, spec.declared_steps or spec.steps, spec.weight_decay
    adam = trainer(name, functools.partial(directions.build_default_adam, *arguments))
    return [stored_run(store, adam, seed, spec.steps) for seed in seeds]


def count_default_adam_seeds(name: str) -> int:
    """Returns the number of seeds that default Adam is run on."""
    seed_count = plan(name, "adam").seeds
    if is_tuned_at_one_length(name):
        return seed_count
    return max(seed_count, _DEFAULT_ADAM_SEEDS) if seed_count > 1 else 2


def at_steps(measurements: Sequence[Measurement], steps: int) -> Measurement:
    """The measurement after exactly that many steps."""
    return next(measurement for measurement in measurements if measurement.steps == steps)


def read_baselines(name: str, folder: Path) -> dict[str, list[Measurement]]:
    """The task's baselines in `folder`, unless they were tuned for another recipe."""
    path = folder / f"{name}.json"
    content: dict[str, Any] = files.read_json(path) if path.exists() else {}
    if content.pop("task_fingerprint", None) != compute_task_fingerprint(name):
        return {}
    return {baseline: [Measurement(**row) for row in rows] for baseline, rows in content.items()}


def known_baselines(name: str, out: Path, shipped: bool = True) -> dict[str, list[Measurement]]:
    """The task's baselines in a benchmark's output folder, and then the shipped ones."""
    return (read_baselines(name, SHIPPED) if shipped else {}) | read_baselines(
        name, out / "baselines"
    )


def _write_baselines(name: str, out: Path, baselines: Mapping[str, Sequence[Measurement]]) -> None:
    rows = {
        key: [each.to_json() for each in measurements] for key, measurements in baselines.items()
    }
    content = {"task_fingerprint": compute_task_fingerprint(name), **rows}
    files.write_json(out / "baselines" / f"{name}.json", content)


def _measured(
    name: str, baseline: str, store: Path, known: Mapping[str, Sequence[Measurement]]
) -> list[Measurement]:
    if baseline == DEFAULT_ADAM:
        runs = run_default_adam(name, store, range(1, 1 + count_default_adam_seeds(name)))
        return [Measurement.from_runs([run.at(share) for run in runs]) for share in SHARES]
    if is_tuned_at_one_length(name):
        # A schedule that decays to zero has a higher best rate than default Adam's. The other
        # directions start from tuned Adam's rate.
        rate = 4 * tasks.spec(name).default_adam.rate
        rate = rate if baseline == "adam" else known["adam"][0].settings["rate"]
        return [tune_at_one_length(name, baseline, store, rate)]
    if baseline == TRAINING:
        decay = at_steps(known["adam"], tasks.spec(name).steps).settings["weight_decay"]
        return tune(name, baseline, store, decay)
    return tune(name, baseline, store)


def _always_needed(name: str) -> list[str]:
    if is_tuned_at_one_length(name):
        return ["adam", DEFAULT_ADAM]
    # A game or a policy has no training objective whose value means anything.
    has_objective = tasks.spec(name).workload not in ("reinforcement", "game")
    return ["adam", TRAINING, DEFAULT_ADAM] if has_objective else ["adam", DEFAULT_ADAM]


def tuned_baselines(
    name: str, wanted: Sequence[str], out: Path, shipped: bool = True
) -> dict[str, list[Measurement]]:
    """A task's baselines: those that every score needs, the `wanted`, and any others known.

    Those not yet known are tuned now, and saved in `out`.
    """
    known = known_baselines(name, out, shipped)
    for baseline in [*_always_needed(name), *wanted]:
        if baseline not in known:
            known[baseline] = _measured(name, baseline, out / "runs", known)
            # Read only now, since another process may have added its own meanwhile.
            own = known_baselines(name, out, shipped=False)
            _write_baselines(name, out, own | {baseline: known[baseline]})
    return known


def retune(name: str, baselines: Sequence[str], out: Path) -> None:
    """Tunes these even if they are known, and saves them with the rest, as a file fit to ship."""
    known = known_baselines(name, out)
    with_adam = _always_needed(name) if "adam" in baselines else []
    for baseline in dict.fromkeys([*with_adam, *baselines]):
        known[baseline] = _measured(name, baseline, out / "runs", known)
        _write_baselines(name, out, known)
