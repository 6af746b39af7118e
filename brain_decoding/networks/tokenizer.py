"""The part of `SeriesTransformer` that is fitted to a cohort, and not trained or transferred."""

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import normalize, one_hot, pad

from brain_decoding.core.targets import NO_TARGET
from brain_decoding.features.activation import COSINE_COUNT
from brain_decoding.features.pipeline import FeaturePipeline
from brain_decoding.features.relevance import compute_relevance, split_variance
from brain_decoding.features.whitening import compute_activation_whitening

MIN_RELEVANCE = 1
"""That of a region without an effect. A constant region has none."""


class Tokenizer(nn.Module):
    """Whitens activation, and arranges the regions in equally large communities of the group graph.

    Args:
        region_count: Number of regions.
        max_community_size: Maximum regions per community.

    Attributes:
        communities: Region indices, (communities, size). Unless the size divides the region count,
            adjacent communities share some regions. Flattened, it is the order of the tokens.
        group_graph: The training windows' correlations within each, (communities, size, size).
        whitening: From regions to tokens, (tokens, regions).
        norms: The mean norm of each cosine's pattern in training, (cosines,).
        noise_scales: Each token's relative noise in supervised training, (tokens, 1).
        odd_cosine_count: The number of slowest cosines whose power may reflect the acquisition.
        is_fitted: Whether `fit` has run.
    """

    communities: Tensor
    group_graph: Tensor
    whitening: Tensor
    norms: Tensor
    noise_scales: Tensor
    odd_cosine_count: Tensor
    is_fitted: Tensor

    def __init__(self, region_count: int, max_community_size: int) -> None:
        super().__init__()
        count = -(-region_count // max_community_size)
        size = -(-region_count // count)
        starts = torch.linspace(0, region_count - size, count).round().long()
        self.register_buffer("communities", starts[:, None] + torch.arange(size))
        self.register_buffer("group_graph", torch.zeros(count, size, size))
        self.register_buffer("whitening", torch.eye(region_count)[self.communities.flatten()])
        self.register_buffer("norms", torch.full((COSINE_COUNT,), region_count**0.5))
        self.register_buffer("noise_scales", torch.ones(count * size, 1))
        self.register_buffer("odd_cosine_count", torch.tensor(0))
        self.register_buffer("is_fitted", torch.tensor(False))

    def fit(self, activation: Tensor, targets: Tensor, pipeline: FeaturePipeline) -> None:
        """Fit the buffers once, to the arguments of `Network.fit_statistics`."""
        patterns = activation.mT.flatten(0, 1)
        graph = patterns.T.corrcoef().nan_to_num().view(2 * patterns.shape[1:]).fill_diagonal_(0)
        graph = pipeline.permute_graph(graph[None])
        self.communities.copy_(_order_regions(graph[0])[self.communities.cpu()])
        self.group_graph.copy_(self.select_edges(graph.to(self.whitening.device))[0])
        whitening = compute_activation_whitening(patterns)[self.communities.cpu().flatten()]
        norms = _pad_cosines(activation).norm(dim=1).mean(dim=0)
        self.norms.copy_(norms)
        tokens = whitening @ self._scale_patterns(activation, norms)
        self.whitening.copy_(whitening / tokens[..., : activation.shape[2]].std().clamp(min=1e-12))
        is_labelled = targets != NO_TARGET
        if is_labelled.any():
            self.noise_scales.copy_(_fit_noise_scales(tokens[is_labelled], targets[is_labelled]))
        if not pipeline.get_buffer("has_matched_noise"):
            has_matched_denoising = pipeline.get_buffer("has_matched_denoising")
            self.odd_cosine_count.fill_(1 if has_matched_denoising else COSINE_COUNT)
        self.is_fitted.fill_(True)

    def forward(self, activation: Tensor) -> Tensor:
        """Map (batch, regions, cosines) to (batch, tokens, `COSINE_COUNT`) of unit variance."""
        return self._apply_whitening(self._scale_patterns(activation, self.norms))

    def whiten(self, activation: Tensor) -> Tensor:
        """As `forward`, but a weak pattern stays weak."""
        return self._apply_whitening(_pad_cosines(activation))

    def select_edges(self, graph: Tensor) -> Tensor:
        """Return the blocks (batch, communities, size, size) of (batch, regions, regions)."""
        return graph[:, self.communities[:, :, None], self.communities[:, None]]

    def _apply_whitening(self, activation: Tensor) -> Tensor:
        return (activation.mT.contiguous() @ self.whitening.T).mT  # one product, not one per window

    @staticmethod
    def _scale_patterns(activation: Tensor, norms: Tensor) -> Tensor:
        """Detrending leaves less power near a run's ends, which would reveal a block's position."""
        return normalize(_pad_cosines(activation), dim=1, eps=1e-4) * norms


def _pad_cosines(activation: Tensor) -> Tensor:
    """A short window lacks the faster cosines. As zeros, they keep the encoder's shape."""
    return pad(activation, (0, COSINE_COUNT - activation.shape[2]))


def _fit_noise_scales(tokens: Tensor, targets: Tensor) -> Tensor:
    """Give more noise to tokens that differ less between classes, (tokens, 1) with a mean of 1."""
    centered = (tokens - tokens.mean(dim=0)).mT.contiguous()
    relevance = compute_relevance(*split_variance(centered, one_hot(targets).float())[1:])
    scales = 1 / relevance.clamp(min=MIN_RELEVANCE)
    return scales[:, None] / scales.mean()


def _order_regions(graph: Tensor) -> Tensor:
    """Return the leaves of Ward's clustering of the rows, in which similar regions are adjacent."""
    from scipy.cluster.hierarchy import leaves_list, ward

    leaves = leaves_list(ward(torch.pdist(graph))) if len(graph) > 1 else np.zeros(1)
    return torch.from_numpy(leaves).long()
