"""Run jobs in parallel, skipping finished ones and resuming interrupted ones."""

import contextlib
import hashlib
import io
import json
import logging
import os
import queue
import traceback
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor, as_completed
from concurrent.futures.process import BrokenProcessPool
from dataclasses import dataclass, fields
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Self

import torch
from joblib import cpu_count

from brain_decoding.checkpoints.checkpoint import load_checkpoint
from brain_decoding.checkpoints.run_directory import RunDirectory
from brain_decoding.config import RunConfig
from brain_decoding.core.progress import create_progress_bar
from brain_decoding.core.samples import SampleSet
from brain_decoding.errors import require
from brain_decoding.parsing.diagnostics import configure_logging, get_user_message
from brain_decoding.parsing.run_parser import RunParser
from brain_decoding.readers.sources import SourceConfig, load_samples
from brain_decoding.reports.run_outputs import write_test_results
from brain_decoding.storage.cache import compute_code_digest
from brain_decoding.studies.cluster import ClusterPool
from brain_decoding.studies.config import StudyConfig
from brain_decoding.studies.workers import Worker
from brain_decoding.training.resume import ResumeState
from brain_decoding.training.stages import FitResult, fit_and_test

log = logging.getLogger(__name__)

COMPUTING_LAYERS = (
    *("storage", "pyg", "core", "readers", "features", "splitting", "data", "networks"),
    *("evaluation", "modules", "config", "checkpoints", "inference", "training", "parsing"),
)
"""The subpackages and modules whose code can affect a run's results."""
SOURCE_KEYS = tuple(field.name for field in fields(SourceConfig))
_load_samples_once = lru_cache(maxsize=1)(load_samples)
"""For a worker, whose jobs share one source. Reading it can take longer than a small job."""


@dataclass(frozen=True)
class Job:
    """One training run.

    Attributes:
        config: Its settings.
        fingerprint: The hash of its samples.
        inputs_digest: The hash of its other inputs: the groups, the folds, the acquisition
            metadata, users' classes, and any encoder from outside the study.
        encoder_job: The job whose pretrained encoder it starts from.
    """

    config: RunConfig
    fingerprint: str
    inputs_digest: str
    encoder_job: "Job | None" = None

    @cached_property
    def key(self) -> str:
        """The run's name: a hash of all that determines its result, so no stale run is reused."""
        settings = self.config.to_dict()
        del settings["name"], settings["data"]["source"]
        encoder_key = self.encoder_job and self.encoder_job.key
        code_digest = compute_code_digest(*COMPUTING_LAYERS)
        parts = settings, self.fingerprint, self.inputs_digest, encoder_key, code_digest
        return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:16]

    def get_directory(self, root: Path) -> RunDirectory:
        """Return its run directory under the study's output directory."""
        return RunDirectory(root / "checkpoints" / self.key / "version_0")

    def is_finished(self, root: Path) -> bool:
        """Return whether its test results exist under the study's output directory."""
        return (self.get_directory(root).logs / "metrics.json").exists()

    def load_samples(self) -> SampleSet:
        """Return the samples that it trains and tests on."""
        return _load_samples_once(get_source_config(self.config))

    def run(self, root: Path) -> None:
        """Train or resume in this process, and write the results under `root`."""
        with self._train(root) as result:
            write_test_results(result)
            for path in result.directory.checkpoints.rglob("last.ckpt"):
                path.unlink()  # needed only for resuming, and a study has hundreds

    @contextlib.contextmanager
    def _train(self, root: Path) -> Iterator[FitResult]:
        directory = self.get_directory(root)
        changes = {"name": self.key, "trainer.enable_progress_bar": False, "trainer.devices": 1}
        if encoder_job := self.encoder_job:
            require(encoder_job.is_finished(root), "The run that pretrains its encoder failed.")
            changes["pretrain.encoder_from"] = str(encoder_job.get_directory(root).checkpoints)
        path = directory.find_latest_checkpoint()
        checkpoint = load_checkpoint(path) if path else None
        resume = ResumeState(
            checkpoint=checkpoint, directory=directory, fingerprint=self.fingerprint
        )
        with contextlib.redirect_stderr(io.StringIO()):  # suppresses progress bars
            parser = RunParser.from_run_config(self.config.override(changes))
            experiment = parser.build_experiment(self.load_samples(), checkpoint)
            with fit_and_test(experiment, resume) as result:
                assert result is not None
                yield result


class JobPool:
    """Worker processes that run jobs. Leaving its context kills them if a job is unfinished.

    Args:
        jobs: The jobs that can run concurrently, finished ones included: thread counts affect
            rounding, and resuming must not.
        root: The study's output directory.
        max_workers: None for one per GPU or, without a GPU, for `count_cpu_workers`.
        fixes_threads: Whether a job's thread count is independent of `max_workers`.
    """

    def __init__(
        self, jobs: list[Job], root: Path, max_workers: int | None, fixes_threads: bool
    ) -> None:
        uses_gpu = any(job.config.trainer["accelerator"] != "cpu" for job in jobs)
        gpus = _list_gpus() if uses_gpu else []
        self.worker_count = min(max_workers or len(gpus) or count_cpu_workers(len(jobs)), len(jobs))
        core_count = cpu_count() // (len(jobs) if fixes_threads else self.worker_count)
        # OMP_NUM_THREADS is an upper bound, through torch's thread count.
        thread_count = max(1, min(core_count, torch.get_num_threads()))
        self._workers = [
            Worker(thread_count, gpus[index % len(gpus)] if gpus else None)
            for index in range(self.worker_count)
        ]
        self._idle_workers: queue.SimpleQueue[Worker] = queue.SimpleQueue()
        for worker in self._workers:
            self._idle_workers.put(worker)
        self._root, self._executor = root.resolve(), ThreadPoolExecutor(self.worker_count)
        self._futures: dict[str, Future[str | None]] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        is_idle = all(future.done() for future in self._futures.values())
        self._executor.shutdown(wait=False, cancel_futures=True)
        for worker in self._workers:  # a killed run resumes from its checkpoint
            worker.shut_down(kill=not is_idle)

    def submit_job(self, job: Job) -> Future[str | None]:
        """Run `job`, unless one with its key was submitted. The result is a failure's cause."""
        if job.key not in self._futures:
            self._futures[job.key] = self._executor.submit(self._dispatch_job, job)
        return self._futures[job.key]

    def _dispatch_job(self, job: Job) -> str | None:
        worker = self._idle_workers.get()
        try:
            return worker.run_task(_run_job, job, self._root)
        except BrokenProcessPool:
            return "Its worker process died, perhaps out of memory. Try fewer workers."
        finally:
            self._idle_workers.put(worker)


def count_cpu_workers(job_count: int) -> int:
    """Return one per core, and one more if the last of a few jobs would otherwise run alone.

    Five folds on four cores then take 1.25 times as long as one, instead of twice as long.
    """
    core_count = cpu_count()
    return core_count + (core_count > 1 and job_count in (core_count + 1, 2 * core_count + 1))


def create_pool(
    jobs: list[Job], root: Path, study: StudyConfig, fixes_threads: bool
) -> JobPool | ClusterPool:
    """Return the pool that `study.cluster` selects. See `JobPool` for the arguments."""
    if study.cluster.cluster:
        return ClusterPool(_run_job, len(jobs), root, study.workers, study.cluster)
    return JobPool(jobs, root, study.workers, fixes_threads)


def get_source_config(config: RunConfig) -> SourceConfig:
    """Return the part of `config` that determines the samples."""
    return SourceConfig(**{key: getattr(config.data, key) for key in SOURCE_KEYS})


def run_jobs(
    jobs: list[Job], root: Path, study: StudyConfig, fixes_threads: bool = False
) -> dict[str, str]:
    """Run the jobs that are not finished under `root`; return each failure's cause by job key."""
    distinct = list({job.key: job for job in jobs}.values())
    pending = [job for job in distinct if not job.is_finished(root)]
    failures, completed_count = {}, 0
    with create_pool(distinct, root, study, fixes_threads) as pool:
        counts = len(distinct), len(distinct) - len(pending), pool.worker_count
        log.info("%d runs, of which %d are finished; %d at a time.", *counts)
        with create_progress_bar("Runs", len(pending), unit="run", smoothing=0) as progress:
            for needs_encoder in (False, True):
                ready = [job for job in pending if bool(job.encoder_job) == needs_encoder]
                futures = {pool.submit_job(job): job for job in ready}
                for future in as_completed(futures):
                    if failure := future.result():
                        failures[futures[future].key] = failure
                    completed_count += 1
                    progress.update()
                    if progress.disable:
                        status = "failed" if failure else "finished"
                        log.info("Run %d/%d %s.", completed_count, len(pending), status)
    return failures


def _list_gpus() -> list[str]:
    visible, count = os.environ.get("CUDA_VISIBLE_DEVICES"), torch.cuda.device_count()
    return visible.split(",")[:count] if visible else [str(index) for index in range(count)]


def _run_job(job: Job, root: Path) -> str | None:
    """Train or resume `job` in a worker process; return the cause if it fails."""
    configure_logging()
    logging.getLogger("brain_decoding").setLevel(logging.ERROR)
    try:
        job.run(root)
    except Exception as error:  # one failure must not stop the other runs
        return get_user_message(error) or traceback.format_exc(limit=-3)
    return None
