"""Utilities for benchmarks of whole runs: process isolation, peak memory and epoch times."""

import contextlib
import multiprocessing
import statistics
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import torch
from lightning.pytorch import Callback, Trainer

from brain_decoding import cli
from brain_decoding.features.connectivity import pearson
from brain_decoding.pyg import import_pyg

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"

Timestamps = dict[tuple[str, str], list[float]]
"""Times by stage (`pretraining`, `training`) and event (`start`, `first_step`, `end`)."""


class Profile(NamedTuple):
    """The measurements of one process.

    Attributes:
        seconds: Wall time from the launch to the result, including imports.
        peak_mb: Peak anonymous resident memory; 0 except on Linux.
        timestamps: The events that `EpochTimer` recorded, in seconds since the launch.
    """

    seconds: float
    peak_mb: float
    timestamps: Timestamps


class EpochTimer(Callback):
    """Records when each epoch's batches start and end, and when each stage's first step ends."""

    timestamps: ClassVar[Timestamps] = {}

    def on_train_epoch_start(self, trainer: Trainer, module: Any) -> None:
        """Record the start of an epoch."""
        self.record_event(module, "start")

    def on_train_batch_end(self, trainer: Trainer, module: Any, *args: Any) -> None:
        """Record the end of the first step, and of each epoch's last step."""
        if trainer.current_epoch == 0 and args[-1] == 0:
            self.record_event(module, "first_step")
        if args[-1] + 1 == trainer.num_training_batches:
            self.record_event(module, "end")

    def record_event(self, module: Any, event: str) -> None:
        """Wait for queued GPU work, and store the current time."""
        if DEVICE == "cuda":
            torch.cuda.synchronize()
        stage = "training" if getattr(module, "needs_labels", True) else "pretraining"
        self.timestamps.setdefault((stage, event), []).append(time.time())


def compute_epoch_seconds(profile: Profile, stage: str) -> float:
    """Return the median time of an epoch's batches. The first epoch is excluded as warm-up."""
    starts, ends = (profile.timestamps[stage, event][1:] for event in ("start", "end"))
    return statistics.median(end - start for start, end in zip(starts, ends, strict=True))


def profile_call(function: Callable[..., Any], *args: Any) -> Profile:
    """Call `function(*args)` in a new process, and return its measurements."""
    launch_time = time.time()
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        peak_mb, timestamps = pool.submit(_monitor_call, function, *args).result()
        offsets = {key: [t - launch_time for t in times] for key, times in timestamps.items()}
        return Profile(time.time() - launch_time, peak_mb, offsets)


def run_fit(options: dict[str, Any], *extra_args: str) -> None:
    """Run the `fit` command with an `EpochTimer`, and write its standard output to fit.log."""
    options = options | {"trainer.callbacks": "[measure.EpochTimer]"}
    with Path("fit.log").open("w") as log, contextlib.redirect_stdout(log):
        # Through sys.argv, so that the process is tuned as it is on the command line.
        sys.argv[1:] = ["fit", *(f"--{key}={value}" for key, value in options.items()), *extra_args]
        if exit_status := cli.main():
            raise SystemExit(exit_status)


def write_neurograph(path: Path, graph_count: int, region_count: int) -> None:
    """Write random correlation matrices in NeuroGraph's format, with seven tasks per subject."""
    Data = import_pyg().data.Data
    matrices = torch.empty(graph_count, region_count, region_count)
    for chunk in matrices.split(64):
        chunk.copy_(pearson(torch.randn(len(chunk), 100, region_count, device=DEVICE)))
    slices = {"x": torch.arange(graph_count + 1) * region_count, "y": torch.arange(graph_count + 1)}
    torch.save((Data(x=matrices.flatten(0, 1), y=torch.arange(graph_count) % 7), slices), path)


def _monitor_call(function: Callable[..., Any], *args: Any) -> tuple[float, Timestamps]:
    """Call `function(*args)`. Return the peak memory in MB and `EpochTimer`'s timestamps."""
    peak_mb = 0.0

    def poll_memory(status_path: Path = Path("/proc/self/status")) -> None:
        """Track RssAnon. The kernel's own peak, VmHWM, also counts memory-mapped files."""
        nonlocal peak_mb
        while status_path.exists():
            anonymous_kb = int(status_path.read_text().partition("RssAnon:")[2].split()[0])
            peak_mb = max(peak_mb, anonymous_kb / 1024)
            time.sleep(0.05)

    threading.Thread(target=poll_memory, daemon=True).start()
    function(*args)
    return peak_mb, EpochTimer.timestamps
