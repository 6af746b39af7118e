"""Measurements through `fit`, `test` and `predict`. All data are simulated."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from null_cohorts import write_cohort
from sklearn.metrics import mean_absolute_error, r2_score
from support.commands import TINY_FIT_OPTIONS, assert_same_run, run_command, run_until_killed
from support.files import read_table, simulate_small_cohort, write_dataset
from torch.nn.functional import cross_entropy

from brain_decoding.modules.classifier import Classifier
from brain_decoding.parsing.config_files import SHIPPED_CONFIGS
from brain_decoding.readers.targets import apply_target_type
from brain_decoding.splitting.config import SplitConfig
from brain_decoding.splitting.splits import create_split_plan

LOGS = Path("logs/run/version_0")
MODELS = sorted(path.stem for path in SHIPPED_CONFIGS.glob("*.yaml"))
SOLVED_MODELS = "recommended", "linear", "linear_activation", "cpm"


def fit_model(model, *options):
    defaults = TINY_FIT_OPTIONS.get(model, [f"--config={model}"])
    run_command("fit", *defaults, "--name=run", *options)
    return json.loads((LOGS / "metrics.json").read_text())


def write_trait(subjects=60, **simulation):
    settings = {"design": "trait", "signal": 1.5, "covariate_correlation": 0} | simulation
    return f"--data.source={write_dataset(Path('data'), subjects=subjects, **settings)}"


def write_ratings():
    """Write blocks whose rating scales a response in half of the regions."""
    rng, rows = np.random.default_rng(0), []
    for subject in range(20):
        series = rng.normal(size=(200, 8))
        for start in range(20, 200, 30):
            rating = rng.uniform(-1, 1)
            series[start : start + 16, :4] += 1.5 * rating
            rows.append((f"{subject}.npy", subject, round(5 + rating, 3), start, start + 16))
        np.save(f"{subject}.npy", series)
    pd.DataFrame(rows, columns=["path", "subject", "label", "start", "stop"]).to_csv(
        "scans.csv", index=False
    )
    return "--data.source=scans.csv"


@pytest.mark.parametrize("model", MODELS)
def test_every_config_learns_a_measurement_and_repeats_its_test(working_directory, model):
    uses_activation = model in ("linear_activation", "gcjepa_series")
    options = [write_ratings() if uses_activation else write_trait(100)]
    if model not in SOLVED_MODELS:
        options += ["--trainer.max_epochs=8", "--data.epoch_size=160", "--data.batch_size=16"]
        options.append("--model.optimizer.lr=0.003")
    if model == "bolt":
        options += ["--model.network.depth=1", "--model.network.heads=4"]
    if model == "gcn":  # one per region: with fewer, rounding chooses among tied singular values
        options.append("--data.features.embedding.dimensions=8")
    metrics, table = fit_model(model, *options), pd.read_csv(LOGS / "predictions.csv")
    assert metrics["r"] > 0.6
    assert metrics["r2"] == pytest.approx(r2_score(table["label"], table["predicted"]))
    assert metrics["mae"] == pytest.approx(mean_absolute_error(table["label"], table["predicted"]))
    assert list(table)[-3:] == ["predicted", "predicted_low", "predicted_high"]
    assert metrics["coverage"] > 0.6
    run_command("test", "--ckpt_path=checkpoints/run", "--output=retested.csv")
    assert Path("retested.csv").read_text() == (LOGS / "predictions.csv").read_text()


def test_recommended_finds_ratings_in_activation(working_directory):
    assert fit_model("recommended", write_ratings())["r"] > 0.9


@pytest.mark.parametrize("model", ["recommended", "linear", "cpm"])
def test_intervals_cover_unseen_subjects(working_directory, model):
    source = write_trait(700, signal=0.5)
    assert 0.85 < fit_model(model, source, "--data.split.test=0.6")["coverage"] < 0.95


def test_network_without_validation_gives_no_intervals(working_directory):
    assert "coverage" not in fit_model("transformer", write_trait(), "--data.split.val=0")
    assert (read_table(LOGS / "predictions.csv")["predicted_low"] == "").all()


def test_splits_are_stratified_by_the_measurement(working_directory):
    fit_model("cpm", write_trait(100), "--data.split.fold=0")
    table = pd.read_csv(LOGS / "split.csv")
    deciles = pd.qcut(table["label"], 10)
    assert (table["split"] == "test").groupby(deciles).sum().tolist() == [2] * 10


def test_test_labels_do_not_change_the_validation_set():
    samples = simulate_small_cohort(design="trait", subjects=100)
    samples = samples.with_columns(split=np.where(np.arange(100) < 30, "test", ""))
    changed = samples.with_columns(label=np.where(np.arange(100) < 30, "-5.5", samples.labels))
    first, second = (
        create_split_plan(apply_target_type(s, "auto"), SplitConfig()) for s in (samples, changed)
    )
    np.testing.assert_array_equal(first.splits, second.splits)


def test_runs_with_different_mean_ratings_do_not_bias_a_subject_r(working_directory):
    rng, rows = np.random.default_rng(0), []
    for index in range(160):
        np.save(f"{index}.npy", rng.normal(size=30))
        rows.append((f"{index}.npy", "s1", index // 40, index // 40 + rng.normal()))
    pd.DataFrame(rows, columns=["path", "subject", "run", "label"]).to_csv("scans.csv", index=False)
    options = "--data.kind=activation", "--data.split.within=subject", "--baselines=false"
    run_command(
        "crossval", "--config=recommended", "--data.source=scans.csv", "--output=cv", *options
    )
    metrics = json.loads(Path("cv/metrics.json").read_text())
    assert metrics["r"] < -0.3
    assert abs(metrics["within"]["mean"]["r"]) < 0.2
    assert "training mean subtracted" in Path("cv/report.html").read_text()


class CrossEntropyClassifier(Classifier):
    def prepared_loss(self, nodes, adjacency, target):
        return cross_entropy(self(nodes, adjacency), target)


def test_custom_loss_must_declare_regression(working_directory, get_error_message):
    model = {"class_path": f"{__name__}.CrossEntropyClassifier", "init_args": {"network": "GCN"}}
    options = "--config=gcn", f"--model={json.dumps(model)}", "--data.cached_windows=1"
    assert "supports_regression" in get_error_message("fit", *options, write_trait())


def test_resume_after_sigkill_repeats_weights_and_intervals(working_directory):
    command = "fit", *TINY_FIT_OPTIONS["transformer"], write_trait(), "--data.adjust_for=age,site"
    run_command(*command, "--name=a")
    assert (
        run_until_killed(*command, "--name=b", method="SIGKILL", stage="supervised", epoch=2) == -9
    )
    run_command("fit", "--name=b", "--ckpt_path=last")
    assert_same_run("checkpoints/a/version_0", "checkpoints/b/version_0")
    first, second = (Path(f"logs/{name}/version_0/predictions.csv").read_text() for name in "ab")
    assert first == second


def test_prediction_needs_no_labels_and_test_needs_numbers(working_directory, get_error_message):
    fit_model("recommended", write_trait())
    other = write_dataset(Path("other"), prefix="new", seed=1)
    options = "--ckpt_path=checkpoints/run", f"--data.source={other}", "--output=out.csv"
    run_command("predict", *options)
    assert np.isfinite(pd.read_csv("out.csv")["predicted"]).all()
    assert "only numbers" in get_error_message("test", *options)


def test_cpm_refuses_classes(manifest, get_error_message):
    assert "needs a measurement" in get_error_message(
        "fit", "--config=cpm", "--data.source", manifest
    )


@pytest.mark.parametrize(
    "name",
    ["trimmed_runs", "censoring", "repetition_time", "missing_region", "matrices", "block_order"],
)
def test_acquisition_alone_does_not_predict_a_measurement(working_directory, name):
    source = write_cohort(Path("data"), name, 240, region_count=12, label_noise=0.3)
    assert abs(fit_model("recommended", *source, "--data.split.test=0.6").get("r", 0)) < 0.22
    audit = pd.read_csv(LOGS / "tables/audit.csv")
    assert (audit["r_low"] > 0.3).any()


@pytest.mark.parametrize(("label", "min_r"), [("age", 0.78), ("fiq", 0.28)])
def test_recommended_on_abide(working_directory, real_data_directory, label, min_r):
    options = f"--data.source={real_data_directory}/abide/scans.csv", f"--data.read.label={label}"
    run_command("crossval", "--config=recommended", *options, "--baselines=false", "--output=cv")
    metrics = json.loads(Path("cv/metrics.json").read_text())
    assert metrics["r"] >= min_r
    assert 0.86 <= metrics["coverage"] <= 0.94
