"""An append-only float32 array that spills from memory to a memory-mapped file."""

import os
import shutil
import tempfile
import weakref
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

import numpy as np

from brain_decoding.storage.cache import Cache, get_cache_directory, map_entry
from brain_decoding.storage.files import create_unnamed_file

MAX_BUFFER_BYTES = 2**26


class RowWriter:
    """Concatenates arrays in bounded memory.

    Beyond `MAX_BUFFER_BYTES`, they go to an anonymous file in the cache directory. The system's
    temporary directory is often in memory, so it is used only if the cache is unwritable or full.
    """

    def __init__(self) -> None:
        self._buffer = bytearray()
        self._file: BinaryIO | None = None
        self._uses_cache_directory = True

    @property
    def byte_count(self) -> int:
        """The size of everything appended."""
        return len(self._buffer) + (self._file.tell() if self._file else 0)

    def append(self, values: np.ndarray) -> None:
        """Append an array of any shape, as float32."""
        contents = np.ascontiguousarray(values, np.float32).data.cast("B")
        if self._file and not self._buffer:
            with suppress(OSError):  # the buffer takes what was not written
                contents = contents[self._file.write(contents) :]
        self._buffer += contents
        if self._file is None and len(self._buffer) <= MAX_BUFFER_BYTES:
            return
        if self._uses_cache_directory:
            with suppress(OSError):
                return self._flush_buffer(get_cache_directory())
            self._uses_cache_directory = False
            self._move_to_temporary_directory()
        self._flush_buffer(Path(tempfile.gettempdir()))

    def clear(self) -> None:
        """Discard everything appended so far."""
        self._buffer.clear()
        if self._file:
            self._file.close()
        self._file = None

    def store_entry(self, cache: Cache, path: Path) -> np.ndarray | None:
        """Move everything appended to a cache entry, and map it. If that fails, return None."""
        if self._file and cache.link_entry(path, self._file):
            values: np.ndarray | None = self.to_array()
        else:
            is_stored = cache.write_entry(path, self.byte_count, self._copy_to)
            values = map_entry(path) if is_stored else None
        if values is not None:
            self.clear()
        return values

    def to_array(self) -> np.ndarray:
        """Return everything appended, as a flat array."""
        if self._file is None:
            return np.frombuffer(self._buffer, np.float32)
        return np.memmap(self._file, np.float32, "c", shape=self.byte_count // 4)

    def _copy_to(self, destination: BinaryIO) -> None:
        if self._file:
            self._file.seek(0)
            try:
                shutil.copyfileobj(self._file, destination)
            finally:
                self._file.seek(0, os.SEEK_END)
        destination.write(self._buffer)

    def _flush_buffer(self, directory: Path) -> None:
        if self._file is None:
            self._file = create_unnamed_file(directory)
            weakref.finalize(self, self._file.close)  # a mapping outlives its file object
        while self._buffer:  # the file is unbuffered, so a write may be partial
            del self._buffer[: self._file.write(self._buffer)]

    def _move_to_temporary_directory(self) -> None:
        if previous_file := self._file:
            self._file = None
            remainder, self._buffer = self._buffer, bytearray()
            with previous_file:
                previous_file.seek(0)
                while chunk := previous_file.read(MAX_BUFFER_BYTES):
                    self._buffer += chunk
                    self._flush_buffer(Path(tempfile.gettempdir()))
            self._buffer = remainder
