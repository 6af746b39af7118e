"""The optimizer, and the learning-rate schedule as a pure function."""

import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from types import MappingProxyType
from typing import Literal

import torch
from torch import nn

from brain_decoding.errors import require
from brain_decoding.networks.transformer import Block


@dataclass(frozen=True)
class OptimizerConfig:
    """AdamW, which without weight decay is Adam.

    Args:
        lr: The peak learning rate.
        weight_decay: Decay of weight matrices; biases, norms and alphas have none.
        schedule: `cosine` warms up and decays over the stage's epochs; `plateau` divides the rate
            by ten when the validation loss stops improving.
        warmup: Fraction of the steps that `cosine` spends warming up.
        plateau_patience: Epochs without a lower validation loss before `plateau` acts.
        alpha_speed: Learning-rate multiplier of the attention alphas, which at the weights' rate
            would barely change.
        encoder_speed: Learning-rate multiplier of an encoder that was pretrained on the same data,
            if almost no training sample has a label. It rises to 1 with the labelled fraction.
    """

    lr: float = 1e-3
    weight_decay: float = 0.05
    schedule: Literal["cosine", "plateau", "constant"] = "cosine"
    warmup: float = 0.05
    plateau_patience: int = 10
    alpha_speed: float = 30.0
    encoder_speed: float = 1.0

    def __post_init__(self) -> None:
        require(
            self.lr > 0 and self.weight_decay >= 0 and 0 <= self.warmup < 1,
            f"The optimizer has lr {self.lr}, weight_decay {self.weight_decay} and warmup "
            f"{self.warmup}. Use lr above 0, weight_decay from 0, and warmup from 0 to below 1.",
        )
        for option in ("alpha_speed", "encoder_speed"):
            value = getattr(self, option)
            require(value >= 0, f"{option} is {value}. Use 0 or more.")


def create_optimizer(
    config: OptimizerConfig,
    module: nn.Module,
    fused: bool,
    factors: Mapping[nn.Parameter, float] = MappingProxyType({}),
    optimizer_class: type[torch.optim.AdamW] = torch.optim.AdamW,
) -> torch.optim.AdamW:
    """Create an optimizer for the trainable parameters of `module`; `factors` scale their rates."""
    decays, speeds = (config.weight_decay, 0.0, 0.0, 0.0), (1.0, 1.0, config.alpha_speed, 1.0)
    groups = []
    for parameters, decay, speed in zip(group_parameters(module), decays, speeds, strict=True):
        by_speed = defaultdict(list)
        for parameter in parameters:
            by_speed[speed * factors.get(parameter, 1)].append(parameter)
        groups += [
            {"params": members, "weight_decay": decay, "lr": config.lr * factor, "speed": factor}
            for factor, members in by_speed.items()
        ]
    return optimizer_class(groups, lr=config.lr, fused=fused)


def group_parameters(module: nn.Module) -> list[list[nn.Parameter]]:
    """Return the trainable matrices, vectors, attention alphas and other scalars of `module`."""
    alphas = {layer.alpha for layer in module.modules() if isinstance(layer, Block)}
    trainable = [parameter for parameter in module.parameters() if parameter.requires_grad]
    return [
        [parameter for parameter in trainable if parameter.ndim > 1],
        [parameter for parameter in trainable if parameter.ndim == 1],
        [parameter for parameter in trainable if parameter in alphas],
        [parameter for parameter in trainable if parameter.ndim == 0 and parameter not in alphas],
    ]


def compute_cosine_schedule(step: int, step_count: int, warmup: float) -> float:
    """Return the fraction of the peak learning rate at `step`, with linear warm-up."""
    warmup_steps = max(1.0, warmup * step_count)
    if step < warmup_steps:
        return min(1.0, (step + 1) / warmup_steps)
    progress = min(1.0, (step - warmup_steps) / max(1.0, step_count - warmup_steps))
    return (1 + math.cos(math.pi * progress)) / 2
