"""Connectome-based predictive modelling (Finn et al. 2015; Shen et al. 2017)."""

import logging

import numpy as np
import torch
from torch import Tensor

from brain_decoding.data.dataset import WindowDataset
from brain_decoding.errors import require
from brain_decoding.modules.linear_fit import TrainingSet, load_head_inputs
from brain_decoding.modules.residualization import residualize_fold
from brain_decoding.modules.solved import SolvedClassifier
from brain_decoding.networks.linear import LinearNetwork

log = logging.getLogger(__name__)

FOLD_COUNT = 10
"""Of the out-of-fold residuals, which set the prediction intervals."""
CHUNK_VALUE_COUNT = 2**21


class ConnectomeRegressor(SolvedClassifier):
    """Regresses a measurement on the sums of its positively and negatively correlated edges.

    Args:
        network: The linear map.
        threshold: The two-sided p-value of Pearson's r below which an edge is selected.
    """

    network: LinearNetwork

    def __init__(self, network: LinearNetwork, threshold: float = 0.01) -> None:
        super().__init__(network)
        require(0 < threshold <= 1, f"`model.threshold` is {threshold}. Use a p-value above 0.")
        self.threshold = threshold

    def solve(
        self, dataset: WindowDataset, groups: np.ndarray, batch_size: int
    ) -> dict[str, float]:
        training = TrainingSet(dataset, groups, 1)
        edges = load_head_inputs(self.network, dataset, training.window_rows, batch_size)
        folds, targets = training.assign_folds(FOLD_COUNT), torch.from_numpy(training.targets)
        edges, scores = edges.cpu(), torch.empty(len(targets))
        for is_used in folds != folds.unique()[:, None]:
            *_, predicted = fit_edge_sums(
                edges, targets, self.threshold, is_used, training.covariates
            )
            scores[~is_used] = predicted[~is_used]
        self.calibrate_intervals(scores[:, None], training.indices)
        is_used = torch.ones(len(targets), dtype=torch.bool)
        weight, bias, _ = fit_edge_sums(edges, targets, self.threshold, is_used)
        self.network.head.load_state_dict({"weight": weight[None], "bias": bias[None]})
        log.info("Selected %d of %d edges.", edge_count := int(weight.count_nonzero()), len(weight))
        return {"edge_count": edge_count}


def fit_edge_sums(
    edges: Tensor, targets: Tensor, threshold: float, is_used: Tensor, design: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    """Select edges and fit the regression on their sums, in chunks of edges to bound the memory.

    Args:
        edges: (samples, edges).
        targets: (samples,).
        threshold: The p-value below which an edge is selected.
        is_used: The samples to fit on, (samples,).
        design: Covariates' terms to remove from the edges, (samples, terms).

    Returns:
        The weight (edges,), the bias, and all samples' predictions (samples,).
    """
    from scipy.special import betaincinv

    target_mean = targets[is_used].mean()
    deviations, degrees = targets[is_used] - target_mean, max(1, int(is_used.sum()) - 2)
    critical_r = (1 - betaincinv(degrees / 2, 0.5, threshold)) ** 0.5
    masks, sums = [], torch.zeros(len(edges), 2, dtype=torch.float64)
    for chunk in edges.split(max(1, CHUNK_VALUE_COUNT // len(edges)), dim=1):
        adjusted = residualize_fold(chunk.float(), design, is_used)
        centered = (used := adjusted[is_used]).sub_(used.mean(dim=0))
        products = deviations @ centered
        norms = centered.square_().sum(dim=0).sqrt() * deviations.norm()
        correlations = products / norms.clamp(min=1e-12)
        masks.append(
            torch.stack([correlations > critical_r, correlations < -critical_r], 1).float()
        )
        sums += adjusted @ masks[-1]
    mean = sums[is_used].mean(dim=0)
    # The pseudo-inverse gives an empty mask a slope of 0.
    slopes = torch.linalg.pinv(sums[is_used] - mean) @ deviations.double()
    bias = target_mean - mean @ slopes
    return torch.cat(masks) @ slopes.float(), bias.float(), (sums @ slopes + bias).float()
