"""BrainClassifier's labels, inputs and settings, on simulated scans."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.base import clone
from sklearn.model_selection import GroupKFold, cross_val_score
from support.estimators import FAST_SETTINGS
from support.files import read_manifest_arrays, simulate_arrays

from brain_decoding import BrainClassifier, InputError
from brain_decoding.networks.base import Network

X, Y, GROUPS = simulate_arrays()


@dataclass(eq=False, repr=False, kw_only=True)
class SeriesNetwork(Network):
    input_names = ("series",)

    def __post_init__(self):
        super().__post_init__()
        self.head = torch.nn.Linear(self.features * self.regions, self.classes)

    def forward(self, series):
        return self.head(series.flatten(1))


@pytest.fixture(scope="module")
def fitted():
    return BrainClassifier().fit(X, Y, GROUPS)


@pytest.mark.parametrize("argument", ["config", "settings"])
def test_configured_repetition_time_applies_to_predict(argument, working_directory):
    nested = {"data": {"read": {"high_pass": 0.01, "repetition_time": 2}}}
    arguments = (["linear", nested], None) if argument == "config" else ("linear", nested)
    model = BrainClassifier(*arguments).fit(X, Y, GROUPS)
    model.save("m")
    expected = BrainClassifier.load("m", repetition_time=2).predict_proba(X[:2])
    np.testing.assert_array_equal(model.predict_proba(X[:2]), expected)
    with pytest.raises(InputError, match="Set `repetition_time`"):
        BrainClassifier.load("m").predict(X[:2])


def test_inference_errors_give_remedies_for_arrays(fitted, working_directory, get_error_message):
    with pytest.raises(InputError, match=r"^scan has the shape \(1, 60, 8\)\. Pass one .* not a"):
        fitted.trace([X[0]])
    for transposed in ([X[0].T], [X[0].T, X[1].T, X[2][:50].T]):
        with pytest.raises(InputError, match=r"\d\. If .* regions x frames, transpose [^`]*$"):
            fitted.predict(transposed)
    with pytest.raises(InputError, match="is a directory"):
        fitted.save(working_directory)
    fitted.save("model.ckpt")
    assert "fitted on arrays in Python" in get_error_message("fit", "--ckpt_path=model.ckpt")


@pytest.mark.parametrize(
    "names",
    [
        np.array([10, 2, -1], np.int8),
        np.array([3.0, 10.0, 1.0]),
        np.array(["b", "=a", "B"], object),
    ],
    ids=["integers", "floats", "text"],
)
def test_labels_preserve_dtype_and_order(names, working_directory):
    labels = names[np.unique(Y, return_inverse=True)[1]]
    model = BrainClassifier(settings=FAST_SETTINGS).fit(X, pd.Series(labels), GROUPS)
    model.save("model.ckpt")
    for estimator in (model, BrainClassifier.load("model.ckpt")):
        assert estimator.classes_.tolist() == sorted(names)
        assert estimator.classes_.dtype == names.dtype or names.dtype == object
        assert (estimator.predict(X) == labels).mean() > 0.9
    assert set(model.trace(X[0])["predicted"]) <= set(names)


def test_fit_accepts_connectivity_matrices():
    matrices = [np.corrcoef(scan.T) for scan in X]
    model = BrainClassifier(settings=FAST_SETTINGS | {"data.kind": "connectivity"})
    assert model.fit(matrices[:21], Y[:21]).score(matrices[21:], Y[21:]) > 0.7
    with pytest.raises(InputError, match="no window"):
        model.trace(matrices[0])


def test_accuracy_on_unseen_hcp_subjects(real_data_directory):
    scans, labels, subjects = read_manifest_arrays(real_data_directory / "hcp/scans.csv")
    scores = cross_val_score(BrainClassifier(), scans, labels, groups=subjects, cv=GroupKFold(3))
    assert scores.mean() > 0.92


def test_feature_names_of_series_network_match_embeddings():
    network = {"class_path": f"{__name__}.SeriesNetwork"}
    config = {"model": {"class_path": "Classifier", "init_args": {"network": network}}}
    model = BrainClassifier(config, {"trainer.max_epochs": 1, "data.window": 20}).fit(X, Y, GROUPS)
    assert len(model.get_feature_names_out()) == model.transform(X[:2]).shape[1] == 20 * 8


def test_config_keys_that_do_not_apply_to_arrays_are_ignored():
    config = {"ckpt_path": "last", "output": "out", "data": {"split": {"group": "family"}}}
    assert (
        BrainClassifier(["recommended", config], FAST_SETTINGS).fit(X, Y, GROUPS).score(X, Y) > 0.9
    )


def test_equal_settings_are_parsed_once(fitted, monkeypatch):
    clone(fitted).fit(X, Y, GROUPS)
    monkeypatch.delattr("brain_decoding.api.fitting.RunParser")
    clone(fitted).fit(X[:21], Y[:21], GROUPS[:21])
