"""The optimizers that can be compared and scored by name: ours, the peers, and a user's."""

import dataclasses
import functools
import importlib
import inspect
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple, cast

import jax
import optax

import stepadapt
from stepadapt.bench import directions, peers
from stepadapt.bench.scoring import weights
from stepadapt.bench.search import Strategy, run_proximal_trials, run_random_trials
from stepadapt.bench.task import Task
from stepadapt.bench.tasks import Spec
from stepadapt.bench.train import Trainer
from stepadapt.core import checks

Factory = Callable[..., optax.GradientTransformation]
Optimizer = str | optax.GradientTransformation | Factory
Optimizers = str | Iterable[str] | Mapping[str, Optimizer]

_EPOCHS = 40  # Barzilai-Borwein's epoch is a share of the run, so that it has no setting by task


class OptimizerFactoryArguments(NamedTuple):
    """All that an untuned optimizer may be told. A factory is passed those that it names.

    Attributes:
        total_steps: The declared length of the run.
        weight_decay: Decoupled, as in AdamW.
        warm_up: 5% of the steps that will really be taken.
        lower_bound: No batch loss is below it; `None` if none is known.
        batch_norm: Whether the model keeps batch statistics.
    """

    total_steps: int
    weight_decay: float
    warm_up: float
    lower_bound: float | None = 0.0
    batch_norm: bool = False

    @classmethod
    def from_task(
        cls, task: Task, spec: Spec | None, steps: int | None = None
    ) -> "OptimizerFactoryArguments":
        """Returns the arguments for a task's weight decay, and by default for its own length."""
        _, aux = jax.eval_shape(task.init, task.data, jax.random.key(0))
        return cls(
            steps or (spec and spec.declared_steps) or task.steps,
            task.weight_decay,
            directions.WARM_UP * (steps or task.steps),
            spec.lower_bound if spec else 0.0,
            any(weights.get_batch_statistics_mask(aux)),
        )


@dataclasses.dataclass(frozen=True)
class Candidate:
    """An optimizer that can be built for any task.

    Attributes:
        factory: Builds it from the fields of `OptimizerFactoryArguments` that it names.
        baseline: The tuned baseline that shares its direction.
        default_decay: Whether the benchmark leaves it its default weight decay. Others are given
            their baseline's.
        traces_boldness: Whether `factory` is passed `boldness` as a traced setting, so that the
            default run and a search share one compilation.
        observes_validation: Whether it is trained with validation gradients. They adapt its weight
            decay, so it is never given one.
        search: The strategy that selects its boldness, if it is not left at 1.
    """

    factory: Factory
    baseline: str = "adam"
    default_decay: bool = False
    traces_boldness: bool = False
    observes_validation: bool = False
    search: Strategy | None = None

    @property
    def takes_weight_decay(self) -> bool:
        """Whether it can be given a decoupled weight decay."""
        accepts = "weight_decay" in inspect.signature(self.factory).parameters
        return accepts and not self.observes_validation

    def get_default_settings(self) -> dict[str, float]:
        """Returns the traced settings of an untuned run."""
        return {"boldness": 1.0} if self.traces_boldness else {}

    def get_trained_variant(self, task: Task) -> "Candidate":
        """Returns the candidate that the loop compiles on `task`. Equal ones share their runs."""
        observes = self.observes_validation and task.validation_batch_loss is not None
        return dataclasses.replace(self, observes_validation=observes, search=None)

    def build(
        self, arguments: OptimizerFactoryArguments, **settings: Any
    ) -> optax.GradientTransformation:
        """Builds the optimizer for one run."""
        accepted = set(inspect.signature(self.factory).parameters)
        if not self.takes_weight_decay or (self.default_decay and not arguments.weight_decay):
            accepted.discard("weight_decay")
        named = {name: value for name, value in arguments._asdict().items() if name in accepted}
        tx = self.factory(**named, **settings)
        if not isinstance(tx, optax.GradientTransformation):
            raise ValueError(f"A factory must return an Optax optimizer, got {tx!r:.80}.")
        return tx


def share_trainers(
    task: Task, create_trainer: Callable[[Candidate], Trainer]
) -> Callable[[Candidate], Trainer]:
    """Memoizes `create_trainer` by each candidate's `get_trained_variant(task)`."""
    variants, trainers = [], []  # not a dict, since a user's factory may not be hashable

    def get_trainer(candidate: Candidate) -> Trainer:
        if (variant := candidate.get_trained_variant(task)) not in variants:
            trainers.append(create_trainer(variant))
            variants.append(variant)
        return trainers[variants.index(variant)]

    return get_trainer


def _auto_over(direction: str, total_steps: int, weight_decay: float) -> Any:
    return stepadapt.auto(
        total_steps, directions.DIRECTIONS[direction](), weight_decay=weight_decay
    )


def _over_mean(factory: Factory, weight_decay: float) -> Any:
    return factory(weight_decay=peers.MEAN_OVER_SUM * weight_decay)


def _bb(total_steps: int, weight_decay: float) -> Any:
    epoch = max(total_steps // _EPOCHS, 1)
    return _over_mean(functools.partial(stepadapt.bb_momentum, epoch), weight_decay)


def _over_adam(rule: Factory, weight_decay: float) -> Any:
    return stepadapt.adapt(optax.adam(1.0), rule(weight_decay=weight_decay))


def _auto_open_ended(weight_decay: float | None = None) -> Any:
    return stepadapt.auto() if weight_decay is None else stepadapt.auto(weight_decay=weight_decay)


def _for_each_direction(prefix: str, factory: Factory) -> dict[str, Candidate]:
    return {
        f"{prefix}-{name}": Candidate(functools.partial(factory, name), name)
        for name in ("adam", "muon", "momentum")
    }


def _like_momentum(factory: Factory) -> Candidate:
    return Candidate(functools.partial(_over_mean, factory), "momentum")


_AUTO = Candidate(stepadapt.auto, default_decay=True, traces_boldness=True)
OURS = {
    "auto": _AUTO,
    "auto-validation": dataclasses.replace(_AUTO, observes_validation=True),
    "auto-tuned": dataclasses.replace(_AUTO, search=run_proximal_trials),
    "auto-random-search": dataclasses.replace(_AUTO, search=run_random_trials),
    "auto-same-decay": Candidate(stepadapt.auto),
    "auto-open-ended": Candidate(_auto_open_ended, default_decay=True),
    **_for_each_direction("auto", _auto_over),
    "pq": _like_momentum(stepadapt.pq_momentum),
    "hd": _like_momentum(stepadapt.hd_momentum),
    "bb": Candidate(_bb, "momentum"),
    "expected-descent": _like_momentum(stepadapt.expected_descent_sgd),
    "pq-adam": Candidate(functools.partial(_over_adam, stepadapt.scale_by_proximal_quadratic)),
    "hd-adam": Candidate(functools.partial(_over_adam, stepadapt.scale_by_hypergradient)),
}
PEERS = {
    "prodigy": Candidate(peers.prodigy),
    "d-adapt": Candidate(peers.d_adapt),
    "dog": Candidate(peers.dog, "momentum"),
    "momo": Candidate(peers.momo),
    "schedule-free": Candidate(peers.schedule_free),
    **_for_each_direction("mechanic", peers.mechanic),
    "adam": Candidate(peers.adam),
}
NAMED = OURS | PEERS
GROUPS = {"ours": list(OURS), "peers": list(PEERS)}


def by_label(optimizers: Optimizers) -> dict[str, Optimizer]:
    """A dict of optimizers from a dict, a name, or a list of names and groups."""
    if isinstance(optimizers, Mapping):
        labelled = {str(label): optimizer for label, optimizer in optimizers.items()}
    else:
        alone = isinstance(optimizers, str | optax.GradientTransformation) or callable(optimizers)
        names: list[Any] = [optimizers] if alone else list(optimizers)
        if not all(isinstance(name, str) for name in names):
            raise ValueError("Give your own optimizers labels, in a dict: {'mine': optimizer}.")
        labelled = {each: each for name in names for each in GROUPS.get(name, [name])}
    if not labelled:
        raise ValueError("optimizers is empty. Name at least one, such as 'auto'.")
    return dict(labelled)


def resolve(optimizer: Optimizer, also_known: Iterable[str] = ()) -> Candidate:
    """A candidate from a name, `module:factory`, a factory or an Optax optimizer."""
    if isinstance(optimizer, str) and ":" not in optimizer:
        return NAMED[
            checks.require_one_of("optimizer", optimizer, [*NAMED, *also_known, "module:factory"])
        ]
    found: Any = _import(optimizer) if isinstance(optimizer, str) else optimizer
    if isinstance(found, optax.GradientTransformation):
        return Candidate(lambda: found)
    if not callable(found):
        raise ValueError(
            f"{optimizer!r:.80} is not an Optax optimizer, or a function that makes one."
        )
    for name, parameter in inspect.signature(found).parameters.items():
        variadic = parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
        if (
            parameter.default is parameter.empty
            and not variadic
            and name not in OptimizerFactoryArguments._fields
        ):
            raise ValueError(
                f"The factory {optimizer!r} needs `{name}`, but is only offered "
                f"{', '.join(OptimizerFactoryArguments._fields)}. "
                "Wrap it in a function that takes no others."
            )
    return Candidate(cast(Factory, found))


def _import(name: str) -> Any:
    module, _, attribute = name.partition(":")
    try:
        return getattr(importlib.import_module(module), attribute)
    except (ImportError, AttributeError, ValueError) as error:
        raise ValueError(
            f"Cannot load the optimizer {name!r}: {error}. Write module:factory, with the module "
            "installed or in the current folder."
        ) from error
