"""The extraction of region signals, shared by the surface and volume readers."""

import logging
from collections.abc import Callable, Iterable, Sequence
from itertools import groupby
from operator import itemgetter
from pathlib import Path
from typing import Any

import numpy as np

from brain_decoding.errors import require
from brain_decoding.readers.scan import MAX_REGIONS

MAX_FRAME_SIZE = 2**25
"""Voxels or vertices per frame. A whole head at 0.7 mm has 21 million."""
MAX_IMAGE_VALUES = 2**33
MAX_CHUNK_VALUES = 2**23
MIN_COVERAGE = 0.5
"""A region is missing if a smaller fraction of it has data. XCP-D has the same default."""

ID_COLUMNS = ("index", "id", "roi_label", "label")
NAME_COLUMNS = ("label", "name", "roi_name", "region", "region_name", "regionname")
"""The headings of a lookup table's ids and names, in order of preference."""

type Chunk = tuple[slice, slice]
"""A range of voxels or vertices, and a range of frames."""


def silence_nibabel() -> None:
    """Disable nibabel's log of header problems, all of which it either repairs or raises."""
    logging.getLogger("nibabel.global").setLevel(logging.CRITICAL)


def check_image_size(path: Path, frame_count: int, frame_size: int) -> None:
    """Reject an implausibly large image. `frame_size` is the number of voxels or vertices."""
    require(
        frame_size <= MAX_FRAME_SIZE and frame_count * frame_size <= MAX_IMAGE_VALUES,
        f"{path}: {frame_count} frames of {frame_size} values exceed the limit of {MAX_FRAME_SIZE} "
        f"per frame or {MAX_IMAGE_VALUES} in total. Resample the image, or split the run.",
    )


def extract_region_ids(atlas: Path, labels: np.ndarray) -> np.ndarray:
    """Return the sorted distinct values of `labels`, of shape (regions,), without background 0."""
    ids = np.unique(labels[labels != 0])
    require(
        2 <= len(ids) <= MAX_REGIONS and (ids == ids.round()).all(),
        f"`data.read.atlas` {atlas}: found {len(ids)} distinct values, expected integer labels of "
        f"2 to {MAX_REGIONS} regions. Use a label image, or a 4D image with one map per "
        "region.",
    )
    return ids.astype(np.int64)


def build_label_weights(labels: np.ndarray, ids: np.ndarray) -> Any:
    """Build the sparse matrix that assigns voxels or vertices to regions.

    Args:
        labels: The region id of each voxel or vertex, of shape (voxels,).
        ids: The sorted region ids, of shape (regions,).

    Returns:
        A binary CSC array of shape (regions, voxels).
    """
    from scipy.sparse import csc_array

    columns = np.flatnonzero(np.isin(labels, ids))
    rows = np.searchsorted(ids, labels[columns])
    return csc_array((np.ones(len(rows)), (rows, columns)), shape=(len(ids), len(labels)))


def extract_map_signals(
    weights: Any,
    maps: Iterable[np.ndarray],
    mask: np.ndarray | None = None,
    field_coverage: np.ndarray | float = 1,
) -> tuple[np.ndarray, np.ndarray]:
    """Apply `extract_signals` to each map (voxels,) alone, as their missing voxels can differ."""
    chunks = [np.s_[:, :]]
    results = [
        extract_signals(weights, values[:, None].__getitem__, chunks, mask, field_coverage)
        for values in maps
    ]
    signals, coverage = map(np.vstack, zip(*results, strict=True))
    return signals, coverage


def extract_signals(
    weights: Any,
    read_chunk: Callable[[Chunk], np.ndarray],
    chunks: Sequence[Chunk],
    mask: np.ndarray | None = None,
    field_coverage: np.ndarray | float = 1,
) -> tuple[np.ndarray, np.ndarray]:
    """Fit region signals by least squares. For disjoint binary weights, these are the means.

    A voxel is used if it is inside `mask`, is not always zero, and is finite in every frame in
    which any region has data.

    Args:
        weights: A CSC array of shape (regions, voxels).
        read_chunk: Returns the image's values in a chunk, of shape (voxels, frames).
        chunks: A partition of the image, in the order of storage.
        mask: Whether each voxel is inside the brain.
        field_coverage: The fraction of each region that is inside the image's grid.

    Returns:
        The signals, (frames, regions), with zeros for regions below `MIN_COVERAGE`; and the
        percentage of each region that was used, (1, regions), uint8.
    """
    is_selected = np.diff(weights.indptr) > 0  # most voxels of a volume are in no region
    if mask is not None:
        is_selected &= mask
    signals, has_signal, gap_counts = _project_chunks(weights, read_chunk, chunks, is_selected)
    # Gaps that all voxels share are censored frames. A further gap would become a spike.
    empty_frame_count = (~signals.any(axis=0)).sum()
    is_used = has_signal & (gap_counts == gap_counts[has_signal].min(initial=empty_frame_count))
    if (is_used != has_signal).any():
        return extract_signals(weights, read_chunk, chunks, is_used, field_coverage)

    used = weights[:, is_used]
    gram = used @ used.T
    if gram.count_nonzero() == np.count_nonzero(diagonal := gram.diagonal()):
        signals /= np.where(diagonal > 0, diagonal, 1)[:, None]
    else:
        signals = np.linalg.pinv(gram.toarray(), 1e-12, hermitian=True) @ signals
    coverage = abs(used).sum(axis=1) / np.maximum(abs(weights).sum(axis=1), 1e-30)
    coverage *= field_coverage
    signals[coverage < MIN_COVERAGE] = 0
    return signals.T, (100 * coverage[None]).round().astype(np.uint8)


def _project_chunks(
    weights: Any,
    read_chunk: Callable[[Chunk], np.ndarray],
    chunks: Sequence[Chunk],
    is_selected: np.ndarray,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Apply `weights` to the finite values of the selected voxels. See `extract_signals`.

    Returns:
        The weighted sums, (regions, frames); whether each voxel is ever nonzero, (voxels,); and
        each voxel's number of frames that are not finite, (voxels,).
    """
    has_signal, gap_counts = np.zeros(len(is_selected), bool), np.zeros(len(is_selected), int)
    sums: Any = 0
    for voxels, group in groupby(chunks, itemgetter(0)):
        offsets = np.flatnonzero(is_selected[voxels])
        columns = offsets + (voxels.start or 0)
        selected_weights, is_nonzero, parts = weights[:, columns], has_signal[columns], []
        for chunk in group:
            values = read_chunk(chunk).take(offsets, axis=0)
            if not (is_valid := np.isfinite(values)).all():
                gap_counts[columns] += (~is_valid).sum(axis=1)
                values[~is_valid] = 0
            is_nonzero |= values.any(axis=1)
            parts.append(selected_weights @ values)
        has_signal[columns] = is_nonzero
        sums += np.hstack(parts)
    return sums, has_signal, gap_counts
