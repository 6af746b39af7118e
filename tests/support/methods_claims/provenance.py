"""What a report's runs stored."""

import json
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import pandas as pd
import yaml

from brain_decoding.checkpoints.checkpoint import load_checkpoint
from brain_decoding.inference.predictor import Predictor
from support.files import read_table


class StoredRun:
    """One run's split.csv, config.yaml, metrics.json and best checkpoint."""

    def __init__(self, directory):
        self.table = read_table(directory / "split.csv")
        self.config = yaml.safe_load((directory / "config.yaml").read_text())
        self.metrics = json.loads((directory / "metrics.json").read_text())
        self.predictions = read_table(directory / "predictions.csv")
        self.checkpoint = load_checkpoint(Path(self.metrics["checkpoint"]))
        self.predictor = Predictor.from_checkpoint(self.checkpoint)
        self.state, self.network = self.predictor.state, self.predictor.network
        self.training = self.select("train", *(["val"] if self.state.is_refitted else []))

    def select(self, *splits):
        return self.table[self.table["split"].isin(splits)]


@dataclass
class Provenance:
    """What a report's first condition stored, and what the test knows of its input.

    Attributes:
        directory: The report's directory.
        inputs: Facts about the source, such as `frames` per sample and `repetition_time`.
        tuning: For each call of a tuning splitter, its fold count and group count.
    """

    directory: Path
    inputs: dict
    tuning: list

    @cached_property
    def runs_by_condition(self):
        root = self.directory if (self.directory / "logs").exists() else Path()
        rows = self.read("runs").groupby("condition", sort=False)["folder"]
        return {name: [StoredRun(root / path) for path in paths] for name, paths in rows}

    @property
    def runs(self):
        return next(iter(self.runs_by_condition.values()))

    @property
    def config(self):
        return self.runs[0].config

    @property
    def data(self):
        return self.config["data"]

    @property
    def model(self):
        return self.config["model"]["init_args"]

    @property
    def used(self):
        is_used = np.any([run.table["split"] != "unused" for run in self.runs], axis=0)
        return self.runs[0].table[is_used]

    @property
    def tested(self):
        table = pd.concat(run.select("test") for run in self.runs)
        return table[~table.index.duplicated()]

    def read(self, name):
        return pd.read_csv(self.directory / f"tables/{name}.csv")
