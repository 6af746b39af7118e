"""The estimators against the command line, on simulated scans."""

import json

import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone
from support import pipelines
from support.commands import TINY_FIT_OPTIONS, read_checkpoint, run_command
from support.estimators import (
    FAST_SETTINGS,
    create_tiny_model,
    get_splits,
)
from support.files import read_manifest_arrays, read_probabilities, simulate_arrays, write_dataset

from brain_decoding import BrainClassifier, BrainRegressor, InputError

X, Y, GROUPS = simulate_arrays()


@pytest.mark.parametrize("name", ["recommended", "linear", "gcjepa", "transformer", "gcn"])
def test_fit_uses_all_samples_and_cli_reads_its_checkpoint(name, manifest):
    scans, labels, subjects = read_manifest_arrays(manifest)
    model = create_tiny_model(name).fit(scans, labels, subjects)
    splits = get_splits(model)
    assert set(splits) == ({"train"} if name in ("recommended", "linear") else {"train", "val"})
    assert not set(subjects[splits == "train"]) & set(subjects[splits == "val"])
    model.save("model.ckpt")
    run_command(
        *["predict", "--ckpt_path=model.ckpt", "--data.source", manifest],
        *["--output=out.csv", "--embeddings=embeddings.npz"],
    )
    np.testing.assert_allclose(model.predict_proba(scans), read_probabilities("out.csv"), atol=1e-6)
    embeddings = model.transform(scans)
    np.testing.assert_allclose(embeddings, np.load("embeddings.npz")["embeddings"], atol=1e-6)
    assert len(model.get_feature_names_out()) == embeddings.shape[1]
    # The head is linear, so the mean embedding must give the mean logits.
    weights = model.checkpoint_["state_dict"]
    logits = embeddings @ weights["network.head.weight"].numpy().T
    odds = np.exp(logits + weights["network.head.bias"].numpy())
    np.testing.assert_allclose(
        odds / odds.sum(1)[:, None], read_probabilities("out.csv"), atol=1e-4
    )


def test_fit_and_cli_train_identical_weights(manifest):
    table = pd.read_csv(manifest, dtype=str)
    scans, labels, subjects = read_manifest_arrays(manifest)
    model = create_tiny_model("gcjepa").fit(scans, labels, subjects)
    test_manifest = write_dataset(manifest.parent / "more", prefix="other", subjects=1, seed=1)
    test_rows = pd.read_csv(test_manifest).assign(
        split="test", path=lambda rows: "more/" + rows["path"]
    )
    pd.concat([table.assign(split=get_splits(model)), test_rows]).to_csv(manifest, index=False)
    run_command("fit", *TINY_FIT_OPTIONS["gcjepa"], "--data.source", manifest)
    expected = read_checkpoint("checkpoints/gcjepa/version_0/best.ckpt")["state_dict"]
    for name, weights in model.checkpoint_["state_dict"].items():
        np.testing.assert_array_equal(weights, expected[name], name)


def test_loaded_run_matches_cli_and_aligns_regions_by_name(trained_directory, working_directory):
    source, run_directory = (
        trained_directory / "data/scans.csv",
        trained_directory / "checkpoints/gcjepa",
    )
    run_command(
        "predict", "--ckpt_path", run_directory, "--data.source", source, "--output=out.csv"
    )
    frames, labels, subjects = read_manifest_arrays(source)
    model = BrainClassifier.load(run_directory)
    shuffled = [frame[frame.columns[::-1]] for frame in frames]
    np.testing.assert_allclose(
        model.predict_proba(shuffled), read_probabilities("out.csv"), atol=1e-6
    )
    with pytest.raises(InputError, match="its regions are not the expected ones"):
        model.predict([frames[0].rename(columns={"region a": "other"})])
    refitted = clone(model).fit(frames, labels, subjects).checkpoint_
    assert refitted["network"] == model.checkpoint_["network"]


def test_arrays_are_denoised_and_resampled_like_files(working_directory):
    drift = np.linspace(0, 20, 60)[:, None] * np.arange(8)
    manifest = write_dataset(working_directory / "data", transform=lambda values: values + drift)
    scans, labels, subjects = read_manifest_arrays(manifest)
    settings = {"data.read.detrend": True}
    BrainClassifier("linear", settings, repetition_time=2).fit(scans, labels, subjects).save("m")
    run_command(
        *["predict", "--ckpt_path=m", "--data.source", manifest, "--output=out.csv"],
        "--data.read.repetition_time=1.5",
    )
    actual = BrainClassifier.load("m", repetition_time=1.5).predict_proba(scans)
    np.testing.assert_allclose(actual, read_probabilities("out.csv"), atol=1e-6)
    assert np.abs(actual - BrainClassifier.load("m").predict_proba(scans)).max() > 1e-3


@pytest.mark.parametrize("trained_on", ["volumes", "arrays"])
def test_detrending_follows_training_data_for_any_format(trained_on, working_directory):
    region_count = pipelines.VOLUME_LABELS.max()
    drift = np.linspace(0, 5, 60)[:, None] * np.arange(region_count)
    scans = [scan[:, :region_count] + drift for scan in X]
    for index, scan in enumerate(scans):
        pipelines.write_bold(working_directory / f"{index}.nii", scan)
        np.save(f"{index}.npy", scan)
    for source, suffix in {"volumes": "nii", "arrays": "npy"}.items():
        paths = [f"{index}.{suffix}" for index in range(len(X))]
        table = pd.DataFrame({"path": paths, "subject": GROUPS, "label": Y})
        table.to_csv(f"{source}.csv", index=False)
    atlas = f"--data.read.atlas={pipelines.write_volume_atlas(working_directory / 'atlas.nii')}"
    options = [atlas] if trained_on == "volumes" else []
    run_command("fit", "--config=linear", f"--data.source={trained_on}.csv", *options)
    model = BrainClassifier.load("checkpoints/linear")
    assert model.config["data"]["read"]["detrend"] is (trained_on == "volumes")
    for source in (["--data.source=volumes.csv", atlas], ["--data.source=arrays.csv"]):
        run_command("predict", "--ckpt_path=checkpoints/linear", *source, "--output=out.csv")
        np.testing.assert_allclose(
            model.predict_proba(scans), read_probabilities("out.csv"), atol=1e-3
        )


def test_fit_without_groups_reports_unknown_subjects(working_directory):
    BrainClassifier(settings=FAST_SETTINGS).fit(X, Y).save("model.ckpt")
    source = write_dataset(working_directory / "data", seed=1)
    run_command("test", "--ckpt_path=model.ckpt", "--data.source", source, "--output=out.csv")
    assert (
        "subjects not known"
        in json.loads((working_directory / "metrics.json").read_text())["protocol"]
    )


@pytest.mark.parametrize("name", ["recommended", "cpm", "transformer"])
def test_cli_reads_regressor_checkpoint_and_gives_its_predictions(name, working_directory):
    manifest = write_dataset(working_directory / "data", design="trait", subjects=30)
    scans, labels, subjects = read_manifest_arrays(manifest)
    model = create_tiny_model(name, BrainRegressor).fit(scans, labels.astype(float), subjects)
    model.save("model.ckpt")
    run_command("predict", "--ckpt_path=model.ckpt", "--data.source", manifest, "--output=out.csv")
    expected = pd.read_csv("out.csv")[["predicted", "predicted_low", "predicted_high"]]
    for estimator in (model, BrainRegressor.load("model.ckpt")):
        actual = np.c_[estimator.predict(scans), estimator.predict_interval(scans)]
        np.testing.assert_allclose(actual, expected, atol=1e-3)


def test_regressor_and_cli_fit_the_same_model_of_a_label_column(working_directory):
    manifest = write_dataset(working_directory / "data", design="trait", subjects=30)
    options = [f"--data.source={manifest}", "--data.read.label=age", "--data.split.test=0"]
    run_command("fit", "--config=recommended", *options)
    scans, _, subjects = read_manifest_arrays(manifest)
    table = pd.read_csv(manifest, dtype={"subject": str})
    files = table.assign(path="data/" + table["path"])[["path", "subject"]]
    loaded = BrainRegressor.load("checkpoints/recommended")
    expected = BrainRegressor().fit(scans, table["age"], subjects).predict(scans)
    np.testing.assert_allclose(loaded.predict(files), expected, atol=1e-3)
    np.testing.assert_allclose(clone(loaded).fit(files, table["age"]).predict(files), expected)
