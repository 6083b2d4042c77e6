"""Runs jobs on every core, and shows how long is left."""

import concurrent.futures
import multiprocessing.connection
import os
import threading
import time
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
from rich import progress
from rich.console import Console

from stepadapt.bench import data, limits

_ONE_THREAD = {"PJRT_NPROC": "1"}  # small tasks gain more from a process for each core


def progress_bar(show: bool = True) -> progress.Progress:
    """A bar with the time left, on standard error so that tables can be piped."""
    console = Console(stderr=True)
    return progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.TaskProgressColumn(),
        progress.TimeRemainingColumn(),
        console=console,
        speed_estimate_period=600,
        transient=True,
        disable=not show or console.is_jupyter,
    )


def clock() -> Callable[[], float]:
    """Wall time; or in a one-thread worker processor time, which other programs leave alone."""
    one_thread = _ONE_THREAD.items() <= os.environ.items() and jax.default_backend() == "cpu"
    return time.process_time if one_thread else time.perf_counter


def run_jobs(
    jobs: Mapping[str, Callable[[], Any]], workers: int | None = None, show_progress: bool = True
) -> Iterator[tuple[str, Any]]:
    """Yields each job's name and result as it finishes.

    Args:
        jobs: Functions without arguments, by name. Closures and lambdas are fine.
        workers: The number of processes. By default one for each core, or this process alone
            where JAX has an accelerator.
        show_progress: Whether to report on standard error.
    """
    import loky  # not at the top, so that `stepadapt speed` runs without it

    if workers is None:
        workers = loky.cpu_count() if jax.default_backend() == "cpu" else 1
    else:
        workers = limits.check("processes", workers)
    workers = min(workers, len(jobs))
    finished = _in_processes(jobs, workers) if workers > 1 else ((n, f()) for n, f in jobs.items())
    started = time.monotonic()
    with progress_bar(show_progress) as bar:
        line = bar.add_task("starting", total=len(jobs))
        for done, (name, result) in enumerate(finished, start=1):
            bar.update(line, advance=1, description=name)
            if show_progress and not bar.console.is_interactive:
                left = (time.monotonic() - started) / done * (len(jobs) - done)
                bar.console.out(f"[{done}/{len(jobs)}] {name}; {left:.0f} s left", highlight=False)
            yield name, result


def _in_processes(jobs: Mapping[str, Callable[[], Any]], count: int) -> Iterator[tuple[str, Any]]:
    import loky

    environment = {**_ONE_THREAD, data.FOLDER_VARIABLE: str(data.data_folder())}
    # Loky takes a loaded data set for a leak, and replaces the worker between jobs, losing nothing.
    warnings.filterwarnings("ignore", "A worker (was restarted|stopped)", module="loky")
    lifeline, held_here = multiprocessing.connection.Pipe(duplex=False)
    pool = loky.ProcessPoolExecutor(
        count, initializer=_end_with_parent, initargs=(lifeline,), env=environment
    )
    try:
        names: dict[Any, str] = {
            pool.submit(_then_free_programs, job): name for name, job in jobs.items()
        }
        for future in concurrent.futures.as_completed(names):
            yield names[future], future.result()
    finally:
        pool.shutdown(kill_workers=True)
        lifeline.close()
        held_here.close()


def _end_with_parent(lifeline: Any) -> None:
    """A killed parent cleans nothing up, but the system closes its end of the pipe."""

    def watch() -> None:
        multiprocessing.connection.wait([lifeline])
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


def _then_free_programs(job: Callable[[], Any]) -> Any:
    """Thousands of compiled programs would use up the process's memory maps."""
    result = job()
    jax.clear_caches()
    return result
