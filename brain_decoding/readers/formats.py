"""Dispatch a file to its reader, then validate and clean the scans that it returns."""

import re
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from brain_decoding.core.feature_space import is_index_sequence
from brain_decoding.core.provenance import Kind
from brain_decoding.errors import require
from brain_decoding.readers import columns
from brain_decoding.readers.activation import MAP_SUFFIXES, MapContainer, open_maps, select_map
from brain_decoding.readers.arrays import FROM_STACK, ArrayContainer, Entries
from brain_decoding.readers.cifti import read_cifti
from brain_decoding.readers.conventions import (
    FSL_DTSERIES_PATTERN,
    NON_SCAN_PATTERN,
    detect_convention,
    parse_name,
)
from brain_decoding.readers.delimited import TEXT_SUFFIXES
from brain_decoding.readers.denoising import denoise_scan
from brain_decoding.readers.gifti import read_gifti
from brain_decoding.readers.hdf5 import open_hdf5
from brain_decoding.readers.images import read_image
from brain_decoding.readers.matlab import open_matlab
from brain_decoding.readers.nifti import read_nifti
from brain_decoding.readers.npy import open_npy, open_npz
from brain_decoding.readers.options import ReadOptions
from brain_decoding.readers.region_names import resolve_region_names
from brain_decoding.readers.scan import ACTIVATION_HINT, Scan, check_size, select_regions
from brain_decoding.readers.sidecars import SidecarFiles, SidecarFinder
from brain_decoding.readers.text import read_text
from brain_decoding.readers.timing import add_timing

READERS: dict[str, Callable[[Path, ReadOptions], Scan]] = {
    **{f"{suffix}{gz}": read_text for suffix in TEXT_SUFFIXES for gz in ("", ".gz")},
    **dict.fromkeys((".ptseries.nii", ".pconn.nii", ".dtseries.nii"), read_cifti),
}
"""Readers of single-scan formats, by file suffix."""
SIDECAR_READERS: dict[str, Callable[[Path, ReadOptions, SidecarFiles], Scan]] = {
    **dict.fromkeys((".nii", ".nii.gz"), read_nifti),
    ".func.gii": read_gifti,
}
"""The same for formats whose values also depend on a brain mask or another hemisphere."""
CONTAINERS: dict[str, Callable[[Path], Entries]] = {
    ".npy": open_npy,
    ".npz": open_npz,
    ".mat": open_matlab,
    ".h5": open_hdf5,
    ".hdf5": open_hdf5,
}
"""Openers of formats that contain named arrays, by file suffix."""


def is_scan_candidate(name: str, kind: Kind = "series") -> bool:
    """Return whether a file name has a supported suffix and is not that of a known non-scan."""
    if _is_map_name(name):
        return kind == "activation" and not name.lower().endswith(".hdr")  # its .img is listed
    return _is_supported(parse_name(name).suffix) and not NON_SCAN_PATTERN.search(name)


def is_parcellated_volume(path: Path, options: ReadOptions) -> bool:
    """Return whether `path` is a NIfTI volume that an atlas reduces to regions."""
    return bool(options.atlas) and parse_name(path.name).format == ".nii"


def _is_map_name(name: str) -> bool:
    return parse_name(name).suffix in MAP_SUFFIXES or bool(FSL_DTSERIES_PATTERN.match(name))


def _is_supported(suffix: str) -> bool:
    return suffix in READERS or suffix in SIDECAR_READERS or suffix in CONTAINERS


class ScanFile:
    """A file that contains one or more scans.

    Text files are parsed and volumes parcellated on construction, so that callers can do that in
    worker threads.

    Args:
        path: The file.
        kind: The kind of data, used if neither the format nor the file name determines it.
        options: The read options.
        sidecars: The file's sidecar files.
    """

    def __init__(self, path: Path, kind: Kind, options: ReadOptions, sidecars: SidecarFiles):
        require(
            path.is_file(),
            f"{path}: broken symbolic link. Fetch its target, for example with datalad get."
            if path.is_symlink()
            else f"{path}: no such file. Paths in a manifest are relative to it.",
        )
        self.name, self.convention = parse_name(path.name), detect_convention(path)
        require(
            not NON_SCAN_PATTERN.search(path.name),
            f"{path}: contains confounds, events or statistics, not a scan. List the scan itself.",
        )
        is_activation = kind == "activation"
        require(
            is_activation or not _is_map_name(path.name),
            f"{path}: its name is that of a map of statistics, not a scan. {ACTIVATION_HINT}",
        )
        is_map_format = is_activation and self.name.suffix in (*MAP_SUFFIXES, ".xlsx")
        require(
            is_map_format or self.name.suffix not in (".xlsx", ".xls", ".ods"),
            f"{path}: a scan cannot be a workbook. Save the sheet as CSV UTF-8.",
        )
        require(
            is_map_format or _is_supported(self.name.suffix),
            f"{path}: {self.name.suffix or 'a file without a suffix'} is not supported. Use "
            f"{', '.join([*TEXT_SUFFIXES, *CONTAINERS])}, NIfTI, ptseries, pconn, dtseries or "
            ".func.gii.",
        )
        self.path, self.kind, self.sidecars = path, kind, sidecars
        # AFNI's format fixes the layout. A naming convention only supplies a default.
        layout = None if self.name.format == ".netts" else options.layout
        self.options = replace(options, layout=layout or self.convention.layout)
        opener = CONTAINERS.get(self.name.suffix)
        self.container: ArrayContainer | MapContainer | None = None
        self._cached: tuple[str, Scan] | None = None
        self._parsed: Scan | None = None
        if is_activation:
            require(
                not self.convention.kind,
                f"{path}: its name is that of a {self.convention.kind} file, but `data.kind` is "
                f"activation. Set it to {self.convention.kind}, or list betas or contrasts.",
            )
            self.container = open_maps(path, opener and opener(path), self.options, sidecars)
        elif opener:
            self.container = ArrayContainer(path, opener(path), self.options)
        elif self.name.format in TEXT_SUFFIXES:
            self._parsed = read_text(path, self.options)
        elif is_parcellated_volume(path, options):
            self._parsed = self._read_raw("")

    def select_scans(self, fragment: str) -> dict[str, str]:
        """Return the names of the scans that `<path>#<fragment>` selects, by their own fragment."""
        if self.container:
            return self.container.select_scans(fragment)
        require(not fragment, f"{self.path}#{fragment}: the file has one scan. Omit #{fragment}.")
        return {"": ""}

    def read_scan(self, name: str) -> Scan:
        """Read, validate and clean a scan.

        Args:
            name: A scan name from `select_scans`.

        Returns:
            A float32 scan of shape (frames, regions), (regions, regions) or (1, regions). A region
            that is missing in every frame is filled with zeros.
        """
        name, _, index = name.rpartition("/") if self.kind == "activation" else (name, "", "")
        if not self._cached or self._cached[0] != name:  # consecutive samples often share a run
            self._cached = name, self._postprocess_scan(self._read_raw(name))
        if index:
            return select_map(
                self._cached[1], int(index), self.name.is_image or ".nii" in self.name.suffix
            )
        return self._cached[1]

    def _read_raw(self, name: str) -> Scan:
        if self.container:
            return self.container.read_scan(name)
        if scan := self._parsed:
            self._parsed = None
            return scan
        path, options, sidecars = self.path, self.options, self.sidecars
        if reader := SIDECAR_READERS.get(self.name.suffix):
            read = partial(reader, path, options, sidecars)
        else:
            read = partial(READERS[self.name.suffix], path, options)
        return read_image(read, path, options, sidecars)

    def _postprocess_maps(self, scan: Scan) -> Scan:
        """Select and name the features of all rows at once, as there can be very many names."""
        is_image = self.name.is_image
        scan = self._name_regions(scan if is_image else columns.drop_covariate_columns(scan))
        require(
            scan.values.shape[1] >= 2,
            f"{self.path}: found {scan.values.shape[1]} value per map, expected at least two "
            "features. Check the file's delimiter.",
        )
        return replace(scan, repetition_time=None, measure=self.name.statistic)

    def _postprocess_scan(self, scan: Scan) -> Scan:
        path, options, convention = self.path, self.options, self.convention
        is_dense = scan.kind == "activation" or bool(scan.geometry)
        check_size(path, *scan.values.shape, is_dense=is_dense)
        has_time_axis = scan.kind == "series"  # only formats that define the axes set the kind
        scan = replace(
            scan,
            kind=scan.kind or convention.kind or self.kind,
            repetition_time=scan.repetition_time or convention.repetition_time,
            atlas=(scan.atlas or convention.atlas) if options.match_regions else None,
            template=scan.template if options.match_regions else None,
        )
        if scan.kind == "activation":
            return self._postprocess_maps(scan)
        self._require_two_by_two(scan)
        scan = self._name_regions(scan) if self.name.is_image else self._select_regions(scan)
        self._require_two_by_two(scan)
        copy = None if scan.geometry else True  # a masked run is large, and has no other owner
        with np.errstate(over="ignore"):  # overflow gives infinity, which is rejected later
            scan = replace(scan, values=np.array(scan.values, np.float32, order="C", copy=copy))
        values = scan.values
        if scan.kind == "connectivity":
            values = _convert_to_correlations(path, scan, options.fisher_z)
            return replace(scan, values=values, measure=convention.measure)
        require(
            not _is_symmetric(values) or not np.ptp(values),
            f"{path}: found a symmetric matrix, not a time series. To train on matrices, set "
            "`data.kind` to connectivity. A model trained on series accepts only series.",
        )
        scan = add_timing(path, self._check_layout(scan, has_time_axis), self.sidecars, options)
        assert scan.censored is not None
        values[:, np.isnan(values)[~scan.censored].all(axis=0)] = 0
        return denoise_scan(path, scan, self.sidecars, options)

    def _require_two_by_two(self, scan: Scan) -> None:
        hint = "Check the file's delimiter." if "text" in scan.steps else "Exclude the scan."
        require(
            min(scan.values.shape) >= 2,
            f"{self.path}: found {len(scan.values)} x {scan.values.shape[1]} values, expected at "
            f"least two frames and two regions. {hint} {ACTIVATION_HINT}",
        )

    def _select_regions(self, scan: Scan) -> Scan:
        """Drop the columns that are not regions, and name the others."""
        is_series = scan.kind == "series"
        scan = columns.drop_time_columns(scan) if is_series else scan
        if not self.options.match_regions:
            return self._name_regions(scan)
        scan = columns.drop_named_non_regions(self.path, scan)
        scan = self._name_regions(columns.drop_code_columns(scan) if is_series else scan)
        if self.sidecars.region_names:
            scan = columns.drop_named_non_regions(self.path, scan)
        return columns.flag_global_signal(scan) if is_series else scan

    def _name_regions(self, scan: Scan) -> Scan:
        """Resolve absent or numeric region names with the lookup table, or sort by numeric id."""
        if not self.options.match_regions:
            return replace(scan, region_names=None)
        names, lookup_path = scan.region_names, self.sidecars.region_names
        if lookup_path and names:  # AFNI heads a column with its statistic and its label
            names = [re.sub(r"^(NZ)?Mean_(?=\d+$)", "", name) for name in names]
        if is_sequential := is_index_sequence(names or []):
            names = [str(int(float(name))) for name in names or []]
        if names and not all(map(str.isdecimal, names)):
            return scan
        ids, region_count = [int(name) for name in names or []], scan.values.shape[1]
        if lookup_path:
            ids = ids if self.name.is_image or not is_sequential else []  # else mere positions
            return replace(scan, region_names=resolve_region_names(lookup_path, region_count, ids))
        can_reorder = scan.kind != "connectivity" or len(scan.values) == region_count
        if can_reorder and is_index_sequence(sorted_names := list(map(str, sorted(ids)))):
            # Ids from 0 are pandas's default column names; ids from 1 may be atlas labels.
            names = sorted_names if min(ids) else None
            return select_regions(scan, np.argsort(ids).tolist(), names)
        return scan

    def _check_layout(self, scan: Scan, has_time_axis: bool) -> Scan:
        """Mark a series whose time axis is assumed, so that it is checked with its cohort."""
        if self.options.layout or has_time_axis:
            return scan
        row_count, column_count = scan.values.shape
        require(
            self.name.suffix != ".mat" or column_count <= row_count,
            f"{self.path}: the time axis of its {row_count} x {column_count} array is ambiguous. "
            "Set `data.read.layout` to frames_by_regions or regions_by_frames.",
        )
        return replace(scan, stored_values=scan.values)


def read_scan(path: Path, kind: Kind, options: ReadOptions) -> Scan:
    """Read a single-scan file together with its sidecar files.

    Args:
        path: The file.
        kind: The kind of data, used if neither the format nor the file name determines it.
        options: The read options.

    Returns:
        A float32 scan of shape (frames, regions) or (regions, regions).
    """
    file = ScanFile(path, kind, options, SidecarFinder(options).find_sidecars(path))
    names = list(file.select_scans("").values())
    require(len(names) == 1, f"{path} contains {len(names)} scans. Load it as a source.")
    return file.read_scan(names[0])


def _is_symmetric(values: np.ndarray) -> bool:
    if len(values) != values.shape[1]:
        return False
    # The tolerance scales with the range: raw BOLD, with its large mean, would pass an rtol.
    finite = values[np.isfinite(values)]
    tolerance = 1e-3 * (float(finite.max()) - float(finite.min())) if len(finite) else 0
    return all(
        np.allclose(values[:stop], values.T[:stop], rtol=0, atol=tolerance, equal_nan=True)
        for stop in (1, len(values))  # a time series already fails on the first row
    )


def _convert_to_correlations(path: Path, scan: Scan, fisher_z: bool) -> np.ndarray:
    """Validate a matrix, zero its diagonal and missing regions in place, and invert Fisher z."""
    values = scan.values
    if len(values) == values.shape[1]:
        np.fill_diagonal(values, np.nan)
    stack_hint = "If the last axis indexes the matrices, set `data.read.stack_axis` to last. "
    require(
        _is_symmetric(values),
        f"{path}: found {len(values)} x {values.shape[1]} values that are not a symmetric matrix. "
        f"{stack_hint if FROM_STACK in scan.steps else ''}"
        "If it is a time series, set `data.kind` to series.",
    )
    missing = np.isnan(values).all(axis=0)
    values[missing] = values[:, missing] = 0
    np.fill_diagonal(values, 0)
    if fisher_z:
        return np.tanh(values)
    max_magnitude = np.nanmax(np.abs(values))
    require(
        max_magnitude <= 1.001,
        f"{path}: absolute values reach {max_magnitude:.3g}, so they are not correlations. For "
        "Fisher z, set `data.read.fisher_z` to true. Convert covariances to correlations first.",
    )
    return values
