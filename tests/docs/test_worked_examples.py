"""Each example of docs/examples.md, from simulated files with a known effect to its report."""

import json
import re
from pathlib import Path

import nibabel
import numpy as np
import pytest
from support import pipelines
from support.commands import run_command
from support.markdown import ROOT, extract_code_blocks

from brain_decoding.readers.simulator import SimulationConfig
from brain_decoding.readers.simulator_activation import generate_runs
from brain_decoding.readers.simulator_trait import generate_trait_runs
from brain_decoding.readers.simulator_voxels import VoxelGrid

SECTIONS = dict(
    section.split("\n", 1) for section in (ROOT / "docs/examples.md").read_text().split("\n## ")[1:]
)
CONDITIONS = np.array(["face", "house", "cat"])
SHORT_CROSSVAL_OPTIONS = ("--workers=1", "--data.split.folds=2")


def write_xcpd_run(root, stem, scan):
    path = root / f"{stem}_space-fsLR_seg-Gordon_stat-mean_timeseries.tsv"
    pipelines.write_tsv(path, scan.values, pipelines.REGION_NAMES)
    pipelines.write_json(path.with_suffix(".json"), RepetitionTime=scan.repetition_time)


def write_schedule(path, schedule):
    labels = CONDITIONS[schedule.conditions]
    durations = [schedule.duration] * len(labels)
    pipelines.write_events(path, *zip(schedule.onsets, durations, labels, strict=True))


def write_study():
    config = SimulationConfig(design="blocks", subjects=6, runs=2, tasks=3, regions=6, signal=3)
    for row, scan, schedule in generate_runs(config):
        subject = f"sub-{row['subject'][-2:]}"
        stem = f"{subject}/func/{subject}_task-objects_run-{row['run']}"
        write_xcpd_run(Path("study/derivatives/xcp_d"), stem, scan)
        write_schedule(Path(f"study/{stem}_events.tsv"), schedule)


def write_haxby():
    config = SimulationConfig(design="blocks", subjects=1, runs=5, tasks=3, voxels=40, signal=2)
    mask = VoxelGrid(config.voxels).mask
    pipelines.write_volume_atlas(Path("haxby/mask.nii.gz"), mask.astype(np.int16))
    for row, scan, schedule in generate_runs(config):
        stem = f"haxby/sub-1_task-objects_run-0{row['run']}"
        volumes = np.zeros((*mask.shape, len(scan.values)), np.float32)
        volumes[mask] = scan.values.T
        image = nibabel.Nifti1Image(volumes, np.eye(4))
        image.header.set_zooms((1, 1, 1, scan.repetition_time))
        image.header.set_xyzt_units("mm", "sec")
        image.to_filename(f"{stem}_bold.nii.gz")
        write_schedule(Path(f"{stem}_events.tsv"), schedule)


def write_cohort():
    root, rows = Path("cohort/xcp_d"), []
    config = SimulationConfig(design="trait", subjects=48, regions=6, signal=1.5, sites=2)
    for row, scan in generate_trait_runs(config):
        subject = f"sub-{row['subject'][-2:]}"
        write_xcpd_run(root, f"{subject}/func/{subject}_task-rest", scan)
        rows.append((subject, round(float(row["label"])), row["age"], row["site"]))
    pipelines.write_tsv(root / "participants.tsv", rows, ["participant_id", "iq", "age", "site"])


EXAMPLES = {
    "Conditions from a pipeline's directory": (write_study, "conditions", "accuracy", 0.6),
    "Voxels within a subject": (write_haxby, "objects", "accuracy", 0.6),
    "A trait with covariates": (write_cohort, "iq", "r", 0.5),
}
"""By heading: the writer of the input, the output directory, a metric and its minimum."""


@pytest.mark.parametrize("heading", SECTIONS)
def test_example_finds_the_effect_and_writes_what_it_describes(heading, working_directory):
    write_input, output_directory, metric, minimum = EXAMPLES[heading]
    write_input()
    (page := Path("section.md")).write_text(text := SECTIONS[heading])
    for block in extract_code_blocks(page):
        for _, *args in block.iter_commands():
            run_command(*args, *(SHORT_CROSSVAL_OPTIONS if args[0] == "crossval" else ()))
    assert json.loads(Path(output_directory, "metrics.json").read_bytes())[metric] > minimum
    report = Path(output_directory, "report.html").read_text()
    section_titles = re.findall(r"^\| \*\*(.+?)\*\* \|", text, re.M)
    assert set(section_titles) <= set(re.findall(r"<h2[^>]*>(.+?)</h2>", report))
    assert section_titles
    for name in re.findall(r"`(\w+/[\w/]+\.(?:html|csv|svg|txt))`", text):
        assert Path(name).is_file(), name
