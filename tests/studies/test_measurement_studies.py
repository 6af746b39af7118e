import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import yaml
from scipy import stats
from sklearn.metrics import mean_absolute_error, r2_score
from support.commands import TINY_FIT_OPTIONS, run_command
from support.files import write_dataset

from brain_decoding.studies.crossval import CrossValidation, CrossvalOptions

PEARSON_MODEL = ["--config=linear", "--data.features.connectivity=fisher_z"]


@pytest.fixture
def trait_manifest(working_directory):
    return write_dataset(working_directory / "data", design="trait", subjects=40)


def list_study_arguments(manifest, **study):
    Path("study.yaml").write_text(yaml.safe_dump({"study": {"workers": 1} | study}))
    options = f"--data.source={manifest}", "--data.split.folds=2", "--output=out"
    return "study", "--config=study.yaml", *options


def read_output(name):
    return pd.read_csv(f"out/tables/{name}.csv")


def test_crossval_pools_the_folds_and_compares_three_baselines(trait_manifest):
    options = "--config=recommended", "--data.split.folds=2", "--output=out", "--workers=1"
    run_command("crossval", f"--data.source={trait_manifest}", *options)
    metrics = json.loads(Path("out/metrics.json").read_text())
    pooled = pd.read_csv("out/predictions.csv")
    assert len(pooled) == 40
    assert metrics["r2"] == pytest.approx(r2_score(pooled.label, pooled.predicted), abs=1e-4)
    assert metrics["r_by_seed"] == pytest.approx([pooled.label.corr(pooled.predicted)], abs=1e-4)
    scores = read_output("scores").set_index("model")
    assert [name.split()[0] for name in scores.index[1:]] == ["Pearson", "tangent", "CPM"]
    for name, rows in read_output("all_predictions").groupby("condition"):
        expected = mean_absolute_error(rows["label"], rows["predicted"])
        assert scores.loc[name, "mae"] == pytest.approx(expected, abs=1e-3)


def test_baselines_share_the_target_type_and_the_covariates(trait_manifest):
    table = pd.read_csv(trait_manifest)
    table.assign(label=table["label"].round().astype(int)).to_csv(trait_manifest, index=False)
    arguments = ["--config=cpm", f"--data.source={trait_manifest}", "--data.split.folds=2"]
    arguments += ["--data.target_type=regression", "--data.adjust_for=age"]
    conditions = CrossValidation("cpm", CrossvalOptions(), arguments).conditions
    configs = [condition.jobs[0].config.data for condition in conditions]
    assert [(data.target_type, data.adjust_for) for data in configs] == [("regression", "age")] * 3


def test_search_reports_the_correlation_of_the_selected_runs(trait_manifest, capsys):
    base = [*TINY_FIT_OPTIONS["transformer"], "--trainer.max_epochs=1"]
    study = {"design": "search", "base": base, "grid": {"model.optimizer.lr": [1e-3, 1e-6]}}
    run_command(*list_study_arguments(trait_manifest, cross_validate=False, **study))
    rows = read_output("all_predictions")
    rows = rows[rows["condition"] == f"lr {read_output('search')['lr'][0]}"]
    assert f"gives a test r of {rows.label.corr(rows.predicted):.3f}" in capsys.readouterr().out


def test_optuna_minimises_an_error_and_refuses_accuracy(trait_manifest, get_error_message):
    study = {"design": "optuna", "base": PEARSON_MODEL, "trials": 3, "cross_validate": False}
    study["space"] = {"model.strengths": [[1e-4], [10], [1e-2]]}
    message = get_error_message(*list_study_arguments(trait_manifest, objective="auroc", **study))
    assert "labels are a measurement" in message
    run_command(*list_study_arguments(trait_manifest, objective="mae", **study))
    trials = read_output("trials")
    assert trials["inner_mae"].nunique() > 1
    assert trials.query("chosen")["inner_mae"].tolist() == [trials["inner_mae"].min()]
    assert trials["inner_r"].notna().all()


def test_subgroups_are_compared_by_their_absolute_errors(trait_manifest):
    study = {"design": "subgroups", "base": PEARSON_MODEL, "column": "age", "repeats": 3}
    run_command(*list_study_arguments(trait_manifest, **study))
    rows = read_output("all_predictions").query("condition == 'both, matched'")
    is_young = rows["age"] < pd.read_csv(trait_manifest)["age"].median()
    errors = np.abs(rows["predicted"] - rows["label"])
    expected = stats.ttest_ind(errors[is_young], errors[~is_young], equal_var=False).pvalue
    test = read_output("subgroups").iloc[0]
    assert test["first_n"] == test["second_n"] == is_young.sum()
    assert test["p"] == pytest.approx(expected, abs=1e-3)
