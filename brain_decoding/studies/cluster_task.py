"""The process that submitit starts for one run. It imports no torch, and supervises a worker.

submitit requeues by raising in the main thread. In the worker, that would unwind the run and delete
a trial's checkpoint. A killed worker resumes like any other.
"""

import os
import pickle
import signal
import sys
import threading
import time
from concurrent.futures.process import BrokenProcessPool
from dataclasses import dataclass, field, replace
from multiprocessing import resource_tracker
from pathlib import Path
from typing import Any

from filelock import FileLock

from brain_decoding.studies.workers import Worker

SIGNAL_DELAY_SECONDS = 2
"""The scheduler signals every process, so the worker can die before this one is told to requeue."""


@dataclass(frozen=True)
class ClusterTask:
    """A callable that returns the cause of its run's failure, or None.

    Attributes:
        payload: The pickled function, its `Job` and the output directory. Only the worker loads it.
        thread_count: Maximum number of threads for numerical libraries.
        submitter_lock: A lock file of the submitting process, whose release ends the task.
        working_directory: The submitter's, against which relative paths resolve.
        import_paths: The submitter's `sys.path`, for users' classes.
    """

    payload: bytes
    thread_count: int
    submitter_lock: Path | None
    working_directory: Path = field(default_factory=Path.cwd)
    import_paths: list[str] = field(default_factory=lambda: list(sys.path))

    def __call__(self) -> str | None:
        from submitit.core.utils import UncompletedJobError

        if self.submitter_lock:
            threading.Thread(
                target=_exit_on_release, args=[self.submitter_lock], daemon=True
            ).start()
        os.chdir(self.working_directory)
        sys.path[:] = self.import_paths
        _start_resource_tracker()
        worker, is_idle = Worker(self.thread_count, None), False
        try:
            failure, is_idle = worker.run_task(_run_payload, self.payload), True
            return failure
        except BrokenProcessPool:
            time.sleep(SIGNAL_DELAY_SECONDS)
            return "Its process was killed: cancelled, or perhaps out of memory (--slurm.mem)."
        except UncompletedJobError:
            return (
                "It reached its time limit too often. Increase --slurm.timeout_min or "
                "--slurm.max_num_timeout."
            )
        finally:
            worker.shut_down(kill=not is_idle)

    def checkpoint(self) -> Any:
        """Return what submitit requeues after a timeout or a preemption: the same task."""
        from submitit.helpers import DelayedSubmission

        return DelayedSubmission(self)


def _run_payload(payload: bytes) -> str | None:
    function, job, root = pickle.loads(payload)  # written by the submitting command
    if job.is_finished(root):  # it was requeued just after it finished
        return None
    if replace(job).key != job.key:  # the copy hashes the code and libraries anew
        return "The code or a library on its node differs from that at submission."
    return function(job, root)


def _start_resource_tracker() -> None:
    """Start it with submitit's signal blocked. Its replacement would log a traceback per lock."""
    previous_mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR2])
    resource_tracker.ensure_running()
    signal.pthread_sigmask(signal.SIG_SETMASK, previous_mask)


def _exit_on_release(lock_path: Path) -> None:
    with FileLock(lock_path):
        os._exit(1)
