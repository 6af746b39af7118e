"""Save and restore the process-wide state that training and prediction modify."""

import logging
import os
import random
import signal
import tempfile
import threading
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import numpy as np
import torch

from brain_decoding.core.lazy_imports import set_determinism
from brain_decoding.parsing.diagnostics import ignore_irrelevant_warnings

_GLOBAL_STATE_LOCK = threading.RLock()
"""Seeds and flags are process-wide, so calls from several threads are serialised."""


@contextmanager
def isolate_global_state() -> Iterator[Path]:
    """Yield a temporary directory, which also holds the caches; restore global state on exit."""
    with _GLOBAL_STATE_LOCK, ExitStack() as stack:
        directory = stack.enter_context(tempfile.TemporaryDirectory(prefix="brain_decoding_"))
        stack.callback(_restore_environment, dict(os.environ))
        os.environ["BRAIN_DECODING_CACHE"] = directory

        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())  # noqa: NPY002
        stack.enter_context(torch.random.fork_rng(range(torch.cuda.device_count())))
        stack.callback(_restore_determinism, *_get_determinism())
        for module, flag in (
            (torch.utils.deterministic, "fill_uninitialized_memory"),
            (torch.backends.cudnn, "benchmark"),
        ):
            stack.callback(setattr, module, flag, getattr(module, flag))
        stack.enter_context(warnings.catch_warnings())
        if threading.current_thread() is threading.main_thread():
            for signal_number in (signal.SIGINT, signal.SIGTERM):
                if (handler := signal.getsignal(signal_number)) is not None:
                    stack.callback(signal.signal, signal_number, handler)
        yield Path(directory)


@contextmanager
def silence_lightning() -> Iterator[None]:
    """Suppress Lightning's INFO messages. Import it first, as that resets its loggers' levels."""
    with ExitStack() as stack, warnings.catch_warnings():
        ignore_irrelevant_warnings()
        for logger in map(logging.getLogger, ("lightning.pytorch", "lightning.fabric")):
            stack.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.WARNING)
        yield


def _get_determinism() -> tuple[bool, bool]:
    is_enabled = torch.are_deterministic_algorithms_enabled()
    return is_enabled, torch.is_deterministic_algorithms_warn_only_enabled()


def _restore_determinism(is_enabled: bool, warn_only: bool) -> None:
    if _get_determinism() != (is_enabled, warn_only):
        set_determinism(is_enabled, warn_only)


def _restore_environment(saved: dict[str, str]) -> None:
    for name in os.environ.keys() - saved.keys():
        value = os.environ.pop(name)
        if name == "TORCHINDUCTOR_CACHE_DIR":  # importing torch's compiler creates the directory
            with suppress(OSError):
                Path(value).rmdir()
    os.environ.update(saved.items() - os.environ.items())
