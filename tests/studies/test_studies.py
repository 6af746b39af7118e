import json
import subprocess
import sys
import time
import tomllib
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import RidgeClassifier
from support.commands import SHORT_RUN_OPTIONS, SMALL_NETWORK_OPTIONS, run_command
from support.files import read_table, write_dataset, write_neurograph

from brain_decoding.core.predictions import Predictions
from brain_decoding.core.targets import TargetSpec
from brain_decoding.evaluation.significance import run_clustered_welch_test
from brain_decoding.readers.simulator import SimulationConfig, simulate_samples
from brain_decoding.reports.page import Report
from brain_decoding.splitting.config import SplitConfig
from brain_decoding.splitting.splits import create_split_plan
from brain_decoding.studies import commands
from brain_decoding.studies.runner import COMPUTING_LAYERS
from brain_decoding.studies.subgroups import (
    compute_subject_scores,
    divide_subjects,
    match_subgroups,
)

QUICK = *SHORT_RUN_OPTIONS, "--trainer.max_epochs=1", "--data.split.folds=2", "--study.seeds=1"
TRANSFORMER = *QUICK, *SMALL_NETWORK_OPTIONS, "--pretrain.max_epochs=1"


def run_study(name, source, *options, output="out"):
    """Use one worker unless `options` override it: each worker repeats the lazy imports."""
    options = "--output", output, "--study.workers=1", *options
    run_command("study", f"--config=studies/{name}", "--data.source", source, *options)


def read_output(name):
    return pd.read_csv(f"out/tables/{name}.csv")


@pytest.mark.parametrize(
    ("name", "run_count"),
    [
        ("models", (7 * 3 + 3) * 5),
        ("series", (4 * 3 + 1) * 2 * 5),
        ("recommended_parts", 10 * 5),
        ("recommended_networks", 4 * 3 * 5),
        ("gcn_hyperparameters", 18 * 5),
        ("gcn_embeddings", 16 * 5),
        ("gcn_dimensions", 20 * 5),
        ("gcn_subgroups", 5 + 2 * (16 * 5 + 35)),
        ("gcn_protocols", 4 * 5),
        ("ablation", 7 * 3 * 5),
        ("label_efficiency", 12 * 3 * 5),
    ],
)
def test_shipped_study_plans_expected_run_count(working_directory, monkeypatch, name, run_count):
    manifest, keys = write_dataset(working_directory / "data", subjects=20), set()
    read_table(manifest).assign(sex=np.repeat(["F", "M"], 30)).to_csv(manifest, index=False)

    def record_keys(design, output):
        keys.update(job.key for condition in design.conditions for job in condition.jobs)
        return Report(name, {}), 0

    monkeypatch.setattr(commands, "run_study", record_keys)
    run_study(name, manifest)
    assert len(keys) == run_count


def test_job_key_covers_every_layer_that_computes():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())
    layers = project["tool"]["importlinter"]["contracts"][0]["layers"]
    names = {name for layer in layers for name in layer.split(" | ")}
    others = {"__main__", "cli", "api", "studies", "reports", "explanation", "runtime", "errors"}
    assert set(COMPUTING_LAYERS) == names - others


def test_val_from_fold_divides_the_fold_60_to_40():
    samples = simulate_samples(SimulationConfig(50, 3, 2, 10))
    splits = create_split_plan(samples, SplitConfig(fold=1, val_from_fold=0.6)).splits
    assert [(splits == name).sum() / 2 for name in ("train", "val", "test")] == [40, 6, 4]


def test_search_selects_by_validation_loss_in_each_fold(manifest):
    grid = "--study.grid={model.optimizer.lr: [1e-6, 0.01]}"
    run_study("gcn_hyperparameters", manifest, *QUICK, grid)
    runs = read_output("runs")
    is_selected = runs["condition"] == "chosen on validation loss"
    best_runs = runs[~is_selected].sort_values("validation_loss").groupby("fold").head(1)
    assert set(runs["folder"][is_selected]) == set(best_runs["folder"])
    assert read_output("search")["times_chosen"].sum() == 2


def test_label_subsets_are_nested_and_share_one_pretraining_per_fold(working_directory):
    manifest = write_dataset(working_directory / "data", subjects=24)
    options = "--study.variants={GC-JEPA: []}", "--study.workers=2"
    run_study("label_efficiency", manifest, *TRANSFORMER, *options)
    assert len(list(Path("out/checkpoints").glob("*/*/pretrain/best.ckpt"))) == 2
    runs = read_output("runs")
    splits = [read_table(f"out/{logs}/split.csv") for logs in runs["folder"][runs["fold"] == 0]]
    labelled = [set(split["subject"][split["split"] == "train"]) for split in splits]
    assert [len(subjects) for subjects in labelled] == [1, 2, 5, 10]
    assert labelled[0] < labelled[1] < labelled[2] < labelled[3]


def test_ablation_runs_on_both_neurograph_splits_and_reports_alphas(working_directory):
    write_neurograph("HCPTask.pt", list(range(7)) * 12)
    run_study("ablation_neurograph", "HCPTask.pt", *TRANSFORMER)
    scores = read_output("scores")
    assert scores["protocol"].str.contains("papers' protocol").tolist() == [True, False] * 7
    assert len(read_output("alphas")) == 4 * 2 * 2
    assert len(read_output("comparisons")) == 2 * 5


def test_conditions_with_different_group_columns_are_compared_by_the_coarser(manifest):
    read_table(manifest).assign(family=np.repeat([0, 1, 2, 3], [6, 6, 9, 9])).to_csv(
        manifest, index=False
    )
    study = {"base": ["--config=linear"], "grid": {"data.split.group": ["subject", "family"]}}
    Path("study.yaml").write_text(json.dumps({"study": study | {"workers": 1}}))
    options = "--data.source", manifest, "--data.split.folds=2", "--output=out"
    run_command("study", "--config=study.yaml", *options)
    assert read_output("scores")["groups"].tolist() == [10, 4]
    assert read_output("comparisons")["difference_low"].isna().all()  # four groups are too few


@pytest.mark.parametrize("has_families", [False, True])
def test_subgroup_study_detects_a_simulated_difference(working_directory, has_families):
    manifest = write_dataset(working_directory / "data", subjects=40, signal=3.0)
    metadata = read_table(manifest)
    metadata["iq"] = metadata["subject"].astype(int) + 80
    if has_families:  # each has one subject of either subgroup
        metadata["family"] = metadata["iq"] % 20
    for seed, path in enumerate(metadata["path"][metadata["iq"] < 100]):
        np.save(manifest.parent / path, np.random.default_rng(seed).normal(size=(60, 8)))
    metadata.to_csv(manifest, index=False)
    options = "--study.base=[--config=linear]", "--study.grid={}", "--study.repeats=3"
    run_study("gcn_subgroups", manifest, *options, "--study.column=iq", "--data.split.folds=2")
    primary, paper = read_output("subgroups").itertuples()
    assert primary.first == "iq < 99.5"
    assert (primary.first_n, primary.second_n, paper.first_n) == (20, 20, 3)
    assert primary.p < 0.001
    assert primary.difference_high < 0


def test_subgroup_test_has_nominal_false_positive_rate():
    """The study's matching and test, with a classifier that is fast enough for 200 studies."""
    pool = simulate_samples(SimulationConfig(400, regions=7, tasks=3, frames=80, signal=0.7))
    features = np.stack([np.corrcoef(pool.get_values(i).T).ravel() for i in range(len(pool))])
    rng, p_values = np.random.default_rng(0), []
    for _ in range(200):
        rows = (3 * rng.choice(400, 60, replace=False)[:, None] + np.arange(3)).ravel()
        metadata = pool.metadata.iloc[rows].assign(sex=np.repeat(["F", "M"], [20 * 3, 40 * 3]))
        samples = replace(pool, metadata=metadata)  # only the metadata are used
        subgroups, targets = divide_subjects(samples, "sex"), rows % 3
        matched, subjects = match_subgroups(samples, subgroups, 0), samples.get_column("subject")
        is_used, outputs = np.isin(subjects, matched), np.zeros((len(rows), 3))
        for held_out in np.array_split(rng.permutation(matched), 5):
            is_test = np.isin(subjects, held_out)
            is_train = is_used & ~is_test
            model = RidgeClassifier().fit(features[rows][is_train], targets[is_train])
            outputs[is_test] = model.decision_function(features[rows][is_test])
        arrays = (values[is_used] for values in (metadata, outputs, targets, subjects))
        predictions = Predictions(*arrays, TargetSpec(list("abc")), *[None] * 3)
        accuracies = [compute_subject_scores([predictions], ids) for ids in subgroups.values()]
        assert [len(values) for values in accuracies] == [20, 20]
        p_values.append(run_clustered_welch_test(*accuracies)[1])
    assert 0.015 <= np.mean(np.array(p_values) < 0.05) <= 0.09


@pytest.mark.parametrize(
    ("option", "expected"),
    [
        ("--study.column=handedness", "has the columns"),
        ("--study.column=label", "changes within the subject"),
        ("--data.batch_size=8", "what this study varies"),
        ("--study.seeds=many", "study.seeds"),
        ("--study.seeds=0", "--study.seeds is 0. Use 1 or more."),
    ],
)
def test_invalid_study_option_is_rejected_before_any_run(
    manifest, get_error_message, option, expected
):
    command = "study", "--config=studies/gcn_subgroups", "--data.source", manifest, "--output=out"
    assert expected in get_error_message(*command, option)
    assert not Path("out").exists()


@pytest.mark.skipif(sys.platform == "win32", reason="needs SIGKILL")
def test_resume_after_sigkill_gives_identical_tables(manifest):
    variants = {"plain": ["--pretrain.pretext=null"], "masked": ["--pretrain.pretext=masked"]}
    options = (
        *TRANSFORMER,
        "--trainer.max_epochs=6",
        "--study.workers=2",
        f"--study.variants={json.dumps(variants)}",
        "--study.contrasts={}",
    )
    run_study("ablation", manifest, *options, output="expected")

    command = [sys.executable, "-m", "brain_decoding", "study", "--config=studies/ablation"]
    command += [f"--data.source={manifest}", "--output=out", *options]
    with subprocess.Popen(command) as process:
        pattern = "checkpoints/*/*/pretrain/last.ckpt"
        while not list(Path("out").glob(pattern)) and process.poll() is None:
            time.sleep(0.05)
        process.kill()
    assert 0 < len(list(Path("out").glob("logs/*/*/metrics.json"))) < 4
    run_study("ablation", manifest, *options)
    expected_paths = sorted(Path("expected/tables").iterdir())
    assert len(expected_paths) == 8
    for path in expected_paths:
        assert Path("out/tables", path.name).read_text() == path.read_text(), path.name


def test_study_without_cross_validation_tests_the_selected_fold(manifest):
    rows = read_table(manifest)
    rows["fold"] = pd.factorize(rows["subject"])[0] % 3
    rows.to_csv(manifest, index=False)
    Path("study.yaml").write_text("study: {base: [--config=linear], cross_validate: false}")
    options = "--config=study.yaml", "--study.workers=1"
    run_command("study", *options, "--data.source", manifest, "--data.split.fold=1", "--output=out")
    tested = read_table("out/tables/all_predictions.csv")["subject"]
    assert set(tested) == set(rows["subject"][rows["fold"] == 1])
