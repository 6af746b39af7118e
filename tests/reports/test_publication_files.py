"""The vector figures and Methods files that a report writes, and their protection."""

import json
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import recall_score
from support.commands import run_command
from support.files import read_table, write_dataset

from brain_decoding.evaluation.bootstrap import ConfidenceInterval
from brain_decoding.reports.figures import plot_confusion_matrix
from brain_decoding.reports.metric_labels import format_score
from brain_decoding.reports.page import Report, Section

CROSSVAL = "crossval", "--config=linear", "--output=out", "--workers=1", "--data.split.folds=2"


def read_svg_text(path):
    elements = ElementTree.parse(path).iter("{http://www.w3.org/2000/svg}text")
    return ["".join(element.itertext()) for element in elements]


def test_fit_writes_editable_figures_without_paths(trained_directory):
    logs = trained_directory / "logs/gcjepa/version_0"
    stems = "calibration", "confusion_matrix", "roc_curves"
    paths = sorted((logs / "figures").iterdir())
    assert [path.name for path in paths] == [f"{a}.{b}" for a in stems for b in ("pdf", "svg")]
    assert {"task_1", "True class"} <= set(read_svg_text(logs / "figures/confusion_matrix.svg"))
    for contents in map(Path.read_bytes, paths):
        for text in ("scans.csv", trained_directory.name, "<image", "/Type3", "imulated", "Date"):
            assert text.encode() not in contents
        assert not contents.startswith(b"%PDF") or b"/FontFile2" in contents

    predictions = read_table(logs / "predictions.csv")
    expected = recall_score(predictions["label"], predictions["predicted"], average=None)
    by_class = json.loads((logs / "metrics.json").read_text())["by_class"]
    np.testing.assert_allclose([row["sensitivity"] for row in by_class.values()], expected)
    np.testing.assert_allclose(
        pd.read_csv(logs / "tables/class_scores.csv")["sensitivity"], expected
    )


@pytest.mark.parametrize("with_png", [False, True])
def test_report_lists_its_files_and_writes_them_reproducibly(tmp_path, with_png):
    contents = []
    for directory in (tmp_path / "first", tmp_path / "second"):
        figures = {"A $ figure": plot_confusion_matrix(np.eye(2, dtype=int), ["$a$", "b"], "Title")}
        sections = [Section("Errors", figures=figures), Section("Methods", "As in Holm 1979.")]
        report = Report("Title", {"data": "/secret"}, [], [], sections, "Simulated data", with_png)
        report.write(directory)
        contents.append(
            {p.relative_to(directory).as_posix(): p.read_bytes() for p in directory.rglob("*.*")}
        )
    assert contents[0] == contents[1]
    assert sorted(contents[0]) == sorted(report.list_files())
    assert ("figures/a_figure.png" in contents[0]) == with_png
    assert [name for name, content in contents[0].items() if b"secret" in content] == [
        "report.html"
    ]
    assert {"Simulated data", "$a$"} <= set(read_svg_text(directory / "figures/a_figure.svg"))


def test_crossval_marks_controls_and_replaces_only_its_own_figures(working_directory):
    source = "--data.source", write_dataset(Path("data"), tasks=2), "--baselines=false"
    run_command(*CROSSVAL, *source, "--noise_control=true")
    for stem in ("accuracy_of_each_condition", "roc_curves", "calibration"):
        marked = [text for text in read_svg_text(f"out/figures/{stem}.svg") if "imulated" in text]
        assert len(marked) == 1
        assert "linear on noise (simulated)" in marked[0]
    Path("out/figures/own.svg").write_text("edited")
    run_command(*CROSSVAL, *source)
    assert not list(Path("out/figures").glob("accuracy*"))
    assert Path("out/figures/own.svg").read_text() == "edited"


@pytest.mark.parametrize("name", ["methods.txt", "methods.bib", "figures/roc_curves.pdf"])
def test_crossval_refuses_a_users_file_before_training(name, working_directory, get_error_message):
    (path := Path("out", name)).parent.mkdir(parents=True)
    path.write_text("the user's")
    assert "is not this command's output" in get_error_message(*CROSSVAL)
    assert path.read_text() == "the user's"
    assert not Path("out/logs").exists()


def test_short_site_is_reported_beside_the_others(working_directory, capsys):
    table = read_table(manifest := write_dataset(Path("data"), subjects=15, signal=0.6))
    table["site"] = np.repeat(["tiny", "short", "c", "d", "e"], 9)
    for index, path in enumerate(table["path"][:18]):
        np.save(f"data/{path}", np.load(f"data/{path}")[: 20 if index < 9 else 35])
    table.to_csv(manifest, index=False)
    run_command(*CROSSVAL, "--data.source", manifest, "--baselines=false", "--data.window=50")
    predictions = read_table("out/predictions.csv")
    expected = (
        (predictions["label"] == predictions["predicted"]).groupby(predictions["site"]).mean()
    )
    actual = pd.read_csv("out/tables/short_samples_site.csv", index_col="site")
    np.testing.assert_allclose(actual["accuracy"][expected.index], expected)
    assert actual["short_samples"].to_dict() == {"c": 0, "d": 0, "e": 0, "short": 9, "tiny": 9}
    others, output = expected.drop("short"), capsys.readouterr().out
    assert (
        "For site short, 9 of 9 samples (median 35 frames) are shorter than the model's windows of "
        f"50 frames. Its accuracy on 9 test samples is {expected['short']:.3f}, against "
        f"{others.min():.3f} to {others.max():.3f} for the others."
    ) in output
    assert "(median 20 frames) are shorter than the model's windows of 50 frames. None of" in output


def test_small_scores_keep_their_digits():
    assert format_score(ConfidenceInterval(2e-5, 1e-5, 3e-5)) == "2.0e-05 [1.0e-05, 3.0e-05]"
    assert format_score(ConfidenceInterval(2e-5, np.nan, np.nan)) == "2.0e-05"
    assert format_score(ConfidenceInterval(0, -0.1, 0.1), "+") == "+0.000 [-0.100, +0.100]"
