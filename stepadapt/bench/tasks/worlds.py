"""What the reinforcement learning tasks share: Gymnax's environments, returns and replay."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from stepadapt.bench.task import Metrics, Task, Tree
from stepadapt.bench.tasks import parts

DISCOUNT = 0.99
MAX_TORQUE = 2.0  # of Pendulum-v1
# An episode's worst return, and the return that the metric is measured from: an upper bound, or 0
# for Breakout, whose return is unbounded.
_RETURNS = {
    "CartPole-v1": (0, 500),
    "Acrobot-v1": (-500, 0),
    "Pendulum-v1": (-3255, 0),
    "Breakout-MinAtar": (0, 0),
}
_REPLAY_ROWS = 16_384


class Transition(NamedTuple):
    """One step of each copy. `following` is what was seen before any reset."""

    seen: jax.Array
    action: jax.Array
    reward: jax.Array
    following: jax.Array
    terminated: jax.Array
    ended: jax.Array

    def target(self, value: jax.Array) -> jax.Array:
        """The reward plus the discounted `value` of what followed. A time limit is no real end."""
        return jax.lax.stop_gradient(self.reward + DISCOUNT * jnp.where(self.terminated, 0, value))


class Play(NamedTuple):
    """The copies' present episodes, and sums over those that have ended."""

    seen: jax.Array
    state: Any
    returns: jax.Array
    return_by_length: jax.Array
    length: jax.Array


class World:
    """Copies of a Gymnax environment that step together."""

    def __init__(self, name: str, copies: int) -> None:
        try:
            import gymnax  # pyright: ignore
        except ImportError as error:
            raise ValueError(
                f"The reinforcement tasks need Gymnax, which could not be imported ({error}). "
                "In the repository, run: pip install '.[rl]'"
            ) from error
        self.name, self.copies = name, copies
        self._env: Any = gymnax.make(name)[0]
        self.actions: int = self._env.num_actions

    def start(self, key: jax.Array) -> Play:
        seen, state = jax.vmap(self._env.reset)(jax.random.split(key, self.copies))
        seen = seen.reshape(self.copies, -1)
        return Play(seen, state, jnp.zeros(self.copies), jnp.zeros(()), jnp.zeros(()))

    def step(self, play: Play, action: jax.Array, key: jax.Array) -> tuple[Play, Transition]:
        seen, state, reward, terminated, truncated, info = jax.vmap(self._env.step)(
            jax.random.split(key, self.copies), play.state, action
        )
        seen, following = (x.reshape(self.copies, -1) for x in (seen, info["final_observation"]))
        ended, returns = terminated | truncated, play.returns + reward
        lengths = jnp.where(ended, play.state.time + 1, 0).astype(jnp.float32)
        return Play(
            seen,
            state,
            jnp.where(ended, 0, returns),
            play.return_by_length + lengths @ returns,
            play.length + lengths.sum(),
        ), Transition(play.seen, action, reward, following, terminated, ended)

    def judge(self, play: Play) -> Metrics:
        """The best return less the run's mean return, in which episodes count by their length."""
        worst, best = _RETURNS[self.name]
        mean = jnp.where(play.length > 0, play.return_by_length / play.length, worst)
        return parts.judged(best - mean)


def epsilon_greedy(values: jax.Array, progress: jax.Array, key: jax.Array) -> jax.Array:
    """The best actions, or random ones with a chance that falls from 1 to 0.05 by mid-run."""
    chance, which = jax.random.uniform(key, (2, len(values)))
    random = (which * values.shape[1]).astype(int)
    return jnp.where(chance < jnp.maximum(1 - 1.9 * progress, 0.05), random, values.argmax(1))


def off_policy(
    world: World,
    init: Callable[[jax.Array, jax.Array], Tree],
    act: Callable[[Tree, jax.Array, jax.Array, jax.Array], jax.Array],
    objective: Callable[[Tree, Tree, Transition, jax.Array], jax.Array],
    batch_size: int,
    target_rate: float = 1.0,
    target_period: int = 1,
) -> Task:
    """Before each update every copy takes one step, and a batch is drawn from the replay buffer.

    Args:
        world: Where the agent acts.
        init: `(key, seen) -> params`.
        act: `(params, seen, progress, key) -> actions`.
        objective: `(params, target_params, batch, key) -> loss`.
        batch_size: Transitions for each update.
        target_rate: How far the target network moves towards the parameters.
        target_period: Updates between those moves.
    """

    def start(data: Tree, key: jax.Array) -> tuple[Tree, Tree]:
        first, second = jax.random.split(key)
        play = world.start(first)
        params = init(second, play.seen)
        _, example = world.step(play, act(params, play.seen, jnp.zeros(()), key), key)
        replay = jax.tree.map(lambda x: jnp.zeros((_REPLAY_ROWS, *x.shape[1:]), x.dtype), example)
        return params, (jnp.int32(0), play, replay, params)

    def loss(params: Tree, aux: Tree, data: Tree, key: jax.Array) -> tuple[jax.Array, Tree]:
        count, play, replay, target = aux
        keys, fixed = jax.random.split(key, 4), jax.lax.stop_gradient(params)
        play, new = world.step(play, act(fixed, play.seen, data["progress"], keys[0]), keys[1])
        slot = count * world.copies % _REPLAY_ROWS
        replay = jax.tree.map(
            lambda old, x: jax.lax.dynamic_update_slice_in_dim(old, x, slot, 0), replay, new
        )
        filled = jnp.minimum((count + 1) * world.copies, _REPLAY_ROWS)
        index = (jax.random.uniform(keys[2], (batch_size,)) * filled).astype(int)
        rate = jnp.where(count % target_period == 0, target_rate, 0.0)
        target = optax.incremental_update(fixed, target, rate)
        value = objective(params, target, jax.tree.map(lambda x: x[index], replay), keys[3])
        return value, (count + 1, play, replay, target)

    return Task(
        world.name, start, loss, lambda _, aux, data: world.judge(aux[1]), {}, reads_progress=True
    )
