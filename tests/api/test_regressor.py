"""BrainRegressor, and what separates it from BrainClassifier, on simulated data."""

import numpy as np
import pytest
from sklearn.linear_model import RidgeCV
from sklearn.metrics import r2_score
from support.estimators import FAST_SETTINGS, convert_labels, create_tiny_model
from support.files import simulate_arrays

from brain_decoding import BrainClassifier, BrainRegressor, InputError

X, LABELS, GROUPS = simulate_arrays()
Y = convert_labels(LABELS, BrainRegressor)


def simulate_linear_data(sample_count):
    rng = np.random.default_rng(0)
    values = rng.normal(size=(sample_count, 20))
    return values, 50 + values @ rng.normal(size=20) + 3 * rng.normal(size=sample_count)


@pytest.mark.parametrize("groups", [None, np.arange(300)], ids=["inferred", "given"])
def test_score_matches_ridge_and_intervals_cover_new_samples(groups):
    values, targets = simulate_linear_data(1300)
    model = BrainRegressor().fit(values[:300], targets[:300], groups)
    expected = RidgeCV().fit(values[:300], targets[:300]).score(values[300:], targets[300:])
    values, targets = values[300:], targets[300:]
    predicted, bounds = model.predict(values), model.predict_interval(values)
    assert model.score(values, targets) == r2_score(targets, predicted) > expected - 0.03
    np.testing.assert_allclose(bounds.mean(axis=1), predicted)
    assert 0.86 < np.mean((bounds[:, 0] <= targets) & (targets <= bounds[:, 1])) < 0.94


@pytest.mark.parametrize(("scale", "offset"), [(1e-9, 0), (-1e12, 0), (1, 1e9)])
def test_predictions_follow_the_unit_of_y(scale, offset):
    values, targets = simulate_linear_data(60)
    expected, actual = (
        BrainRegressor().fit(values, y, np.arange(60)).predict(values)
        for y in (targets, targets * scale + offset)
    )
    # A negative scale reverses the strata, and so changes the tuning folds.
    np.testing.assert_allclose((actual - offset) / scale, expected, atol=1e-3 if scale > 0 else 1)


def test_estimator_and_not_y_decides_the_target_type():
    values, _ = simulate_linear_data(60)
    ages = 20 + 3 * (np.arange(60) % 15)
    config = ["recommended", {"data": {"target_type": "regression"}}]
    assert BrainClassifier(config).fit(values, ages).classes_.tolist() == sorted(set(ages))
    predicted = BrainRegressor().fit(values, values[:, 0] > 0).predict(values)
    assert len(set(predicted)) == 60


def test_trace_gives_the_prediction_of_each_window():
    model = BrainRegressor("linear", {"data.window": 20}).fit(X, Y, GROUPS)
    trace = model.trace(X[0], step=20)
    windows = [X[0][start : start + 20] for start in trace["window_start"]]
    assert len(windows) == 3
    np.testing.assert_allclose(trace["predicted"], model.predict(windows), atol=1e-3)
    bounds = trace[["predicted_low", "predicted_high"]]
    np.testing.assert_allclose(bounds, model.predict_interval(windows), atol=1e-3)


def test_network_without_validation_set_refuses_intervals():
    settings = {"data.split.val": 0, "trainer.max_epochs": 1}
    model = create_tiny_model("transformer", BrainRegressor, **settings).fit(X, Y, GROUPS)
    assert np.isfinite(model.predict(X[:2])).all()
    with pytest.raises(InputError, match=r"`data\.split\.val` above 0"):
        model.predict_interval(X[:2])


@pytest.mark.parametrize(
    ("own_type", "other_type"),
    [(BrainClassifier, BrainRegressor), (BrainRegressor, BrainClassifier)],
)
def test_checkpoint_of_the_other_estimator_is_refused(own_type, other_type, working_directory):
    labels = convert_labels(LABELS, own_type)
    own_type(settings=FAST_SETTINGS).fit(X, labels, GROUPS).save("model.ckpt")
    with pytest.raises(InputError, match=f"Load it with {own_type.__name__}.load"):
        other_type.load("model.ckpt")


@pytest.mark.parametrize(
    ("model", "y", "message"),
    [
        (BrainClassifier(), Y, "Use BrainRegressor"),
        (BrainClassifier("cpm"), LABELS, "needs a measurement"),
        (BrainClassifier(settings={"data.target_type": "regression"}), Y, "use BrainRegressor"),
        (BrainRegressor(settings={"data": {"target_type": "classification"}}), Y, "BrainClassif"),
        (BrainRegressor(), LABELS, "y is not numeric .*task_1.* BrainClassifier"),
        (BrainRegressor(), [*Y[1:], np.nan], r"y\[29\] is missing"),
        (BrainRegressor(), [*Y[1:], np.inf], r"y\[29\] is inf"),
        (BrainRegressor(), Y * 1j, "y is complex"),
        (BrainRegressor(), np.full(30, 2.5), "y is 2.5 in 30 samples"),
        (BrainRegressor(), np.c_[Y, Y], "one value per sample"),
    ],
)
def test_invalid_target_raises_error_with_remedy(model, y, message):
    with pytest.raises(InputError, match=message):
        model.fit(X, y, GROUPS)
