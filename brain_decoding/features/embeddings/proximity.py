"""NetMF and RandNE: closed-form embeddings of powers of a graph's transition matrix.

Where the papers leave a choice open or karateclub uses another convention, these functions follow
karateclub, so that both back ends agree on unweighted graphs.
"""

import torch
from torch import Tensor

from brain_decoding.features.embeddings.axes import sample_orthonormal_basis
from brain_decoding.features.embeddings.config import Embedding
from brain_decoding.features.sparse_operator import SparseOperator

OVERSAMPLING_COUNT = 16  # extra basis vectors, which speed up convergence
POWER_ITERATION_COUNT = 5


def embed_netmf(graph: Tensor, embedding: Embedding) -> Tensor:
    """Embed a graph by factorizing the matrix that DeepWalk factorizes implicitly.

    Qiu et al. (2018), "Network embedding as matrix factorization: unifying DeepWalk, LINE, PTE,
    and node2vec", for a small window. By convention the volume counts each edge once, and axes
    are scaled by their singular values, not by their square roots.

    Args:
        graph: Non-negative edge weights, (regions, regions).
        embedding: Provides `dimensions`, `window` and `seed`.

    Returns:
        (regions, at most dimensions). Isolated regions get zeros if there are more regions than
        dimensions.
    """
    transition, degree = _build_transition_matrix(graph)
    if len(graph) > embedding.dimensions:
        # Isolated regions have tied singular values, so rounding would decide which are kept.
        transition.diagonal().mul_(graph.sum(dim=1) > 0)
    power_sum, operator = transition, SparseOperator.from_dense(transition) or transition
    for _ in range(embedding.window_size - 1):
        power_sum = transition + operator @ power_sum
    volume = degree.sum() / 2
    pmi = (power_sum * (volume / embedding.window_size / degree)).clamp_(min=1).log_()
    return _project_on_leading_vectors(pmi, embedding.dimensions, embedding.seed)


def embed_randne(graph: Tensor, embedding: Embedding) -> Tensor:
    """Embed a graph by a random orthogonal projection of summed transition matrix powers.

    Zhang et al. (2018), "Billion-scale network embedding with iterative random projection".
    By convention the powers have equal weights, and each axis is z-scored over regions.

    Args:
        graph: Non-negative edge weights, (regions, regions).
        embedding: Provides `dimensions`, `window` and `seed`.

    Returns:
        (regions, at most dimensions).
    """
    transition, _ = _build_transition_matrix(graph)
    projected = sample_orthonormal_basis(len(graph), embedding.dimensions, embedding.seed)
    vectors = torch.zeros_like(projected)
    for _ in range(embedding.window_size):
        projected = transition @ projected
        vectors += projected
    centered = vectors - vectors.mean(dim=0)
    std = centered.square().mean(dim=0).sqrt()
    # In a complete graph all regions are equivalent, and any variance is rounding error.
    return centered / std.masked_fill(std < 1e-6, torch.inf)


def _project_on_leading_vectors(matrix: Tensor, vector_count: int, seed: int) -> Tensor:
    """Multiply `matrix` by its leading singular vectors (subspace iteration; Halko et al. 2011)."""
    basis = sample_orthonormal_basis(len(matrix), vector_count + OVERSAMPLING_COUNT, seed)
    operator = SparseOperator.from_dense(matrix) or matrix
    if basis.shape[1] < len(matrix):  # otherwise it spans the whole space already
        for iteration in range(1, POWER_ITERATION_COUNT + 1):
            basis = operator @ (operator @ (operator @ basis))
            is_last = iteration == POWER_ITERATION_COUNT
            basis = torch.linalg.qr(basis).Q if is_last else _condition_basis(basis)
    projected = operator @ basis
    projected64 = projected.double()
    eigenvectors = torch.linalg.eigh(projected64.T @ projected64).eigenvectors
    return projected @ eigenvectors[:, -vector_count:].flip(1).float()


def _condition_basis(basis: Tensor) -> Tensor:
    """Return a well-conditioned basis of the same span, by LU at half the cost of QR."""
    factors, pivots, _ = torch.linalg.lu_factor_ex(basis)  # `lu` builds a dense permutation
    order = list(range(len(basis)))
    for row, pivot in reversed(list(enumerate(pivots.tolist()))):
        order[row], order[pivot - 1] = order[pivot - 1], order[row]
    lower = factors.contiguous().tril_(-1).fill_diagonal_(1)
    return lower.index_select(0, torch.tensor(order))


def _build_transition_matrix(graph: Tensor) -> tuple[Tensor, Tensor]:
    """Return the transition matrix with self loops, and the degrees. A loop adds 2 to a degree."""
    degree = graph.sum(dim=1) + 2
    transition = graph / degree[:, None]
    transition.diagonal().copy_(1 / degree)
    return transition, degree
