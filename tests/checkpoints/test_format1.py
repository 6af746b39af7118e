"""Runs of the first released format, with that release's own predictions as the reference."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from support.commands import read_checkpoint, run_command
from support.files import read_probabilities, read_table

FIXTURES = Path(__file__).parents[1] / "fixtures" / "format1"
NETWORKS = ["gcjepa", "transformer", "gcn"]
SOLVED_MODELS = ["linear", "recommended"]
ON_CPU = "--trainer.accelerator=cpu"


@pytest.fixture(autouse=True)
def _copy_fixtures(working_directory):
    shutil.copytree(FIXTURES, working_directory, dirs_exist_ok=True)


def assert_same_predictions(actual_path, expected_path, tolerance=1e-5):
    actual, expected = read_probabilities(actual_path), read_probabilities(expected_path)
    assert expected.shape == (4, 2)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance)
    assert read_table(actual_path)["predicted"].equals(read_table(expected_path)["predicted"])


def predict_new_scans(checkpoint_path):
    run_command(
        "predict", "--ckpt_path", checkpoint_path, "--data.source=data/new.csv", "--output=new.csv"
    )
    return "new.csv"


def resume_to_third_epoch(name):
    options = "--ckpt_path=last", "--data.source=data/scans.csv", "--trainer.max_epochs=3"
    run_command("fit", f"--name={name}", *options, ON_CPU)
    return f"checkpoints/{name}/version_0/last.ckpt"


@pytest.mark.parametrize("name", NETWORKS + SOLVED_MODELS)
def test_predictions_match_the_release(name):
    assert_same_predictions(predict_new_scans(f"checkpoints/{name}"), f"expected/{name}.csv")


@pytest.mark.parametrize("name", NETWORKS + SOLVED_MODELS)
def test_stored_split_is_scored_as_in_the_release(name):
    run_command(
        "test", f"--ckpt_path=checkpoints/{name}", "--data.source=data/scans.csv", "--output=t.csv"
    )
    assert_same_predictions("t.csv", f"logs/{name}/version_0/predictions.csv")


@pytest.mark.parametrize("name", NETWORKS)
def test_resumed_network_matches_the_release(name):
    last_path = resume_to_third_epoch(name)
    assert read_checkpoint(last_path)["epoch"] == 2
    assert_same_predictions(predict_new_scans(last_path), f"expected/{name}_resumed.csv", 1e-4)


def test_gcn_with_ignored_convolution_options_predicts_and_resumes():
    def add_options(network):
        network["init_args"]["convolution_options"] = {"improved": True, "bias": True}

    directory = Path("checkpoints/gcn/version_0")
    description = json.loads((directory / "run.json").read_text())
    add_options(description["settings"]["model"]["init_args"]["network"])
    (directory / "run.json").write_text(json.dumps(description))
    for path in directory.glob("*.ckpt"):
        contents = torch.load(path, weights_only=True)
        add_options(contents["network"])
        torch.save(contents | {"brain_decoding": description}, path)
    assert_same_predictions(predict_new_scans(directory), "expected/gcn.csv")
    network = read_checkpoint(resume_to_third_epoch("gcn"))["network"]
    assert network["init_args"]["convolution_options"] == {"bias": True}


@pytest.mark.parametrize("name", SOLVED_MODELS)
def test_resumed_solved_model_is_unchanged(name):
    run_command("fit", f"--name={name}", "--ckpt_path=last", "--data.source=data/scans.csv", ON_CPU)
    assert_same_predictions(predict_new_scans(f"checkpoints/{name}"), f"expected/{name}.csv")


def test_pretraining_resumes_into_supervised_training():
    for name in ("best.ckpt", "last.ckpt"):
        Path("checkpoints/gcjepa/version_0", name).unlink()
    run_command("fit", "--name=gcjepa", "--ckpt_path=last", "--data.source=data/scans.csv", ON_CPU)
    assert_same_predictions(predict_new_scans("checkpoints/gcjepa"), "expected/gcjepa.csv", 1e-4)
