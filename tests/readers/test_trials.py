"""Per-trial estimates of event-related designs."""

import numpy as np
import pandas as pd
import pytest
from nilearn.glm.first_level import compute_regressor, make_first_level_design_matrix, run_glm
from support import pipelines
from support.commands import run_command
from support.pipelines import REGION_NAMES, generate_series, load_source

from brain_decoding.errors import InputError
from brain_decoding.evaluation.block_order import analyze_block_orders
from brain_decoding.readers import sample_reader, scan_cache, trials_glm
from brain_decoding.readers.events import Event
from brain_decoding.readers.options import ReadOptions
from brain_decoding.readers.scan import Scan
from brain_decoding.readers.sources import SourceConfig, load_samples
from brain_decoding.readers.trials import is_event_related
from brain_decoding.splitting.config import SplitConfig
from brain_decoding.splitting.groups import compute_group_ids

VALUES = generate_series(0, 150)
ONSETS = (8.3 + 5.1 * np.arange(50)).round(1)
LABELS = np.random.default_rng(0).permutation(["face", "house"] * 25).tolist()
TRIALS = list(zip(ONSETS.tolist(), [1.0, 0.0, 2.5, 1.0, 0.5] * 10, LABELS, strict=True))
BLOCKS = [(11, 20, "face"), (51, 30, "house")]


@pytest.fixture
def write_run(tmp_path):
    """Return a function that writes a run with its events, and returns the directory of all."""

    def write_files(events, values=VALUES, run=1, outliers=None, **sidecar):
        stem = f"sub-01/func/sub-01_task-faces_run-{run}"
        root = tmp_path / "derivatives/xcp_d"
        pipelines.write_tsv(root / f"{stem}_atlas-A_timeseries.tsv", values, REGION_NAMES)
        metadata = {"RepetitionTime": 2} | sidecar
        pipelines.write_json(root / f"{stem}_atlas-A_timeseries.json", **metadata)
        pipelines.write_events(tmp_path / f"{stem}_events.tsv", *events)
        if outliers is not None:
            names = ["framewise_displacement"]
            pipelines.write_tsv(root / f"{stem}_outliers.tsv", outliers * 1, names)
        return root

    return write_files


def build_regressor(onset, duration, times):
    """Return nilearn's regressor of one event at consecutive frames, scaled to a peak of 1."""
    event, offset = np.array([[onset], [max(duration, 0.02)], [1]]), times[0]
    fine_times = np.arange(min(onset, offset) - 1, times[-1] + 40, 0.02)
    response = compute_regressor(event, "spm", fine_times, oversampling=1)[0][:, 0]
    return np.interp(times, fine_times, response / response.max())


def fit_oracle(values, times, events, is_kept=slice(None), confounds=None, high_pass=1 / 256):
    """Fit nilearn's OLS, for the common response, then with the penalty as extra rows."""
    extra = np.c_[times] if confounds is None else np.c_[times, confounds]
    nuisance = make_first_level_design_matrix(times, high_pass=high_pass, add_regs=extra)
    nuisance, values = nuisance.to_numpy()[is_kept], values[is_kept].astype(float)
    regressors = np.column_stack([build_regressor(*event[:2], times) for event in events])[is_kept]
    count, total = len(events), regressors.sum(axis=1)
    common = run_glm(values, np.c_[total, nuisance], noise_model="ols")[1][0]
    penalty = trials_glm.RIDGE_PENALTY**0.5 * np.eye(count, count + nuisance.shape[1])
    targets = np.pad(np.c_[common.residuals, regressors], ((0, count), (0, 0)))
    design = np.vstack([np.c_[regressors, nuisance], penalty])
    betas = run_glm(targets, design, noise_model="ols")[1][0].theta[:count]
    deviations = betas[:, :-count] / np.diag(betas[:, -count:])[:, None]
    return (deviations + common.theta[0] / 2) / common.residuals.std(axis=0)


def test_estimates_match_nilearn(write_run):
    samples = load_source(write_run(TRIALS), events=True)
    assert (samples.kind, samples.space.names) == ("activation", REGION_NAMES)
    assert {run.frame_count for run in samples.runs} == {1}
    assert list(samples.labels) == LABELS
    np.testing.assert_array_equal(samples.get_column("onset").astype(float), ONSETS)
    assert samples.get_name(0).endswith("timeseries.tsv [at 8.3 s]")
    expected = fit_oracle(VALUES, 2.0 * np.arange(150), TRIALS)
    np.testing.assert_allclose(samples.values, expected, atol=0.03)


@pytest.mark.parametrize("is_removed", [False, True])
def test_estimates_follow_censoring_start_time_and_dropped_frames(write_run, is_removed):
    outliers = np.isin(np.arange(150), [20, 47, 90])
    values = VALUES[~outliers] if is_removed else np.where(outliers[:, None], 1e3, VALUES)
    root = write_run(TRIALS, values, outliers=outliers, StartTime=0.9, DummyScans=2)
    expected = fit_oracle(VALUES, 4.9 + 2.0 * np.arange(150), TRIALS, ~outliers)
    np.testing.assert_allclose(load_source(root, events=True).values, expected, atol=0.03)


@pytest.mark.parametrize(
    ("repetition_time", "spacings", "durations", "censored_fraction"),
    [
        (0.8, [5], [1], 0),
        (2, [5], [1], 0),
        (2, [10], [1], 0),
        (2, [3, 9], [1], 0),
        (2, [6], [0.5, 4], 0),
        (2, [5], [1], 0.2),
    ],
)
def test_common_response_gives_one_estimate_in_any_acquisition(
    repetition_time, spacings, durations, censored_fraction
):
    rng, times = np.random.default_rng(0), np.arange(0, 440, repetition_time)
    onsets = 20 + rng.choice(spacings, 400 // max(spacings)).cumsum()
    durations = rng.choice(durations, len(onsets))
    response = sum(build_regressor(*event, times) for event in zip(onsets, durations, strict=True))
    values = 2 * response[:, None] + rng.normal(size=(len(times), 2000))
    censored = rng.random(len(times)) < censored_fraction
    scan = Scan(values, repetition_time=repetition_time, censored=censored)
    estimates, is_valid, _ = trials_glm.estimate_trials(scan, times, onsets, durations)
    np.testing.assert_allclose(estimates[is_valid].mean(axis=1), 1, atol=0.1)


def test_trials_record_their_acquisition(write_run):
    outliers, events = np.arange(150) == 33, [(20, 1, "face"), (60, 2.5, "house")]
    samples = load_source(write_run(events, outliers=outliers), events=True)
    squares = build_regressor(60, 2.5, 2.0 * np.arange(150)) ** 2
    expected = [(2, 0, 1), (2, squares[33] / squares.sum(), 2.5)]
    np.testing.assert_allclose([run.trial for run in samples.runs], expected, atol=0.01)


def test_confounds_are_fitted_together_with_the_trials(tmp_path):
    confounds = generate_series(1, 150, 3)
    np.save(tmp_path / "run.npy", values := VALUES + confounds @ generate_series(2, 3))
    pipelines.write_tsv(tmp_path / "c.tsv", confounds, ["trans_x", "trans_y", "csf"])
    pipelines.write_events(tmp_path / "e.tsv", *TRIALS)
    (tmp_path / "m.csv").write_text("path,events_file,confounds_file\nrun.npy,e.tsv,c.tsv\n")
    expected = fit_oracle(values, 2.0 * np.arange(150), TRIALS, confounds=confounds)
    samples = load_source(tmp_path / "m.csv", repetition_time=2)
    np.testing.assert_allclose(samples.values, expected, atol=0.03)


def test_estimates_do_not_depend_on_labels_classes_or_row_order(write_run):
    expected = load_source(write_run(TRIALS), events=True).values
    labels = np.random.default_rng(1).permutation(["face"] * 30 + ["tool"] * 15 + ["n/a"] * 5)
    events = [(*trial[:2], label) for trial, label in zip(TRIALS, labels, strict=True)][::-1]
    root = write_run(events)
    np.testing.assert_array_equal(load_source(root, events=True).values, expected[labels != "n/a"])
    tools = load_source(root, events=True, classes="tool")
    np.testing.assert_array_equal(tools.values, expected[labels == "tool"])


def test_estimates_ignore_units_and_chunking_and_constant_regions_are_missing(
    write_run, monkeypatch
):
    expected = load_source(write_run(TRIALS), events=True).values
    monkeypatch.setattr(trials_glm, "CHUNK_VALUE_COUNT", 4 * 150)
    samples = load_source(write_run(TRIALS, 1e4 + VALUES * [0, *[50] * 5]), events=True)
    np.testing.assert_allclose(samples.values, expected * [0, *[1] * 5], atol=1e-3)
    assert [run.missing_regions for run in samples.runs] == [[0]] * 50


def test_unobserved_trials_are_excluded_with_a_warning(write_run, caplog):
    events = [(20, 1, "face"), (60, 1, "censored"), (90, 1, "house"), (297, 1, "late")]
    outliers = np.isin(np.arange(150), range(31, 36))
    root = write_run([*events, ("n/a", 1, "face"), (-40, 400, "run")], outliers=outliers)
    assert list(load_source(root, events=True, trials=True).labels) == ["face", "house"]
    assert "1 of run, 1 of censored, 1 of late" in caplog.text
    assert "without an onset: 1 of face" in caplog.text
    with pytest.raises(InputError, match="every trial of late"):
        load_source(root, events=True, classes="face,late")


def create_events(labels, spacing, duration, start=0):
    return [
        Event(onset := start + index * spacing, onset + duration, label)
        for index, label in enumerate(labels)
    ]


@pytest.mark.parametrize(
    ("events", "repetition_time", "expected"),
    [
        (create_events("abab", 30, 20), 2, False),
        (create_events("abab", 30, 20) + create_events("cccc", 30, 2, -2.5), 2, False),
        (create_events("abab", 30, 20) + create_events("k" * 60, 2, 0), 2, False),
        (create_events("a" * 10 + "b" * 10, 2, 0.5), 2, False),
        (create_events("abab", 15, 6), 1, False),
        (create_events("abab", 15, 6), 2, True),
        (create_events("abab", 20, 0), 0.72, True),
        (create_events(LABELS, 4, 3), 0.72, True),
        (create_events("aaaaaaabaabaaaaabaaaaaaab", 2, 0.5), 2, True),
        (create_events(LABELS, 4, 1) + create_events("i", 0, 30, -30), 2, True),
    ],
    ids=[
        *("blocks", "cues", "key presses", "merged trials", "6 frames", "3 frames"),
        *("zero duration", "overlapping responses", "oddball", "instructions"),
    ],
)
def test_design_is_recognised_from_timing(events, repetition_time, expected):
    assert is_event_related([(events, repetition_time)], []) == expected


def test_one_decision_covers_the_source(write_run):
    write_run(BLOCKS, generate_series(1, 150))
    samples = load_source(write_run(TRIALS, run=2), events=True)
    assert (samples.kind, len(samples)) == ("activation", 52)


def test_options_and_models_override_the_decision(write_run):
    root = write_run(BLOCKS)
    assert load_source(root, events=True).kind == "series"
    assert load_source(root, events=True, trials=True).kind == "activation"
    assert load_source(root, "activation", events=True).kind == "activation"
    root = write_run([*TRIALS, (270, 20, "face")])
    assert load_source(root, events=True, trials=False).kind == "series"
    for model_kind in ("series", "activation"):
        config = SourceConfig(str(root), model_kind, ReadOptions(events=True))
        assert load_samples(config, model_region_count=6).kind == model_kind


@pytest.mark.parametrize(
    ("events", "options", "message"),
    [
        (TRIALS, {"events": False}, "trials need each run's events"),
        (TRIALS, {"kind": "activation", "trials": False}, "`data.read.trials` is false"),
        ([(9, 1, "a"), (9, 1, "b")], {}, "a and b have the same onset, 9 s"),
        ([(9000, 1, "a")], {}, "Write onsets in seconds"),
        ([(299, 1, "a")], {}, "every trial has"),
        ([(index / 50, 0, "a") for index in range(5001)], {}, "limit of 5000 events"),
    ],
)
def test_invalid_trials_are_rejected(write_run, events, options, message):
    with pytest.raises(InputError, match=message):
        load_source(write_run(events), **{"events": True, "trials": True} | options)


def test_model_of_trials_rejects_runs_without_event_timing(tmp_path):
    np.save(scan := tmp_path / "run.npy", VALUES)
    np.save(labels := tmp_path / "labels.npy", np.arange(150) // 10)
    for events, message in ((True, "found no events"), (str(labels), "Per-frame labels")):
        options = ReadOptions(events=events, repetition_time=2)
        with pytest.raises(InputError, match=message):
            load_samples(SourceConfig(str(scan), "activation", options), model_region_count=6)


def test_exported_manifest_selects_and_relabels_trials(write_run, tmp_path):
    root, path = write_run(TRIALS), tmp_path / "trials.csv"
    run_command("inspect", f"--data.source={root}", "--data.read.events=true", f"--output={path}")
    table = pd.read_csv(path).iloc[[7, 3, 4]].assign(label=["old", "new", "old"])
    table.to_csv(path, index=False)
    samples = load_source(path, events=True)
    assert list(samples.labels) == ["old", "new", "old"]
    np.testing.assert_array_equal(samples.values, load_source(root, events=True).values[[7, 3, 4]])
    with pytest.raises(InputError, match="trials need each run's events"):
        load_source(path)
    table.assign(onset=[1, 2, 3]).to_csv(path, index=False)
    with pytest.raises(InputError, match="onset is 1, but 0 selected trials"):
        load_source(path, events=True)


def test_trials_are_cached_until_their_events_change(write_run, tmp_path, monkeypatch):
    monkeypatch.setattr(scan_cache, "MIN_CACHED_BYTES", 0)
    expected = load_source(root := write_run(TRIALS), events=True)
    with monkeypatch.context() as patch:
        patch.delattr(sample_reader, "ScanFile")
        cached = load_source(root, events=True)
    assert (cached.kind, cached.fingerprint) == ("activation", expected.fingerprint)
    assert cached.metadata.equals(expected.metadata)
    assert [run.trial.duration for run in cached.runs] == [trial[1] for trial in TRIALS]
    pipelines.write_events(next(tmp_path.rglob("*events.tsv")), *TRIALS[:40])
    assert len(load_source(root, events=True)) == 40


def test_trials_of_a_run_form_one_group(write_run):
    write_run(TRIALS, generate_series(1, 150))
    samples = load_source(write_run(TRIALS, run=2), events=True)
    groups = compute_group_ids(samples, SplitConfig(within="subject", group="run"))
    assert groups.tolist() == [0] * 50 + [1] * 50


@pytest.mark.parametrize("is_fixed", [False, True])
def test_fixed_trial_order_is_detected(write_run, is_fixed):
    rng = np.random.default_rng(0)
    for run in range(1, 13):
        labels = ["face"] * 6 + ["house"] * 6
        labels = labels if is_fixed else rng.permutation(labels)
        root = write_run(zip(ONSETS, [1] * 12, labels, strict=False), generate_series(run), run)
    samples = load_source(root, events=True, trials=True)
    [design] = analyze_block_orders(samples, SplitConfig(within="subject", group="run"))
    assert (design.run_count, design.is_randomized) == (12, not is_fixed)
    assert [design.get_verdict(confound) for confound in design.confounds] == [is_fixed] * 2


def test_manifest_row_may_span_one_frame(tmp_path):
    np.save(tmp_path / "run.npy", VALUES)
    (tmp_path / "m.csv").write_text("path,start,stop\nrun.npy,10,11\n")
    samples = load_source(tmp_path / "m.csv")
    np.testing.assert_array_equal(samples.get_values(0), VALUES[10:11])
    assert samples.runs[0].missing_regions == []


def test_real_event_related_run_keeps_every_trial(real_data_directory, tmp_path):
    name = "sub-10159_task-scap_atlas-A_timeseries.tsv"
    pipelines.write_tsv(tmp_path / name, generate_series(0, 291), REGION_NAMES)
    events = str(real_data_directory / "formats/bids")
    samples = load_source(tmp_path, events=events, label="load", repetition_time=2)
    assert (samples.kind, len(samples)) == ("activation", 48)
