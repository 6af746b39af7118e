"""The `data` options."""

from dataclasses import dataclass
from typing import Literal

from brain_decoding.core.samples import MIN_FRAMES
from brain_decoding.data.controls import ControlConfig
from brain_decoding.errors import require
from brain_decoding.features.config import FeatureConfig
from brain_decoding.readers.sources import SourceConfig
from brain_decoding.splitting.config import SplitConfig


@dataclass(frozen=True)
class DataConfig(SourceConfig):
    """The source, its split, its windows and their features.

    Args:
        control: A negative control, which shows what a model scores without signal.
        split: How samples are split.
        features: How a window becomes a network's inputs.
        window: Frames per window. `auto`: two thirds of the shortest class's training samples.
            `longest`: their full length, unless run length differs by class. Both at most 1,200.
            `response`: 16 s, or 16 frames if the repetition time is unknown, within the samples.
            `whole`: whole runs, as in the papers, which lets run length reveal the label.
        window_step: Maximum stride between evaluation windows, as a fraction of the window.
        cached_windows: Training windows per sample when statistics or embeddings are cached.
        batch_size: Windows per batch on each device.
        epoch_size: Minimum windows per epoch; samples of a small data set give several each.
        allow_confounds: Acquisition variables that may predict the label, and are then neither
            corrected nor refused. Separate with commas any of repetition_time, censoring,
            missing_regions, run_start, block_order, block_timing, denoising, and columns
            such as site.
        adjust_for: Columns, such as age,site, whose effects are removed from the features with
            coefficients from the training samples. Sites' variances are equalised too. New samples
            then need these columns.
        refit: Train on the validation samples too, whose scores are then out-of-fold ones. It needs
            a `RidgeClassifier`, and does not apply to the papers' protocols or to fewer labels.
    """

    control: ControlConfig = ControlConfig()
    split: SplitConfig = SplitConfig()
    features: FeatureConfig = FeatureConfig()
    window: int | Literal["auto", "longest", "response", "whole"] = "auto"
    window_step: float = 0.25
    cached_windows: int = 8
    batch_size: int = 32
    epoch_size: int = 0
    allow_confounds: str | None = None
    refit: bool = False
    adjust_for: str | None = None

    def __post_init__(self) -> None:
        for option in ("window_step", "cached_windows", "batch_size"):
            value = getattr(self, option)
            require(value > 0, f"`data.{option}` is {value}. Use a number above 0.")
        require(
            isinstance(self.window, str) or self.window >= MIN_FRAMES,
            f"`data.window` is {self.window}. Use auto, or at least {MIN_FRAMES} frames.",
        )

    @property
    def trains_on_validation(self) -> bool:
        """Whether `refit` applies: not if the split prescribes how many samples have labels."""
        split = self.split
        is_prescribed = split.by != "subject" or split.val_from_fold or split.label_share < 1
        return self.refit and not is_prescribed

    @property
    def corrects_run_length(self) -> bool:
        """Whether run length is hidden from the model; the papers' protocols leave it visible."""
        is_published_protocol = self.window == "whole" or self.split.by == "benchmark"
        return self.features.length_blind and not is_published_protocol
