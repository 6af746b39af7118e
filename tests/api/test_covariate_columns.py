"""`data.adjust_for` through the estimators, on simulated data."""

import numpy as np
import pandas as pd
import pytest
from sklearn.model_selection import KFold, cross_val_predict, cross_val_score
from support.commands import run_command
from support.estimators import ESTIMATOR_TYPES
from support.files import read_manifest_arrays, write_dataset

from brain_decoding import BrainClassifier, BrainRegressor, InputError

SETTINGS = {"data.adjust_for": "age,site"}


@pytest.fixture(scope="module")
def cohort(tmp_path_factory):
    """A manifest's path and rows, and a table of its arrays and covariates."""
    manifest = write_dataset(tmp_path_factory.mktemp("cohort"), design="trait", subjects=30)
    rows = pd.read_csv(manifest, dtype={"subject": str})
    rows["path"] = [str(manifest.parent / path) for path in rows["path"]]
    return manifest, rows, rows[["age", "site"]].assign(scan=read_manifest_arrays(manifest)[0])


@pytest.fixture(scope="module")
def fitted(cohort):
    _, rows, table = cohort
    return BrainRegressor("linear", SETTINGS).fit(table, rows["label"], rows["subject"])


def test_arrays_manifest_and_cli_give_one_adjusted_model(cohort, fitted, working_directory):
    manifest, rows, table = cohort
    options = [f"--data.source={manifest}", "--data.adjust_for=age,site", "--data.split.test=0"]
    run_command("fit", "--config=linear", *options)
    run_command("predict", "--ckpt_path=checkpoints/linear", options[0], "--output=out.csv")
    expected = pd.read_csv("out.csv")["predicted"]
    from_files = BrainRegressor("linear", SETTINGS).fit(rows, rows["label"])
    for model in (fitted, from_files, BrainRegressor.load("checkpoints/linear")):
        for samples in (table, rows):
            np.testing.assert_allclose(model.predict(samples), expected, atol=1e-3)
    assert np.abs(fitted.predict(table.assign(age=20)) - expected).max() > 1
    trace = fitted.trace(table["scan"][3], covariates=rows.loc[3, ["age", "site"]].to_dict())
    np.testing.assert_allclose(trace["predicted"], expected[3], atol=1e-3)


@pytest.mark.parametrize("estimator_type", ESTIMATOR_TYPES)
def test_cross_validation_removes_a_covariate_beside_the_features(estimator_type):
    rng = np.random.default_rng(0)
    age = rng.normal(size=240)
    features = pd.DataFrame(rng.normal(size=(240, 10)) + age[:, None]).add_prefix("region ")
    y = age + 0.7 * rng.normal(size=240)
    y, scoring = (y > 0, "roc_auc") if estimator_type is BrainClassifier else (y, "r2")
    chance, folds = 0.5 * (scoring == "roc_auc"), KFold(2)
    adjusted = estimator_type("linear_activation", {"data.adjust_for": "age"})
    scores = cross_val_score(adjusted, features.assign(Age=age), y, cv=folds, scoring=scoring)
    assert scores.mean() == pytest.approx(chance, abs=0.12)
    unadjusted = cross_val_predict(estimator_type("linear_activation"), features, y, cv=folds)
    assert np.corrcoef(unadjusted, y)[0, 1] > 0.5


def test_unseen_site_is_predicted_with_a_warning(cohort, fitted, caplog):
    assert np.isfinite(fitted.predict(cohort[2][:2].assign(site="new site"))).all()
    assert "site not seen in training" in caplog.text


def test_absent_covariates_raise_errors_with_remedies(cohort, fitted):
    _, rows, table = cohort
    with pytest.raises(InputError, match=r"includes age, .*pd\.DataFrame\("):
        BrainRegressor("linear", SETTINGS).fit(list(table["scan"]), rows["label"])
    with pytest.raises(InputError, match="includes site, which is not a column of X"):
        fitted.predict(table.drop(columns="site"))
    with pytest.raises(InputError, match=r"includes age, which is not given for X\[1\]"):
        fitted.predict(table[:2].assign(age=[30, np.nan]))
    with pytest.raises(InputError, match="2 columns of arrays"):
        fitted.predict(table.assign(other=table["scan"]))
    with pytest.raises(InputError, match=r"Pass covariates=\{'age'"):
        fitted.trace(table["scan"][0])
