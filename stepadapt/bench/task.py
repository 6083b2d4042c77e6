"""What the training loop needs to know about a problem."""

import dataclasses
import inspect
import itertools
import sys
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from stepadapt.core import checks

if TYPE_CHECKING:
    from flax import nnx

Tree = Any
Metrics = dict[str, jax.Array]
Loss = Callable[[Any, Any], jax.Array]

# Enough rows for a steady score; more would make scoring dearer than a short run.
SCORED_ROWS = 4096
# Scoring in pieces bounds the memory that a large model's activations take.
_SCORED_AT_ONCE = 256


def _unchanged(params: Tree) -> Tree:
    return params


@dataclasses.dataclass(frozen=True, eq=False)
class Task:
    """A training problem, as pure functions. `Task.from_flax` builds one from a model.

    `aux` is whatever changes during training without being optimized: batch statistics, a
    target network, a buffer of episodes.

    Attributes:
        name: Shown in tables and plots.
        init: `(data, key) -> (params, aux)`.
        loss: `(params, aux, data, key) -> (loss, aux)`. It draws its batch from `data` by `key`.
        evaluate: `(params, aux, data) -> metrics`. `"loss"` is the training objective on a large
            fixed sample. The others are optional. `"held_out"` is what the task's user wants, such
            as a held-out loss or a distance from the true solution, and lower is better.
            `"selection"` is the same measure on another split, for tuning. `"accuracy"`,
            `"forgetting"` and `"validation_loss"` are only reported.
        data: A tree of arrays.
        steps: The length of a run.
        weight_decay: Decoupled weight decay, for the optimizer to apply.
        project: Applied to the parameters after each update.
        reads_progress: Whether `loss` is given `{**data, "progress": step / steps}` as its data,
            so that an event can fall at a share of any run.
        validation_batch_loss: `(params, aux, data, key) -> loss` in evaluation mode, on one batch
            of the split that `"selection"` is measured on. `auto-validation` takes its gradient.
            It is given the same `data` as `loss`.
    """

    name: str
    init: Callable[[Tree, jax.Array], tuple[Tree, Tree]]
    loss: Callable[[Tree, Tree, Tree, jax.Array], tuple[jax.Array, Tree]]
    evaluate: Callable[[Tree, Tree, Tree], Metrics]
    data: Tree = None
    steps: int = 1000
    weight_decay: float = 0.0
    project: Callable[[Tree], Tree] = _unchanged
    reads_progress: bool = False
    validation_batch_loss: Callable[[Tree, Tree, Tree, jax.Array], jax.Array] | None = None

    def __post_init__(self) -> None:
        checks.require_count("steps", self.steps)
        checks.require_non_negative("weight_decay", self.weight_decay)

    @classmethod
    def from_flax(
        cls,
        model: Any,
        loss: Loss,
        batches: Iterable[Any],
        *,
        batch_size: int | None = None,
        validation: tuple[Any, Any] | None = None,
        steps: int = 1000,
        weight_decay: float = 0.0,
        penalty: Callable[[Tree], jax.Array] | None = None,
        scored_rows: int | None = None,
        scored_training_rows: int | None = None,
        name: str | None = None,
    ) -> "Task":
        """Builds a supervised task from a Linen, NNX or Equinox model.

        Batch statistics and dropout are handled. A Linen model whose `__call__` has a `train`,
        `training` or `deterministic` argument gets it, and is initialised anew for each seed. An
        NNX or Equinox model starts from its present weights, and is left unchanged.

        Args:
            model: Called as `model(inputs)`. An Equinox model is mapped over the rows, with the
                axis name `"batch"`, and gets a `key` if it takes one. If it is stateful, pass
                the `(model, state)` pair of `eqx.nn.make_with_state`.
            loss: `loss(outputs, targets)`. If it gives an array, the mean is taken.
            batches: An iterable of `(inputs, targets)` pairs, or one such tuple with all the
                data. At most `steps` batches are read. Each step draws random rows from them.
            batch_size: Rows for each step; by default as many as the first batch has.
            validation: Held-out `(inputs, targets)`. The loss on one random half of them, without
                the penalty, is `"held_out"` (the test split), and that on the other
                `"selection"` (the validation split, which also gives validation gradients).
                Accuracy is reported where the targets are class indices, on all these rows or
                else on the training data.
            steps: The length of a run.
            weight_decay: Decoupled weight decay, for the optimizer to apply.
            penalty: A function of the parameters that is added to the loss.
            scored_rows: The most rows to score on. By default, 4096 of the training data and all
                of the validation data.
            scored_training_rows: Overrides `scored_rows` for the training data.
            name: By default, that of the model's class.

        Examples:
            >>> import flax.linen as nn, numpy as np, optax
            >>> x = np.random.default_rng(0).normal(size=(256, 4))
            >>> task = Task.from_flax(nn.Dense(1), optax.l2_loss, (x, x[:, :1]), batch_size=32)
            >>> task.name
            'Dense'
        """
        checks.require_count("steps", steps)
        checks.require_count("scored_rows", 1 if scored_rows is None else scored_rows)
        if scored_training_rows is None:
            scored_training_rows = scored_rows or SCORED_ROWS
        checks.require_count("scored_training_rows", scored_training_rows)
        train, first_size = _gather(batches, steps)
        size = first_size if batch_size is None else checks.require_count("batch_size", batch_size)
        data = {"train": train, "validation": validation and _gather([validation], 1)[0]}
        init_model, apply = _functional(model)

        def penalised(params: Tree, value: jax.Array) -> jax.Array:
            return value + penalty(params) if penalty else value

        def init(data: Tree, key: jax.Array) -> tuple[Tree, Tree]:
            return init_model(key, jax.tree.map(lambda x: x[:1], data["train"][0]))

        def batch_loss(params: Tree, aux: Tree, data: Tree, key: jax.Array) -> tuple[Any, Tree]:
            inputs, targets = draw(key, data["train"], size)
            outputs, aux = apply(params, aux, inputs, jax.random.fold_in(key, 1), True)
            return penalised(params, jnp.mean(loss(outputs, targets))), aux

        def evaluate(params: Tree, aux: Tree, data: Tree) -> Metrics:
            def score(rows: Tree) -> Metrics:
                outputs, _ = apply(params, aux, rows[0], jax.random.key(0), False)
                return {"loss": jnp.mean(loss(outputs, rows[1])), **_accuracy(outputs, rows[1])}

            index = _spread(data["train"], scored_training_rows)
            metrics = mean_over_rows(score, data["train"], index)
            metrics["loss"] = penalised(params, metrics["loss"])
            if data["validation"] is not None:
                validated = _validate(score, data["validation"], scored_rows)
                validation_loss = penalised(params, validated.pop("loss"))
                metrics |= {**validated, "validation_loss": validation_loss}
            return metrics

        def validation_batch_loss(params: Tree, aux: Tree, data: Tree, key: jax.Array) -> Any:
            _, indices = split_held_out_rows(data["validation"], scored_rows)
            batch_indices = draw(key, jnp.asarray(indices), size)
            inputs, targets = jax.tree.map(lambda x: x[batch_indices], data["validation"])
            outputs, _ = apply(params, aux, inputs, jax.random.fold_in(key, 1), False)
            return jnp.mean(loss(outputs, targets))

        name = name or type(model[0] if isinstance(model, tuple) else model).__name__
        task = cls(name, init, batch_loss, evaluate, data, steps, weight_decay)
        if data["validation"] is None or len(_spread(data["validation"], scored_rows)) == 1:
            return task  # a single held-out row is the test split
        return dataclasses.replace(task, validation_batch_loss=validation_batch_loss)


def draw(key: jax.Array, rows: Tree, size: int) -> Tree:
    """Random rows, with replacement; or all of them, if there are no more than `size`."""
    if size >= _length(rows):
        return rows
    index = jax.random.randint(key, (size,), 0, _length(rows))
    return jax.tree.map(lambda x: x[index], rows)


def _length(rows: Tree) -> int:
    return len(jax.tree.leaves(rows)[0])


def _gather(batches: Iterable[Any], limit: int) -> tuple[Tree, int]:
    """Joins batches into one `(inputs, targets)` pair, and gives the first one's size."""
    if isinstance(batches, tuple) and batches and not isinstance(batches[0], tuple | list):
        batches = [batches]
    pairs = list(itertools.islice(batches, limit))
    if not pairs:
        raise ValueError("batches is empty. Pass at least one (inputs, targets) pair.")
    for number, pair in enumerate(pairs):
        if not isinstance(pair, tuple | list) or len(pair) != 2:
            raise ValueError(
                f"Batch {number} is a {type(pair).__name__}, not an (inputs, targets) pair."
            )
        shapes = [np.shape(x) for x in jax.tree.leaves(pair)]
        if len({shape[:1] for shape in shapes}) != 1 or shapes[0][:1] in ((), (0,)):
            raise ValueError(
                f"Batch {number} has arrays of shapes {shapes[:4]}. Inputs and targets must be "
                "arrays with the same number of rows, and at least one."
            )
    joined = jax.tree.map(lambda *xs: jnp.asarray(np.concatenate(xs)), *map(tuple, pairs))
    return joined, _length(pairs[0])


def _accuracy(outputs: Any, targets: Any) -> Metrics:
    if not isinstance(outputs, jax.Array) or not isinstance(targets, jax.Array):
        return {}
    if not jnp.issubdtype(targets.dtype, jnp.integer) or outputs.shape[:-1] != targets.shape:
        return {}
    guess = outputs[..., 0] > 0 if outputs.shape[-1] == 1 else outputs.argmax(-1)
    return {"accuracy": jnp.mean(guess.astype(targets.dtype) == targets)}


def _spread(rows: Tree, limit: int | None) -> np.ndarray:
    """The numbers of at most `limit` evenly spread rows, so that sorted data is sampled fairly."""
    available = _length(rows)
    wanted = min(available, limit or available)
    return np.arange(wanted) * available // wanted


def mean_over_rows(score: Callable[[Tree], Tree], rows: Tree, index: np.ndarray) -> Tree:
    """The mean score on the indexed rows, in equal pieces. Fewer rows than pieces are left over."""
    pieces = -(-len(index) // _SCORED_AT_ONCE)
    index = index[: len(index) // pieces * pieces].reshape(pieces, -1)
    scores = jax.lax.map(lambda i: score(jax.tree.map(lambda x: x[i], rows)), index)
    return jax.tree.map(jnp.mean, scores)


def split_held_out_rows(rows: Tree, limit: int | None = None) -> list[np.ndarray]:
    """Returns the indices of the test split and of the validation split, at most `limit` in all."""
    indices = np.random.default_rng(0).permutation(_spread(rows, limit))
    return np.array_split(indices, 2) if len(indices) > 1 else [indices, indices]


def _validate(score: Callable[[Tree], Metrics], rows: Tree, limit: int | None) -> Metrics:
    """The mean score on the rows, and the loss on each of two random halves."""
    halves = split_held_out_rows(rows, limit)
    first, second = (mean_over_rows(score, rows, half) for half in halves)
    share = len(halves[0]) / sum(map(len, halves))
    whole = jax.tree.map(lambda a, b: share * a + (1 - share) * b, first, second)
    return {**whole, "held_out": first["loss"], "selection": second["loss"]}


def _functional(model: Any) -> tuple[Callable[..., Any], Callable[..., Any]]:
    """`init(key, inputs)` and `apply(params, aux, inputs, key, train)` for any kind of model."""
    if isinstance(model, nn.Module):
        return _functional_linen(model)
    # Some releases of NNX cannot be imported beside the newest JAX. Its users have done so.
    if (nnx := sys.modules.get("flax.nnx")) and isinstance(model, nnx.Module):
        return _functional_nnx(model)
    module, state = model if isinstance(model, tuple) and len(model) == 2 else (model, None)
    if (eqx := sys.modules.get("equinox")) and isinstance(module, eqx.Module):
        return _functional_equinox(eqx, module, state)
    raise ValueError(
        f"model must be an instance of a Linen, NNX or Equinox module, got {model!r:.80}. "
        "For anything else, build a Task from functions."
    )


def _functional_linen(model: nn.Module) -> tuple[Callable[..., Any], Callable[..., Any]]:
    accepted = inspect.signature(model.__call__).parameters  # pyright: ignore

    def mode(train: bool) -> dict[str, Any]:
        flags = {"train": train, "training": train, "deterministic": not train}
        return {name: flag for name, flag in flags.items() if name in accepted}

    def init(key: jax.Array, inputs: Any) -> tuple[Tree, Tree]:
        variables = dict(model.init(key, inputs, **mode(False)))
        return variables.pop("params"), variables

    def apply(params: Tree, aux: Tree, inputs: Any, key: jax.Array, train: bool) -> Any:
        variables = {"params": params, **aux}
        return model.apply(variables, inputs, rngs=key, mutable=list(aux), **mode(train))

    return init, apply


def _functional_nnx(model: "nnx.Module") -> tuple[Callable[..., Any], Callable[..., Any]]:
    from flax import nnx

    graph, *start = nnx.split(nnx.clone(model), nnx.Param, ...)

    def apply(params: Tree, aux: Tree, inputs: Any, key: jax.Array, train: bool) -> Any:
        module: Any = nnx.merge(graph, params, aux, copy=True)
        module.train() if train else module.eval()
        outputs = module(inputs)
        return outputs, nnx.split(module, nnx.Param, ...)[2]

    return lambda key, inputs: tuple(start), apply


def _functional_equinox(
    eqx: Any, model: Any, state: Any
) -> tuple[Callable[..., Any], Callable[..., Any]]:
    def is_state_index(node: Any) -> bool:
        return isinstance(node, eqx.nn.StateIndex)

    if state is None and any(map(is_state_index, jax.tree.leaves(model, is_leaf=is_state_index))):
        raise ValueError(
            f"model is a stateful {type(model).__name__}. "
            "Pass the (model, state) pair that eqx.nn.make_with_state returns."
        )
    initial_params, static = eqx.partition(model, eqx.is_inexact_array)
    takes_key = "key" in inspect.signature(model.__call__).parameters

    def apply(params: Tree, aux: Tree, inputs: Any, key: jax.Array, train: bool) -> Any:
        module = eqx.nn.inference_mode(eqx.combine(params, static), not train)

        def apply_to_row(row: Any, row_key: jax.Array) -> tuple[Any, Tree]:
            keywords = {"key": row_key} if takes_key else {}
            if aux is None:
                return module(row, **keywords), None
            # A call invalidates its `State`, and a rule may evaluate the loss twice in a step.
            return module(row, jax.tree.map(lambda x: x, aux), **keywords)

        row_keys = jax.random.split(key, _length(inputs))
        return jax.vmap(apply_to_row, out_axes=(0, None), axis_name="batch")(inputs, row_keys)

    return lambda key, inputs: (initial_params, state), apply
