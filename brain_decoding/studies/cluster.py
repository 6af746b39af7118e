"""Run jobs through submitit: as SLURM job arrays, or with its local executor."""

import logging
import math
import pickle
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from joblib import cpu_count

from brain_decoding.errors import InputError, require
from brain_decoding.storage.files import create_numbered_directory
from brain_decoding.storage.locks import LOCK_FILE_NAME, lock_directory
from brain_decoding.studies import slurm
from brain_decoding.studies.cluster_config import ClusterConfig
from brain_decoding.studies.cluster_task import ClusterTask

if TYPE_CHECKING:
    from brain_decoding.studies.runner import Job

log = logging.getLogger(__name__)

CLUSTER_DIRECTORY = Path("logs", "cluster")
"""Under the output directory. Each pool has a new subdirectory, so it loads no earlier pickle."""
DEFAULT_SLURM_WORKERS = 256
MAX_ARRAY_SIZE = 1000
"""SLURM's default MaxArraySize is 1001."""
BATCH_SECONDS = 1.0
"""Jobs that are submitted within this time of each other share an array."""
MAX_POLL_SECONDS = 30.0
FILE_SYSTEM_DELAY_SECONDS = 60.0
"""NFS can report a file that another node has written as absent for this long."""


@dataclass
class Submission:
    """A job, submitit's handle of it, and the time at which it was seen to have left the queue."""

    job: "Job"
    handle: Any
    end_time: float | None = None


class ClusterPool:
    """The interface of `JobPool`. Leaving its context cancels the unfinished jobs.

    Args:
        run_job: The function that a node's worker calls with a job and `root`.
        job_count: The number of jobs that can run concurrently.
        root: The study's output directory.
        max_workers: The maximum number of concurrent jobs; None for the default.
        config: The executor and its parameters.
    """

    def __init__(
        self,
        run_job: Callable[["Job", Path], str | None],
        job_count: int,
        root: Path,
        max_workers: int | None,
        config: ClusterConfig,
    ) -> None:
        self._run_job, self._root, self._parameters = run_job, root.resolve(), config.parameters
        self._is_local = config.cluster == "local"
        local_count = max(1, cpu_count() // self._parameters["cpus_per_task"])
        default_count = local_count if self._is_local else DEFAULT_SLURM_WORKERS
        self.worker_count = min(max_workers or default_count, job_count)
        self._futures: dict[str, Future[str | None]] = {}
        self._pending: deque[Job] = deque()
        self._arrays: list[tuple[int, list[Submission]]] = []  # each with its concurrency limit
        self._directory: Path | None = None
        self._error: Exception | None = None
        self._request_time = self._submit_time = self._poll_time = 0.0
        self._mutex, self._is_closed, self._stack = threading.Lock(), threading.Event(), ExitStack()
        self._thread = threading.Thread(target=self._schedule_jobs, daemon=True)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._is_closed.set()
        self._thread.join()
        self._stack.close()  # this ends local tasks
        submissions = [submission for _, array in self._arrays for submission in array]
        if self._is_local:
            for submission in submissions:
                submission.handle.wait()
        elif submissions or self._error:
            slurm.cancel_jobs(self._root)
        for path in self._directory.glob("*.pkl") if self._directory else ():
            path.unlink()

    def submit_job(self, job: "Job") -> Future[str | None]:
        """Run `job`, unless one with its key was submitted. The result is a failure's cause."""
        with self._mutex:
            if self._error:
                raise self._error
            if job.key not in self._futures:
                self._futures[job.key], self._request_time = Future(), time.monotonic()
                self._pending.append(job)
        return self._futures[job.key]

    def _schedule_jobs(self) -> None:
        try:
            while not self._is_closed.wait(BATCH_SECONDS / 10):
                self._collect_results()
                if time.monotonic() - self._request_time > BATCH_SECONDS:
                    self._submit_array()
        except Exception as error:  # raised in the thread that waits for a result
            with self._mutex:
                self._error = error
                for future in self._futures.values():
                    if not future.done():
                        future.set_exception(error)

    def _submit_array(self) -> None:
        from submitit.core.utils import FailedJobError, FailedSubmissionError

        free_count = self.worker_count - sum(
            min(limit, len(array)) for limit, array in self._arrays
        )
        # An array keeps its limit, so a long one waits until half of the workers are free.
        min_count = 1 if self._is_local else math.ceil(self.worker_count / 2)
        pending_count = len(self._pending)
        if not pending_count or free_count < min(pending_count, min_count):
            return
        size = min(pending_count, free_count if self._is_local else MAX_ARRAY_SIZE)
        jobs = [self._pending.popleft() for _ in range(size)]
        executor = self._create_executor(free_count)
        lock_path = executor.folder / LOCK_FILE_NAME if self._is_local else None
        payloads = [pickle.dumps((self._run_job, job, self._root)) for job in jobs]
        tasks = [ClusterTask(p, self._parameters["cpus_per_task"], lock_path) for p in payloads]
        try:
            with slurm.hide_job_variables():
                handles = executor.submit_array(tasks)
        except (FailedJobError, FailedSubmissionError) as error:
            cause = " ".join(str(error).split())[:400]
            raise InputError(f"SLURM refused the jobs ({cause}). Check --slurm.") from None
        self._arrays.append((free_count, list(map(Submission, jobs, handles))))
        self._submit_time = time.monotonic()

    def _create_executor(self, max_concurrent: int) -> Any:
        import submitit

        if not self._directory:
            self._directory = create_numbered_directory(self._root / CLUSTER_DIRECTORY, "version")
            if self._is_local:
                self._stack.enter_context(lock_directory(self._directory))
            else:
                name = slurm.get_job_name(self._root)
                log.info("Submitting SLURM jobs named %s. Logs: %s", name, self._directory)
        parameters = self._parameters | {"stderr_to_stdout": True}
        executor_class = submitit.LocalExecutor if self._is_local else submitit.SlurmExecutor
        executor = executor_class(self._directory, parameters.pop("max_num_timeout"))
        if not self._is_local:
            parameters["time"] = parameters.pop("timeout_min")
            parameters["job_name"] = slurm.get_job_name(self._root)
            parameters["array_parallelism"] = max_concurrent
        executor.update_parameters(**parameters)
        return executor

    def _collect_results(self) -> None:
        """Resolve the jobs that have left the queue. Until then, a job may yet be requeued."""
        self._poll_queue()
        max_delay = 0 if self._is_local else FILE_SYSTEM_DELAY_SECONDS
        for _, array in self._arrays:
            for submission in [s for s in array if s.end_time is not None]:
                failure, is_final = self._read_outcome(submission)
                if is_final or time.monotonic() >= (submission.end_time or 0) + max_delay:
                    array.remove(submission)
                    self._futures[submission.job.key].set_result(failure)
        self._arrays = [(limit, array) for limit, array in self._arrays if array]

    def _poll_queue(self) -> None:
        now = time.monotonic()
        submissions = [submission for _, array in self._arrays for submission in array]
        # Polling slows down with the jobs' age, to spare the scheduler.
        interval = min(max(BATCH_SECONDS, (now - self._submit_time) / 10), MAX_POLL_SECONDS)
        active_ids: set[str] | None = None
        if self._is_local:
            active_ids = {s.handle.job_id for s in submissions if not s.handle.done()}
        elif submissions and now - self._poll_time >= interval:
            active_ids, self._poll_time = slurm.list_active_jobs(self._root), now
        if active_ids is not None:
            for submission in submissions:
                is_active = submission.handle.job_id in active_ids
                submission.end_time = None if is_active else submission.end_time or now

    def _read_outcome(self, submission: Submission) -> tuple[str | None, bool]:
        """Return an ended job's failure or None, and whether no late file can change that."""
        handle = submission.handle
        has_result = handle.paths.result_pickle.exists()
        if has_result and not handle.exception() and (failure := handle.result()):
            return failure, True
        if submission.job.is_finished(self._root):
            return None, True
        path = handle.paths.stdout
        cause = f"Its job {handle.job_id} ended without a result."
        if not path.exists():
            return f"{cause} It was cancelled, or its node cannot write to --output.", False
        last_lines = " ".join(path.read_text(errors="replace").splitlines()[-2:])[-300:]
        return f"{cause} Its log, {path}, ends with: {last_lines}", False


def require_cluster(config: ClusterConfig, root: Path) -> None:
    """Refuse `config` if it cannot submit jobs from this machine for the output directory."""
    missing = slurm.find_missing_programs() if config.cluster == "slurm" else []
    require(
        not missing,
        f"--cluster is slurm, but PATH has no {', '.join(missing)}. Run the command on a login "
        "node, or try it with --cluster local.",
    )
    require(
        not config.cluster or "%" not in str(root.resolve()),
        f"--output {root.resolve()} contains %, which --cluster treats as a pattern. Rename it.",
    )


def cancel_orphaned_jobs(config: ClusterConfig, root: Path) -> None:
    """Cancel the SLURM jobs that a killed command left in `root`, which the caller has locked."""
    may_have_jobs = config.cluster == "slurm" or (root / CLUSTER_DIRECTORY).exists()
    if may_have_jobs and not slurm.find_missing_programs():
        slurm.cancel_jobs(root)
