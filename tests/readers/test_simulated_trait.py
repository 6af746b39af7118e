"""The simulated trait, and its links to connectivity, age and site."""

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import LinearRegression, RidgeCV
from sklearn.model_selection import cross_val_predict

from brain_decoding.errors import InputError
from brain_decoding.readers.simulator import SimulationConfig, simulate_samples


def simulate_cohort(**options):
    """Return each subject's correlations, trait and design matrix of covariates."""
    samples = simulate_samples(SimulationConfig(design="trait", subjects=300, regions=8, **options))
    matrices = np.array([np.corrcoef(samples.get_values(i).T) for i in range(len(samples))])
    covariates = pd.get_dummies(samples.metadata[["age", "site"]].astype({"age": float}))
    return matrices[:, *np.triu_indices(8, 1)], samples.labels.astype(float), covariates


def compute_correlation(features, trait):
    return np.corrcoef(cross_val_predict(RidgeCV(), features, trait), trait)[0, 1]


@pytest.mark.parametrize(
    ("signal", "covariate_signal", "is_predictable", "is_residual_predictable"),
    [(0, 0, False, False), (0, 1, True, False), (1, 0, True, True), (1, 1, True, True)],
)
def test_trait_and_covariate_effects_are_independent_options(
    signal, covariate_signal, is_predictable, is_residual_predictable
):
    features, trait, covariates = simulate_cohort(signal=signal, covariate_signal=covariate_signal)
    residuals = trait - LinearRegression().fit(covariates, trait).predict(covariates)
    for target, expected in ((trait, is_predictable), (residuals, is_residual_predictable)):
        correlation = compute_correlation(features, target)
        assert correlation > 0.3 if expected else correlation < 0.15


@pytest.mark.parametrize(("sites", "correlation"), [(1, 0.8), (2, 0.5), (5, 0.8), (3, 1)])
def test_covariates_explain_the_stated_fraction_of_the_trait(sites, correlation):
    _, trait, covariates = simulate_cohort(sites=sites, covariate_correlation=correlation, frames=9)
    assert covariates.shape[1] == 1 + sites
    explained = LinearRegression().fit(covariates, trait).score(covariates, trait)
    assert explained**0.5 == pytest.approx(correlation, abs=0.08)
    assert (trait.mean(), trait.std()) == pytest.approx((100, 15), abs=2)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sites": 2}, "sites` has no effect on the design runs"),
        ({"design": "trait", "tasks": 2}, "tasks` has no effect on the design trait"),
        ({"design": "trait", "covariate_correlation": 2}, "is 2. Use 0 to 1"),
    ],
)
def test_invalid_option_is_rejected(options, message):
    with pytest.raises(InputError, match=message):
        SimulationConfig(**options)
