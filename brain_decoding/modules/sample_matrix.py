"""Chunked operations on the (samples, features) matrix of the ridge and logistic classifiers.

Large matrices are stored in float16, whose rounding error is far below fMRI noise. All arithmetic
is in float32, on chunks of columns.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

MAX_FLOAT32_VALUE_COUNT = 2**27
CHUNK_VALUE_COUNT = 2**23
CHUNK_ROW_COUNT = 256


def select_dtype(sample_count: int, feature_count: int) -> torch.dtype:
    """Return float32, or float16 if the matrix exceeds `MAX_FLOAT32_VALUE_COUNT` values."""
    is_large = sample_count * feature_count > MAX_FLOAT32_VALUE_COUNT
    return torch.float16 if is_large else torch.float32


def accumulate_rows(totals: Tensor, terms: Tensor, rows: Tensor) -> None:
    """Add `terms` (batch, features) to the ascending `rows` of `totals`, in float32."""
    span = slice(rows[0], rows[-1] + 1)
    totals[span] = totals[span].float().index_add_(0, rows - rows[0], terms)


def standardize_columns(samples: Tensor, factors: Tensor) -> tuple[Tensor, Tensor]:
    """Center and weight the columns in place, and scale the rows to a mean squared norm of 1.

    Args:
        samples: (samples, features), modified in place.
        factors: Relative weight of each column, (features,).

    Returns:
        The subtracted mean and the subsequently applied scale, both (features,).
    """
    mean, variance = torch.empty_like(factors), torch.empty_like(factors)
    for columns, chunk in _iterate_column_chunks(samples):
        mean[columns] = chunk.mean(dim=0)
        variance[columns] = chunk.sub_(mean[columns]).square_().mean(dim=0)
    scale = factors / (variance * factors**2).sum().sqrt().clamp(min=1e-6)
    for columns, chunk in _iterate_column_chunks(samples):
        samples[:, columns] = chunk.sub_(mean[columns]).mul_(scale[columns])
    return mean, scale


def compute_gram(samples: Tensor) -> Tensor:
    """Compute `samples @ samples.T`, using its symmetry to halve the cost.

    Args:
        samples: (samples, features).

    Returns:
        (samples, samples), float32.
    """
    gram = torch.zeros(len(samples), len(samples), device=samples.device)
    starts = range(0, len(samples), CHUNK_ROW_COUNT)
    row_slices = [slice(start, start + CHUNK_ROW_COUNT) for start in starts]
    is_float32 = samples.dtype == torch.float32
    for chunk in [samples] if is_float32 else (x for _, x in _iterate_column_chunks(samples)):
        for rows in row_slices:
            gram[rows, rows.start :].addmm_(chunk[rows], chunk[rows.start :].T)
    for rows in row_slices:
        gram[rows.stop :, rows] = gram[rows, rows.stop :].T
    return gram


def combine_rows(weights: Tensor, samples: Tensor) -> Tensor:
    """Compute `weights @ samples` in float32.

    Args:
        weights: (..., samples), float32.
        samples: (samples, features).

    Returns:
        (..., features).
    """
    weights = weights.contiguous()
    combined = weights.new_empty(*weights.shape[:-1], samples.shape[1])
    for columns, chunk in _iterate_column_chunks(samples):
        combined[..., columns] = weights @ chunk
    return combined


def _iterate_column_chunks(samples: Tensor) -> Iterator[tuple[slice, Tensor]]:
    """Yield column slices and their float32 copies. All copies share one buffer."""
    chunk_width = min(max(1, CHUNK_VALUE_COUNT // len(samples)), samples.shape[1])
    buffer = torch.empty(len(samples), chunk_width, device=samples.device)
    for start in range(0, samples.shape[1], chunk_width):
        chunk = samples[:, (columns := slice(start, start + chunk_width))]
        yield columns, buffer[:, : chunk.shape[1]].copy_(chunk)
