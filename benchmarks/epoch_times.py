"""The CPU time of each epoch of the `fit` command, run in this process."""

import os
from contextlib import redirect_stderr, redirect_stdout
from io import StringIO
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
from lightning.pytorch import Callback

from brain_decoding.cli import main as run_command

RUN_DIRECTORY = Path("logs/run/version_0")


class EpochClock(Callback):
    """Records the CPU time at the start of each epoch, and at the end of training."""

    timestamps: ClassVar[list[float]] = []

    def on_train_epoch_start(self, *args: Any) -> None:
        self.timestamps.append(get_cpu_seconds())

    def on_train_end(self, *args: Any) -> None:
        self.timestamps.append(get_cpu_seconds())


def get_cpu_seconds() -> float:
    """Return the user and system time of this process and of its finished child processes."""
    return sum(os.times()[:4])


def run_fit(config: str, options: list[str]) -> None:
    """Run `fit` silently. The first run in a working directory writes to `RUN_DIRECTORY`."""
    with redirect_stdout(output := StringIO()), redirect_stderr(output):
        status = run_command(["fit", f"--config={config}", "--name=run", *options])
    if status:
        raise RuntimeError(output.getvalue())


def time_epochs(config: str, epoch_count: int, options: list[str]) -> np.ndarray:
    """Return each epoch's CPU seconds, including its validation and checkpoints.

    The first epoch also includes reading the data and fitting the features.
    """
    EpochClock.timestamps.clear()
    start = get_cpu_seconds()
    timing = f"--trainer.max_epochs={epoch_count}", f"--trainer.callbacks=[{__name__}.EpochClock]"
    run_fit(config, [*options, *timing])
    return np.diff([start, *EpochClock.timestamps[1:]])
