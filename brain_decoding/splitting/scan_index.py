"""Which samples of a `SampleSet` come from one scan, whatever their subject ids say.

The unit of comparison is a segment: a whole run or, if several subjects share the run as in a file
of concatenated subjects, one sample.
"""

from collections.abc import Callable
from functools import wraps
from itertools import pairwise

import numpy as np
import pandas as pd
import xxhash

from brain_decoding.core.samples import SampleSet
from brain_decoding.splitting.duplicates import (
    find_duplicate_maps,
    find_duplicate_matrices,
    find_duplicate_series,
)
from brain_decoding.splitting.patch_keys import select_signature_keys

MAX_CACHED_SAMPLE_SETS = 8
MIN_CONTINUITY = 0.3
"""The cosine similarity of consecutive frames is 0.5 to 0.9 in fMRI, and 0 between two scans."""


def _cache_by_content[T](function: Callable[[SampleSet], T]) -> Callable[[SampleSet], T]:
    """Cache by values and segments, as folds and controls copy a `SampleSet` or read it again."""
    results: dict[str, T] = {}

    @wraps(function)
    def get_result(samples: SampleSet) -> T:
        parts = samples.digests, samples.views, compute_segment_ids(samples)
        key = samples.kind + xxhash.xxh3_128_hexdigest(b"".join(part.tobytes() for part in parts))
        if key not in results:
            if len(results) == MAX_CACHED_SAMPLE_SETS:
                del results[next(iter(results))]
            results[key] = function(samples)
        return results[key]

    return get_result


def compute_segment_ids(samples: SampleSet) -> np.ndarray:
    """Return the index of each sample's segment, (samples,)."""
    runs, subjects = samples.views[:, 0], pd.factorize(samples.get_column("subject"))[0]
    is_shared = pd.Series(subjects).groupby(runs).transform("nunique") > 1
    return pd.factorize(np.where(is_shared, -1 - np.arange(len(samples)), runs))[0]


def list_segments(samples: SampleSet) -> list[np.ndarray]:
    """Return each segment's frames as they were read, (frames, regions), without copying."""
    first_samples = np.unique(compute_segment_ids(samples), return_index=True)[1]
    segment_counts = np.bincount(samples.views[first_samples, 0])
    segments = []
    for index, run_index in zip(first_samples, samples.views[first_samples, 0], strict=True):
        rows = _get_run_rows(samples, index) if segment_counts[run_index] > 1 else slice(None)
        segments.append(samples.get_run_values(run_index)[rows])
    return segments


@_cache_by_content
def find_same_scan_pairs(samples: SampleSet) -> np.ndarray:
    """Return pairs of sample indices, (pairs, 2), that connect all samples of each scan."""
    if samples.kind != "series":
        find_pairs = (
            find_duplicate_maps if samples.kind == "activation" else find_duplicate_matrices
        )
        pairs = find_pairs(map(samples.get_values, range(len(samples))), samples.space.size)
        return np.vstack([pairs, pair_with_first(samples.digests)])
    segment_ids = compute_segment_ids(samples)
    first_samples = np.unique(segment_ids, return_index=True)[1]
    copies = first_samples[find_duplicate_series(list_segments(samples))]
    others = *map(pair_with_first, (samples.digests, segment_ids)), _find_divided_runs(samples)
    return np.vstack([copies, *others])


@_cache_by_content
def compute_signatures(samples: SampleSet) -> list[tuple[int, np.ndarray]]:
    """Return each segment's frame count and signature keys."""
    return [(len(values), select_signature_keys(values)) for values in list_segments(samples)]


def pair_with_first(keys: np.ndarray) -> np.ndarray:
    """Pair the index of each repeated key with that of its first occurrence, (pairs, 2)."""
    _, first, inverse = np.unique(keys, return_index=True, return_inverse=True)
    repeats = np.flatnonzero(first[inverse] != np.arange(len(keys)))
    return np.stack([first[inverse[repeats]], repeats], axis=1)


def _find_divided_runs(samples: SampleSet) -> np.ndarray:
    """Pair consecutive segments of one file if they overlap, or if the signal is continuous.

    A file of concatenated subjects is discontinuous between them. One boundary is weak evidence, so
    the median over all the source's boundaries decides.
    """
    indices = np.unique(compute_segment_ids(samples), return_index=True)[1]
    indices = indices[np.lexsort(samples.views[indices].T[::-1])]
    overlapping, disjoint, similarities = [], [], []
    for pair in pairwise(indices):
        if (run_index := samples.views[pair[0], 0]) != samples.views[pair[1], 0]:
            continue
        first, second = (_get_run_rows(samples, index) for index in pair)
        if first.stop - second.start > 1:  # one frame is what an inclusive `stop` adds
            overlapping.append(pair)
        else:
            disjoint.append(pair)
            similarities.append(
                _measure_continuity(samples.get_run_values(run_index), first, second)
            )
    is_continuous = (
        disjoint and np.median(similarities) > MIN_CONTINUITY + 0.5 / len(disjoint) ** 0.5
    )
    return np.array(overlapping + (disjoint if is_continuous else []), int).reshape(-1, 2)


def _measure_continuity(values: np.ndarray, first: slice, second: slice) -> float:
    """Return the lowest cosine similarity of consecutive frames between two ranges of `values`."""
    frames, sides = values[max(0, min(first.stop, second.start) - 1) : second.start + 1], []
    for rows, side in ((first, frames[:-1]), (second, frames[1:])):
        std = values[rows].std(axis=0)
        side = (side - values[rows].mean(axis=0)) / np.where(std > 0, std, np.inf)
        sides.append(side / np.linalg.norm(side, axis=1, keepdims=True).clip(min=1e-12))
    return float((sides[0] * sides[1]).sum(axis=1).min(initial=1))


def _get_run_rows(samples: SampleSet, index: int) -> slice:
    """Return a sample's range among its run's uncensored frames."""
    bounds = samples.views[index, 1:]
    return slice(*bounds - np.searchsorted(samples.get_run(index).censored_frames, bounds))
