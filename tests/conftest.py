import os

# Before torch is imported: parallel test workers would otherwise oversubscribe the cores.
os.environ.setdefault("OMP_NUM_THREADS", "1")

from pathlib import Path

import pytest
from support.commands import TINY_FIT_OPTIONS, run_command
from support.files import write_dataset

from brain_decoding.pyg import import_pyg
from brain_decoding.runtime import tune_process

tune_process()  # commands run in this process, where `main` leaves that to the caller
import_pyg()  # test modules import PyG directly, as their reference


@pytest.fixture(scope="session")
def real_data_directory():
    directory = os.environ.get("BRAIN_DECODING_REAL_DATA")
    if not directory:
        pytest.skip("set BRAIN_DECODING_REAL_DATA to the directory of the real data sets")
    return Path(directory).resolve()


@pytest.fixture(scope="session", autouse=True)
def _isolate_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("BRAIN_DECODING_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture
def working_directory(tmp_path, monkeypatch):
    """An empty working directory."""
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture
def manifest(working_directory):
    return write_dataset(working_directory / "data")


@pytest.fixture(scope="session")
def trained_directory(tmp_path_factory):
    """The working directory of a finished GC-JEPA run, with its data under data/. Read-only."""
    root = tmp_path_factory.mktemp("trained")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(root)
        write_dataset(root / "data", suffix=".tsv")
        run_command("fit", *TINY_FIT_OPTIONS["gcjepa"], "--data.source", "data/scans.csv")
    return root


@pytest.fixture
def get_error_message(capsys):
    """Return a function that runs a failing command and returns its one-line error message."""

    def get_message(*args):
        capsys.readouterr()
        run_command(*args, status=1)
        output = capsys.readouterr().err
        message = output[output.index("error: ") :].strip()
        assert "\n" not in message
        assert len(message) < 700
        return message

    return get_message
