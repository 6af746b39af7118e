"""A small network with an encoder, and runs that start from another run's encoder."""

from dataclasses import dataclass
from pathlib import Path

import torch
from torch import nn

from brain_decoding.networks.base import Network
from brain_decoding.parsing.run_parser import RunParser
from brain_decoding.training.transfer import load_pretrained_encoder
from support.markdown import ROOT

TINY_OPTIONS = [
    *[
        f"--config={ROOT}/configs/transformer.yaml",
        "--trainer.max_epochs=1",
        "--data.epoch_size=16",
    ],
    *["--model.network.width=4", "--model.network.heads=1", "--model.network.depth=1"],
]


class CosineEncoder(nn.Module):
    def __init__(self, region_count):
        super().__init__()
        self.offsets = nn.Parameter(torch.randn(8, region_count))
        self.filters = nn.Parameter(torch.randn(region_count, 3))
        self.region_axes = {"offsets": (1, "embedding"), "filters": (0, "weights")}

    def forward(self, activation):
        return ((activation.mT + self.offsets) @ self.filters).flatten(1)


@dataclass(eq=False, repr=False, kw_only=True)
class CosineNetwork(Network):
    input_names = ("activation",)

    def __post_init__(self):
        super().__post_init__()
        self.encoder, self.head = CosineEncoder(self.regions), nn.Linear(24, self.classes)

    def forward(self, activation):
        return self.head(self.encoder(activation))


def build_experiment(source, *options, base=TINY_OPTIONS):
    return RunParser([*base, f"--data.source={source}", *options]).build_experiment()


def transfer_encoder(encoder_path, source, *options, base=TINY_OPTIONS):
    """Return an untrained experiment that has loaded the encoder."""
    option = f"--pretrain.encoder_from={encoder_path}"
    experiment = build_experiment(source, option, *options, base=base)
    load_pretrained_encoder(experiment, Path(encoder_path))
    return experiment
