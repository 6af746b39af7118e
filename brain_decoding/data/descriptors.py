"""Statistics and node embeddings, computed once per sample and cached on disk."""

import io
import os
import random
import time
from collections import deque
from collections.abc import Generator, Iterator
from concurrent.futures import Future
from contextlib import closing
from importlib import import_module
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from brain_decoding.core.progress import create_progress_bar
from brain_decoding.core.samples import SampleSet, compute_digest
from brain_decoding.data.windows import Windows
from brain_decoding.features.pipeline import FeaturePipeline
from brain_decoding.features.threads import limit_threads
from brain_decoding.storage.cache import Cache, read_entry

MIN_PARALLEL_SECONDS = 8
"""Less work than this stays in process, as workers take seconds to import torch."""
SECONDS_PER_TASK = 0.5
WINDOW_CHUNK_SIZE = 16
MAX_MEMORY_BYTES = 2**30
"""Further samples are read from the cache, or computed, whenever they are needed."""


class DescriptorJob(NamedTuple):
    """One sample's windows, and the cache entry for their descriptors."""

    path: Path
    pipeline: FeaturePipeline
    values: np.ndarray
    starts: np.ndarray
    length: int


class DescriptorResult(NamedTuple):
    """One sample's descriptors, (windows, regions, descriptors), and whether the cache has them."""

    values: np.ndarray
    is_cached: bool


class DescriptorStore:
    """The descriptors of `windows`; each sample's are computed on first use unless cached."""

    def __init__(self, samples: SampleSet, windows: Windows, pipeline: FeaturePipeline) -> None:
        unfitted, settings = pipeline.copy_for_descriptors(), pipeline.describe_descriptors()
        self._cache = Cache("features", "features")
        indices, first = np.unique(windows.sample_indices, return_index=True)
        self._jobs: dict[int, DescriptorJob] = {}
        per_sample = indices.tolist(), np.split(windows.starts, first[1:]), windows.lengths[first]
        for index, starts, length in zip(*per_sample, strict=True):
            values = samples.get_values(index)
            # Not `samples.digests`: a corrected copy of a sample keeps the original's digest.
            key = settings, compute_digest(values), values.shape, starts.tolist(), int(length)
            path = self._cache.get_path(".npy", *key)
            self._jobs[index] = DescriptorJob(path, unfitted, values, starts, length)
        self._in_memory: dict[int, np.ndarray] = {}
        self._free_bytes = MAX_MEMORY_BYTES
        self._latest: dict[int, np.ndarray] = {}  # consecutive windows often share a sample

    def precompute(self, sample_indices: np.ndarray) -> None:
        """Compute these samples now, on all cores, until neither memory nor the cache has space."""
        with closing(self._iter_computed(self._shuffle_missing(sample_indices))) as computed:
            for _, is_retained in computed:
                if not is_retained:
                    break

    def load_samples(self, sample_indices: np.ndarray) -> torch.Tensor:
        """Return all windows of these samples, (windows, regions, descriptors)."""
        computed = self._iter_computed(self._shuffle_missing(sample_indices))
        loaded = {index: self._load_sample(index) for index, _ in computed}
        parts = [
            loaded[i] if i in loaded else self._load_sample(i) for i in sample_indices.tolist()
        ]
        return torch.from_numpy(np.concatenate(parts))

    def iter_batches(self, windows: Windows, batch_size: int) -> Iterator[torch.Tensor]:
        """Yield (batch, regions, descriptors) for any of the store's windows, in their order."""
        missing = self._find_missing(windows.sample_indices)
        pending, computed = set(missing), self._iter_computed(missing)
        keys = list(zip(windows.sample_indices.tolist(), windows.starts.tolist(), strict=True))
        for first in range(0, len(keys), batch_size):
            rows = []
            for index, start in keys[first : first + batch_size]:
                while index in pending:
                    pending.remove(next(computed)[0])
                rows.append(self._load_sample(index)[self._jobs[index].starts.searchsorted(start)])
            if not pending:
                computed.close()
            yield torch.from_numpy(np.stack(rows))

    def _find_missing(self, sample_indices: np.ndarray) -> list[int]:
        """Return the uncached samples, in order of first occurrence."""
        unloaded = (i for i in dict.fromkeys(sample_indices.tolist()) if i not in self._in_memory)
        # Before Python 3.14, Path.exists raises PermissionError.
        return [i for i in unloaded if not os.path.exists(self._jobs[i].path)]  # noqa: PTH110

    def _shuffle_missing(self, sample_indices: np.ndarray) -> list[int]:
        """Return the uncached samples in random order, so that concurrent runs share the work."""
        missing = self._find_missing(sample_indices)
        return random.Random().sample(missing, len(missing))

    def _iter_computed(self, indices: list[int]) -> Generator[tuple[int, bool], None, None]:
        """Yield each sample index once it is computed, with the result of `_store_result`."""
        if not indices:
            return
        progress = create_progress_bar("Features", len(indices), iterable=indices, unit="sample")
        with closing(_run_jobs([self._jobs[index] for index in indices])) as results:
            for index in progress:
                yield index, self._store_result(index, next(results))

    def _load_sample(self, index: int) -> np.ndarray:
        if index not in self._in_memory and index not in self._latest:
            self._store_result(index, _load_or_compute(self._jobs[index]))
        return self._in_memory[index] if index in self._in_memory else self._latest[index]

    def _store_result(self, index: int, result: DescriptorResult) -> bool:
        """Keep a result in the cache and in memory; return whether either had space for it.

        Worker processes never write, so that one process accounts for the cache's size.
        """
        values, is_cached = result
        if not is_cached:
            np.save(buffer := io.BytesIO(), values)
            is_cached = self._cache.write_bytes(self._jobs[index].path, buffer.getvalue())
        self._latest = {index: values}
        if index not in self._in_memory and values.nbytes <= self._free_bytes:
            self._in_memory[index] = values
            self._free_bytes -= values.nbytes
        return is_cached or index in self._in_memory


def _run_jobs(jobs: list[DescriptorJob]) -> Generator[DescriptorResult, None, None]:
    """Yield each job's result, in order. Long work moves to worker processes."""
    for finished_count, job in enumerate(jobs, 1):
        start_time = time.perf_counter()
        result = _load_or_compute(job)
        job_seconds, remaining_count = time.perf_counter() - start_time, len(jobs) - finished_count
        yield result
        is_long = finished_count > 1 and job_seconds * remaining_count > MIN_PARALLEL_SECONDS
        if is_long and (core_count := import_module("joblib").cpu_count()) > 1:
            break
    else:
        return
    from joblib.externals.loky import ProcessPoolExecutor  # slow to import for one scan

    one_thread = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1")
    worker_count = min(core_count, remaining_count)
    # The timeout ends workers whose parent was killed.
    pool = ProcessPoolExecutor(worker_count, timeout=5, env=dict(os.environ) | one_thread)
    try:
        task_size = 1 + int(SECONDS_PER_TASK / job_seconds)
        pending: deque[Future[list[DescriptorResult]]] = deque()
        for first in range(finished_count, len(jobs), task_size):
            pending.append(pool.submit(_run_task, jobs[first : first + task_size]))
            # No more than loky's own queue holds, or stopping it prints a traceback.
            if len(pending) >= 2 * worker_count:
                yield from pending.popleft().result()
        while pending:
            yield from pending.popleft().result()
    finally:
        pool.shutdown(kill_workers=True)


def _run_task(jobs: list[DescriptorJob]) -> list[DescriptorResult]:
    return list(map(_load_or_compute, jobs))


def _load_or_compute(job: DescriptorJob) -> DescriptorResult:
    if contents := read_entry(job.path):
        return DescriptorResult(np.load(io.BytesIO(contents)), is_cached=True)
    windows = torch.from_numpy(job.values[job.starts[:, None] + np.arange(job.length)])
    with limit_threads(1):  # the same rounding wherever it is computed
        parts = list(map(job.pipeline.compute_descriptors, windows.split(WINDOW_CHUNK_SIZE)))
    return DescriptorResult(torch.cat(parts).numpy(), is_cached=False)
