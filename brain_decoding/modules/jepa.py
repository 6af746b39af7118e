"""GC-JEPA: pretraining the transformer's encoder without labels."""

import copy
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.nn.functional import mse_loss, normalize

from brain_decoding.core.batch import Batch
from brain_decoding.modules.pretrain_config import PretrainConfig
from brain_decoding.modules.task import BaseTask
from brain_decoding.networks.base import Network
from brain_decoding.networks.pretraining_heads import LatentPredictor, PairPredictor
from brain_decoding.networks.transformer import GraphTransformer


class PretextTask(BaseTask):
    """Trains `network.encoder` in place, and leaves the readout unchanged.

    Args:
        network: The transformer.
        config: The pretraining options.

    Attributes:
        network_class: The networks that it can pretrain.
    """

    network_class: ClassVar[type[Network]] = GraphTransformer
    needs_labels = False
    prefix = "pretrain/"

    def __init__(self, network: Network, config: PretrainConfig) -> None:
        super().__init__(network, config.optimizer)
        self.config = config
        self._totals: list[Any] = [0, 0, 0]  # graphs, loss and unit-norm latents

    @property
    def encoder(self) -> nn.Module:
        """The part of the network that is trained."""
        return self.network.get_submodule("encoder")

    def setup(self, stage: str) -> None:
        self.network.requires_grad_(False)
        self.encoder.requires_grad_(True)

    def compute_latents(self, *inputs: Tensor) -> Tensor:
        """Return the latents (batch, tokens, size) whose spread is logged."""
        return self.encoder(*inputs)

    def validation_step(self, batch: Batch, batch_idx: int) -> None:
        loss = self.compute_loss(*batch.inputs.values(), batch.targets)
        latents = self.split_batch(*batch.inputs.values()).compute_outputs(self.compute_latents)
        sums = len(batch), len(batch) * loss, normalize(latents.float(), dim=-1).sum(dim=0)
        self._totals = [total + part for total, part in zip(self._totals, sums, strict=True)]

    def on_validation_epoch_end(self) -> None:
        (graph_count, loss, directions), self._totals = self._totals, [0, 0, 0]
        self.log_scalars({"val/loss": loss / graph_count}, prog_bar=True)
        self.log_scalars({"val/latent_spread": compute_latent_spread(directions / graph_count)})


class ConnectivityPretext(PretextTask):
    """The thesis's pretext task: predict two regions' connectivity from their latents."""

    def __init__(self, network: GraphTransformer, config: PretrainConfig) -> None:
        super().__init__(network, config)
        self.predictor = PairPredictor(network.width)

    def prepare_batch(self, inputs: tuple[Tensor, ...], targets: Tensor) -> tuple[Tensor, ...]:
        shape, region_count = (len(targets), self.config.pairs), self.network.regions
        first = torch.randint(region_count, shape, device=self.device)
        second = (first + torch.randint(1, region_count, shape, device=self.device)) % region_count
        return *inputs, first, second

    def prepared_loss(
        self, nodes: Tensor, adjacency: Tensor, first: Tensor, second: Tensor
    ) -> Tensor:
        region_count, latents = self.network.regions, self.encoder(nodes, adjacency)
        if latents.is_cpu:
            pair = list(_gather_rows(latents, torch.cat([first, second], dim=1)).chunk(2, dim=1))
        else:
            pair = [_encode_one_hot(i, region_count, nodes) @ latents for i in (first, second)]
        target = adjacency.flatten(1).gather(1, first * region_count + second)
        return mse_loss(self.predictor(*pair), target)


class MaskedPretext(PretextTask):
    """From the visible regions, predict a moving-average encoder's latents of the masked ones.

    After Assran et al. (2023), "Self-supervised learning from images with a joint-embedding
    predictive architecture". Node features must begin with the connectivity row.
    """

    def __init__(self, network: GraphTransformer, config: PretrainConfig) -> None:
        super().__init__(network, config)
        self.predictor = LatentPredictor(network.regions, network.width, network.heads)
        self.target_encoder = copy.deepcopy(network.encoder).requires_grad_(False)
        # Each region's latent is standardised over graphs. Knowing only which region is masked,
        # or collapsing, then gives a loss of 1, and losses of different epochs are comparable.
        self.target_norm = nn.BatchNorm1d(network.regions * network.width, affine=False)

    def on_train_epoch_start(self) -> None:
        self.target_encoder.eval()

    def prepare_batch(self, inputs: tuple[Tensor, ...], targets: Tensor) -> tuple[Tensor, ...]:
        region_count = self.network.regions
        count = min(region_count - 1, max(1, round(self.config.hidden_share * region_count)))
        shuffled = torch.rand(len(targets), region_count, device=self.device).argsort(dim=1)
        masked, visible = shuffled[:, :count], shuffled[:, count:]
        with torch.no_grad():
            latents = self.split_batch(*inputs).compute_outputs(self.target_encoder)
            normalized = self.target_norm(latents.to(inputs[0].dtype).flatten(1)).view_as(latents)
        return *inputs, visible, masked, _gather_rows(normalized, masked)

    def prepared_loss(
        self, nodes: Tensor, adjacency: Tensor, visible: Tensor, masked: Tensor, target: Tensor
    ) -> Tensor:
        return mse_loss(self.predict_masked(nodes, adjacency, visible, masked), target)

    def predict_masked(
        self, nodes: Tensor, adjacency: Tensor, visible: Tensor, masked: Tensor
    ) -> Tensor:
        """Return latents (batch, masked, width), without the masked rows, columns and bias."""
        region_count = self.network.regions
        selector = _encode_one_hot(visible, region_count, nodes)  # (batch, visible, regions)
        context = _gather_rows(nodes, visible)
        context[..., :region_count] *= selector.sum(dim=1, keepdim=True)
        graph = _gather_rows(_gather_rows(adjacency, visible).mT, visible).mT
        latents = self.encoder(context, graph, selector)
        return self.predictor(latents, selector, _encode_one_hot(masked, region_count, nodes))

    def on_train_batch_end(self, outputs: Any, batch: Any, batch_idx: int) -> None:
        update_moving_average(self.target_encoder, self.encoder, self.config.momentum)


def update_moving_average(average: nn.Module, source: nn.Module, momentum: float) -> None:
    """Move the parameters of `average` towards those of `source`."""
    parameters = [parameter.detach() for parameter in source.parameters()]
    torch._foreach_lerp_(list(average.parameters()), parameters, 1 - momentum)


def compute_latent_spread(mean_directions: Tensor) -> Tensor:
    """Return how much a region's latent varies between graphs, from 0 (collapse) to 1.

    Args:
        mean_directions: The mean over graphs of unit-norm latents, (regions, width).
    """
    return (1 - mean_directions.square().sum(dim=-1)).clamp(min=0).sqrt().mean()


def _encode_one_hot(indices: Tensor, region_count: int, like: Tensor) -> Tensor:
    """On a GPU, only selection by a matrix product has a fast, deterministic gradient."""
    return (indices[..., None] == torch.arange(region_count, device=indices.device)).to(like.dtype)


def _gather_rows(batch: Tensor, indices: Tensor) -> Tensor:
    return batch.gather(1, indices[..., None].expand(-1, -1, batch.shape[-1]))
