"""Extracting blocks from events, including in censored runs."""

import numpy as np
import pytest
from support import pipelines
from support.pipelines import REGION_NAMES, concatenate_samples, generate_series, load_source

from brain_decoding.errors import InputError

VALUES = generate_series(0, 60)
STEM = "sub-01/func/sub-01_task-faces"
BLOCKS = (11, 20, "face"), (51, 30, "house")


def get_blocks(samples):
    return [tuple(row) for row in samples.metadata[["start", "stop", "label"]].to_numpy()]


@pytest.fixture
def write_study(tmp_path):
    """Return a function that writes derivatives inside a raw BIDS data set with events."""
    root = tmp_path / "derivatives/xcp_d"

    def write_files(*events, values=VALUES, **sidecar):
        pipelines.write_tsv(root / f"{STEM}_run-1_atlas-A_timeseries.tsv", values, REGION_NAMES)
        metadata = {"RepetitionTime": 2} | sidecar
        pipelines.write_json(root / f"{STEM}_run-1_atlas-A_timeseries.json", **metadata)
        pipelines.write_events(tmp_path / f"{STEM}_run-01_events.tsv", *events)
        return root

    return write_files


def test_blocks_are_shifted_by_delay(write_study):
    samples = load_source(write_study(*BLOCKS), events=True)
    assert get_blocks(samples) == [("8", "18", "face"), ("28", "43", "house")]
    np.testing.assert_array_equal(concatenate_samples(samples), VALUES[np.r_[8:18, 28:43]])
    assert set(samples.get_column("subject")) == {"sub-01"}
    assert get_blocks(load_source(write_study(*BLOCKS), events=True, delay=0, classes="face")) == [
        ("6", "16", "face")
    ]


def test_trials_merge_into_blocks_and_short_events_are_dropped(write_study, caplog):
    trials = [(onset, 0.5, "face") for onset in range(11, 31, 2)]
    root = write_study(
        (8, 2, "cue"), *trials, (51, 30, "house"), (90, "n/a", "end"), (95, 9, "n/a")
    )
    assert get_blocks(load_source(root, events=True)) == [
        ("8", "18", "face"),
        ("28", "43", "house"),
    ]
    assert "1 of cue, 1 of end" in caplog.text


@pytest.mark.parametrize("duration", [0, 1])
def test_trials_do_not_merge_across_an_excluded_condition(write_study, duration):
    interleaved = [
        (onset, duration, "face" if onset % 4 == 1 else "tool") for onset in range(9, 41, 2)
    ]
    root = write_study(*interleaved, *[(onset, duration, "face") for onset in range(51, 73, 2)])
    samples = load_source(root, events=True, classes="face", trials=False)
    assert [start for start, *_ in get_blocks(samples)] == ["28"]


def test_excluded_ev_condition_ends_a_block(tmp_path):
    np.save(tmp_path / "run.npy", VALUES)
    pipelines.create_parent(tmp_path / "EVs/face.txt").write_text("11 20 1\n35 20 1\n")
    (tmp_path / "EVs/tool.txt").write_text("32 2 1\n")
    assert len(load_source(tmp_path, events=True, repetition_time=2, classes="face")) == 2


def test_zero_duration_event_does_not_split_a_block(write_study):
    trials = [(onset, 1, "face") for onset in range(11, 31, 2)]
    root = write_study(*trials, (19.5, 0, "response"), (24.5, 0, "response"))
    assert get_blocks(load_source(root, events=True)) == [("8", "18", "face")]


def test_generic_events_file_is_rejected_for_multiple_runs(tmp_path):
    events = pipelines.write_events(tmp_path / "s/events.tsv", *BLOCKS)
    for name in ("task", "rest"):
        np.save(tmp_path / f"s/{name}.npy", generate_series(name, 60))
    options = {"events": True, "repetition_time": 2}
    with pytest.raises(InputError, match=r"rest\.npy, task\.npy.*events_file"):
        load_source(tmp_path / "s/{run}.npy", **options)
    assert len(load_source(tmp_path / "s/task.npy", **options)) == 2
    assert len(load_source(tmp_path / "s/{run}.npy", events=str(events), repetition_time=2)) == 4
    (tmp_path / "m.csv").write_text("path,events_file\ns/task.npy,s/events.tsv\ns/rest.npy,\n")
    assert len(load_source(tmp_path / "m.csv", repetition_time=2)) == 3
    with pytest.raises(InputError, match=r"omit `data\.read\.events`"):
        load_source(tmp_path / "m.csv", **options)


def test_dummy_frame_count_is_read_from_xcpd_qc_csv(write_study):
    root = write_study(*BLOCKS, values=VALUES[3:])
    (root / f"{STEM}_run-1_desc-linc_qc.csv").write_text("sub,num_dummy_volumes\n01,3\n")
    np.testing.assert_array_equal(
        concatenate_samples(load_source(root, events=True)), VALUES[np.r_[8:18, 28:43]]
    )


def test_block_truncated_by_end_of_run_is_dropped(write_study):
    assert len(load_source(write_study(*BLOCKS, (103, 30, "face")), events=True)) == 2


def test_events_option_searches_subject_directory_and_root(write_study, tmp_path):
    root = write_study(*BLOCKS).rename(tmp_path / "elsewhere")
    with pytest.raises(InputError, match="raw BIDS directory"):
        load_source(root, events=True)
    assert len(load_source(root, events=str(tmp_path))) == 2
    pipelines.write_events(tmp_path / "raw/task-faces_events.tsv", BLOCKS[0])
    assert len(load_source(root, events=str(tmp_path / "raw"))) == 1


@pytest.mark.parametrize("is_removed", [False, True])
def test_censoring_does_not_shift_blocks(write_study, is_removed):
    outliers = np.isin(np.arange(60), [2, 3, 10])
    root = write_study(*BLOCKS, values=VALUES[~outliers] if is_removed else VALUES)
    pipelines.write_tsv(
        root / f"{STEM}_run-1_outliers.tsv", outliers * 1, ["framewise_displacement"]
    )
    np.testing.assert_array_equal(
        concatenate_samples(load_source(root, events=True)), VALUES[np.r_[8:10, 11:18, 28:43]]
    )


def test_dummy_frames_do_not_shift_blocks(write_study):
    expected = VALUES[np.r_[8:18, 28:43]]
    root = write_study(
        *BLOCKS, values=VALUES[3:], NumberOfVolumesDiscardedByNonsteadyStatesDetector=3
    )
    np.testing.assert_array_equal(concatenate_samples(load_source(root, events=True)), expected)
    root = write_study(*BLOCKS, values=VALUES[3:])
    np.testing.assert_array_equal(
        concatenate_samples(load_source(root, events=True, dropped_frames=3)), expected
    )
    pipelines.write_tsv(
        root / f"{STEM}_run-1_desc-linc_qc.tsv", [[0.1, 3]], ["mean_fd", "num_dummy_volumes"]
    )
    np.testing.assert_array_equal(concatenate_samples(load_source(root, events=True)), expected)


@pytest.mark.parametrize(
    ("events", "sidecar", "message"),
    [
        ([(11000, 20000, "face")], {}, "Write onsets in seconds"),
        ([(11, 30, "face"), (21, 30, "loud")], {}, "face and loud overlap"),
        ([(11, 1, "face"), (31, 1, "house")], {}, "no event lasts 4 frames"),
        ([("soon", 20, "face")], {}, "line 2: onset is 'soon'"),
        ([("n/a", 20, "face")], {}, "lacks its onset"),
        ([(11, -20, "face")], {}, "line 2: duration is -20"),
        ([(11, 20, "face"), ("1,100", 20, "face")], {}, "line 3: .* may separate thousands"),
        (BLOCKS, {"StartTime": 960}, "json: StartTime is 960"),
        (BLOCKS, {"RepetitionTime": None}, "`data.read.repetition_time`"),
        (BLOCKS, {"RepetitionTime": 2000}, "2000 seconds"),
        (
            BLOCKS,
            {"NumberOfVolumesDiscardedByMotionScrubbing": 4},
            "without a record of their indices",
        ),
    ],
)
def test_invalid_events_or_timing_are_rejected(write_study, events, sidecar, message):
    with pytest.raises(InputError, match=message):
        load_source(write_study(*events, **sidecar), events=True, trials=False)


def test_hcp_ev_files_yield_blocks_without_cues(tmp_path, caplog):
    root = pipelines.write_hcp(tmp_path / "HCP", ["1"])
    atlas = pipelines.write_dlabel(tmp_path / "a.dlabel.nii")
    samples = load_source(root, atlas=str(atlas), events=True)
    assert get_blocks(samples) == [("10", "19", "lh"), ("24", "32", "rf")] * 2
    assert "Excluded 1 runs without blocks" in caplog.text


def test_manifest_and_events_file_accept_spreadsheet_formatting(tmp_path):
    np.save(tmp_path / "run.npy", VALUES)
    (tmp_path / "e.csv").write_text("\ufeffRun 1;;\r\nOnset; Duration;kind\r\n10,5;20,5;None\r\n")
    (tmp_path / "m.csv").write_text("path;Events File;Repetition Time\nrun.npy;.\\e.csv;2,0\n")
    assert get_blocks(load_source(tmp_path / "m.csv", label="kind")) == [("8", "18", "None")]


@pytest.mark.parametrize("fill_value", [np.nan, 0])
def test_start_and_stop_include_censored_blank_frames(tmp_path, fill_value):
    values = generate_series(0, 40, 10)
    values[[5, 12]] = fill_value
    np.savetxt(tmp_path / "run.1D", values)
    (tmp_path / "m.csv").write_text("path,start,stop\nrun.1D,10,20\n")
    np.testing.assert_array_equal(
        concatenate_samples(load_source(tmp_path / "m.csv")), values[np.r_[10:12, 13:20]]
    )


def test_haxby_runs_have_eight_blocks_of_nine_frames(real_data_directory):
    directory = real_data_directory / "formats/haxby"
    source, atlas = directory / "{subject}_bold.nii.gz", str(directory / "atlas.nii.gz")
    samples = load_source(source, atlas=atlas, events=True)
    assert (len(samples), set(samples.lengths), len(set(samples.labels))) == (32, {9}, 8)
    assert get_blocks(samples)[:2] == [("8", "17", "scissors"), ("23", "32", "face")]
    np.testing.assert_array_equal(
        samples.get_values(1), load_source(source, atlas=atlas).get_values(0)[23:32]
    )


def test_label_option_selects_column_of_real_events(real_data_directory, tmp_path):
    pipelines.write_tsv(
        tmp_path / "sub-10159_task-scap_atlas-A_timeseries.tsv",
        generate_series(0, 291),
        REGION_NAMES,
    )
    events = str(real_data_directory / "formats/bids")
    samples = load_source(tmp_path, events=events, label="load", repetition_time=2, trials=False)
    assert get_blocks(samples)[0] == ("3", "8", "3")
    assert set(samples.labels) == {"1", "3", "5", "7"}


def test_gaps_in_time_column_prevent_event_alignment(tmp_path):
    times = np.r_[0:5, 9:64] * 2
    scan = pipelines.write_tsv(tmp_path / "x.tsv", np.c_[times, VALUES], ["time", *REGION_NAMES])
    pipelines.write_events(tmp_path / "x_events.tsv", *BLOCKS)
    with pytest.raises(InputError, match="frames were removed"):
        load_source(scan, events=True, repetition_time=2)


@pytest.mark.parametrize("label", ["face", "missed_response"])
def test_event_without_onset_is_excluded_and_reported_if_selected(write_study, caplog, label):
    root = write_study(BLOCKS[0], ("n/a", "n/a", label), BLOCKS[1])
    samples = load_source(root, events=True, classes="face,house")
    assert get_blocks(samples) == [("8", "18", "face"), ("28", "43", "house")]
    assert ("without an onset: 1 of face" in caplog.text) == (label == "face")


def test_start_time_shifts_frame_times(write_study):
    root = write_study((10.5, 20, "face"), StartTime=1.0)  # frames at 1, 3, 5, ... s
    assert get_blocks(load_source(root, events=True, delay=0)) == [("5", "15", "face")]


@pytest.mark.parametrize("classes", [None, "face,house"])
def test_conditions_that_differ_in_case_are_rejected_unless_both_are_listed(write_study, classes):
    root = write_study(*BLOCKS, (85, 20, "Face"))
    with pytest.raises(InputError, match=r"has the label 'Face', and .* has 'face'"):
        load_source(root, events=True, classes=classes)
    assert list(load_source(root, events=True, classes="house").labels) == ["house"]
    assert list(load_source(root, events=True, classes="Face,face").labels) == ["face", "Face"]


@pytest.mark.parametrize(
    ("classes", "message"),
    [("face,huose", "against cue, face, house"), ("cue,face", "every block of cue has under")],
)
def test_absent_class_error_names_its_cause(write_study, classes, message):
    with pytest.raises(InputError, match=message):
        load_source(write_study((2, 1, "cue"), *BLOCKS), events=True, classes=classes)


@pytest.mark.parametrize("count", [-1, 10**9, 2.5, "auto"])
def test_invalid_dummy_count_is_rejected_only_with_events(write_study, count):
    root = write_study(*BLOCKS, DummyScans=count)
    with pytest.raises(InputError, match=r"DummyScans as .*`data\.read\.dropped_frames`"):
        load_source(root, events=True)
    assert len(load_source(root, events=True, dropped_frames=0)) == 2
    assert len(load_source(root)) == 1


def test_manifest_events_use_the_timing_sidecars(write_study, tmp_path):
    root = write_study(*BLOCKS, values=VALUES[3:])
    (root / f"{STEM}_run-1_desc-linc_qc.csv").write_text("sub,num_dummy_volumes\n01,3\n")
    row = [next(root.rglob("*timeseries.tsv")), f"{STEM}_run-01_events.tsv"]
    manifest = pipelines.write_tsv(tmp_path / "m.tsv", [row], ["path", "events_file"])
    samples = load_source(manifest, resample=False)
    np.testing.assert_array_equal(concatenate_samples(samples), VALUES[np.r_[8:18, 28:43]])


def test_giga_connectome_file_matches_raw_events_with_more_entities(tmp_path):
    name = "run-01_seg-Schaefer2018100Parcels7Networks_desc-denoiseSimple_timeseries.tsv"
    root = pipelines.write_tsv(tmp_path / f"derivatives/giga/{STEM}_{name}", VALUES).parents[2]
    pipelines.write_events(tmp_path / f"{STEM}_acq-mb_dir-AP_run-01_events.tsv", *BLOCKS)
    pipelines.write_events(tmp_path / f"{STEM}_acq-mb_dir-PA_run-02_events.tsv", BLOCKS[0])
    assert len(load_source(root, events=True, repetition_time=2)) == 2
    pipelines.write_events(tmp_path / f"{STEM}_acq-mb_dir-PA_run-01_events.tsv", BLOCKS[0])
    with pytest.raises(InputError, match=r"dir-AP.*dir-PA.*events_file"):
        load_source(root, events=True, repetition_time=2)
