"""`fit --data.split.test 0`, and the commands that take its run."""

import json
from pathlib import Path

import pytest
import yaml
from support.commands import TINY_FIT_OPTIONS, assert_same_run, read_checkpoint, run_command
from support.files import read_table, write_dataset

CHECKPOINTS = Path("checkpoints/final/version_0")
LOGS = Path("logs/final/version_0")


def fit_final(model, source, *options):
    run_command(
        "fit",
        *TINY_FIT_OPTIONS[model],
        "--name=final",
        f"--data.source={source}",
        "--data.split.test=0",
        *options,
    )


@pytest.fixture(scope="module")
def final_run(tmp_path_factory):
    """The checkpoint directory of a final `recommended` model, trained on 10 subjects."""
    root = tmp_path_factory.mktemp("final")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(root)
        fit_final("recommended", write_dataset(root / "data"))
    return root / CHECKPOINTS


@pytest.mark.parametrize(
    ("model", "options", "validation_count"),
    [
        ("recommended", [], 0),
        ("linear", [], 0),
        ("recommended", ["--data.split.val=0.1"], 3),
        ("transformer", [], 3),
        ("gcn", ["--data.split.val=0"], 0),
    ],
)
def test_final_fit_trains_on_all_samples_outside_validation_and_reports_no_score(
    manifest, capsys, model, options, validation_count
):
    fit_final(model, manifest, *options)
    splits = sorted(read_table(LOGS / "split.csv")["split"])
    assert splits == ["train"] * (30 - validation_count) + ["val"] * validation_count
    settings = yaml.safe_load((LOGS / "config.yaml").read_text())
    assert settings["data"]["split"]["val"] == validation_count / 30
    assert not {"metrics.json", "predictions.csv", "report.html"} & {p.name for p in LOGS.iterdir()}
    output = capsys.readouterr().out
    assert f"trained on {30 - validation_count} labelled samples" in output
    assert "accuracy     not measured" in output
    assert ("--data.split.val 0" in output) == bool(validation_count)


def test_final_fit_without_validation_resumes_exactly_and_keeps_the_last_epoch(manifest):
    options = "--data.split.val=0", "--model.optimizer.schedule=plateau", "--pretrain.max_epochs=1"
    fit_final("gcjepa", manifest, *options, "--trainer.max_epochs=1")
    run_command("fit", "--ckpt_path", CHECKPOINTS, "--trainer.max_epochs=3")
    fit_final("gcjepa", manifest, *options)
    assert_same_run(CHECKPOINTS, CHECKPOINTS.with_name("version_1"))
    assert read_checkpoint(CHECKPOINTS / "best.ckpt")["epoch"] == 2


def test_resuming_finished_solved_model_changes_nothing(manifest, capsys):
    fit_final("recommended", manifest)
    summary, weights = capsys.readouterr().out, (CHECKPOINTS / "best.ckpt").read_bytes()
    run_command(
        "fit", "--config=recommended", "--name=final", "--ckpt_path=last", "--data.split.test=0"
    )
    assert capsys.readouterr().out == summary
    assert (CHECKPOINTS / "best.ckpt").read_bytes() == weights


@pytest.mark.parametrize(("command", "split"), [("test", "test"), ("validate", "val")])
def test_scoring_final_model_requires_another_source(
    final_run, working_directory, get_error_message, command, split
):
    message = get_error_message(command, "--ckpt_path", final_run)
    assert f"no {split} samples" in message
    assert "Set --data.source to other subjects" in message


def test_final_model_is_tested_and_explained_on_unseen_subjects_only(
    final_run, working_directory, capsys
):
    source = f"--data.source={write_dataset(working_directory / 'more', subjects=13)}"
    run_command("test", "--ckpt_path", final_run, source, "--output=out.csv")
    assert set(read_table("out.csv")["subject"]) == {"010", "011", "012"}
    run_command("explain", "--ckpt_path", final_run, source, "--output=explained")
    output = capsys.readouterr().out
    assert "on the 9 test samples" in output
    assert "held out" not in output


def test_scores_on_training_samples_are_labelled_not_held_out(
    final_run, working_directory, capsys, get_error_message
):
    root = final_run.parents[2]
    command = "predict", "--ckpt_path", final_run, "--data.source", root / "data/scans.csv"
    run_command(*command, "--output=out.csv")
    assert "classes (not held out)" in capsys.readouterr().out
    metrics = json.loads(Path("metrics.json").read_text())
    assert metrics["protocol"].startswith("not held out")
    assert metrics["unseen_subjects"] is None
    assert "holds a run's or a study's results" in get_error_message(
        *command, "--output", root / LOGS
    )

    run_command("explain", "--ckpt_path", final_run, "--output=explained")
    assert "on the 30 training samples" in capsys.readouterr().out
    page = Path("explained/report.html").read_text()
    assert "No score here is held out" in page
    assert not [text for text in ("test samples", "test subjects", "unseen") if text in page]
    assert read_table("explained/tables/removal.csv")["protocol"].str.match("not held out").all()


def test_final_model_is_explained_on_subset_of_training_samples(
    final_run, working_directory, capsys
):
    table = read_table((data_directory := final_run.parents[2] / "data") / "scans.csv")[:18]
    table.assign(path=f"{data_directory}/" + table["path"]).to_csv("subset.csv", index=False)
    run_command(
        "explain", "--ckpt_path", final_run, "--data.source=subset.csv", "--output=explained"
    )
    assert "on the 18 training samples" in capsys.readouterr().out


def test_crossval_tests_each_fold_when_test_fraction_is_zero(manifest):
    options = "--data.split.test=0", "--data.split.folds=2", "--baselines=false", "--workers=1"
    run_command(
        "crossval", "--config=recommended", "--data.source", manifest, "--output=out", *options
    )
    assert len(read_table("out/predictions.csv")) == 30
    assert read_table("out/tables/runs.csv")["scans"].tolist() == ["15", "15"]


def test_single_split_study_requires_test_set(manifest, get_error_message):
    study = "study", "--config=studies/models", "--data.source", manifest, "--output=out"
    message = get_error_message(*study, "--study.cross_validate=false", "--data.split.test=0")
    assert "--data.split.test is 0" in message
    assert not Path("out").exists()
