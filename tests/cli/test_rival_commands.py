"""The configs `residual_gnn`, `bnt` and `bolt` behind the commands, on simulated data."""

import html
import json
import sys
from pathlib import Path

import numpy as np
import pytest
from null_cohorts import write_cohort
from support.commands import (
    SHORT_RUN_OPTIONS,
    assert_same_run,
    predict_probabilities,
    run_command,
    run_until_killed,
)
from support.files import read_table, write_dataset, write_neurograph

from brain_decoding import BrainClassifier

LOGS = Path("logs/run/version_0")
SIZE_OPTIONS = {
    "residual_gnn": [],
    "bnt": ["--model.network.feed_forward=32"],
    "bolt": ["--model.network.heads=2", "--model.network.depth=2"],
}
METHODS_PHRASES = {
    "residual_gnn": [
        "Edges were the strongest 5% of all connections (unweighted;",
        "residual GNN (Said et al. 2023): 3 kipf convolutions of width 32",
    ],
    "bnt": ["Brain Network Transformer (Kan et al. 2022; 2 layers, 4 heads", "and mixup"],
    "bolt": [
        "The network received the regions' time series.",
        "BolT (Bedel et al. 2023; 2 layers, 2 heads",
        "a cross-window loss of weight 1",
    ],
}


def get_fit_command(config, *options):
    return "fit", f"--config={config}", *SHORT_RUN_OPTIONS, *SIZE_OPTIONS[config], *options


def read_metrics():
    return json.loads((LOGS / "metrics.json").read_text())


@pytest.mark.parametrize("config", SIZE_OPTIONS)
def test_rival_learns_and_its_checkpoint_is_scored_and_explained(working_directory, config):
    manifest = write_dataset(working_directory / "data", subjects=20, signal=3.0)
    options = "--trainer.max_epochs=6", "--data.epoch_size=256", "--model.optimizer.lr=0.003"
    run_command(*get_fit_command(config, "--name=run", "--data.source", manifest, *options))
    assert read_metrics()["accuracy"] >= 0.75
    report = html.unescape((LOGS / "report.html").read_text())
    assert [phrase for phrase in METHODS_PHRASES[config] if phrase not in report] == []

    run_command("test", "--ckpt_path=checkpoints/run", "--output=retested.csv")
    assert Path("retested.csv").read_text() == (LOGS / "predictions.csv").read_text()
    np.testing.assert_allclose(predict_probabilities("checkpoints/run", manifest).sum(axis=1), 1)
    run_command("explain", "--ckpt_path=checkpoints/run", "--output=explained")
    assert Path("explained/report.html").is_file()


@pytest.mark.skipif(sys.platform == "win32", reason="needs signals and fork")
@pytest.mark.parametrize("config", SIZE_OPTIONS)
def test_resume_after_sigkill_is_bitwise_identical(manifest, config):
    command = get_fit_command(config, "--data.source", manifest)
    run_command(*command, "--name=reference")
    fault = {"method": "SIGKILL", "stage": "supervised", "epoch": 1}
    assert run_until_killed(*command, "--name=resumed", **fault) == -9
    run_command("fit", "--name=resumed", "--ckpt_path=last")
    assert_same_run(*(Path("checkpoints", name, "version_0") for name in ("reference", "resumed")))


@pytest.mark.parametrize("config", ["residual_gnn", "bnt"])
def test_graph_rival_trains_on_supplied_matrices(working_directory, config):
    write_neurograph("HCPTask.pt", list(range(7)) * 10)
    run_command(*get_fit_command(config, "--name=run", "--data.source=HCPTask.pt"))
    assert read_metrics()["protocol"] == "unseen subjects; supplied matrices"


def test_bolt_refuses_supplied_matrices(working_directory, get_error_message):
    write_neurograph("HCPTask.pt", list(range(7)) * 10)
    message = get_error_message(*get_fit_command("bolt", "--data.source=HCPTask.pt"))
    assert "Supply series" in message


def test_residual_gnn_refuses_batches_of_one(manifest, get_error_message):
    command = get_fit_command("residual_gnn", "--data.source", manifest, "--data.batch_size=1")
    assert "--data.batch_size above 1" in get_error_message(*command)


def test_study_scores_every_rival_on_the_same_samples(manifest):
    variants = {name: list(get_fit_command(name)[1:]) for name in SIZE_OPTIONS}
    Path("rivals.yaml").write_text(json.dumps({"study": {"variants": variants, "seeds": 1}}))
    options = "--data.split.folds=2", "--study.workers=1", "--output=out"
    run_command("study", "--config=rivals.yaml", "--data.source", manifest, *options)
    assert read_table("out/tables/runs.csv")["scans"].tolist() == ["15"] * 6


@pytest.mark.parametrize("config", SIZE_OPTIONS)
def test_estimator_fits_scans_shorter_than_bolts_window(config):
    scans, labels = np.random.default_rng(0).normal(size=(20, 14, 5)), np.arange(20) % 2
    model = BrainClassifier(config, {"trainer.max_epochs": 1, "data.epoch_size": 32})
    probabilities = model.fit(scans, labels, np.arange(20) // 2).predict_proba(scans[:3])
    np.testing.assert_allclose(probabilities.sum(axis=1), 1, rtol=1e-6)


@pytest.mark.parametrize(
    ("config", "cohort"),
    [("residual_gnn", "matrices"), ("bnt", "missing_region"), ("bolt", "repetition_time")],
)
def test_null_cohort_scores_at_chance(working_directory, config, cohort):
    source = write_cohort(Path("data"), cohort, 160, region_count=12)
    options = "--data.split.test=0.6", "--data.split.val=0.05", "--data.epoch_size=256"
    run_command(*get_fit_command(config, "--name=run", *source, *options))
    assert abs(read_metrics()["auroc"] - 0.5) < 0.16  # 2.7 standard errors for 96 test subjects
