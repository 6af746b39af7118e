"""Gather the frames of windows into tensors, and average windows' outputs per sample."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from brain_decoding.core.samples import SampleSet
from brain_decoding.data.windows import Windows

CPU = torch.device("cpu")

Segment = tuple[slice, Tensor]
"""Consecutive windows of equal length: their positions in a batch, and (count, length, regions)."""


def iter_window_batches(
    samples: SampleSet, windows: Windows, batch_size: int, device: torch.device = CPU
) -> Iterator[list[Segment]]:
    """Yield each batch of `windows` as segments on `device`."""
    rows = samples.get_tensor(device)
    first_rows = torch.from_numpy(samples.offsets[windows.sample_indices] + windows.starts)
    for index, starts in enumerate(first_rows.to(rows.device).split(batch_size)):
        lengths = windows.lengths[index * batch_size : (index + 1) * batch_size]
        bounds = [0, *(np.flatnonzero(np.diff(lengths)) + 1).tolist(), len(lengths)]
        yield [
            (
                positions,
                _gather_windows(rows, starts[positions], int(lengths[positions.start])).to(device),
            )
            for positions in map(slice, bounds, bounds[1:])
        ]


def average_by_sample(logits: Tensor, sample_indices: Tensor) -> tuple[Tensor, Tensor]:
    """Average the logits (windows, outputs) of each sample's adjacent windows, on the CPU.

    Returns:
        The means (samples, outputs) in float64, and each sample's first window (samples,).
    """
    counts = sample_indices.cpu().unique_consecutive(return_counts=True)[1]
    means = torch.segment_reduce(logits.cpu().double(), "mean", lengths=counts)
    return means, counts.cumsum(0) - counts


def _gather_windows(rows: Tensor, starts: Tensor, length: int) -> Tensor:
    return rows.unfold(0, length, 1).mT.index_select(0, starts)
