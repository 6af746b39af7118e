"""Loading files as a SampleSet: checks across scans, the cache, and resampling."""

import os
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from support import pipelines
from support.pipelines import REGION_NAMES, generate_series, load_source

from brain_decoding.errors import InputError
from brain_decoding.readers import formats, scan_cache
from brain_decoding.readers.resampling import resample_series
from brain_decoding.storage import cache, rows


@pytest.fixture
def cache_directory(tmp_path, monkeypatch):
    """Write an XCP-D directory that exceeds MIN_CACHED_BYTES, and return the cache directory."""
    monkeypatch.setenv("BRAIN_DECODING_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(scan_cache, "MIN_CACHED_BYTES", 4000)
    pipelines.write_xcpd(tmp_path / "xcp_d", pipelines.RUNS[:2])
    return tmp_path / "cache/scans"


def test_region_count_error_names_the_minority_file(tmp_path):
    for index, region_count in enumerate((399, 400, 400)):
        pipelines.write_tsv(tmp_path / f"{index}.tsv", generate_series(index, 8, region_count))
    with pytest.raises(InputError, match=r"^0\.tsv: found 399 regions where most have 400"):
        load_source(tmp_path)


@pytest.mark.parametrize(
    "names", [REGION_NAMES, list("123456"), ["10", "11", "12", "49", "50", "51"]]
)
def test_permuted_regions_are_reordered(tmp_path, names):
    order = [2, 0, 1, 5, 4, 3]
    pipelines.write_tsv(tmp_path / "a.tsv", generate_series(0), names)
    pipelines.write_tsv(
        tmp_path / "b.tsv", generate_series(0)[:, order], [names[region] for region in order]
    )
    np.testing.assert_array_equal(load_source(tmp_path).get_values(1), generate_series(0))


@pytest.mark.parametrize("file_name", ["a.tsv", "c.tsv"])
def test_non_consecutive_region_ids_conflict_with_consecutive_ids(tmp_path, file_name):
    pipelines.write_tsv(tmp_path / "b.tsv", generate_series(0), list("123456"))
    pipelines.write_tsv(tmp_path / file_name, generate_series(1), REGION_NAMES)
    assert load_source(tmp_path).space.names == REGION_NAMES
    pipelines.write_tsv(tmp_path / file_name, generate_series(1), list("134567"))
    with pytest.raises(InputError, match="not the expected ones"):
        load_source(tmp_path)


def test_unnamed_regions_of_different_atlases_raise(tmp_path):
    for atlas in ("Schaefer7", "Schaefer17"):
        pipelines.write_tsv(tmp_path / f"sub-1_seg-{atlas}_timeseries.tsv", generate_series(atlas))
    with pytest.raises(InputError, match=r"Schaefer7.*Schaefer17"):
        load_source(tmp_path / "*.tsv")
    assert len(load_source(tmp_path / "*.tsv", match_regions=False)) == 2


@pytest.mark.parametrize("missing_regions", [[0, None], [5, None], [0, 5], [None, 0, 0]])
@pytest.mark.parametrize("margin", ["", ","])
def test_empty_edge_column_is_missing_region_if_other_scans_have_it(
    tmp_path, missing_regions, margin
):
    expected = [
        np.where(np.arange(6) == region, np.nan, generate_series(region))
        for region in missing_regions
    ]
    for index, values in enumerate(expected):
        lines = (",".join(f"{value}".replace("nan", "") for value in row) for row in values)
        (tmp_path / f"{index}.csv").write_text("".join(f"{line}{margin}\n" for line in lines))
    np.testing.assert_array_equal(load_source(tmp_path).values, np.nan_to_num(np.vstack(expected)))


@pytest.mark.parametrize(
    "lookup",
    [
        "\n".join(REGION_NAMES),
        "index,name\n0,none\n" + "".join(f"{n},{r}\n" for n, r in enumerate(REGION_NAMES, 1)),
        "index,name\n"
        + "".join(f"{n},{REGION_NAMES[n - 1]}\n" for n in (6, 2, 3, 1, 5, 4))
        + "0,none",
        "".join(f"{n} {r} {n}0 18 134 0\n" for n, r in enumerate(REGION_NAMES, 1)),
    ],
)
def test_lookup_table_names_array_regions(tmp_path, lookup):
    np.save(tmp_path / "a.npy", generate_series(0))
    (names := tmp_path / "names.txt").write_text(lookup)
    assert load_source(tmp_path, region_names=str(names)).space.names == REGION_NAMES
    np.save(tmp_path / "a.npy", generate_series(0, 40, 9))
    with pytest.raises(InputError, match="names for 9 regions"):
        load_source(tmp_path, region_names=str(names))


@pytest.mark.parametrize("color", ["", " 70 130 180 0"])
def test_numbered_lookup_table_preserves_multi_word_names(tmp_path, color):
    np.save(tmp_path / "a.npy", generate_series(0))
    names = [
        f"{hemisphere} region {index}" for hemisphere in ("Left", "Right") for index in range(3)
    ]
    lines = [f"{index} {name}{color}\n" for index, name in enumerate(names, 1)]
    (lookup := tmp_path / "names.txt").write_text("".join(lines))
    assert load_source(tmp_path, region_names=str(lookup)).space.names == names


def test_manifest_accepts_windows_paths_and_decomposed_unicode(tmp_path):
    np.save(pipelines.create_parent(tmp_path / "sujet é/a.npy"), generate_series(0))
    (tmp_path / "m.csv").write_bytes("path\r\n.\\sujet e\u0301\\a.npy\r\n".encode())
    np.testing.assert_array_equal(load_source(tmp_path).values, generate_series(0))


@pytest.mark.parametrize("column", ["end", "Duration", "length"])
def test_misnamed_stop_column_raises(tmp_path, column):
    np.save(tmp_path / "a.npy", generate_series(0))
    (tmp_path / "m.csv").write_text(f"path,start,{column}\na.npy,10,20\n")
    with pytest.raises(InputError, match=f"{column}, but no stop"):
        load_source(tmp_path)
    (tmp_path / "m.csv").write_text(f"path,start,{column},stop\na.npy,10,20,\n")
    assert load_source(tmp_path).lengths == 30


def test_cache_hit_is_memory_mapped_without_parsing(tmp_path, cache_directory, monkeypatch):
    first = load_source(tmp_path / "xcp_d")
    monkeypatch.delitem(formats.READERS, ".ptseries.nii")
    monkeypatch.setitem(formats.READERS, ".tsv", None)
    second = load_source(tmp_path / "xcp_d")
    assert second.metadata.equals(first.metadata)
    for attribute in ("fingerprint", "space", "repetition_time", "runs"):
        assert getattr(second, attribute) == getattr(first, attribute)
    np.testing.assert_array_equal(second.get_values(0), generate_series((*pipelines.RUNS[0], 1)))
    if (maps := Path("/proc/self/maps")).exists():
        assert str(cache_directory) in maps.read_text()


def test_cache_key_covers_scans_sidecars_and_options(tmp_path, cache_directory):
    root = tmp_path / "xcp_d"
    scan = root / load_source(root).get_column("path")[0]
    status = scan.stat()
    scan.write_text(scan.read_text().replace("0.1", "0.2"))
    os.utime(scan, ns=(status.st_atime_ns, status.st_mtime_ns))
    np.testing.assert_array_equal(
        load_source(root).get_values(0), np.loadtxt(scan, np.float32, skiprows=1)
    )
    [outliers] = root.rglob("*nback_run-1_outliers.tsv")
    outliers.write_text(outliers.read_text().replace("0", "1", 3))
    assert (load_source(root).lengths[0], load_source(root, censor=False).lengths[0]) == (37, 40)


@pytest.mark.parametrize("suffix", [".json", ".f32"])
def test_truncated_cache_entry_is_rebuilt(tmp_path, cache_directory, suffix):
    expected = load_source(tmp_path / "xcp_d").values.copy()
    [file] = cache_directory.glob(f"*{suffix}")
    file.write_bytes(file.read_bytes()[:400])
    np.testing.assert_array_equal(load_source(tmp_path / "xcp_d").values, expected)


def test_cache_evicts_old_entries_and_is_optional(tmp_path, cache_directory, monkeypatch):
    monkeypatch.setattr(cache, "MAX_CACHE_BYTES", 1)
    first = load_source(tmp_path / "xcp_d")
    load_source(tmp_path / "xcp_d", censor=False)
    assert len(list(cache_directory.iterdir())) == 2
    monkeypatch.setenv(
        "BRAIN_DECODING_CACHE", str(next(cache_directory.iterdir()))
    )  # a regular file
    np.testing.assert_array_equal(load_source(tmp_path / "xcp_d").values, first.values)


def test_peak_memory_is_independent_of_sample_count(tmp_path, cache_directory, monkeypatch):
    monkeypatch.setattr(rows, "MAX_BUFFER_BYTES", 2**18)
    for index in range(60):
        np.save(
            pipelines.create_parent(tmp_path / f"many/{index}.npy"),
            generate_series(index, 400, 100),
        )
    load_source(tmp_path / "many/0.npy")  # keeps lazy imports out of the measurement
    tracemalloc.start()
    samples = load_source(tmp_path / "many").map_samples(lambda _, values: values * 2)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    np.testing.assert_array_equal(samples.get_values(0), generate_series(0, 400, 100) * 2)
    assert peak < samples.values.nbytes / 4


def generate_sinusoids(repetition_time, frame_count, frequencies=(0.02, 0.05, 0.08)):
    return 9000 + np.sin(
        2 * np.pi * np.outer(np.arange(frame_count) * repetition_time, frequencies)
    )


@pytest.mark.parametrize(("original", "target"), [(0.72, 2), (2, 0.8), (2, 2.5)])
def test_resampling_preserves_low_frequency_phase_and_amplitude(original, target):
    resampled = resample_series(generate_sinusoids(original, int(300 / original)), original, target)
    assert len(resampled) * target == pytest.approx(300, abs=3)
    np.testing.assert_allclose(
        resampled[20:-20], generate_sinusoids(target, len(resampled))[20:-20], atol=0.01
    )


def test_resampling_prevents_aliasing_and_preserves_constant_regions():
    resampled = resample_series(generate_sinusoids(0.5, 600, (0.45, 0)), 0.5, 2)
    assert np.ptp(resampled[20:-20, 0]) < 0.02
    assert np.ptp(resampled[:, 1]) == 0


def test_mixed_repetition_times_are_resampled_to_the_longer(tmp_path):
    pipelines.write_ptseries(
        tmp_path / "fast.ptseries.nii", generate_sinusoids(1, 200), list("abc"), 1
    )
    pipelines.write_ptseries(
        tmp_path / "slow.ptseries.nii", generate_sinusoids(2, 100), list("abc"), 2
    )
    samples = load_source(tmp_path)
    assert (list(samples.lengths), samples.repetition_time) == ([100, 100], 2)
    np.testing.assert_allclose(
        samples.get_values(0)[20:-20], samples.get_values(1)[20:-20], atol=0.01
    )
    assert list(load_source(tmp_path, resample=False).lengths) == [200, 100]
