"""Average the explanations of cross-validation folds, and measure their stability."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from brain_decoding.core.predictions import Predictions
from brain_decoding.explanation.results import (
    ActivationMaps,
    Explanation,
    ImportanceMaps,
    get_output_indices,
)


@dataclass(frozen=True)
class PooledExplanation:
    """Explanations of models with the same regions. Arrays have a row for each of `output_names`.

    Attributes:
        folds: One explanation per fold, or that of a single model.
    """

    folds: list[Explanation]

    @property
    def is_cross_validated(self) -> bool:
        """Whether there are several models."""
        return len(self.folds) > 1

    @property
    def uses_reference(self) -> bool:
        """Whether any fold's `Explanation.uses_reference`."""
        return any(fold.uses_reference for fold in self.folds)

    @property
    def has_branches(self) -> bool:
        """Whether any fold's `Explanation.has_branches`."""
        return any(fold.has_branches for fold in self.folds)

    @cached_property
    def by_within(self) -> dict[str, "PooledExplanation"]:
        """The folds of each value of `data.split.within`; empty unless several are comparable."""
        parts = {
            value: PooledExplanation([fold for fold in self.folds if fold.within_value == value])
            for value in dict.fromkeys(fold.within_value for fold in self.folds)
            if value
        }
        are_comparable = (
            p.is_cross_validated and p.output_names == self.output_names for p in parts.values()
        )
        return parts if len(parts) > 1 and all(are_comparable) else {}

    @cached_property
    def predictions(self) -> Predictions:
        """All folds' predictions."""
        return Predictions.concatenate([fold.predictions for fold in self.folds])

    @property
    def is_regression(self) -> bool:
        """Whether the models predict a measurement."""
        return self.folds[0].predictions.target_spec.is_regression

    @cached_property
    def output_names(self) -> list[str]:
        """The classes that have held-out samples, or the name of the measurement."""
        names = self.predictions.target_spec.output_names
        return [names[index] for index in np.unique(get_output_indices(self.predictions))]

    @property
    def frequencies(self) -> np.ndarray:
        """The first model's frequencies, in `frequency_unit`."""
        return self.folds[0].frequencies / (self.folds[0].repetition_time or 1)

    @property
    def frequency_unit(self) -> str:
        """Hz if the repetition time is known."""
        return "Hz" if self.folds[0].repetition_time else "cycles per frame"

    @cached_property
    def replicates(self) -> list[ImportanceMaps]:
        """Maps from disjoint samples: one per fold or, for a single model, one per half."""
        if self.is_cross_validated:
            return [self._align_maps(fold, fold.maps) for fold in self.folds]
        return [self._align_maps(self.folds[0], maps) for maps in self.folds[0].half_maps]

    @cached_property
    def maps(self) -> ImportanceMaps:
        """The importance, averaged over folds."""
        if not self.is_cross_validated:
            return self._align_maps(self.folds[0], self.folds[0].maps)
        return ImportanceMaps(*map(self._average_aligned, zip(*self.replicates, strict=True)))

    @property
    def has_connections(self) -> bool:
        """Whether any connection has non-zero importance."""
        return bool(self.maps.connections.any())

    @property
    def has_only_activation(self) -> bool:
        """Whether all importance is due to activation."""
        return bool(self.activation) and np.allclose(self.maps.activation, self.maps.regions)

    @cached_property
    def connectivity_change(self) -> np.ndarray:
        """`Explanation.connectivity_change`, averaged over folds."""
        return self.average_folds([fold.connectivity_change for fold in self.folds])

    @cached_property
    def pattern(self) -> np.ndarray | None:
        """`Explanation.pattern`, averaged over folds."""
        patterns = [fold.pattern for fold in self.folds]
        return None if patterns[0] is None else self.average_folds(patterns)

    @cached_property
    def spectrum_pattern(self) -> np.ndarray | None:
        """`Explanation.spectrum_pattern`, averaged over folds."""
        patterns = [
            self._align_frequencies(fold, fold.spectrum_pattern)
            for fold in self.folds
            if fold.spectrum_pattern is not None
        ]
        return self.average_folds(patterns) if patterns else None

    @property
    def connection_directions(self) -> np.ndarray:
        """Positive where a connection is higher in a class, or with a higher predicted value."""
        pattern = self.pattern if self.is_regression else None
        return self.connectivity_change if pattern is None else pattern

    @cached_property
    def activation(self) -> ActivationMaps | None:
        """`Explanation.activation`, averaged over folds; None unless every fold has it."""
        maps = [fold.activation for fold in self.folds if fold.activation]
        if len(maps) < len(self.folds):
            return None
        count = min(item.cosine_count for item in maps)  # it depends on each fold's window
        weights = [item.weights[..., :count] for item in maps if item.weights is not None]
        courses = [item.time_courses[..., :count] for item in maps]
        # Unlike the maps, a time course can be undefined for a class that the fold has.
        coverage = self.average_folds([np.isfinite(item).astype(np.float32) for item in courses])
        return ActivationMaps(
            self.average_folds([item.pattern for item in maps]),
            self.average_folds(weights) if weights else None,
            self.average_folds(courses) / np.where(coverage > 0, coverage, np.nan),
            maps[0].frame_count,
        )

    def average_folds(self, arrays: list) -> np.ndarray:
        """Average one array per fold, each with a row for every class of that fold's model."""
        return self._average_aligned(list(map(self._align_classes, self.folds, arrays)))

    def compute_stability(
        self,
        get_values: Callable[[ImportanceMaps], np.ndarray],
        replicates: list[ImportanceMaps] | None = None,
    ) -> np.ndarray:
        """Return the mean Pearson correlation over all pairs of replicates, (classes,).

        Args:
            get_values: Extracts the values to correlate, (classes, entries).
            replicates: None selects `self.replicates`.
        """
        # Constant regions are 0 in every replicate, which would inflate the correlation.
        is_varying = ~np.any([fold.is_constant for fold in self.folds], axis=0)
        sums, counts = 0.0, np.zeros(len(self.output_names))
        for maps in replicates or self.replicates:
            values = get_values(maps.select_regions(is_varying)).astype(float)
            values -= values.mean(axis=1, keepdims=True)
            norms = np.linalg.norm(values, axis=1, keepdims=True)
            sums += np.divide(values, norms, out=np.zeros_like(values), where=norms > 0)
            counts += norms[:, 0] > 0
        # The squared sum of unit vectors has each pair's product twice, and needs no loop of pairs.
        pair_counts = np.where(counts > 1, counts * (counts - 1), np.nan)
        return (np.square(sums).sum(axis=1) - counts) / pair_counts

    def _average_aligned(self, arrays: Sequence[np.ndarray]) -> np.ndarray:
        """Weight each fold by its samples of each class, so that a small fold adds little noise."""
        counts = np.nan_to_num([self._align_classes(f, f.sample_counts) for f in self.folds])
        weights = (counts / counts.sum(axis=0)).astype(np.float32)
        total = np.zeros_like(arrays[0])
        for values, class_weights in zip(arrays, weights, strict=True):
            total += (np.nan_to_num(values).T * class_weights).T
        return total

    def _align_classes(self, fold: Explanation, values: np.ndarray) -> np.ndarray:
        if fold.output_names == self.output_names:
            return values
        rows = dict(zip(fold.output_names, values, strict=True))
        return np.stack([rows.get(name, np.nan * values[0]) for name in self.output_names])

    def _align_frequencies(self, fold: Explanation, spectrum: np.ndarray) -> np.ndarray:
        """Interpolate to the first fold's frequencies, as each fold selects its own window."""
        expected, actual = self.folds[0].frequencies, fold.frequencies
        if not len(expected) or np.array_equal(expected, actual):
            return spectrum
        interpolation = [np.interp(expected, actual, row) for row in np.eye(len(actual))]
        return spectrum @ np.array(interpolation, np.float32)

    def _align_maps(self, fold: Explanation, maps: ImportanceMaps) -> ImportanceMaps:
        maps = maps._replace(spectrum=self._align_frequencies(fold, maps.spectrum))
        return ImportanceMaps(*(self._align_classes(fold, values) for values in maps))
