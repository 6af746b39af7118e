"""The covariate models against their formulas. All data are simulated."""

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.linear_model import LinearRegression, Ridge
from support.files import simulate_small_cohort

from brain_decoding import BrainDataModule
from brain_decoding.core.targets import TargetSpec
from brain_decoding.data.config import DataConfig
from brain_decoding.data.covariates.design import Covariate
from brain_decoding.data.covariates.effects import compute_site_variances
from brain_decoding.data.covariates.model import CovariateModel
from brain_decoding.features.config import FeatureConfig
from brain_decoding.modules.residualization import residualize_fold
from brain_decoding.modules.ridge_path import solve_ridge_path
from brain_decoding.readers.targets import apply_target_type


def load_nodes(samples, split, adjust_for):
    config = DataConfig(window="longest", adjust_for=adjust_for)
    datamodule = BrainDataModule.from_config(config, samples)
    batch = next(datamodule.graphs(split).iter_batches(1000))
    return batch.inputs["nodes"].flatten(1).numpy(), batch.sample_indices.numpy()


@pytest.fixture(scope="module")
def samples():
    return apply_target_type(simulate_small_cohort(design="trait", subjects=240), "auto")


def test_test_features_lose_the_training_set_cubic_fit(samples):
    (training, training_rows), (test, test_rows) = (
        load_nodes(samples, s, None) for s in ("train", "test")
    )
    powers = (samples.get_column("age").astype(float)[:, None] / 40) ** [1, 2, 3]
    model = LinearRegression().fit(powers[training_rows], training)
    expected = test - model.predict(powers[test_rows]) + training.mean(axis=0)
    np.testing.assert_allclose(load_nodes(samples, "test", "age")[0], expected, atol=2e-3)


def test_sites_get_equal_means_and_variances(samples):
    sites, rng = samples.get_column("site"), np.random.default_rng(0)
    noisy = samples.map_samples(  # a signal of random strength spreads one site's correlations
        lambda index, values: (
            values
            + (sites[index] == "site_1") * rng.uniform(0, 6) * rng.normal(size=(len(values), 1))
        )
    )
    spreads = {}
    for option in (None, "site"):
        nodes, rows = load_nodes(noisy, "train", option)
        by_site = pd.DataFrame(nodes).groupby(sites[rows])
        variances = by_site.var().mean(axis=1)
        spreads[option] = np.ptp(by_site.mean(), axis=0).max(), variances.max() / variances.min()
    assert spreads[None][0] > 0.3
    assert spreads[None][1] > 1.5
    assert spreads["site"][0] < 1e-5
    assert spreads["site"][1] < 1.1


def test_site_variances_follow_the_posterior_mean_of_combat():
    rng = np.random.default_rng(0)
    sites = [rng.normal(0, std, (size, 500)) for std, size in ((1, 12), (2, 20), (3, 3))]
    sites = [values - values.mean(axis=0) for values in sites]
    pooled = np.vstack(sites).var(axis=0)
    squares = torch.tensor(np.array([(values**2).sum(axis=0) for values in sites]))
    actual = compute_site_variances(squares, torch.tensor([[12.0], [20], [3]]))
    for values, variances in zip(sites[:2], actual, strict=False):
        estimates = values.var(axis=0, ddof=1) / pooled
        m, s2, n = estimates.mean(), estimates.var(), len(values)
        a, b = (2 * s2 + m**2) / s2, (m * s2 + m**3) / s2
        np.testing.assert_allclose(variances, ((n - 1) * estimates / 2 + b) / (n / 2 + a - 1))
    assert (actual[2] == 1).all()


def test_tuning_folds_equal_refitting_the_covariates_without_each_fold():
    generator = torch.Generator().manual_seed(0)
    design, features, targets = (
        torch.randn(60, n, generator=generator).double() for n in (2, 90, 1)
    )
    features, targets = (features + design[:, :1]) / 14, targets + 2 * design[:, :1]
    adjusted = residualize_fold(features, design, torch.ones(60, dtype=torch.bool))
    adjusted, folds = adjusted - adjusted.mean(dim=0), torch.arange(60) % 4
    penalties = torch.tensor([0.1]).double()
    scores = solve_ridge_path(adjusted @ adjusted.T, targets, folds, penalties, design)[1][0]
    for is_used in folds != torch.arange(4)[:, None]:
        model = LinearRegression().fit(design[is_used], features[is_used])
        residuals = features - torch.from_numpy(model.predict(design))
        actual = residualize_fold(features, design, is_used)
        torch.testing.assert_close(actual - actual[is_used].mean(dim=0), residuals)
        weights = Ridge(0.1).fit(residuals[is_used], targets[is_used, 0]).coef_
        expected = adjusted[~is_used].numpy() @ weights
        assert np.ptp(scores[~is_used, 0].numpy() - expected) < 0.1 * expected.std()


def test_activation_is_adjusted_alike_alone_and_among_the_nodes(samples):
    config = DataConfig(window=20, features=FeatureConfig(activation=True), adjust_for="age,site")
    dataset = BrainDataModule.from_config(config, samples).graphs("test")
    nodes, activation = (
        next(dataset.with_inputs(n).iter_batches(8)).inputs[n] for n in ("nodes", "activation")
    )
    torch.testing.assert_close(activation, nodes[..., -activation.shape[2] :])


def test_constant_and_respelled_covariates_encode_safely(samples):
    indices, codes = np.arange(200), np.arange(240) % 2
    training = samples.with_columns(
        dose=np.where(np.arange(240) < 200, "0.72", "3"), site=codes.astype(str)
    )
    assert not Covariate.fit("dose", training, indices).encode(training).any()
    site = Covariate.fit("site", training, indices)
    respelled = training.with_columns(site=codes.astype(float).astype(str))
    np.testing.assert_array_equal(site.encode(respelled), np.eye(2)[codes] - 0.5)


def test_soft_targets_are_probabilities_that_the_covariates_do_not_predict(samples):
    ages = samples.get_column("age").astype(float)
    scores = ages + np.random.default_rng(0).normal(0, 8, len(ages))
    classes = np.digitize(scores, [30, 50])
    labelled, indices = samples.with_columns(label=classes.astype(str)), np.arange(len(ages))
    model = CovariateModel.fit(labelled, "age", indices, TargetSpec(["0", "1", "2"]))
    targets = model.compute_soft_targets(model.encode(labelled, indices), classes)
    assert targets.min() == pytest.approx(0, abs=1e-6)
    np.testing.assert_allclose(targets.sum(axis=1), 1, atol=1e-6)
    assert abs(np.corrcoef(ages, targets.T)[0, 1:]).max() < 0.05
