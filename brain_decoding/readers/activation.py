"""Select the activation maps of a file, each of which is one sample."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from brain_decoding.errors import InputError, format_truncated_list, require
from brain_decoding.readers.arrays import INDEX_PATTERN, Entries
from brain_decoding.readers.cifti import read_cifti
from brain_decoding.readers.conventions import PAIR_SUFFIXES, parse_name
from brain_decoding.readers.gifti import read_gifti
from brain_decoding.readers.images import read_image
from brain_decoding.readers.nifti import read_nifti
from brain_decoding.readers.options import ReadOptions
from brain_decoding.readers.scan import Scan
from brain_decoding.readers.sidecars import SidecarFiles
from brain_decoding.readers.vectors import (
    count_vectors,
    load_vectors,
    read_array_vectors,
    read_table_vectors,
)

SCALAR_SUFFIXES = (".dscalar.nii", ".pscalar.nii")
MAP_SUFFIXES = (*SCALAR_SUFFIXES, *PAIR_SUFFIXES)
"""The formats that are read only as activation."""


class MapContainer:
    """The maps of a file, with the interface of `ArrayContainer`.

    A map is named `<variable>/<index>`. Its fragment omits the variable if the file has one, and
    the index if the variable has one map.

    Args:
        path: The file.
        variables: The map count of each variable, and a function that reads all its maps.
        is_ambiguous: Whether a path without a fragment does not say which variable to read.
    """

    def __init__(
        self,
        path: Path,
        variables: dict[str, tuple[int, Callable[[], Scan]]],
        is_ambiguous: bool = False,
    ) -> None:
        self.path, self.variables, self.is_ambiguous = path, variables, is_ambiguous

    @classmethod
    def from_scan(cls, path: Path, scan: Scan) -> "MapContainer":
        """Wrap values of shape (maps, features)."""
        return cls(path, {"": (len(scan.values), lambda: scan)})

    @classmethod
    def from_arrays(cls, path: Path, arrays: Entries, options: ReadOptions) -> "MapContainer":
        """Wrap the numeric arrays of a .npy, .npz, .mat or HDF5 file."""
        selected = read_array_vectors(path, arrays, options)
        variables: dict[str, tuple[int, Callable[[], Scan]]] = {
            name: (count_vectors(path, array, options), partial(load_vectors, path, array, options))
            for name, array in selected.items()
        }
        names = {INDEX_PATTERN.sub("", name) for name in selected}  # cells are one variable
        return cls(path, variables, len(names) > 1 and not options.variable)

    def list_maps(self, variables: list[str] | None = None) -> dict[str, str]:
        """Return the names of the maps of `variables`, or of all, by their fragment."""
        names = {}
        for variable in variables or self.variables:
            count = self.variables[variable][0]
            prefix = [variable] if len(self.variables) > 1 else []
            for index in map(str, range(count)):
                names["/".join([*prefix, index] if count > 1 else prefix)] = f"{variable}/{index}"
        return names

    def select_scans(self, fragment: str) -> dict[str, str]:
        """Return the names of the maps that `<path>#<fragment>` selects, by their own fragment."""
        if not fragment or fragment in self.variables:
            require(
                fragment or not self.is_ambiguous,
                f"{self.path} contains the arrays {format_truncated_list(self.variables, 8)}. Set "
                "`data.read.variable` to one of them, or to a pattern such as 'sub*' to read "
                "several.",
            )
            return self.list_maps([fragment] if fragment else None)
        variable, _, index = fragment.rpartition("/")
        if not variable and len(self.variables) == 1:
            [variable] = self.variables
        if not (index.isdecimal() and int(index) < self.variables.get(variable, (0,))[0]):
            fragments = format_truncated_list(filter(None, self.list_maps())) or "one"
            raise InputError(
                f"{self.path}#{fragment}: the file has no such map, only {fragments}. Indices "
                "start at 0."
            )
        return {fragment: f"{variable}/{int(index)}"}

    def read_scan(self, variable: str) -> Scan:
        """Return all maps of `variable`, with values of shape (maps, features)."""
        return replace(self.variables[variable][1](), kind="activation")


def select_map(maps: Scan, index: int, is_zero_missing: bool) -> Scan:
    """Return one row as float32, with its missing features marked and set to 0.

    Outside its analysis mask, an image is NaN in SPM and 0 in FSL. In a table, 0 is a value.
    """
    with np.errstate(over="ignore"):  # overflow gives infinity, which is rejected later
        values = np.array(maps.values[index], np.float32)
    missing = np.isnan(values) | (is_zero_missing & (values == 0))
    values[missing] = 0
    coverage = None if maps.coverage is None else maps.coverage[[index]]
    return replace(maps, values=values[None], missing=missing, coverage=coverage)


def open_maps(
    path: Path, arrays: Entries | None, options: ReadOptions, sidecars: SidecarFiles
) -> MapContainer:
    """Open a file of maps in any format. `arrays` are its contents if it is a container."""
    if arrays is not None:
        return MapContainer.from_arrays(path, arrays, options)
    name = parse_name(path.name)
    require(
        not name.bids_suffix.startswith("bold.")
        or name.entities.get("desc", "preproc") != "preproc",
        f"{path}: its name is that of a BOLD run, whose volumes are not activation maps. Set "
        "`data.kind` to series or, to estimate each trial's map, set `data.read.events`.",
    )
    if name.image_type in ("volume", "surface"):
        reader = read_nifti if name.image_type == "volume" else read_gifti
        read = partial(reader, path, options, sidecars, is_activation=True)
    elif name.format.endswith(".nii"):
        read = partial(read_cifti, path, options, is_activation=True)
    else:
        read = partial(read_table_vectors, path, options)
    scan = read_image(read, path, options, sidecars, is_activation=True)
    return MapContainer.from_scan(path, scan)
