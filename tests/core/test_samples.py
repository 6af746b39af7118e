"""Samples are views of whole runs, whose acquisition facts survive every transformation."""

import numpy as np
import pytest
from support import pipelines
from support.pipelines import REGION_NAMES, generate_series, load_source

from brain_decoding.core.samples import Run, compute_digest
from brain_decoding.data.controls import ControlConfig, apply_control
from brain_decoding.readers import formats, scan_cache
from brain_decoding.readers.resampling import resample_samples
from brain_decoding.splitting.config import SplitConfig

VALUES = np.where(np.arange(6) == 1, 0, generate_series(0))
"""40 frames, in which region 1 is missing."""
CENSORED_FRAMES = [2, 10, 39]
ORDER = [2, 0, 5, 4, 1, 3]


@pytest.fixture
def load_blocks(tmp_path):
    """Return a loader of two blocks of one run, at 2 s per frame and without 3 dummy frames."""
    stem = tmp_path / "xcp_d/sub-01/func/sub-01_task-a"
    pipelines.write_tsv(stem.with_name(f"{stem.name}_seg-A_timeseries.tsv"), VALUES, REGION_NAMES)
    sidecar = stem.with_name(f"{stem.name}_seg-A_timeseries.json")
    pipelines.write_json(sidecar, RepetitionTime=2, DummyScans=3)
    outliers = np.isin(range(40), CENSORED_FRAMES).astype(int)
    pipelines.write_tsv(
        stem.with_name(f"{stem.name}_outliers.tsv"), outliers, ["framewise_displacement"]
    )
    pipelines.write_events(
        stem.with_name(f"{stem.name}_events.tsv"), (10, 20, "face"), (50, 30, "house")
    )
    return lambda: load_source(tmp_path / "xcp_d", events=True)


def assert_run_is_preserved(samples, order=range(6)):
    order = list(order)
    [run] = samples.runs
    assert samples.views.tolist() == [[0, 5, 15], [0, 25, 40]]
    assert samples.get_run(0) is samples.get_run(1) is run
    assert (run.frame_count, run.length, run.censored_frames) == (40, 37, CENSORED_FRAMES)
    assert (run.repetition_time, run.missing_regions) == (2, [order.index(1)])
    assert run.get_frame_times().tolist() == list(range(6, 86, 2))
    assert run.get_frame_indices(5, 15).tolist() == [*range(5, 10), *range(11, 15)]
    expected = np.delete(VALUES, CENSORED_FRAMES, axis=0)[:, order]
    np.testing.assert_array_equal(samples.get_run_values(0), expected)
    assert samples.space.names == [REGION_NAMES[index] for index in order]
    assert list(samples.digests) == [compute_digest(samples.get_values(i)) for i in (0, 1)]


def assert_blocks_are_views(samples, order=range(6)):
    assert_run_is_preserved(samples, order)
    assert len(samples.values) == 37
    for index, frames in enumerate((np.r_[5:10, 11:15], np.r_[25:39])):
        np.testing.assert_array_equal(samples.get_values(index), VALUES[np.ix_(frames, order)])
        assert np.shares_memory(samples.get_values(index), samples.get_run_values(0))


def test_blocks_are_views_of_one_stored_run(load_blocks):
    assert_blocks_are_views(load_blocks())


def test_cache_preserves_runs_and_views(load_blocks, tmp_path, monkeypatch):
    monkeypatch.setenv("BRAIN_DECODING_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(scan_cache, "MIN_CACHED_BYTES", 0)
    assert_blocks_are_views(load_blocks())
    monkeypatch.setitem(formats.READERS, ".tsv", None)  # a cache miss would now fail
    assert_blocks_are_views(load_blocks())


def test_permuting_regions_preserves_runs_and_views(load_blocks):
    assert_blocks_are_views(load_blocks().permute_regions(ORDER), ORDER)


def test_resampling_changes_samples_and_preserves_runs(load_blocks):
    resampled = resample_samples(load_blocks(), 1)
    assert (resampled.lengths.tolist(), resampled.repetition_time) == ([17, 27], 1)
    assert_run_is_preserved(resampled)
    permuted = resampled.permute_regions(ORDER)
    assert_run_is_preserved(permuted, ORDER)
    np.testing.assert_array_equal(permuted.get_values(1), resampled.get_values(1)[:, ORDER])


def test_noise_control_keeps_sample_lengths_and_no_real_frame(load_blocks):
    noise = apply_control(load_blocks(), ControlConfig("noise"), SplitConfig())
    assert noise.lengths.tolist() == [9, 14]
    assert not np.isin(noise.run_values, VALUES).any()


def test_manifest_rows_of_one_file_share_a_run_in_any_order(tmp_path):
    for name in "ab":
        np.save(tmp_path / f"{name}.npy", generate_series(name))
    (tmp_path / "m.csv").write_text("path,start,stop\na.npy,20,30\nb.npy,,\na.npy,5,25\n")
    samples = load_source(tmp_path / "m.csv")
    assert samples.views.tolist() == [[0, 20, 30], [1, 0, 40], [0, 5, 25]]
    assert len(samples.run_values) == 80
    np.testing.assert_array_equal(samples.get_values(1), generate_series("b"))
    np.testing.assert_array_equal(samples.get_values(2), generate_series("a")[5:25])


@pytest.mark.parametrize("dummy_count", [-100, 10**12])
def test_invalid_dummy_frame_count_leaves_frame_times_unknown(tmp_path, dummy_count):
    path = pipelines.write_tsv(tmp_path / "sub-01_task-a_timeseries.tsv", VALUES, REGION_NAMES)
    pipelines.write_json(path.with_suffix(".json"), RepetitionTime=2, DummyScans=dummy_count)
    assert np.isnan(load_source(path).get_run(0).get_frame_times()).all()


@pytest.mark.parametrize(
    ("absent_frames", "repetition_time", "expected"),
    [([0, 2], 0.5, [0.5, 1.5, 2]), (None, 0.5, [np.nan] * 3), ([], None, [np.nan] * 3)],
)
def test_frame_times_skip_absent_frames_or_are_unknown(absent_frames, repetition_time, expected):
    run = Run(3, absent_frames=absent_frames, repetition_time=repetition_time)
    np.testing.assert_array_equal(run.get_frame_times(), expected)
