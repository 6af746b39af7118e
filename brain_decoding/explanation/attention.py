"""Record a transformer's attention, and the effect of its graph term."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

import numpy as np
import torch
from torch import Tensor

from brain_decoding.explanation.results import AttentionSummary
from brain_decoding.networks.base import Network
from brain_decoding.networks.transformer import Block


class AttentionRecorder:
    """Accumulates weighted sums of attention between regions, with forward pre-hooks.

    Args:
        network: Any network; only its `Block` modules are recorded.
    """

    def __init__(self, network: Network) -> None:
        self.blocks = [module for module in network.modules() if isinstance(module, Block)]
        layer_count, matrix_shape = len(self.blocks), (network.regions, network.regions)
        self.by_layer = torch.zeros(layer_count, *matrix_shape)
        self.by_class = torch.zeros(network.classes if self.blocks else 0, *matrix_shape)
        self.graph_term = torch.zeros(2, layer_count)
        self.weight_sums = torch.zeros(layer_count, network.classes)

    @contextmanager
    def record_batch(self, weights: Tensor) -> Iterator[None]:
        """Record one forward pass, whose windows have `weights` (batch, classes)."""
        with ExitStack() as hooks:
            for layer, block in enumerate(self.blocks):
                hook = partial(self._record_block, layer, weights.cpu())
                hooks.enter_context(block.register_forward_pre_hook(hook, with_kwargs=True))
            yield

    def compute_summary(self) -> AttentionSummary | None:
        """Return the weighted means, or None unless every block attends between regions."""
        totals = self.weight_sums.sum(dim=1)
        if not self.blocks or not totals.all():
            return None
        moved, variance_fraction = (self.graph_term / totals).numpy()
        alphas = np.array([0.0 if b.alpha is None else b.alpha.item() for b in self.blocks])
        return AttentionSummary(
            (self.by_layer / totals[:, None, None]).numpy(),
            (self.by_class / self.weight_sums.sum(dim=0)[:, None, None]).numpy(),
            {"alpha": alphas, "attention_moved": moved, "score_share": variance_fraction},
        )

    def _record_block(
        self, layer: int, weights: Tensor, block: Block, args: tuple, kwargs: dict
    ) -> None:
        arguments = dict(zip(("tokens", "graph"), args, strict=False)) | kwargs
        tokens, graph = arguments["tokens"], arguments.get("graph")
        if tokens.shape[:2] != (len(weights), self.by_layer.shape[1]):
            return  # a user's network, whose tokens are not the regions
        qkv = block.qkv(block.attention_norm(tokens)).unflatten(-1, (3, block.heads, -1))
        queries, keys, _ = qkv.permute(2, 0, 3, 1, 4)
        scores = queries * queries.shape[-1] ** -0.5 @ keys.mT  # (batch, heads, regions, regions)
        attention = unbiased = scores.softmax(dim=-1)
        if block.alpha is not None and graph is not None:
            bias = block.alpha * graph[:, None]
            attention = (scores + bias).softmax(dim=-1)
            total_variation = unbiased.sub_(attention).abs_().sum(dim=-1) / 2
            bias_variance, score_variance = map(_compute_row_variance, (bias, scores))
            fraction = bias_variance / (bias_variance + score_variance).clamp(min=1e-12)
            measures = torch.stack([total_variation, fraction]).mean(dim=(2, 3)).cpu()
            self.graph_term[:, layer] += measures @ weights.sum(dim=1)
        by_class = torch.tensordot(weights.T, attention.mean(dim=1).cpu(), 1)
        self.by_class += by_class
        self.by_layer[layer] += by_class.sum(dim=0)
        self.weight_sums[layer] += weights.sum(dim=0)


def _compute_row_variance(values: Tensor) -> Tensor:
    """Return `values.var(dim=-1)`, which torch does not vectorise on a CPU."""
    deviations = values - values.mean(dim=-1, keepdim=True)
    return deviations.square_().sum(dim=-1) / (values.shape[-1] - 1)
