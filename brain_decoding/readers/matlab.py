"""Open MATLAB files, including arrays nested in structs and cell arrays."""

import struct
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from brain_decoding.errors import convert_parse_errors
from brain_decoding.readers.arrays import Entries, Stored
from brain_decoding.readers.conn import is_conn_file, list_conn_scans
from brain_decoding.readers.hdf5 import open_hdf5
from brain_decoding.readers.scan import check_unpacked

HEADER_BYTES = 128
COMPRESSED_ELEMENT = 15
HDF5_SIGNATURE = b"\x89HDF\r\n\x1a\n"
USER_BLOCK_BYTES = 512


def open_matlab(path: Path) -> Entries:
    """Return the arrays of a version 4, 5 or 7.3 file in MATLAB's axis order, or CONN's scans."""
    with convert_parse_errors(path, "MATLAB file"):
        if _has_hdf5_signature(path):
            datasets = (item for item in open_hdf5(path).items() if item[0][0] != "#")
            arrays = dict(pair for item in datasets for pair in _walk_dataset(*item))
        else:
            from scipy.io import loadmat

            check_unpacked(path, _read_uncompressed_size(path))
            variables = loadmat(path, appendmat=False).items()
            arrays = dict(pair for name, value in variables for pair in _walk_value(name, value))
        return list_conn_scans(path, arrays) if is_conn_file(arrays) else arrays


def _has_hdf5_signature(path: Path) -> bool:
    """Check after the user block (version 7.3) and at offset 0 (plain HDF5 named .mat)."""
    with path.open("rb") as file:
        header = file.read(USER_BLOCK_BYTES + len(HDF5_SIGNATURE))
    return any(header.startswith(HDF5_SIGNATURE, offset) for offset in (0, USER_BLOCK_BYTES))


def _walk_value(name: str, value: Any) -> Iterator[tuple[str, Stored]]:
    """Yield the named arrays nested in a value returned by `scipy.io.loadmat`."""
    if name.startswith("__"):
        return
    if type(value) is not np.ndarray:  # a sparse matrix, a table or another object
        yield name, np.broadcast_to(np.array(None), getattr(value, "shape", ()))
    elif value.dtype.names:
        for cell_name, element in _enumerate_cells(name, value):
            prefix = cell_name if value.size > 1 else name
            for field in value.dtype.names:
                yield from _walk_value(f"{prefix}/{field}", element[field])
    elif value.dtype == object:
        for cell in _enumerate_cells(name, value):
            yield from _walk_value(*cell)
    else:
        yield name, value


def _walk_dataset(name: str, item: Any) -> Iterator[tuple[str, Stored]]:
    """Yield the named arrays nested in an HDF5 dataset or group."""
    import h5py

    if isinstance(item, h5py.Group):
        for field, member in item.items():
            yield from _walk_dataset(f"{name}/{field}", member)
    elif item.attrs.get("MATLAB_empty"):  # the dataset holds only the dimensions
        yield name, np.empty((0, 0))
    elif h5py.check_ref_dtype(item.dtype):
        for cell_name, reference in _enumerate_cells(name, item[...].T):
            yield from _walk_dataset(cell_name, item.file[reference])
    elif item.attrs.get("MATLAB_class") in (b"char", "char"):
        check_unpacked(item.file.filename, item.nbytes)
        yield name, np.array([item[...].T.astype("<u2").tobytes().decode("utf-16-le")])
    else:
        yield name, _TransposedDataset(item)


def _enumerate_cells(name: str, cells: np.ndarray) -> Iterator[tuple[str, Any]]:
    """Name each cell with one index per axis, which keeps subjects and runs distinguishable."""
    for index, cell in np.ndenumerate(np.atleast_1d(cells.squeeze())):
        yield "/".join([name, *map(str, index)]), cell


class _TransposedDataset:
    """A lazy view that restores MATLAB's axis order, which HDF5 stores in reverse."""

    def __init__(self, dataset: Any) -> None:
        self.dataset, self.shape, self.dtype = dataset, dataset.shape[::-1], dataset.dtype

    def __getitem__(self, index: Any) -> np.ndarray:
        index = index if isinstance(index, tuple) else (index, ...) if index != ... else (...,)
        return self.dataset[index[::-1]].T


def _read_uncompressed_size(path: Path) -> int:
    """Return the bytes declared by a version 5 file's variables, all of which SciPy loads."""
    with path.open("rb") as file:
        byte_order = {b"IM": "<", b"MI": ">"}.get(file.read(HEADER_BYTES)[-2:])
        total_size = 0
        while byte_order and len(tag := file.read(8)) == 8:
            element_type, size = struct.unpack(f"{byte_order}II", tag)
            end = file.tell() + size
            if element_type == COMPRESSED_ELEMENT:
                inner_tag = zlib.decompressobj().decompress(file.read(1024), 8)
                _, size = struct.unpack(f"{byte_order}II", inner_tag)
            total_size += size
            file.seek(end)
    return total_size
