"""Scoring, resuming and tracing with the checkpoints of models of activation."""

import re
import shutil
from pathlib import Path

import nibabel
import numpy as np
import pandas as pd
import pytest
from support import designs, pipelines
from support.commands import predict_probabilities, read_checkpoint, run_command
from support.files import read_probabilities

SOURCE_OPTIONS = {
    "vectors": ["--data.kind=activation"],
    "maps": ["--data.kind=activation", "--data.read.mask=mask.nii"],
    "blocks": ["--data.read.events=true"],
    "voxels": ["--data.read.events=true", "--data.read.mask=mask.nii"],
    "trials": ["--data.read.events=true"],
}


def write_source(name, directory):
    """Write scans.csv and mask.nii, and return a table with one row per sample."""
    designs.write_mask(directory / "mask.nii")
    if name in ("vectors", "maps"):
        values, labels = designs.simulate_vectors(60)
        path = directory / ("all.npy" if name == "vectors" else "all.nii")
        (np.save if name == "vectors" else designs.write_image)(path, values)
        table = pd.DataFrame({"path": [f"{path}#{index}" for index in range(60)]})
        listed = table = table.assign(subject=np.arange(60) // 6, label=labels)
    else:
        design, suffix = name.replace("voxels", "blocks"), ".nii" if name == "voxels" else ".npy"
        table = designs.write_runs(directory, design, suffix)
        listed = table[["path", "subject"]].drop_duplicates()
    listed.to_csv(directory / "scans.csv", index=False)
    return table


@pytest.fixture(scope="module")
def get_run(tmp_path_factory):
    """Return a function that trains on a source once, and returns its directory and samples."""
    runs = {}

    def train_once(name):
        if name not in runs:
            with pytest.MonkeyPatch.context() as patch:
                patch.chdir(directory := tmp_path_factory.mktemp(name))
                runs[name] = directory, write_source(name, directory)
                options = "--config=recommended", "--data.source=scans.csv", *SOURCE_OPTIONS[name]
                run_command("fit", *options)
        return runs[name]

    return train_once


@pytest.fixture
def copy_model(get_run, working_directory):
    """Return a function that copies a checkpoint alone to model.ckpt, and returns its samples."""

    def copy(name):
        directory, table = get_run(name)
        shutil.copy(directory / "checkpoints/recommended/version_0/best.ckpt", "model.ckpt")
        return table

    return copy


def predict_rows(table, *options):
    table.to_csv("new.csv", index=False)
    return predict_probabilities("model.ckpt", "new.csv", *options)


@pytest.mark.parametrize("name", SOURCE_OPTIONS)
def test_test_validate_and_resume_reproduce_the_run(name, get_run, monkeypatch):
    monkeypatch.chdir(get_run(name)[0])
    logs, option = Path("logs/recommended/version_0"), "--ckpt_path=checkpoints/recommended"
    expected = read_probabilities(logs / "predictions.csv")
    run_command("test", option, "--output=test/out.csv")
    np.testing.assert_allclose(read_probabilities("test/out.csv"), expected, atol=1e-6)
    run_command("validate", option, "--output=val/out.csv")
    splits, scored = pd.read_csv(logs / "split.csv"), pd.read_csv("val/out.csv")
    assert scored["subject"].tolist() == splits.query("split == 'val'")["subject"].tolist()
    assert (scored["predicted"] == scored["label"]).mean() > 0.6
    (logs / "predictions.csv").unlink()
    run_command("fit", "--config=recommended", "--ckpt_path=last")
    np.testing.assert_array_equal(read_probabilities(logs / "predictions.csv"), expected)


@pytest.mark.parametrize("name", SOURCE_OPTIONS)
def test_unlabelled_sample_scores_the_same_alone_and_in_a_batch(name, copy_model):
    table = copy_model(name)[-20:]
    labels = table.pop("label")
    expected = predict_rows(table, "--embeddings=embeddings.npz")
    assert (pd.read_csv("out.csv")["predicted"] == labels.to_numpy()).mean() > 0.8
    weights = read_checkpoint("model.ckpt")["state_dict"]
    logits = np.load("embeddings.npz")["embeddings"] @ weights["network.head.weight"].numpy().T
    odds = np.exp(logits + weights["network.head.bias"].numpy())
    np.testing.assert_allclose(odds / odds.sum(axis=1, keepdims=True), expected, atol=1e-4)
    np.testing.assert_allclose(predict_rows(table[-3:-2]), expected[-3:-2], atol=1e-5)


def test_voxel_model_aligns_a_flipped_grid_and_refuses_other_voxels(
    copy_model, working_directory, get_error_message
):
    table = copy_model("voxels")[:6]
    expected = predict_rows(table)
    values = nibabel.load(table["path"][0]).get_fdata()[designs.MASK].T
    flipped = table.assign(path=designs.write_image("flipped.nii", values, is_flipped=True))
    np.testing.assert_allclose(predict_rows(flipped.assign(repetition_time=2)), expected, atol=1e-5)
    table.to_csv("new.csv", index=False)
    arguments = "predict", "--ckpt_path=model.ckpt", "--data.source=new.csv"
    designs.write_image(
        "all.nii", np.random.default_rng(0).normal(size=(85, 24)), designs.MASK | True
    )
    table.assign(path="all.nii", repetition_time=2).to_csv("new.csv", index=False)
    for mask, message in (
        (designs.MASK[::-1], "are not at the locations"),
        (designs.MASK | True, "found 24 voxels, but model.ckpt was trained on 14. Use the model's"),
    ):
        path = designs.write_mask(working_directory / "other.nii", mask)
        assert message in get_error_message(*arguments, f"--data.read.mask={path}")


def test_run_is_scored_and_resumed_after_its_mask_has_moved(working_directory, get_error_message):
    write_source("maps", working_directory)
    run_command("fit", "--config=recommended", "--data.source=scans.csv", *SOURCE_OPTIONS["maps"])
    expected = read_probabilities("logs/recommended/version_0/predictions.csv")
    Path("mask.nii").rename("moved.nii")
    run_command("test", "--ckpt_path=checkpoints/recommended", "--output=out.csv")
    np.testing.assert_allclose(read_probabilities("out.csv"), expected, atol=1e-6)
    arguments = "fit", "--config=recommended", "--ckpt_path=last"
    assert "no such file" in get_error_message(*arguments)
    run_command(*arguments, "--data.read.mask=moved.nii")


def test_trial_model_estimates_new_runs_from_their_events(copy_model, get_error_message):
    table = copy_model("trials")
    path = table["path"][0]
    expected = predict_rows(table[table["path"] == path])
    np.testing.assert_allclose(predict_probabilities("model.ckpt", path), expected, atol=1e-6)
    shutil.copy(path, "run.npy")
    arguments = "predict", "--ckpt_path=model.ckpt", "--data.source"
    assert "found no events, which trials need" in get_error_message(*arguments, "run.npy")
    assert "no time axis to trace" in get_error_message(*arguments, path, "--trace=trace.csv")


@pytest.mark.parametrize("name", ["blocks", "voxels"])
def test_trace_covers_whole_runs_and_agrees_with_blocks(name, copy_model):
    blocks = copy_model(name)[:12]
    expected = predict_rows(blocks, "--trace=trace.csv", "--trace_step=1")
    trace = pd.read_csv("trace.csv")
    frame_count = designs.SimulationConfig(tasks=3, design="blocks").frame_count
    starts = list(range(frame_count - designs.BLOCK_FRAMES + 1))
    assert trace["window_start"].tolist() == starts * 2
    own = trace.set_index(["path", "window_start"]).loc[
        zip(blocks["path"], blocks["start"], strict=True)
    ]
    np.testing.assert_allclose(own.filter(regex="^p_"), expected, atol=1e-5)
    assert own["label"].tolist() == blocks["label"].tolist()
    assert pd.isna(trace["label"][0])  # before the first block


def test_trace_seconds_include_the_start_time(copy_model, working_directory):
    shutil.copy(copy_model("blocks")["path"][0], "run.npy")
    pipelines.write_json(working_directory / "run.json", RepetitionTime=2, StartTime=0.96)
    predict_probabilities("model.ckpt", "run.npy", "--trace=trace.csv")
    trace = pd.read_csv("trace.csv")
    np.testing.assert_allclose(trace["seconds"], 0.96 + trace["window_start"] * 2 + 7)


@pytest.mark.parametrize(
    ("name", "phrases", "absent"),
    [
        ("vectors", ["14 regions", "supplied activation maps"], "cosines|onnectivity|ridge"),
        ("trials", ["one ridge-penalised GLM per run"], "cosines|onnectivity|supplied"),
        ("voxels", ["14 voxels", "3 slowest cosines", "linear trend"], "onnectivity|ridge"),
        ("blocks", ["8 slowest cosines", "and ridge regressions", "matrix logarithm"], "matrices"),
    ],
)
def test_methods_describe_the_fitted_model(name, phrases, absent, get_run):
    logs = get_run(name)[0] / "logs/recommended/version_0"
    page = (logs / "report.html").read_text()
    methods = page[page.index("We classified") : page.index("Scores are")]
    for phrase in [*phrases, "linear discriminants", "scored out of fold"]:
        assert phrase in methods
    assert not re.search(f"{absent}|neural network", methods)


def test_ensemble_with_networks_is_restored_and_described(working_directory, monkeypatch):
    monkeypatch.setattr("brain_decoding.modules.activation_ensemble.MIN_NETWORK_WINDOWS", 1)
    monkeypatch.setattr("brain_decoding.modules.factored_training.MIN_STEP_COUNT", 20)
    write_source("vectors", working_directory)
    options = "--data.source=scans.csv", "--data.split.train_on=label=0,1,2"
    run_command("fit", "--config=recommended", *options, *SOURCE_OPTIONS["vectors"])
    logs = Path("logs/recommended/version_0")
    for phrase in ("small neural networks of activation", "Models were trained on label=0,1,2."):
        assert phrase in (logs / "report.html").read_text()
    run_command("test", "--ckpt_path=checkpoints/recommended", "--output=out.csv")
    expected = read_probabilities(logs / "predictions.csv")
    np.testing.assert_allclose(read_probabilities("out.csv"), expected, atol=1e-6)
