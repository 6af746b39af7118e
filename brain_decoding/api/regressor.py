"""`BrainRegressor`: any config as a scikit-learn regressor."""

import numpy as np
from sklearn.base import RegressorMixin

from brain_decoding.api.base import BaseBrainEstimator, EstimatorInputError
from brain_decoding.readers.in_memory import Arrays


class BrainRegressor(RegressorMixin, BaseBrainEstimator):
    """Predict a measurement from fMRI series or activation. `y` holds numbers, even few integers.

    `BaseBrainEstimator` has the parameters and the other methods. `score` is R2.
    """

    _target_type = "regression"

    def predict(self, X: Arrays) -> np.ndarray:
        """Return the predicted values in the unit of `y`, (samples,)."""
        return self._predict_outputs(X)[:, 0]

    def predict_interval(self, X: Arrays) -> np.ndarray:
        """Return the bounds of 90% prediction intervals for samples of new groups, (samples, 2)."""
        bounds = self._predict_outputs(X)[:, 1:]
        if np.isnan(bounds).any():
            raise EstimatorInputError(
                "The model has no held-out residuals, which prediction intervals need. Fit it with "
                "`data.split.val` above 0, and on more groups."
            )
        return bounds

    def _predict_outputs(self, X: Arrays) -> np.ndarray:
        logits, target_spec = self._predict_logits(X)
        return target_spec.compute_outputs(logits)
