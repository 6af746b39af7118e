"""Classifiers that users write, as docs/extending.md describes, through every command."""

import json
import sys
from pathlib import Path

import pytest
from support.commands import run_command
from support.files import read_table, write_dataset

from brain_decoding import BrainClassifier

SOURCE = """
import torch

from brain_decoding.modules.classifier import Classifier
from brain_decoding.modules.solved import SolvedClassifier
from brain_decoding.networks.base import Network


class NearestCentroid(SolvedClassifier):
    def solve(self, dataset, groups, batch_size):
        batch = next(dataset.iter_batches(len(dataset)))
        nodes, classes = batch.inputs["nodes"].flatten(1), range(self.network.classes)
        means = torch.stack([nodes[batch.targets == index].mean(0) for index in classes])
        self.network.head.load_state_dict({"weight": means, "bias": -means.square().sum(1) / 2})


class FixedSettings(Classifier):
    def __init__(self, network: Network, penalties: float = 0.1):
        super().__init__(network, label_smoothing=penalties)
"""


@pytest.fixture
def manifest(working_directory, monkeypatch):
    Path("user_classifiers.py").write_text(SOURCE)
    monkeypatch.syspath_prepend(working_directory)
    yield write_dataset(working_directory / "data")
    sys.modules.pop("user_classifiers", None)


def build_options(class_name):
    model = f"--model=user_classifiers.{class_name}", "--model.network=RegionReadout"
    return "--name=user", *model, "--trainer.max_epochs=2"


@pytest.mark.parametrize("class_name", ["NearestCentroid", "FixedSettings"])
def test_report_names_user_classifier(manifest, class_name):
    run_command("fit", *build_options(class_name), "--data.source", manifest)
    report = Path("logs/user/version_0/report.html").read_text(encoding="utf-8")
    assert f"with the classifier user_classifiers.{class_name}" in report
    assert "ridge" not in report


def test_solved_classifier_decodes_and_final_model_trains_on_all_samples(manifest):
    options = *build_options("NearestCentroid"), "--data.source", manifest
    run_command("fit", *options)
    assert json.loads(Path("logs/user/version_0/metrics.json").read_bytes())["accuracy"] > 0.8
    run_command("explain", "--ckpt_path=checkpoints/user", "--output=explained")
    assert len(read_table("explained/tables/regions.csv")) >= 8
    run_command("fit", *options, "--data.split.test=0")
    assert set(read_table("logs/user/version_1/split.csv")["split"]) == {"train"}
    assert len(BrainClassifier.load("checkpoints/user").classes_) == 3
