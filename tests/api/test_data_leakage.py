"""Simulated data in which leakage or a run-length confound would inflate the scores."""

from functools import partial

import numpy as np
import pytest
from scipy.signal import lfilter
from sklearn.metrics import roc_auc_score

from brain_decoding import BrainClassifier


def simulate_ar1_noise(rng, frame_count, column_count):
    return lfilter(
        [0.19**0.5], [1, -0.9], rng.normal(size=(frame_count + 50, column_count)), axis=0
    )[50:]


def simulate_denoised_scan(rng, mixing, label):
    frame_count = (90, 240)[label]
    noise = simulate_ar1_noise(rng, frame_count, 3) @ mixing + rng.normal(
        size=(frame_count, mixing.shape[1])
    )
    confounds = np.c_[rng.normal(size=(frame_count, 8)).cumsum(axis=0), np.ones(frame_count)]
    return noise - confounds @ np.linalg.lstsq(confounds, noise)[0]


def fit_and_predict(simulate, subject_count, **options):
    """Fit a binary model, and return its probability of the true class for 200 new scans."""
    model = BrainClassifier(**options).fit(
        [simulate(label) for label in [0, 1] * subject_count],
        [0, 1] * subject_count,
        np.repeat(range(subject_count), 2),
    )
    labels = np.array([0, 1] * 100)
    return model.predict_proba([simulate(label) for label in labels])[range(200), labels]


def compute_auroc(probabilities):
    """Return the AUROC of the output of `fit_and_predict`."""
    return roc_auc_score([0] * 100 + [1] * 100, np.r_[1 - probabilities[::2], probabilities[1::2]])


@pytest.mark.parametrize("config", ["recommended", "linear"])
def test_denoising_does_not_leak_run_length(config):
    rng = np.random.default_rng(0)
    mixing = rng.normal(0.4, 0.6, size=(3, 12))
    simulate = partial(simulate_denoised_scan, rng, mixing)
    corrected, uncorrected = (
        fit_and_predict(
            simulate, 40, config=config, settings={"data.features.length_blind": is_enabled}
        )
        for is_enabled in (True, False)
    )
    assert (corrected > 0.5).mean() < 0.62 < 0.7 < (uncorrected > 0.5).mean()


def test_regional_statistics_do_not_leak_run_length():
    rng = np.random.default_rng(0)
    mixing = rng.normal(0.4, 0.6, size=(3, 30))
    settings = {"data.features.embedding.method": None, "trainer.max_epochs": 6}
    probabilities = fit_and_predict(
        partial(simulate_denoised_scan, rng, mixing), 40, config="gcn", settings=settings
    )
    assert compute_auroc(probabilities) < 0.62


def test_accuracy_and_calibration_with_many_regions_and_unequal_lengths():
    rng = np.random.default_rng(0)

    def simulate_scan(label):
        values = simulate_ar1_noise(rng, frame_count := (30, 120)[label], 150)
        values[:, 10 * label : 10 * label + 10] += 0.8 * simulate_ar1_noise(rng, frame_count, 1)
        return values

    probabilities = fit_and_predict(simulate_scan, 25)
    assert (probabilities > 0.5).mean() > 0.85
    assert (
        abs(np.maximum(probabilities, 1 - probabilities).mean() - (probabilities > 0.5).mean())
        < 0.1
    )


def test_duplicate_scans_with_different_ids_are_held_out_together():
    rng = np.random.default_rng(0)
    scans, labels = list(rng.normal(size=(40, 30, 12))), [0, 1] * 20
    model = BrainClassifier().fit(scans * 2, labels * 2, groups=rng.permutation(80))
    assert model.predict_proba(rng.normal(size=(50, 30, 12))).max(axis=1).mean() < 0.65
