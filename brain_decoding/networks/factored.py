"""A small network of activation, which is factored into spatial filters and a temporal readout."""

from enum import IntEnum

import torch
from torch import Tensor, nn
from torch.nn.functional import gelu, normalize

from brain_decoding.networks.dropout import Dropout


class NoiseInvariance(IntEnum):
    """Which differences in the activation's noise a network is unable to learn.

    Attributes:
        NONE: It can learn all.
        POWER: Each cosine's pattern is scaled to a fixed norm. Detrending leaves less power in the
            slow cosines near a run's ends, which would reveal a block's position.
        ALL: The logits are an odd function plus a constant, and noise is symmetric in its sign.
    """

    NONE, POWER, ALL = range(3)


class FactoredNetwork(nn.Module):
    """Spatial filters that all cosines share, followed by one hidden layer.

    Args:
        regions: Number of regions.
        cosines: Activation features per region.
        classes: Number of classes.
        filter_count: Number of spatial filters.
        hidden_size: Number of hidden units.
        invariance: What it must not learn.
    """

    invariance: Tensor
    norms: Tensor

    def __init__(
        self,
        regions: int,
        cosines: int,
        classes: int,
        filter_count: int,
        hidden_size: int,
        invariance: NoiseInvariance = NoiseInvariance.NONE,
    ) -> None:
        super().__init__()
        self.filters = nn.Linear(regions, filter_count, bias=False)
        self.hidden = nn.Linear(cosines * filter_count, hidden_size)
        self.output = nn.Linear(hidden_size, classes)
        self.filter_dropout, self.hidden_dropout = Dropout(0.2), Dropout(0.3)
        self.register_buffer("invariance", torch.tensor(int(invariance)))
        self.register_buffer("norms", torch.ones(cosines, 1))
        if invariance == NoiseInvariance.ALL:
            self.hidden.bias.requires_grad_(False).zero_()

    def forward(self, nodes: Tensor) -> Tensor:
        """Map (batch, regions, features), whose last features are activation, to logits."""
        return self.classify_patterns(self.scale_patterns(nodes[..., -len(self.norms) :].mT))

    def scale_patterns(self, activation: Tensor) -> Tensor:
        """Give (batch, cosines, regions) the fixed `norms`, if the invariance requires that."""
        if self.invariance != NoiseInvariance.POWER:
            return activation
        return normalize(activation, dim=2) * self.norms

    def classify_patterns(self, patterns: Tensor) -> Tensor:
        """Map scaled patterns (batch, cosines, regions) to logits, (batch, classes)."""
        hidden = self.hidden(self.filter_dropout(self.filters(patterns).flatten(1)))
        is_odd = self.invariance == NoiseInvariance.ALL
        return self.output(self.hidden_dropout(hidden.tanh() if is_odd else gelu(hidden)))
