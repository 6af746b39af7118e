"""`BrainClassifier`: any config as a scikit-learn classifier."""

import numpy as np
import pandas as pd
import torch
from sklearn.base import ClassifierMixin

from brain_decoding.api.base import BaseBrainEstimator
from brain_decoding.core.targets import TargetSpec
from brain_decoding.readers.in_memory import Arrays, format_column


class BrainClassifier(ClassifierMixin, BaseBrainEstimator):
    """Classify fMRI series or activation. `y` always holds classes, even many integers.

    `BaseBrainEstimator` has the parameters and the other methods. `score` is the accuracy.

    Attributes:
        classes_: The sorted labels, in their own dtype; the columns of `predict_proba`.
    """

    _target_type = "classification"

    def predict(self, X: Arrays) -> np.ndarray:
        """Return each sample's most probable label, (samples,)."""
        class_indices = self.predict_proba(X).argmax(axis=1)
        return self.classes_[class_indices]

    def predict_proba(self, X: Arrays) -> np.ndarray:
        """Return probabilities (samples, classes), in the order of `classes_`."""
        return self._predict_class_logits(X).softmax(dim=1).numpy()

    def decision_function(self, X: Arrays) -> np.ndarray:
        """Return logits (samples, classes), whose softmax is `predict_proba`.

        For two classes, return the log odds of `classes_[1]`, (samples,).
        """
        logits = self._predict_class_logits(X).numpy()
        return logits[:, 1] - logits[:, 0] if len(self.classes_) == 2 else logits

    def _predict_class_logits(self, X: Arrays) -> torch.Tensor:
        """Return float64 logits (samples, classes), in the order of `classes_`."""
        logits, target_spec = self._predict_logits(X)
        return logits[:, target_spec.encode(np.array(format_column(self.classes_)))]

    def _record_labels(self, labels: np.ndarray) -> None:
        self.classes_ = np.unique(labels)
        values = self.classes_.tolist()
        if all(type(value) in (bool, int, float) for value in values):
            self.checkpoint_["labels"] = {"values": values, "type": self.classes_.dtype.str}

    def _restore_labels(self, target_spec: TargetSpec) -> None:
        labels = self.checkpoint_.get("labels", {"values": target_spec.classes})
        self.classes_ = np.array(labels["values"], labels.get("type", str))

    def _decode_labels(self, predicted: pd.Series) -> np.ndarray:
        return self.classes_[pd.Index(format_column(self.classes_)).get_indexer(predicted)]
