"""Division of torch's intra-op threads among concurrent worker threads."""

import ctypes
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, nullcontext
from functools import cache

import torch
from torch import Tensor

MIN_ENTRIES_PER_THREAD = 2**14
"""Below this number of matrix entries, dispatching to a thread costs more than it saves."""
MAX_ITEM_THREADS = 16
"""Further threads would only hold more items in memory, and contend for the GIL."""

# These OpenMP and MKL setters are thread-local. torch.set_num_threads is process-wide, and with
# MKL it makes batched LU incorrect above 150 rows (pytorch issue 142815).
_LIBTORCH = ctypes.CDLL(torch._C.__file__)
_HAS_LOCAL_LIMITS = all(
    hasattr(_LIBTORCH, name) for name in ("omp_set_num_threads", "MKL_Set_Num_Threads_Local")
)


@contextmanager
def limit_threads(thread_count: int) -> Iterator[None]:
    """Limit torch operations on the calling thread to `thread_count` threads, including itself."""
    previous_count = torch.get_num_threads()  # call first: it initializes this thread's limits
    with ExitStack() as stack:
        set_limit = _LIBTORCH.omp_set_num_threads if _HAS_LOCAL_LIMITS else torch.set_num_threads
        set_limit(thread_count)
        stack.callback(set_limit, previous_count)
        if _HAS_LOCAL_LIMITS:
            set_mkl_limit = _LIBTORCH.MKL_Set_Num_Threads_Local  # returns the previous limit
            stack.callback(set_mkl_limit, set_mkl_limit(thread_count))
        yield


def get_worker_count(max_count: int) -> int:
    """Return the largest worker count up to `max_count` that divides torch's thread count."""
    thread_count = torch.get_num_threads() if _HAS_LOCAL_LIMITS else 1
    return max((count for count in range(1, max_count + 1) if thread_count % count == 0), default=1)


def map_in_threads[Item, Result](
    function: Callable[[Item], Result], items: Sequence[Item]
) -> list[Result]:
    """Apply a function to all items concurrently, dividing torch's threads equally among them.

    Args:
        function: Called once per item. The first call runs on the calling thread.
        items: At least one. Each gets its own thread, unless torch has only one.

    Returns:
        The results, in the order of `items`.
    """
    if len(items) == 1 or torch.get_num_threads() == 1 or not _HAS_LOCAL_LIMITS:
        return [function(item) for item in items]
    limited = limit_threads(max(1, torch.get_num_threads() // len(items)))(function)
    executors = [_get_executor(index, os.getpid()) for index in range(len(items) - 1)]
    futures = [pool.submit(limited, item) for pool, item in zip(executors, items[1:], strict=True)]
    return [limited(items[0]), *(future.result() for future in futures)]


def iter_in_threads[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item]
) -> Iterator[Result]:
    """Yield `function(item)` in order, from single-threaded calls on all of torch's threads.

    The rounding is then the same for any number of threads, so results can be shared between runs.
    """
    thread_count = min(torch.get_num_threads(), MAX_ITEM_THREADS)
    if thread_count == 1:
        yield from map(function, items)
        return
    pending: deque[Future[Result]] = deque()
    # Where limits are process-wide, a worker must not restore a higher one while others run.
    limit = nullcontext() if _HAS_LOCAL_LIMITS else limit_threads(1)
    with limit, ThreadPoolExecutor(thread_count) as pool:
        for item in items:
            pending.append(pool.submit(limit_threads(1)(function), item))
            if len(pending) > thread_count + 2:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


@cache
def _get_executor(worker_index: int, pid: int) -> ThreadPoolExecutor:
    """Return a persistent single-thread executor.

    Threads are reused because each grows its own heap. `pid` is in the cache key because threads
    do not survive a fork.
    """
    return ThreadPoolExecutor(1)


def map_matrices(function: Callable[[Tensor], Tensor], matrices: Tensor) -> Tensor:
    """Compute `function(matrices)` in parallel over chunks of the first axis.

    torch decomposes a batch sequentially, and LAPACK gains little from threads at these sizes.

    Args:
        function: Must process each matrix independently.
        matrices: (..., rows, columns).

    Returns:
        The outputs of all chunks, concatenated along the first axis.
    """
    max_chunk_count = min(len(matrices), matrices.numel() // MIN_ENTRIES_PER_THREAD)
    chunk_count = min(torch.get_num_threads(), max_chunk_count)
    if chunk_count < 2 or matrices.ndim < 3 or not matrices.is_cpu or not _HAS_LOCAL_LIMITS:
        return function(matrices)
    return torch.cat(map_in_threads(limit_threads(1)(function), matrices.tensor_split(chunk_count)))
