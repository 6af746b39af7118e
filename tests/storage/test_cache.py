"""Damaged, unwritable and full caches give the same results as no cache."""

import errno
import io
import os
import sys
import tracemalloc
import zipfile
from pathlib import Path

import numpy as np
import pooch
import pytest
from support.files import write_dataset

from brain_decoding.readers import downloads, scan_cache
from brain_decoding.readers.scan import Scan
from brain_decoding.readers.sources import SourceConfig, load_samples
from brain_decoding.storage import cache, files, rows
from brain_decoding.storage.compiler_caches import redirect_unwritable_compiler_caches

VALUES = np.random.default_rng(0).normal(size=(300, 8)).astype(np.float32)


@pytest.fixture
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("BRAIN_DECODING_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(scan_cache, "MIN_CACHED_BYTES", 0)
    return tmp_path / "cache"


def raise_disk_full(*_, **__):
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


class SizeLimitedFile(io.FileIO):
    """A file on a disk that is full after 3,001 bytes."""

    def write(self, contents):
        if self.tell() >= 3001:
            raise_disk_full()
        return super().write(contents[: 3001 - self.tell()])


@pytest.fixture(params=["uncreatable", "full"])
def unwritable_cache(request, cache_directory, monkeypatch):
    if request.param == "uncreatable":
        cache_directory.touch()
        return cache_directory
    open_path = Path.open

    def open_limited(path, mode="r", *args, **options):
        if mode == "w+b" and cache_directory in path.parents:
            return io.BufferedRandom(SizeLimitedFile(path, "w+"))
        return open_path(path, mode, *args, **options)

    def create_limited(directory):
        file = files.create_unnamed_file(directory)
        if directory != cache_directory:
            return file
        with file:
            return SizeLimitedFile(os.dup(file.fileno()), "r+")

    monkeypatch.setattr(Path, "open", open_limited)
    monkeypatch.setattr(rows, "create_unnamed_file", create_limited)
    monkeypatch.setattr(os, "link", raise_disk_full)
    return cache_directory


def load_manifest(manifest):
    return load_samples(SourceConfig(str(manifest)))


def test_entry_with_any_changed_byte_or_length_is_absent(cache_directory):
    store = cache.Cache("test")
    path = store.get_path(".bin", "key")
    assert store.write_bytes(path, b"contents")
    assert cache.read_entry(path) == b"contents"
    stored = path.read_bytes()
    for index, value in enumerate(stored):
        for damaged in (stored[:index], stored[:index] + bytes([value ^ 1]) + stored[index + 1 :]):
            path.write_bytes(damaged)
            assert cache.read_entry(path) is None


def test_entry_is_verified_in_bounded_memory(cache_directory):
    store = cache.Cache("test")
    store.write_bytes(path := store.get_path(".f32", "key"), bytes(2**23))
    tracemalloc.start()
    assert len(cache.map_entry(path)) == 2**21
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 2**20


def test_interleaved_writers_exceed_the_limit_by_their_reservations_at_most(
    cache_directory, monkeypatch
):
    monkeypatch.setattr(cache, "MAX_CACHE_BYTES", 20_000)
    stores = [cache.Cache("test") for _ in range(3)]
    for index in range(300):
        store = stores[index % 3]
        store.write_bytes(store.get_path(".bin", index), bytes(100))
    total_bytes = sum(path.stat().st_size for path in stores[0].directory.iterdir())
    assert 18_000 < total_bytes <= 20_000 * (1 + 3 * cache.RESERVED_FRACTION)


@pytest.mark.parametrize("suffix", [".f32", ".json"])
def test_damaged_source_entry_is_rebuilt(tmp_path, cache_directory, suffix):
    manifest = write_dataset(tmp_path / "data", subjects=2)
    expected = load_manifest(manifest)
    expected_values = expected.values.copy()
    [path] = cache_directory.rglob(f"*{suffix}")
    contents = path.read_bytes()
    if suffix == ".f32":
        path.write_bytes(contents[:400] + bytes(400) + contents[800:])
    else:  # still valid JSON
        path.write_bytes(contents.replace(b"scan000", b"scan999"))
    samples = load_manifest(manifest)
    np.testing.assert_array_equal(samples.values, expected_values)
    assert samples.metadata.equals(expected.metadata)
    assert path.read_bytes() == contents


@pytest.mark.parametrize("can_link", [True, False])
def test_spilled_rows_replace_a_damaged_entry(cache_directory, monkeypatch, can_link):
    monkeypatch.setattr(rows, "MAX_BUFFER_BYTES", 1000)
    store, writer = cache.Cache("test"), rows.RowWriter()
    store.write_bytes(path := store.get_path(".f32", "key"), b"")
    path.write_bytes(b"damaged")
    if not can_link:
        monkeypatch.setattr(os, "link", raise_disk_full)
    elif sys.platform == "linux":
        monkeypatch.setattr(store, "write_entry", pytest.fail)  # the rows are written once
    for row in VALUES:
        writer.append(row)
    np.testing.assert_array_equal(writer.store_entry(store, path), VALUES.ravel())
    assert cache.read_entry(path) == VALUES.tobytes()
    assert list(cache_directory.rglob("*")) == [store.directory, path]


def test_parcellated_scan_keeps_every_field_and_is_rebuilt_if_damaged(tmp_path, cache_directory):
    (image_path := tmp_path / "bold.nii").write_bytes(b"image")
    expected = Scan(VALUES, list("abcdefgh"), censored=VALUES[:, 0] > 0, warnings=("doubtful",))
    scan_cache.load_cached(lambda: expected, image_path)
    cached = scan_cache.load_cached(pytest.fail, image_path)
    np.testing.assert_equal(vars(cached), vars(expected))
    assert cached.warnings == ("doubtful",)
    [path] = cache_directory.rglob("*.npz")
    path.write_bytes(path.read_bytes().replace(VALUES[5].tobytes(), bytes(32)))
    assert scan_cache.load_cached(lambda: expected, image_path) is expected


def test_sources_and_images_are_read_without_a_writable_cache(
    tmp_path, unwritable_cache, monkeypatch
):
    monkeypatch.setattr(rows, "MAX_BUFFER_BYTES", 1000)
    manifest = write_dataset(tmp_path / "data", subjects=2)
    expected = np.concatenate([np.load(path) for path in sorted(manifest.parent.glob("*.npy"))])
    np.testing.assert_array_equal(load_manifest(manifest).values, expected)
    np.testing.assert_array_equal(
        scan_cache.load_cached(lambda: Scan(VALUES), manifest).values, VALUES
    )
    assert not [path for path in unwritable_cache.rglob("*") if path.is_file()]


@pytest.fixture
def neurograph_archive(monkeypatch):
    """Replace pooch's HTTP client with one that serves an archive of `VALUES`."""

    def download(url, destination, *_):
        with zipfile.ZipFile(destination, "w") as archive:
            archive.writestr("HCPTask/processed/HCPTask.pt", VALUES.tobytes())
        urls.append(url)

    urls = []
    monkeypatch.setattr(downloads, "NEUROGRAPH_URL", "http://127.0.0.1/")
    monkeypatch.setattr(pooch.core, "choose_downloader", lambda *_, **__: download)
    return urls


def test_damaged_download_is_downloaded_again(cache_directory, neurograph_archive):
    path = downloads.fetch_neurograph("HCPTask")
    path.write_bytes(bytes(8) + path.read_bytes()[8:])
    for _ in range(2):
        assert downloads.fetch_neurograph("HCPTask").read_bytes() == VALUES.tobytes()
    assert len(neurograph_archive) == 2


def test_download_does_not_need_a_writable_cache(unwritable_cache, neurograph_archive, caplog):
    assert downloads.fetch_neurograph("HCPTask").read_bytes() == VALUES.tobytes()
    assert "BRAIN_DECODING_CACHE" in caplog.text


def test_only_unwritable_compiler_caches_are_redirected(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "new/inductor"))
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "file/triton"))
    redirect_unwritable_compiler_caches()
    assert os.environ["TORCHINDUCTOR_CACHE_DIR"] == str(tmp_path / "new/inductor")
    Path(os.environ["TRITON_CACHE_DIR"]).mkdir()
    assert not (tmp_path / "new").exists()
