"""A second writer of a run or study directory is refused, and readers are not."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support.commands import TINY_FIT_OPTIONS, run_command

from brain_decoding.cli import fit
from brain_decoding.errors import InputError
from brain_decoding.storage.locks import lock_directory
from brain_decoding.studies import commands

RUN_DIRECTORY = Path("checkpoints/gcjepa/version_0")
MESSAGE = "another process is writing"


@pytest.fixture
def run_copy(trained_directory, working_directory):
    shutil.copytree(trained_directory, working_directory, dirs_exist_ok=True)


def snapshot_files():
    return {path: path.stat().st_mtime_ns for path in Path().rglob("*") if path.name != ".lock"}


def assert_locked(directory):
    with pytest.raises(InputError, match=MESSAGE), lock_directory(directory):
        pass


def test_locked_run_refuses_resuming_and_allows_scoring(run_copy, get_error_message):
    (RUN_DIRECTORY / ".last.ckpt.0.partial").touch()  # the first writer's
    with lock_directory(RUN_DIRECTORY):
        expected = snapshot_files()
        message = get_error_message("fit", "--ckpt_path", RUN_DIRECTORY, "--trainer.max_epochs=9")
        assert f"{RUN_DIRECTORY}: {MESSAGE}" in message
        assert snapshot_files() == expected
        run_command("test", "--ckpt_path", RUN_DIRECTORY)


def test_new_run_is_locked_until_its_report_is_written(manifest, monkeypatch):
    directory, compose_report = Path("checkpoints/linear/version_0"), fit.compose_report

    def compose_while_locked(*args, **options):
        assert_locked(directory)
        return compose_report(*args, **options)

    monkeypatch.setattr(fit, "compose_report", compose_while_locked)
    run_command("fit", *TINY_FIT_OPTIONS["linear"], "--data.source", manifest)
    with lock_directory(directory):
        assert Path("logs/linear/version_0/report.html").exists()


def test_study_directory_is_locked_while_its_jobs_run(manifest, monkeypatch, get_error_message):
    command = "crossval", "--config=linear", "--data.source", manifest, "--output=study"

    def run_second_writer(*_):
        expected = snapshot_files()
        assert f"study: {MESSAGE}" in get_error_message(*command)
        assert snapshot_files() == expected
        raise KeyboardInterrupt

    monkeypatch.setattr(commands, "run_jobs", run_second_writer)
    run_command(*command, status=130)


@pytest.mark.skipif(sys.platform != "linux", reason="names the loopback interface")
def test_distributed_second_writer_prints_one_error_and_exits(run_copy):
    command = [sys.executable, "-m", "brain_decoding", "fit", f"--ckpt_path={RUN_DIRECTORY}"]
    command += ["--trainer.devices=2", "--trainer.accelerator=cpu"]
    with lock_directory(RUN_DIRECTORY):
        # Capturing the output waits for every rank, as each holds the pipes.
        result = subprocess.run(
            command, env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"}, timeout=200, capture_output=True
        )
    [line] = result.stderr.decode().splitlines()
    assert (result.returncode, MESSAGE in line) == (1, True)
