import json
import re
import shutil
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from support import commands
from support.commands import run_command
from support.files import read_table, write_dataset


@pytest.fixture
def checkpoint_path(trained_directory, working_directory):
    """A copy of the checkpoint, without its run.json."""
    return shutil.copy(trained_directory / "checkpoints/gcjepa/version_0/best.ckpt", "model.ckpt")


@pytest.fixture
def predict_probabilities(checkpoint_path):
    return partial(commands.predict_probabilities, checkpoint_path)


@pytest.fixture
def scan(trained_directory):
    return pd.read_csv(trained_directory / "data/scan000.tsv", sep="\t")


def test_predictions_keep_manifest_columns_and_order(trained_directory, predict_probabilities):
    paths = [trained_directory / f"data/scan00{k}.tsv" for k in (5, 0, 2)]
    pd.DataFrame({"site": ["007", "=1+1", "-3"], "path": paths}).to_csv("new.csv", index=False)
    predict_probabilities("new.csv")
    table = read_table("out.csv")
    assert list(table)[:4] == ["site", "path", "predicted", "p_task_1"]
    assert list(table["path"]) == list(map(str, paths))
    assert list(table["site"]) == ["007", "'=1+1", "-3"]
    assert not Path("metrics.json").exists()


@pytest.mark.parametrize("sample_count", [1, 10])
def test_predict_prints_class_and_probability_of_few_samples(
    trained_directory, predict_probabilities, capsys, sample_count
):
    paths = [trained_directory / f"data/scan{index:03d}.tsv" for index in range(sample_count)]
    pd.DataFrame({"path": paths}).to_csv("new.csv", index=False)
    probabilities = predict_probabilities("new.csv" if sample_count > 1 else paths[0])
    table = read_table("out.csv")
    printed = re.findall(r"(\S+)  probability (\S+)  (.+)", capsys.readouterr().out)
    top_probabilities = [f"{value:.3f}" for value in probabilities.max(axis=1)]
    assert printed == list(zip(table["predicted"], top_probabilities, table["path"], strict=True))


def test_predict_prints_class_counts_of_many_samples(
    trained_directory, predict_probabilities, capsys
):
    predict_probabilities(trained_directory / "data/scans.csv")
    output, predicted = capsys.readouterr().out, list(read_table("out.csv")["predicted"])
    expected = [(name, str(predicted.count(name))) for name in ("task_1", "task_2", "task_3")]
    assert re.findall(r"(task_\d)  (\d+) samples?\n", output) == expected
    assert "probability" not in output


def test_prediction_is_invariant_to_batch_scale_and_region_order(
    trained_directory, predict_probabilities, scan
):
    in_batch = predict_probabilities(trained_directory / "data/scans.csv")[:1]
    variants = {"same": scan, "scaled": scan * 1000 + 5000, "reordered": scan.iloc[:, ::-1]}
    for name, variant in variants.items():
        variant.to_csv(f"{name}.csv", index=False)
        np.testing.assert_allclose(predict_probabilities(f"{name}.csv"), in_batch, atol=1e-5)
    np.testing.assert_allclose(
        predict_probabilities("same.csv", "--data.batch_size=1"), in_batch, atol=1e-5
    )


def test_short_sample_is_noted_and_very_short_sample_is_refused(
    checkpoint_path, predict_probabilities, scan, get_error_message
):
    Path("scans").mkdir()
    np.save("scans/long.npy", scan)
    np.save("scans/short.npy", scan[:30])
    predict_probabilities("scans")
    assert [bool(note) for note in read_table("out.csv")["prediction_note"]] == [False, True]
    np.save("scans/short.npy", scan[:10])
    assert "short.npy (10 frames)" in get_error_message(
        "predict", "--ckpt_path", checkpoint_path, "--data.source=scans"
    )


def test_incompatible_samples_are_refused(checkpoint_path, scan, get_error_message):
    command = "predict", "--ckpt_path", checkpoint_path, "--data.source"
    np.save("fewer.npy", scan.iloc[:, :7])
    assert "found 7 regions" in get_error_message(*command, "fewer.npy")
    np.save("transposed.npy", scan.T)
    assert "--data.read.layout" in get_error_message(*command, "transposed.npy")
    scan.rename(columns={"region a": "other"}).to_csv("renamed.csv", index=False)
    assert "other" in get_error_message(*command, "renamed.csv")
    np.save("matrix.npy", scan.corr())
    assert "trained on series" in get_error_message(
        *command, "matrix.npy", "--data.kind=connectivity"
    )


@pytest.mark.parametrize(("command", "split_name"), [("validate", "val"), ("test", "test")])
def test_training_split_is_restored_from_another_directory(
    trained_directory, working_directory, command, split_name
):
    run_command(command, "--ckpt_path", trained_directory / "checkpoints/gcjepa", "--config=gcjepa")
    split = read_table(trained_directory / "logs/gcjepa/version_0/split.csv")
    scored = read_table(f"logs/{command}_0/predictions.csv")
    assert list(scored["path"]) == list(split["path"][split["split"] == split_name])


def test_training_subjects_are_excluded_even_under_other_ids(
    checkpoint_path, working_directory, get_error_message
):
    manifest = write_dataset(
        working_directory / "more", suffix=".tsv", prefix="renamed", subjects=12
    )
    run_command(
        "test", "--ckpt_path", checkpoint_path, "--data.source", manifest, "--output=out.csv"
    )
    assert read_table("out.csv")["subject"].nunique() == 2 + 2
    assert json.loads(Path("metrics.json").read_text())["scans_left_out_as_seen"] == 8 * 3

    table = read_table(manifest)
    table[~table["subject"].isin(read_table("out.csv")["subject"])].to_csv(manifest, index=False)
    assert "trained on all" in get_error_message(
        "test", "--ckpt_path", checkpoint_path, "--data.source", manifest
    )


def test_predict_labels_metrics_that_are_not_held_out(trained_directory, predict_probabilities):
    predict_probabilities(trained_directory / "data/scans.csv")
    metrics = json.loads(Path("metrics.json").read_text())
    expected = json.loads((trained_directory / "logs/gcjepa/version_0/metrics.json").read_text())
    assert metrics["protocol"].startswith("not held out: 24 samples")
    assert metrics["unseen_subjects"]["accuracy"] == expected["accuracy"]


def test_option_fixed_by_checkpoint_is_refused(checkpoint_path, get_error_message):
    assert "--data.window 20 (was auto)" in get_error_message(
        "test", "--ckpt_path", checkpoint_path, "--data.window=20"
    )


def test_output_never_replaces_an_input(checkpoint_path, manifest, get_error_message):
    before = manifest.read_text()
    command = "predict", "--ckpt_path", checkpoint_path, "--data.source", manifest, "--output"
    assert "--output" in get_error_message(*command, manifest)
    assert "--output" in get_error_message(*command, checkpoint_path)
    assert manifest.read_text() == before


def test_validate_excludes_test_samples_of_reordered_manifest(trained_directory, checkpoint_path):
    table = read_table(trained_directory / "data/scans.csv")
    table.assign(path=f"{trained_directory}/data/" + table["path"])[::-1].to_csv(
        "reversed.csv", index=False
    )
    run_command(
        "validate", "--ckpt_path", checkpoint_path, "--data.source=reversed.csv", "--output=out.csv"
    )
    split = read_table(trained_directory / "logs/gcjepa/version_0/split.csv")
    assert set(read_table("out.csv")["subject"]) == set(split["subject"][split["split"] == "val"])


def test_validate_excludes_test_subjects_with_changed_scans(
    working_directory, checkpoint_path, get_error_message
):
    changed = write_dataset(
        working_directory / "changed", suffix=".tsv", transform=lambda values: values + 1
    )
    message = get_error_message(
        "validate", "--ckpt_path", checkpoint_path, "--data.source", changed
    )
    assert "none of the run's validation samples" in message
    extended = write_dataset(working_directory / "extended", suffix=".tsv", subjects=12, seed=1)
    run_command(
        "validate", "--ckpt_path", checkpoint_path, "--data.source", extended, "--output=out.csv"
    )
    assert set(read_table("out.csv")["subject"]) == {"010", "011"}


def test_only_metrics_of_earlier_predictions_are_replaced_or_removed(
    trained_directory, checkpoint_path, predict_probabilities, get_error_message
):
    command = (
        "predict",
        "--ckpt_path",
        checkpoint_path,
        "--data.source",
        trained_directory / "data/scans.csv",
    )
    assert "holds a run's" in get_error_message(
        *command, "--output", trained_directory / "logs/gcjepa/version_0"
    )
    predict_probabilities(trained_directory / "data/scans.csv")
    predict_probabilities(trained_directory / "data/scan000.tsv")
    assert not Path("metrics.json").exists()
    Path("metrics.json").write_text('{"user": 1}')
    assert "metrics.json exists, and is not" in get_error_message(*command, "--output=out.csv")


def test_predictions_file_in_source_directory_is_not_read_as_manifest(predict_probabilities, scan):
    for count in (1, 2):
        np.save(f"scan{count}.npy", scan)
        assert len(predict_probabilities(".")) == count


def test_checkpoint_without_run_description_requires_a_source(
    trained_directory, checkpoint_path, get_error_message
):
    assert str(trained_directory).encode() not in Path(checkpoint_path).read_bytes()
    assert "Pass --data.source" in get_error_message("test", "--ckpt_path", checkpoint_path)
    assert "--data.source" in get_error_message("fit", "--ckpt_path", checkpoint_path)
    source = trained_directory / "data/scans.csv"
    run_command("test", "--ckpt_path", checkpoint_path, "--data.source", source, "--output=out.csv")
    expected = (trained_directory / "logs/gcjepa/version_0/predictions.csv").read_text()
    assert Path("out.csv").read_text() == expected


def test_copied_checkpoint_finds_its_source_through_local_run_description(
    trained_directory, checkpoint_path
):
    run_directory = Path("checkpoints/gcjepa/version_0")
    run_directory.mkdir(parents=True)
    shutil.copy(trained_directory / run_directory / "run.json", run_directory)
    run_command("test", "--ckpt_path", checkpoint_path, "--output=out.csv")
    expected = (trained_directory / "logs/gcjepa/version_0/predictions.csv").read_text()
    assert Path("out.csv").read_text() == expected


@pytest.mark.parametrize("option", ["--trainer.precision=foo", "--output=out/metrics.json"])
def test_invalid_scoring_option_is_named(
    trained_directory, working_directory, get_error_message, option
):
    message = get_error_message(
        "test", "--ckpt_path", trained_directory / "checkpoints/gcjepa", option
    )
    assert option.partition("=")[0] in message
