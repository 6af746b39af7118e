"""Encode covariate columns as the terms of a linear model."""

from dataclasses import dataclass, field
from typing import Self

import numpy as np
import pandas as pd

from brain_decoding.core.samples import SampleSet
from brain_decoding.core.targets import parse_measurements
from brain_decoding.data.acquisition.variables import is_site_column
from brain_decoding.errors import InputError, format_truncated_list, require
from brain_decoding.readers.manifest import KNOWN_COLUMNS
from brain_decoding.readers.options import split_option_list
from brain_decoding.readers.tables import find_column, is_missing, remove_zero_fraction
from brain_decoding.readers.targets import require_decimal_commas
from brain_decoding.storage.settings import compute_entry_digest

MAX_DEGREE, SAMPLES_PER_DEGREE = 3, 30
"""A straight line would leave a curved effect, such as that of age, in the features."""
MIN_SAMPLES_PER_TERM = 3
IDENTITY_COLUMNS = (*KNOWN_COLUMNS, "family")


@dataclass(frozen=True)
class Covariate:
    """One column: an indicator per category, or powers of a number's z-score.

    Attributes:
        name: The column.
        categories: Its values in training; empty if it is numeric.
        mean: Of its numbers in training.
        scale: Their standard deviation.
        bounds: Their lowest and highest z-score. Beyond those, only the linear term continues.
        degree: The highest power.
        term_means: Each term's mean in training, which is subtracted.
    """

    name: str
    categories: list[str] = field(default_factory=list)
    mean: float = 0.0
    scale: float = 1.0
    bounds: list[float] = field(default_factory=list)
    degree: int = 0
    term_means: list[float] = field(default_factory=list)

    @classmethod
    def fit(cls, name: str, samples: SampleSet, indices: np.ndarray) -> Self:
        """Fit to the samples at `indices`, which must have a value."""
        cells = _get_cells(samples, name)[indices]
        values = parse_measurements(cells)
        is_text = np.isnan(values)
        if is_site_column(name) or len(set(cells[is_text])) >= len(set(values[~is_text])):
            categories, counts = np.unique(cells, return_counts=True)
            return cls(name, categories.tolist(), term_means=(counts / len(cells)).tolist())
        _require_numbers(samples, name, indices)
        if not np.ptp(values):  # no effect can be estimated, so other values count as unseen
            return cls(name, [cells[0].item()], term_means=[1.0])
        mean, scale = float(values.mean()), float(values.std())
        scores = (values - mean) / scale
        degree = int(np.clip(len(values) // SAMPLES_PER_DEGREE, 1, MAX_DEGREE))
        degree = max(1, min(degree, len(set(values)) - 1))
        term_means = [float(np.mean(scores**power)) for power in range(1, degree + 1)]
        bounds = [float(scores.min()), float(scores.max())]
        return cls(name, [], mean, scale, bounds, degree, term_means)

    def encode(self, samples: SampleSet) -> np.ndarray:
        """Return centered terms (samples, terms): NaN without a value, and 0 for a new category."""
        cells = _get_cells(samples, self.name)
        if self.categories:
            indicators = cells[:, None] == np.array(self.categories)
            terms = (indicators - np.array(self.term_means)) * indicators.any(axis=1)[:, None]
            return np.where(cells[:, None] == "", np.nan, terms)
        scores = (parse_measurements(cells) - self.mean) / self.scale
        powers = scores.clip(min(self.bounds), max(self.bounds))[:, None] ** np.arange(
            2, self.degree + 1
        )
        return np.column_stack([scores, powers]) - self.term_means

    def find_unseen(self, samples: SampleSet) -> np.ndarray:
        """Return whether each sample has a category that no training sample had, (samples,)."""
        is_seen = np.isin(_get_cells(samples, self.name), self.categories)
        return ~is_seen & bool(self.categories)

    def require_values(self, samples: SampleSet, indices: np.ndarray) -> None:
        """Refuse the samples at `indices` if any lacks a valid value."""
        _require_cells(samples, self.name, indices)
        if not self.categories:
            _require_numbers(samples, self.name, indices)


def resolve_covariate_names(samples: SampleSet, option: str | None) -> list[str]:
    """Return the columns that `data.adjust_for` names."""
    names = []
    for name in split_option_list(option):
        choices = [column for column in samples.metadata if column not in IDENTITY_COLUMNS]
        column = find_column(samples.metadata[choices], name)
        require(
            column,
            f"`data.adjust_for` includes {name}, which is not a covariate of {samples.source}. "
            + (f"Choose among {format_truncated_list(choices, 12)}, or add" if choices else "Add")
            + " the column to the manifest or through `data.read.participants`. The label's own "
            "column cannot be one.",
        )
        names.append(str(column))
    return list(dict.fromkeys(names))


def compute_covariate_digest(samples: SampleSet, names: list[str]) -> str:
    """Hash these columns, which the samples' fingerprint does not cover."""
    return compute_entry_digest(
        "covariates", [_get_cells(samples, name).tolist() for name in names]
    )


def fit_covariates(samples: SampleSet, option: str | None, indices: np.ndarray) -> list[Covariate]:
    """Fit each column of `data.adjust_for` to the training samples at `indices`."""
    covariates = []
    for name in resolve_covariate_names(samples, option):
        _require_cells(samples, name, indices)
        covariates.append(Covariate.fit(name, samples, indices))
    counts = {each.name: each.degree or len(each.categories) - 1 for each in covariates}
    require(
        MIN_SAMPLES_PER_TERM * sum(counts.values()) <= len(indices),
        f"`data.adjust_for`: {len(indices)} training samples are too few for the terms of "
        f"{format_truncated_list(f'{name} ({count})' for name, count in counts.items())}. Omit a "
        "column, or merge its rare values.",
    )
    return covariates


def _get_cells(samples: SampleSet, name: str) -> np.ndarray:
    cells = pd.Series(samples.get_column(find_column(samples.metadata, name) or name))
    return cells.map(remove_zero_fraction).mask(is_missing(cells), "").to_numpy(str)


def _require_cells(samples: SampleSet, name: str, indices: np.ndarray) -> None:
    lacking = indices[_get_cells(samples, name)[indices] == ""]
    require(
        not len(lacking),
        f"{samples.source}: `data.adjust_for` includes {name}, which is not given for "
        f"{format_truncated_list(map(samples.get_name, lacking), 3)}. Fill in the '{name}' column, "
        "or remove those rows.",
    )


def _require_numbers(samples: SampleSet, name: str, indices: np.ndarray) -> None:
    cells = _get_cells(samples, name)[indices]
    if (is_text := np.isnan(parse_measurements(cells))).any():
        raise InputError(
            f"{samples.source}: the {name} of {samples.get_name(indices[is_text][0])} is "
            f"'{cells[is_text][0]}'. Write a number, as `data.adjust_for` needs one.",
        )
    column = find_column(samples.metadata, name) or name
    require_decimal_commas(samples, column, np.isin(np.arange(len(samples)), indices))
