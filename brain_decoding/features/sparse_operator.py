"""Products of sparse graph operators with node features on a CPU."""

from functools import cached_property
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

MAX_DENSITY = 0.08
"""Of non-zero entries, on one thread. The conversion does not gain from further threads."""


class SparseOperator:
    """A batch of (regions, regions) matrices as one block-diagonal matrix, for `operator @ nodes`.

    The product is an `embedding_bag`, which is several times faster than SciPy's. torch's sparse
    tensors are converted again in every backward pass.

    Args:
        size: Number of rows and of columns.
        rows: The row of each non-zero entry, in ascending order, (entries,).
        columns: Its column, (entries,).
        values: Its value, (entries,).
    """

    def __init__(self, size: int, rows: Tensor, columns: Tensor, values: Tensor) -> None:
        self.rows, self.columns, self.values = rows, columns, values
        self.row_offsets = torch.searchsorted(rows, torch.arange(size))

    @classmethod
    def from_dense(cls, matrices: Tensor) -> Self | None:
        """Convert (..., regions, regions), or return None if a dense product must be used."""
        is_float32 = matrices.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
        if not matrices.is_cpu or matrices.requires_grad or not is_float32:
            return None
        values, region_count = matrices.reshape(-1).numpy(), matrices.shape[-1]
        is_nonzero = values != 0
        if np.count_nonzero(is_nonzero) > MAX_DENSITY * len(values) / torch.get_num_threads():
            return None
        indices = np.flatnonzero(is_nonzero)
        rows = indices // region_count
        columns = indices + (rows // region_count - rows) * region_count
        entries = map(torch.from_numpy, (rows, columns, values[indices]))
        return cls(len(values) // region_count, *entries)

    @cached_property
    def transposed(self) -> Self:
        """The operator of the transposed matrices."""
        rows, order = self.columns.sort(stable=True)
        return type(self)(len(self.row_offsets), rows, self.rows[order], self.values[order])

    def __matmul__(self, nodes: Tensor) -> Tensor:
        """Return the product with node features, (..., regions, width)."""
        return _SparseProduct.apply(self, nodes.flatten(0, -2)).view(nodes.shape)


class _SparseProduct(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, matrix: SparseOperator, nodes: Tensor) -> Tensor:
        ctx.matrix, table = matrix, nodes.detach().contiguous()
        return embedding_bag(
            matrix.columns, table, matrix.row_offsets, mode="sum", per_sample_weights=matrix.values
        )

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, Tensor]:
        return None, _SparseProduct.apply(ctx.matrix.transposed, gradient)
