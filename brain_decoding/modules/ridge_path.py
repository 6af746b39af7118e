"""Leave-one-group-out kernel ridge regression, at about the cost of a single fit."""

import torch
from torch import Tensor

from brain_decoding.modules.residualization import compute_basis

INTERCEPT_VARIANCE = 1.0
"""Constant that adds an intercept to a kernel of unit mean diagonal. Larger loses precision."""


def solve_ridge_path(
    kernel: Tensor,
    targets: Tensor,
    groups: Tensor,
    penalties: Tensor,
    covariates: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Fit kernel ridge regressions for several penalties, with and without each group.

    With A = (K + penalty I)^-1, a group's residuals under the fit that leaves it out are
    r = A_gg^-1 (A y)_g, and that fit's dual coefficients are A y - A_:g r. See Rifkin and Lippert
    (2007), "Notes on regularized least squares".

    Args:
        kernel: Gram matrix of centered samples, (samples, samples). It is overwritten.
        targets: (samples, classes).
        groups: Zero-based group index of each sample, (samples,).
        penalties: Ridge penalties, (penalties,).
        covariates: Terms (samples, terms) that every fit includes almost unpenalised, like the
            intercept. The predictions exclude their contribution.

    Returns:
        Dual coefficients (penalties, groups + 1, samples, classes), and out-of-fold
        predictions (penalties, samples, classes). Index g of the second axis of the coefficients
        is the fit without group g, and the last index is the fit on all samples. New samples are
        predicted by (their kernel rows + INTERCEPT_VARIANCE) @ coefficients.
    """
    if covariates is not None:
        basis = compute_basis(covariates).to(kernel) * (INTERCEPT_VARIANCE * len(kernel)) ** 0.5
        kernel.addmm_(basis, basis.T)
    # The transpose is column-major, so LAPACK can decompose it in place.
    eigenvalues, eigenvectors = kernel.new_empty(len(kernel)), kernel.add_(INTERCEPT_VARIANCE).T
    torch.linalg.eigh(eigenvectors, out=(eigenvalues, eigenvectors))
    inverse = 1 / (eigenvalues.clamp(min=0) + penalties[:, None])  # (penalties, samples)
    full_duals = inverse[..., None] * (eigenvectors.T @ targets)  # in the eigenbasis
    duals, residuals = [], torch.empty_like(full_duals)
    for group in range(int(groups.max()) + 1):
        rows = eigenvectors[is_member := groups == group]
        scaled = rows * inverse[:, None]
        # Not batched: batched LU fails above 150 rows after torch.set_num_threads.
        errors = torch.stack(list(map(torch.linalg.solve, scaled @ rows.T, rows @ full_duals)))
        residuals[:, is_member] = errors
        duals.append(full_duals - scaled.mT @ errors)
    all_duals = (torch.stack([*duals, full_duals], dim=1).mT.contiguous() @ eigenvectors.T).mT
    if covariates is not None:
        residuals += torch.einsum("st,pstc->psc", basis, (basis.T @ all_duals)[:, groups])
    return all_duals, targets - residuals
