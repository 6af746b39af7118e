"""BolT, the fused-window transformer of Bedel et al. (2023)."""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor, nn

from brain_decoding.core.batch import InputName
from brain_decoding.errors import require
from brain_decoding.networks.base import Network
from brain_decoding.networks.dropout import Dropout
from brain_decoding.networks.fused_windows import FusedWindowAttention

MAX_TOKEN_WIDTH = 5000
"""Each feed-forward network has two square matrices of this size."""


class FusedWindowLayer(nn.Module):
    """A pre-norm transformer layer. The last one returns only the class tokens, all that is read.

    Args:
        network: The transformer whose settings define the layer.
        window_frames: The frame indices of each attention window, (windows, length).
        index: The layer's index, to which its fringe is proportional.
    """

    def __init__(self, network: "BolT", window_frames: Tensor, index: int) -> None:
        super().__init__()
        width = network.regions
        self.attention_norm = nn.LayerNorm(width)
        self.attention = FusedWindowAttention(
            window_frames,
            fringe=index * network.fringe_coefficient * (network.window - network.stride),
            width=width,
            heads=network.heads,
            head_width=network.head_width,
            dropout=network.dropout,
            updates_frames=index < network.depth - 1,
        )
        self.dropout = Dropout(network.dropout)
        self.feed_forward = nn.Sequential(
            nn.LayerNorm(width),
            nn.Linear(width, width),
            nn.GELU(),
            Dropout(network.dropout),
            nn.Linear(width, width),
        )

    def forward(self, tokens: Tensor) -> Tensor:
        """Transform `tokens` (batch, frames + windows, regions)."""
        updates = self.dropout(self.attention(self.attention_norm(tokens)))
        tokens = tokens[:, self.attention.first_query :] + updates
        return tokens + self.feed_forward(tokens)


@dataclass(eq=False, repr=False, kw_only=True)
class BolT(Network):
    """A transformer over frames, with attention in overlapping windows with class tokens.

    Bedel et al. (2023), "BolT: fused window transformers for fMRI time series analysis". A token is
    a frame, unprojected.

    Args:
        depth: Number of layers.
        heads: Number of attention heads per layer.
        head_width: Size of each head.
        window: Frames per attention window. A shorter input is one window.
        stride: Frames between attention windows. If frames remain, one more window ends with them.
        fringe_coefficient: In layer m, from 0, a window also attends to
            m * `fringe_coefficient` * (`window` - `stride`) frames on either side.
        dropout: Dropout rate on attention weights, attention outputs and hidden units.
        cross_window_weight: Weight in the loss of the class tokens' variance across windows.
    """

    input_names: ClassVar[tuple[InputName, ...]] = ("series",)

    depth: int = 4
    heads: int = 36
    head_width: int = 20
    window: int = 20
    stride: int = 8
    fringe_coefficient: int = 2
    dropout: float = 0.1
    cross_window_weight: float = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_options()
        length = min(self.window, self.features)
        last_start = self.features - length
        starts = torch.tensor([*range(0, last_start, self.stride), last_start])
        window_frames = starts[:, None] + torch.arange(length)
        self.window_count = len(starts)
        self.class_token = nn.Parameter(torch.randn(self.regions))
        self.layers = nn.Sequential(
            *(FusedWindowLayer(self, window_frames, index) for index in range(self.depth))
        )
        self.norm = nn.LayerNorm(self.regions)
        self.head = nn.Linear(self.regions, self.classes)

    def forward(self, series: Tensor) -> Tensor:
        return self.head(self._encode_windows(series).mean(dim=1))

    def compute_logits_and_penalty(self, *inputs: Tensor) -> tuple[Tensor, Tensor]:
        class_tokens = self._encode_windows(*inputs)
        variance = class_tokens.var(dim=1, correction=0).mean()
        return self.head(class_tokens.mean(dim=1)), self.cross_window_weight * variance

    @property
    def has_penalty(self) -> bool:
        return self.cross_window_weight > 0

    @property
    def separable(self) -> bool:
        return True

    def _encode_windows(self, series: Tensor) -> Tensor:
        """Return the final class tokens, (batch, windows, regions)."""
        class_tokens = self.class_token.expand(len(series), self.window_count, -1)
        return self.norm(self.layers(torch.cat([series, class_tokens], dim=1)))

    def _check_options(self) -> None:
        self.require_positive("depth", "heads", "head_width", "window", "stride")
        require(
            self.stride <= self.window,
            f"`model.network.stride` is {self.stride}, which would skip frames. Use at most "
            f"`model.network.window`, {self.window}.",
        )
        for option in ("fringe_coefficient", "cross_window_weight"):
            value = getattr(self, option)
            require(value >= 0, f"`model.network.{option}` is {value}. Use 0 or more.")
        require(
            self.regions <= MAX_TOKEN_WIDTH,
            f"BolT takes at most {MAX_TOKEN_WIDTH} regions or voxels, and `data.source` has "
            f"{self.regions}. Parcellate the scans with an atlas, or use a smaller mask.",
        )
