"""Family ids from the HCP's table of restricted data."""

import zipfile
from pathlib import Path

import pandas as pd
import pytest
from support import pipelines
from support.commands import run_command
from support.files import read_table
from support.pipelines import load_source

from brain_decoding.errors import InputError
from brain_decoding.splitting.config import SplitConfig
from brain_decoding.splitting.groups import compute_group_ids

RESTRICTED = pd.DataFrame(
    {
        "Subject": [100206, 100307, 100408, 100610],
        "ZygosityGT": [" ", "MZ", "DZ", "MZ"],
        "Family_ID": ["50001_80001", "50002_80002", "50003_80003", "50002_80002"],
    }
)


@pytest.mark.parametrize("option", ["participants", "families"])
def test_family_is_the_default_group_of_an_hcp_directory(tmp_path, option):
    root = pipelines.write_hcp(tmp_path / "HCP", ("100307", "100408", "100610"))
    pipelines.write_dlabel(atlas := tmp_path / "atlas.dlabel.nii")
    RESTRICTED.to_csv(path := tmp_path / "restricted.csv", index=False)
    samples = load_source(root, atlas=str(atlas), tasks="wm", **{option: str(path)})
    assert list(samples.get_column("family")) == list(RESTRICTED["Family_ID"][1:])
    assert ("ZygosityGT" in samples.metadata) == (option == "participants")
    for config in (SplitConfig(), SplitConfig(group="Family_ID")):
        assert list(compute_group_ids(samples, config)) == [0, 1, 0]


def test_family_id_column_of_a_manifest_is_the_family(manifest):
    table = read_table(manifest)
    table.assign(Family_ID=table["subject"].astype(int) // 2).to_csv(manifest, index=False)
    groups = compute_group_ids(load_source(manifest), SplitConfig())
    assert list(groups) == list(table["subject"].astype(int) // 2)


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (RESTRICTED.drop(columns="Family_ID"), "has no family or Family_ID column"),
        (RESTRICTED, "has no family for any of the subjects 000, 001"),
    ],
)
def test_table_without_the_subjects_families_is_rejected(manifest, table, message):
    table.to_csv("restricted.csv", index=False)
    with pytest.raises(InputError, match=message):
        load_source(manifest, families="restricted.csv")


@pytest.mark.parametrize("option", ["participants", "families"])
def test_checkpoints_hold_no_restricted_value(manifest, option):
    subjects = read_table(manifest)["subject"].unique()
    families = [f"confidential_{int(subject) // 2}" for subject in subjects]
    table = pd.DataFrame({"Subject": subjects, "Family_ID": families, "Race": "confidential"})
    table.to_csv("confidential.csv", index=False)
    options = f"--data.source={manifest}", f"--data.read.{option}=confidential.csv"
    run_command("fit", "--config=linear", *options)
    assert "grouped by family" in Path("logs/linear/version_0/metrics.json").read_text()
    for name in ("best", "last"):
        with zipfile.ZipFile(f"checkpoints/linear/version_0/{name}.ckpt") as archive:
            assert b"confidential" not in b"".join(map(archive.read, archive.namelist()))
