"""Missing values and frame indices in manifests, and tables in Excel workbooks."""

import numpy as np
import openpyxl
import pandas as pd
import pytest
from support.pipelines import generate_series, get_subject_labels, load_source

from brain_decoding.errors import InputError
from brain_decoding.readers.manifest import read_manifest


def parse_manifest(directory, text):
    (directory / "m.tsv").write_text(text)
    return read_manifest(directory / "m.tsv")


@pytest.mark.parametrize("marker", ["n/a", "N/A", "#N/A", "NaN"])
def test_missing_value_is_an_empty_cell(tmp_path, marker):
    columns = ["label", "start", "stop", "split", "confounds_file", "events_file"]
    text = "\t".join(["path", *columns]) + "\na.npy" + f"\t{marker}" * len(columns)
    assert parse_manifest(tmp_path, text)[columns].to_numpy().tolist() == [[""] * len(columns)]


def test_label_that_may_be_a_missing_value_is_a_class_with_a_warning(tmp_path, caplog):
    assert list(parse_manifest(tmp_path, "path\tlabel\na.npy\tNA")["label"]) == ["NA"]
    assert "the label NA is read as a class" in caplog.text


@pytest.mark.parametrize("cell", ["5", "5.0", "5,00", "5E+00", "5.000000e+00", "05"])
def test_frame_index_may_be_any_whole_number(tmp_path, cell):
    assert list(parse_manifest(tmp_path, f"path\tstart\na.npy\t{cell}")["start"]) == ["5"]


@pytest.mark.parametrize("cell", ["5.5", "-1", "1,000", "1.000", "1e99", "inf", "five"])
def test_invalid_or_ambiguous_frame_index_is_rejected(tmp_path, cell):
    with pytest.raises(InputError, match=f"line 2: start is '{cell}'"):
        parse_manifest(tmp_path, f"path\tstart\na.npy\t{cell}")


@pytest.mark.parametrize("labels", [("left hand", "left\xa0hand"), ("1", "01")])
def test_two_spellings_of_a_label_are_rejected(tmp_path, labels):
    with pytest.raises(InputError, match=f"line 3: .* and '{labels[0]}' in the same case"):
        parse_manifest(tmp_path, "path\tlabel\na.npy\t{}\nb.npy\t{}".format(*labels))


def write_workbook(path, **sheets):
    with pd.ExcelWriter(path) as writer:
        for name, rows in sheets.items():
            pd.DataFrame([dict(enumerate(row)) for row in rows]).to_excel(
                writer, sheet_name=name, header=False, index=False
            )
    return path


@pytest.fixture
def scans_root(tmp_path):
    for subject in ("007", "8"):
        np.save(tmp_path / f"{subject}.npy", generate_series(subject))
    return tmp_path


def test_workbook_manifest_keeps_ids_and_labels_as_text(scans_root, caplog):
    rows = [["Our study"], [], ["Path", "subject", "label", "stop"]]
    rows += [["007.npy", "007", "None", None], [], ["8.npy", 8, 1, 30]]
    path = write_workbook(scans_root / "m.xlsx", notes=[["Read me"]], scans=rows, old=rows[:4])
    for source in (path, scans_root):
        samples = load_source(source)
        assert get_subject_labels(samples) == [("007", "None"), ("8", "1")]
        assert list(samples.lengths) == [40, 30]
    assert "read the sheet scans, and ignored old" in caplog.text
    with pytest.raises(InputError, match="line 7: stop is 'end'"):
        load_source(write_workbook(path, scans=[*rows, ["8.npy", 8, 1, "end"]]))


def test_workbook_participants_table_is_joined(scans_root):
    rows = [["participant_id", "group", "age"], [8, 2, 30.5], [7, "control", None]]
    options = {"participants": str(write_workbook(scans_root / "p.xlsx", subjects=rows))}
    samples = load_source(scans_root / "{subject}.npy", label="group", **options)
    assert get_subject_labels(samples) == [("007", "control"), ("8", "2")]
    assert list(samples.get_column("age")) == ["", "30.5"]


def test_damaged_workbook_is_rejected(tmp_path):
    (tmp_path / "m.xlsx").write_text("path\na.npy")
    with pytest.raises(InputError, match=r"m\.xlsx: not a valid Excel workbook"):
        load_source(tmp_path / "m.xlsx")


def test_merged_rows_of_a_workbook_share_their_value(tmp_path):
    workbook = openpyxl.Workbook()
    for row in (["path", "label"], ["a.npy", "rest"], ["b.npy"], ["c.npy"], ["d.npy", "task"]):
        workbook.active.append(row)
    workbook.active.merge_cells("B2:B3")
    workbook.save(tmp_path / "m.xlsx")
    assert list(read_manifest(tmp_path / "m.xlsx")["label"]) == ["rest", "rest", "", "task"]
