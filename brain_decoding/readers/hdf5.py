"""Open HDF5 files."""

from pathlib import Path
from typing import Any

from brain_decoding.errors import InputError, convert_parse_errors
from brain_decoding.readers.arrays import Stored


def open_hdf5(path: Path) -> dict[str, Stored]:
    """Return every non-scalar dataset by its path in the file, without reading its values."""
    try:
        import h5py
    except ModuleNotFoundError as error:
        raise InputError(
            f"{path}: reading HDF5 and MATLAB 7.3 files requires h5py, which is not installed. Use "
            "Python 3.14, or run 'pip install h5py' once it has a build for your Python version."
        ) from error

    datasets = {}

    def collect_dataset(name: str, item: Any) -> None:
        if isinstance(item, h5py.Dataset) and item.shape:
            datasets[name] = item

    with convert_parse_errors(path, "HDF5 file"):
        h5py.File(path, locking=False).visititems(collect_dataset)  # NFS often lacks locks
    return datasets
