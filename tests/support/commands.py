"""Run the command line in this process, or in a child process that can be interrupted."""

import io
import multiprocessing
import os
import signal
import sys
from pathlib import Path

import torch
from lightning.pytorch import Callback

from brain_decoding.cli import main
from brain_decoding.modules import task
from brain_decoding.studies.workers import start_forkserver
from support.files import read_probabilities

SHORT_RUN_OPTIONS = ["--trainer.max_epochs=3", "--data.epoch_size=48", "--data.batch_size=16"]
SMALL_NETWORK_OPTIONS = [
    "--model.network.width=32",
    "--model.network.heads=2",
    "--model.network.depth=2",
]
TINY_FIT_OPTIONS = {
    "gcjepa": [
        "--config=gcjepa",
        *SHORT_RUN_OPTIONS,
        *SMALL_NETWORK_OPTIONS,
        "--pretrain.max_epochs=3",
    ],
    "masked": [
        *["--config=gcjepa", *SHORT_RUN_OPTIONS, *SMALL_NETWORK_OPTIONS, "--pretrain.max_epochs=3"],
        "--pretrain.pretext=masked",
    ],
    "gcjepa_series": ["--config=gcjepa_series", *SHORT_RUN_OPTIONS, "--pretrain.max_epochs=2"],
    "transformer": ["--config=transformer", *SHORT_RUN_OPTIONS, *SMALL_NETWORK_OPTIONS],
    "gcn": ["--config=gcn", *SHORT_RUN_OPTIONS, "--data.features.embedding.dimensions=4"],
    "linear": ["--config=linear"],
    "recommended": ["--config=recommended"],
}


def run_command(*args, status=0):
    assert main([str(arg) for arg in args]) == status


def predict_probabilities(checkpoint_path, source, *options):
    run_command(
        "predict",
        "--ckpt_path",
        checkpoint_path,
        "--data.source",
        source,
        "--output=out.csv",
        *options,
    )
    return read_probabilities("out.csv")


def read_checkpoint(path):
    return torch.load(path, weights_only=True, map_location="cpu")


def assert_same_run(first, second):
    """Assert that the checkpoints of two runs have equal epochs and bitwise identical weights."""
    names = [
        sorted(p.relative_to(root) for p in Path(root).rglob("*.ckpt")) for root in (first, second)
    ]
    assert names[0] == names[1]
    assert names[0]
    for name in names[0]:
        actual, expected = read_checkpoint(first / name), read_checkpoint(second / name)
        assert actual["epoch"] == expected["epoch"], name
        torch.testing.assert_close(actual["state_dict"], expected["state_dict"], rtol=0, atol=0)


class CompilationForcer(Callback):
    """Makes a short run compile its layers on a GPU, in whichever process it runs."""

    def setup(self, trainer, module, stage):
        task.MIN_COMPILED_NODES = 0


class FaultInjector(Callback):
    """Signals its own process in the middle of an epoch, or while a checkpoint is written.

    Attributes:
        fault: A signal's name or "write", the stage and the epoch; None to do nothing.
    """

    fault = None

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        stage = "supervised" if module.needs_labels else "pretrain"
        if self.fault is None or (stage, trainer.current_epoch, batch_idx) != (*self.fault[1:], 1):
            return
        if self.fault[0] == "write":
            torch.save = _write_partially_and_kill
        else:
            os.kill(os.getpid(), signal.Signals[self.fault[0]])


def _write_partially_and_kill(contents, file):
    file.write(b"PK half a checkpoint")
    file.flush()
    os.kill(os.getpid(), signal.SIGKILL)


def _run_child(args, fault, directory, environment, output_paths):
    os.chdir(directory)
    os.environ.update(environment)
    for descriptor, path in enumerate(output_paths, 1):
        os.dup2(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_NOCTTY), descriptor)
    if output_paths:  # the inherited streams assume seekable files, and terminals are not
        sys.stdout, sys.stderr = (
            io.TextIOWrapper(io.FileIO(fd, "w"), write_through=True) for fd in (1, 2)
        )
    signal.signal(signal.SIGINT, signal.default_int_handler)
    FaultInjector.fault = fault
    sys.exit(main(args))


def start_forked(*args, fault=None, output_paths=()):
    """Start a command in a child process, with stdout and stderr sent to `output_paths`.

    It is forked from the forkserver of study workers, which imports torch once.
    """
    start_forkserver()
    arguments = list(map(str, args)), fault, Path.cwd(), dict(os.environ), output_paths
    child = multiprocessing.get_context("forkserver").Process(target=_run_child, args=arguments)
    child.start()
    return child


def wait_for_exit(child):
    child.join(timeout=200)
    child.kill()
    return child.exitcode


def run_until_killed(*args, method, stage, epoch):
    """Run a command, inject a fault as `FaultInjector` describes, and return the exit code."""
    callback_option = "--trainer.callbacks=[support.commands.FaultInjector]"
    return wait_for_exit(start_forked(*args, callback_option, fault=(method, stage, epoch)))
