"""Timing interleaved calls."""

import math
import statistics
from collections.abc import Callable, Mapping
from typing import Any

import jax

from stepadapt.bench.workers import clock

# Calls are timed in batches this long, so that the clock's own cost does not count.
_BATCH_SECONDS = 0.02


def time_call(call: Callable[[], Any], repeats: int = 1) -> float:
    """Returns the mean seconds of `call`, including the wait for its result."""
    now, result = clock(), None
    started = now()
    for _ in range(repeats):
        result = call()
    jax.block_until_ready(result)
    return (now() - started) / repeats


def time_interleaved(calls: Mapping[str, Callable[[], Any]], rounds: int = 7) -> dict[str, float]:
    """Returns each call's median seconds after a warm-up. Interleaving cancels drift."""
    for call in calls.values():
        time_call(call)
    repeats = {
        name: math.ceil(_BATCH_SECONDS / max(time_call(call), 1e-6)) for name, call in calls.items()
    }
    samples = [
        {name: time_call(call, repeats[name]) for name, call in calls.items()}
        for _ in range(rounds)
    ]
    return {name: statistics.median(sample[name] for sample in samples) for name in calls}


def create_stepper(step: Callable[[Any], Any], carry: Any) -> Callable[[], Any]:
    """Returns a call that passes `step` its previous result, as donated buffers require."""

    def call() -> Any:
        nonlocal carry
        carry = step(carry)
        return carry

    return call
