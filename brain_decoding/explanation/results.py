"""The results of explaining one model.

Throughout this package, the axis called `classes` has one row per output. A regression has one.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from brain_decoding.core.predictions import Predictions


class ImportanceMaps(NamedTuple):
    """Importance per class. A class without held-out samples is NaN throughout.

    Attributes:
        regions: A region's own features plus half of each of its connections, (classes, regions).
        connections: Symmetric with a zero diagonal, (classes, regions, regions); (classes, 0, 0)
            if no input of the network holds connections.
        spectrum: (classes, regions, frequencies); the last axis is empty without spectral features.
        activation: The part of `regions` that is due to activation, (classes, regions).
    """

    regions: np.ndarray
    connections: np.ndarray
    spectrum: np.ndarray
    activation: np.ndarray

    def select_regions(self, mask: np.ndarray) -> "ImportanceMaps":
        """Return the maps of the regions that the boolean `mask` (regions,) selects."""
        connections = self.connections
        if connections.size:
            connections = connections[:, mask][:, :, mask]
        return ImportanceMaps(
            self.regions[:, mask], connections, self.spectrum[:, mask], self.activation[:, mask]
        )


@dataclass(frozen=True)
class ActivationMaps:
    """Signed descriptions of the activation inputs, whose first cosine is the window's mean.

    Attributes:
        pattern: The first cosine's covariance with each standardised logit, (classes, regions).
        weights: The mean gradient of the centered logits or of the predicted value, (classes,
            regions, cosines); None unless the network is a `RegionReadout`.
        time_courses: The mean cosines of the regions with a class's highest pattern, in that class
            and in the other classes, (classes, 2, cosines). For a regression, the cosines' slopes
            on the target in the regions with the highest and with the lowest pattern.
        frame_count: Frames per window.
    """

    pattern: np.ndarray
    weights: np.ndarray | None
    time_courses: np.ndarray
    frame_count: int

    @property
    def cosine_count(self) -> int:
        """Activation features per region."""
        return self.time_courses.shape[2]


@dataclass(frozen=True)
class AttentionSummary:
    """A transformer's attention, averaged over heads and windows. Each row of a matrix sums to 1.

    Attributes:
        by_layer: (layers, query regions, key regions).
        by_class: Averaged over layers, (classes, query regions, key regions).
        graph_term: `alpha`, `attention_moved` and `score_share`, each (layers,).
    """

    by_layer: np.ndarray
    by_class: np.ndarray
    graph_term: dict[str, np.ndarray]


@dataclass(frozen=True)
class RemovalResult:
    """Predictions with some regions removed.

    Attributes:
        region_count: Number of removed regions.
        top: Predictions without the most important regions.
        random: Predictions without random regions, one per draw.
    """

    region_count: int
    top: Predictions
    random: list[Predictions]


@dataclass(frozen=True)
class Explanation:
    """The explanation of one model on its held-out samples.

    Attributes:
        predictions: The model's predictions for those samples, which are all labelled.
        maps: The importance.
        half_maps: The importance in each half of the groups; empty if they are too small.
        is_constant: Whether each region is constant or missing in most samples, (regions,).
        connectivity_change: Each class's mean connectivity minus the mean of the classes, or its
            slope per unit of a measurement, with the shape of `maps.connections`.
        uses_gradients: Whether the importance is integrated gradients, and not from patterns.
        pattern: For a linear model or a regression, each connection's correlation with each output.
        spectrum_pattern: For a regression, the same with the shape of `maps.spectrum`.
        frequencies: The frequencies of `maps.spectrum`, in cycles per frame.
        repetition_time: Seconds per frame, if known.
        contributions: What each kind of feature adds to the true class's logit, or to the slope of
            the predicted on the observed value, (classes,).
        attention: For a transformer over regions.
        removals: In ascending order of `region_count`, starting at 0; empty if no other samples
            can rank the regions.
        window_count: Number of windows sampled for gradients, attention and removal.
        integration_error: The fraction of the change in the logits that integrated gradients miss.
        uses_reference: Whether training samples supplied what too few held-out samples cannot.
        activation: If the network reads activation.
        has_branches: Whether nonlinear networks are attached to a linear model.
        adjustment: A clause on `data.adjust_for`, if the model has covariates.
        within_value: The value of `data.split.within` of both the model and the samples, if any.
    """

    predictions: Predictions
    maps: ImportanceMaps
    half_maps: list[ImportanceMaps]
    is_constant: np.ndarray
    connectivity_change: np.ndarray
    uses_gradients: bool
    pattern: np.ndarray | None
    spectrum_pattern: np.ndarray | None
    frequencies: np.ndarray
    repetition_time: float | None
    contributions: dict[str, np.ndarray]
    attention: AttentionSummary | None
    removals: list[RemovalResult]
    window_count: int
    integration_error: float
    uses_reference: bool
    activation: ActivationMaps | None
    has_branches: bool
    adjustment: str | None
    within_value: str | None

    @property
    def output_names(self) -> list[str]:
        """The model's class names, or the name of its measurement."""
        return self.predictions.target_spec.output_names

    @property
    def sample_counts(self) -> np.ndarray:
        """The number of explained samples of each output, (classes,)."""
        return np.bincount(get_output_indices(self.predictions), minlength=len(self.output_names))


def get_output_indices(predictions: Predictions) -> np.ndarray:
    """Return the output that each labelled sample explains: its class's, or the only one."""
    if predictions.target_spec.is_regression:
        return np.zeros(len(predictions), np.int64)
    return predictions.targets


def compute_nanmean(values: ArrayLike) -> np.ndarray:
    """Return `np.nanmean` over the first axis, without its warning for all-NaN slices."""
    values = np.asarray(values)
    with np.errstate(invalid="ignore"):
        return np.nansum(values, 0) / (~np.isnan(values)).sum(0, dtype=values.dtype)
