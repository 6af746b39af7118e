"""Cohorts whose classes differ only in their acquisition score at chance. All are simulated."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from null_cohorts import COHORTS, Subject, write_cohort
from sklearn.metrics import roc_auc_score
from support.commands import predict_probabilities, run_command
from support.files import read_probabilities

from brain_decoding import BrainClassifier, BrainDataModule
from brain_decoding.data.acquisition import run_length
from brain_decoding.features.config import FeatureConfig
from brain_decoding.modules import factored_training
from brain_decoding.splitting.config import SplitConfig

RESULTS = Path("logs/run/version_0")
SMALL_NETWORK_OPTIONS = {
    "transformer": ["--model.network.width=16", "--model.network.depth=1"],
    "gcn": ["--model.network.width=16", "--data.cached_windows=2"],
}


def measure_auroc(name, config="recommended", *options, subject_count=160, effect=0):
    source = write_cohort(Path("data"), name, subject_count, region_count=12, effect=effect)
    split = "--data.split.test=0.6", "--data.split.val=0.05"
    run_command("fit", f"--config={config}", "--name=run", *source, *split, *options)
    return json.loads((RESULTS / "metrics.json").read_text())["auroc"]


def assert_at_chance(auroc):
    assert abs(auroc - 0.5) < 0.16  # 2.7 standard errors for 96 test subjects


@pytest.mark.parametrize("name", COHORTS)
def test_null_cohort_scores_at_chance(working_directory, name):
    assert_at_chance(measure_auroc(name))


@pytest.mark.parametrize("name", ["pipeline_denoising", "block_order"])
def test_activation_of_short_windows_scores_at_chance(working_directory, monkeypatch, name):
    monkeypatch.setattr(factored_training, "MIN_STEP_COUNT", 0)
    monkeypatch.setattr(factored_training, "EPOCH_COUNT", 15)
    activation_only = "--data.features.rows=false", "--data.features.spectrum=false"
    assert_at_chance(measure_auroc(name, "recommended", "--data.window=20", *activation_only))


@pytest.mark.parametrize("name", ["trimmed_runs", "censoring", "matrices", "block_order", "sites"])
def test_planted_effect_is_found_beside_the_confound(working_directory, name):
    assert measure_auroc(name, subject_count=100, effect=1.5) > 0.85


@pytest.mark.parametrize(
    ("name", "opt_in"),
    [
        ("trimmed_runs", "--data.features.length_blind=false"),
        ("matrices", "--data.window=whole"),
        ("sites", "--data.allow_confounds=site"),
        ("missing_region", "--data.allow_confounds=missing_regions,censoring"),
        ("block_order", "--data.allow_confounds=run_start"),
    ],
)
def test_allowed_confound_predicts_the_label(working_directory, name, opt_in):
    assert measure_auroc(name, "recommended", opt_in, subject_count=100) > 0.7


@pytest.mark.parametrize(
    ("config", "name"),
    [("linear", "repetition_time"), ("transformer", "missing_region"), ("gcn", "repetition_time")],
)
def test_other_models_score_at_chance(working_directory, config, name):
    options = [] if config == "linear" else ["--trainer.max_epochs=2"]
    assert_at_chance(measure_auroc(name, config, *options, *SMALL_NETWORK_OPTIONS.get(config, [])))


@pytest.mark.parametrize(
    "name", ["whole_runs", "censoring", "scattered_missing_regions", "matrices"]
)
def test_prediction_from_the_checkpoint_repeats_the_test_without_labels(working_directory, name):
    measure_auroc(name, subject_count=60)
    tested = pd.read_csv(RESULTS / "predictions.csv")
    manifest = pd.read_csv("data/scans.csv").set_index("path").loc[tested["path"][:3]]
    manifest.drop(columns=["label", "subject"]).to_csv("data/new.csv")
    actual = predict_probabilities("checkpoints/run", "data/new.csv")
    np.testing.assert_allclose(
        actual, read_probabilities(RESULTS / "predictions.csv")[:3], atol=1e-5
    )


def test_corrections_and_confounds_are_reported(working_directory, capsys, caplog):
    measure_auroc("censoring", subject_count=40)
    output, report = capsys.readouterr(), (RESULTS / "report.html").read_text()
    assert "censored fraction alone predicts the label" in output.out
    for text in (caplog.text, report):
        assert "frames were censored at random up to 8% of each sample" in text


def test_model_accepts_the_repetition_time_of_a_small_slow_class(working_directory):
    write_cohort(Path("data"), "repetition_time", 120, region_count=12)
    manifest = pd.read_csv("data/scans.csv")
    manifest[(manifest["label"] == 0) | (manifest.index < 10)].to_csv("data/few.csv", index=False)
    manifest[-1:].to_csv("data/new.csv", index=False)
    run_command("fit", "--config=recommended", "--data.source=data/few.csv")
    assert predict_probabilities("checkpoints/recommended", "data/new.csv").shape == (1, 2)


def test_trace_of_segmented_runs_covers_each_run_in_order(working_directory):
    measure_auroc("whole_runs", subject_count=20)
    arguments = "--ckpt_path=checkpoints/run", "--data.source=data/sub-1.npy", "--output=out.csv"
    run_command("predict", *arguments, "--trace=trace.csv")
    trace = pd.read_csv("trace.csv")
    assert trace["window_start"].is_monotonic_increasing
    assert (trace["window_stop"] - trace["window_start"] == 117).all()
    assert trace["window_stop"].max() == 405


@pytest.mark.parametrize("has_groups", [True, False])
@pytest.mark.parametrize("name", ["censoring", "missing_region"])
def test_estimator_scores_at_chance_and_ignores_units(name, has_groups):
    rng, labels = np.random.default_rng(0), np.arange(160) % 2
    loadings = rng.normal(0.4, 0.6, (4, 12))
    scans = [next(COHORTS[name](Subject(label, loadings, 0, rng))).values for label in labels]
    model = BrainClassifier().fit(scans[:64], labels[:64], np.arange(64) if has_groups else None)
    probabilities = model.predict_proba(scans[64:])
    assert_at_chance(roc_auc_score(labels[64:], probabilities[:, 1]))
    rescaled = model.predict_proba([1000 * scans[64] + 5000])
    np.testing.assert_allclose(rescaled, probabilities[:1], atol=1e-4)


@pytest.mark.parametrize("name", ["repetition_time", "matrices"])
def test_acquisition_control_shows_a_leak_only_without_the_correction(working_directory, name):
    control = "--data.control.kind=acquisition"
    assert_at_chance(measure_auroc(name, "recommended", control, effect=1.5))
    Path("allowed").mkdir()
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir("allowed")
        allowed = "--data.allow_confounds=repetition_time", "--data.features.length_blind=false"
        assert measure_auroc(name, "recommended", control, *allowed, subject_count=100) > 0.75


@pytest.mark.parametrize("spectrum", [False, True], ids=["connectivity", "spectrum"])
def test_leading_patterns_remove_most_of_the_class_difference_that_shifts_leave(
    working_directory, monkeypatch, spectrum
):
    write_cohort(Path("data"), "pipeline_filter", 240, region_count=64)
    features = FeatureConfig("log_covariance", rows=not spectrum, spectrum=spectrum)
    split, squared_norms = SplitConfig(test=0.9, val=0.02), []
    for min_region_count in (run_length.MIN_PATTERN_REGIONS, 65):
        monkeypatch.setattr(run_length, "MIN_PATTERN_REGIONS", min_region_count)
        dataset = BrainDataModule("data/scans.csv", features=features, split=split).graphs("test")
        batch = next(dataset.iter_batches(len(dataset)))
        halves = zip(batch.inputs["nodes"].flatten(1).chunk(2), batch.targets.chunk(2), strict=True)
        first, second = (x[y == 1].mean(dim=0) - x[y == 0].mean(dim=0) for x, y in halves)
        squared_norms.append(float(first @ second))  # the halves' noise is independent
    assert squared_norms[0] < 0.5 * squared_norms[1]
