"""A network of raw series is one user file, and works with every command and the Python API."""

import json
import sys
from pathlib import Path

import nibabel
import numpy as np
import pandas as pd
import pytest
from null_cohorts import write_cohort
from sklearn.linear_model import RidgeClassifier
from sklearn.metrics import roc_auc_score
from support.commands import run_command
from support.files import read_manifest_arrays, read_probabilities

from brain_decoding import BrainClassifier
from brain_decoding.data.datamodule import BrainDataModule
from brain_decoding.features.pipeline import FeaturePipeline
from brain_decoding.splitting.config import SplitConfig

NETWORK_SOURCE = """
from dataclasses import dataclass

from torch import nn

from brain_decoding.networks.base import Network


@dataclass(eq=False, repr=False, kw_only=True)
class TemporalNetwork(Network):
    input_names = ("series",)
    width: int = 16

    def __post_init__(self):
        super().__post_init__()
        self.filters = nn.Conv1d(self.regions, self.width, kernel_size=5)
        self.head = nn.Linear(self.width, self.classes)

    def forward(self, series):
        return self.head(self.filters(series.mT).relu().mean(dim=2))
"""
CONFIG = {
    "name": "temporal",
    "seed_everything": 0,
    "data": {"window": 32, "epoch_size": 512},
    "model": {
        "class_path": "Classifier",
        "init_args": {"network": "user_network.TemporalNetwork", "optimizer": {"lr": 0.02}},
    },
    "trainer": {"max_epochs": 5},
}
REGION_COUNT, FRAME_COUNT, SUBJECT_COUNT = 12, 64, 30
PLANTED_REGIONS = {"a": [1, 7], "b": [4, 10], "c": [2, 9]}


@pytest.fixture
def manifest(working_directory, monkeypatch):
    """White noise, plus an oscillation of random phase in the planted regions of each class."""
    Path("user_network.py").write_text(NETWORK_SOURCE)
    monkeypatch.syspath_prepend(working_directory)
    rng, rows = np.random.default_rng(0), []
    for subject in range(SUBJECT_COUNT):
        for label, regions in PLANTED_REGIONS.items():
            series = rng.normal(size=(FRAME_COUNT, REGION_COUNT))
            phases = 2 * np.pi * (np.arange(FRAME_COUNT) / 8 + rng.random())
            series[:, regions] += 2 * np.sin(phases)[:, None]
            rows.append({"path": f"{subject}{label}.npy", "subject": f"s{subject}", "label": label})
            np.save(rows[-1]["path"], series.astype(np.float32))
    pd.DataFrame(rows).to_csv("scans.csv", index=False)
    yield working_directory / "scans.csv"
    sys.modules.pop("user_network", None)


def test_series_network_fits_predicts_and_is_explained_without_connectivity(manifest, monkeypatch):
    for method in ("connectivity", "scatter_matrix", "shrunk_covariances"):
        monkeypatch.setattr(
            FeaturePipeline, f"compute_{method}", lambda *_: pytest.fail("computed connectivity")
        )
    Path("config.yaml").write_text(json.dumps(CONFIG))
    run_command("fit", "--config=config.yaml", "--data.source", manifest)
    assert json.loads(Path("logs/temporal/version_0/metrics.json").read_text())["accuracy"] > 0.9

    checkpoint = "--ckpt_path=checkpoints/temporal"
    outputs = "--output=predictions.csv", "--embeddings=embeddings.npz", "--trace=trace.csv"
    Path("new.csv").write_text("path\n0a.npy\n0b.npy\n0c.npy\n")
    run_command("predict", checkpoint, "--data.source=new.csv", *outputs)
    assert pd.read_csv("predictions.csv")["predicted"].tolist() == ["a", "b", "c"]
    assert np.load("embeddings.npz")["embeddings"].shape == (3, 16)
    trace = pd.read_csv("trace.csv")
    assert (trace["window_stop"] - trace["window_start"] == 32).all()
    assert (trace["predicted"] == trace["path"].str[1]).mean() > 0.9

    labels = np.arange(1, REGION_COUNT + 1, dtype=np.int16).reshape(3, 2, 2)
    affine = nibabel.affines.from_matvec(30 * np.eye(3), [-25, -40, 0])
    nibabel.save(nibabel.Nifti1Image(labels, affine), "atlas.nii")
    run_command("explain", checkpoint, "--output=out", "--atlas=atlas.nii")
    tables = {path.stem: pd.read_csv(path) for path in Path("out/tables").iterdir()}
    assert set(tables) == {"regions", "leading", "feature_kinds", "removal", "stability"}
    assert not [name for table in tables.values() for name in table if "connect" in name]
    assert not list(Path("out/figures").glob("connect*"))
    for label, regions in PLANTED_REGIONS.items():
        assert sorted(tables["regions"][f"importance_{label}"].nlargest(2).index) == regions
    voxels = nibabel.load("out/maps/importance_1_a.nii.gz").get_fdata()
    np.testing.assert_allclose(voxels.ravel(), tables["regions"]["importance_a"], rtol=1e-5)
    assert tables["feature_kinds"]["features"].tolist() == ["series"]
    assert tables["removal"]["difference"].iloc[-1] < 0
    assert (tables["stability"]["regions"] > 0.8).all()
    assert json.loads(Path("out/explanation.json").read_text())["cautions"] == []

    X, y, groups = read_manifest_arrays(manifest)
    loaded = BrainClassifier.load("checkpoints/temporal")
    expected = read_probabilities("predictions.csv")
    np.testing.assert_allclose(loaded.predict_proba(X[:3]), expected, atol=1e-5)
    classifier = BrainClassifier(CONFIG).fit(X[18:], y[18:], groups[18:])
    assert classifier.score(X[:18], y[:18]) > 0.9


def test_band_equalization_reduces_the_run_length_leak_of_pipeline_denoising(tmp_path):
    source = write_cohort(tmp_path / "data", "pipeline_filter", 300)[0].partition("=")[2]
    data = BrainDataModule(source, split=SplitConfig(val=0, test=0.5))
    data.input_names = ("series",)

    def compute_lagged_covariances(split):
        dataset = data.graphs(split)
        series = next(dataset.iter_batches(len(dataset))).inputs["series"]
        return (series[:, 2:].mT @ series[:, :-2]).flatten(1).numpy(), dataset.targets

    def measure_auroc():
        model = RidgeClassifier(1e4, class_weight="balanced")
        model.fit(*compute_lagged_covariances("train"))
        features, targets = compute_lagged_covariances("test")
        return roc_auc_score(targets, model.decision_function(features))

    equalized = measure_auroc()
    del data.state.pipeline.band_powers
    assert equalized < 0.58 < measure_auroc()
