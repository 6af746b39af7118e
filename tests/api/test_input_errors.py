"""The errors that BrainClassifier gives for invalid input, on simulated scans."""

import numpy as np
import pytest
from support.files import simulate_arrays

from brain_decoding import BrainClassifier, InputError

X, Y, GROUPS = simulate_arrays()


def insert_nan(scans):
    scans = np.stack(scans)
    scans[4, 7, 2] = np.nan
    return scans


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"X": X[0]}, r"y has the shape \(30,\), and X holds 60 samples"),
        ({"X": []}, "X is empty"),
        ({"X": ["a.npy"] * 30}, r"X\[0\] is not an array of numbers"),
        ({"X": insert_nan(X)}, r"X\[4\]: found NaN at row 7, region 2"),
        ({"X": [X[0][:, :5], *X[1:]]}, r"X\[0\]: found 5 regions where most have 8"),
        ({"X": [np.corrcoef(scan.T) for scan in X]}, "symmetric matrix"),
        ({"y": Y[1:]}, r"y has the shape \(29,\), and X holds 30"),
        ({"y": [*Y[1:], np.nan]}, r"y\[29\] is missing"),
        ({"y": np.linspace(0, 1, 30)}, "y holds fractions"),
        ({"y": ["rest"] * 30}, "only one class, rest"),
        ({"groups": [None, *GROUPS[1:]]}, r"groups\[0\] is missing"),
        ({"config": "best"}, "no such file. The shipped ones are"),
        ({"settings": {"data.windw": 20}}, "data.windw"),
        ({"settings": {"data.split.test": 0.2}}, "data.split.test cannot apply"),
        ({"settings": {"data": {"read": {"layout": "x"}}}}, "data.read.layout cannot apply"),
        ({"settings": {"data.split.group": "family"}}, "data.split.group cannot apply"),
        ({"settings": {"data.split.by": "benchmark"}}, "would hold out a test set"),
        ({"settings": {"data.window": object()}}, "data.window holds a"),
        (
            {"config": "linear", "settings": {"data.features.spectrum": True}},
            "uses no node features",
        ),
        ({"config": "studies/ablation"}, "describes a study"),
        ({"repetition_time": "2 s"}, "repetition_time is '2 s'"),
        ({"repetition_time": 720}, "^`repetition_time` is 720"),
    ],
)
def test_invalid_input_raises_descriptive_error(overrides, message):
    data = {"X": X, "y": Y, "groups": GROUPS}
    model = BrainClassifier(**{name: overrides[name] for name in overrides.keys() - data.keys()})
    with pytest.raises(InputError, match=message):
        model.fit(**{name: overrides.get(name, data[name]) for name in data})
