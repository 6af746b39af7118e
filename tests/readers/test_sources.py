"""The simulator, and the rule that only it and the noise control are labelled simulated."""

import json
from pathlib import Path

import numpy as np
import pytest
from support.commands import run_command
from support.files import write_dataset, write_neurograph

from brain_decoding.data.controls import ControlConfig, apply_control
from brain_decoding.data.datamodule import BrainDataModule
from brain_decoding.readers.simulator import SimulationConfig, simulate_samples
from brain_decoding.readers.sources import SourceConfig, load_samples
from brain_decoding.splitting.config import SplitConfig


def load_source(source):
    return load_samples(SourceConfig(source, simulation=SimulationConfig(4, 3, 2, 20)))


def get_controlled_source(samples, kind):
    return apply_control(samples, ControlConfig(kind), SplitConfig()).source


@pytest.mark.parametrize(
    ("kind", "expected"),
    [
        (None, "simulated"),
        ("permutation", "simulated with permuted labels"),
        ("noise", "simulated noise in place of simulated"),
    ],
)
def test_simulator_is_simulated_under_every_control(kind, expected):
    source = get_controlled_source(load_source("simulated"), kind)
    assert (str(source), source.is_simulated) == (expected, True)


@pytest.mark.parametrize(
    "source",
    [
        "./simulated",
        " simulated",
        "simulated driving",
        "simulated with permuted labels",
        "simulated noise in place of",
        "simulated noise in place of rest",
        "simulated noise in place of rest.pt",
    ],
)
def test_path_is_simulated_only_under_the_noise_control(working_directory, source):
    if source.endswith(".pt"):
        write_neurograph(source, list(range(7)) * 2)
        controls = [None, "permutation"]
    else:
        write_dataset(working_directory / source, subjects=2)
        controls = [None, "permutation", "noise"]
    samples = load_source(source)
    assert Path(samples.source.name).samefile(source)
    for kind in controls:
        assert get_controlled_source(samples, kind).is_simulated == (kind == "noise")


def test_directory_named_like_the_simulator_causes_a_warning(working_directory, caplog):
    load_source("simulated")
    assert not caplog.messages
    write_dataset(working_directory / "simulated", subjects=2)
    assert load_source("simulated").source.is_simulated
    assert "use ./simulated" in caplog.text


def test_fit_does_not_label_a_path_as_simulated(working_directory, capsys):
    source = "simulated driving/scans.csv"
    write_dataset(working_directory / "simulated driving")
    run_command("fit", "--config=recommended", "--data.source", source)
    logs = Path("logs/recommended/version_0")
    assert json.loads((logs / "metrics.json").read_text())["data"] == source
    for text in (*capsys.readouterr(), (logs / "report.html").read_text()):
        assert "simulated" not in text.replace(source, "")


def test_path_object_is_never_a_built_in_data_set(working_directory):
    write_dataset(working_directory / "simulated")
    samples = BrainDataModule(Path("simulated")).samples
    assert (len(samples), samples.source.is_simulated) == (30, False)


def test_simulation_has_network_subject_and_task_effects_and_autocorrelation():
    config = SimulationConfig(subjects=12, regions=28)
    samples, upper = simulate_samples(config), np.triu_indices(28, 1)
    edges = np.stack([np.corrcoef(samples.get_values(i).T)[upper] for i in range(len(samples))])
    is_within_network = upper[0] // 4 == upper[1] // 4
    assert edges[:, is_within_network].mean() > edges[:, ~is_within_network].mean() + 0.1
    similarities = np.corrcoef(edges - edges.mean(axis=0)) - np.eye(len(edges))
    for column in ("subject", "label"):
        is_equal = samples.get_column(column)[:, None] == samples.get_column(column)
        assert similarities[is_equal].mean() > similarities[~is_equal].mean() + 0.03
    series = samples.get_values(0)
    assert np.corrcoef(series[1:].ravel(), series[:-1].ravel())[0, 1] > 0.4
    assert samples.fingerprint == simulate_samples(config).fingerprint
