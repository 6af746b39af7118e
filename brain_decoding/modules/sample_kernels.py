"""Linear kernels of the features that a solved model reads."""

import numpy as np
import torch
from torch import Tensor

from brain_decoding.data.dataset import WindowDataset
from brain_decoding.modules.linear_fit import load_head_inputs
from brain_decoding.modules.ridge_design import get_block_layout
from brain_decoding.modules.sample_matrix import compute_gram, select_dtype, standardize_columns
from brain_decoding.networks.linear import LinearNetwork, RegionReadout

CHUNK_SAMPLE_COUNT = 256
"""The head's input has every connection twice, so it is held for few samples at a time."""


def compute_sample_kernels(
    network: LinearNetwork | RegionReadout,
    dataset: WindowDataset,
    training_indices: np.ndarray,
    test_indices: np.ndarray,
    batch_size: int,
) -> list[np.ndarray]:
    """Return a kernel per kind of feature and, if there are several, their mean.

    The kinds are connectivity, the other node features, and activation.

    Args:
        network: Selects the features. Its weights are not used.
        dataset: The windows of all these samples, whose features are averaged per sample.
        training_indices: Their features are scaled to a total variance of 1.
        test_indices: Other samples.
        batch_size: Windows to compute at a time.

    Returns:
        Each (training samples + test samples, training samples).
    """
    layout = [(torch.arange(size := network.head.in_features), torch.ones(size))]
    if isinstance(network, RegionReadout):
        layout = get_block_layout(dataset) + get_block_layout(dataset, reads_activation=True)
    indices = np.concatenate([training_indices, test_indices])
    sorted_indices, count = np.sort(indices), len(training_indices)
    blocks = _load_blocks(network, dataset, sorted_indices, [c for c, _ in layout], batch_size)
    rows, kernels = sorted_indices.searchsorted(indices), []
    for values, (_, factors) in zip(blocks, layout, strict=True):
        # Centring on all rows only helps precision: a fitted intercept absorbs any offset.
        standardize_columns(values, factors)
        kernel = compute_gram(values).numpy()[np.ix_(rows, rows[:count])].astype(float)
        kernels.append(kernel / max(kernel.diagonal().mean() - kernel[:count].mean(), 1e-12))
    return [*kernels, np.mean(kernels, axis=0)] if kernels[1:] else kernels


def _load_blocks(
    network: LinearNetwork | RegionReadout,
    dataset: WindowDataset,
    indices: np.ndarray,
    block_columns: list[Tensor],
    batch_size: int,
) -> list[Tensor]:
    """Return the mean window's features of the ascending `indices`, each (samples, columns)."""
    dtype = select_dtype(len(indices), sum(map(len, block_columns)))
    blocks = [torch.empty(len(indices), len(columns), dtype=dtype) for columns in block_columns]
    for start in range(0, len(indices), CHUNK_SAMPLE_COUNT):
        chunk = dataset.select_samples(indices[start : start + CHUNK_SAMPLE_COUNT])
        rows = torch.from_numpy(indices.searchsorted(chunk.windows.sample_indices) - start)
        means = load_head_inputs(network, chunk, rows, batch_size)
        for block, columns in zip(blocks, block_columns, strict=True):
            block[start : start + len(means)] = means[:, columns]
    return blocks
