"""Exclusive write access to a directory or a cache entry."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from brain_decoding.errors import InputError

LOCK_FILE_NAME = ".lock"


@contextmanager
def lock_directory(directory: Path) -> Iterator[None]:
    """Create and lock `directory` for the block; raise `InputError` if it is locked already.

    The operating system releases the lock of a killed process. Readers take no lock.
    """
    lock = FileLock(directory / LOCK_FILE_NAME, blocking=False)
    try:
        lock.acquire()
    except Timeout:
        raise InputError(
            f"{directory}: another process is writing to this directory. Wait until it has "
            "finished, or stop it."
        ) from None
    try:
        yield
    finally:
        lock.release()


@contextmanager
def lock_entry(path: Path, kind: str, timeout_seconds: float) -> Iterator[None]:
    """Wait for a process that is computing the cache entry `path`. Do not nest these locks.

    The lock only saves work, so the block also runs after a timeout, or if locking fails.
    """
    with ExitStack() as stack:
        with suppress(OSError, NotImplementedError):
            # Entries of one kind share 256 files.
            lock_path = path.parents[1] / "locks" / f"{kind}_{path.name[:2]}"
            stack.enter_context(FileLock(lock_path, timeout_seconds))
        yield
