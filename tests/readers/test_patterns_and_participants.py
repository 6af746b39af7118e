"""Path patterns, and the participants tables that label their scans."""

import numpy as np
import pytest
from support import pipelines
from support.pipelines import RUNS, generate_series, get_subject_labels, load_source

from brain_decoding.errors import InputError


@pytest.fixture
def scan_pattern(tmp_path):
    for subject in ("007", "é"):
        for task in ("None", "motion"):
            np.savetxt(
                pipelines.create_parent(tmp_path / subject / f"{subject}_{task}.txt"),
                generate_series((subject, task)),
            )
    return tmp_path / "{subject}/{subject}_{label}.txt"


def test_pattern_fields_become_manifest_columns(scan_pattern):
    assert get_subject_labels(load_source(scan_pattern)) == [
        (s, t) for s in ("007", "é") for t in ("None", "motion")
    ]
    assert list(load_source(scan_pattern.parents[1] / "**/*_{task}.txt").metadata) == [
        "path",
        "task",
    ]


def test_ambiguous_or_unmatched_pattern_is_rejected(tmp_path):
    np.save(tmp_path / "s_1_wm.npy", generate_series(0))
    with pytest.raises(InputError, match="matches as both"):
        load_source(tmp_path / "{subject}_{label}.npy")
    with pytest.raises(InputError, match="no scan matches this pattern"):
        load_source(tmp_path / "{subject}/{label}.npy")


@pytest.mark.parametrize(
    ("template", "label"),
    [("*_task-{label}_*mean.npy", "a"), ("*_task-{label}_mean.npy", "a_seg-A")],
)
def test_field_after_a_bids_key_ends_at_an_underscore_if_it_can(tmp_path, template, label):
    np.save(tmp_path / "sub-1_task-a_seg-A_mean.npy", generate_series(0))
    assert list(load_source(tmp_path / template).labels) == [label]


PARTICIPANTS = "participant_id\tgroup\tage\nsub-é\tNone\tn/a\nsub-007\tpatient\t30\nsub-9\tx\t1\n"


@pytest.mark.parametrize(
    "text",
    [
        PARTICIPANTS,
        "\ufeff" + PARTICIPANTS.replace("\t", ";").replace("\n", "\r\n"),
        "Our study\t\t\n\n" + PARTICIPANTS.replace("\nsub-007", "\n\t\t\nsub-007"),
        PARTICIPANTS.replace("participant_id\tgroup", " Subject \t GROUP").replace("sub-", ""),
        PARTICIPANTS.replace("é", "e\u0301").replace("\t", ",") + "sub-007,patient,30\n",
    ],
)
def test_participants_join_is_independent_of_text_format(scan_pattern, tmp_path, text):
    (tmp_path / "participants.csv").write_bytes(text.encode())
    samples = load_source(
        scan_pattern, participants=str(tmp_path / "participants.csv"), label="group"
    )
    assert get_subject_labels(samples) == [("007", "patient")] * 2 + [("é", "None")] * 2
    assert list(samples.get_column("age")) == ["30", "30", "n/a", "n/a"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (PARTICIPANTS.replace("sub-007", "7") + "07\tx\t1\n", "007, 07, 7.*leading zeros"),
        (PARTICIPANTS + "sub-007\tcontrol\t30\n", "007 has several rows"),
        (PARTICIPANTS.replace("participant_id", "who"), "Add a 'participant_id' column"),
        (PARTICIPANTS.replace("None", "Patient"), "same case"),
    ],
)
def test_invalid_participants_table_is_rejected(scan_pattern, tmp_path, text, message):
    (tmp_path / "subjects.tsv").write_text(text)
    with pytest.raises(InputError, match=message):
        load_source(scan_pattern, participants=str(tmp_path / "subjects.tsv"), label="group")


def test_participants_table_is_found_above_derivatives(tmp_path, caplog):
    root = pipelines.write_xcpd(tmp_path / "derivatives/xcp_d", RUNS[1:3])
    (tmp_path / "participants.tsv").write_text("participant_id\tgroup\nsub-01\tpatient\n")
    samples = load_source(root, label="group")
    assert list(samples.labels) == ["patient", "patient", "", ""]
    assert list(samples.get_column("task")) == ["rest", "rest", "nback", "nback"]
    assert "no row for sub-02" in caplog.text


def test_invalid_participants_table_is_ignored_unless_needed(tmp_path, caplog):
    pipelines.write_xcpd(tmp_path, RUNS[:1])
    (tmp_path / "participants.tsv").write_text("participant_id\tgroup\n1\tpatient\n001\tx\n")
    assert len(load_source(tmp_path)) == 2
    with pytest.raises(InputError, match="leading zeros"):
        load_source(tmp_path, label="group")


def test_pattern_that_matches_only_unsupported_files_names_them(tmp_path):
    (tmp_path / "s1_rest.mnc").touch()
    with pytest.raises(InputError, match=r"matches only s1_rest\.mnc.*unsupported.*\.npy"):
        load_source(tmp_path / "{subject}_{label}.mnc")


@pytest.mark.parametrize("table_id", ["7", "7.0", "sub-0007"])
def test_id_with_other_leading_zeros_is_matched_if_unique(scan_pattern, tmp_path, table_id):
    (path := tmp_path / "subjects.csv").write_text(f"ScanDir ID,group\nÉ,a\n{table_id},b\n")
    samples = load_source(scan_pattern, participants=str(path), label="group")
    assert get_subject_labels(samples) == [("007", "b")] * 2 + [("é", "a")] * 2


def test_one_row_does_not_label_two_similar_ids(tmp_path):
    for subject in ("07", "007"):
        np.save(tmp_path / f"{subject}.npy", generate_series(subject))
    (path := tmp_path / "subjects.csv").write_text("subject,group\n7,a\n")
    with pytest.raises(InputError, match="007, 07, 7"):
        load_source(tmp_path / "{subject}.npy", participants=str(path), label="group")


DRUGS = [("sub-01", "1", "placebo"), ("sub-01", "2", "active"), ("sub-02", "1", "active")]
SESSION_COLUMNS = ["participant_id", "session_id", "drug"]


@pytest.fixture
def sessions_root(tmp_path):
    for subject, session, _ in DRUGS:
        name = f"{subject}_ses-{session}_task-rest_seg-A_stat-mean_timeseries.tsv"
        path = tmp_path / f"derivatives/xcp_d/{subject}/ses-{session}/func/{name}"
        pipelines.write_tsv(path, generate_series(name), pipelines.REGION_NAMES)
    return tmp_path / "derivatives/xcp_d"


@pytest.mark.parametrize("directory", [".", "derivatives/xcp_d"])
def test_sessions_tables_take_precedence_over_participants(sessions_root, tmp_path, directory):
    rows = [("ses-2", "active"), ("ses-1", "placebo")]
    path = tmp_path / directory / "sub-01/sub-01_sessions.tsv"
    pipelines.write_tsv(path, rows, SESSION_COLUMNS[1:])
    (tmp_path / "participants.tsv").write_text("participant_id\tdrug\n01\tx\n02\tactive\n")
    samples = load_source(sessions_root, label="drug")
    assert list(samples.labels) == [drug for *_, drug in DRUGS]


@pytest.mark.parametrize("pattern", ["", "{subject}/*/func/*", "{subject}/ses-{session}/func/*"])
@pytest.mark.parametrize(("column", "prefix"), [("session_id", "ses-"), ("Session", "0")])
def test_table_with_one_row_per_session_is_joined(sessions_root, tmp_path, pattern, column, prefix):
    rows = [(subject, prefix + session, drug) for subject, session, drug in reversed(DRUGS)]
    path = pipelines.write_tsv(tmp_path / "visits.tsv", rows, ["subject", column, "drug"])
    samples = load_source(sessions_root / pattern, participants=str(path), label="drug")
    assert list(samples.labels) == [drug for *_, drug in DRUGS]


def test_session_without_a_row_is_unlabelled(sessions_root, tmp_path, caplog):
    pipelines.write_tsv(tmp_path / "sessions.tsv", DRUGS[::2], SESSION_COLUMNS)
    assert list(load_source(sessions_root, label="drug").labels) == ["placebo", "", "active"]
    assert "no row for sub-01 ses-2" in caplog.text


def test_table_with_one_row_per_run_is_joined(tmp_path):
    root = pipelines.write_xcpd(tmp_path / "xcp_d", RUNS[:1])
    (path := tmp_path / "runs.csv").write_text("subject,run,state\n01,2,tired\n01,1,alert\n")
    samples = load_source(root, participants=str(path), label="state")
    assert list(samples.labels) == ["alert", "tired"]
