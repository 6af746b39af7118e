"""The Python API restores its caller's global state, and leaves no files."""

import logging
import os
import random
import signal
import subprocess
import sys
import tempfile
import warnings

import numpy as np
import pytest
import threadpoolctl
import torch
from lightning.pytorch import Trainer
from support.files import simulate_arrays

from brain_decoding import BrainClassifier, BrainDataModule
from brain_decoding.modules.classifier import Classifier
from brain_decoding.networks.transformer import GraphTransformer
from brain_decoding.storage import rows

X, Y, GROUPS = simulate_arrays()
FAST_SETTINGS = {"trainer.max_epochs": 1, "data.epoch_size": 0, "data.cached_windows": 1}


def get_global_state():
    loggers = ["", "brain_decoding", "lightning", "lightning.pytorch", "lightning.fabric"]
    return {
        "environment": dict(os.environ),
        "working_directory": os.path.abspath(""),  # noqa: PTH100
        "python": random.getstate(),
        "numpy": repr(np.random.get_state()[1].tolist() + list(np.random.get_state()[2:])),  # noqa: NPY002
        "torch": torch.get_rng_state().tolist(),
        "deterministic": torch.are_deterministic_algorithms_enabled(),
        "fill_uninitialized_memory": torch.utils.deterministic.fill_uninitialized_memory,
        "benchmark": torch.backends.cudnn.benchmark,
        "gradients": torch.is_grad_enabled(),
        "threads": torch.get_num_threads(),
        "thread_pools": {pool["num_threads"] for pool in threadpoolctl.threadpool_info()},
        "signals": [signal.getsignal(number) for number in signal.Signals],
        "warnings": (list(warnings.filters), warnings.showwarning),
        "logging": [(log.level, list(log.handlers)) for log in map(logging.getLogger, loggers)],
    }


@pytest.fixture
def sandbox_directory(working_directory, monkeypatch):
    """Redirect all writes to `directory`, and set each flag to differ from training's value."""
    monkeypatch.setenv("BRAIN_DECODING_CACHE", str(working_directory / "cache"))
    monkeypatch.setattr(tempfile, "tempdir", str(working_directory))
    monkeypatch.setattr(rows, "MAX_BUFFER_BYTES", 100)
    for name in ("PL_GLOBAL_SEED", "PL_SEED_WORKERS", "CUBLAS_WORKSPACE_CONFIG"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    torch.use_deterministic_algorithms(False)
    torch.utils.deterministic.fill_uninitialized_memory = True
    handler = signal.signal(signal.SIGTERM, lambda *_: None)
    yield working_directory
    signal.signal(signal.SIGTERM, handler)


@pytest.mark.parametrize("config", ["recommended", "gcn"])
def test_calls_leave_no_files_output_or_global_changes(
    config, sandbox_directory, capfd, caplog, monkeypatch
):
    # With many cores, Lightning warns about the workers of any torch DataLoader.
    monkeypatch.setattr("lightning.fabric.utilities.data._num_cpus_available", lambda: 64)
    with torch.no_grad():
        before = get_global_state()
        model = BrainClassifier(config, FAST_SETTINGS).fit(X, Y)
        model.predict(X[:2]), model.transform(X[:2]), model.trace(X[0], step=30)
        assert get_global_state() == before
    assert not list(sandbox_directory.iterdir())
    assert capfd.readouterr() == ("", "")
    assert not [record for record in caplog.records if record.name.startswith("lightning")]


def test_interrupted_fit_restores_global_state(sandbox_directory, monkeypatch):
    def raise_interrupt(*args):
        raise KeyboardInterrupt

    monkeypatch.setattr(Classifier, "compute_loss", raise_interrupt)
    before = get_global_state()
    with pytest.raises(KeyboardInterrupt):
        BrainClassifier("transformer", FAST_SETTINGS).fit(X, Y, GROUPS)
    assert get_global_state() == before
    assert not list(sandbox_directory.iterdir())


def test_import_is_lazy_and_predict_does_not_import_lightning(trained_directory):
    path = str(trained_directory / "checkpoints/gcjepa")
    script = (
        "import sys, brain_decoding\n"
        "assert not {'numpy', 'torch'} & set(sys.modules)\n"
        "import numpy\n"
        f"model = brain_decoding.BrainClassifier.load({path!r})\n"
        "model.predict(numpy.random.rand(1, 60, 8))\n"
        "assert not {'lightning', 'matplotlib'} & set(sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == 0


def test_plain_trainer_accepts_datamodule_from_arrays(working_directory):
    data = BrainDataModule.from_arrays(X, Y, GROUPS, epoch_size=256)
    sizes = {"regions": data.regions, "features": data.node_features, "classes": data.classes}
    model = Classifier(GraphTransformer(**sizes, width=16, depth=1, feed_forward=16))
    trainer = Trainer(max_epochs=8, accelerator="cpu", logger=False, enable_progress_bar=False)
    trainer.fit(model, data)
    assert trainer.test(model, data)[0]["test/accuracy"] > 0.6
    assert not set(GROUPS[data.split_plan.get_indices("test")]) & set(
        GROUPS[data.split_plan.get_indices("train", "val")]
    )
