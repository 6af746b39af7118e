"""The sparse adjacency matrices of a fixed set of windows, kept in memory between epochs."""

import numpy as np
import torch
from torch import Tensor

from brain_decoding.data.windows import Windows
from brain_decoding.features.pipeline import FeaturePipeline

MAX_MEMORY_BYTES = 2**28
"""Further windows are computed whenever they are needed."""
MIN_REGION_COUNT = 100
"""With fewer regions, computing a batch is faster than handling its windows one by one."""


class AdjacencyCache:
    """Computes each window's adjacency once, on a CPU. `pipeline` must be fitted before use."""

    def __init__(self, pipeline: FeaturePipeline) -> None:
        self._pipeline, self._free_bytes = pipeline, MAX_MEMORY_BYTES
        self._edges: dict[tuple[int, int], tuple[np.ndarray, np.ndarray]] = {}

    def is_applicable(self, signals: Tensor) -> bool:
        """Return whether caching is faster for these windows, (batch, frames, regions)."""
        config = self._pipeline.config
        nodes_need_connectivity = config.rows or config.spectrum
        is_large = signals.shape[-1] >= MIN_REGION_COUNT
        is_sparse = config.edges.keep != "all"
        return signals.is_cpu and is_large and is_sparse and not nodes_need_connectivity

    def load_batch(self, windows: Windows, signals: Tensor) -> Tensor:
        """Return the adjacency (batch, regions, regions) of `windows`, given their `signals`."""
        region_count = signals.shape[-1]
        matrices = np.zeros((len(windows), region_count**2), np.float32)
        keys = zip(windows.sample_indices.tolist(), windows.starts.tolist(), strict=True)
        for matrix, key, signal in zip(matrices, keys, signals, strict=True):
            indices, weights = self._edges.get(key) or self._compute_edges(key, signal)
            matrix[indices] = weights
        return torch.from_numpy(matrices).view(-1, region_count, region_count)

    def _compute_edges(self, key: tuple[int, int], signal: Tensor) -> tuple[np.ndarray, np.ndarray]:
        # One window at a time: rounding must not depend on the batch, which resuming changes.
        matrix = self._pipeline(signal[None], ["adjacency"])["adjacency"].flatten().numpy()
        indices = np.flatnonzero(matrix != 0).astype(np.int32)
        edges = indices, matrix[indices]
        if (byte_count := sum(array.nbytes for array in edges)) <= self._free_bytes:
            self._edges[key] = edges
            self._free_bytes -= byte_count
        return edges
