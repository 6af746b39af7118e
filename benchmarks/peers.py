"""Baselines: the package's models, implemented idiomatically in stock PyTorch and PyG."""

from collections.abc import Callable

import torch
from lightning.pytorch import LightningModule
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.attention.flex_attention import flex_attention

from brain_decoding.networks.pretraining_heads import PairPredictor
from brain_decoding.pyg import import_pyg

Attention = Callable[[Tensor, Tensor], Tensor]
"""Maps (3, batch, heads, regions, width) and a bias (batch, regions, regions) to the values."""


def attend_with_sdpa(qkv: Tensor, bias: Tensor) -> Tensor:
    """Pass the bias as the mask of scaled dot-product attention."""
    return functional.scaled_dot_product_attention(*qkv, bias[:, None])


def attend_with_flex(qkv: Tensor, bias: Tensor) -> Tensor:
    """Capture the whole bias, as a scalar alpha's gradient would be one contended atomic sum."""
    return flex_attention(
        *qkv, lambda score, graph, _, row, column: score + bias[graph, row, column]
    )


class StockBlock(nn.Module):
    """A pre-norm transformer layer whose attention mask is `alpha` times the adjacency matrix."""

    def __init__(self, attend: Attention, width: int = 128, head_count: int = 4) -> None:
        """Create a layer for tokens of size `width`."""
        super().__init__()
        self.attend = attend
        self.head_count, self.alpha = head_count, nn.Parameter(torch.tensor(1.0))
        self.norm, self.dropout = nn.LayerNorm(width), nn.Dropout(0.1)
        self.qkv, self.out_projection = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.feed_forward = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 512), nn.ReLU(), nn.Linear(512, width)
        )

    def forward(self, tokens: Tensor, adjacency: Tensor) -> Tensor:
        """Update `tokens` (batch, regions, width), given `adjacency` (batch, regions, regions)."""
        qkv = self.qkv(self.norm(tokens)).unflatten(-1, (3, self.head_count, -1))
        attended = self.attend(qkv.permute(2, 0, 3, 1, 4), self.alpha * adjacency)
        tokens = tokens + self.dropout(self.out_projection(attended.transpose(1, 2).flatten(2)))
        return tokens + self.dropout(self.feed_forward(tokens))


class StockTransformer(nn.Module):
    """The architecture of `GraphTransformer` with its default options."""

    def __init__(
        self,
        region_count: int,
        attend: Attention = attend_with_sdpa,
        class_count: int = 7,
        width: int = 128,
    ) -> None:
        """Create a network whose node features are rows of a connectivity matrix."""
        super().__init__()
        self.in_projection = nn.Linear(region_count, width)
        self.region_embedding = nn.Parameter(0.02 * torch.randn(region_count, width))
        self.blocks = nn.ModuleList(StockBlock(attend) for _ in range(4))
        self.norm, self.bottleneck = nn.LayerNorm(width), nn.Linear(width, 16)
        self.head = nn.Linear(region_count * 16, class_count)

    def encode(self, nodes: Tensor, adjacency: Tensor) -> Tensor:
        """Map two tensors (batch, regions, regions) to latents (batch, regions, width)."""
        tokens = self.in_projection(nodes) + self.region_embedding
        for block in self.blocks:
            tokens = block(tokens, adjacency)
        return self.norm(tokens)

    def forward(self, nodes: Tensor, adjacency: Tensor) -> Tensor:
        """Map two tensors (batch, regions, regions) to logits (batch, classes)."""
        return self.head(self.bottleneck(self.encode(nodes, adjacency)).flatten(1))


class StockClassifier(LightningModule):
    """Supervised training with cross-entropy."""

    def __init__(self, network: StockTransformer) -> None:
        """Wrap `network`."""
        super().__init__()
        self.network = network

    def forward(self, matrices: Tensor, labels: Tensor) -> Tensor:
        """Return the loss of `matrices` (batch, regions, regions) and `labels` (batch,)."""
        return functional.cross_entropy(self.network(matrices, matrices), labels)

    def training_step(self, batch: tuple[Tensor, Tensor]) -> Tensor:
        """Return the loss of a (matrices, labels) batch."""
        return self(*batch)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        """Return a fused AdamW."""
        return torch.optim.AdamW(self.parameters(), fused=True)


class StockPretrainer(StockClassifier):
    """Pretraining that predicts the connectivity of 256 random region pairs per graph."""

    needs_labels = False

    def __init__(self, network: StockTransformer) -> None:
        """Wrap `network`, and add the prediction head."""
        super().__init__(network)
        self.predictor = PairPredictor(128)

    def forward(self, matrices: Tensor, labels: Tensor) -> Tensor:
        """Return the mean squared error for `matrices` (batch, regions, regions)."""
        batch_size, region_count, _ = matrices.shape
        rows, columns = torch.randint(region_count, (2, batch_size, 256), device=matrices.device)
        indices = torch.arange(batch_size, device=matrices.device)[:, None]
        latents = self.network.encode(matrices, matrices)
        predicted = self.predictor(latents[indices, rows], latents[indices, columns])
        return functional.mse_loss(predicted, matrices[indices, rows, columns])


class SparseGCN(nn.Module):
    """The architecture of `GCN` with its default options, on PyG's sparse GCNConv."""

    def __init__(self, feature_count: int, class_count: int = 7, width: int = 92) -> None:
        """Create three convolutions of size `width`, and a linear head."""
        GCNConv = import_pyg().nn.GCNConv
        super().__init__()
        self.convolutions = nn.ModuleList(GCNConv(n, width) for n in (feature_count, width, width))
        self.norms = nn.ModuleList(nn.BatchNorm1d(width) for _ in range(3))
        self.head = nn.Linear(width, class_count)

    def forward(self, nodes: Tensor, edge_index: Tensor, weights: Tensor) -> Tensor:
        """Return logits (batch, classes).

        Args:
            nodes: (batch, regions, features).
            edge_index: Indices into the flattened batch of nodes, (2, edges).
            weights: (edges,).
        """
        hidden = nodes.flatten(0, 1)
        for convolve, norm in zip(self.convolutions, self.norms, strict=True):
            hidden = functional.dropout(norm(convolve(hidden, edge_index, weights).relu()), 0.65)
        return self.head(hidden.unflatten(0, nodes.shape[:2]).mean(dim=1))
