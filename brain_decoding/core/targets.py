"""What a model predicts: the mapping between a manifest's labels and a network's outputs."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Self

import numpy as np
import pandas as pd

if TYPE_CHECKING:
    from torch import Tensor

TargetType = Literal["auto", "classification", "regression"]
NO_TARGET = -1
"""The class index of a missing label, or of one that the model does not know."""
INTERVAL_LEVEL = 0.9
"""The nominal coverage of a regression's prediction intervals."""


@dataclass(frozen=True)
class TargetSpec:
    """A classification target.

    Attributes:
        classes: Class names, in the order of the network's outputs.
        primary_metric: The headline score.
        mean_metric: The metric that is the mean of `compute_sample_scores`.
        missing_value: The encoding of a missing or unknown label.
    """

    is_regression: ClassVar[bool] = False
    primary_metric: ClassVar[str] = "accuracy"
    mean_metric: ClassVar[str] = "accuracy"
    missing_value: ClassVar[float] = NO_TARGET

    classes: list[str]

    @classmethod
    def fit(cls, labels: np.ndarray) -> Self:
        """Create the spec of the training samples' text labels, (samples,)."""
        return cls(sorted(set(labels.tolist()) - {""}))

    @property
    def output_names(self) -> list[str]:
        """The name of each of the network's outputs."""
        return self.classes

    @property
    def output_count(self) -> int:
        """Number of network outputs."""
        return len(self.output_names)

    @property
    def output_columns(self) -> list[str]:
        """The name in predictions.csv of each column of `compute_outputs`."""
        return [f"p_{name}" for name in self.classes]

    def encode(self, labels: np.ndarray | pd.Series) -> np.ndarray:
        """Convert text labels (samples,) to class indices, or to `NO_TARGET`."""
        return pd.Index(self.classes).get_indexer(pd.Index(labels)).astype(np.int64)

    def encode_for_training(self, labels: np.ndarray) -> np.ndarray:
        """Convert text labels (samples,) to the targets of a `Batch`."""
        return self.encode(labels)

    def is_known(self, targets: np.ndarray) -> np.ndarray:
        """Return whether each encoded target is not `missing_value`."""
        return targets != NO_TARGET

    def compute_outputs(self, logits: Tensor) -> np.ndarray:
        """Convert a network's logits (samples, outputs) to float64 probabilities."""
        return logits.cpu().double().softmax(dim=1).numpy()

    def compute_sample_scores(self, outputs: np.ndarray, targets: np.ndarray) -> np.ndarray:
        """Return whether each sample's most probable class is its target, (samples,)."""
        return outputs.argmax(axis=1) == targets

    def tabulate_outputs(self, outputs: np.ndarray) -> pd.DataFrame:
        """Return the columns `predicted` and `p_<class>` for outputs (samples, outputs)."""
        table = pd.DataFrame(outputs, columns=self.output_columns)
        table.insert(0, "predicted", np.array(self.classes)[outputs.argmax(axis=1)])
        return table


@dataclass(frozen=True)
class RegressionSpec(TargetSpec):
    """A measurement. The network has one output: the standardised value.

    Attributes:
        mean: Of the training labels.
        scale: Their standard deviation.
        half_width: Of the prediction intervals, in units of `scale`; None without held-out
            residuals.
        link: The inputs and outputs at the knots of a monotone curve that the network's output is
            mapped through; None for the identity.
        width_trend: Two predicted z-scores, and the factors on `half_width` at those, between which
            it is interpolated; None for one width.
    """

    is_regression: ClassVar[bool] = True
    primary_metric: ClassVar[str] = "r"
    mean_metric: ClassVar[str] = "mae"
    missing_value: ClassVar[float] = np.nan

    classes: list[str] = field(default_factory=list)
    mean: float = 0.0
    scale: float = 1.0
    half_width: float | None = None
    link: list[list[float]] | None = None
    width_trend: list[list[float]] | None = None

    @classmethod
    def fit(cls, labels: np.ndarray) -> Self:
        values = parse_measurements(labels)
        return cls(mean=float(np.nanmean(values)), scale=float(np.nanstd(values)))

    @property
    def output_names(self) -> list[str]:
        return ["target"]

    @property
    def output_columns(self) -> list[str]:
        return ["predicted", "predicted_low", "predicted_high"]

    def encode(self, labels: np.ndarray | pd.Series) -> np.ndarray:
        """Convert text labels (samples,) to numbers in their own unit, or to NaN."""
        return parse_measurements(labels)

    def encode_for_training(self, labels: np.ndarray) -> np.ndarray:
        return ((self.encode(labels) - self.mean) / self.scale).astype(np.float32)

    def is_known(self, targets: np.ndarray) -> np.ndarray:
        return ~np.isnan(targets)

    def compute_outputs(self, logits: Tensor) -> np.ndarray:
        """Convert outputs (samples, 1) to `output_columns` in the labels' unit, (samples, 3)."""
        scores, width = logits.cpu().double().numpy(), self.half_width
        scores = np.interp(scores, self.link[0], self.link[1]) if self.link else scores
        factors = (
            np.interp(scores, self.width_trend[0], self.width_trend[1]) if self.width_trend else 1
        )
        widths = factors * (np.nan if width is None else width)
        return self.mean + self.scale * np.hstack([scores, scores - widths, scores + widths])

    def compute_sample_scores(self, outputs: np.ndarray, targets: np.ndarray) -> np.ndarray:
        """Return each sample's absolute error, (samples,)."""
        return abs(outputs[:, 0] - targets)

    def tabulate_outputs(self, outputs: np.ndarray) -> pd.DataFrame:
        """Return `output_columns` for outputs (samples, 3)."""
        return pd.DataFrame(outputs, columns=self.output_columns)


def create_target_spec(attributes: Mapping[str, Any]) -> TargetSpec:
    """Invert `vars` of either kind of spec."""
    return (TargetSpec if attributes["classes"] else RegressionSpec)(**attributes)


def parse_measurements(labels: np.ndarray | pd.Series) -> np.ndarray:
    """Convert text (samples,) with a decimal point or comma to floats; NaN if it is no number."""
    cells = pd.Series(np.asarray(labels, str)).str.replace(",", ".").str.replace("\u2212", "-")
    values = pd.to_numeric(cells, errors="coerce").to_numpy(float)
    return np.where(np.isfinite(values), values, np.nan)
