"""Atomic file and directory creation."""

import os
import sys
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO


@contextmanager
def open_atomic(path: Path, sync: bool = True) -> Iterator[BinaryIO]:
    """Open a temporary file that replaces `path` once it is complete and, with `sync`, on disk."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f".{path.name}.{uuid.uuid4().hex}.partial")
    try:
        with temporary_path.open("w+b") as file:
            yield file
            file.flush()
            if sync:
                os.fsync(file.fileno())
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def create_unnamed_file(directory: Path) -> BinaryIO:
    """Return an unbuffered file that is deleted when it is closed, unless `link_file` named it."""
    directory.mkdir(parents=True, exist_ok=True)
    if sys.platform == "linux":
        with suppress(OSError):  # not every file system has O_TMPFILE
            descriptor = os.open(directory, os.O_TMPFILE | os.O_RDWR, 0o666)
            return os.fdopen(descriptor, "r+b", buffering=0)
    return tempfile.TemporaryFile(buffering=0, dir=directory)


def link_file(file: BinaryIO, path: Path) -> None:
    """Replace `path` with a `create_unnamed_file`; raise `OSError` if it cannot be linked there."""
    if sys.platform != "linux":
        raise OSError("only Linux can link an unnamed file")
    path.unlink(missing_ok=True)
    # The absolute path overrides `src_dir_fd`, without which Python 3.12 links the symbolic link.
    os.link(f"/proc/self/fd/{file.fileno()}", path, src_dir_fd=file.fileno())


def write_text(path: Path, text: str) -> None:
    """Atomically replace `path` with UTF-8 text."""
    with open_atomic(path) as file:
        file.write(text.encode())


def create_numbered_directory(parent: Path, prefix: str, first_number: int = 0) -> Path:
    """Create the first free `<prefix>_<k>` in `parent`. Concurrent calls get different ones."""
    parent.mkdir(parents=True, exist_ok=True)
    number = first_number
    while True:
        with suppress(FileExistsError):
            (directory := parent / f"{prefix}_{number}").mkdir()
            return directory
        number += 1
