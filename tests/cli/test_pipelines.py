"""Every command of docs/pipelines.md, on a directory in that pipeline's layout."""

import re
import shlex
from pathlib import Path

import numpy as np
import pytest
import scipy.io
from support import pipelines
from support.commands import run_command
from support.files import read_table
from support.pipelines import generate_series

PAGE = Path(__file__).parents[2] / "docs/pipelines.md"
COMMANDS = [
    shlex.split(line) for line in re.findall("^brain-decoding (.*)", PAGE.read_text(), re.M)
]
SUMMARY_COMMANDS = [c for c in COMMANDS if c[0] == "inspect" and "--output" not in c]
COMMANDS = [command for command in COMMANDS if command not in SUMMARY_COMMANDS]
RUNS = [(f"sub-{index}", task) for index in range(6) for task in pipelines.TASKS]


@pytest.fixture(scope="module")
def sources_root(tmp_path_factory):
    root = tmp_path_factory.mktemp("sources_root")
    pipelines.write_xcpd(root / "xcp_d", RUNS)
    groups = [(f"sub-{index}", "ab"[index % 2]) for index in range(6)]
    pipelines.write_tsv(root / "xcp_d/participants.tsv", groups, ["participant_id", "group"])
    pipelines.write_fmriprep(root / "fmriprep", RUNS[:6])
    pipelines.write_volume_atlas(root / "atlas.nii.gz")
    pipelines.write_volume_atlas(root / "mask.nii.gz")
    pipelines.write_dlabel(root / "atlas.dlabel.nii")
    pipelines.write_hcp(root / "HCP", ("1", "2", "3"))
    (root / "restricted.csv").write_text("Subject,Family_ID\n1,51_81\n2,52_82\n3,53_83\n")
    pipelines.write_abide(root / "ABIDE_pcp", subject_count=8)
    pipelines.write_cpac(root / "cpac", RUNS[:6])
    pipelines.write_adhd200(root / "ADHD200", [0, 0, 1, 3] * 2)
    for task in pipelines.TASKS:
        blocks = (10, 20, "face"), (40, 20, "house"), (70, 20, "shoe")
        pipelines.write_events(root / f"raw/task-{task}_events.tsv", *blocks)
        stack = np.stack([generate_series((task, index)).T for index in range(4)])
        scipy.io.savemat(pipelines.create_parent(root / f"stacks/{task}.mat"), {"tc": stack})
    for subject, task in RUNS[:6]:
        values, stem = generate_series((subject, task)), f"{subject}/func/{subject}_task-{task}"
        giga_path = f"{stem}_seg-Schaefer2018100Parcels7Networks_desc-denoiseSimple_timeseries.tsv"
        pipelines.write_tsv(root / "giga_connectome" / giga_path, values)
        halfpipe = f"derivatives/halfpipe/{stem}_feature-aCompCor_atlas-a_timeseries.tsv"
        pipelines.write_tsv(root / halfpipe, values, header=False)
        np.save(pipelines.create_parent(root / f"scans/{subject}/{task}.npy"), values)
        statmap = f"first_level/{stem}_contrast-face_stat-effect_statmap.nii.gz"
        pipelines.write_bold(root / statmap, values[:1])
        name = {"nback": "WM", "rest": "MOTOR"}[task]
        neuromatch = root / f"hcp_task/subjects/{subject[-1]}/{name}/tfMRI_{name}_LR"
        np.save(pipelines.create_parent(neuromatch / "data.npy"), values.T)
        pipelines.write_ev_files(neuromatch / "EVs")
    return root


@pytest.mark.parametrize("command", SUMMARY_COMMANDS, ids=" ".join)
def test_documented_inspection_describes_the_features(sources_root, monkeypatch, capsys, command):
    monkeypatch.chdir(sources_root)
    run_command(*command)
    expected = "6 activation maps (contrast)" if "activation" in command else "24 voxels"
    assert expected in capsys.readouterr().out


@pytest.mark.parametrize("command", COMMANDS, ids=" ".join)
def test_documented_command_trains_and_holds_subjects_out(sources_root, monkeypatch, command):
    monkeypatch.chdir(sources_root)
    if command[0] == "inspect":
        Path("scans.csv").unlink(missing_ok=True)
        run_command(*command)
        assert len(read_table("scans.csv")) == 6
        return
    if "scans.csv" in command and not Path("scans.csv").exists():
        run_command(*COMMANDS[-2])
    name = f"run{COMMANDS.index(command)}"
    run_command(*command, "--name", name)
    split = read_table(f"logs/{name}/version_0/split.csv")
    assert set(split["split"]) == {"train", "val", "test"}
    assert split["label"].nunique() == 2
    assert (split.groupby("subject")["split"].nunique() == 1).all()
