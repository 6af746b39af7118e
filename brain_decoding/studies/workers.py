"""Worker processes, each with its own cores or GPU."""

import multiprocessing
import os
import signal
import threading
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from typing import Any

from brain_decoding.runtime import tune_process

HAS_FORKSERVER = "forkserver" in multiprocessing.get_all_start_methods()


def start_forkserver() -> None:
    """Start the server that imports torch once for all workers, concurrently with this process."""
    if HAS_FORKSERVER:
        from multiprocessing import forkserver

        multiprocessing.set_forkserver_preload(["brain_decoding.studies.preload"])
        forkserver.ensure_running()


class Worker:
    """One process. If it dies, only its current task fails, and the next starts a new process.

    Args:
        thread_count: Maximum number of threads for numerical libraries.
        gpu: The process's CUDA_VISIBLE_DEVICES; None to inherit it.
    """

    def __init__(self, thread_count: int, gpu: str | None) -> None:
        environment = dict(os.environ) | {"LOKY_MAX_CPU_COUNT": str(thread_count)}
        if gpu is not None:
            environment["CUDA_VISIBLE_DEVICES"] = gpu
        self._initializer_args = environment, thread_count
        self._pool: ProcessPoolExecutor | None = None

    def run_task(self, function: Callable[..., Any], *args: Any) -> Any:
        """Return `function(*args)` from the process; raise `BrokenProcessPool` if it dies."""
        if self._pool is None:
            context = multiprocessing.get_context("forkserver" if HAS_FORKSERVER else "spawn")
            self._pool = ProcessPoolExecutor(1, context, _init_worker, self._initializer_args)
        try:
            return self._pool.submit(function, *args).result()
        except BrokenProcessPool:
            self._pool = None
            raise

    def shut_down(self, kill: bool) -> None:
        """End the process; with `kill`, without waiting for its task."""
        if pool := self._pool:
            for process in list((pool._processes or {}).values()) if kill else ():
                process.kill()
            pool.shutdown()


def _init_worker(environment: dict[str, str], thread_count: int) -> None:
    os.environ.update(environment)
    tune_process()
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent handles Ctrl-C
    import torch
    from threadpoolctl import threadpool_limits

    torch.set_num_threads(thread_count)
    threadpool_limits(thread_count)
    threading.Thread(target=_exit_with_parent, daemon=True).start()


def _exit_with_parent() -> None:
    """Exit when the parent does: an orphan would keep writing to a resumed study's directory."""
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)
