"""The metrics against scikit-learn and torchmetrics."""

import numpy as np
import pytest
import torch
from scipy.special import softmax
from sklearn import metrics as sklearn_metrics
from torchmetrics.functional import classification as torchmetrics

from brain_decoding.evaluation.metrics import (
    compute_calibration_curve,
    compute_confusion_matrix,
    compute_metrics,
    compute_weighted_metrics,
)

pytestmark = pytest.mark.filterwarnings("ignore:y_pred contains classes not in y_true")

CASES = {
    "binary": {"class_count": 2},
    "multiclass": {},
    "absent_class": {"absent": [1]},
    "never_predicted_class": {"never_predicted": [2]},
    "absent_and_never_predicted_class": {"absent": [3], "never_predicted": [3]},
    "constant_prediction": {"never_predicted": [1, 2, 3]},
    "tied_scores": {"decimals": 0},
    "all_scores_tied": {"decimals": -3},
}


def draw_outputs(class_count=4, absent=(), never_predicted=(), decimals=8):
    """Return probabilities and imbalanced targets. Rounding the logits creates ties."""
    rng = np.random.default_rng(0)
    present = np.delete(np.arange(class_count), list(absent))
    targets = rng.choice(np.repeat(present, present + 1), 120)
    logits = rng.normal(size=(len(targets), class_count)) + np.eye(class_count)[targets]
    logits[:, list(never_predicted)] -= 8
    return softmax(logits.round(decimals), axis=1), targets


def draw_weights(sample_count, is_integer):
    rng = np.random.default_rng(1)
    return rng.poisson(1, (3, sample_count)) if is_integer else rng.uniform(0, 2, (3, sample_count))


def compute_sklearn_metrics(outputs, targets, weights=None):
    if weights is not None:  # scikit-learn counts a class of zero weight as occurring
        outputs, targets, weights = (array[weights > 0] for array in (outputs, targets, weights))
    args, weighted = (targets, outputs.argmax(axis=1)), {"sample_weight": weights}
    macro = {"average": "macro", "zero_division": 0, **weighted}
    aurocs = [
        sklearn_metrics.roc_auc_score(targets == k, outputs[:, k], **weighted) for k in set(targets)
    ]
    return {
        "accuracy": sklearn_metrics.accuracy_score(*args, **weighted),
        "balanced_accuracy": sklearn_metrics.balanced_accuracy_score(*args, **weighted),
        **{
            f"f1_{average}": sklearn_metrics.f1_score(*args, **macro | {"average": average})
            for average in ("macro", "micro", "weighted")
        },
        "mcc": sklearn_metrics.matthews_corrcoef(*args, **weighted),
        "precision": sklearn_metrics.precision_score(*args, **macro),
        "recall": sklearn_metrics.recall_score(*args, **macro),
        "loss": sklearn_metrics.log_loss(
            targets, outputs, labels=range(outputs.shape[1]), **weighted
        ),
        "auroc": np.mean(aurocs),
    }


def compute_torchmetrics_metrics(outputs, targets):
    outputs, targets = torch.tensor(outputs), torch.tensor(targets)
    args, present = (outputs, targets, outputs.shape[1]), targets.unique()
    aurocs = [torchmetrics.binary_auroc(outputs[:, k], (targets == k).long()) for k in present]
    metrics = {
        "accuracy": torchmetrics.multiclass_accuracy(*args, average="micro"),
        "balanced_accuracy": torchmetrics.multiclass_recall(*args, average=None)[present].mean(),
        **{
            f"f1_{average}": torchmetrics.multiclass_f1_score(*args, average=average)
            for average in ("macro", "micro", "weighted")
        },
        "mcc": torchmetrics.multiclass_matthews_corrcoef(*args),
        "precision": torchmetrics.multiclass_precision(*args, average="macro"),
        "recall": torchmetrics.multiclass_recall(*args, average="macro"),
        "loss": torch.nn.functional.nll_loss(outputs.log(), targets),
        "auroc": torch.stack(aurocs).mean(),
    }
    return {name: value.item() for name, value in metrics.items()}


@pytest.mark.parametrize(
    "compute_expected", [compute_sklearn_metrics, compute_torchmetrics_metrics]
)
@pytest.mark.parametrize("case", CASES)
def test_unweighted_metrics_match_oracle(case, compute_expected):
    outputs, targets = draw_outputs(**CASES[case])
    expected = compute_expected(outputs, targets)
    assert compute_metrics(outputs, targets) == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize("is_integer", [False, True])
@pytest.mark.parametrize("case", CASES)
def test_weighted_metrics_match_sklearn(case, is_integer):
    outputs, targets = draw_outputs(**CASES[case])
    weights = draw_weights(len(targets), is_integer)
    if outputs.shape[1] > 2:
        weights[-1, targets == 0] = 0  # a resample can omit a class
    actual = compute_weighted_metrics(outputs, targets, weights)
    for draw, sample_weights in enumerate(weights):
        expected = compute_sklearn_metrics(outputs, targets, sample_weights)
        assert {name: values[draw] for name, values in actual.items()} == pytest.approx(
            expected, abs=1e-7
        )


@pytest.mark.parametrize("case", CASES)
def test_integer_weights_match_torchmetrics_on_repeated_samples(case):
    outputs, targets = draw_outputs(**CASES[case])
    weights = draw_weights(len(targets), is_integer=True)
    actual = compute_weighted_metrics(outputs, targets, weights)
    for draw, repeats in enumerate(weights):
        expected = compute_torchmetrics_metrics(outputs.repeat(repeats, 0), targets.repeat(repeats))
        assert {name: values[draw] for name, values in actual.items()} == pytest.approx(
            expected, abs=1e-6
        )


def test_auroc_is_omitted_for_a_single_class():
    metrics = compute_metrics(*draw_outputs(absent=[1, 2, 3]))
    assert "auroc" not in metrics
    assert metrics["mcc"] == 0


@pytest.mark.parametrize("case", CASES)
def test_confusion_matrix_matches_sklearn(case):
    outputs, targets = draw_outputs(**CASES[case])
    classes = range(outputs.shape[1])
    expected = sklearn_metrics.confusion_matrix(targets, outputs.argmax(axis=1), labels=classes)
    np.testing.assert_array_equal(compute_confusion_matrix(outputs, targets), expected)


def test_calibration_error_matches_torchmetrics():
    outputs, targets = draw_outputs()
    args = torch.tensor(outputs), torch.tensor(targets), outputs.shape[1]
    expected = torchmetrics.multiclass_calibration_error(*args, n_bins=10).item()
    assert compute_calibration_curve(outputs, targets)[1] == pytest.approx(expected, abs=1e-6)


def test_calibration_error_is_the_gap_between_confidence_and_accuracy():
    outputs, targets = np.tile([0.9, 0.1], (10, 1)), np.array([0] * 6 + [1] * 4)
    assert compute_calibration_curve(outputs, targets)[1] == pytest.approx(0.3)
