"""Hash keys of a series that do not depend on its units or its frame range.

A patch is a fixed set of frame-to-frame differences, over as few frames as the region count allows.
Its key holds their signs, which no offset or positive scale of a region changes.
"""

from functools import cache

import numpy as np

BIT_COUNT = 48
"""Unrelated patches rarely agree in this many signs, and rounding leaves many patches intact."""
PATCHES_PER_FRAME = 4
MIN_MINORITY_BITS = 4
"""Padding, artefacts and the global signal move all regions alike, in any scan."""
MAX_COLUMN_COUNT = 10_000
"""At least the readers' limit for regions, so that only voxels are subsampled."""
SIGNATURE_SIZE = 32
SIGNATURE_CANDIDATE_FRAMES = 4
MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)
"""Odd, so that multiplication permutes the keys into a pseudo-random order."""


def compute_patch_keys(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the keys of a series (frames, regions), and their first frames; both (keys,)."""
    values = _select_columns(values)
    keys = pack_signs(_extract_patches(values[1:] > values[:-1]))
    return keys[keys != 0], np.nonzero(keys)[0]


def select_signature_keys(values: np.ndarray) -> np.ndarray:
    """Return up to `SIGNATURE_SIZE` keys, one from each equal part of a series.

    Of a part's first patches, it takes the one whose smallest difference is largest, as rounding is
    least likely to change that key.
    """
    differences = np.diff(values := _select_columns(values), axis=0)
    depth, cell_indices = _choose_patch_cells(values.shape[1])
    patch_count = len(differences) - depth + 1
    if patch_count < 1:
        return np.empty(0, np.uint64)
    starts = np.unique(np.arange(SIGNATURE_SIZE) * patch_count // SIGNATURE_SIZE)
    offsets = np.arange(min(SIGNATURE_CANDIDATE_FRAMES, patch_count // len(starts)))
    scale = np.abs(differences[starts]).mean(axis=0)[cell_indices % values.shape[1]]
    patches = _extract_patches(differences, (starts[:, None] + offsets).ravel())
    patches /= np.where(scale > 0, scale, 1)
    patches[:, ~(scale > 0)] = -np.inf
    keys = pack_signs(patches > 0).reshape(len(starts), -1)
    margins = np.where(keys != 0, np.abs(patches).min(axis=2).reshape(keys.shape), -1)
    selected = keys[np.arange(len(starts)), margins.argmax(axis=1)]
    return selected[selected != 0]


def pack_signs(signs: np.ndarray) -> np.ndarray:
    """Convert booleans (rows, patches, BIT_COUNT) to keys (rows, patches); 0 if uninformative."""
    packed = np.zeros((*signs.shape[:2], 8), np.uint8)
    packed[..., : BIT_COUNT // 8] = np.packbits(signs).reshape(*signs.shape[:2], BIT_COUNT // 8)
    bits = packed.view("<u8")[..., 0]
    counts = np.bitwise_count(bits)
    is_informative = np.minimum(counts, BIT_COUNT - counts) >= MIN_MINORITY_BITS
    patch_indices = np.arange(signs.shape[1], dtype=np.uint64) << np.uint64(BIT_COUNT)
    return (bits | patch_indices) * MULTIPLIER * is_informative


def _select_columns(values: np.ndarray) -> np.ndarray:
    return values[:, :: -(-values.shape[1] // MAX_COLUMN_COUNT)]


def _extract_patches(cells: np.ndarray, frames: np.ndarray | None = None) -> np.ndarray:
    """Map (frames, regions) to the patches at `frames` or at all, (frames, patches, BIT_COUNT)."""
    depth, indices = _choose_patch_cells(region_count := cells.shape[1])
    if len(cells) < depth:
        return np.empty((0, *indices.shape), cells.dtype)
    windows = np.lib.stride_tricks.sliding_window_view(cells.ravel(), depth * region_count)
    return windows[::region_count][slice(None) if frames is None else frames].take(indices, axis=1)


@cache
def _choose_patch_cells(region_count: int) -> tuple[int, np.ndarray]:
    """Return the frames that a patch spans, and its flat indices in those, (patches, BIT_COUNT)."""
    depth = -(-(BIT_COUNT * 4 // 3) // region_count)  # spare cells, so that the patches differ
    # Checkpoints hold keys, and only `RandomState` has a stream that no NumPy release changes.
    rng = np.random.RandomState(0)
    orders = [rng.permutation(depth * region_count) for _ in range(PATCHES_PER_FRAME)]
    return depth, np.stack(orders)[:, :BIT_COUNT]
