"""The recommended classifier: linear models and small networks, weighted on held-out groups."""

import logging
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from brain_decoding.core.batch import Batch
from brain_decoding.data.dataset import WindowDataset
from brain_decoding.errors import require
from brain_decoding.modules.activation_ensemble import (
    NetworkFit,
    fit_activation_discriminants,
    fit_activation_networks,
    has_data_for_networks,
    is_time_locked,
)
from brain_decoding.modules.linear_fit import LinearFit, TrainingSet
from brain_decoding.modules.ridge_design import count_ridge_features
from brain_decoding.modules.ridge_ensemble import RidgeEnsemble
from brain_decoding.modules.solved import SolvedClassifier
from brain_decoding.networks.linear import RegionReadout

log = logging.getLogger(__name__)

PILOT_VALUE_COUNT, PILOT_CLASS_SIZE = 2**25, 40
MIN_PILOT_GAIN = 0.1
"""The fraction of the activation's loss that connectivity must remove to be fitted in full."""


class RidgeClassifier(SolvedClassifier):
    """An ensemble that is tuned and calibrated by grouped cross-validation.

    Ridge regressions read the connectivity and the spectrum, and discriminants read the activation.
    Each is fitted once per setting, and weighted by its out-of-fold loss. All of that is linear, so
    the result is one set of weights. With enough data, small networks of activation are added.
    For a measurement, every member is a ridge regression.

    Args:
        network: The linear map, to which the small networks are attached.
        penalties: Ridge penalties. Features are jointly scaled to a mean squared norm of 1, so one
            range serves any atlas.
        dynamics_shares: Fractions of that norm for the features other than connectivity, such as
            the spectrum.
        focus: Also try ridge weights that are concentrated on their strongest networks or regions.
        calibrated: Correct each class's ridge scale and offset, or map a measurement's predictions
            through a monotone curve; otherwise only one scale is fitted.
        nonlinear: Add the networks if there is activation, and at least 1,000 training windows.
            A measurement and `data.adjust_for` never have them.
    """

    network: RegionReadout

    def __init__(
        self,
        network: RegionReadout,
        penalties: tuple[float, ...] = (0.03, 0.1, 0.3, 1, 3, 10),
        dynamics_shares: tuple[float, ...] = (0, 0.2, 0.5, 0.75),
        focus: bool = True,
        calibrated: bool = True,
        nonlinear: bool = True,
    ) -> None:
        super().__init__(network)
        require(penalties and min(penalties) > 0, "`model.penalties` must be numbers above 0.")
        require(
            dynamics_shares and 0 <= min(dynamics_shares) <= max(dynamics_shares) <= 1,
            "`model.dynamics_shares` must be numbers from 0 to 1.",
        )
        self.penalties, self.dynamics_shares = penalties, dynamics_shares
        self.focus, self.calibrated, self.nonlinear = focus, calibrated, nonlinear

    def solve(
        self, dataset: WindowDataset, groups: np.ndarray, batch_size: int
    ) -> dict[str, float]:
        training = TrainingSet(dataset, groups, self.network.classes)
        settings = self.penalties, self.dynamics_shares, self.focus, self.calibrated
        has_activation = bool(dataset.pipeline.cosine_count)
        ridge = RidgeEnsemble(*settings, has_activation, batch_size, self.device)
        self.network.branches = torch.nn.ModuleList()
        if has_activation:
            fit, scalars = self._fit_with_activation(training, ridge)
        else:
            fit, dynamics_share = ridge.fit(training)
            scalars = {"dynamics_share": dynamics_share}
        self.network.head.load_state_dict({"weight": fit.weight.flatten(1), "bias": fit.bias})
        self._out_of_fold = training.indices, fit.logits
        if self.is_regression:
            from brain_decoding.modules.link import fit_link  # SciPy is slow to import

            scores, weights = fit.logits[:, 0].numpy(), training.create_calibrator().weights.numpy()
            link = fit_link(scores, training.targets, weights) if self.calibrated else None
            self.calibrate_intervals(fit.logits, training.indices, link)
            return {"left_out_loss": float(np.mean((scores - training.targets) ** 2)), **scalars}
        accuracy = float(np.mean(fit.logits.argmax(dim=1).numpy() == training.targets))
        log.info("Out-of-fold accuracy within the training set: %.3f.", accuracy)
        return {"left_out_accuracy": accuracy, **scalars}

    def training_step(self, batch: Batch, batch_idx: int) -> Any:
        super().training_step(batch, batch_idx)
        data, (indices, logits) = self.trainer.datamodule, self._out_of_fold  # type: ignore[attr-defined]
        if data.state.is_refitted:
            data.state.validation_logits = logits[data.state.splits[indices] == "val"].float()

    def validation_step(self, batch: Batch, batch_idx: int) -> None:
        state = self.trainer.datamodule.state  # type: ignore[attr-defined]
        if not state.is_refitted or self.trainer.testing:
            return super().validation_step(batch, batch_idx)
        logits = state.get_validation_logits(state.digests[batch.sample_indices.cpu().numpy()])
        return self.sample_metrics.update(logits.to(self.device), batch)

    def _fit_with_activation(
        self, training: TrainingSet, ridge: RidgeEnsemble
    ) -> tuple[LinearFit, dict[str, float]]:
        """Return the linear part, with the whole ensemble's logits, and attach any networks."""
        scalars = {"activation_share": 1.0, "dynamics_share": 0.0, "network_share": 0.0}
        networks = None
        is_linear = self.is_regression or training.covariates is not None or not self.nonlinear
        if not is_linear and has_data_for_networks(training):
            networks = fit_activation_networks(training)
        if count_ridge_features(training.dataset) and not is_time_locked(training):
            fit, scalars["dynamics_share"] = ridge.fit(training)
            scalars["activation_share"] = 0.0
        else:
            if self.is_regression:
                fit = replace(ridge, reads_activation=True).fit(training)[0]
            else:
                fit = fit_activation_discriminants(training, self.device)
            if _is_ridge_useful(ridge, training, fit, networks):
                ridge_fit, scalars["dynamics_share"] = ridge.fit(training)
                blend = training.create_calibrator().fit_blend(fit.logits, ridge_fit.logits)
                fit = fit.rescale(blend.first, blend.offsets) + ridge_fit.rescale(blend.second)
                scalars["activation_share"] = 1 - blend.second_share
        if networks:
            blend, logits = networks.blend_with(fit)
            fit = replace(fit.rescale(blend.first, blend.offsets), logits=logits)
            self.network.branches += networks.rescale(blend.second).to(self.device)
            scalars["network_share"] = blend.second_share
        return fit, scalars


def _is_ridge_useful(
    ridge: RidgeEnsemble, training: TrainingSet, fit: LinearFit, networks: NetworkFit | None
) -> bool:
    """Return whether ridge regressions would add to these models of activation.

    Many short samples make them by far the slowest part, so a few groups are tried first.
    """
    if not (feature_count := count_ridge_features(training.dataset)):
        return False
    pilot_size = max(PILOT_VALUE_COUNT // feature_count, PILOT_CLASS_SIZE * training.class_count)
    if len(training) <= 2 * pilot_size:
        return True
    logits = fit.logits
    if networks:
        training, logits = networks.held_out, networks.blend_with(fit)[1][networks.is_held_out]
    pilot = training.select(is_selected := training.assign_shards(pilot_size) == 0)
    calibrator, logits = pilot.create_calibrator(), logits[is_selected]
    pilot_loss = calibrator.fit_blend(logits, ridge.without_focus().fit(pilot)[0].logits).loss
    gain = 1 - pilot_loss / calibrator.fit_blend(logits, logits).loss
    log.info("In a pilot, connectivity and spectra reduce the loss by %.0f%%.", 100 * max(0, gain))
    return gain >= MIN_PILOT_GAIN
