"""Decide whether the labels are classes or a measurement."""

from collections.abc import Iterable

import numpy as np
import pandas as pd

from brain_decoding.core.samples import SampleSet
from brain_decoding.core.targets import TargetType, parse_measurements
from brain_decoding.errors import InputError, format_truncated_list, require
from brain_decoding.readers.tables import find_thousands_separator, is_missing

MAX_INTEGER_CLASSES = 10
"""More distinct whole numbers may be ages or scores, unless they look like conditions' codes."""
NUMBER_WITH_UNIT = r"^(-?\d+(?:[.,]\d+)?)\s*([^\W\d_]+|%)$"
EXCEL_DATE = r"\d{4}-\d\d-\d\d 00:00:00"
"""What Excel makes of a number such as 10.5 where the decimal separator is a comma."""


def apply_target_type(samples: SampleSet, target_type: TargetType) -> SampleSet:
    """Return training samples with `is_regression` resolved, and a measurement validated."""
    is_declared = target_type == "regression" or samples.is_regression  # as by NeuroGraph's sets
    if target_type == "classification" or not (is_declared or is_measurement(samples.labels)):
        return samples.with_attributes(is_regression=False)
    samples = normalize_measurements(samples)
    values = parse_measurements(labels := samples.labels)
    is_text, numbers = np.isnan(values) & (labels != ""), np.unique(values[~np.isnan(values)])
    require(
        not is_text.any(),
        f"{samples.source}: the label of {samples.get_name(is_text.argmax())} is "
        f"'{labels[is_text.argmax()]}', which is not a number. Write a plain number or n/a "
        "or, if the labels are classes, set `data.target_type` to classification.",
    )
    require(
        is_declared or (numbers % 1).any(),
        f"{samples.source}: the labels are {len(numbers)} distinct whole numbers "
        f"({format_truncated_list(f'{x:.0f}' for x in numbers)}). Set `data.target_type` to "
        "regression if they are a measurement, or to classification if they are classes.",
    )
    return samples


def normalize_measurements(samples: SampleSet) -> SampleSet:
    """Return a regression's samples, whose numeric labels have decimal points and NA is missing."""
    labels = pd.Series(samples.labels)
    is_number = ~np.isnan(parse_measurements(labels))
    require_decimal_commas(samples, "label", is_number)
    labels = labels.mask(is_number, labels.str.replace(",", ".").str.replace("\u2212", "-"))
    if "label" in samples.metadata:
        samples = samples.with_columns(label=labels.mask(is_missing(labels), "").to_numpy())
    return samples.with_attributes(is_regression=True)


def require_decimal_commas(samples: SampleSet, column: str, is_number: np.ndarray) -> None:
    """Refuse a column whose numbers, at the mask `is_number`, may separate thousands by commas."""
    cells = pd.Series(samples.get_column(column))[is_number]
    if (
        index := find_thousands_separator(cells, pd.Series(parse_measurements(cells), cells.index))
    ) is not None:
        raise InputError(
            f"{samples.source}: the {column} of {samples.get_name(index)} is '{cells[index]}', "
            "whose comma may separate thousands. Write it without one, or with a decimal point."
        )


def is_measurement(labels: Iterable[str]) -> bool:
    """Return whether labels are, or may be, a measurement, even if some are not plain numbers."""
    cells = pd.Series(list(labels), dtype=str)
    cells = cells[~is_missing(cells)]
    parts = cells.str.extract(NUMBER_WITH_UNIT)
    if parts[1].notna().all() and parts[1].nunique() == 1:
        # Few levels with a unit, such as 0back or 0.5Hz, are conditions.
        is_many = parts[0].nunique() > MAX_INTEGER_CLASSES
        return is_many and is_measurement(parts[0])
    values = parse_measurements(cells)
    is_text = np.isnan(values)
    numbers, counts = np.unique(values[~is_text], return_counts=True)
    # A stray "unknown" or ">89" must not turn a measurement into classes.
    if cells[is_text & ~cells.str.fullmatch(EXCEL_DATE)].nunique() >= len(numbers):
        return False
    if (numbers % 1).any():
        return True
    is_consecutive = numbers[0] in (0, 1) and (np.diff(numbers) == 1).all()
    are_codes = is_consecutive and counts.min() >= max(2, counts.max() / 4)
    return len(numbers) > MAX_INTEGER_CLASSES and not are_codes
