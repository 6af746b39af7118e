"""Variants of format 1 that the fixtures do not cover."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from support.files import simulate_small_cohort

from brain_decoding.checkpoints.checkpoint import Checkpoint
from brain_decoding.core.provenance import DataSource
from brain_decoding.data.controls import apply_control

FIXTURE = Path(__file__).parents[1] / "fixtures/format1/checkpoints/transformer/version_0/best.ckpt"


@pytest.fixture
def contents():
    return torch.load(FIXTURE, weights_only=True)


@pytest.mark.parametrize(
    ("origin", "control", "expected"),
    [
        ("simulated", None, DataSource("simulated", is_from_simulator=True)),
        ("simulated data/a.csv", None, DataSource("simulated data/a.csv")),
        ("simulated noise in place of a.csv", "noise", DataSource("a.csv", control="noise")),
        (
            "simulated with permuted labels",
            "permutation",
            DataSource("simulated", True, "permutation"),
        ),
    ],
)
def test_origin_becomes_a_data_source(contents, origin, control, expected):
    contents["BrainDataModule"]["origin"] = origin
    contents["brain_decoding"]["settings"]["data"]["control"]["kind"] = control
    source = Checkpoint.from_contents(contents, FIXTURE).load_data_state().source
    assert source == expected
    assert str(source) == origin


def test_permutation_control_repeats_the_labels_of_format_1(contents):
    contents["brain_decoding"]["settings"]["data"]["control"] = {"kind": "permutation", "seed": 3}
    data = Checkpoint.from_contents(contents, FIXTURE).description.config.data
    samples = simulate_small_cohort(subjects=4).with_columns(
        label=list("abcabcaabbcc"), subject=list("111222334455")
    )
    # As commit f1de721 permutes them.
    assert "".join(apply_control(samples, data.control, data.split).labels) == "cbaacbaabbcc"


def test_borrowed_subjects_stay_recognised(contents):
    contents["BrainDataModule"]["borrowed"] = json.dumps(["sub-elsewhere"])
    [seen] = Checkpoint.from_contents(contents, FIXTURE).load_data_state().seen
    assert seen.contains(np.array(["elsewhere", "stranger"])).tolist() == [True, False]


def test_options_that_a_run_predates_are_off(contents):
    data, record = contents["brain_decoding"]["settings"]["data"], contents["BrainDataModule"]
    del data["read"]["censor"], data["read"]["resample"], data["features"]["length_blind"]
    del record["detrended"], record["repetition_time"], record["featurizer"]["flattened"]
    checkpoint = Checkpoint.from_contents(contents, FIXTURE)
    config = checkpoint.description.config.data
    assert (config.read.censor, config.read.resample, config.features.length_blind) == (False,) * 3
    assert config.split.group == "subject"
    assert checkpoint.load_data_state().repetition_time is None
