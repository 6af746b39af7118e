"""Everything that successful commands print, to a file and to a terminal."""

import os
import re
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
from support.commands import TINY_FIT_OPTIONS, run_command, start_forked, wait_for_exit

from brain_decoding.core.progress import create_progress_bar

posix_only = pytest.mark.skipif(sys.platform == "win32", reason="needs fork and a pseudoterminal")
SOURCE = "--data.source=data/scans.csv"
NUMBER = r"-?\d+\.\d{3}"
DATA_SUMMARY = (
    r"data/scans.csv: 8 regions; classes task_1, task_2, task_3; 21 train, 3 val and 6 test .*"
)
SCORES = rf"(train|val)/\w+ {NUMBER}(, (train|val)/\w+ {NUMBER})+"
TEST_SUMMARY = [
    r"  data         \S+scans.csv \(test, 6 samples\)",
    r"  protocol     unseen subjects; windows of \d+ frames",
    rf"  accuracy     {NUMBER} on 6 labelled samples of 3 classes",
    rf" +balanced {NUMBER}, macro F1 {NUMBER}, MCC {NUMBER}, AUROC {NUMBER}",
]
FIT_SUMMARY = [
    "",
    "Test of the best checkpoint",
    *TEST_SUMMARY,
    r"  checkpoints  checkpoints/\w+/version_0",
    r"  results      logs/\w+/version_0 \(report.html, predictions.csv, metrics.json, split.csv\)",
    "  curves       tensorboard --logdir logs",
]


def get_epoch_patterns(stage, epochs):
    return [f"{stage}, epoch {epoch}/3: {SCORES}" for epoch in epochs]


def assert_lines(output, patterns):
    """Assert that `output` is exactly one line per pattern, without control characters."""
    *lines, remainder = output.decode().split("\n")
    assert (len(lines), remainder) == (len(patterns), ""), output.decode()
    for line, pattern in zip(lines, patterns, strict=True):
        assert line.isprintable()
        assert re.fullmatch(pattern, line)


def run_in_subprocess(*args):
    """Run a command in a new interpreter, and return its stdout and stderr."""
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONUNBUFFERED"}
    command = [sys.executable, "-m", "brain_decoding", *args]
    result = subprocess.run(command, capture_output=True, timeout=200, env=environment)
    assert result.returncode == 0, result.stderr.decode()
    return result.stdout, result.stderr


def run_redirected(*args):
    """Run a command in a forked process, which skips the imports; return stdout and stderr."""
    paths = Path("stdout.log"), Path("stderr.log")
    assert wait_for_exit(start_forked(*args, output_paths=paths)) == 0, paths[1].read_text()
    return [path.read_bytes() for path in paths]


def test_fit_and_predict_print_nothing_else_from_start_up_to_exit(manifest):
    """The GCN imports the most libraries, including triton, which reports leaks at exit."""
    stdout, stderr = run_in_subprocess(
        "fit", *TINY_FIT_OPTIONS["gcn"], SOURCE, "--data.cached_windows=1"
    )
    assert_lines(stdout, FIT_SUMMARY)
    assert_lines(stderr, [DATA_SUMMARY, *get_epoch_patterns("Training", [1, 2, 3])])

    np.save("scan.npy", np.random.default_rng(0).normal(size=(60, 8)))
    stdout, stderr = run_in_subprocess(
        "predict", "--ckpt_path=checkpoints/gcn", "--data.source=scan.npy"
    )
    expected = [
        "Scored with checkpoints/gcn/version_0/best.ckpt",
        r"  data         scan.npy \(all rows, 1 sample\)",
        "  trained on   data/scans.csv",
        rf"  predicted    task_\d  probability {NUMBER}  scan.npy",
        "  results      logs/gcn/version_0/predict_0/predictions.csv",
    ]
    assert_lines(stdout, expected)
    assert_lines(stderr, [])


@posix_only
@pytest.mark.parametrize(
    ("model", "progress"),
    [
        (
            "gcjepa",
            get_epoch_patterns("Pretraining", "123") + get_epoch_patterns("Training", "123"),
        ),
        ("linear", [r"Training\.", "The tuning folds selected .*"]),
        ("recommended", [r"Training\.", "Out-of-fold accuracy within the training set: .*"]),
    ],
)
def test_redirected_fit_prints_one_line_per_epoch(manifest, model, progress):
    stdout, stderr = run_redirected("fit", *TINY_FIT_OPTIONS[model], SOURCE)
    assert_lines(stdout, FIT_SUMMARY)
    assert_lines(stderr, [DATA_SUMMARY, *progress])


@posix_only
def test_redirected_resume_test_and_explain_print_only_results(manifest):
    run_command("fit", *TINY_FIT_OPTIONS["transformer"], SOURCE, "--trainer.max_epochs=2")
    location = "--ckpt_path=checkpoints/transformer"
    stdout, stderr = run_redirected("fit", location, SOURCE, "--trainer.max_epochs=3")
    assert_lines(stdout, FIT_SUMMARY)
    assert_lines(stderr, ["Resuming .*", DATA_SUMMARY, *get_epoch_patterns("Training", [3])])

    stdout, stderr = run_redirected("test", location)
    assert_lines(stdout, ["Scored with .*", *TEST_SUMMARY, "  results .*"])
    assert stderr == b""

    stdout, stderr = run_redirected("explain", location, "--output=explained")
    assert_lines(stdout, ["", "What .* uses", *[r"  \w.*"] * (stdout.count(b"\n") - 2)])
    assert stderr == b""


def test_redirected_crossval_prints_one_line_per_run(manifest, capfd, caplog):
    options = "--data.split.folds=2", "--baselines=false", "--workers=1"
    run_command("crossval", "--config=recommended", SOURCE, "--output=out", *options)
    assert capfd.readouterr().err == ""
    assert caplog.messages[1:] == ["Run 1/2 finished.", "Run 2/2 finished."]


def test_progress_bars_are_disabled_without_a_terminal(capfd):
    assert list(create_progress_bar("Scoring", 3, iterable=range(3), delay=0)) == [0, 1, 2]
    assert capfd.readouterr() == ("", "")


@posix_only
def test_terminal_shows_one_progress_bar_and_keeps_one_line_per_stage(manifest):
    import termios

    controller, terminal = os.openpty()
    termios.tcsetwinsize(terminal, (24, 120))
    child = start_forked(
        "fit", *TINY_FIT_OPTIONS["gcjepa"], SOURCE, output_paths=[os.ttyname(terminal)] * 2
    )
    output = os.read(controller, 1)  # the child has opened the terminal
    os.close(terminal)
    with suppress(OSError):  # Linux signals the end of the output with EIO
        while chunk := os.read(controller, 4096):
            output += chunk
    os.close(controller)
    assert wait_for_exit(child) == 0
    assert re.search(rb"\rTraining, epoch 2/3 \|", output)
    assert b"\x1b" not in output  # a second bar would move the cursor
    visible = b"\n".join(line.rpartition(b"\r")[2] for line in output.split(b"\r\n"))
    stages = get_epoch_patterns("Pretraining", [3]) + get_epoch_patterns("Training", [3])
    assert_lines(visible, [DATA_SUMMARY, *stages, *FIT_SUMMARY])


def test_file_left_open_by_user_callback_is_flushed_on_exit(manifest):
    Path("recorder.py").write_text(
        "from lightning.pytorch import Callback\n"
        "FILE = open('record.txt', 'w')\n"
        "class Recorder(Callback):\n"
        "    def on_fit_end(self, trainer, module):\n"
        "        FILE.write('finished')\n"
    )
    options = (
        "--config=linear",
        f"--data.source={manifest}",
        "--trainer.callbacks=[recorder.Recorder]",
    )
    subprocess.run([sys.executable, "-m", "brain_decoding", "fit", *options], check=True)
    assert Path("record.txt").read_text() == "finished"
