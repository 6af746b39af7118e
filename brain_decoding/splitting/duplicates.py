"""Find the arrays that are copies of one scan, in time near-linear in their size.

Equal hash keys propose pairs, and the values verify them.
"""

from collections.abc import Iterable, Sequence

import numpy as np
import pandas as pd

from brain_decoding.splitting.patch_keys import BIT_COUNT, compute_patch_keys, pack_signs

MIN_OVERLAP = 12
"""Frame-to-frame differences that two series must share."""
MIN_CORRELATION = 0.98
"""Of those differences. A shared stimulus stays far below it, as its response is slow."""
MIN_INDEXED_KEYS = 512
MAX_VERIFIED_WINDOWS = 8
MAX_VERIFIED_REGIONS = 64
MATRIX_KEY_COUNT = 32
MIN_EDGE_COUNT = 10
MIN_FEATURE_COUNT = 30
"""With fewer, the maps of two subjects can have the same order."""
MAX_EDGE_COUNT = 512
EDGE_TOLERANCE = 0.011
"""Covers rounding both matrices to two decimals."""
PAIR_CHUNK_SIZE = 4096


def find_duplicate_series(series: Sequence[np.ndarray]) -> np.ndarray:
    """Return index pairs (pairs, 2) that connect the series with frames in common, in any units.

    Args:
        series: Each (frames, regions).
    """
    selected = [_select_indexed_keys(values) for values in series]
    keys, frames = map(np.concatenate, zip(*selected, strict=True))
    owners = np.repeat(np.arange(len(series), dtype=np.int32), [len(k) for k, _ in selected])
    del selected
    left, right = _find_equal_keys(keys, owners)
    votes = pd.Series(frames[left]).groupby(
        [owners[left], owners[right], frames[right] - frames[left]]
    )
    spans = pd.DataFrame({"start": votes.min(), "last": votes.max()})
    spans = spans[spans["last"] - spans["start"] >= MIN_OVERLAP - 1]
    pairs: set[tuple[int, int]] = set()
    for (first, second, lag), start, last in spans.itertuples():
        if (first, second) not in pairs and _are_rescaled_copies(
            series[first][start : last + 2], series[second][start + lag : last + lag + 2]
        ):
            pairs.add((first, second))
    return np.array(sorted(pairs), int).reshape(-1, 2)


def find_duplicate_matrices(matrices: Iterable[np.ndarray], region_count: int) -> np.ndarray:
    """Return index pairs (pairs, 2) that connect matrices equal up to rounding or Fisher's z."""
    rng, (rows, columns) = np.random.default_rng(0), np.triu_indices(region_count, 1)
    if len(rows) < MIN_EDGE_COUNT:
        return np.empty((0, 2), int)
    selected = rng.permutation(len(rows))[:MAX_EDGE_COUNT]
    edges = np.stack([matrix[rows[selected], columns[selected]] for matrix in matrices])
    # Both transforms are monotonic, so they keep the order of any two edges.
    candidates = _propose_pairs(edges, rng)
    pairs = [
        pair
        for chunk in np.split(candidates, range(PAIR_CHUNK_SIZE, len(candidates), PAIR_CHUNK_SIZE))
        for pair in chunk[_have_close_edges(*edges[chunk.T])]
        if _have_same_order(*edges[pair])
    ]
    return np.array(pairs, int).reshape(-1, 2)


def find_duplicate_maps(maps: Iterable[np.ndarray], feature_count: int) -> np.ndarray:
    """Return index pairs (pairs, 2) that connect maps (1, features) equal up to their units."""
    if feature_count < MIN_FEATURE_COUNT:
        return np.empty((0, 2), int)
    rng = np.random.default_rng(0)
    selected = rng.permutation(feature_count)[:MAX_EDGE_COUNT]
    rows = np.stack([values[0, selected] for values in maps])
    candidates = _propose_pairs(rows, rng).tolist()
    pairs = [pair for pair in candidates if _are_rescaled_maps(*rows[pair])]
    return np.array(pairs, int).reshape(-1, 2)


def _propose_pairs(rows: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return the pairs of `rows` that share a key, which no monotonic transform changes."""
    compared = rng.integers(rows.shape[1], size=(2, MATRIX_KEY_COUNT, BIT_COUNT))
    keys = np.hstack([pack_signs(np.greater(*row[compared])[None])[0] for row in rows])
    owners = np.flatnonzero(keys) // MATRIX_KEY_COUNT
    left, right = _find_equal_keys(keys[keys != 0], owners)
    return np.unique(np.stack([owners[left], owners[right]], axis=1), axis=0)


def _are_rescaled_maps(first: np.ndarray, second: np.ndarray) -> bool:
    """Return whether two maps have one order over enough distinct values. Zeros may be missing."""
    is_present = (first != 0) & (second != 0)
    first, second = first[is_present], second[is_present]
    distinct_count = min(len(np.unique(first)), len(np.unique(second)))
    return distinct_count >= MIN_FEATURE_COUNT and _have_same_order(first, second)


def _select_indexed_keys(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return a series' smallest keys, as a copy selects the same ones, and their frames."""
    keys, frames = compute_patch_keys(values)
    selected = keys.argsort()[: max(MIN_INDEXED_KEYS, len(values) // 2)]
    return keys[selected], frames[selected].astype(np.int32)


def _find_equal_keys(keys: np.ndarray, owners: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Pair each key's index with that of the next equal key, if it has another owner.

    A chain connects all copies of a scan, and unlike all pairs, it is linear in their number.
    """
    order = keys.argsort(kind="stable")
    positions = np.flatnonzero(np.diff(keys[order]) == 0)
    left, right = order[positions], order[positions + 1]
    differs = owners[left] != owners[right]
    return left[differs], right[differs]


@np.errstate(invalid="ignore", divide="ignore")
def _are_rescaled_copies(first: np.ndarray, second: np.ndarray) -> bool:
    """Return whether two aligned series' differences correlate in most windows and regions."""
    window_count = min((len(first) - 1) // MIN_OVERLAP, MAX_VERIFIED_WINDOWS)
    # Centered, as the outermost keys can match by chance beyond the end of the overlap.
    centers = (np.arange(window_count) + 0.5) * (len(first) - 1) / window_count
    starts = (centers - MIN_OVERLAP / 2).astype(int)
    frames = starts[:, None] + np.arange(MIN_OVERLAP + 1)
    regions = slice(None, None, -(-first.shape[1] // MAX_VERIFIED_REGIONS))
    differences = np.diff([first[frames, regions], second[frames, regions]], axis=2).astype(float)
    # Clipped, or one shared spike, such as the first frame's saturation, would correlate them.
    limits = np.sort(np.abs(differences), axis=2)[:, :, -3:-2]
    differences = differences.clip(-limits, limits)
    differences -= differences.mean(axis=2, keepdims=True)
    differences /= np.linalg.norm(differences, axis=2, keepdims=True)
    correlations = (differences[0] * differences[1]).sum(axis=1)
    return bool((correlations >= MIN_CORRELATION).sum() > np.isfinite(correlations).sum() / 2)


def _have_close_edges(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Compare rows (pairs, edges), either of which may be Fisher-transformed; (pairs,)."""
    variants = (first, second), (np.tanh(first), second), (first, np.tanh(second))
    is_close = [np.isclose(*pair, rtol=1e-3, atol=EDGE_TOLERANCE).all(axis=1) for pair in variants]
    return np.any(is_close, axis=0)


def _have_same_order(first: np.ndarray, second: np.ndarray) -> bool:
    """Return whether no two edges swap their order. Rounding only ties them, but noise swaps."""
    ordered = second[np.lexsort([second, first])]
    return bool((np.diff(ordered) >= -1e-5 * np.ptp(ordered)).all())
