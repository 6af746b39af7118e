"""Scores across block orders, and across the values of a column."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy.linalg import hadamard
from support.commands import run_command
from support.files import read_table

from brain_decoding.parsing.config_files import find_config
from brain_decoding.studies.crossval import CrossValidation, CrossvalOptions
from brain_decoding.studies.fold_checkpoints import find_fold_checkpoints

OPTIONS = (
    f"--config={find_config('linear')}",
    "--data.features.connectivity=fisher_z",
    "--model.strengths=[10]",
    "--data.source=scans.csv",
)
CROSSVAL = "crossval", *OPTIONS, "--baselines=false", "--workers=1", "--output=out"
SEQUENCES = {"LR": "aabb", "RL": "abab"}
"""Half of the positions have the same class in both orders."""
BLOCK_LENGTH, FIRST_ONSET = 30, 20


def write_cohort(get_pattern_index, get_sequences=lambda subject: SEQUENCES):
    """Write runs whose blocks couple the regions in the pattern of `get_pattern_index`."""
    rng, rows = np.random.default_rng(0), []
    for subject in range(10):
        for direction, sequence in get_sequences(subject).items():
            path, blocks = f"{subject}_{direction}.npy", [rng.normal(size=(FIRST_ONSET, 16))]
            for position, label in enumerate(sequence):
                pattern = hadamard(16)[get_pattern_index(direction, position, label)]
                noise = rng.normal(size=(BLOCK_LENGTH, 17))
                blocks.append(noise[:, 1:] + noise[:, :1] * pattern)
                start = FIRST_ONSET + BLOCK_LENGTH * position
                row = path, f"s{subject}", subject % 2, direction, label, start
                rows.append((*row, start + BLOCK_LENGTH))
            np.save(path, np.concatenate(blocks))
    columns = ["path", "subject", "fold", "direction", "label", "start", "stop"]
    pd.DataFrame(rows, columns=columns).to_csv("scans.csv", index=False)


def get_class_pattern(direction, position, label):
    return "abcd".index(label)


def get_position_pattern(direction, position, label):
    return position


def plan_crossval(*arguments, **options):
    options = CrossvalOptions(baselines=False, **options)
    return CrossValidation("linear", options, [*OPTIONS, *arguments])


def test_position_artefact_scores_at_chance_across_orders(working_directory, capsys):
    # The pattern depends on the position and the order, as the response to earlier blocks does.
    write_cohort(lambda direction, position, label: position + 4 * (direction == "RL"))
    run_command(*CROSSVAL)
    row = pd.read_csv("out/tables/across_orders.csv").iloc[0]
    assert row.usual_accuracy > 0.95
    assert row.accuracy_across_orders_low < 0.5 < row.accuracy_across_orders_high
    assert "The usual score may depend on block order" in capsys.readouterr().out


def test_class_effect_transfers_and_fixed_orders_are_excluded(working_directory, capsys, caplog):
    write_cohort(get_class_pattern, lambda subject: SEQUENCES | {"AP": "cdcd"})
    run_command(*CROSSVAL, "--data.allow_confounds=direction")
    console, scores = capsys.readouterr().out, pd.read_csv("out/tables/scores.csv")
    assert scores.model.tolist() == ["linear", "linear across orders"]
    assert scores.scans.tolist() == [120, 80]
    assert scores.accuracy.min() > 0.95
    assert "unseen subjects; across block orders" in scores.protocol[1]
    assert "on the same 80 samples of 2 classes" in console
    assert "may depend on block order" not in console
    assert "without several orders are excluded: c, d" in Path("out/report.html").read_text()
    assert len(find_fold_checkpoints(Path("out"), "linear across orders")[1]) == 4

    run_command(*CROSSVAL, "--data.allow_confounds=direction")
    assert "6 runs, of which 6 are finished" in caplog.text


def test_usual_score_is_restricted_to_the_same_samples_and_classes(working_directory):
    write_cohort(get_position_pattern, lambda subject: SEQUENCES | {"AP": "ccdd", "PA": "ccdd"})
    run_command(*CROSSVAL, "--data.allow_confounds=direction")
    table = pd.read_csv("out/tables/all_predictions.csv").query("label in ['a', 'b']")
    table["is_correct"] = (table.p_a > table.p_b) == (table.label == "a")
    expected = table.groupby("condition").is_correct.mean()
    row = pd.read_csv("out/tables/across_orders.csv").iloc[0]
    assert row.usual_accuracy == pytest.approx(expected["linear"])
    assert row.accuracy_across_orders == pytest.approx(expected["linear across orders"])
    assert row.accuracy_across_orders == pytest.approx(0.5, abs=0.05)
    assert row.difference == pytest.approx(expected.diff().iloc[1])
    assert (table.predicted == table.label)[table.condition == "linear"].mean() < row.usual_accuracy


@pytest.mark.parametrize(
    ("sequences", "arguments", "options"),
    [
        (SEQUENCES, [], {"across_orders": False}),
        (SEQUENCES, ["--data.split.train_on=direction=LR"], {}),
        (SEQUENCES, ["--data.control.kind=noise"], {}),
        ({"LR": "aabb", "RL": "aabb"}, [], {}),
    ],
)
def test_condition_is_omitted(working_directory, sequences, arguments, options):
    write_cohort(get_class_pattern, lambda subject: sequences)
    design = plan_crossval(*arguments, **options)
    assert [condition.factors for condition in design.conditions] == [{"model": "linear"}]


def test_folds_without_the_other_order_give_a_warning(working_directory, capsys):
    def get_sequences(subject):  # the fold column has the subject's parity
        return dict.fromkeys(SEQUENCES, "abdc" if subject in (5, 7, 9) else "abcd")

    write_cohort(get_class_pattern, get_sequences)
    run_command(*CROSSVAL)
    assert "There is no score across orders. With the fold 1 held out" in capsys.readouterr().out
    assert pd.read_csv("out/tables/scores.csv").model.tolist() == ["linear"]


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["--data.split.held_out_order=0"], "unseen subjects; across block orders; windows"),
        (
            ["--data.split.train_on", "direction=LR", "--data.split.test_on", "direction=RL"],
            "unseen subjects; trained on direction=LR and tested on direction=RL; windows",
        ),
    ],
)
def test_fit_resume_and_test_keep_the_selection(working_directory, arguments, expected):
    write_cohort(get_class_pattern)
    logs = Path("logs/linear/version_0")
    for command in (["fit", *OPTIONS, *arguments], ["fit", "--ckpt_path=checkpoints/linear"]):
        run_command(*command)
        assert json.loads((logs / "metrics.json").read_text())["protocol"].startswith(expected)
        directions = read_table(logs / "split.csv").groupby("split").direction.agg(set)
        assert (directions["train"], directions["test"]) == ({"LR"}, {"RL"})
        (logs / "metrics.json").unlink()
    run_command("test", "--ckpt_path=checkpoints/linear", "--output=scored.csv")
    assert json.loads(Path("metrics.json").read_text())["protocol"].startswith(expected)
    assert set(read_table("scored.csv").direction) == {"RL"}
