import json
from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from scipy.linalg import hadamard
from sklearn.metrics import balanced_accuracy_score
from support.commands import read_checkpoint, run_command
from support.files import read_table

from brain_decoding.evaluation.bootstrap import compute_mean_interval
from brain_decoding.studies.fold_checkpoints import find_fold_checkpoints

MODEL = "--config=linear", "--data.features.connectivity=fisher_z", "--model.strengths=[10]"
WITHIN = "--data.split.within=subject"
SAMPLE_LENGTH = 30


def write_cohort(run_counts, get_labels, has_effect, name="scans.csv", first_run=1):
    """Write runs of blocks. A class, or else a run, couples the regions in a pattern of its own."""
    rng, rows = np.random.default_rng(first_run), []
    for index, (subject, run_count) in enumerate(run_counts.items()):
        for run in range(first_run, first_run + run_count):
            path, blocks = f"{subject}_{run}.npy", []
            for position, label in enumerate(get_labels(run)):
                if has_effect:  # orthogonal between subjects
                    pattern = hadamard(16)[2 * index + "xy".index(label)]
                else:
                    pattern = np.random.default_rng([index, run]).choice([-1, 1], 16)
                noise = rng.normal(size=(SAMPLE_LENGTH, 17))
                blocks.append(noise[:, 1:] + noise[:, :1] * pattern)
                start = SAMPLE_LENGTH * position
                rows.append((path, subject, run, label, start, start + SAMPLE_LENGTH))
            np.save(path, np.concatenate(blocks))
    columns = ["path", "subject", "run", "label", "start", "stop"]
    pd.DataFrame(rows, columns=columns).to_csv(name, index=False)


def get_mixed_labels(run):
    return np.roll(list("xxyyy"), run)


def run_crossval(*options, output="out"):
    defaults = "--data.source=scans.csv", "--baselines=false", "--workers=1"
    run_command("crossval", *MODEL, *defaults, f"--output={output}", *options)
    return json.loads(Path(output, "metrics.json").read_text())


def test_subject_specific_effect_is_found_within_subjects_only(working_directory, capsys, caplog):
    run_counts = {"007": 5, "b": 2, "c": 2, "d": 2, "e": 2}
    write_cohort(run_counts, get_mixed_labels, has_effect=True)
    options = WITHIN, "--data.split.group=run", "--data.split.folds=run"
    metrics, console = run_crossval(*options), capsys.readouterr().out
    assert metrics["protocol"].startswith("within subject, unseen runs;")
    scores = metrics["within"]["scores"]
    assert {subject: row["groups"] for subject, row in scores.items()} == run_counts
    assert min(row["balanced_accuracy"] for row in scores.values()) > 0.9
    assert metrics["within"]["p"] == 2**-5
    assert scores["007"]["accuracy_low"] < scores["007"]["accuracy"]
    assert scores["b"]["accuracy_low"] is None
    assert read_table("out/tables/within_scores.csv").subject.tolist() == list(run_counts)
    assert "subject 007: accuracy" in console
    assert "mean of 5 subjects" in console
    assert "papers" not in console
    page = Path("out/report.html").read_text()
    assert "2 to 5 held-out folds per subject (leave-one-run-out), split by run" in page
    assert "resamples of the test subjects" in page

    paths = list(Path("out/logs").glob("*/*/split.csv"))
    assert len(paths) == len(find_fold_checkpoints(Path("out"), None)[1]) == 13
    for table in map(read_table, paths):
        used = table[table.split != "unused"]
        assert used.subject.nunique() == used[used.split == "test"].run.nunique() == 1
        assert (
            used.groupby("run").split.nunique().tolist() == [1] * run_counts[used.subject.iloc[0]]
        )

    paths[0].with_name("metrics.json").unlink()
    assert run_crossval(*options) == metrics
    assert "13 runs, of which 12 are finished" in caplog.text
    assert run_crossval("--data.split.folds=2", output="across")["balanced_accuracy"] < 0.75


def test_run_specific_offsets_score_at_chance(working_directory):
    write_cohort(dict.fromkeys("abcdef", 6), lambda run: "xxy"[run % 3] * 4, has_effect=False)
    within = run_crossval(WITHIN)["within"]
    by_subject = read_table("out/predictions.csv").groupby("subject")
    expected = np.array([balanced_accuracy_score(t.label, t.predicted) for _, t in by_subject])
    assert [row["balanced_accuracy"] for row in within["scores"].values()] == pytest.approx(
        expected
    )
    bounds = [within["mean"][f"balanced_accuracy_{side}"] for side in ("low", "high")]
    assert bounds == pytest.approx(stats.ttest_1samp(expected, 0.5).confidence_interval())
    assert bounds[0] < 0.5 < bounds[1]
    null = np.array(list(product([-1, 1], repeat=6))) @ (expected - 0.5)
    assert within["p"] == pytest.approx((null >= (expected - 0.5).sum() - 1e-9).mean())
    assert within["p"] > 0.05


def test_mean_of_perfect_scores_has_a_binomial_interval():
    assert compute_mean_interval(np.ones(6)) == pytest.approx((1, 0.025 ** (1 / 6), 1))


def test_subject_with_one_run_is_refused(working_directory, get_error_message):
    write_cohort({"a": 2, "b": 1}, get_mixed_labels, has_effect=True)
    message = get_error_message("crossval", *MODEL, WITHIN, "--data.source=scans.csv", "--output=o")
    assert "In the subject b:" in message
    assert "at least two runs" in message


def test_fitted_model_scores_its_subjects_new_runs(working_directory, get_error_message):
    write_cohort({"alice": 3, "bob": 3}, get_mixed_labels, has_effect=True)
    options = *MODEL, WITHIN, "--data.source=scans.csv", "--data.split.test=0"
    assert "--data.split.subjects [alice]" in get_error_message("fit", *options)
    run_command("fit", *options, "--data.split.within_value=alice")
    assert "alice" not in repr(read_checkpoint("checkpoints/linear/version_0/best.ckpt"))
    write_cohort({"alice": 2, "bob": 1}, get_mixed_labels, True, "new.csv", first_run=4)
    pd.concat(map(read_table, ["scans.csv", "new.csv"])).to_csv("all.csv", index=False)

    def score_source(command, source):
        arguments = "--ckpt_path=checkpoints/linear", f"--data.source={source}", "--output=p.csv"
        run_command(command, *arguments)
        return json.loads(Path("metrics.json").read_text())

    metrics = score_source("test", "all.csv")
    assert set(read_table("p.csv").path) == {"alice_4.npy", "alice_5.npy"}
    assert metrics["protocol"].startswith("within subject, unseen runs;")
    assert (metrics["accuracy"], metrics["scans_left_out_as_seen"]) == (1, 15)
    assert "15 samples are of runs seen" in score_source("predict", "all.csv")["protocol"]
    assert "5 samples from outside that subject" in score_source("predict", "new.csv")["protocol"]
