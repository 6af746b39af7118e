"""The on-disk cache. Keys cover the inputs and the code, so an entry is never stale."""

import atexit
import hashlib
import os
import shutil
import tempfile
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import BinaryIO

import numpy as np
import xxhash

from brain_decoding.storage.checksums import CHECKSUM_BYTES, append_checksum, verify_checksum
from brain_decoding.storage.files import link_file, open_atomic

MAX_CACHE_BYTES = 20 * 2**30
"""Per namespace."""
RESERVED_FRACTION = 0.02
"""A writer measures the cache again after it has written this fraction of `MAX_CACHE_BYTES`."""
MAX_HASHED_BYTES = 2**23
"""Larger files are identified by size and timestamps: hashing images would take minutes."""
NUMERICAL_LIBRARIES = (
    *("torch", "lightning", "torch-geometric", "numpy", "scipy", "pandas", "scikit-learn"),
    *("nibabel", "nilearn", "tsfresh", "karateclub", "gensim"),
)


class Cache:
    """One namespace of the cache: checksummed entries, with least-recently-used eviction.

    No method raises `OSError`. An entry that is damaged or unreadable counts as absent, and one
    that cannot be written is skipped. Processes can share the cache, or be killed.

    Args:
        namespace: The subdirectory of the cache.
        *packages: The subpackages whose source code determines the entries.
        allows_oversize: Store this instance's entries even if they alone exceed `MAX_CACHE_BYTES`.
    """

    def __init__(self, namespace: str, *packages: str, allows_oversize: bool = False) -> None:
        self.directory = get_cache_directory() / namespace
        self._code_digest = compute_code_digest(*packages)
        self._allows_oversize = allows_oversize
        self._names_in_use: set[str] = set()
        self._reserved_bytes, self._can_evict = 0, True

    def get_path(self, suffix: str, *key: object) -> Path:
        """Return the entry that the `repr` of `key` identifies; this instance never evicts it."""
        digest = xxhash.xxh3_128_hexdigest(ascii((key, self._code_digest)).encode())
        self._names_in_use.add(name := f"{digest}{suffix}")
        return self.directory / name

    def write_entry(self, path: Path, byte_count: int, write: Callable[[BinaryIO], object]) -> bool:
        """Store the `byte_count` bytes that `write` writes; return whether that was possible."""
        with suppress(OSError):
            if self._reserve_bytes(byte_count + CHECKSUM_BYTES):
                with open_atomic(path, sync=False) as file:  # the checksum reveals a lost write
                    write(file)
                    append_checksum(file)
                return True
        return False

    def write_bytes(self, path: Path, contents: bytes) -> bool:
        """Store `contents`; return whether that was possible."""
        return self.write_entry(path, len(contents), lambda file: file.write(contents))

    def link_entry(self, path: Path, file: BinaryIO) -> bool:
        """Store a `create_unnamed_file` without copying it; return whether that was possible.

        `file` keeps its position, at the end of its contents, and must not be written again.
        """
        byte_count = file.tell()
        with suppress(OSError):
            try:
                if self._reserve_bytes(byte_count + CHECKSUM_BYTES):
                    append_checksum(file)
                    link_file(file, path)
                    return True
            except OSError:
                file.truncate(byte_count)
            finally:
                file.seek(byte_count)
        return False

    def _reserve_bytes(self, byte_count: int) -> bool:
        """Return whether `byte_count` more bytes fit, after evicting entries if necessary."""
        if self._can_evict and self._reserved_bytes < byte_count:
            self._evict_entries(max(byte_count, int(RESERVED_FRACTION * MAX_CACHE_BYTES)))
        if has_space := byte_count <= self._reserved_bytes:
            self._reserved_bytes -= byte_count
        return has_space or self._allows_oversize

    def _evict_entries(self, required_bytes: int) -> None:
        """Delete the oldest unused entries until `required_bytes` are free, and reserve those."""
        self.directory.mkdir(parents=True, exist_ok=True)
        entries = []
        for path in self.directory.iterdir():
            with suppress(FileNotFoundError):  # another process may be evicting too
                entries.append(((status := path.stat()).st_mtime, status.st_size, path))
        free_bytes = MAX_CACHE_BYTES - sum(size for _, size, _ in entries)
        for _, size, path in sorted(entries):
            if free_bytes < required_bytes and path.name not in self._names_in_use:
                with suppress(PermissionError):  # another user's or, on Windows, a mapped entry
                    path.unlink(missing_ok=True)
                    free_bytes += size
        self._reserved_bytes = min(free_bytes, required_bytes)
        # Otherwise only entries in use remain, and listing the directory again is futile.
        self._can_evict = free_bytes >= required_bytes


def read_entry(path: Path) -> bytes | None:
    """Return a cache entry's contents; None if it is absent, unreadable or damaged."""
    return _load_entry(path, lambda file, byte_count: file.read(byte_count))


def map_entry(path: Path) -> np.ndarray | None:
    """As `read_entry`, but return a copy-on-write memory map of float32 values."""
    return _load_entry(path, lambda file, count: np.memmap(file, np.float32, "c", shape=count // 4))


def _load_entry[T](path: Path, load: Callable[[BinaryIO, int], T]) -> T | None:
    with suppress(OSError, ValueError), path.open("rb") as file:
        byte_count = verify_checksum(file)
        with suppress(OSError):  # a read-only cache is still valid
            os.utime(path)
        file.seek(0)
        return load(file, byte_count)
    return None


def get_cache_directory() -> Path:
    """Return the root directory of downloads and cached results."""
    from platformdirs import user_cache_dir

    return Path(os.environ.get("BRAIN_DECODING_CACHE") or user_cache_dir("brain_decoding"))


@cache
def get_temporary_directory() -> Path:
    """Return this process's substitute for an unwritable cache, which is deleted at exit."""
    directory = tempfile.mkdtemp(prefix="brain_decoding_")
    atexit.register(shutil.rmtree, directory, ignore_errors=True)
    return Path(directory)


def compute_file_fingerprint(path: Path) -> str:
    """Return a string that changes whenever the file does."""
    if not path.is_file():
        return f"{path} is not a file"
    status = path.stat()
    if status.st_size <= MAX_HASHED_BYTES:
        return f"{path.name} {xxhash.xxh3_128_hexdigest(path.read_bytes())}"
    return f"{path.absolute()} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"


@cache
def compute_code_digest(*packages: str) -> str:
    """Hash the code of these subpackages or modules, and the numerical libraries' versions."""
    digest = hashlib.sha256()
    for package in packages:
        root = Path(__file__).parents[1] / package
        for path in sorted(root.rglob("*.py")) or [root.with_suffix(".py")]:
            digest.update(path.read_bytes())
    for library in NUMERICAL_LIBRARIES:
        with suppress(PackageNotFoundError):
            digest.update(version(library).encode())
    return digest.hexdigest()
