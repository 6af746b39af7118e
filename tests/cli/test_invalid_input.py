import os
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from support.commands import TINY_FIT_OPTIONS, read_checkpoint, run_command
from support.files import read_table


def modify_manifest(manifest, transform):
    transform(read_table(manifest)).to_csv(manifest, index=False)


def modify_scan(manifest, transform):
    path = manifest.parent / "scan003.npy"
    np.save(path, transform(np.load(path)))


def insert_nan(values):
    values[5, 2] = np.nan
    return values


INVALID_DATA = {
    "scan003.npy: no such file": lambda path: (path.parent / "scan003.npy").unlink(),
    "scan003.npy: found 7 regions where most have 8": lambda path: modify_scan(
        path, lambda x: x[:, :7]
    ),
    "--data.read.layout": lambda path: modify_scan(path, np.transpose),
    "scan003.npy: found NaN at row 5, region 2": lambda path: modify_scan(path, insert_nan),
    "8 of 8 regions are constant": lambda path: modify_scan(path, np.zeros_like),
    "shape (60,)": lambda path: modify_scan(path, lambda x: x[:, 0]),
    "not a valid .npy": lambda path: modify_scan(path, lambda x: x.astype(object)),
    "--data.kind to connectivity": lambda path: modify_scan(path, lambda x: np.corrcoef(x.T)),
    "only the class rest": lambda path: modify_manifest(path, lambda t: t.assign(label="rest")),
    "no labels": lambda path: modify_manifest(path, lambda t: t.drop(columns="label")),
    "2 subject(s) are too few": lambda path: modify_manifest(path, lambda t: t[:6]),
    "no subject is known": lambda path: modify_manifest(path, lambda t: t.drop(columns="subject")),
    "Add a 'path' column": lambda path: modify_manifest(
        path, lambda t: t.rename(columns={"path": "file"})
    ),
    "do not fit its 60 frames": lambda path: modify_manifest(
        path, lambda t: t.assign(start=0, stop=61)
    ),
    "in two splits": lambda path: modify_manifest(
        path, lambda t: t.assign(split=["train", "test"] * 15)
    ),
}


@pytest.mark.parametrize("cause", INVALID_DATA)
def test_invalid_data_is_refused_before_a_run_is_created(manifest, get_error_message, cause):
    INVALID_DATA[cause](manifest)
    assert cause in get_error_message("fit", "--config=gcjepa", "--data.source", manifest)
    assert not Path("checkpoints").exists()


@pytest.mark.parametrize(
    ("option", "cause"),
    [
        ("--config=absent", "The shipped ones are"),
        ("--data.source=absent.csv", "no such file or directory"),
        ("--data.source=neurograph:HCPState", "neurograph:HCPTask"),
        ("--data.batch_size=0", "--data.batch_size is 0"),
        ("--data.batch_size=many", "data.batch_size"),
        ("--data.window=500", "--data.window"),
        ("--data.sourcx=1", "--data.sourcx"),
        ("--data.split.test=0.95", "--data.split.test"),
        ("--data.features.statistics={nonsense: null}", "nonsense"),
        ("--model.network.heads=5", "multiple of the 5 heads"),
        ("--model.optimizer.lr=-1", "lr above 0"),
        ("--trainer.precision=bf16-true", "bf16-mixed"),
        ("--trainer.accelerator=tpu", "--trainer.accelerator"),
        ("--trainer.strategy=nonsense", "--trainer"),
        ("--trainer.max_epochs=0", "nothing would train"),
        ("--ckpt=last", "--ckpt"),
        ("--data.features.edges.threshold=0.5", "keep to threshold"),
        ("--trainer.val_check_interval=100", "the end of epochs"),
        ("--name=../other", "--name"),
        ("--data.features.connectivity=tangent", "cannot mask a region"),
    ],
)
def test_invalid_option_is_named_in_the_error(manifest, get_error_message, option, cause):
    assert cause in get_error_message(
        "fit", *TINY_FIT_OPTIONS["masked"], "--data.source", manifest, option
    )
    assert not Path("checkpoints").exists()


@pytest.mark.parametrize(
    ("option", "expected"),
    [
        ("--data.batch_size=many", "--data.batch_size: Expected type: int. Got value: many."),
        ("--model.network.width=x", "--model.network.width: Expected type: int. Got value: x."),
        ("--model.network.widht=3", "--model.network: Option 'widht' is not accepted."),
        ("--model.network=Gcn", r"--model.network: Expected .* Got value: Gcn. Known .* GCN\b.*"),
        ("--config=typo.yaml", "typo.yaml:2: Group 'data' does not accept option 'windw'."),
    ],
)
def test_parser_error_is_reduced_to_option_and_cause(
    working_directory, get_error_message, option, expected
):
    Path("typo.yaml").write_text("data:\n  windw: 20\n")
    message = get_error_message("fit", "--config=gcjepa", option)
    assert re.fullmatch(f"error: {expected} See fit --help for the options.", message)


@pytest.mark.parametrize(
    ("command", "contents", "expected"),
    [
        ("fit", "trainer: null", "'trainer' is empty"),
        ("fit", "data: {split: 3}", "'data.split' is 3"),
        ("inspect", "data: 3", "'data' is 3"),
        ("study", "study: null", "'study' is empty"),
    ],
)
def test_config_section_must_be_a_mapping(
    working_directory, get_error_message, command, contents, expected
):
    Path("user.yaml").write_text(f"{contents}\n")
    assert expected in get_error_message(command, "--config=linear", "--config=user.yaml")


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("inspect --help", "--data.read.layout"),
        ("fit --help", "--data.split.test"),
        ("fit --model.network.help GCN", "convolution"),
        ("explain --help", "--max_windows"),
        ("crossval --help", "--permutations"),
        ("study --help", "--study.grid"),
        ("crossval --config=linear --print_config", "connectivity: tangent"),
        ("study --config=studies/models --print_config", "variants:"),
    ],
)
def test_help_and_print_config_exit_successfully(working_directory, capsys, command, expected):
    with pytest.raises(SystemExit) as exit_request:
        run_command(*command.split())
    assert exit_request.value.code == 0
    assert expected in capsys.readouterr().out


def test_null_batch_size_is_refused_when_scoring(trained_directory, get_error_message):
    command = "test", "--ckpt_path", trained_directory / "checkpoints/gcjepa"
    assert "--data.batch_size" in get_error_message(*command, "--data.batch_size=null")


def test_divergence_error_suggests_a_lower_learning_rate(manifest, get_error_message):
    options = (
        *TINY_FIT_OPTIONS["transformer"],
        "--data.source",
        manifest,
        "--model.optimizer.lr=1e30",
    )
    assert "lower --model.optimizer.lr" in get_error_message("fit", *options)


class ExecutesOnUnpickling:
    def __reduce__(self):
        return os.mkdir, ("executed",)


def flip_bit(valid_path):
    contents = bytearray(valid_path.read_bytes())
    contents[len(contents) // 2] ^= 1
    Path("x.ckpt").write_bytes(contents)


INVALID_CHECKPOINTS = {
    "truncated": lambda valid_path: Path("x.ckpt").write_bytes(valid_path.read_bytes()[:5000]),
    "empty": lambda valid_path: Path("x.ckpt").touch(),
    "flipped bit": flip_bit,
    "foreign": lambda valid_path: torch.save({"state_dict": {}}, "x.ckpt"),
    "tensor": lambda valid_path: torch.save(torch.ones(3), "x.ckpt"),
    "code": lambda valid_path: torch.save(ExecutesOnUnpickling(), "x.ckpt"),
    "future format": lambda valid_path: torch.save(
        read_checkpoint(valid_path) | {"brain_decoding": {"format": 99}}, "x.ckpt"
    ),
}


@pytest.mark.parametrize("command", ["test", "fit"])
@pytest.mark.parametrize("kind", INVALID_CHECKPOINTS)
def test_invalid_checkpoint_is_refused_without_executing_code(
    trained_directory, working_directory, get_error_message, kind, command
):
    INVALID_CHECKPOINTS[kind](trained_directory / "checkpoints/gcjepa/version_0/best.ckpt")
    assert get_error_message(command, "--ckpt_path=x.ckpt").startswith("error: x.ckpt: ")
    assert not Path("executed").exists()


def test_scoring_requires_a_trained_classifier(
    trained_directory, working_directory, get_error_message
):
    assert "--ckpt_path" in get_error_message("test", "--config=gcjepa")
    encoder = trained_directory / "checkpoints/gcjepa/version_0/pretrain/best.ckpt"
    assert "no classifier yet" in get_error_message("test", "--ckpt_path", encoder)
