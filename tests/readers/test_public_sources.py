import hashlib
import io
import logging
import os
import threading
import zipfile
from collections import defaultdict
from functools import partial
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import numpy as np
import pytest
import torch
from support.commands import run_command
from support.files import read_table, write_neurograph
from support.pipelines import load_source

from brain_decoding.errors import InputError
from brain_decoding.readers import downloads
from brain_decoding.splitting.config import SplitConfig
from brain_decoding.splitting.splits import create_split_plan


@pytest.fixture
def server(tmp_path, monkeypatch):
    """Serve both data sets on the loopback interface, with the failure that `fault` selects."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            http_server.request_count += 1
            body = bytearray(files[self.path])
            if http_server.fault == "corrupt":
                body[len(body) // 2] ^= 0xFF
            self.send_response(404 if http_server.fault == "absent" else 200)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body[: len(body) // 2] if http_server.fault == "truncated" else body)

        def log_message(self, *args):
            pass

    files = {}
    for index, task in enumerate(downloads.HCP_SAMPLE_SHA256):
        np.save(
            buffer := io.BytesIO(), np.random.default_rng(index).normal(size=(3, 20 + index, 17))
        )
        files[f"/{task}.npy"] = buffer.getvalue()
        digest = hashlib.sha256(buffer.getvalue()).hexdigest()
        monkeypatch.setitem(downloads.HCP_SAMPLE_SHA256, task, digest)
    for name, labels in {"HCPTask": list(range(7)) * 3, "HCPAge": [2, 0, 1]}.items():
        write_neurograph(tmp_path / "graphs.pt", labels)
        with zipfile.ZipFile(buffer := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
            archive.write(tmp_path / "graphs.pt", f"{name}/processed/{name}.pt")
        files[f"/{downloads.NEUROGRAPH_ARCHIVES[name]}"] = buffer.getvalue()

    with HTTPServer(("127.0.0.1", 0), Handler) as http_server:
        http_server.fault, http_server.request_count = None, 0
        url = f"http://127.0.0.1:{http_server.server_port}/"
        monkeypatch.setattr(downloads, "HCP_SAMPLE_URL", url)
        monkeypatch.setattr(downloads, "NEUROGRAPH_URL", url)
        monkeypatch.setenv("BRAIN_DECODING_CACHE", str(tmp_path / "cache"))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        threading.Thread(target=http_server.serve_forever, args=(0.01,), daemon=True).start()
        yield http_server
        http_server.shutdown()


@pytest.mark.parametrize("source", ["hcp-sample", "neurograph:HCPTask"])
def test_data_set_is_downloaded_once_and_its_terms_are_logged(server, source, caplog):
    with caplog.at_level(logging.INFO):
        samples = load_source(source)
    assert "HCP Open Access Data Use Terms" in caplog.text
    assert (len(samples), samples.metadata["subject"].nunique()) == (21, 3)
    assert set(samples.labels) == set(downloads.HCP_SAMPLE_SHA256)
    request_count = server.request_count
    assert load_source(source).fingerprint == samples.fingerprint
    assert server.request_count == request_count


def test_neurograph_data_sets_are_cached_separately(server):
    for _ in range(2):
        assert list(load_source("neurograph:HCPAge").labels) == ["31-35", "22-25", "26-30"]
        assert len(load_source("neurograph:HCPTask")) == 21
    assert server.request_count == 2


@pytest.mark.parametrize("fault", ["truncated", "corrupt", "absent"])
@pytest.mark.parametrize("source", ["hcp-sample", "neurograph:HCPTask"])
def test_failed_download_leaves_no_file_and_can_be_retried(server, tmp_path, source, fault):
    server.fault = fault
    with pytest.raises(InputError, match=r"127\.0\.0\.1.*again"):
        load_source(source)
    assert not [path for path in (tmp_path / "cache").rglob("*") if path.is_file()]
    server.fault = None
    assert len(load_source(source)) == 21


def test_neurograph_is_memory_mapped_and_subjects_are_recovered(tmp_path):
    labels = [*range(7), 0, 2, 3, *range(7), *range(1, 7), *range(7)]
    matrices = write_neurograph(tmp_path / "HCPTask.pt", labels)
    samples = load_source(tmp_path / "HCPTask.pt")
    assert np.array_equal(samples.values, matrices.flatten(0, 1))
    assert list(samples.metadata.groupby("subject").size()) == [7, 3, 7, 6, 7]
    assert list(samples.labels[7:10]) == ["emotion", "language", "motor"]
    if (maps := Path("/proc/self/maps")).exists():
        assert str(tmp_path / "HCPTask.pt") in maps.read_text()


def test_neurograph_file_of_current_pyg_is_read(tmp_path):
    from torch_geometric.data import Data, InMemoryDataset

    matrices = write_neurograph(tmp_path / "x.pt", list(range(7)))
    graphs = [Data(x=x, y=y) for y, x in enumerate(matrices)]
    InMemoryDataset.save(graphs, str(tmp_path / "saved.pt"))
    torch.save(InMemoryDataset.collate(graphs), tmp_path / "collated.pt")
    for name in ("saved.pt", "collated.pt"):
        assert np.array_equal(load_source(tmp_path / name).values, matrices.flatten(0, 1))


def test_neurograph_file_of_pyg_2_4_trains(working_directory):
    from torch_geometric.data import Data, InMemoryDataset

    templates = write_neurograph(working_directory / "templates.pt", list(range(7)))
    graphs = []
    for noise in write_neurograph(working_directory / "noise.pt", [0] * 70):
        label = len(graphs) % 7
        graphs.append(Data(x=0.9 * templates[label] + 0.1 * noise, y=label))
    data, slices = InMemoryDataset.collate(graphs)
    torch.save((data, defaultdict(dict, slices)), working_directory / "HCPTask.pt")

    run_command("fit", "--config=recommended", "--data.source=HCPTask.pt")
    [path] = working_directory.rglob("predictions.csv")
    predictions = read_table(path)
    assert predictions["label"].nunique() == 7
    assert list(predictions["predicted"]) == list(predictions["label"])


def test_neurograph_reads_repeatably_while_pyg_has_allowlisted_the_real_classes(tmp_path):
    """The stubs are created per call, so their order in torch's set of classes varies."""
    matrices = write_neurograph(tmp_path / "x.pt", list(range(7)))
    with torch.serialization.safe_globals([(defaultdict, "collections.defaultdict")]):
        for _ in range(30):
            assert np.array_equal(load_source(tmp_path / "x.pt").values, matrices.flatten(0, 1))


def test_shuffled_neurograph_file_has_no_subjects(tmp_path):
    write_neurograph(tmp_path / "x.pt", np.random.default_rng(0).permutation(70) % 7)
    with pytest.raises(InputError, match="no subject is known"):
        create_split_plan(load_source(tmp_path / "x.pt"), SplitConfig())


@pytest.mark.parametrize("location", ["top level", "attribute", "slices", "default factory"])
def test_pt_file_that_calls_a_function_is_rejected_without_the_call(tmp_path, location):
    from torch_geometric.data import Data

    class DirectoryCreator:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "created"),)

    slices = defaultdict(dict, x=torch.arange(0, 43, 6))
    data = Data(x=torch.zeros(42, 6), y=torch.arange(7))
    if location == "attribute":
        data.payload = DirectoryCreator()
    elif location == "slices":
        slices["payload"] = DirectoryCreator()
    elif location == "default factory":
        slices = defaultdict(partial(os.mkdir, str(tmp_path / "created")))
    torch.save(DirectoryCreator() if location == "top level" else (data, slices), tmp_path / "x.pt")
    # What another library has allowlisted in this process must not apply to this file.
    with torch.serialization.safe_globals([os.mkdir, partial]):
        allowlist = set(torch.serialization.get_safe_globals())
        with pytest.raises(InputError, match=r"x\.pt: .*unsafe to load"):
            load_source(tmp_path / "x.pt")
        assert set(torch.serialization.get_safe_globals()) == allowlist
    assert not (tmp_path / "created").exists()
