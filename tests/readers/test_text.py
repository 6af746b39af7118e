"""Reading scans and manifests from text files."""

import csv

import numpy as np
import pandas as pd
import pytest
from support.pipelines import write_confounds

from brain_decoding.errors import InputError
from brain_decoding.readers.formats import read_scan
from brain_decoding.readers.manifest import read_manifest
from brain_decoding.readers.options import ReadOptions

SERIES = np.random.default_rng(0).normal(size=(12, 4)).round(4)
REGION_NAMES = ["V1", "área 2", "3a", "PFC"]
NAMED_TABLE, NUMBERED_TABLE = pd.DataFrame(SERIES, columns=REGION_NAMES), pd.DataFrame(SERIES)
HEADERLESS_CSV = NUMBERED_TABLE.to_csv(index=False, header=False)
ROISTATS_INDEX = pd.MultiIndex.from_product(
    [["run.nii"], [f"{frame}[?]" for frame in range(12)]], names=["File", "Sub-brick"]
)
MEAN_NAMES = [f"Mean_{label}" for label in (2001, 2002, 2101, 2102)]
ROISTATS_TEXT = (  # with -nzvoxels, which adds a count to each mean
    pd.DataFrame(
        np.insert(SERIES, range(1, 5), 27, axis=1),
        ROISTATS_INDEX,
        [f"{statistic}_{name[5:]}  " for name in MEAN_NAMES for statistic in ("Mean", "NZcount")],
    ).to_csv(sep="\t")
)
ROISTATS_1D_TEXT = "\t".join(["#File\tSub-brick\n#", *MEAN_NAMES]) + "".join(
    f"\n#run.nii\t{frame}[?]\n\t{line}"
    for frame, line in enumerate(HEADERLESS_CSV.replace(",", "\t").splitlines())
)


def read_from_text(tmp_path, text, kind="series", **options):
    (tmp_path / "scan.csv").write_bytes(text.encode())
    return read_scan(tmp_path / "scan.csv", kind, ReadOptions(**options))


@pytest.mark.parametrize(
    ("text", "names"),
    [
        (HEADERLESS_CSV, None),
        (HEADERLESS_CSV.replace(",", "   "), None),
        (HEADERLESS_CSV.replace(",", "\t").replace("\n", "\t\r\n"), None),
        ("# made by a pipeline\n" + HEADERLESS_CSV + "\n\n", None),
        ("#1\t#2\t#3\t#4\n" + HEADERLESS_CSV.replace(",", "\t"), list("1234")),
        (NUMBERED_TABLE.to_csv(index=False), None),
        (NUMBERED_TABLE.to_csv(), None),
        (NUMBERED_TABLE.to_csv(header=False), None),
        ("10,11,26,49\n" + HEADERLESS_CSV, ["10", "11", "26", "49"]),
        ("1002,1003,49,12.0\n" + HEADERLESS_CSV, ["1002", "1003", "49", "12.0"]),
        ("1.0,2.0,3.0,4.0\n" + HEADERLESS_CSV, list("1234")),
        (
            NAMED_TABLE.assign(Time=(np.arange(12) * 0.72).round(1)).to_csv(index=False),
            REGION_NAMES,
        ),
        (NAMED_TABLE.assign(frame=np.r_[0:5, 7:14]).to_csv(index=False), REGION_NAMES),
        (f"# {','.join(REGION_NAMES)}\n" + HEADERLESS_CSV, REGION_NAMES),
        (NAMED_TABLE.assign(seconds=np.arange(12) * 0.72).to_csv(), REGION_NAMES),
        (NAMED_TABLE.to_csv(), REGION_NAMES),
        (
            NAMED_TABLE.to_csv(sep=" ", index_label=False, quoting=csv.QUOTE_NONNUMERIC),
            REGION_NAMES,
        ),
        (NAMED_TABLE.set_axis(ROISTATS_INDEX).to_csv(sep="\t"), REGION_NAMES),
        (NAMED_TABLE.to_csv(index_label=False), REGION_NAMES),
        (f"#{','.join(MEAN_NAMES)}\n{HEADERLESS_CSV}", MEAN_NAMES),
        (f"#{'  ,'.join(MEAN_NAMES)}  \n{HEADERLESS_CSV}", MEAN_NAMES),
        (ROISTATS_TEXT, MEAN_NAMES),
        (ROISTATS_1D_TEXT, MEAN_NAMES),
        ("\ufeff" + NAMED_TABLE.to_csv(index=False, sep=";", decimal=","), REGION_NAMES),
        ("My scan,,,\n" + NAMED_TABLE.to_csv(index=False), REGION_NAMES),
    ],
)
def test_series_values_are_independent_of_text_format(tmp_path, text, names):
    scan = read_from_text(tmp_path, text)
    np.testing.assert_allclose(scan.values, SERIES, rtol=1e-6)
    assert scan.region_names == names


@pytest.mark.parametrize("baseline", [0, 9000])
def test_header_of_unsorted_ids_is_distinguished_from_integer_data(tmp_path, baseline):
    rng = np.random.default_rng(0)
    values, ids = baseline + rng.integers(-90, 90, (40, 30)), rng.permutation(30) * 2 + 1
    scan = read_from_text(tmp_path, pd.DataFrame(values, columns=ids).to_csv(index=False))
    np.testing.assert_array_equal(scan.values, values)
    assert scan.region_names == list(map(str, ids))
    values[0] = baseline * 1.2 + rng.permutation(30) - 15  # a non-steady-state frame
    headerless = read_from_text(tmp_path, pd.DataFrame(values).to_csv(index=False, header=False))
    np.testing.assert_array_equal(headerless.values, values)


@pytest.mark.parametrize("ids", [None, [1, 2, 3, 4], [10, 11, 26, 49]])
def test_netts_rows_are_regions_with_optional_labels(tmp_path, ids):
    table = pd.DataFrame(SERIES.T, ids)
    table.to_csv(tmp_path / "x.netts", sep="\t", header=False, index=bool(ids), float_format="%.4e")
    scan = read_scan(tmp_path / "x.netts", "series", ReadOptions())
    np.testing.assert_allclose(scan.values, SERIES, rtol=1e-6)
    assert scan.region_names == (ids and list(map(str, ids)))


@pytest.mark.parametrize(
    "name", ["sub-1_task-a_desc-confounds_timeseries.tsv", "sub-1_task-a_events.tsv", "moved.tsv"]
)
def test_confounds_and_events_are_rejected_as_scans(tmp_path, name):
    with pytest.raises(InputError, match="confounds"):
        read_scan(write_confounds(tmp_path / name, 30), "series", ReadOptions())


def test_workbook_is_rejected_as_a_scan(tmp_path):
    NAMED_TABLE.to_excel(tmp_path / "scan.xlsx")
    with pytest.raises(InputError, match=r"cannot be a workbook\. Save the sheet as CSV"):
        read_scan(tmp_path / "scan.xlsx", "series", ReadOptions())


def test_roistats_columns_are_named_by_label(tmp_path):
    lines = [f"{mean[5:]}\t{name}\n" for mean, name in zip(MEAN_NAMES, REGION_NAMES, strict=True)]
    (lookup := tmp_path / "names.txt").write_text("".join([*lines, "1\tother"]), "utf-8")
    scan = read_from_text(tmp_path, ROISTATS_TEXT, region_names=str(lookup))
    assert scan.region_names == REGION_NAMES


def test_header_and_index_options_override_detection(tmp_path):
    values = np.vstack([range(4), SERIES])
    text = pd.DataFrame(values).to_csv(index=False, header=False)
    assert len(read_from_text(tmp_path, text, header=False).values) == 13
    np.testing.assert_allclose(
        read_from_text(tmp_path, HEADERLESS_CSV, index=True).values, SERIES[:, 1:], rtol=1e-6
    )


def test_layout_option_transposes_the_table(tmp_path):
    scan = read_from_text(tmp_path, NAMED_TABLE.T.to_csv(), layout="regions_by_frames")
    np.testing.assert_allclose(scan.values, SERIES, rtol=1e-6)
    assert scan.region_names == REGION_NAMES


@pytest.mark.parametrize("column", range(4))
@pytest.mark.parametrize("marker", ["n/a", "nan", ""])
def test_missing_region_is_filled_with_zeros(tmp_path, marker, column):
    incomplete = NAMED_TABLE.copy()
    incomplete.iloc[:, column] = np.nan
    scan = read_from_text(tmp_path, incomplete.to_csv(index=False, na_rep=marker))
    np.testing.assert_allclose(scan.values, incomplete.fillna(0), rtol=1e-6)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (HEADERLESS_CSV[:-20], "line 12: found 2 values"),
        (HEADERLESS_CSV.replace(str(SERIES[3, 1]), "oops"), "line 4.*oops"),
        (HEADERLESS_CSV.replace(str(SERIES[0, 1]), "oops"), "line 1.*oops"),
        (HEADERLESS_CSV.replace(str(SERIES[0, 0]), "#DIV/0!"), "line 1.*#DIV"),
        ("a,b\n", "no numbers"),
        ('a,b\n"1,000.5",2.5\n"1,001.5",3.5\n', "line 2: '1,000.5' is not a number"),
        ("a;b\n1,5;2,5\n1,5;9.250\n", "one decimal mark"),
        ("", "empty"),
    ],
)
def test_malformed_text_error_names_line_and_cause(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        read_from_text(tmp_path, text)


def test_row_of_empty_cells_is_kept_as_a_frame(tmp_path):
    incomplete = NAMED_TABLE.copy()
    incomplete.iloc[3] = np.nan
    np.testing.assert_allclose(
        read_from_text(tmp_path, incomplete.to_csv(index=False)).values, incomplete, rtol=1e-6
    )


def test_fisher_z_matrix_requires_fisher_z_option(tmp_path):
    correlations = np.array([[1, 0.95, 0], [0.95, 1, -0.2], [0, -0.2, 1]])
    with np.errstate(divide="ignore"):
        text = pd.DataFrame(np.arctanh(correlations), list("abc"), list("abc")).to_csv()
    with pytest.raises(InputError, match="Fisher z"):
        read_from_text(tmp_path, text, "connectivity")
    scan = read_from_text(tmp_path, text, "connectivity", fisher_z=True)
    np.testing.assert_allclose(scan.values, correlations - np.eye(3), atol=1e-6)


def test_int16_array_is_converted_to_float32(tmp_path):
    np.save(tmp_path / "scan.npy", (30000 + 100 * SERIES).astype(np.int16))
    assert read_scan(tmp_path / "scan.npy", "series", ReadOptions()).values.dtype == np.float32


def test_array_above_region_limit_is_rejected(tmp_path):
    np.save(tmp_path / "scan.npy", np.zeros((2, 91282), np.int8))
    with pytest.raises(InputError, match="Parcellate"):
        read_scan(tmp_path / "scan.npy", "series", ReadOptions())


MANIFEST = "path,subject,label,start\na.npy,007,None,0\nb.npy,7,é,30\n"


@pytest.mark.parametrize(
    "text",
    [
        MANIFEST,
        MANIFEST.replace(",", ";").replace("\n", "\r\n"),
        "\ufeff" + MANIFEST.replace(",", "\t"),
        MANIFEST.replace("path,subject", " Path , SUBJECT"),
        "My study,,,\n\n" + MANIFEST + ",,,\n",
        MANIFEST.replace("30", "30.0").replace("é", "e\u0301"),
        ",path,subject,label,start\n0,a.npy,007,None,0\n1,b.npy,7,é,30\n",
    ],
)
def test_manifest_is_independent_of_text_format(tmp_path, text):
    (tmp_path / "m.csv").write_bytes(text.encode())
    table = read_manifest(tmp_path / "m.csv")
    assert list(table) == ["path", "subject", "label", "start"]
    assert table.to_numpy().tolist() == [["a.npy", "007", "None", "0"], ["b.npy", "7", "é", "30"]]


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (MANIFEST.replace("30", "-3").encode(), "line 3: start is '-3'"),
        (MANIFEST.replace("é", "none").encode(), "same case"),
        (MANIFEST.replace(",7,", ",sub-007,").encode(), "sub- in all its rows or none"),
        (MANIFEST.replace(",30", "").encode(), "line 3: found 3 cells"),
        (MANIFEST.replace("start", "label").encode(), "appears twice"),
        (MANIFEST.encode("utf-16"), "UTF-8"),
    ],
)
def test_invalid_manifest_is_rejected(tmp_path, contents, message):
    (tmp_path / "m.csv").write_bytes(contents)
    with pytest.raises(InputError, match=message):
        read_manifest(tmp_path / "m.csv")


def test_real_text_files_match_numpy_loadtxt(real_data_directory):
    abide = next((real_data_directory / "formats/abide").glob("*.1D"))
    giga = next((real_data_directory / "formats/giga_connectome").rglob("*timeseries.tsv"))
    for path in (abide, giga):
        actual = read_scan(path, "series", ReadOptions()).values
        np.testing.assert_allclose(actual, np.loadtxt(path, skiprows=1), rtol=1e-6)


def test_real_netts_file_is_read_as_regions_by_frames(real_data_directory):
    [path] = (real_data_directory / "formats/afni").glob("*.netts")
    actual = read_scan(path, "series", ReadOptions()).values
    np.testing.assert_array_equal(actual, np.loadtxt(path).T.astype(np.float32))


def test_commented_units_row_does_not_replace_the_region_names(tmp_path):
    (path := tmp_path / "a.csv").write_text("# a,b,c,d\n# au,au,au,au\n" + HEADERLESS_CSV)
    assert read_scan(path, "series", ReadOptions()).region_names == list("abcd")
