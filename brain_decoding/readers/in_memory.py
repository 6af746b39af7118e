"""Arrays in memory, validated and denoised exactly as files are."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from brain_decoding.core.feature_space import FeatureSpace
from brain_decoding.core.provenance import DataSource, Kind
from brain_decoding.core.samples import SampleSet
from brain_decoding.errors import InputError, require
from brain_decoding.readers.activation import select_map
from brain_decoding.readers.collector import collect_scans
from brain_decoding.readers.columns import find_non_region_names
from brain_decoding.readers.conventions import Convention, parse_name
from brain_decoding.readers.formats import ACTIVATION_HINT, ScanFile
from brain_decoding.readers.options import Layout, ReadOptions
from brain_decoding.readers.scan import Scan
from brain_decoding.readers.sidecars import SidecarFiles
from brain_decoding.readers.sources import apply_read_options, log_missing_data

type Arrays = Iterable[ArrayLike | pd.DataFrame]
"""Arrays or DataFrames of (frames, regions), or one array of (samples, frames, regions).

For activation, one array or DataFrame of (samples, features), or a list of vectors.
"""

ARRAY_OPTIONS = (
    *("fisher_z", "measure", "match_regions", "repetition_time", "resample"),
    *("detrend", "high_pass", "low_pass", "censor"),
)
"""The read options that apply to arrays; the others concern files."""
LIST_REMEDY = "Pass a list with one (frames, regions) array per scan; for a single scan, [scan]."
MAP_REMEDY = "For activation, pass one (samples, features) array or DataFrame."
SINGLE_REMEDY = "Pass one (frames, regions) array, not a list of them."


class InMemoryScan(ScanFile):
    """An array with the interface of a file, so that both take the same path to a `Scan`."""

    def __init__(
        self,
        name: str,
        array: Any,
        kind: Kind,
        options: ReadOptions,
        remedy: str,
        space: FeatureSpace | None,
    ) -> None:
        self.path, self.name, self.convention = Path(name), parse_name(name), Convention()
        self.kind, self.options, self.sidecars = kind, options, SidecarFiles()
        self.array, self.remedy, self.space, self._cached = array, remedy, space, None

    def read_maps(self) -> list[Scan]:
        """Return each row as an activation map."""
        maps = self._postprocess_scan(replace(self._read_raw(""), kind="activation"))
        return [select_map(maps, index, False) for index in range(len(maps.values))]

    def _read_raw(self, name: str) -> Scan:
        array, names = self.array, [str(column) for column in getattr(self.array, "columns", [])]
        try:
            if isinstance(array, pd.DataFrame):
                array = array.copy(deep=False)
                for index in find_non_region_names(self.path, names):  # dropped later
                    if self.options.match_regions and array.dtypes.iloc[index].kind not in "fiu":
                        array.isetitem(index, np.nan)
                array = array.to_numpy(np.float32, na_value=np.nan)
            require(not np.iscomplexobj(array), f"{self.path} is complex. Pass real numbers.")
            values = np.ma.filled(np.ma.asarray(array, np.float32), np.nan)
        except (TypeError, ValueError) as error:
            raise InputError(f"{self.path} is not an array of numbers. {self.remedy}") from error
        if self.kind == "activation" and values.ndim == 3 and values.shape[1] == 1:
            values = values[:, 0]
        hint = f" {ACTIVATION_HINT}" if values.ndim == 1 and self.kind != "activation" else ""
        require(values.ndim == 2, f"{self.path} has the shape {values.shape}. {self.remedy}{hint}")
        if self.space and self.space.is_dense and values.shape[1] == self.space.size:
            return Scan(values.copy(), geometry=self.space.geometry)  # it is denoised in place
        return Scan(values, names or None)


def read_arrays(
    arrays: Arrays,
    kind: Kind,
    options: ReadOptions,
    single_name: str | None = None,
    for_training: bool = True,
    space: FeatureSpace | None = None,
) -> SampleSet:
    """Create a `SampleSet` of validated and denoised copies, with one sample per array.

    Args:
        arrays: The scans. A DataFrame's columns name its regions.
        kind: What the arrays are.
        options: Only `ARRAY_OPTIONS` are applied, and a `layout` of frames_by_regions.
        single_name: If the caller passed one array and not a list, the name of that argument.
        for_training: If false, the time axis is not checked, as a model's region count does that.
        space: If it is dense, arrays of its size are taken to have its locations.
    """
    if kind == "activation":
        options = ReadOptions(match_regions=options.match_regions)
        return _read_maps(arrays, options, single_name, space)
    require(
        isinstance(arrays, Iterable) and not isinstance(arrays, str | dict | pd.DataFrame),
        f"X is a {type(arrays).__name__}. {LIST_REMEDY} {ACTIVATION_HINT}",
    )
    # Arrays are never transposed: a model's regions_by_frames describes its training files.
    is_confirmed = options.layout == "frames_by_regions" or not for_training
    layout: Layout | None = "frames_by_regions" if is_confirmed else None
    options = ReadOptions(layout, **{name: getattr(options, name) for name in ARRAY_OPTIONS})
    remedy, rows, scans = SINGLE_REMEDY if single_name else LIST_REMEDY, [], []
    for index, array in enumerate(arrays):
        rows.append({"path": (name := single_name or f"X[{index}]")})
        scans.append(InMemoryScan(name, array, kind, options, remedy, space).read_scan(""))
    require(scans, f"X is empty. {LIST_REMEDY}")
    samples = collect_scans(DataSource("the arrays given"), rows, scans, scans[0].kind or kind)
    log_missing_data(samples)
    return apply_read_options(samples, options)


def _read_maps(
    arrays: Any, options: ReadOptions, single_name: str | None, space: FeatureSpace | None
) -> SampleSet:
    if single_name and isinstance(arrays[0], pd.DataFrame):
        arrays = arrays[0]
    elif isinstance(arrays, Iterator):
        arrays = list(arrays)
    name = single_name or "X"
    scans = InMemoryScan(name, arrays, "activation", options, MAP_REMEDY, space).read_maps()
    require(scans, f"{name} is empty. {MAP_REMEDY}")
    rows = [{"path": single_name or f"X[{index}]"} for index in range(len(scans))]
    samples = collect_scans(DataSource("the arrays given"), rows, scans, "activation")
    log_missing_data(samples)
    return samples


def validate_column(name: str, values: ArrayLike, sample_count: int) -> np.ndarray:
    """Return the argument `name` as an array of its own dtype, (samples,), with none missing."""
    column = np.asarray(values)
    column = column[:, 0] if column.shape == (sample_count, 1) else column
    require(
        column.shape == (sample_count,),
        f"{name} has the shape {column.shape}, and X holds {sample_count} samples. Give one "
        "value per sample.",
    )
    # From `values`: among strings, numpy would have converted a NaN to text.
    is_missing = pd.isna(np.asarray(values, object)).ravel() | (column.astype(str) == "")
    require(
        not is_missing.any(),
        f"{name}[{is_missing.argmax()}] is missing. Give it, or drop the sample.",
    )
    return column


def format_column(column: np.ndarray) -> list[str]:
    """Convert labels or subjects to text, as a manifest would hold them."""
    return [str(value) for value in column]
