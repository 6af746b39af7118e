"""Features that the folds of a cross-validation share through the cache, without a leak.

Log-covariances and spectra follow a whitening that must be fitted without the test samples. If it
is fitted on the odd folds for every even fold, and the reverse, each sample has just two versions.
"""

import io
from collections.abc import Callable, Iterator
from functools import reduce
from itertools import pairwise
from threading import Lock

import numpy as np
import torch
from torch import Tensor

from brain_decoding.core.samples import SampleSet, compute_digest
from brain_decoding.core.split_plan import SplitPlan
from brain_decoding.data.dataset import WindowDataset
from brain_decoding.data.window_batches import iter_window_batches
from brain_decoding.data.windows import Windows
from brain_decoding.features.pipeline import FeaturePipeline
from brain_decoding.features.threads import iter_in_threads
from brain_decoding.splitting.config import SplitConfig
from brain_decoding.splitting.folds import assign_folds
from brain_decoding.storage.cache import Cache, read_entry

MIN_SHARED_REGIONS, MIN_SHARED_FRAMES = 64, 100
"""Smaller samples are computed in batches as fast as they would be read."""
MIN_GROUP_COUNT, MIN_FRAMES_PER_REGION = 8, 40
"""Of the half of the folds that the whitening is fitted on. Smaller halves are not validated."""
VALUES_PER_BATCH, TIMEOUT_SECONDS_PER_WINDOW = 2**20, 0.2


def select_shared_samples(samples: SampleSet, plan: SplitPlan, config: SplitConfig) -> np.ndarray:
    """Return the training samples in folds of the other parity; none if they are too few."""
    training, region_count = plan.get_indices("train"), samples.space.size
    if config.fold is None or not _has_large_samples(samples, training):
        return training[:0]
    folds = assign_folds(samples, config)
    names = np.unique(folds[folds != ""]).tolist()
    shared = training[np.isin(folds[training], names[1 - names.index(str(config.fold)) % 2 :: 2])]
    is_enough = (
        len(np.unique(plan.groups[shared])) >= MIN_GROUP_COUNT
        and samples.lengths[shared].sum() >= MIN_FRAMES_PER_REGION * region_count
        and (samples.is_regression or set(samples.labels[shared]) == set(samples.labels[training]))
    )
    return shared if is_enough else training[:0]


def can_average_nodes(dataset: WindowDataset, device: torch.device) -> bool:
    """Return whether `SharedFeatures.iter_mean_nodes` applies, and is faster than batches."""
    is_linear = dataset.pipeline.has_linear_correction and not dataset.covariate_model
    indices = np.unique(dataset.windows.sample_indices)
    return is_linear and device.type == "cpu" and _has_large_samples(dataset.samples, indices)


class SharedFeatures:
    """Results of `pipeline` as it is now fitted, which are cached if it `is_shared`."""

    def __init__(self, samples: SampleSet, pipeline: FeaturePipeline) -> None:
        self._samples, self._pipeline, self._lock = samples, pipeline, Lock()
        is_shared = hasattr(pipeline, "is_shared")
        self._cache = Cache("shared_features", "features", "data") if is_shared else None
        self._settings = pipeline.describe_mean_nodes() if is_shared else ""

    def load_or_compute(
        self, kind: str, windows: Windows, compute: Callable[[], dict[str, Tensor]], *key: object
    ) -> dict[str, Tensor]:
        """Return `compute()`, which the other arguments and the pipeline must determine."""
        if not self._cache:
            return compute()
        indices, rows = np.unique(windows.sample_indices, return_inverse=True)
        # Not `samples.digests`: a corrected copy of a sample keeps the original's digest.
        digests = [compute_digest(self._samples.get_values(index)) for index in indices]
        frames = [column.tolist() for column in (rows, windows.starts, windows.lengths)]
        path = self._cache.get_path(".npy", kind, key, self._settings, digests, frames)
        if not (contents := read_entry(path)):
            from brain_decoding.storage.locks import lock_entry  # `predict` seldom needs filelock

            timeout = TIMEOUT_SECONDS_PER_WINDOW * len(windows)
            with lock_entry(path, kind, timeout):  # concurrent folds divide the work
                if not (contents := read_entry(path)):
                    contents = _serialize_tensors(compute())
                    with self._lock:
                        self._cache.write_bytes(path, contents)
        buffer = io.BytesIO(contents)
        return {key: torch.from_numpy(np.load(buffer)) for key in np.load(buffer).tolist()}

    def iter_mean_nodes(self, windows: Windows) -> Iterator[Tensor]:
        """Yield `FeaturePipeline.compute_mean_nodes` of each sample's windows."""
        region_count = self._samples.space.size
        feature_count = self._pipeline.cpu().count_node_features(region_count)
        # Only one triangle of the symmetric rows is stored.
        indices = torch.arange(region_count * feature_count).view(region_count, -1)
        rows = indices[:, :region_count]
        rows.copy_(rows.minimum(rows.T))
        stored_indices, positions = indices.unique(return_inverse=True)

        def compute_values(own: Windows) -> dict[str, Tensor]:
            batch_size = max(1, VALUES_PER_BATCH // (region_count * int(own.lengths[0])))
            terms = (
                self._pipeline.compute_mean_nodes(signals).take(stored_indices) * len(signals)
                for [(_, signals)] in iter_window_batches(self._samples, own, batch_size)
            )
            return {"values": reduce(Tensor.add_, terms) / len(own)}

        def load_nodes(own: Windows) -> Tensor:
            tensors = self.load_or_compute("nodes", own, lambda: compute_values(own), feature_count)
            return tensors["values"].take(positions)

        bounds = [0, *np.flatnonzero(np.diff(windows.sample_indices)) + 1, len(windows)]
        return iter_in_threads(
            load_nodes, (windows[start:stop] for start, stop in pairwise(bounds))
        )


def _has_large_samples(samples: SampleSet, indices: np.ndarray) -> bool:
    has_many_frames = samples.lengths[indices].sum() >= MIN_SHARED_FRAMES * max(1, len(indices))
    return bool(samples.space.size >= MIN_SHARED_REGIONS and has_many_frames)


def _serialize_tensors(tensors: dict[str, Tensor]) -> bytes:
    """Return the names, then each tensor. An .npz file would add a second, slow checksum."""
    buffer = io.BytesIO()
    for array in [np.array(list(tensors)), *map(Tensor.numpy, tensors.values())]:
        np.save(buffer, array)
    return buffer.getvalue()
