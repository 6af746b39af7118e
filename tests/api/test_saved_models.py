"""Saving, loading and cloning a BrainClassifier."""

import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest
from sklearn.base import clone
from support.commands import read_checkpoint, run_command
from support.estimators import create_tiny_model, get_splits
from support.files import read_manifest_arrays, simulate_arrays, write_dataset

from brain_decoding import BrainClassifier, InputError
from brain_decoding.checkpoints.checkpoint import load_checkpoint

X, Y, GROUPS = simulate_arrays()
FORMAT_1_RUNS = Path(__file__).parents[1] / "fixtures" / "format1"


@pytest.mark.parametrize("origin", ["fit", "run directory", "format 1"])
def test_saved_file_has_no_paths_or_subject_ids(origin, working_directory):
    manifest = write_dataset(working_directory / "private_directory", prefix="private_subject")
    private_strings = [working_directory.name, "private_directory", "private_subject", "scans.csv"]
    if origin == "fit":
        config = {"data": {"source": str(manifest), "read": {"participants": str(manifest)}}}
        model = BrainClassifier(["linear", config]).fit(*read_manifest_arrays(manifest))
    elif origin == "run directory":
        run_command("fit", "--config=linear", "--data.source", manifest)
        model = BrainClassifier.load("checkpoints/linear")
    else:
        original = (FORMAT_1_RUNS / "checkpoints/gcjepa/version_0/best.ckpt").read_bytes()
        private_strings = ["simulated-0-00", "scans.csv"]
        assert all(text.encode() in original for text in private_strings)
        model = BrainClassifier.load(FORMAT_1_RUNS / "checkpoints/gcjepa")
    model.save("model.ckpt")
    for contents in (Path("model.ckpt").read_bytes(), pickle.dumps(model.checkpoint_)):
        assert [text for text in private_strings if text.encode() in contents] == []
    assert read_checkpoint("model.ckpt")["brain_decoding"]["format"] == 2
    actual = BrainClassifier.load("model.ckpt").predict_proba(X[:2])
    np.testing.assert_array_equal(actual, model.predict_proba(X[:2]))


def test_resaved_format_1_checkpoint_is_not_linked_to_another_run(working_directory):
    BrainClassifier.load(FORMAT_1_RUNS / "checkpoints/linear").save("model.ckpt")
    shutil.copytree(FORMAT_1_RUNS / "checkpoints/gcn", "checkpoints/linear")
    assert load_checkpoint(Path("model.ckpt")).description.config.data.source == ""


def test_format_1_model_fitted_in_python_loads():
    # Commit f1de721 fitted it on the arrays of data/scans.csv, with int8 labels and no groups.
    model = BrainClassifier.load(Path(__file__).parent / "fixtures/format1_without_groups.ckpt")
    scans = [np.load(path) for path in sorted(FORMAT_1_RUNS.glob("data/new*.npy"))]
    expected = [0.72827276, 0.46082828, 0.67842723, 0.82861284]
    np.testing.assert_allclose(model.predict_proba(scans)[:, 0], expected, atol=1e-5)
    assert (model.classes_.tolist(), model.classes_.dtype) == ([2, 10], np.int8)
    assert model.checkpoint_["BrainDataModule"]["has_inferred_groups"]


def test_clone_of_loaded_solved_model_trains_on_all_samples():
    model = clone(BrainClassifier.load(FORMAT_1_RUNS / "checkpoints/linear"))
    assert set(get_splits(model.fit(X, Y, GROUPS))) == {"train"}
    assert "val" in get_splits(model.set_params(data__split__val=0.2).fit(X, Y, GROUPS))


def test_clone_requires_the_redacted_encoder_path(trained_directory, working_directory):
    encoder_path = trained_directory / "checkpoints/gcjepa"
    settings = {"pretrain.encoder_from": encoder_path, "trainer.max_epochs": 1}
    scans, labels, subjects = read_manifest_arrays(trained_directory / "data/scans.csv")
    create_tiny_model("gcjepa", **settings).fit(scans, labels, subjects).save("model.ckpt")
    model = clone(BrainClassifier.load("model.ckpt"))
    with pytest.raises(InputError, match=r"Set `pretrain\.encoder_from`"):
        model.fit(scans, labels, subjects)
    model.set_params(pretrain__encoder_from=encoder_path).fit(scans, labels, subjects)
