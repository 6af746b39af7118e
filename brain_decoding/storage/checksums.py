"""Checksums of cached files, computed in bounded memory."""

import os
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

import xxhash

from brain_decoding.storage.files import write_text

CHECKSUM_BYTES = 16
CHUNK_BYTES = 2**18


def append_checksum(file: BinaryIO) -> None:
    """Append the checksum of the contents of `file`, which is open for reading and writing."""
    file.write(_compute_checksum(file, file.seek(0, os.SEEK_END)))


def verify_checksum(file: BinaryIO) -> int:
    """Return the byte count before an appended checksum; raise `ValueError` if they mismatch."""
    byte_count = max(0, file.seek(0, os.SEEK_END) - CHECKSUM_BYTES)
    if _compute_checksum(file, byte_count) != file.read():
        raise ValueError(f"{file.name}: the checksum does not match the contents")
    return byte_count


def check_or_record_checksum(path: Path) -> bool:
    """Return whether `path` matches its checksum file, which the first call writes beside it.

    This is for files in another program's format, to which nothing can be appended.
    """
    with path.open("rb") as file:
        checksum = _compute_checksum(file, file.seek(0, os.SEEK_END)).hex()
    if (checksum_path := get_checksum_path(path)).exists():
        return checksum_path.read_bytes() == checksum.encode()
    with suppress(OSError):  # a read-only directory
        write_text(checksum_path, checksum)
    return True


def get_checksum_path(path: Path) -> Path:
    """Return the file in which `check_or_record_checksum` stores the checksum of `path`."""
    return path.with_name(f"{path.name}.xxh128")


def _compute_checksum(file: BinaryIO, byte_count: int) -> bytes:
    """Hash the first `byte_count` bytes, and leave the file's position after them."""
    file.seek(0)
    digest = xxhash.xxh3_128()
    for offset in range(0, byte_count, CHUNK_BYTES):
        digest.update(file.read(min(CHUNK_BYTES, byte_count - offset)))
    return digest.digest()
