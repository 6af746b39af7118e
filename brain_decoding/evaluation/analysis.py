"""The analyses that depend on the samples and the split, but on no model."""

from dataclasses import dataclass
from typing import Self

from brain_decoding.core.samples import SampleSet
from brain_decoding.evaluation.block_order import TaskDesign, analyze_block_orders
from brain_decoding.evaluation.confounds import ConfoundResult, analyze_confounds
from brain_decoding.splitting.config import SplitConfig
from brain_decoding.splitting.selection import exclude_unselected


@dataclass(frozen=True)
class ConfoundAnalysis:
    """Which variables other than brain activity predict the label.

    Attributes:
        confounds: The result of each acquisition variable and covariate.
        designs: Each task's block orders.
    """

    confounds: list[ConfoundResult]
    designs: list[TaskDesign]

    @classmethod
    def compute(cls, samples: SampleSet, split: SplitConfig) -> Self:
        """Analyse the samples that `split` selects for training or testing."""
        samples = exclude_unselected(samples, split)
        return cls(analyze_confounds(samples, split), analyze_block_orders(samples, split))
