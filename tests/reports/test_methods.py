"""Every sentence of the Methods text is true of its runs, and every citation has an entry."""

import html
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from support import pipelines
from support.commands import TINY_FIT_OPTIONS, run_command
from support.files import read_table, write_dataset
from support.methods_claims import CITATION, Provenance, check_methods

from brain_decoding.modules import activation_ensemble, linear_fit
from brain_decoding.reports.methods.phrases import format_range, qualify_statement
from brain_decoding.reports.references import (
    find_cited_keys,
    format_bibtex,
    format_citation,
    load_references,
)
from brain_decoding.splitting import splitters
from brain_decoding.studies.workers import Worker

FIT_DIRECTORY = Path("logs/run/version_0")
FIT = "fit", "--name=run"
CROSSVAL = "crossval", "--output=out", "--workers=1"
SOURCE = "--data.source=data/scans.csv"


@pytest.fixture
def check_command(working_directory, monkeypatch):
    """Return a function that runs a command, checks its Methods text and returns that."""
    tuning = []

    def record_folds(module, name, count_folds):
        split = getattr(module, name)

        def split_and_record(groups, *args):
            tuning.append((count_folds(folds := split(groups, *args)), len(set(groups))))
            return folds

        monkeypatch.setattr(module, name, split_and_record)

    # Runs train in this process, where the splitters are recorded.
    monkeypatch.setattr(Worker, "run_task", lambda _, function, job, root: job.run(root))
    record_folds(linear_fit, "assign_stratified_tuning_folds", lambda folds: len(set(folds)))
    record_folds(splitters, "create_group_kfold_indices", len)

    def check(*arguments, **inputs):
        # Jobs cache their samples by the source's name, which must differ between tests.
        run_command(*(a.replace("=data/", f"={working_directory}/data/") for a in arguments))
        directory = FIT_DIRECTORY if arguments[0] == "fit" else Path("out")
        text = (
            (directory / "methods.txt").read_text(encoding="utf-8").partition("\nReferences\n")[0]
        )
        check_methods(text, Provenance(directory, {"frames": [60]} | inputs, tuning))
        assert_bibliography(text, (directory / "methods.bib").read_text(encoding="utf-8"))
        page = html.unescape((directory / "report.html").read_text(encoding="utf-8"))
        assert all(f"<p>{paragraph}</p>" in page for paragraph in text.strip().split("\n\n"))
        return text

    return check


def assert_bibliography(text, bibliography):
    cited = {(re.search(r"[A-Z]\w+", c)[0], c[-4:]) for c in re.findall(CITATION, text)}
    entries = re.findall(r"author = \{(\w+),.*\n  year = \{(\d+)\}", bibliography)
    assert sorted(entries) == sorted(cited)


def test_single_split_with_more_subjects_than_tuning_folds(check_command):
    write_dataset(Path("data"), subjects=30)
    text = check_command(*FIT, "--config=recommended", "--data.features.activation=false", SOURCE)
    assert "cross-validated in 20 folds by subject" in text
    assert "test subjects (n = 6)" in text


@pytest.mark.parametrize(("min_large_samples", "fold_count"), [(4000, 5), (10, 3)])
def test_discriminant_folds(check_command, monkeypatch, min_large_samples, fold_count):
    monkeypatch.setattr(activation_ensemble, "MIN_LARGE_SAMPLES", min_large_samples)
    options = [f"--data.simulation.{x}" for x in ("design=blocks", "subjects=10", "regions=8")]
    text = check_command(*FIT, "--config=recommended", *options)
    assert f"discriminants of activation (cross-validated in {fold_count} folds by subject)" in text


def test_cross_validation_by_family(check_command):
    table = read_table(manifest := write_dataset(Path("data"), subjects=12))
    table.assign(family=table["subject"].astype(int) // 2).to_csv(manifest, index=False)
    options = "--data.split.folds=3", "--data.split.seed=4", "--data.window=40", "--baselines=false"
    text = check_command(*CROSSVAL, "--config=linear", SOURCE, *options)
    assert "(4 folds by family group)" in text  # and not the config's 5


def test_leave_one_site_out_with_a_short_site(check_command):
    table = read_table(manifest := write_dataset(Path("data"), subjects=12))
    table["site"] = np.repeat(["short", "b", "c", "d"], 9)
    for path in table["path"][:9]:
        np.save(f"data/{path}", np.load(f"data/{path}")[:35])
    table.to_csv(manifest, index=False)
    options = "--data.split.folds=site", "--data.window=50", "--baselines=false"
    text = check_command(
        *CROSSVAL, "--config=linear", SOURCE, *options, frames=[35] * 9 + [60] * 27
    )
    assert "We tested 9 samples on fewer frames" in text


def test_leave_one_run_out_within_subjects(check_command):
    simulation = {
        "design": "blocks",
        "subjects": 2,
        "runs": 3,
        "regions": 8,
        "tasks": 2,
        "signal": 3,
    }
    options = [f"--data.simulation.{name}={value}" for name, value in simulation.items()]
    options += ["--data.split.within=subject", "--baselines=false", "--across_orders=false"]
    text = check_command(*CROSSVAL, "--config=linear_activation", *options)
    assert "3 held-out folds per subject (leave-one-run-out)" in text
    assert "bootstrap" not in text


def test_papers_protocol(check_command):
    write_dataset(Path("data"))
    text = check_command(*FIT, *TINY_FIT_OPTIONS["gcn"], "--config=protocols/paper", SOURCE)
    assert "Subjects were not held out" in text


def test_denoised_images_cut_by_events(check_command):
    runs, onsets = [(f"sub-0{index}", "motor") for index in range(6)], [50, 70, 90, 110]
    root = pipelines.write_fmriprep(Path("fmriprep"), runs, ["MNI152NLin6Asym"], frame_count=70)
    for path in root.rglob("*.dtseries.nii"):
        path.unlink()
    for index, (subject, task) in enumerate(runs):
        events = zip(onsets, [16] * 4, np.roll(list("aabb"), index), strict=True)
        pipelines.write_events(root / f"{subject}/func/{subject}_task-{task}_events.tsv", *events)
    pipelines.write_volume_atlas(Path("atlases/six.nii.gz"))
    read = {"atlas": "atlases/six.nii.gz", "events": True, "delay": 4, "confounds": "csf,rot_x"}
    read |= {"high_pass": 0.01, "max_displacement": 0.5}
    text = check_command(
        *[*FIT, "--config=recommended", "--data.source=fmriprep"],
        *(f"--data.read.{name}={value}" for name, value in read.items()),
        onsets=onsets,
        repetition_time=2,
        confound_count=2,
        censored=(6 * 3, 6 * 70),  # two non-steady frames and one with motion
    )
    for phrase in ("delay of 4 s", "atlas six.nii.gz", "Butterworth", "no confidence intervals"):
        assert phrase in text

    # A manifest's own frames take precedence over the events, and get no delay.
    table = pd.read_csv(FIT_DIRECTORY / "split.csv")[["path", "subject", "label", "start", "stop"]]
    table.to_csv("fmriprep/blocks.csv", index=False)
    options = "--data.read.events=true", "--data.read.atlas=atlases/six.nii.gz"
    run_command(*FIT, "--config=linear", "--data.source=fmriprep/blocks.csv", *options)
    assert "delay" not in Path("logs/run/version_1/methods.txt").read_text(encoding="utf-8")


def test_regression_with_covariates_and_baselines(check_command):
    write_dataset(Path("data"), design="trait", subjects=40)
    options = "--data.adjust_for=age,site", "--data.split.folds=2"
    text = check_command(*CROSSVAL, "--config=recommended", SOURCE, *options)
    for phrase in ("We predicted", "ComBat", "Shen et al. 2017", "prediction intervals", "Holm"):
        assert phrase in text


def test_pretrained_network_regression_with_withheld_labels(check_command):
    write_dataset(Path("data"), design="trait", subjects=30)
    options = "--data.split.label_share=0.5", "--data.read.label=age"
    text = check_command(*FIT, *TINY_FIT_OPTIONS["gcjepa"], SOURCE, *options)
    assert "best validation loss" in text  # although the config monitors the accuracy


def test_each_citation_identifies_one_work():
    for key in load_references():
        assert find_cited_keys(f"as before ({format_citation(key)}).") == [key]
        entry = format_bibtex(key)
        assert entry.count("{") == entry.count("}")
        assert not re.search(r"(?<!\\)[&%#]", entry)


def test_phrases_give_ranges_and_counts():
    assert [format_range(v, "fold") for v in ([1], [3, 3], [5, 1])] == [
        "1 fold",
        "3 folds",
        "1 to 5 folds",
    ]
    statements = [qualify_statement("x", flags) for flags in ([1, 1], [1, 0], [0, 0])]
    assert statements == ["x", "x (in 1 of 2 models)", ""]
