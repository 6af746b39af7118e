"""GC-JEPA on time courses: pretraining a `SeriesTransformer` from every frame of every run."""

import copy
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import mse_loss

from brain_decoding.features.activation import COSINE_COUNT, build_activation_basis
from brain_decoding.modules.jepa import PretextTask, update_moving_average
from brain_decoding.modules.pretrain_config import PretrainConfig
from brain_decoding.networks.dropout import add_noise
from brain_decoding.networks.pretraining_heads import RegionPredictor
from brain_decoding.networks.series import SeriesTransformer

CONTEXT_NOISE_STD = 0.3
"""Far below fine-tuning's: the partners' mean already removes what is particular to one run."""


class SeriesPretext(PretextTask):
    """From a masked window, predict every region's latent under a moving-average encoder.

    That encoder sees the same frames, unmasked and averaged with synchronous runs of other groups.
    The target is then the evoked response. One run's own latents are mostly spontaneous activity.
    """

    network: SeriesTransformer
    network_class = SeriesTransformer
    uses_whole_runs = True

    def __init__(self, network: SeriesTransformer, config: PretrainConfig) -> None:
        super().__init__(network, config)
        token_count = network.tokenizer.communities.numel()
        self.predictor = RegionPredictor(
            network.hidden, network.filters, token_count, network.width
        )
        self.target_encoder = copy.deepcopy(network.encoder).requires_grad_(False)
        self.register_buffer("basis", build_activation_basis(COSINE_COUNT, COSINE_COUNT))

    def on_train_epoch_start(self) -> None:
        self.encoder.eval()  # the masks take the place of dropout

    def on_train_end(self) -> None:
        super().on_train_end()
        self.encoder.train()  # Lightning keeps the mode for the next stage

    def prepare_batch(self, inputs: tuple[Tensor, ...], targets: Tensor) -> tuple[Tensor, ...]:
        tokenizer, (activation, *graphs) = self.network.tokenizer, inputs
        graph = self.network.select_graph(len(activation), *graphs)
        context = self.mask_tokens(add_noise(tokenizer(activation), CONTEXT_NOISE_STD))
        with torch.no_grad():
            means = _scale_to_unit_power(tokenizer.whiten(targets))
            latents = self.target_encoder.encode_regions(means, graph, tokenizer.communities)
            # Knowing only which region is meant, or collapsing, then gives a loss of 1.
            target = _scale_to_unit_power(latents - latents.mean(dim=0))
        return context, graph, target

    def mask_tokens(self, tokens: Tensor) -> Tensor:
        """Zero one range of `tokens` (batch, tokens, cosines), which is a network, and one span."""
        basis = self.get_buffer("basis").to(tokens.dtype)
        regions, times = (self._draw_range_mask(len(tokens), size) for size in tokens.shape[1:])
        return ((tokens * regions[..., None]) @ basis * times[:, None]) @ basis.T

    def prepared_loss(self, context: Tensor, graph: Tensor, target: Tensor) -> Tensor:
        latents = self.encoder(context, graph, self.network.tokenizer.communities)
        return mse_loss(self.predictor(latents[:, : self.network.hidden]), target)

    def compute_latents(self, *inputs: Tensor) -> Tensor:
        activation, *graphs = inputs
        tokenizer = self.network.tokenizer
        graph = self.network.select_graph(len(activation), *graphs)
        return self.encoder(tokenizer(activation), graph, tokenizer.communities)[:, None]

    def on_train_batch_end(self, outputs: Any, batch: Any, batch_idx: int) -> None:
        update_moving_average(self.target_encoder, self.encoder, self.config.momentum)

    def _draw_range_mask(self, batch_size: int, size: int) -> Tensor:
        """Return (batch, size), false in one cyclic range of `hidden_share` of each row."""
        starts = torch.randint(size, (batch_size, 1), device=self.device)
        offsets = (torch.arange(size, device=self.device) - starts) % size
        return offsets >= min(round(self.config.hidden_share * size), size - 1)


def _scale_to_unit_power(values: Tensor) -> Tensor:
    return values / values.float().square().mean().sqrt().clamp(min=1e-12)
