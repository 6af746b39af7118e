"""Both estimators against scikit-learn's conventions, on simulated scans."""

import pickle
from functools import wraps

import numpy as np
import pandas as pd
import pytest
import sklearn
from sklearn.base import clone, is_classifier, is_regressor
from sklearn.exceptions import NotFittedError
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.model_selection import GridSearchCV, GroupKFold, cross_val_score
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import FunctionTransformer
from sklearn.utils.estimator_checks import parametrize_with_checks
from support.estimators import ESTIMATOR_TYPES, FAST_SETTINGS, convert_labels, create_tiny_model
from support.files import simulate_arrays

from brain_decoding import BrainClassifier, BrainRegressor
from brain_decoding.modules.ridge import RidgeClassifier

X, LABELS, GROUPS = simulate_arrays()
FINAL_STEPS = {BrainClassifier: LogisticRegression, BrainRegressor: LinearRegression}
MIN_SCORES = {BrainClassifier: 0.7, BrainRegressor: 0.4}
"""Held-out accuracy and R2, whose chance levels are 1 / 3 and 0."""
INTENDED_FAILURES = {
    "check_estimators_dtypes": "a row of zeros is refused as an empty map",
    "check_supervised_y_2d": "a column of labels is accepted without a warning",
}


@pytest.fixture(scope="module", params=ESTIMATOR_TYPES)
def estimator_type(request):
    return request.param


@pytest.fixture(scope="module")
def y(estimator_type):
    return convert_labels(LABELS, estimator_type)


@pytest.fixture(scope="module")
def fitted(estimator_type, y):
    return estimator_type().fit(X, y, GROUPS)


@pytest.fixture
def solver_groups(monkeypatch):
    """The group ids that each fit passes to its solver, indexed by the samples' subjects."""
    calls, solve = [], RidgeClassifier.solve

    @wraps(solve)
    def record_groups(self, dataset, groups, batch_size):
        calls.append(pd.Series(groups, dataset.samples.get_column("subject")))
        return solve(self, dataset, groups, batch_size)

    monkeypatch.setattr(RidgeClassifier, "solve", record_groups)
    return calls


def predict_scores(model, scans):
    return model.predict_proba(scans) if is_classifier(model) else model.predict(scans)


@parametrize_with_checks(
    [create() for create in ESTIMATOR_TYPES], expected_failed_checks=lambda _: INTENDED_FAILURES
)
def test_passes_estimator_check(estimator, check):
    check(estimator)


def test_pipeline_outputs_embeddings_as_dataframe(estimator_type, y):
    pipeline = make_pipeline(estimator_type(settings=FAST_SETTINGS), FINAL_STEPS[estimator_type]())
    assert pipeline.set_output(transform="pandas").fit(X, y).score(X, y) > 0.9
    assert pipeline[0].transform(X[:2]).columns[0] == "embedding_0"


def test_clone_and_pickle_preserve_predictions(fitted, estimator_type, y):
    assert is_classifier(fitted) == (estimator_type is BrainClassifier) != is_regressor(fitted)
    expected = predict_scores(fitted, X)
    np.testing.assert_array_equal(predict_scores(pickle.loads(pickle.dumps(fitted)), X), expected)
    with pytest.raises(NotFittedError):
        clone(fitted).predict(X)
    np.testing.assert_array_equal(predict_scores(clone(fitted).fit(X, y, GROUPS), X), expected)


def test_random_state_determines_weights(estimator_type, y):
    models = [
        create_tiny_model("transformer", estimator_type, **{"trainer.max_epochs": 1})
        for _ in range(3)
    ]
    first, same_seed, other_seed = (
        predict_scores(model.set_params(random_state=seed).fit(X, y, GROUPS), X[:2])
        for model, seed in zip(models, (1, 1, np.int64(2)), strict=True)
    )
    assert (first == same_seed).all()
    assert (first != other_seed).any()


def test_works_as_final_and_intermediate_pipeline_step(estimator_type, y):
    trim = FunctionTransformer(lambda scans: [scan[2:] for scan in scans])
    last = Pipeline([("trim", trim), ("decode", estimator_type(settings=FAST_SETTINGS))])
    assert (
        last.fit(X[:21], y[:21], decode__groups=GROUPS[:21]).score(X[21:], y[21:])
        > MIN_SCORES[estimator_type]
    )
    middle = make_pipeline(estimator_type(settings=FAST_SETTINGS), FINAL_STEPS[estimator_type]())
    middle.fit(X[:21], y[:21], **{f"{middle.steps[0][0]}__groups": GROUPS[:21]})
    embedder = estimator_type(settings=FAST_SETTINGS).fit(X[:21], y[:21], GROUPS[:21])
    expected = FINAL_STEPS[estimator_type]().fit(embedder.transform(X[:21]), y[:21])
    actual = predict_scores(middle, X[21:])
    np.testing.assert_allclose(actual, predict_scores(expected, embedder.transform(X[21:])))


@pytest.mark.parametrize("mode", ["routing", "params", "splitter only"])
def test_cross_validation_with_groups(mode, solver_groups, estimator_type, y):
    options = {"params": {"groups": GROUPS}} if mode != "splitter only" else {}
    options |= {"groups": GROUPS} if mode != "routing" else {}
    with sklearn.config_context(enable_metadata_routing=mode == "routing"):
        scores = cross_val_score(
            estimator_type(settings=FAST_SETTINGS), X, y, cv=GroupKFold(2), **options
        )
    assert scores.min() > MIN_SCORES[estimator_type] - 0.1
    for subjects in solver_groups:
        assert (set(subjects.index) < set(GROUPS)) == (mode != "splitter only")
        assert subjects.nunique() == subjects.index.nunique() == len(set(subjects.items()))


def test_grid_search_sets_any_option_without_mutating_the_estimator(estimator_type, y):
    model = estimator_type(settings=FAST_SETTINGS)
    grid = {"decode__data__window": np.array([20, 30]), "decode__model__focus": [False]}
    scoring = "neg_log_loss" if is_classifier(model) else "neg_mean_absolute_error"
    search = GridSearchCV(Pipeline([("decode", model)]), grid, cv=GroupKFold(2), scoring=scoring)
    best = search.fit(X, y, groups=GROUPS).best_estimator_["decode"]
    assert len(set(search.cv_results_["mean_test_score"])) == 2
    window = search.best_params_["decode__data__window"]
    assert (
        best.checkpoint_["BrainDataModule"]["window"] == best.get_params()["data__window"] == window
    )
    assert best.checkpoint_["brain_decoding"]["settings"]["model"]["init_args"]["focus"] is False
    assert model.settings is FAST_SETTINGS
    assert "data.window" not in FAST_SETTINGS


def test_input_containers_agree_and_are_not_mutated(fitted, estimator_type, y):
    stack = np.stack(X).astype(np.float64)
    stack[0, :, 3] = np.nan  # a region outside the field of view
    before, expected = stack.copy(), predict_scores(fitted, list(stack))
    for scans in (stack, map(pd.DataFrame, stack), pd.Series(list(stack)), stack.tolist()):
        np.testing.assert_array_equal(predict_scores(fitted, scans), expected)
    np.testing.assert_array_equal(stack, before)
    ragged = [scan[: 50 + index % 10] for index, scan in enumerate(X)]
    assert estimator_type(settings=FAST_SETTINGS).fit(ragged, y, GROUPS).score(ragged, y) > 0.9


def test_inferred_groups_keep_subjects_whole(solver_groups):
    rng = np.random.default_rng(0)
    subjects, mixing = rng.permutation(np.arange(96) % 12), rng.normal(size=(12, 10, 10))
    scans = [rng.normal(size=(60, 10)) @ mixing[subject] for subject in subjects]
    BrainClassifier(settings=FAST_SETTINGS).fit(scans, rng.integers(2, size=96))
    assert (solver_groups[0].groupby(subjects).nunique() == 1).all()
