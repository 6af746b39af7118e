import json
import runpy
from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import LinearRegression, Ridge
from sklearn.metrics import balanced_accuracy_score
from sklearn.model_selection import GroupKFold, cross_val_predict
from support.commands import run_command
from support.files import read_table, write_dataset

from brain_decoding.data.controls import ControlConfig, apply_control
from brain_decoding.modules.permuted_ridge import PENALTIES, PermutedRidge
from brain_decoding.readers.sources import SourceConfig, load_samples
from brain_decoding.splitting.config import SplitConfig
from brain_decoding.studies import permutation
from brain_decoding.studies.crossval import CrossValidation, CrossvalOptions

benchmark = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks/permutations.py"))
PEARSON_MODEL = "--config=linear", "--data.features.connectivity=fisher_z"


def run_crossval(manifest, *options):
    defaults = "--output=out", "--baselines=false", "--workers=1"
    run_command("crossval", "--data.source", manifest, *defaults, *options)
    return json.loads(Path("out/metrics.json").read_text())


def refit_with_sklearn(candidates, targets, groups, training, test):
    """Select among the feature matrices and the penalties by explicit refits, and predict."""

    def compute_error(candidate):
        features, penalty = candidate
        arguments = features[training], targets[training]
        folds = GroupKFold(min(10, len(set(groups[training]))))
        predicted = cross_val_predict(Ridge(penalty), *arguments, groups=groups[training], cv=folds)
        return np.square(predicted.reshape(arguments[1].shape) - arguments[1]).sum()

    features, penalty = min(product(candidates, PENALTIES), key=compute_error)
    return Ridge(penalty).fit(features[training], targets[training]).predict(features[test])


@pytest.mark.parametrize("term_count", [0, 2])
def test_each_draw_equals_a_tuned_sklearn_refit(term_count):
    rng, groups = np.random.default_rng(0), np.arange(40) % 4
    blocks = [rng.normal(size=(40, size)) / size**0.5 for size in (6, 50)]
    covariates, training, test = rng.normal(size=(40, term_count)), np.arange(30), np.arange(30, 40)
    # Draws that select different kernels and penalties.
    signals = [20 * blocks[0][:, :2], 3 * blocks[1][:, :10].reshape(40, 2, 5).sum(axis=2), 0]
    targets = np.stack([signal + rng.normal(size=(40, 2)) for signal in signals], axis=1)
    targets += covariates.sum(axis=1)[:, None, None]
    kernels = [block @ block[training].T for block in blocks]
    ridge = PermutedRidge.from_kernels(
        kernels, covariates, permutation.create_tuning_folds(groups[training])
    )
    baseline, increments = ridge.predict_targets(targets[training])

    candidates = [np.hstack([block, 1e4 * covariates]) for block in blocks]  # hence unpenalised
    design = np.column_stack([np.ones(40), covariates])
    for draw in range(3):
        expected = refit_with_sklearn(candidates, targets[:, draw], groups, training, test)
        np.testing.assert_allclose((baseline + increments)[:, draw], expected, atol=1e-4)
        covariate_model = LinearRegression().fit(design[training], targets[training, draw])
        np.testing.assert_allclose(baseline[:, draw], covariate_model.predict(design[test]))


@pytest.mark.parametrize("is_regression", [False, True])
def test_observed_and_permuted_scores_equal_sklearn_refits(working_directory, is_regression):
    simulation = {"design": "trait", "subjects": 18} if is_regression else {"subjects": 6}
    manifest = write_dataset(working_directory / "data", signal=0.3, **simulation)
    table = read_table(manifest)
    table = table.assign(fold=pd.factorize(table["subject"])[0] % 2)
    table = table.drop(index=[] if is_regression else [0, 3])  # unequal classes
    table.to_csv(manifest, index=False)
    metrics = run_crossval(manifest, *PEARSON_MODEL, "--permutations=19", "--data.control.seed=3")

    scans = [np.load(manifest.parent / path) for path in table["path"]]
    features = np.arctanh([np.corrcoef(scan.T)[np.triu_indices(8, 1)] for scan in scans])
    samples = load_samples(SourceConfig(str(manifest)))
    permuted = apply_control(samples, ControlConfig("permutation", 3), SplitConfig())
    folds, groups, expected = table["fold"].to_numpy(), table["subject"].to_numpy(), []
    for labels in (samples.labels, permuted.labels):
        targets = labels.astype(float) if is_regression else pd.get_dummies(labels).to_numpy(float)
        predicted, means = np.empty_like(targets), np.empty_like(targets)
        for training, test in ((folds == 0, folds == 1), (folds == 1, folds == 0)):
            scaled = features / features[training].var(axis=0).sum() ** 0.5
            predicted[test] = refit_with_sklearn([scaled], targets, groups, training, test)
            means[test] = targets[training].mean(axis=0)
        expected.append(
            np.corrcoef(predicted - means, targets - means)[0, 1]
            if is_regression
            else balanced_accuracy_score(targets.argmax(1), (predicted / means).argmax(1))
        )
    test, null = metrics["permutation_test"], pd.read_csv("out/tables/permutations.csv")
    assert test["statistic"] == ("r" if is_regression else "balanced_accuracy")
    null = null[test["statistic"]]
    assert [test["observed"], null[0]] == pytest.approx(expected, abs=1e-4)
    assert test["p"] == (1 + (null >= test["observed"] - 1e-6).sum()) / 20
    assert test["refitted"] == "kernel_ridge"
    assert len(list(Path("out/checkpoints").iterdir())) == 2
    methods = Path("out/methods.txt").read_text()
    assert "19 permutations of the labels" in methods
    assert "and not the model itself" in methods


@pytest.mark.parametrize("design", ["family_measurement", "blocks", "covariate_measurement"])
def test_null_p_values_are_uniform_where_free_shuffling_is_not(design):
    p_values = np.array([benchmark["compute_p_values"](design, s, 0, 19) for s in range(30)])
    is_extreme = (p_values <= 0.1) | (p_values > 0.9)  # in 20% of the cohorts of an exact test
    assert (p_values[:, 0] <= 0.05).sum() <= 4
    assert is_extreme[:, 0].sum() <= 11 < is_extreme[:, 1].sum()
    assert benchmark["compute_p_values"](design, 0, 2, 19)[0] == 0.05


def test_adjusted_test_rejects_only_for_a_signal_beyond_the_covariates(working_directory):
    def compute_p_value(signal, *options):
        confounding = {"covariate_signal": 2, "covariate_correlation": 0.8, "subjects": 60}
        manifest = write_dataset(Path("data"), design="trait", signal=signal, **confounding)
        options += "--permutations=39", "--data.split.folds=2"
        return run_crossval(manifest, *PEARSON_MODEL, *options)["permutation_test"]["p"]

    assert compute_p_value(0) == 1 / 40
    assert compute_p_value(0, "--data.adjust_for=age,site") > 0.1
    assert compute_p_value(2, "--data.adjust_for=age,site") == 1 / 40
    assert "Freedman and Lane 1983" in Path("out/methods.txt").read_text()


def test_each_subject_has_a_p_value_from_its_activation(working_directory, monkeypatch):
    monkeypatch.setattr(permutation, "MAX_SAMPLE_COUNT", 20)
    simulation = {"design": "trials", "subjects": 2, "runs": 2, "regions": 8, "signal": 3}
    options = [f"--data.simulation.{name}={value}" for name, value in simulation.items()]
    options += ["--config=recommended", "--data.split.within=subject", "--permutations=19"]
    test = run_crossval("simulated", *options)["permutation_test"]
    assert [row["p"] for row in test["within"].values()] == [0.05, 0.05]
    observed = [row["observed"] for row in test["within"].values()]
    assert test["observed"] == pytest.approx(np.mean(observed))
    assert test["exchanged"].startswith("between samples within each run")
    assert "reduced to 20 random samples" in Path("out/methods.txt").read_text()


def test_refit_compares_the_model_with_its_own_reruns(working_directory):
    manifest = write_dataset(working_directory / "data", subjects=6)
    options = "--permutations=2", "--refit_permutations=true", "--data.split.folds=2"
    metrics = run_crossval(manifest, *PEARSON_MODEL, *options)
    test, predictions = metrics["permutation_test"], read_table("out/tables/all_predictions.csv")
    assert (test["refitted"], test["observed"]) == ("model", metrics["balanced_accuracy"])
    expected = [
        balanced_accuracy_score(rows["label"], rows["predicted"])
        for name, rows in predictions.groupby("condition")
        if name.startswith("permutation")
    ]
    null = pd.read_csv("out/tables/permutations.csv")["balanced_accuracy"]
    assert null.tolist() == pytest.approx(expected, abs=1e-4)
    assert test["p"] == 1 / 3


@pytest.mark.parametrize(
    ("options", "rerun_count"),
    [
        (["--config=recommended"], 0),
        (["--config=transformer"], 2),
        (
            [
                "--config=recommended",
                "--data.features.statistics=paper",
                "--data.features.select=0.05",
            ],
            2,
        ),
    ],
)
def test_networks_and_selected_features_are_refitted_in_full(manifest, options, rerun_count):
    arguments = [*options, f"--data.source={manifest}", "--data.split.folds=2"]
    design = CrossValidation("model", CrossvalOptions(baselines=False, permutations=2), arguments)
    assert len(design.conditions) == 1 + rerun_count
