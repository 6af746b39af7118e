"""A regression in the reports, the console output, the trace and TensorBoard."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import mean_absolute_error, r2_score, root_mean_squared_error
from support.commands import TINY_FIT_OPTIONS, run_command
from support.files import read_table, write_dataset
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from brain_decoding.reports.regression_figures import plot_predicted_values, plot_residuals
from brain_decoding.reports.trace_figure import plot_trace

LOGS = Path("logs/run/version_0")
SOURCE = "--data.source=data/scans.csv"


@pytest.fixture
def trait_manifest(working_directory):
    return write_dataset(Path("data"), design="trait", subjects=40)


def compute_expected_scores(table):
    observed, predicted = table["label"], table["predicted"]
    return {
        "r": np.corrcoef(observed, predicted)[0, 1],
        "r2": r2_score(observed, predicted),
        "mae": mean_absolute_error(observed, predicted),
        "rmse": root_mean_squared_error(observed, predicted),
        "coverage": observed.between(table["predicted_low"], table["predicted_high"]).mean(),
    }


def test_fit_and_predict_report_the_regression(trait_manifest, capsys):
    run_command("fit", "--config=linear", "--name=run", SOURCE, "--data.window=30")
    expected = compute_expected_scores(pd.read_csv(LOGS / "predictions.csv"))
    scores, output = pd.read_csv(LOGS / "tables/scores.csv").iloc[0], capsys.readouterr().out
    for name, value in expected.items():
        assert scores[f"{name}_low"] <= scores[name] == pytest.approx(value)
        assert f" {value:.3f}" in output
    assert "run, within each site: r" in output
    assert "accuracy" not in output + (LOGS / "report.html").read_text(encoding="utf-8").lower()
    assert (LOGS / "figures/predicted_against_observed.svg").exists()
    assert EventAccumulator(str(LOGS)).Reload().Tags()["images"] == [
        "test/predicted_against_observed"
    ]

    read_table(trait_manifest)[:2].to_csv("data/new.csv", index=False)
    options = "--data.source=data/new.csv", "--output=new.csv", "--trace=trace.csv"
    for _ in range(2):  # the second replaces the outputs of the first
        run_command("predict", "--ckpt_path=checkpoints/run", *options)
    value, low, high = pd.read_csv("new.csv").filter(like="predicted").iloc[0]
    assert (
        f"{value:#.4g}  90% interval {low:#.4g} to {high:#.4g}  scan000" in capsys.readouterr().out
    )
    trace = pd.read_csv("trace.csv").query("path == 'scan000.npy'")
    trace = trace.assign(path="/home/user/scan000.npy", subject="a").set_axis([0] * len(trace))
    axes = plot_trace(trace, "Title").axes[0]
    np.testing.assert_allclose(axes.lines[0].get_ydata(), trace["predicted"])
    assert axes.get_title("left") == "a, scan000.npy"


def test_network_without_validation_reports_no_intervals(trait_manifest, capsys):
    run_command("fit", *TINY_FIT_OPTIONS["transformer"], "--name=run", SOURCE, "--data.split.val=0")
    assert "coverage" not in capsys.readouterr().out
    assert pd.read_csv(LOGS / "tables/scores.csv")["coverage"].isna().all()
    assert "prediction interval" not in (LOGS / "methods.txt").read_text(encoding="utf-8")


def test_within_sites_compares_conditions_by_their_error(trait_manifest, capsys):
    Path("study.yaml").write_text("study: {cross_validate: true, grid: {data.window: [8, 60]}}")
    options = "--data.split.within=site", "--data.split.folds=2", "--study.workers=1"
    run_command("study", "--config=study.yaml", "--config=linear", SOURCE, "--output=out", *options)
    table = pd.read_csv("out/tables/all_predictions.csv")
    by_site = pd.read_csv("out/tables/within_scores.csv", index_col=["condition", "site"])
    for key, rows in table.groupby(["condition", "site"]):
        assert by_site["mae"][key] == pytest.approx(compute_expected_scores(rows)["mae"])
    errors = (table["predicted"] - table["label"]).abs().groupby(table["condition"]).mean()
    finding = f"{errors.idxmin()} has a lower MAE than {errors.idxmax()} by {np.ptp(errors):.3f}"
    assert finding in capsys.readouterr().out
    assert Path("out/figures/scores_along_a_factor.pdf").exists()


def test_inspect_summarises_a_measurement_and_flags_whole_numbers(trait_manifest, capsys):
    run_command("inspect", SOURCE)
    table, output = pd.read_csv(trait_manifest), capsys.readouterr().out
    assert f"a measurement: mean {table['label'].mean():.4g}" in output
    assert "classes" not in output
    table.assign(label=table["label"].round().astype(int)).to_csv(trait_manifest, index=False)
    run_command("inspect", SOURCE)
    assert "Set --data.target_type to regression" in capsys.readouterr().out


def test_figures_show_the_values_and_mark_uncovered_samples():
    targets, predicted = np.array([1.0, 2, 3, 9]), np.array([1.5, 2, 2.5, 4])
    outputs = predicted[:, None] + [0, -1, 1]
    axes = plot_predicted_values(outputs, targets, "age", "Title").axes[0]
    points, _, fit = axes.lines
    np.testing.assert_allclose(points.get_xydata(), np.c_[targets, predicted])
    np.testing.assert_allclose(
        fit.get_ydata(), np.polyval(np.polyfit(targets, predicted, 1), [1, 9])
    )
    assert axes.get_xlim() == axes.get_ylim()
    outside = plot_residuals(outputs, targets, "age", "Title").axes[0].lines[-1]
    assert outside.get_xydata().tolist() == [[4, 5]]
