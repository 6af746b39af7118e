"""The extraction of the voxels or grayordinates in a mask, shared by NIfTI and CIFTI."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from brain_decoding.core.geometry import Geometry
from brain_decoding.errors import require
from brain_decoding.readers.parcels import Chunk
from brain_decoding.readers.scan import MAX_FEATURES, check_size

MAX_GRAYORDINATES = 91_282


class Mask(NamedTuple):
    """A mask applied to one layout of images.

    Attributes:
        indices: Each feature's index within a stored frame; -1 if the image lacks it.
        geometry: The features' locations.
    """

    indices: np.ndarray
    geometry: Geometry


def binarize_mask(path: Path, values: np.ndarray) -> np.ndarray:
    """Return where a mask is positive. Reject a statistical or a probability map."""
    values = np.nan_to_num(values).round(3)  # the header's scale factors make integers inexact
    selected = values[values != 0]
    require(
        (selected > 0).all() and ((selected % 1 == 0).all() or not np.ptp(selected)),
        f"`data.read.mask` {path}: found negative or fractional values. Threshold it, so that it "
        "is 1 inside and 0 outside.",
    )
    require(len(selected), f"`data.read.mask` {path} is empty. Use a mask that is 1 inside.")
    return values != 0


def check_mask_size(path: Path, count: int, unit: str = "voxels") -> None:
    """Reject a mask that selects `count` voxels or grayordinates, if that is out of range."""
    limit = MAX_FEATURES if unit == "voxels" else MAX_GRAYORDINATES
    require(
        count <= limit,
        f"`data.read.mask` {path}: it selects {count} {unit}, past the limit of {limit}. Use a "
        "smaller mask, images of a lower resolution, or `data.read.atlas`.",
    )
    require(
        count >= 2,
        f"`data.read.mask` {path}: it selects {count} {unit} of the image, expected at least 2. "
        "Check that the mask is in the image's space.",
    )


def extract_features(
    path: Path,
    indices: np.ndarray,
    read_chunk: Callable[[Chunk], np.ndarray],
    chunks: Sequence[Chunk],
    frame_count: int,
) -> np.ndarray:
    """Return an image's values at `indices` as float32, (frames, features); 0 where they are -1.

    See `extract_signals` for `read_chunk` and `chunks`.
    """
    check_size(path, frame_count, len(indices), is_dense=True)
    values = np.zeros((frame_count, len(indices)), np.float32)
    for voxels, frames in chunks:
        chunk, start = read_chunk((voxels, frames)), voxels.start or 0
        columns = np.flatnonzero((indices >= start) & (indices < start + len(chunk)))
        with np.errstate(over="ignore"):  # overflow gives infinity, which is missing or rejected
            values[frames, columns] = chunk.T.take(indices[columns] - start, axis=1)
    return values


def clear_incomplete_features(values: np.ndarray) -> None:
    """Zero in place the columns of a series that are not finite in a frame that has other data."""
    has_signal, gap_counts = np.zeros(values.shape[1], bool), np.zeros(values.shape[1], int)
    for frame in values:
        is_finite = np.isfinite(frame)
        has_signal |= is_finite & (frame != 0)
        gap_counts += ~is_finite
    # Gaps that all voxels share are censored frames.
    shared_count = gap_counts[has_signal].min(initial=len(values))
    values[:, (gap_counts > shared_count) | ~has_signal] = np.nan if shared_count else 0
