"""Finished runs, read back from their directories and pooled by condition."""

import json
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Self

import numpy as np
import pandas as pd

from brain_decoding.config import RunConfig
from brain_decoding.core.predictions import Predictions
from brain_decoding.core.provenance import DataSource, EvaluationProtocol, Provenance
from brain_decoding.core.samples import SampleSet
from brain_decoding.core.targets import TargetSpec, create_target_spec
from brain_decoding.errors import convert_parse_errors
from brain_decoding.evaluation.bootstrap import Bootstrap
from brain_decoding.evaluation.training_summary import TrainingSummary
from brain_decoding.splitting.groups import compute_group_names, get_within_values
from brain_decoding.storage.schema import load_dataclass, validate_schema
from brain_decoding.storage.tables import read_table

METRICS_SCHEMA = {
    "provenance": dict,
    "training": {"best_epoch": int, "validation_loss": float | None, "hardware": str},
}


@dataclass(frozen=True)
class RunResult:
    """One run's results.

    Attributes:
        log_directory: Its directory under logs/.
        config: Its settings.
        training: Its best checkpoint's epoch, validation loss and hardware.
        splits: Each sample's split, (samples,).
        predictions: Its test predictions. Their labels are the run's, which a control may have
            permuted; their other metadata are the present manifest's.
        within_value: Its samples' value of `data.split.within`, or "" if that is not set.
    """

    log_directory: Path
    config: RunConfig
    training: TrainingSummary
    splits: np.ndarray
    predictions: Predictions
    within_value: str = ""

    @classmethod
    def read(cls, log_directory: Path, config: RunConfig, samples: SampleSet) -> Self:
        """Read and validate the results of a run on `samples`."""
        path = log_directory / "metrics.json"
        remedy = f"Delete {path} and repeat the command, which trains only that run again."
        with convert_parse_errors(path, "metrics file", remedy):
            validate_schema(metrics := json.loads(path.read_bytes()), METRICS_SCHEMA)
            target = metrics.get("target", metrics)
            validate_schema(target, {"classes": [str]})
            spec = create_target_spec(metrics.get("target") or {"classes": target["classes"]})
            training = TrainingSummary.from_dict(metrics["training"])
            provenance = load_dataclass(Provenance, metrics["provenance"])
        with convert_parse_errors(path := log_directory / "split.csv", "split table", remedy):
            splits = _read_rows(path, ["split"], len(samples))["split"].to_numpy(str)
            indices = np.flatnonzero(splits == "test")
        path = log_directory / "predictions.csv"
        with convert_parse_errors(path, "predictions table", remedy):
            table = _read_rows(path, ["label", *spec.output_columns], len(indices))
            outputs = table[spec.output_columns].replace("", "nan").to_numpy(float)
        # A reused run may know the same data by an older name.
        source = replace(provenance.source, name=samples.source.name)
        predictions = Predictions(
            metadata=samples.metadata.iloc[indices].assign(label=table["label"].to_numpy()),
            outputs=outputs,
            targets=spec.encode(table["label"]),
            groups=compute_group_names(samples, provenance.protocol.grouping)[indices],
            target_spec=spec,
            provenance=replace(provenance, source=source, training_source=source),
            notes=table.reindex(columns=["prediction_note"], fill_value="").to_numpy(str)[:, 0],
            is_seen=np.zeros(len(indices), bool),
        )
        within = provenance.protocol.within
        value = str(get_within_values(samples, within)[indices[0]]) if within else ""
        return cls(log_directory, config, training, splits, predictions, value)

    @property
    def seed(self) -> int:
        """The training seed."""
        return self.config.seed_everything

    @property
    def fold(self) -> str | int | None:
        """The held-out fold, if any."""
        return self.config.data.split.fold

    @property
    def is_training_sample(self) -> np.ndarray:
        """Whether each sample's label trained the model, (samples,)."""
        return np.isin(self.splits, ["train", "val"] if self.training.is_refitted else ["train"])

    @property
    def held_out_order(self) -> str:
        """The held-out set of block orders, or ""."""
        set_id = self.config.data.split.held_out_order
        return "" if set_id is None else str(set_id)


@dataclass(frozen=True)
class ConditionResult:
    """One condition's runs: every fold of every seed, and of every value of `data.split.within`.

    Attributes:
        factors: The condition, as a level of each factor.
        runs: Its runs.
    """

    factors: dict[str, str]
    runs: list[RunResult]

    @property
    def name(self) -> str:
        """The factors' levels as one label."""
        return format_factors(self.factors)

    @property
    def figure_label(self) -> str:
        """`name` for a figure: marked if simulated, and without a path's directories."""
        levels = {
            key: Path(level).name if _is_path(level) else level
            for key, level in self.factors.items()
        }
        return format_factors(levels) + (" (simulated)" if self.source.is_simulated else "")

    @property
    def target_name(self) -> str:
        """The name of the label's column."""
        return self.config.data.read.label or "label"

    @cached_property
    def config(self) -> RunConfig:
        """The first run's settings, for the samples of all runs; they differ in seed and fold."""
        config = self.runs[0].config
        return (
            config.override({"data.split.within_value": None})
            if self.has_several_values
            else config
        )

    @cached_property
    def by_within_value(self) -> dict[str, Self]:
        """The runs of each value of `data.split.within`; all under "" if that is not set."""
        runs: dict[str, list[RunResult]] = {}
        for run in self.runs:
            runs.setdefault(run.within_value, []).append(run)
        return {value: replace(self, runs=members) for value, members in runs.items()}

    @property
    def has_several_values(self) -> bool:
        """Whether it has models of several values of `data.split.within`."""
        return len(self.by_within_value) > 1

    @property
    def pools_subject_models(self) -> bool:
        """Whether it pools within-subject models, so that subjects are resampled, not runs."""
        return self.has_several_values and self.protocol.divides_subjects

    @property
    def target_spec(self) -> TargetSpec:
        """The first run's target."""
        return self.runs[0].predictions.target_spec

    @property
    def is_regression(self) -> bool:
        """Whether the target is a measurement."""
        return self.target_spec.is_regression

    @property
    def classes(self) -> list[str]:
        """The class names of all runs; empty for a regression."""
        return self.predictions[0].target_spec.classes

    @property
    def chance(self) -> float:
        """The primary metric of guessing."""
        return 0 if self.is_regression else 1 / len(self.classes)

    @property
    def group_unit(self) -> str:
        """The noun for a group, such as "subject" or "family group"; "sample" without ids."""
        if (unit := self.protocol.grouping.unit) != "subject":
            return unit
        return "subject" if any(self.runs[0].predictions.metadata.get("subject", ())) else "sample"

    @property
    def split_unit(self) -> str:
        """The noun for what no split or tuning fold divides."""
        return self.group_unit if self.protocol.split_by == "subject" else "sample"

    @cached_property
    def bootstrap(self) -> Bootstrap:
        """The metrics of `predictions` under resampled groups and seeds."""
        return Bootstrap(self.predictions)

    @property
    def source(self) -> DataSource:
        """The data, with any control."""
        return self.runs[0].predictions.provenance.source

    @property
    def protocol(self) -> EvaluationProtocol:
        """The runs' protocol, with the window that each fold chose."""
        protocols = [run.predictions.provenance.protocol for run in self.runs]
        return replace(protocols[0], windows=sorted({w for p in protocols for w in p.windows}))

    @property
    def seeds(self) -> list[int]:
        """The training seeds, in ascending order."""
        return sorted({run.seed for run in self.runs})

    @cached_property
    def predictions(self) -> list[Predictions]:
        """For each of `seeds`, its folds' predictions together, in the manifest's order."""
        source, pooled = self.source, []
        provenance = Provenance(source, source, self.protocol, "held-out folds")
        for seed in self.seeds:
            runs = [run for run in self.runs if run.seed == seed]
            joined = Predictions.concatenate([run.predictions for run in runs])
            if self.pools_subject_models:  # one subject's runs are not independent
                values = [run.within_value for run in runs for _ in range(len(run.predictions))]
                joined = replace(joined, groups=np.array(values))
            pooled.append(
                replace(joined.select(joined.sample_indices.argsort()), provenance=provenance)
            )
        return pooled


def describe_resampling_units(results: list[ConditionResult]) -> str:
    """Return what the conditions' bootstraps resample, such as "subjects" or "family groups"."""
    units = (r.protocol.within if r.pools_subject_models else r.group_unit for r in results)
    return " or ".join(dict.fromkeys(f"{unit}s" for unit in units))


def format_factors(factors: dict[str, str]) -> str:
    """Label a condition: a variant by its name, and an option's value with the option's name."""
    return ", ".join(
        level if key == "model" else f"{key} {level}" for key, level in factors.items()
    )


def _is_path(level: str) -> bool:
    """Return whether a factor's level is an existing path; a variant may be named "go/no-go"."""
    with suppress(OSError):  # a long level is not a valid file name
        return "/" in level and Path(level).exists()
    return False


def _read_rows(path: Path, columns: list[str], row_count: int) -> pd.DataFrame:
    """Read a table, and raise `ValueError` unless it has `columns` and `row_count` rows."""
    table = read_table(path)
    if missing := [name for name in columns if name not in table]:
        raise ValueError(f"the column '{missing[0]}' is missing")
    if len(table) != row_count:
        raise ValueError(f"found {len(table)} rows, expected {row_count}")
    return table
