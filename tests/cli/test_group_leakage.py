"""No relative of a training subject is scored as held out."""

import json
from pathlib import Path

import numpy as np
import pytest
from support.commands import TINY_FIT_OPTIONS, run_command
from support.files import read_table, write_dataset

from brain_decoding import BrainDataModule
from brain_decoding.splitting import groups


def write_families(manifest, families, name="families.csv"):
    table = read_table(manifest)
    table.assign(family=table["subject"].map(families)).to_csv(
        manifest.with_name(name), index=False
    )
    return manifest.with_name(name)


def read_subjects(run_directory, split):
    table = read_table(run_directory / "split.csv")
    return sorted(set(table["subject"][table["split"] == split]))


@pytest.fixture
def family_run(manifest):
    source = write_families(manifest, lambda subject: f"family {subject}")
    run_command("fit", "--config=linear", "--data.source", source)
    return Path("logs/linear/version_0")


def test_edited_family_column_excludes_new_relatives(manifest, family_run, get_error_message):
    (relative, stranger), trained = (read_subjects(family_run, name) for name in ("test", "train"))
    write_families(
        manifest, lambda subject: f"family {trained[0] if subject == relative else subject}"
    )
    run_command("test", "--ckpt_path=checkpoints/linear", "--output=scored")
    assert set(read_table("scored/predictions.csv")["subject"]) == {stranger}
    assert "groups" in get_error_message("fit", "--ckpt_path=checkpoints/linear")


def test_source_without_the_column_is_not_reported_as_grouped(
    family_run, working_directory, caplog
):
    source = write_dataset(working_directory / "new", prefix="new", seed=1)
    run_command(
        "test", "--ckpt_path=checkpoints/linear", "--data.source", source, "--output=scored"
    )
    assert "family" in json.loads((family_run / "metrics.json").read_bytes())["protocol"]
    assert "family" not in json.loads(Path("scored/metrics.json").read_bytes())["protocol"]
    assert "has no family column" in caplog.text


def test_rescaled_and_trimmed_copies_of_training_scans_are_excluded(family_run, working_directory):
    source = write_dataset(
        working_directory / "copy", prefix="new", transform=lambda x: np.round(500 + 9 * x[4:], 1)
    )
    run_command(
        "test", "--ckpt_path=checkpoints/linear", "--data.source", source, "--output=scored"
    )
    expected = {f"new{subject}" for subject in read_subjects(family_run, "test")}
    assert set(read_table("scored/predictions.csv")["subject"]) == expected


def test_stored_splits_that_divide_a_person_are_restored(manifest, monkeypatch):
    table = read_table(manifest)
    table["subject"] += "_ses-" + table["label"].str[-1]
    table.to_csv(manifest, index=False)
    with monkeypatch.context() as patch:  # format 1 took each session for a subject
        patch.setattr(groups, "parse_person_id", str)
        stored = BrainDataModule(manifest).state_dict()
    resumed = BrainDataModule(manifest)
    assert resumed.state_dict()["splits"] != stored["splits"]
    resumed.load_state_dict(stored)
    assert resumed.split_plan.splits.tolist() == stored["splits"].split()


def test_encoder_that_saw_a_relative_is_refused(
    trained_directory, working_directory, get_error_message
):
    logs = trained_directory / "logs/gcjepa/version_0"
    relative, trained = read_subjects(logs, "test")[0], read_subjects(logs, "train")[0]
    table = read_table(logs / "split.csv")
    table["path"] = f"{trained_directory}/data/" + table["path"]
    table["family"] = table["subject"].replace({relative: trained})
    table.loc[table["subject"] == trained, "split"] = "unused"
    table.to_csv("families.csv", index=False)
    options = (
        "--data.source=families.csv",
        f"--pretrain.encoder_from={trained_directory}/checkpoints/gcjepa",
    )
    assert f"test subjects ({relative})" in get_error_message(
        "fit", *TINY_FIT_OPTIONS["gcjepa"], *options
    )
