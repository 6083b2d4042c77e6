"""Finished runs on disk, so that an interrupted benchmark resumes where it stopped."""

import dataclasses
from pathlib import Path
from typing import Any

from stepadapt.bench.files import read_json, write_json
from stepadapt.bench.train import Run, Trainer


def stored_run(folder: Path, trainer: Trainer, seed: int, steps: int, **settings: Any) -> Run:
    """The run from `folder`, or a new one that is saved there.

    Its file is named by `Trainer.key`, so a change to the optimizer's code, the task or the data
    is never answered with an old result.
    """
    path = folder / f"{trainer.key(seed, steps, **settings)[:32]}.json"
    if path.exists():
        return Run(**read_json(path))
    run = trainer.run(seed, steps, **settings)
    write_json(path, dataclasses.asdict(run))
    return run
