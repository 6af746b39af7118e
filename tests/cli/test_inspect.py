"""The `inspect` command."""

import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from support import pipelines
from support.commands import run_command
from support.files import read_table, write_dataset
from support.pipelines import generate_series, load_source


@pytest.fixture
def run_inspect(working_directory, capsys):
    def capture_output(source, *options, status=0):
        run_command("inspect", "--data.source", source, *options, status=status)
        return " ".join(capsys.readouterr().out.split())

    return capture_output


def test_summary_lists_contents_and_reading_steps(working_directory, run_inspect):
    def generate_with_missing_region(seed):
        return np.where(np.arange(6) == 1, np.nan, generate_series(seed))

    text = run_inspect(
        pipelines.write_xcpd(working_directory / "xcp_d", values=generate_with_missing_region)
    )
    for expected in (
        "(BIDS derivatives) samples 8 series, of 2 subjects",
        "read as text, header, outliers.tsv (8 scans)",
        "regions 6, named LH_Vis_1",
        "LH_Vis_2 (8)",
        "frames 40; repetition time 2 s",
        "nback 4 samples, 2 subjects, 40 frames",
        "2 subject(s) are too few",
    ):
        assert expected in text


def test_summary_gives_default_and_longest_window(manifest, run_inspect):
    assert "windows of 40 frames; for recommended and linear, 60 frames" in run_inspect(manifest)


def test_all_errors_are_listed(manifest, run_inspect):
    scans = sorted(manifest.parent.glob("*.npy"))
    scans[0].unlink()
    np.save(scans[1], np.load(scans[1]).T)
    np.save(scans[2], np.load(scans[2]) * np.inf)
    scans[3].write_text("truncated")
    errors = run_inspect(manifest, status=1).partition("Errors")[2]
    for cause in ("000.npy: no such", "001.npy: found 60", "002.npy: found inf", "003.npy: not a"):
        assert cause in errors


def test_errors_are_listed_when_no_sample_is_valid(manifest, run_inspect):
    for path in manifest.parent.glob("*.npy"):
        path.write_text("truncated")
    text = run_inspect(manifest, status=1)
    assert "Errors" in text
    assert text.count(".npy: not a") == 30


def test_confounds_and_duplicates_are_reported_without_false_positives(
    working_directory, manifest, run_inspect
):
    table = read_table(manifest)
    table.assign(age=np.random.default_rng(0).normal(size=30)).to_csv(manifest, index=False)
    assert "Warnings" not in run_inspect(manifest)
    confounded = write_dataset(working_directory / "confounded", frames=None)
    table["scanner"] = table["label"].map({"task_1": "A", "task_2": "B", "task_3": "B"})
    table.loc[3, "path"] = table.loc[0, "path"]
    table.to_csv(confounded, index=False)
    text = run_inspect(confounded)
    assert re.search(r"run length alone predicts the label \(.* 1.000 \[.*\], chance 0.333", text)
    assert "column scanner alone predicts" in text
    assert "are identical, so their subjects count as one" in text


def test_written_manifest_loads_same_samples_from_another_directory(
    working_directory, run_inspect, get_error_message
):
    root = pipelines.write_hcp(working_directory / "HCP")
    atlas = str(pipelines.write_dlabel(working_directory / "a.dlabel.nii"))
    run_inspect(
        "HCP", "--data.read.atlas", atlas, "--data.read.events=true", "--output=lists/m.csv"
    )
    assert list(read_table("lists/m.csv"))[:2] == ["path", "subject"]
    blocks = load_source(root, atlas=atlas, events=True)
    assert load_source("lists/m.csv", atlas=atlas).fingerprint == blocks.fingerprint
    assert "exists" in get_error_message("inspect", "--data.source=HCP", "--output=lists/m.csv")


def test_formula_like_label_is_escaped_and_round_trips(working_directory, run_inspect):
    np.save(pipelines.create_parent(working_directory / "007/=1+1.npy"), generate_series(0))
    run_inspect("{subject}/{label}.npy", "--output=m.tsv")
    assert Path("m.tsv").read_text().splitlines()[1] == "007/=1+1.npy\t007\t'=1+1"
    assert list(load_source("m.tsv").labels) == ["=1+1"]


def test_accepts_config_and_built_in_source(run_inspect):
    assert "21 series, of 3 subjects" in run_inspect(
        "simulated", "--config=gcjepa", "--data.simulation.subjects=3"
    )


@pytest.mark.parametrize(
    ("option", "cause"),
    [
        ("--data.source=", "Pass --data.source"),
        ("--data.read.layout=sideways", "data.read.layout"),
        ("--data.read.repetition_time=720", "Use seconds"),
        ("--data.read.participants=absent.tsv", "--data.read.participants absent.tsv"),
        ("--data.read.tasks=rest", "--data.read.classes"),
        ("--data.source=neurograph:HCPActivity", "neurograph:HCPTask"),
    ],
)
def test_invalid_option_is_named_in_error(manifest, get_error_message, option, cause):
    assert cause in get_error_message("inspect", "--data.source", manifest, option)


def test_heavy_libraries_are_not_imported(manifest):
    script = (
        "import sys; from brain_decoding.cli import main;"
        f"assert main(['inspect', '--data.source', {str(manifest)!r}]) == 0;"
        "assert not {'torch', 'sklearn', 'scipy.stats', 'nilearn', 'h5py'} & set(sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0
