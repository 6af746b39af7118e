import json
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from support.commands import (
    TINY_FIT_OPTIONS,
    assert_same_run,
    read_checkpoint,
    run_command,
    run_until_killed,
)
from support.files import read_probabilities

from brain_decoding.parsing.config_files import SHIPPED_CONFIGS

posix_only = pytest.mark.skipif(sys.platform == "win32", reason="needs signals and fork")
EXIT_CODES = {"SIGKILL": -9, "write": -9, "SIGTERM": -signal.SIGTERM, "SIGINT": 130}
RESUME = ("fit", "--name=resumed", "--ckpt_path=last")


def get_version_path(name, number=0):
    return Path("checkpoints", name, f"version_{number}")


@posix_only
@pytest.mark.parametrize("method", EXIT_CODES)
def test_resume_after_interruption_of_both_stages_is_bitwise_identical(
    trained_directory, working_directory, method
):
    command = (
        "fit",
        *TINY_FIT_OPTIONS["gcjepa"],
        "--data.source",
        trained_directory / "data/scans.csv",
    )
    assert (
        run_until_killed(*command, "--name=resumed", method=method, stage="pretrain", epoch=1)
        == EXIT_CODES[method]
    )
    assert read_checkpoint(get_version_path("resumed") / "pretrain/last.ckpt")["epoch"] == 0
    assert (
        run_until_killed(*RESUME, method=method, stage="supervised", epoch=2) == EXIT_CODES[method]
    )
    assert read_checkpoint(get_version_path("resumed") / "last.ckpt")["epoch"] == 1
    run_command(*RESUME)
    assert_same_run(trained_directory / get_version_path("gcjepa"), get_version_path("resumed"))
    assert not list(get_version_path("resumed").rglob("*.partial"))
    assert not get_version_path("resumed", 1).exists()


@posix_only
@pytest.mark.parametrize(
    ("model", "interruptions"),
    [
        ("masked", [("pretrain", 0), ("pretrain", 2), ("supervised", 0)]),
        ("gcn", [("supervised", 2), ("supervised", 5)]),
    ],
)
def test_resume_is_bitwise_identical_even_from_the_first_epoch(manifest, model, interruptions):
    command = "fit", *TINY_FIT_OPTIONS[model], "--data.source", manifest, "--trainer.max_epochs=8"
    command += ("--model.optimizer.plateau_patience=0", "--model.optimizer.lr=0.05")
    run_command(*command, "--name=reference")
    for attempt, (stage, epoch) in enumerate(interruptions):
        arguments = RESUME if attempt else (*command, "--name=resumed")
        assert run_until_killed(*arguments, method="SIGKILL", stage=stage, epoch=epoch) == -9
    run_command(*RESUME)
    assert_same_run(get_version_path("reference"), get_version_path("resumed"))
    if model == "gcn":
        groups = read_checkpoint(get_version_path("resumed") / "last.ckpt")["optimizer_states"][0][
            "param_groups"
        ]
        assert groups[0]["lr"] < 0.05


def test_seed_deterusers_run_and_repeated_fit_creates_new_version(manifest):
    command = "fit", *TINY_FIT_OPTIONS["gcjepa"], "--data.source", manifest
    for seed in (1, 1, 2):
        run_command(*command, "--seed_everything", seed)
    assert_same_run(get_version_path("gcjepa", 0), get_version_path("gcjepa", 1))
    with pytest.raises(AssertionError):
        assert_same_run(get_version_path("gcjepa", 0), get_version_path("gcjepa", 2))


def test_early_stopped_run_continues_only_with_higher_patience(manifest):
    options = "--early_stopping.patience=1", "--trainer.max_epochs=30"
    run_command(
        "fit",
        *TINY_FIT_OPTIONS["transformer"],
        "--data.source",
        manifest,
        *options,
        "--model.optimizer.lr=0.1",
    )
    last = get_version_path("transformer") / "last.ckpt"
    final_epoch = read_checkpoint(last)["epoch"]
    assert read_checkpoint(last.with_name("best.ckpt"))["epoch"] == final_epoch - 1 < 28
    run_command("fit", "--config=transformer", "--ckpt_path=last")
    assert read_checkpoint(last)["epoch"] == final_epoch
    run_command("fit", "--config=transformer", "--ckpt_path=last", "--early_stopping.patience=3")
    assert read_checkpoint(last)["epoch"] > final_epoch


def test_resume_after_max_steps_is_bitwise_identical(manifest):
    command = "fit", *TINY_FIT_OPTIONS["gcn"], "--data.source", manifest
    run_command(*command, "--name=reference")
    run_command(*command, "--name=resumed", "--trainer.max_steps=4")
    run_command(*RESUME, "--trainer.max_steps=-1")
    assert_same_run(get_version_path("reference"), get_version_path("resumed"))


@pytest.fixture
def run_copy(trained_directory, working_directory):
    shutil.copytree(trained_directory, working_directory, dirs_exist_ok=True)
    return get_version_path("gcjepa")


def test_resume_keeps_settings_and_applies_max_epochs(run_copy):
    run_command("fit", "--config=configs/gcjepa.yaml", "--ckpt_path=last", "--trainer.max_epochs=5")
    saved = read_checkpoint(run_copy / "last.ckpt")
    assert (saved["epoch"], saved["network"]["init_args"]["width"]) == (4, 32)
    assert "scans.csv" in json.loads(Path("logs/gcjepa/version_0/metrics.json").read_text())["data"]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ("--model.optimizer.lr=0.5", "--model.optimizer.lr 0.5 (was 0.001)"),
        ("--seed_everything=9", "--seed_everything 9"),
        ("--data.source=simulated", "not the scans"),
        ("--trainer.max_epochs=1", "has done 3"),
    ],
)
def test_incompatible_change_is_refused_on_resume(run_copy, get_error_message, change, cause):
    before = (run_copy / "run.json").read_text()
    assert cause in get_error_message("fit", "--config=gcjepa", "--ckpt_path=last", change)
    assert (run_copy / "run.json").read_text() == before


def test_resume_accepts_moved_data_and_refuses_changed_data(run_copy, get_error_message):
    resume = "fit", "--ckpt_path", run_copy, "--data.source=data/scans.csv"
    run_command(*resume)
    shutil.copy("data/scan001.tsv", "data/scan000.tsv")
    assert "not the scans" in get_error_message(*resume)


def test_checkpoint_outside_its_run_resumes_as_new_version(run_copy):
    before = (run_copy / "last.ckpt").read_bytes()
    shutil.copy(run_copy / "last.ckpt", "copy.ckpt")
    run_command("fit", "--ckpt_path=copy.ckpt", "--trainer.max_epochs=4")
    assert read_checkpoint(get_version_path("gcjepa", 1) / "last.ckpt")["epoch"] == 3
    assert (run_copy / "last.ckpt").read_bytes() == before


def test_copied_run_directory_keeps_its_best_epoch(manifest):
    options = "--early_stopping.patience=1", "--trainer.max_epochs=30", "--model.optimizer.lr=0.1"
    run_command("fit", *TINY_FIT_OPTIONS["transformer"], "--data.source", manifest, *options)
    shutil.copytree(get_version_path("transformer"), "archive")
    run_command("fit", "--ckpt_path=archive")
    assert_same_run(get_version_path("transformer", 0), get_version_path("transformer", 1))


def test_only_edited_config_entries_apply_on_resume(manifest):
    Path("user.yaml").write_text(text := (SHIPPED_CONFIGS / "gcjepa.yaml").read_text())
    monitor = "--trainer.callbacks+=ModelCheckpoint", "--trainer.callbacks.monitor=val/accuracy"
    run_command(
        "fit",
        "--config=user.yaml",
        *TINY_FIT_OPTIONS["gcjepa"][1:],
        "--data.source",
        manifest,
        *monitor,
    )
    Path("user.yaml").write_text(text.replace("max_epochs: 25", "max_epochs: 4"))
    with pytest.warns(UserWarning, match="exists and is not empty"):  # from the user's callback
        run_command("fit", "--config=user.yaml", "--ckpt_path=last", *monitor)
    assert read_checkpoint(get_version_path("user") / "last.ckpt")["epoch"] == 3


def test_resume_without_a_run_is_refused(working_directory, get_error_message):
    assert "nothing to resume" in get_error_message("fit", "--config=gcjepa", "--ckpt_path=last")
    assert not list(working_directory.iterdir())


@pytest.mark.skipif(sys.platform != "linux", reason="names the loopback interface")
def test_two_processes_train_both_stages_resume_and_write_one_run(manifest, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    program = [sys.executable, "-m", "brain_decoding", "fit"]
    options = ["--trainer.devices=2", "--trainer.accelerator=cpu", f"--data.source={manifest}"]
    subprocess.run([*program, *TINY_FIT_OPTIONS["masked"], *options], check=True, timeout=200)
    resume_options = ["--config=gcjepa", "--ckpt_path=last", "--trainer.max_epochs=4"]
    resumed = subprocess.run(
        [*program, *resume_options], check=True, timeout=200, capture_output=True
    )
    first_words = [line.split()[0] for line in resumed.stderr.decode().splitlines()]
    assert first_words == ["Resuming", f"{manifest}:", "Training,"]
    assert resumed.stdout.count(b"Test of the best checkpoint") == 1
    assert list(Path("checkpoints/gcjepa").iterdir()) == [get_version_path("gcjepa")]
    saved = read_checkpoint(get_version_path("gcjepa") / "last.ckpt")
    assert (saved["epoch"], saved["global_step"]) == (3, 4 * 2)
    run_command("test", "--ckpt_path=checkpoints/gcjepa", "--output=single_process.csv")
    distributed = read_probabilities("logs/gcjepa/version_0/predictions.csv")
    assert len(distributed) == 6
    np.testing.assert_allclose(distributed, read_probabilities("single_process.csv"), atol=1e-5)
