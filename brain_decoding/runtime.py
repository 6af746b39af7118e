"""Process-wide settings for commands and workers. They are never applied to a caller's process."""

import atexit
import gc
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

MAX_POOLED_BYTES = 2**25 - 2**16


def tune_process() -> None:
    """Reduce the time that Python's collector, glibc's allocator and progress bars take."""
    from tqdm import tqdm

    tqdm.set_lock(threading.RLock())  # its default lock starts a resource tracker process
    gc.set_threshold(100_000)  # importing torch would trigger a second of collections
    # glibc keeps freed blocks up to the largest that it has seen freed, within 32 MB. Otherwise
    # it returns each batch's memory to the OS, and the next batch faults every page in again.
    bytes(MAX_POOLED_BYTES)


@contextmanager
def suspend_collector() -> Iterator[None]:
    """Import without garbage collection, and exclude what is created from young collections."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.unfreeze()  # into the oldest generation, without a traversal
        gc.enable()


@contextmanager
def skip_interpreter_teardown() -> Iterator[None]:
    """If the block succeeds, exit with status 0 once its threads and exit handlers are done.

    Tearing down torch's modules takes longer than scoring a scan. `gc.freeze()` avoids that too,
    but makes triton print leak notices.
    """
    atexit.register(os._exit, 0)  # handlers run in reverse order, so later imports' run first
    try:
        yield
        sys.stdout.flush()
    except BaseException:
        require_interpreter_teardown()
        raise


def require_interpreter_teardown() -> None:
    """Cancel `skip_interpreter_teardown`, so that the process exits as usual."""
    atexit.unregister(os._exit)
