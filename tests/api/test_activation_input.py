"""BrainClassifier on activation vectors, blocks, manifests and masks."""

import numpy as np
import pandas as pd
import pytest
import sklearn
from scipy.special import expit, softmax
from scipy.stats import zscore
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.model_selection import GridSearchCV, GroupKFold, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from support import designs
from support.commands import predict_probabilities
from support.designs import simulate_vectors

from brain_decoding import BrainClassifier, InputError

X, Y = simulate_vectors(60)
GROUPS = np.arange(60) // 6


@pytest.mark.parametrize("class_count", [2, 12])
def test_decision_function_follows_classes_and_probabilities(class_count):
    values, labels = simulate_vectors(72, class_count=class_count, signal=2)
    model = BrainClassifier().fit(values, labels)  # as text, 10 sorts before 2
    scores, probabilities = model.decision_function(values), model.predict_proba(values)
    if class_count == 2:
        np.testing.assert_allclose(expit(scores), probabilities[:, 1])
    else:
        np.testing.assert_allclose(softmax(scores, axis=1), probabilities)
    assert (probabilities.argmax(axis=1) == labels).mean() > 0.95


@pytest.mark.parametrize("groups", [None, np.arange(200)], ids=["inferred", "given"])
def test_accuracy_matches_shrinkage_lda(groups):
    values, labels = simulate_vectors(700, 20, signal=0.4)
    reference = LinearDiscriminantAnalysis("lsqr", "auto").fit(values[:200], labels[:200])
    model = BrainClassifier().fit(values[:200], labels[:200], groups)
    accuracy = model.score(values[200:], labels[200:])
    assert accuracy > reference.score(values[200:], labels[200:]) - 0.03
    assert model.predict_proba(values[200:]).max(axis=1).mean() == pytest.approx(accuracy, abs=0.08)


def test_dataframe_columns_are_matched_by_name(working_directory):
    table = pd.DataFrame(X).add_prefix("region ")
    BrainClassifier().fit(table, Y, GROUPS).save("model.ckpt")
    model = BrainClassifier.load("model.ckpt")
    assert model.n_features_in_ == X.shape[1]
    expected = BrainClassifier().fit(X.tolist(), Y, GROUPS).predict_proba(iter(X))
    np.testing.assert_allclose(model.predict_proba(table.iloc[:, ::-1]), expected, atol=1e-6)
    with pytest.raises(InputError, match="no time axis to trace"):
        model.trace(X)


def test_pipeline_search_routes_groups():
    pipeline = make_pipeline(StandardScaler(), BrainClassifier())
    grid = {"brainclassifier__config": ["recommended", "linear_activation"]}
    with sklearn.config_context(enable_metadata_routing=True):
        search = GridSearchCV(pipeline, grid, cv=GroupKFold(2), scoring="roc_auc")
        search.fit(X, Y == 0, groups=GROUPS)
    assert search.cv_results_["mean_test_score"].min() > 0.9
    assert not search.best_estimator_[-1].checkpoint_["BrainDataModule"]["has_inferred_groups"]


@pytest.mark.parametrize(
    ("scale", "offset", "constants"),
    [(1e20, 0, []), (1e-12, 0, []), (1, 1e4, []), (1, 0, [5] * 80), (1, 0, [1e6])],
    ids=["large", "small", "offset", "mostly constant", "large constant"],
)
def test_scale_and_constant_columns_do_not_reduce_accuracy(scale, offset, constants):
    values, labels = simulate_vectors(400)
    reference = LinearDiscriminantAnalysis("lsqr", "auto").fit(values[:150], labels[:150])
    expected = reference.score(values[150:], labels[150:])
    values = np.c_[values * scale + offset, np.tile(constants, (400, 1))]
    model = BrainClassifier().fit(values[:150], labels[:150])
    assert model.score(values[150:], labels[150:]) > expected - 0.04


def test_largest_feature_count_needs_no_square_matrix():
    values, labels = simulate_vectors(12, 200_000, class_count=2)
    model = BrainClassifier().fit(values[:8], labels[:8], np.arange(8) // 4)
    assert len(model.get_feature_names_out()) == model.n_features_in_ == 200_000
    assert model.decision_function(values[8:]).argsort().tolist()[:2] in ([0, 2], [2, 0])


@pytest.mark.parametrize(
    ("values", "config", "message"),
    [
        (X[:, :1], "recommended", "a minimum of 2 is required"),
        (X[:, 0], "recommended", r"^X\[0\] has the shape \(\)"),
        (np.where(X[4, 2] == X, np.nan, X), "recommended", r"^X\[4\] has NaN in 1 of"),
        (np.where(X[4, 2] == X, np.inf, X), "recommended", r"^X\[4\]: found infinity"),
        (X, "linear", "Use the config recommended or linear_activation"),
    ],
)
def test_invalid_vectors_raise_one_error(values, config, message):
    with pytest.raises(InputError, match=message):
        BrainClassifier(config).fit(values, Y)


def test_blocks_of_normalized_runs_keep_their_means():
    # Only the means differ between classes, which the reference is told.
    means, labels = simulate_vectors(300)
    blocks = means[:, None] + np.random.default_rng(0).normal(size=(300, 8, means.shape[1]))
    blocks = zscore(blocks, axis=(0, 1))
    reference = LinearDiscriminantAnalysis("lsqr", "auto").fit(blocks[:150].mean(1), labels[:150])
    expected = reference.score(blocks[150:].mean(axis=1), labels[150:])
    model = BrainClassifier().fit(blocks[:150], labels[:150], np.arange(150) // 15)
    assert model.score(blocks[150:], labels[150:]) > expected - 0.1 > 0.7
    with pytest.raises(InputError, match=r"X\[0\] has the shape \(14,\).*\[scan\]"):
        model.predict(blocks[0])


@pytest.mark.parametrize(
    ("design", "suffix", "settings"),
    [
        ("blocks", ".npy", {}),
        ("blocks", ".nii", {"data.read.mask": "mask.nii"}),
        ("trials", ".npy", {"data.read.events": True}),
    ],
    ids=["blocks", "voxels", "trials"],
)
def test_manifest_rows_are_samples(design, suffix, settings, working_directory):
    table = designs.write_runs(working_directory / "data", design, suffix)
    table["path"] = table["path"].str.removeprefix(f"{working_directory}/")
    designs.write_mask(working_directory / "mask.nii")
    table = table.sample(frac=1, random_state=0)
    model, labels = BrainClassifier(settings=settings), table.pop("label")
    scores = cross_val_score(model, table, labels, groups=table["subject"], cv=GroupKFold(2))
    assert scores.min() > 0.8
    model.fit(table, labels).save("model.ckpt")
    assert not model.checkpoint_["BrainDataModule"]["has_inferred_groups"]
    table.to_csv("new.csv", index=False)
    expected = predict_probabilities("model.ckpt", "new.csv")
    for estimator in (model, BrainClassifier.load("model.ckpt")):
        np.testing.assert_allclose(estimator.predict_proba(table[:1]), expected[:1], atol=1e-5)


def test_manifest_row_with_several_samples_is_refused(working_directory):
    table = designs.write_runs(working_directory, "blocks")[::6][["path", "subject"]]
    with pytest.raises(InputError, match="X has 8 rows, which give 48 samples"):
        BrainClassifier(settings={"data.read.events": True}).fit(table, np.arange(8) % 2)


def test_mask_locates_the_columns_of_an_array(working_directory):
    settings = {"data.read.mask": designs.write_mask(working_directory / "mask.nii")}
    model = BrainClassifier(settings=settings).fit(X, Y, GROUPS)
    model.save("model.ckpt")
    designs.write_image("maps.nii", X[:5], is_flipped=True)
    actual = predict_probabilities("model.ckpt", "maps.nii")
    np.testing.assert_allclose(actual, model.predict_proba(X[:5]), atol=1e-5)
    with pytest.raises(InputError, match=r"X has 13 features, but `data\.read\.mask` selects 14"):
        model.fit(X[:, 1:], Y)
