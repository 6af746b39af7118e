"""Prediction heads that are used only during pretraining."""

import torch
from torch import Tensor, nn

from brain_decoding.networks.transformer import Block


class PairPredictor(nn.Module):
    """An MLP that predicts the connectivity of two regions, symmetric in their latents.

    Args:
        width: Size of a latent vector.
    """

    def __init__(self, width: int) -> None:
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(2 * width, width), nn.ReLU(), nn.Linear(width, 1))

    def forward(self, first: Tensor, second: Tensor) -> Tensor:
        """Map two latent tensors of shape (batch, pairs, width) to (batch, pairs)."""
        return self.layers(torch.cat([first * second, first + second], dim=-1)).squeeze(-1)


class LatentPredictor(nn.Module):
    """A transformer layer that predicts masked regions' latents, without access to the graph.

    Args:
        region_count: Number of regions.
        width: Size of a latent vector.
        head_count: Number of attention heads.
    """

    def __init__(self, region_count: int, width: int, head_count: int) -> None:
        super().__init__()
        self.identity = nn.Parameter(torch.randn(region_count, width))
        self.block = Block(width, head_count, 2 * width, dropout=0.0, alpha=None)
        self.output = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, width))

    def forward(self, latents: Tensor, visible: Tensor, hidden: Tensor) -> Tensor:
        """Predict the latents of the masked regions from those of the visible regions.

        Args:
            latents: (batch, visible regions, width).
            visible: One-hot region indices, (batch, visible regions, regions).
            hidden: One-hot region indices, (batch, masked regions, regions).

        Returns:
            (batch, masked regions, width).
        """
        tokens = torch.cat([latents + visible @ self.identity, hidden @ self.identity], dim=1)
        return self.output(self.block(tokens, None)[:, visible.shape[1] :])


class RegionPredictor(nn.Module):
    """Predicts every token's latent from a window's, through a few shared spatial patterns.

    Args:
        input_size: Size of a window's latent vector.
        pattern_count: Number of spatial patterns.
        token_count: Number of tokens.
        width: Size of a token's latent vector.
    """

    def __init__(self, input_size: int, pattern_count: int, token_count: int, width: int) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            nn.Linear(input_size, width * pattern_count),
            nn.Unflatten(1, (width, pattern_count)),
            nn.Linear(pattern_count, token_count),
        )

    def forward(self, latents: Tensor) -> Tensor:
        """Map (batch, input_size) to (batch, tokens, width)."""
        return self.layers(latents).mT
