"""Select and read scans in files of named arrays (.npy, .npz, .mat and HDF5)."""

import math
import re
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase
from functools import cached_property
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from brain_decoding.errors import convert_parse_errors, format_truncated_list, require
from brain_decoding.readers.options import ReadOptions
from brain_decoding.readers.scan import ACTIVATION_HINT, Scan, check_size, check_unpacked

MAX_STACK_SIZE = 10**6
MIN_AMBIGUOUS_AXIS_LENGTH = 7
"""A shorter first axis can be neither time nor the regions of an atlas."""
INDEX_PATTERN = re.compile(r"/(\d+)(?=/|$)")
FROM_STACK = "stack"
"""The element of `Scan.steps` that marks a slice of a three-dimensional array."""


class Stored(Protocol):
    """An array whose shape and dtype are available without reading its values."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def dtype(self) -> np.dtype: ...

    def __getitem__(self, index: Any, /) -> Any: ...


class StoredScan(ABC):
    """An entry of a container that its format defines as one scan, and that reads itself."""

    @abstractmethod
    def read_scan(self, options: ReadOptions) -> Scan:
        """Return the scan, with values of shape (frames, regions)."""


type Entries = Mapping[str, Stored | StoredScan]
"""The contents of a file, by name."""


class ArrayContainer:
    """The scans in a file of named arrays.

    A scan in a stack or a cell array is named `<variable>/<index>`. A fragment is the text after
    `#` in a path such as `study.npz#3`.

    Args:
        path: The file.
        arrays: Its arrays by name. Only real arrays with two or three dimensions hold scans.
        options: Supplies `variable`, `stack_axis` and `layout`.

    Attributes:
        scans: The array and stack index of each scan name. The index is None for a 2D array.
    """

    def __init__(self, path: Path, arrays: Entries, options: ReadOptions) -> None:
        self.path, self.options = path, options
        self.scans: dict[str, tuple[Stored | StoredScan, int | None]] = {}
        self._non_scans: dict[str, Stored] = {}
        self._checked_stack_ids: set[int] = set()
        self._warnings: tuple[str, ...] = ()
        for name, array in arrays.items():
            if isinstance(array, StoredScan):
                self.scans[name] = array, None
                continue
            shape = list(array.shape)
            size = shape.pop(-1 if options.stack_axis == "last" else 0) if shape[2:] else None
            # MATLAB's scalars and vectors are two-dimensional too.
            if array.dtype.kind not in "fiu" or len(shape) != 2 or min(shape) < 2:
                if all(array.shape):
                    self._non_scans[name] = array
                continue
            require(
                (size or 0) <= MAX_STACK_SIZE,
                f"{path}: a stack of {size} scans exceeds the limit of {MAX_STACK_SIZE}. Split it.",
            )
            for index in [None] if size is None else range(size):
                self.scans[name if index is None else f"{name}/{index}"] = array, index
        require(
            self.scans,
            f"{path}: found {self._describe_non_scans(self._non_scans) or 'no array'}, expected "
            "real numbers in at least 2 frames x 2 regions. Save each scan as one such array, or "
            f"the scans as a three-dimensional stack. {ACTIVATION_HINT}",
        )

    @cached_property
    def variables(self) -> dict[str, list[str]]:
        """The scan names of each variable."""
        variables: dict[str, list[str]] = {}
        for name in self.scans:
            variables.setdefault(INDEX_PATTERN.sub("", name), []).append(name)
        return variables

    @cached_property
    def default_selection(self) -> dict[str, str]:
        """Scan names by fragment, for the variables matching `options.variable` or the only one."""
        pattern = self.options.variable if "" not in self.variables else None
        matches = [name for name in self.variables if fnmatchcase(name, pattern or "*")]
        require(
            len(matches) == 1 or (matches and pattern),
            f"{self.path} contains the arrays {format_truncated_list(self.variables, 8)}. Set "
            "`data.read.variable` to one of them, or to a pattern such as 'sub*' to read several.",
        )
        self._check_unread_content(matches, is_explicit=bool(pattern))
        names = [name for variable in matches for name in self.variables[variable]]
        if len(matches) > 1 or pattern not in (None, matches[0]):
            return {name: name for name in names}
        return {"/".join(INDEX_PATTERN.findall(name)): name for name in names}

    def select_scans(self, fragment: str) -> dict[str, str]:
        """Return the names of the scans that `<path>#<fragment>` selects, by their own fragment."""
        if not fragment:
            return self.default_selection
        if fragment in self.scans:
            return {fragment: fragment}
        if fragment in self.variables:
            return {name: name for name in self.variables[fragment]}
        require(
            fragment in self.default_selection,
            f"{self.path}#{fragment}: the file has no such scan, only "
            f"{format_truncated_list(filter(None, self.default_selection)) or 'one'}. Stack "
            "indices start at 0.",
        )
        return {fragment: self.default_selection[fragment]}

    def read_scan(self, name: str) -> Scan:
        """Read the scan `name`, a key of `scans`, with values of shape (frames, regions)."""
        array, index = self.scans[name]
        if isinstance(array, StoredScan):
            with convert_parse_errors(self.path, "file of arrays"):
                return array.read_scan(self.options)
        is_last = self.options.stack_axis == "last"
        is_transposed = self.options.layout == "regions_by_frames"
        shape = array.shape if index is None else array.shape[:-1] if is_last else array.shape[1:]
        check_size(self.path, *(shape[::-1] if is_transposed else shape))
        if not isinstance(array, np.memmap):
            check_unpacked(self.path, shape[0] * shape[1] * array.dtype.itemsize)
        with convert_parse_errors(self.path, "file of arrays"):
            if index is not None and self.options.stack_axis is None:
                self._check_stack_axis(array)
            values = np.asarray(array[... if index is None else (..., index) if is_last else index])
        step = "array" if index is None else FROM_STACK
        return Scan(values.T if is_transposed else values, steps=(step,), warnings=self._warnings)

    def _check_unread_content(self, variables: list[str], is_explicit: bool) -> None:
        """Raise if the data may be among the arrays that cannot be scans. Report other arrays."""
        cells = [name for name in self._non_scans if INDEX_PATTERN.sub("", name) in variables]
        require(
            not cells,
            f"{self.path}: some elements of {format_truncated_list(variables)} are not frames x "
            f"regions arrays: {self._describe_non_scans(cells)}. If each element is a region, "
            "concatenate them. Otherwise list the scans in a manifest, as <file>#<name>/<index>.",
        )
        if is_explicit or not self._non_scans:
            return
        sizes: Counter[str] = Counter()
        for name, array in self._non_scans.items():
            sizes[INDEX_PATTERN.sub("", name)] += math.prod(array.shape)
        [(largest, size)], [variable] = sizes.most_common(1), variables
        arrays = (array for array, index in self.scans.values() if not index)
        selected_size = sum(math.prod(getattr(array, "shape", ())) for array in arrays)
        unread = [name for name in self._non_scans if INDEX_PATTERN.sub("", name) == largest]
        require(
            size <= selected_size,
            f"{self.path}: its only frames x regions array is {variable}, but most of its values "
            f"are in {self._describe_non_scans(unread)}. Save those as frames x regions, or set "
            f"`data.read.variable` to {variable}.",
        )
        self._warnings = (
            f"Read the array {variable}, and ignored {format_truncated_list(sizes, 8)}. Set "
            f"`data.read.variable` to {variable} to confirm that.",
        )

    def _describe_non_scans(self, names: Iterable[str]) -> str:
        arrays = ((name, self._non_scans[name]) for name in names)
        texts = (f"{name} {array.dtype} of shape {array.shape}" for name, array in arrays)
        return format_truncated_list(texts, 3).strip()

    def _check_stack_axis(self, stack: Stored) -> None:
        """Raise unless the first axis plausibly indexes scans. MATLAB has no such convention."""
        if id(stack) in self._checked_stack_ids:
            return
        is_matlab = self.path.suffix.lower() == ".mat"
        reason = "MATLAB files do not specify it" if is_matlab else _diagnose_first_axis(stack)
        require(
            not reason,
            f"{self.path}: the scan axis of the array of shape {stack.shape} is ambiguous, because "
            f"{reason}. Set `data.read.stack_axis` to first or last.",
        )
        self._checked_stack_ids.add(id(stack))


def _diagnose_first_axis(stack: Stored) -> str | None:
    """Return evidence that the first axis indexes frames or regions, or None if there is none."""
    if stack.shape[0] < MIN_AMBIGUOUS_AXIS_LENGTH:
        return None
    subset = np.nan_to_num(np.asarray(stack[:100, :200, :30], float), posinf=0, neginf=0)
    size = min(subset.shape[1:])
    if np.allclose(square := subset[0, :size, :size], square.T, atol=1e-3 * np.ptp(square)):
        return None  # connectivity matrices are similar across subjects, and would fail below
    if _compute_autocorrelation(subset.reshape(len(subset), -1)) >= 0.3:
        return "values are autocorrelated along the first axis, like frames"
    along_first = _compute_mean_correlation(subset[:30].transpose(2, 0, 1))
    if along_first > _compute_mean_correlation(subset[:30].transpose(0, 2, 1)) + 0.05:
        return "series are correlated along the first axis, like the regions of one scan"
    return None


def _compute_mean_correlation(groups: np.ndarray) -> float:
    """Return the mean absolute within-group correlation of (groups, series, frames) values."""
    centered = groups - groups.mean(axis=2, keepdims=True)
    normalized = centered / np.maximum(np.linalg.norm(centered, axis=2, keepdims=True), 1e-30)
    off_diagonal = ~np.eye(groups.shape[1], dtype=bool)
    return float(np.abs(normalized @ normalized.transpose(0, 2, 1))[:, off_diagonal].mean())


def _compute_autocorrelation(values: np.ndarray) -> float:
    """Return the lag-1 autocorrelation along the rows of a 2D array, after double centring."""
    centered = values - values.mean(axis=0)
    centered -= centered.mean(axis=1, keepdims=True)
    energy = np.vdot(centered, centered)
    return float(np.vdot(centered[1:], centered[:-1]) / energy) if 0 < energy < np.inf else 0.0
