import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy.linalg import hadamard
from sklearn.metrics import balanced_accuracy_score
from support.commands import run_command

from brain_decoding.studies.crossval import CrossValidation, CrossvalOptions

MODEL = "--config=linear_activation", "--data.kind=activation", "--data.source=scans.csv"
OPTIONS = *MODEL, "--output=out", "--baselines=false", "--workers=1"


def write_maps(labels_by_task, subject_count=6):
    """Write activation vectors. The tasks a and b share a pattern, which c reverses."""
    rng, rows = np.random.default_rng(0), []
    for subject in range(subject_count):
        for task, labels in labels_by_task.items():
            for label in labels:
                value = {"x": -1, "y": 1, "z": 0}.get(label, label) * (-1 if task == "c" else 1)
                np.save(path := f"{len(rows)}.npy", value * hadamard(8)[1] + rng.normal(size=8))
                rows.append((path, f"s{subject}", task, task, label))
    table = pd.DataFrame(rows, columns=["path", "subject", "task", "run", "label"])
    table.to_csv("scans.csv", index=False)


def run_cross_decoding(*options):
    run_command("crossval", *OPTIONS, "--cross_decode=task", *options)
    cells = pd.read_csv("out/tables/cross_decoding.csv").set_index(["trained_on", "tested_on"])
    predictions = pd.read_csv("out/tables/all_predictions.csv")
    predictions["trained_on"] = predictions["condition"].str.partition("task=")[2]
    return cells, predictions[predictions["trained_on"] != ""]


def test_each_row_trains_once_per_fold_on_held_out_subjects(working_directory, capsys):
    write_maps({"a": "xxy", "b": "xy", "c": "xy", "d": "z"})
    cells, predictions = run_cross_decoding("--data.split.folds=2")
    scored = cells[cells["note"].isna()]
    assert len(scored) == 9
    for cell, rows in predictions.groupby(["trained_on", "task"]):
        expected = balanced_accuracy_score(rows["label"], rows["predicted"])
        assert scored.loc[cell, "balanced_accuracy"] == pytest.approx(expected, abs=1e-4)
        assert scored.loc[cell, "scans"] == len(rows)
    assert scored.loc[("a", "b"), "balanced_accuracy_low"] > 0.5 == scored["chance"].max()
    assert scored.loc[("a", "c"), "balanced_accuracy_high"] < 0.5
    assert cells.loc[("a", "d"), "note"] == "task d has only one label."
    assert "7 of 16 cross-decoding cells have no score" in capsys.readouterr().out

    splits = [pd.read_csv(path) for path in Path("out/logs").glob("*/*/split.csv")]
    assert len(splits) == 2 * (1 + 3)
    tasks = pd.read_csv("scans.csv")["task"]
    assert sorted("".join(sorted({*tasks[s["split"] == "train"]})) for s in splits) == [
        *("a", "a", "abcd", "abcd", "b", "b", "c", "c")
    ]
    for split in splits:
        assert split[split["split"] != "unused"].groupby("subject")["split"].nunique().max() == 1
    entry = json.loads(Path("out/metrics.json").read_text())["cross_decoding"]
    assert entry["cells"][1]["accuracy"] == pytest.approx(cells["accuracy"].iloc[1], abs=1e-4)
    assert entry["cells"][3]["accuracy"] is None
    assert len(pd.read_csv("out/tables/scores.csv")) == 1
    assert Path("out/figures/cross_decoding_matrix.svg").exists()


def test_row_is_not_tested_on_a_value_with_classes_that_it_lacks(working_directory):
    write_maps({"a": "xy", "b": "xyz"})
    arguments = [*MODEL, "--data.split.folds=2"]
    design = CrossValidation("m", CrossvalOptions(baselines=False, cross_decode="task"), arguments)
    splits = [condition.jobs[0].config.data.split for condition in design.conditions[1:]]
    assert [(s.train_on, s.test_on) for s in splits] == [
        ("task=a", "task=a"),
        ("task=b", "task=a,b"),
    ]


def test_measurement_is_scored_by_correlation_within_the_selection(working_directory):
    write_maps({"a": [-1.5, 0.2, 1.1], "b": [0.7], "c": [-0.9, 0.4, 1.3]})
    options = "--data.split.folds=2", "--data.split.train_on=task=a"
    cells, predictions = run_cross_decoding(*options)
    assert cells.index.tolist() == [("a", "a"), ("a", "b"), ("a", "c")]
    for task in "ac":
        rows = predictions[predictions["task"] == task]
        expected = rows["label"].corr(rows["predicted"])
        assert cells.loc[("a", task), "r"] == pytest.approx(expected, abs=1e-3)
    assert cells.loc[("a", "c"), "r_high"] < 0 < cells.loc[("a", "a"), "r_low"]


def test_within_subjects_a_single_run_per_value_scores_only_transfer(working_directory):
    write_maps({"a": "xyxy", "b": "xxyy"}, subject_count=2)
    cells, predictions = run_cross_decoding("--data.split.within=subject")
    assert cells["note"].notna().tolist() == [True, False, False, True]
    by_subject = predictions[predictions["trained_on"] == "a"].groupby("subject")
    expected = np.mean([balanced_accuracy_score(g["label"], g["predicted"]) for _, g in by_subject])
    assert cells.loc[("a", "b"), "balanced_accuracy"] == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(
    ("column", "expected"),
    [("visit", "has only the columns"), ("path", "2 to 20 values"), ("label", "only one label")],
)
def test_unsuitable_column_is_refused(working_directory, get_error_message, column, expected):
    write_maps({"a": "xy", "b": "xy"})
    assert expected in get_error_message("crossval", *OPTIONS, f"--cross_decode={column}")
