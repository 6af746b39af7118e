"""Parsing of a command's own options, including text that YAML would read as another type."""

from pathlib import Path

import numpy as np
import pytest
import yaml
from support.commands import run_command
from support.files import read_table, simulate_arrays

from brain_decoding.cli import explain
from brain_decoding.cli.command_line import CommandLine

AMBIGUOUS_VALUES = ["2024", "1e3", "007", "1.50", "null", "a: b", "[a]", "{a}", "#a", "2024-01-01"]


@pytest.mark.parametrize("value", AMBIGUOUS_VALUES)
@pytest.mark.parametrize("option", ["output", "name", "condition", "ckpt_path", "data.source"])
def test_text_option_is_not_parsed_as_yaml(option, value):
    for tokens in ([f"--{option}", value], [f"--{option}={value}"]):
        assert CommandLine("explain", tokens, explain.add_arguments).options[option] == value


def test_null_text_options_of_a_config_are_unset(working_directory):
    Path("user.yaml").write_text("{name: null, output: null, data: {batch_size: 4}}")
    command_line = CommandLine("explain", ["--config=user.yaml"], explain.add_arguments)
    assert (command_line.run_name, command_line.output_path) == ("user", None)


def test_inspect_accepts_a_config_file_for_a_section(manifest, capsys):
    Path("read.yaml").write_text("detrend: true")
    run_command("inspect", "--data.source", manifest, "--data.read=read.yaml")
    assert "detrend" in capsys.readouterr().out


def test_numeric_name_and_output_and_leading_placeholder_are_kept(working_directory):
    for scan, label, subject in zip(*simulate_arrays(), strict=True):
        Path(subject[-3:]).mkdir(exist_ok=True)
        np.save(f"{subject[-3:]}/{label}.npy", scan)
    source = "--data.source", "{subject}/{label}.npy"
    run_command("inspect", *source)
    run_command("fit", "--config=linear", "--name", "1e3", *source)
    assert yaml.safe_load(Path("logs/1e3/version_0/config.yaml").read_text())["name"] == "1e3"
    run_command("fit", "--name", "1e3", "--ckpt_path=last")
    run_command("predict", "--name", "1e3", "--ckpt_path=best", *source, "--output", "2024")
    assert len(read_table("2024/predictions.csv")) == 30
    assert [path.name for path in Path("checkpoints").iterdir()] == ["1e3"]
