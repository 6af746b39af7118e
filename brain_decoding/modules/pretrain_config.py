"""The `pretrain` options. They are apart from the pretext tasks, which import Lightning."""

from dataclasses import dataclass
from typing import Literal

from brain_decoding.errors import require
from brain_decoding.modules.optimizers import OptimizerConfig


@dataclass(frozen=True)
class PretrainConfig:
    """The self-supervised stage before supervised training.

    Args:
        pretext: `connectivity` predicts G at sampled region pairs, as in the thesis. `masked`
            predicts the latents of masked regions. `series`, for a SeriesTransformer, predicts
            those of synchronous runs from a masked window. null: no pretraining.
        max_epochs: Maximum epochs of pretraining.
        optimizer: The optimizer and its schedule.
        pairs: Region pairs sampled from each graph, for `connectivity`.
        hidden_share: Fraction of the regions, and for `series` also of the time, that is masked.
        momentum: Decay of the moving average that is the target encoder.
        encoder_from: Start from this run's or checkpoint's encoder, and do not pretrain.
        encoder_regions: The regions of `encoder_from`, for transfer to another atlas: a label image
            or a table of x, y and z in MNI space. null: that run's `data.read.atlas`.
        regions: This run's regions, likewise. null: `data.read.atlas`.
        encoder_axes: The orientation of the table `encoder_regions`. null: inferred.
        axes: The orientation of the table `regions`. null: inferred.
        shared_subject_ids: Whether an id that occurs both here and in the data of `encoder_from` is
            one person. null: unless the data sets appear unrelated and the ids are serial numbers.
    """

    pretext: Literal["connectivity", "masked", "series"] | None = None
    max_epochs: int = 10
    optimizer: OptimizerConfig = OptimizerConfig()
    pairs: int = 256
    hidden_share: float = 0.3
    momentum: float = 0.99
    encoder_from: str | None = None
    encoder_regions: str | None = None
    regions: str | None = None
    encoder_axes: Literal["RAS", "LPS"] | None = None
    axes: Literal["RAS", "LPS"] | None = None
    shared_subject_ids: bool | None = None

    def __post_init__(self) -> None:
        require(self.max_epochs >= 0, f"`pretrain.max_epochs` is {self.max_epochs}. Use 0 or more.")
        require(self.pairs >= 1, f"`pretrain.pairs` is {self.pairs}. Use 1 or more.")
        for option in ("hidden_share", "momentum"):
            value = getattr(self, option)
            require(0 < value < 1, f"`pretrain.{option}` is {value}. Use a value between 0 and 1.")

    @property
    def is_enabled(self) -> bool:
        """Whether the run has a pretraining stage."""
        return bool(self.pretext and self.max_epochs and not self.encoder_from)

    @property
    def has_pretrained_encoder(self) -> bool:
        """Whether supervised training starts from this run's or another's pretrained encoder."""
        return self.is_enabled or bool(self.encoder_from)
