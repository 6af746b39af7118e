"""Dropout and input noise, with faster random numbers on the CPU."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import numpy as np
import torch
from torch import Tensor, nn

from brain_decoding.errors import require

LEVEL_COUNT = 2**16

_mask_generator: ContextVar[np.random.SFC64 | None] = ContextVar("mask_generator", default=None)


def create_mask_generator() -> np.random.SFC64:
    """Return a new bit generator, seeded from torch's global generator."""
    return np.random.SFC64(int(torch.randint(2**62, ())))


@contextmanager
def use_mask_generator(generator: np.random.SFC64) -> Iterator[None]:
    """Draw the dropout masks of the calling thread from `generator` within this context.

    Threads that share torch's global generator would draw from it in a nondeterministic order.
    """
    token = _mask_generator.set(generator)
    try:
        yield
    finally:
        _mask_generator.reset(token)


class Dropout(nn.Dropout):
    """Dropout that derives four mask values from each 64-bit random number on the CPU.

    torch's CPU dropout draws one number per value on a single thread, which takes a third of a GCN
    training step. The masks here are still determined by torch's seed.

    Args:
        rate: Drop probability in [0, 1). On the CPU it is rounded to a multiple of 1/65,536.
    """

    def __init__(self, rate: float) -> None:
        require(0 <= rate < 1, f"`model.network.dropout` is {rate}. Use a value in [0, 1).")
        super().__init__(rate)

    def forward(self, values: Tensor) -> Tensor:
        if not self.draws_mask(values):
            return super().forward(values)
        keep_mask, scale = self.draw_mask(values)
        return values * keep_mask.mul_(scale)

    def draws_mask(self, values: Tensor) -> bool:
        """Return whether `forward` calls `draw_mask` for `values`."""
        return bool(self.training and self.p and values.is_cpu)

    def draw_mask(self, values: Tensor) -> tuple[Tensor, float]:
        """Return zeros and ones like `values`, and the factor that preserves their mean."""
        levels = _draw_levels(values.numel())
        threshold = min(round(self.p * LEVEL_COUNT), LEVEL_COUNT - 1)
        keep_mask = torch.from_numpy((levels >= threshold).view(np.uint8)).view(values.shape)
        return keep_mask.to(values.dtype), LEVEL_COUNT / (LEVEL_COUNT - threshold)


def add_noise(values: Tensor, std: float) -> Tensor:
    """Add uniform noise, which a layer's sums make Gaussian at a fraction of the cost."""
    if values.is_cpu:
        levels = torch.from_numpy(_draw_levels(values.numel()).view(np.int16)).view(values.shape)
        return torch.add(values, levels, alpha=std * 12**0.5 / LEVEL_COUNT)
    return values + (torch.rand_like(values) - 0.5) * (std * 12**0.5)


def _draw_levels(count: int) -> np.ndarray:
    """Return `count` random values of uint16."""
    generator = _mask_generator.get() or create_mask_generator()
    return generator.random_raw(-(-count // 4)).view(np.uint16)[:count]
