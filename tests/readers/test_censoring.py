"""Cleaning of censored runs, against a reference written with NumPy and SciPy."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from scipy import signal
from scipy.interpolate import make_interp_spline
from support.pipelines import load_source, write_events, write_tsv

from brain_decoding.errors import InputError
from brain_decoding.readers import denoising, scan_cache
from brain_decoding.storage import cache

FRAME_COUNT, REGION_COUNT, REPETITION_TIME = 90, 8, 2.0
STEM = "sub-01_task-rest"
FILTERS = {
    "bandpass": {"high_pass": 0.01, "low_pass": 0.1},
    "highpass": {"high_pass": 0.01},
    "lowpass": {"low_pass": 0.1},
}
MIN_FRAME_COUNTS = {"bandpass": 34, "highpass": 19, "lowpass": 19}


def generate_run(seed=0, frame_count=FRAME_COUNT):
    """Return independent regions with a baseline of 1000 and a drift, and three confounds."""
    rng = np.random.default_rng(seed)
    drift = np.outer(np.linspace(0, 1, frame_count), rng.normal(size=REGION_COUNT))
    values = 1000 + drift + rng.normal(size=(frame_count, REGION_COUNT))
    return values.astype(np.float32), rng.normal(size=(frame_count, 3))


def create_mask(indices, frame_count=FRAME_COUNT):
    return np.isin(np.arange(frame_count), list(indices))


def write_run(directory, values, outliers=None, confounds=None):
    """Write a run and its sidecar files under XCP-D's names, and return the run's path."""
    if outliers is not None:
        write_tsv(directory / f"{STEM}_outliers.tsv", outliers * 1, ["framewise_displacement"])
    if confounds is not None:
        write_tsv(directory / f"{STEM}_motion.tsv", confounds, ["trans_x", "trans_y", "trans_z"])
    np.save(path := directory / f"{STEM}_atlas-A_timeseries.npy", values)
    return path


def load_filtered(path, filter_type="bandpass", **options):
    options |= {"repetition_time": REPETITION_TIME, "layout": "frames_by_regions"}
    return load_source(path, **FILTERS[filter_type], **options)


def compute_reference(values, censored, filter_type="bandpass", detrend=False, confounds=None):
    """Interpolate, detrend, filter, censor and regress, in that order."""
    times = np.flatnonzero(~censored)
    columns = np.column_stack([values, *([] if confounds is None else [confounds])]).astype(float)
    span = np.arange(times[0], times[-1] + 1)
    columns = make_interp_spline(times, columns[times], k=1)(span)
    if detrend:
        columns = signal.detrend(columns, axis=0)
    cutoffs = np.squeeze(list(FILTERS[filter_type].values()))
    sections = signal.butter(5, cutoffs, filter_type, fs=1 / REPETITION_TIME, output="sos")
    columns = signal.sosfiltfilt(sections, columns, axis=0)[~censored[span]]
    values, design = np.hsplit(columns, [REGION_COUNT])
    design = design - design.mean(axis=0)
    return values if confounds is None else values - design @ np.linalg.lstsq(design, values)[0]


def assert_matches_reference(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=2e-7, atol=1e-6)  # float32 rounding


@st.composite
def draw_censored_indices(draw):
    """Single frames, frames at equal distances from both ends, long gaps, and censored ends."""
    indices = st.integers(0, FRAME_COUNT - 1)
    censored = draw(st.sets(indices, max_size=40))
    for index in draw(st.sets(indices, max_size=3)):
        censored |= {index, FRAME_COUNT - 1 - index}
    for start, length in draw(st.lists(st.tuples(indices, st.integers(2, 50)), max_size=2)):
        censored |= set(range(start, start + length))
    leading_count, trailing_count = draw(st.tuples(st.integers(0, 8), st.integers(0, 8)))
    return censored | {*range(leading_count), *range(FRAME_COUNT - trailing_count, FRAME_COUNT)}


@settings(max_examples=150, derandomize=True, database=None, deadline=None)
@given(
    indices=draw_censored_indices(),
    filter_type=st.sampled_from(list(FILTERS)),
    detrend=st.booleans(),
    has_confounds=st.booleans(),
    encoding=st.sampled_from(["marked spike", "marked NaN", "NaN", "zero", "removed"]),
)
@example({20, FRAME_COUNT - 21}, "bandpass", False, False, "marked spike")
@example({0, FRAME_COUNT - 1}, "lowpass", True, True, "zero")
@example(set(range(10, 70)), "highpass", True, True, "removed")
@example(set(range(FRAME_COUNT)), "highpass", False, True, "marked spike")
@example(set(), "bandpass", True, True, "NaN")
def test_filtered_run_matches_reference_for_any_censoring_pattern(
    tmp_path_factory, indices, filter_type, detrend, has_confounds, encoding
):
    censored = create_mask(indices)
    values, confounds = generate_run()
    fill_value = {"marked spike": 1e6, "zero": 0}.get(encoding, np.nan)
    stored_values = np.where(censored[:, None], fill_value, values)
    is_removed = encoding == "removed" and (~censored).sum() >= 2
    path = write_run(
        tmp_path_factory.mktemp("run"),
        stored_values[~censored] if is_removed else stored_values,
        outliers=None if encoding in ("NaN", "zero") and not censored.all() else censored,
        confounds=np.where(censored[:, None], fill_value, confounds),
    )
    options = {"detrend": detrend, "confounds": "motion" if has_confounds else "none"}

    if (frame_count := (~censored).sum()) < MIN_FRAME_COUNTS[filter_type]:
        with pytest.raises(InputError, match=f"npy: {frame_count} uncensored frames are too few"):
            load_filtered(path, filter_type, **options)
    else:
        confounds = confounds if has_confounds else None
        expected = compute_reference(values, censored, filter_type, detrend, confounds)
        assert_matches_reference(load_filtered(path, filter_type, **options).values, expected)


@pytest.mark.parametrize("indices", [(20, 579), range(200, 320), range(0, 600, 7)])
def test_filtering_keeps_independent_regions_uncorrelated(tmp_path, indices):
    values, _ = generate_run(frame_count=600)
    rows = load_filtered(write_run(tmp_path, values, create_mask(indices, 600))).get_values(0)
    correlations = np.corrcoef(rows.T)[np.triu_indices(REGION_COUNT, 1)]
    assert np.abs(correlations).mean() < 0.1
    assert np.abs(rows).max() < 5  # the noise has a standard deviation of 1


@pytest.mark.parametrize("filter_type", FILTERS)
def test_minimum_frame_count_is_the_limit_of_scipys_filter(tmp_path, filter_type):
    values, _ = generate_run()
    minimum = MIN_FRAME_COUNTS[filter_type]
    censored = np.arange(FRAME_COUNT) >= minimum
    rows = load_filtered(write_run(tmp_path, values, censored), filter_type).values
    assert_matches_reference(rows, compute_reference(values, censored, filter_type))
    censored[0] = True
    with pytest.raises(ValueError, match="padlen"):
        compute_reference(values, censored, filter_type)
    with pytest.raises(InputError, match=rf"minimum is {minimum}\. .*`data\.read\.low_pass`"):
        load_filtered(write_run(tmp_path, values, censored), filter_type)


def test_empty_passband_is_rejected(tmp_path):
    with pytest.raises(InputError, match="Set high_pass below low_pass"):
        load_source(write_run(tmp_path, generate_run()[0]), high_pass=0.1, low_pass=0.1)


def test_missing_first_derivative_is_not_filled_from_a_censored_frame(tmp_path):
    values, confounds = generate_run()
    censored, stored_confounds = create_mask([1, 2]), confounds.copy()
    stored_confounds[:3, 0] = np.nan, 1e6, -1e6
    confounds[0, 0] = confounds[3, 0]
    path = write_run(tmp_path, values, censored, stored_confounds)
    expected = compute_reference(values, censored, detrend=True, confounds=confounds)
    assert_matches_reference(load_filtered(path, confounds="motion").values, expected)


def test_confounds_may_be_missing_only_in_censored_frames(tmp_path):
    values, confounds = generate_run()
    confounds[40, 1] = np.nan
    censored = create_mask([40])
    path = write_run(tmp_path, values, censored, confounds)
    design = np.column_stack([np.vander(np.flatnonzero(~censored), 2), confounds[~censored]])
    expected = values[~censored] - design @ np.linalg.lstsq(design, values[~censored])[0]
    assert_matches_reference(load_source(path, confounds="motion").values, expected)
    with pytest.raises(InputError, match="line 42: trans_y has missing values"):
        load_filtered(write_run(tmp_path, values, create_mask([41])), confounds="motion")


def test_displacement_censoring_combines_with_frames_that_the_pipeline_removed(tmp_path):
    values, _ = generate_run()
    removed, high_motion = create_mask([5, 6, 30]), create_mask([31, 58, 89])
    path = write_run(tmp_path, values[~removed], removed)
    write_tsv(tmp_path / f"{STEM}_motion.tsv", 0.1 + high_motion, ["framewise_displacement"])
    expected = compute_reference(values, removed | high_motion)
    assert_matches_reference(load_filtered(path, max_displacement=0.5).values, expected)


@pytest.mark.parametrize("is_removed", [False, True])
def test_blocks_are_cut_from_the_filtered_run(tmp_path, is_removed):
    values, _ = generate_run()
    censored = create_mask([0, 20, FRAME_COUNT - 21])
    path = write_run(tmp_path, values[~censored] if is_removed else values, censored)
    write_events(tmp_path / f"{STEM}_events.tsv", (20, 40, "face"), (120, 40, "house"))
    expected = pd.DataFrame(compute_reference(values, censored), np.flatnonzero(~censored))
    blocks = load_filtered(path, events=True, delay=0)
    assert list(blocks.lengths) == [19, 19]
    assert_matches_reference(blocks.get_values(0), expected.loc[10:29])
    assert_matches_reference(blocks.get_values(1), expected.loc[60:79])


@pytest.mark.parametrize("line_index", [0, 1], ids=["no header", "empty cell"])
def test_outliers_file_of_another_length_is_rejected(tmp_path, line_index):
    values, _ = generate_run()
    path = write_run(tmp_path, values, create_mask([20]))
    assert list(load_source(path).lengths) == [FRAME_COUNT - 1]
    outliers_path = tmp_path / f"{STEM}_outliers.tsv"
    lines = outliers_path.read_text().splitlines()
    lines[line_index] = ""
    outliers_path.write_text("\n".join(lines))
    with pytest.raises(InputError, match=r"outliers\.tsv: found 89 rows.*90 frames.*censor` to f"):
        load_source(path)
    np.testing.assert_array_equal(load_source(path, censor=False).values, values)


def test_outliers_that_are_not_flags_are_rejected(tmp_path):
    path = write_run(tmp_path, generate_run()[0], np.full(FRAME_COUNT, 0.2))
    with pytest.raises(InputError, match=r"line 2: framewise_displacement is 0\.2"):
        load_source(path)


@pytest.mark.parametrize(
    ("columns", "expected_frames"),
    [
        (["framewise_displacement", "denoising"], [3, 4]),
        (["exact_20", "framewise_displacement"], [3, 4]),
        (["spike_1", "spike_2"], [3, 4, 9]),
    ],
)
def test_outlier_columns_are_selected_by_name(tmp_path, columns, expected_frames):
    path = write_run(tmp_path, generate_run()[0])
    flags = np.column_stack([create_mask([3, 9]), create_mask([3, 4])])
    write_tsv(tmp_path / f"{STEM}_outliers.tsv", flags * 1, columns)
    assert load_source(path).runs[0].censored_frames == expected_frames


def test_filtered_displacement_takes_precedence(tmp_path):
    path = write_run(tmp_path, generate_run()[0])
    displacements = 0.1 + np.column_stack([create_mask(range(0, 90, 2)), create_mask([7])])
    columns = ["framewise_displacement", "framewise_displacement_filtered"]
    write_tsv(tmp_path / f"{STEM}_motion.tsv", displacements, columns)
    assert load_source(path, max_displacement=0.5).runs[0].censored_frames == [7]


@pytest.mark.parametrize("is_removed", [False, True])
def test_unfiltered_run_is_detrended_at_its_frame_times(tmp_path, is_removed):
    values = generate_run()[0] + np.arange(FRAME_COUNT, dtype=np.float32)[:, None]
    censored = create_mask(range(20, 50))
    path = write_run(tmp_path, values[~censored] if is_removed else values, censored)
    design = np.vander(np.flatnonzero(~censored), 2)
    expected = values[~censored] - design @ np.linalg.lstsq(design, values[~censored])[0]
    assert_matches_reference(load_source(path, detrend=True).values, expected)


def test_cache_entry_of_other_reader_code_is_not_reused(tmp_path, monkeypatch):
    monkeypatch.setattr(scan_cache, "MIN_CACHED_BYTES", 100)
    monkeypatch.setenv("BRAIN_DECODING_CACHE", str(tmp_path / "cache"))
    values, censored = generate_run()[0], create_mask([20])
    path = write_run(tmp_path, values, censored)
    with monkeypatch.context() as patch:
        patch.setattr(cache, "compute_code_digest", lambda *layers: f"another version of {layers}")
        with monkeypatch.context() as old_code:
            old_code.setattr(denoising, "_clean_values", lambda *_: values[~censored])
            load_filtered(path)
        np.testing.assert_array_equal(load_filtered(path).values, values[~censored])
    assert_matches_reference(load_filtered(path).values, compute_reference(values, censored))
