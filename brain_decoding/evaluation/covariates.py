"""Predictions that show what a model adds to covariates, and what it achieves within sites."""

from dataclasses import replace

import numpy as np
import pandas as pd
import torch

from brain_decoding.core.predictions import Predictions
from brain_decoding.core.samples import SampleSet
from brain_decoding.core.targets import RegressionSpec
from brain_decoding.data.covariates.model import CovariateModel


def predict_with_covariates(
    samples: SampleSet, option: str, training: np.ndarray, predictions: Predictions
) -> tuple[Predictions, Predictions]:
    """Return the predictions of the covariates alone, and of those together with the model.

    The model's features are uncorrelated with the covariates, so the two contributions add up.

    Args:
        samples: The data, with the labels that the run had.
        option: The value of `data.adjust_for`.
        training: The indices of the run's training samples.
        predictions: Its test predictions.
    """
    spec, indices = predictions.target_spec, predictions.sample_indices
    model = CovariateModel.fit(samples, option, training, spec)
    logits = model.predict_logits(model.encode(samples, indices)[indices])
    if isinstance(spec, RegressionSpec):
        spec = replace(spec, half_width=None, link=None)
        evidence = (predictions.outputs[:, :1] - spec.mean) / spec.scale
    else:
        priors = np.bincount(spec.encode(samples.labels[training])) / len(training)
        evidence = np.log(predictions.outputs.clip(min=1e-30) / priors)
    alone, together = map(spec.compute_outputs, (logits, logits + torch.from_numpy(evidence)))
    return replace(predictions, outputs=alone), replace(predictions, outputs=together)


def center_within_sites(predictions: Predictions, sites: np.ndarray) -> Predictions:
    """Subtract each site's mean from a regression's outputs and targets, given sites (samples,)."""
    table = pd.DataFrame(np.column_stack([predictions.targets, predictions.outputs]))
    centered = (table - table.groupby(sites).transform("mean")).to_numpy()
    return replace(predictions, targets=centered[:, 0], outputs=centered[:, 1:])
