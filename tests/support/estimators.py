"""Helpers for tests of the estimators."""

import numpy as np

from brain_decoding import BrainClassifier, BrainRegressor
from support.commands import TINY_FIT_OPTIONS

ESTIMATOR_TYPES = [BrainClassifier, BrainRegressor]
FAST_SETTINGS = {"model.penalties": [1], "model.dynamics_shares": [0.2]}


def create_tiny_model(name, estimator_type=BrainClassifier, **overrides):
    arguments = TINY_FIT_OPTIONS.get(name, [f"--config={name}"])
    options = dict(option.removeprefix("--").split("=") for option in arguments)
    return estimator_type(options.pop("config"), options | overrides)


def convert_labels(labels, estimator_type):
    """Return class names unchanged for a classifier, and as a measurement for a regressor."""
    if estimator_type is BrainClassifier:
        return labels
    return 20.5 + 10 * np.unique(labels, return_inverse=True)[1]


def get_splits(model):
    return np.array(model.checkpoint_["BrainDataModule"]["splits"].split())
