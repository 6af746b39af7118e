"""The connectivity of each window's whole run or subject."""

from collections.abc import Callable
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from brain_decoding.core.batch import InputName
from brain_decoding.core.samples import MIN_FRAMES, SampleSet
from brain_decoding.data.acquisition.matcher import AcquisitionMatcher
from brain_decoding.data.run_normalization import RunNormalizer, count_skipped_frames
from brain_decoding.data.windows import Windows
from brain_decoding.errors import require
from brain_decoding.features.connectivity import pearson

MAX_CACHE_BYTES = 2**30
GROUP_GRAPH_REMEDY = "Set `model.network` to SeriesTransformer, which uses the group's."


def fit_graph_length(
    samples: SampleSet, indices: np.ndarray, matcher: AcquisitionMatcher
) -> Tensor:
    """Return the frames that the runs of nearly all of these samples have after their transient."""
    require(
        not (steps := matcher.list_steps(samples.space.unit)),
        f"{samples.source}: a run's or subject's graph would reveal how each class was acquired, "
        f"which the samples do not, as {'; '.join(steps)}. {GROUP_GRAPH_REMEDY}",
    )
    runs = map(samples.get_run, indices)
    lengths = [run.length - count_skipped_frames(run) for run in runs]
    length = int(np.quantile(lengths, 0.01))
    require(
        length >= MIN_FRAMES,
        f"{samples.source}: its runs are too short for a run's or subject's graph. "
        f"{GROUP_GRAPH_REMEDY}",
    )
    return torch.tensor(length)


class RunGraphs:
    """Computes Pearson matrices on demand, and caches them within a memory limit.

    Args:
        normalizer: Detrends the runs.
    """

    def __init__(self, normalizer: RunNormalizer) -> None:
        self.normalizer, self.samples = normalizer, normalizer.samples
        cache_decorator: Callable = lru_cache(MAX_CACHE_BYTES // (4 * self.samples.space.size**2))
        self._get_run_graph = cache_decorator(self._compute_run_graph)
        self._get_subject_graph = cache_decorator(self._compute_subject_graph)

    def compute_input(self, name: InputName, windows: Windows) -> Tensor:
        """Return `run_graph` or `subject_graph`, (windows, regions, regions)."""
        indices = windows.sample_indices
        if name == "run_graph":
            graphs = map(self._get_run_graph, self.samples.views[indices, 0].tolist())
        else:
            graphs = map(self._get_subject_graph, self.normalizer.subjects[indices])
        return torch.stack(list(graphs))

    def _compute_run_graph(self, run_index: int) -> Tensor:
        pipeline = self.normalizer.pipeline
        # Equally many frames of each run, or the matrix's noise would reveal the run's length.
        length = int(pipeline.get_buffer("graph_length"))
        frames = self.normalizer.normalize_run(run_index)[:length]
        return pipeline.permute_graph(pearson(frames[None]))[0].fill_diagonal_(0)

    def _compute_subject_graph(self, subject: str) -> Tensor:
        run_indices = np.unique(self.samples.views[self.normalizer.subjects == subject, 0]).tolist()
        return torch.stack(list(map(self._compute_run_graph, run_indices))).mean(dim=0)
