"""`data.adjust_for` on a simulated trait with age and site."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.linear_model import LinearRegression
from sklearn.metrics import r2_score
from support.commands import TINY_FIT_OPTIONS, read_checkpoint, run_command
from support.files import read_table, write_dataset

from brain_decoding.parsing.config_files import find_config
from brain_decoding.studies.plan import Planner

LOGS = Path("logs/run/version_0")
ADJUST = "--data.adjust_for=age,site"


def write_trait(subjects=60, has_classes=False, **simulation):
    settings = {"signal": 0, "covariate_signal": 1.5, "covariate_correlation": 0.8} | simulation
    manifest = write_dataset(Path("data"), design="trait", subjects=subjects, **settings)
    if has_classes:
        table = pd.read_csv(manifest)
        table["label"] = np.where(table["label"] > table["label"].median(), "high", "low")
        table.to_csv(manifest, index=False)
    return manifest


def fit_model(model, manifest, *options):
    """Return the test score on the scale of r, on which chance is 0."""
    defaults = TINY_FIT_OPTIONS.get(model, [f"--config={model}"])
    run_command("fit", *defaults, "--name=run", f"--data.source={manifest}", *options)
    metrics = json.loads(max(Path("logs/run").glob("*/metrics.json")).read_text())
    return 2 * metrics["auroc"] - 1 if "auroc" in metrics else metrics.get("r", 0)


@pytest.mark.parametrize("has_classes", [False, True])
@pytest.mark.parametrize("model", ["recommended", "linear", "transformer"])
def test_covariates_alone_give_chance_once_adjusted(working_directory, model, has_classes):
    options = model, write_trait(500, has_classes), "--data.split.test=0.6"
    options += ("--model.optimizer.lr=0.003",) if model == "transformer" else ()
    assert fit_model(*options, "--data.allow_confounds=site") > 0.4
    # One model's score also depends, with a random sign, on what its training set left unadjusted.
    seeds = range(1 if model == "transformer" else 3)
    scores = [fit_model(*options, ADJUST, f"--data.split.seed={seed}") for seed in seeds]
    assert abs(np.mean(scores)) < 0.18  # 2.7 standard errors for 300 subjects


@pytest.mark.parametrize("has_classes", [False, True])
def test_planted_effect_survives_and_adds_to_the_covariates(working_directory, has_classes):
    manifest = write_trait(300, has_classes, signal=1, covariate_correlation=0.6)
    assert fit_model("recommended", manifest, ADJUST, "--data.split.test=0.5") > 0.45
    table = pd.read_csv(LOGS / "tables/covariates.csv").set_index("predictors")
    assert table["auroc_low" if has_classes else "r2_low"]["difference"] > 0.05


def test_report_scores_the_covariates_as_scikit_learn_does(working_directory):
    fit_model("linear", write_trait(), ADJUST)
    table = pd.read_csv(LOGS / "split.csv")
    design = pd.get_dummies(table[["age", "site"]])
    training, test = (table["split"] == name for name in ("train", "test"))
    predicted = (
        LinearRegression().fit(design[training], table["label"][training]).predict(design[test])
    )
    actual = pd.read_csv(LOGS / "tables/covariates.csv")["r2"][0]
    assert actual == pytest.approx(r2_score(table["label"][test], predicted), abs=1e-5)


def test_unadjusted_regression_is_also_scored_within_sites(working_directory):
    fit_model("linear", write_trait(90))
    table = pd.read_csv(LOGS / "predictions.csv")
    centered = table.groupby("site")[["label", "predicted"]].transform(lambda x: x - x.mean())
    actual = pd.read_csv(LOGS / "tables/within_sites.csv")["r_within_sites"][0]
    assert actual == pytest.approx(centered["label"].corr(centered["predicted"]))


@pytest.mark.parametrize(("model", "has_classes"), [("recommended", False), ("gcn", True)])
def test_held_out_samples_change_nothing_that_was_fitted(working_directory, model, has_classes):
    fit_model(model, manifest := write_trait(60, has_classes), ADJUST)
    table, rng = read_table(LOGS / "split.csv"), np.random.default_rng(0)
    is_test = table["split"] == "test"
    for path in table["path"][is_test]:
        np.save(f"data/{path}", rng.normal(size=(60, 8)))
    table.loc[is_test, ["age", "site", "label"]] = "99", "new", "low" if has_classes else "-7.5"
    table.to_csv(manifest, index=False)
    fit_model(model, manifest, ADJUST)
    first, second = (read_checkpoint(f"checkpoints/run/version_{n}/best.ckpt") for n in (0, 1))
    torch.testing.assert_close(first["state_dict"], second["state_dict"], rtol=0, atol=0)
    first, second = first["BrainDataModule"], second["BrainDataModule"]
    assert first["target_spec"] == second["target_spec"]
    assert first["covariates"].pop("covariates") == second["covariates"].pop("covariates")
    torch.testing.assert_close(first["covariates"], second["covariates"], rtol=0, atol=0)
    notes = read_table("logs/run/version_1/predictions.csv")["prediction_note"]
    assert notes.str.contains("site not seen in training").all()


def test_prediction_is_the_same_alone_and_needs_the_covariates(
    working_directory, get_error_message
):
    fit_model("recommended", write_trait(signal=1), ADJUST)
    expected = pd.read_csv(LOGS / "predictions.csv").head(1)
    command = (
        "predict",
        "--ckpt_path=checkpoints/run",
        "--data.source=data/new.csv",
        "--output=out.csv",
    )
    expected[["path", "age", "site"]].rename(columns=str.title).to_csv("data/new.csv", index=False)
    run_command(*command)
    assert pd.read_csv("out.csv")["predicted"][0] == pytest.approx(expected["predicted"][0], 1e-5)
    expected[["path", "site"]].to_csv("data/new.csv", index=False)
    assert "Fill in the 'age' column" in get_error_message(*command)


def test_edited_covariates_end_a_run_and_its_reuse(working_directory, get_error_message):
    fit_model("linear", manifest := write_trait(), ADJUST)

    def get_job_key():
        planner = Planner()
        options = [f"--config={find_config('linear')}", f"--data.source={manifest}", ADJUST]
        return planner.create_condition({}, planner.parse_config(options), range(1)).jobs[0].key

    key, table = get_job_key(), read_table(manifest)
    table.assign(age=table["age"].to_numpy()[::-1]).to_csv(manifest, index=False)
    assert get_job_key() != key
    assert "run began with" in get_error_message("fit", "--name=run", "--ckpt_path=last")


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ([ADJUST, "--data.features.edges.negative=drop"], "cannot adjust selected edges"),
        (["--data.adjust_for=house", "--data.split.group=house"], "defines the groups"),
    ],
)
def test_adjustment_without_effect_is_refused(
    working_directory, get_error_message, options, expected
):
    table = read_table(manifest := write_trait())
    table.assign(house=[f"h{index // 6}" for index in range(60)]).to_csv(manifest, index=False)
    assert expected in get_error_message(
        "fit", "--config=linear", "--data.source", manifest, *options
    )


@pytest.mark.parametrize(
    ("option", "cell", "config", "expected"),
    [
        ("weight", "30", "linear", "Choose among age, site"),
        ("subject", "30", "linear", "not a covariate"),
        ("age", "n/a", "linear", "not given for scan000.npy"),
        ("age", ">89", "linear", "the age of scan000.npy is '>89'"),
        ("age", "1,250", "linear", "may separate thousands"),
        ("copy", "30", "linear", "determines the label"),
        ("name", "30", "linear", "too few for the terms of name"),
        ("age", "30", "bolt", "takes series"),
    ],
)
def test_invalid_covariates_are_refused(
    working_directory, get_error_message, option, cell, config, expected
):
    table = read_table(manifest := write_trait(30))
    table.loc[0, "age"] = cell
    table.assign(copy=table["label"], name="n" + table["subject"]).to_csv(manifest, index=False)
    options = f"--config={config}", f"--data.source={manifest}", f"--data.adjust_for={option}"
    assert expected in get_error_message("fit", *options)
