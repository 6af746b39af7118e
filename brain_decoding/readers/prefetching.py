"""Open files ahead of their use in threads: parsing and decompression release the GIL."""

from collections import deque
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path

from brain_decoding.readers.delimited import TEXT_SUFFIXES
from brain_decoding.readers.formats import ScanFile, is_parcellated_volume
from brain_decoding.readers.options import ReadOptions

TEXT_THREAD_COUNT = 2
MAX_VOLUME_THREAD_COUNT = 8
"""Together they decompress faster than most disks read."""
MAX_PREFETCHED_TEXT_BYTES = 2**23

type Opener = Callable[[], ScanFile]


def prefetch_files(tasks: Sequence[tuple[Path, Opener]], options: ReadOptions) -> Generator[Opener]:
    """Yield, in order, a function that returns each task's result or raises its error.

    Only files whose contents need little memory are opened ahead. Closing the generator cancels
    the tasks that have not started.
    """
    thread_count = TEXT_THREAD_COUNT
    if any(is_parcellated_volume(path, options) for path, _ in tasks):
        import nibabel  # noqa: F401  (concurrent first imports of its modules could deadlock)
        from joblib import cpu_count

        thread_count = min(cpu_count(), MAX_VOLUME_THREAD_COUNT)
    executor = ThreadPoolExecutor(thread_count)
    pending: deque[Opener] = deque()
    try:
        for path, opener in tasks:
            is_prefetched = _is_small_text(path) or is_parcellated_volume(path, options)
            pending.append(executor.submit(opener).result if is_prefetched else cache(opener))
            if len(pending) > 2 * thread_count:
                yield pending.popleft()
        yield from pending
    finally:
        executor.shutdown(cancel_futures=True)


def _is_small_text(path: Path) -> bool:
    is_text = path.suffix.lower() in TEXT_SUFFIXES and path.is_file()
    return is_text and path.stat().st_size <= MAX_PREFETCHED_TEXT_BYTES
