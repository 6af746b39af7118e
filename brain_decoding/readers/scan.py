"""The return type of all readers, and the size limits that they enforce."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from brain_decoding.core.geometry import Geometry
from brain_decoding.core.provenance import Kind
from brain_decoding.core.samples import TrialAcquisition, reorder_regions
from brain_decoding.errors import InputError, require

MAX_REGIONS = 10_000
MAX_FEATURES = 200_000
"""Of a masked image or an activation map, which never get a square matrix."""
MAX_DENSE_VALUES = 2**29
MAX_FRAMES = 100_000
MAX_UNPACKED_BYTES = 2**31
ACTIVATION_HINT = "If it holds betas or contrasts, set `data.kind` to activation."
MAX_CONSTANT_FRACTION = 0.75  # ABIDE's worst scan has 59%


@dataclass(frozen=True)
class Scan:
    """One run, connectivity matrix or activation map, as a reader returns it.

    Attributes:
        values: (frames, regions), (regions, regions), or (1, regions) for a map.
        region_names: The column names, if the file gives them.
        kind: Which of those shapes `values` has, if known.
        repetition_time: Seconds per frame.
        censored: Whether each frame is to be excluded, (frames,).
        frame_numbers: Each frame's index in the acquisition, (frames,), if known.
        scrubbed: Whether the file's time column shows that frames were removed.
        kept: Whether the file holds each acquired frame, if a pipeline recorded that.
        atlas: The name of the parcellation.
        template: The space of the image that was parcellated, if its name states one.
        stored_values: `values` before denoising, if nothing states which axis is time.
        measure: How a matrix was computed, or which statistic a map holds.
        blank_edges: Number of empty columns left and right of a text file's numbers. Only other
            scans can show whether they are margins or missing regions.
        steps: The reading and denoising steps that were applied.
        confounds: As in `Run`.
        cosine_count: As in `Run`.
        start_time: As in `Run`.
        warnings: What is doubtful about it. Scans with the same text are reported together.
        geometry: As in `FeatureSpace`.
        missing: Whether each region of a map has no value, (regions,). It is then stored as 0.
        trial: As in `Run`.
        coverage: The percentage of each region that has data, if an atlas was applied, uint8:
            (1, regions) for a series, and (maps, regions) for maps.
    """

    values: np.ndarray
    region_names: list[str] | None = None
    kind: Kind | None = None
    repetition_time: float | None = None
    censored: np.ndarray | None = None
    frame_numbers: np.ndarray | None = None
    scrubbed: bool = False
    kept: np.ndarray | None = None
    atlas: str | None = None
    template: str | None = None
    stored_values: np.ndarray | None = None
    measure: str | None = None
    blank_edges: tuple[int, int] = (0, 0)
    steps: tuple[str, ...] = ()
    confounds: np.ndarray | None = None
    cosine_count: int = 0
    warnings: tuple[str, ...] = ()
    geometry: Geometry | None = None
    missing: np.ndarray | None = None
    start_time: float | None = 0
    trial: TrialAcquisition | None = None
    coverage: np.ndarray | None = None


def select_regions(scan: Scan, indices: list[int], names: list[str] | None) -> Scan:
    """Return `scan` with only the regions at `indices`, in that order, named `names`."""
    is_square = len(scan.values) == scan.values.shape[1]  # a matrix may have an index column
    values = reorder_regions(scan.values, indices, scan.kind if is_square else None)
    coverage = None if scan.coverage is None else scan.coverage[:, indices]
    return replace(scan, values=np.ascontiguousarray(values), region_names=names, coverage=coverage)


def check_size(path: Path | str, frames: int, regions: int, *, is_dense: bool = False) -> None:
    """Refuse an oversized array before it is loaded. `is_dense`: it is masked, or holds maps."""
    if is_dense:
        require(
            regions <= MAX_FEATURES
            and frames <= MAX_FRAMES
            and frames * regions <= MAX_DENSE_VALUES,
            f"{path}: {frames} rows x {regions} features is past the limit of {MAX_FRAMES} rows, "
            f"{MAX_FEATURES} features or {MAX_DENSE_VALUES} values. Use a smaller mask or an "
            "atlas, or split the file.",
        )
        return
    require(
        regions <= MAX_REGIONS and frames <= MAX_FRAMES,
        f"{path}: {frames} frames x {regions} regions is past the limit of {MAX_FRAMES} x "
        f"{MAX_REGIONS}. Parcellate the scan first, or check `data.read.layout`.",
    )


def check_unpacked(path: Path | str, size: int) -> None:
    """Refuse a compressed array whose `size` in bytes exceeds `MAX_UNPACKED_BYTES`."""
    require(
        size <= MAX_UNPACKED_BYTES,
        f"{path}: it unpacks to {size / 2**30:.1f} GiB, past the limit of "
        f"{MAX_UNPACKED_BYTES >> 30} GiB. Save it as .npy, or split it.",
    )


def check_finite(name: Path | str, values: np.ndarray) -> None:
    """Refuse NaN and infinity, naming the first occurrence."""
    if not np.isfinite(values).all():
        row, column = np.argwhere(~np.isfinite(values))[0]
        raise InputError(
            f"{name}: found {'NaN' if np.isnan(values[row, column]) else 'infinity'} at row {row}, "
            f"region {column} (from 0). Interpolate or remove such values, or leave the scan out."
        )
