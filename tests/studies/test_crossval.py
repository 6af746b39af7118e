import json
import re
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from support.commands import TINY_FIT_OPTIONS, run_command
from support.files import read_probabilities, read_table, write_dataset

from brain_decoding.data.controls import ControlConfig, apply_control
from brain_decoding.readers.simulator import SimulationConfig, simulate_samples
from brain_decoding.splitting.config import SplitConfig
from brain_decoding.splitting.splits import create_split_plan
from brain_decoding.studies.crossval import CrossValidation, CrossvalOptions
from brain_decoding.studies.fold_checkpoints import find_fold_checkpoints

UNSAFE_STRINGS = ["<script>alert(1)</script>", "=cmd|' /C calc'!A0", r"$\nonsense$ é"]
LINEAR_ONLY = "--config=linear", "--baselines=false"
FORMAT_1_RUN = Path(__file__).parents[1] / "fixtures/format1/checkpoints/linear"


def run_crossval(source, *options, status=0):
    """Use one worker unless `options` override it: each worker repeats the lazy imports."""
    run_command(
        "crossval", "--data.source", source, "--output=out", "--workers=1", *options, status=status
    )


def read_output(name):
    return pd.read_csv(f"out/tables/{name}.csv")


def get_finished_runs():
    """Return the modification time of each run's metrics.json, by path."""
    return {path: path.stat().st_mtime_ns for path in Path("out/logs").glob("*/*/metrics.json")}


def set_columns(manifest, **columns):
    read_table(manifest).assign(**columns).to_csv(manifest, index=False)


def permute_labels(samples):
    return apply_control(samples, ControlConfig("permutation"), SplitConfig()).metadata


def test_each_subject_is_tested_once_and_baselines_share_the_folds(manifest, capsys):
    options = "--seeds=2", "--data.split.folds=3", "--trainer.max_epochs=1", "--workers=2"
    run_crossval(manifest, *TINY_FIT_OPTIONS["transformer"], *options, "--model.optimizer.lr=1e-7")
    pooled, metadata = read_table("out/predictions.csv"), read_table(manifest)
    assert pooled[list(metadata)].equals(metadata)
    metrics, scores = json.loads(Path("out/metrics.json").read_text()), read_output("scores")
    assert metrics["accuracy"] == pytest.approx((pooled.label == pooled.predicted).mean())
    assert scores["accuracy"][0] == pytest.approx(np.mean(metrics["accuracy_by_seed"]))
    assert "groups" not in scores

    assert len(get_finished_runs()) == 3 * (2 + 1 + 1)
    for path in get_finished_runs():
        splits = read_table(path.with_name("split.csv"))
        assert splits.groupby("subject")["split"].nunique().max() == 1
    assert read_output("all_predictions").groupby("subject")["held_out_fold"].nunique().max() == 1
    assert "tangent linear baseline outperforms transformer by +" in capsys.readouterr().out


def test_family_column_is_the_split_and_bootstrap_unit(working_directory, capsys):
    manifest = write_dataset(working_directory / "data", subjects=20, signal=0.5)
    set_columns(manifest, family=np.repeat(np.arange(20) % 4, 3))
    options = "--config=linear", "--data.split.folds=2"
    run_crossval(manifest, *options)
    assert read_output("all_predictions").groupby("family")["held_out_fold"].nunique().max() == 1
    scores, page = read_output("scores"), Path("out/report.html").read_text()
    assert scores[["scans", "subjects", "groups"]].iloc[0].tolist() == [60, 20, 4]
    assert "60 samples of 20 subjects" in capsys.readouterr().out
    assert "split by family group" in page
    assert "no confidence intervals, as the test family groups (n = 4)" in page
    assert "sign-flip test over family groups" in page
    # Four groups are too few for an interval, whereas 20 subjects are not.
    assert scores["accuracy_low"].isna().all()
    assert read_output("comparisons")["difference_low"].isna().all()
    run_crossval(manifest, *options, "--data.split.group=subject")
    assert read_output("scores")["accuracy_low"].notna().all()


def test_runs_are_not_reused_after_groups_change_within_the_same_folds(manifest):
    set_columns(manifest, fold=np.repeat([0, 1], [12, 18]), family=np.repeat(range(10), 3))
    run_crossval(manifest, *LINEAR_ONLY)
    set_columns(manifest, family=np.repeat(range(5), 6))
    run_crossval(manifest, *LINEAR_ONLY)
    assert len(get_finished_runs()) == 4


@pytest.mark.parametrize(
    ("column", "options"), [("fold", []), ("site", ["--data.split.folds=site"])]
)
def test_column_defines_the_folds(manifest, column, options):
    set_columns(manifest, **{column: np.repeat(["x", "007", "x", "007", "7"], 6)})
    run_crossval(manifest, *LINEAR_ONLY, *options)
    predictions = read_table("out/tables/all_predictions.csv")
    assert len(predictions) == 30
    assert predictions["held_out_fold"].equals(predictions[column])


def test_folds_that_divide_a_subject_are_rejected(manifest, get_error_message):
    set_columns(manifest, fold=[0, 1] * 15)
    command = "crossval", "--config=linear", "--data.source", manifest, "--output=out"
    assert "two splits" in get_error_message(*command)


def test_confounds_are_detected_and_controls_score_at_chance(working_directory):
    manifest = write_dataset(working_directory / "data", subjects=20, frames=None)
    ages = np.repeat(np.random.default_rng(0).uniform(20, 60, 20), 3)
    set_columns(manifest, scanner=["a", "b", "c"] * 20, age=ages)
    controls = "--noise_control=true", "--permutations=3", "--data.allow_confounds=scanner"
    run_crossval(manifest, *LINEAR_ONLY, "--data.split.folds=2", *controls)
    verdicts = read_output("audit").set_index("variable")["predicts_label"]
    assert verdicts[["run length", "column scanner", "column age"]].tolist() == ["yes", "yes", "no"]
    real, noise = read_output("scores").itertuples()
    assert noise.accuracy_low < 1 / 3 < real.accuracy_low
    assert "simulated noise" in noise.data
    assert read_output("permutations")["accuracy"].max() < 0.55
    assert "p = 0.25" in Path("out/report.html").read_text()


def test_labels_are_permuted_within_subjects_or_between_single_label_subjects():
    samples = simulate_samples(SimulationConfig(subjects=12, regions=3, tasks=3, frames=10))
    within = permute_labels(samples)
    assert (within["label"] != samples.labels).any()
    assert within.groupby("subject")["label"].nunique().min() == 3
    samples = samples.with_columns(label=np.repeat(["patient", "control"], 18))
    between = permute_labels(samples)
    assert (between["label"] != samples.labels).any()
    assert between.groupby("subject")["label"].nunique().max() == 1
    assert (between["label"] == "patient").sum() == 18


def test_permutation_and_pretraining_exclude_unused_and_held_out_samples():
    samples = simulate_samples(SimulationConfig(subjects=12, regions=3, tasks=3, frames=10))
    samples = samples.with_columns(split=["", "", "unused"] * 12)
    assert set(permute_labels(samples)["label"][2::3]) == {"task_3"}
    labels = ["", "", "", *samples.labels[3:]]
    samples = samples.with_columns(site=np.repeat(["a", "b", "null"], 12), label=labels)
    plans = [create_split_plan(samples, SplitConfig(folds="site", fold=site)) for site in "ab"]
    assert [plan.splits[0] for plan in plans] == ["unused", "pretrain"]


@pytest.mark.parametrize(
    ("simulation", "expected"),
    [
        ({"design": "runs"}, ["Pearson", "tangent"]),
        ({"design": "blocks"}, ["Pearson", "tangent", "activation"]),
        ({"design": "blocks", "voxels": 30}, ["activation"]),
        ({"design": "trials"}, ["activation"]),
    ],
)
def test_baselines_are_those_that_the_samples_support(simulation, expected):
    options = {"subjects": 4, "tasks": 2, "regions": 4} | simulation
    arguments = [f"--data.simulation.{key}={value}" for key, value in options.items()]
    arguments += ["--config=recommended", "--data.split.folds=2"]
    design = CrossValidation("model", CrossvalOptions(across_orders=False), arguments)
    _, *baselines = design.plan_conditions()
    assert [baseline.factors["model"].split()[0] for baseline in baselines] == expected


def test_short_sample_is_reported_and_baselines_are_still_compared(manifest, capsys):
    np.save(manifest.parent / "scan004.npy", np.load(manifest.parent / "scan004.npy")[:25])
    run_crossval(
        manifest, *TINY_FIT_OPTIONS["transformer"], "--data.split.folds=2", "--trainer.max_epochs=1"
    )
    assert read_output("comparisons")["scans"].tolist() == [29, 29, 29]
    assert "from testing too: scan004.npy" in capsys.readouterr().out


def test_finished_runs_are_reused_only_if_config_and_data_are_unchanged(manifest):
    options = *LINEAR_ONLY, "--data.split.folds=2"
    run_crossval(manifest, *options)
    first_runs, probabilities = get_finished_runs(), read_probabilities("out/predictions.csv")
    manifest = manifest.parent.rename("moved") / manifest.name
    run_crossval(manifest, *options)
    assert get_finished_runs() == first_runs
    assert read_output("scores")["data"][0] == str(manifest)
    run_crossval(manifest, *options, "--data.window=30")
    assert len(get_finished_runs()) == 4
    np.save("moved/scan000.npy", np.load("moved/scan000.npy")[::-1] ** 3)
    Path("out/tables/mine.csv").touch()
    run_crossval(manifest, *options)
    assert len(get_finished_runs()) == 6
    assert Path("out/tables/mine.csv").exists()
    assert not np.allclose(read_probabilities("out/predictions.csv"), probabilities)


def test_failed_run_is_reported_and_other_conditions_are_kept(manifest):
    diverging = (
        *TINY_FIT_OPTIONS["transformer"],
        "--model.optimizer.lr=1e30",
        "--data.split.folds=2",
    )
    run_crossval(manifest, *diverging, status=1)
    assert read_output("failures")["cause"].str.contains("diverged").tolist() == [True, True]
    assert not read_output("failures")["cause"].str.contains("`").any()
    assert len(read_output("scores")) == 2
    assert not Path("out/predictions.csv").exists()


def test_user_text_is_escaped_and_report_is_self_contained(manifest):
    set_columns(manifest, label=UNSAFE_STRINGS * 10, **{"<b>site</b>": UNSAFE_STRINGS * 10})
    run_crossval(manifest, "--config=linear", "--name=<i>mine", "--data.split.folds=2")
    page = Path("out/report.html").read_text()
    assert not re.search("<script|<b>|<i>", page)
    assert "&lt;b&gt;site" in page
    assert all(source.startswith("data:") for source in re.findall('(?:src|href)="([^"]*)"', page))
    for path in Path("out").rglob("*.csv"):
        assert not read_table(path).stack().str.startswith("=").any(), path
    assert read_output("scores")["accuracy"].min() > 0.8


def test_output_directory_with_other_results_is_rejected(manifest, get_error_message):
    Path("out/tables").mkdir(parents=True)
    command = "crossval", "--config=linear", "--data.source", manifest, "--output=out"
    assert "tables exists, and is not this command's output" in get_error_message(*command)
    assert [path.name for path in Path("out").iterdir()] == ["tables"]


def test_format_1_output_directory_is_readable_and_reusable(manifest):
    shutil.copytree(FORMAT_1_RUN, "out/checkpoints/0123abcd")
    Path("out/tables").mkdir()
    contents = {
        "report.html": "earlier",
        "tables/comparisons.csv": "earlier",
        "tables/runs.csv": "condition,seed,fold,folder\nlinear,0,0,logs/0123abcd/version_0\n",
    }
    for name, text in contents.items():
        Path("out", name).write_text(text)
    Path("out/brain_decoding.json").write_text(json.dumps({"format": 1, "files": list(contents)}))
    expected = Path("out/checkpoints/0123abcd/version_0/best.ckpt")
    assert find_fold_checkpoints(Path("out"), None) == ("linear", {"0": expected})

    run_crossval(manifest, *LINEAR_ONLY, "--data.split.folds=2")
    assert list(find_fold_checkpoints(Path("out"), None)[1]) == ["0", "1"]
    assert not Path("out/tables/comparisons.csv").exists()
    assert expected.exists()


@pytest.mark.parametrize(
    ("dataset", "metric", "tangent", "pearson"),
    [
        ("hcp", "accuracy", 0.911, 0.850),
        ("nimh", "accuracy", 0.898, 0.831),
        ("abide", "auroc", 0.763, 0.712),
    ],
)
def test_baselines_match_sklearn_on_nilearn_features(
    real_data_directory, working_directory, dataset, metric, tangent, pearson
):
    run_crossval(real_data_directory / dataset / "scans.csv", "--config=linear", "--workers=null")
    scores = read_output("scores")[metric][:2]  # blocks also have the activation baseline
    assert (scores >= np.array([tangent, pearson]) - 0.02).all()
