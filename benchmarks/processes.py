"""Time a whole Python process."""

import os
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple


class ProcessTime(NamedTuple):
    """Seconds from launch to exit, and the standard output, which is None after a timeout.

    `cpu` includes the child processes that were waited for.
    """

    wall: float
    cpu: float
    output: str | None

    def __str__(self) -> str:
        return f"{self.wall:7.2f} s wall {self.cpu:7.2f} s CPU"


def time_python(
    arguments: Sequence[str | Path], directory: Path | None = None, timeout: float | None = None
) -> ProcessTime:
    """Run Python with `arguments` in `directory`. Exit with its output if it fails."""
    command, output = [sys.executable, *map(str, arguments)], None
    cpu_start, wall_start = _get_child_cpu_seconds(), time.perf_counter()
    with subprocess.Popen(
        command,
        cwd=directory,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    ) as process:
        try:
            with suppress(subprocess.TimeoutExpired):
                output, errors = process.communicate(timeout=timeout)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)  # with its workers
    if output is not None and process.returncode:
        sys.exit(f"{command} failed:\n{output}{errors}")
    wall_seconds = time.perf_counter() - wall_start
    return ProcessTime(wall_seconds, _get_child_cpu_seconds() - cpu_start, output)


def _get_child_cpu_seconds() -> float:
    times = os.times()
    return times.children_user + times.children_system
