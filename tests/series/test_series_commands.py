"""The config `gcjepa_series` behind the commands, on simulated data."""

import html
import json
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from lightning.pytorch import Trainer
from null_cohorts import write_cohort
from support.commands import (
    TINY_FIT_OPTIONS,
    assert_same_run,
    predict_probabilities,
    read_checkpoint,
    run_command,
    run_until_killed,
)
from support.designs import write_runs
from support.files import read_probabilities, write_neurograph

from brain_decoding import BrainClassifier
from brain_decoding.data.datamodule import BrainDataModule
from brain_decoding.errors import InputError
from brain_decoding.modules.classifier import Classifier
from brain_decoding.networks.series import SeriesTransformer

LOGS = Path("logs/run/version_0")
FIT_COMMAND = "fit", *TINY_FIT_OPTIONS["gcjepa_series"], "--name=run"


def read_metrics():
    return json.loads((LOGS / "metrics.json").read_text())


@pytest.mark.parametrize("scope", ["Group", "Run", "Subject"])
def test_blocks_are_decoded_scored_and_explained(working_directory, scope):
    write_runs(working_directory / "data", "blocks", subjects=10).to_csv("blocks.csv", index=False)
    network = f"--model.network={scope.removeprefix('Group')}SeriesTransformer"
    run_command(*FIT_COMMAND, network, "--data.source=blocks.csv", "--data.epoch_size=512")
    assert read_metrics()["accuracy"] > 0.7
    report = html.unescape((LOGS / "report.html").read_text())
    assert f"a learned bias from the {scope.lower()}'s graph" in report
    first = pd.read_csv(LOGS / "predictions.csv")[:1]
    first[["path", "subject", "start", "stop"]].to_csv("one.csv", index=False)
    expected = read_probabilities(LOGS / "predictions.csv")[:1]
    np.testing.assert_allclose(
        predict_probabilities("checkpoints/run", "one.csv"), expected, atol=1e-5
    )
    run_command("explain", "--ckpt_path=checkpoints/run", "--output=explained")
    assert Path("explained/report.html").is_file()


def write_shared_design(directory):
    """Write 24 runs with one sequence of blocks, whose response is below the noise."""
    rng, rows = np.random.default_rng(0), []
    patterns, labels = rng.normal(size=(4, 60)), rng.permutation(np.arange(24) % 4)
    for subject in range(24):
        noise = rng.normal(size=(48, 60)).repeat(4, axis=0)
        np.save(directory / f"{subject}.npy", 0.33 * patterns[labels].repeat(8, axis=0) + noise)
        cells = {"path": f"{subject}.npy", "subject": f"s{subject}"}
        rows += [
            cells | {"label": f"c{label}", "start": 8 * i, "stop": 8 * i + 8}
            for i, label in enumerate(labels)
        ]
    pd.DataFrame(rows).to_csv(directory / "scans.csv", index=False)


def test_pretraining_improves_accuracy_with_one_labelled_subject(working_directory):
    write_shared_design(working_directory)
    options = [
        *["--data.source=scans.csv", "--data.split.val=0", "--data.split.label_share=0.05"],
        *["--data.allow_confounds=block_order", "--data.epoch_size=2048", "--data.batch_size=64"],
        "--pretrain.max_epochs=6",
    ]
    run_command(*FIT_COMMAND, *options)
    run_command(*FIT_COMMAND, *options, "--pretrain.pretext=null")
    baseline = json.loads((LOGS.with_name("version_1") / "metrics.json").read_text())
    assert 1 - read_metrics()["accuracy"] < 0.75 * (1 - baseline["accuracy"])


@pytest.mark.skipif(sys.platform == "win32", reason="needs signals and fork")
@pytest.mark.parametrize("stage", ["pretrain", "supervised"])
def test_resume_after_sigkill_is_bitwise_identical(manifest, stage):
    command = *FIT_COMMAND, "--data.source", manifest
    run_command(*command, "--name=reference")
    assert run_until_killed(*command, method="SIGKILL", stage=stage, epoch=1) == -9
    run_command("fit", "--name=run", "--ckpt_path=last")
    assert_same_run(*(Path("checkpoints", name, "version_0") for name in ("reference", "run")))


def test_encoder_of_another_cohort_and_window_trains_at_the_full_rate(manifest):
    run_command(*FIT_COMMAND, "--data.source", manifest, "--name=source")
    transfer = *FIT_COMMAND, "--pretrain.encoder_from=checkpoints/source"
    transfer += ("--data.split.label_share=0.5",)
    run_command(*transfer, "--data.source", manifest)
    other_cohort = "--data.simulation={subjects: 8, regions: 8, tasks: 2, frames: 60, seed: 5}"
    run_command(*transfer, other_cohort, "--data.window=5", "--pretrain.shared_subject_ids=false")
    paths = (f"checkpoints/run/version_{index}/last.ckpt" for index in (0, 1))
    groups = (read_checkpoint(path)["optimizer_states"][0]["param_groups"] for path in paths)
    assert [min(group["speed"] for group in each) < 1 for each in groups] == [True, False]


@pytest.mark.parametrize("cohort", ["pipeline_denoising", "block_order"])
def test_null_cohort_scores_at_chance(working_directory, cohort):
    source = write_cohort(Path("data"), cohort, 160, region_count=12)
    options = "--data.split.test=0.6", "--data.split.val=0.05", "--data.epoch_size=1024"
    run_command(*FIT_COMMAND, *source, *options, "--data.batch_size=64")
    assert abs(read_metrics()["auroc"] - 0.5) < 0.16  # 2.7 standard errors for 96 test subjects


def test_run_graph_is_refused_if_acquisition_differs_by_class(working_directory, get_error_message):
    source = write_cohort(Path("data"), "missing_region", 40, region_count=12)
    message = get_error_message(*FIT_COMMAND, *source, "--model.network=RunSeriesTransformer")
    assert "would reveal how each class was acquired" in message


@pytest.mark.parametrize("label_share", [0.05, 1])
def test_one_block_order_is_detrended_whatever_the_encoder_and_label_count(
    working_directory, label_share
):
    write_shared_design(working_directory)
    pd.read_csv("scans.csv").query("start < 24").assign(
        label=lambda rows: rows["start"], start=lambda rows: 8 * rows["start"]
    ).assign(stop=lambda rows: rows["start"] + 40).to_csv("scans.csv", index=False)
    command = *FIT_COMMAND, "--data.source=scans.csv", "--data.split.val=0"
    run_command(*command, "--name=source", "--data.split.label_share=0.05")
    transfer = "--pretrain.encoder_from=checkpoints/source"
    run_command(*command, transfer, f"--data.split.label_share={label_share}")
    state = read_checkpoint("checkpoints/run/version_0/best.ckpt")["BrainDataModule"]
    assert state["pipeline"]["buffers"]["trend_degree"] == 2


def test_trainer_without_the_activation_input_gets_a_remedy(manifest):
    module = Classifier(SeriesTransformer(regions=8, features=8, classes=3))
    trainer = Trainer(accelerator="cpu", logger=False, enable_checkpointing=False, max_steps=1)
    with pytest.raises(InputError, match="input_names"):
        trainer.fit(module, BrainDataModule(str(manifest)))


def test_estimator_fits_activation_maps():
    rng, labels = np.random.default_rng(0), np.arange(80) % 2
    maps = rng.normal(size=(80, 20)) + labels[:, None] * rng.normal(size=20)
    options = {"trainer.max_epochs": 3, "pretrain.max_epochs": 1, "data.epoch_size": 512}
    model = BrainClassifier("gcjepa_series", options).fit(
        maps[:60], labels[:60], np.arange(60) // 2
    )
    assert model.score(maps[60:], labels[60:]) > 0.8


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        (["--pretrain.pretext=masked"], "cannot pretrain SeriesTransformer. Use series or null"),
        (["--data.batch_size=1"], "needs --data.batch_size above 1"),
        (["--model.network.noise=-1"], "--model.network.noise is -1"),
        (["--data.source=HCPTask.pt"], "only connectivity matrices"),
    ],
)
def test_unusable_settings_are_refused(manifest, get_error_message, options, expected):
    write_neurograph("HCPTask.pt", list(range(7)) * 10)
    assert expected in get_error_message(*FIT_COMMAND, "--data.source", manifest, *options)
