"""Plan cross-decoding: one condition per value of a column, which is tested on all values."""

import numpy as np

from brain_decoding.config import RunConfig
from brain_decoding.errors import InputError, format_truncated_list, require
from brain_decoding.parsing.diagnostics import get_user_message
from brain_decoding.readers.tables import find_column
from brain_decoding.reports.cross_decoding import CrossDecodingMatrix, score_cell
from brain_decoding.reports.results import ConditionResult
from brain_decoding.splitting.config import parse_selector
from brain_decoding.splitting.runs import get_group_values
from brain_decoding.splitting.selection import select_samples
from brain_decoding.studies.plan import Condition, Planner

MAX_VALUE_COUNT = 20
ROW_FACTOR = "train_on"


class CrossDecodingPlan:
    """The rows of the matrix that can be trained, and why any other cell has no score.

    Args:
        planner: Validates the splits.
        config: The model. Its `train_on` and `test_on` restrict the rows and the columns.
        name: The column's name.
        seeds: As for `Planner.create_condition`.

    Attributes:
        conditions: By the value that they train on.
    """

    def __init__(self, planner: Planner, config: RunConfig, name: str, seeds: range) -> None:
        self._planner, self._config, self._seeds = planner, config, seeds
        samples = planner.get_controlled_samples(config)
        require(
            column := find_column(samples.metadata, name),
            f"--cross_decode is {name}, but {samples.source} has only the columns "
            f"{format_truncated_list(samples.metadata, 12)}. Name one of them.",
        )
        self._column, self._values = str(column), get_group_values(samples, str(column))
        is_labelled = (samples.labels != "") & (self._values != "")
        self._trained_labels, self._tested_labels = (
            _group_labels(samples.labels[mask], self._values[mask])
            for mask in np.array(select_samples(samples, config.data.split)) & is_labelled
        )
        names = sorted({*self._trained_labels, *self._tested_labels})
        require(
            2 <= len(names) <= MAX_VALUE_COUNT and not any("," in v or "=" in v for v in names),
            f"--cross_decode is {name}, which has {len(names)} value(s): "
            f"{format_truncated_list(names)}. Name a column with 2 to {MAX_VALUE_COUNT} values, "
            "without commas or equals signs.",
        )
        self.conditions: dict[str, Condition] = {}
        self._causes: dict[tuple[str, str], str] = {}
        for value in self._trained_labels:
            self._plan_row(value)
        if not self.conditions:
            (row, tested), cause = next(iter(self._causes.items()), (("", ""), ""))
            raise InputError(
                f"--cross_decode {name} gives no cell that can be scored. Training on '{row}' and "
                f"testing on '{tested}': {cause}"
            )

    def score_matrix(self, results: list[ConditionResult]) -> CrossDecodingMatrix:
        """Score every cell from those of `results` that are this plan's."""
        rows = {
            value: next((r for r in results if r.factors == condition.factors), None)
            for value, condition in self.conditions.items()
        }
        cells = {}
        for row in self._trained_labels:
            for tested in self._tested_labels:
                result, cause = rows.get(row), self._causes.get((row, tested))
                if cause or result is None:
                    cells[row, tested] = {"note": cause or "A training run failed."}
                else:
                    cells[row, tested] = score_cell(result, np.flatnonzero(self._values == tested))
        return CrossDecodingMatrix(self._column, cells)

    def _plan_row(self, value: str) -> None:
        for tested in self._tested_labels:
            if cause := self._explain_labels(value, tested):
                self._causes[value, tested] = cause
        columns = [tested for tested in self._tested_labels if (value, tested) not in self._causes]
        # Holding out a value's only run leaves nothing to train on, but only on the diagonal.
        for selected in filter(None, [columns, [v for v in columns if v != value]]):
            try:
                self.conditions[value] = self._create_condition(value, selected)
            except InputError as error:
                self._causes |= {(value, v): str(get_user_message(error)) for v in selected}
            else:
                for tested in selected:
                    self._causes.pop((value, tested), None)
                return

    def _explain_labels(self, value: str, tested_value: str) -> str:
        """Return why the labels allow no score, or ""."""
        trained, tested = self._trained_labels[value], self._tested_labels[tested_value]
        if len(trained) < 2 or len(tested) < 2:
            return (
                f"{self._column} {value if len(trained) < 2 else tested_value} has only one label."
            )
        if self._planner.samples.is_regression or tested <= trained:
            return ""
        return (
            f"{self._column} {value} lacks the class "
            f"{format_truncated_list(sorted(tested - trained), 3)}."
        )

    def _create_condition(self, value: str, tested_values: list[str]) -> Condition:
        changes, split = {}, self._config.data.split
        for option, values in (("train_on", [value]), ("test_on", tested_values)):
            selector = parse_selector(option, getattr(split, option)) | {self._column: values}
            items = (f"{column}={','.join(cells)}" for column, cells in selector.items())
            changes[f"data.split.{option}"] = ",".join(items)
        factors = {ROW_FACTOR: f"{self._column}={value}"}
        return self._planner.create_condition(factors, self._config.override(changes), self._seeds)


def _group_labels(labels: np.ndarray, values: np.ndarray) -> dict[str, set[str]]:
    """Return each value's distinct labels, with session 2 before session 10."""
    names = sorted(
        set(values.tolist()), key=lambda name: name.zfill(20) if name.isdecimal() else name
    )
    return {name: set(labels[values == name].tolist()) for name in names}
