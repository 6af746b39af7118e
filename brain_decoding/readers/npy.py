"""Open NumPy's .npy and .npz files. Pickled objects are never loaded."""

import math
import zipfile
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib import format as npy

from brain_decoding.errors import convert_parse_errors
from brain_decoding.readers.arrays import Stored
from brain_decoding.readers.scan import check_unpacked


def open_npy(path: Path) -> dict[str, Stored]:
    """Memory-map the file's array, and return it under the empty name."""
    with convert_parse_errors(path, ".npy array of numbers", "Save it again with numpy.save."):
        return {"": npy.open_memmap(path, mode="r")}


def open_npz(path: Path) -> dict[str, Stored]:
    """Return the archive's arrays by name, reading only their headers."""
    with convert_parse_errors(path, ".npz archive"):
        archive = zipfile.ZipFile(path)
        names = [name for name in archive.namelist() if name.endswith(".npy")]
        return {name.removesuffix(".npy"): _ArchiveMember(archive, name) for name in names}


class _ArchiveMember:
    """A lazy array in a .npz file. A stack is cached, since it is indexed once per scan."""

    def __init__(self, archive: zipfile.ZipFile, name: str) -> None:
        self.archive, self.name = archive, name
        with archive.open(name) as file:
            is_version_1 = npy.read_magic(file) == (1, 0)
            read_header = npy.read_array_header_1_0 if is_version_1 else npy.read_array_header_2_0
            self.shape, _, self.dtype = read_header(file)

    def __getitem__(self, index: Any) -> np.ndarray:
        return (self._stack if self.shape[2:] else self._read_array())[index]

    @cached_property
    def _stack(self) -> np.ndarray:
        return self._read_array()

    def _read_array(self) -> np.ndarray:
        check_unpacked(str(self.archive.filename), math.prod(self.shape) * self.dtype.itemsize)
        with self.archive.open(self.name) as file:
            return npy.read_array(file, allow_pickle=False)
