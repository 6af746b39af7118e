"""Columns that are not regions are dropped, and lookup tables name the others."""

import numpy as np
import pandas as pd
import pytest
from support.pipelines import REGION_NAMES, generate_series, load_source, write_tsv

from brain_decoding.errors import InputError
from brain_decoding.readers.in_memory import read_arrays
from brain_decoding.readers.options import ReadOptions
from brain_decoding.readers.region_names import read_region_names

SERIES = generate_series(0)
TABLE, NOISE = pd.DataFrame(SERIES, columns=REGION_NAMES), generate_series(1)[:, 0]
CODES = np.repeat([1, 2, 1, 3], 10)


@pytest.mark.parametrize("position", [0, 3, 6])
@pytest.mark.parametrize(
    ("name", "column"),
    [
        ("GlobSig", SERIES.mean(axis=1)),
        ("White Matter", NOISE),
        ("trans_x_derivative1", np.r_[np.nan, NOISE[1:]]),
        ("a_comp_cor_00", NOISE),
        ("time", np.tile(np.arange(20), 2)),
        ("label", CODES),
        ("subject_id", "sub-01"),
        ("condition", np.where(CODES == 1, "face", "house")),
    ],
)
def test_named_non_region_is_dropped_and_reported(tmp_path, caplog, name, column, position):
    table = TABLE.copy()
    table.insert(position, name, column)
    write_tsv(tmp_path / "x.tsv", table)
    for samples in (load_source(tmp_path / "*.tsv"), read_arrays([table], "series", ReadOptions())):
        np.testing.assert_array_equal(samples.values, SERIES)
        assert samples.space.names == REGION_NAMES
    assert f"X[0]: Dropped columns that are not regions: {name}." in caplog.text


def test_regions_with_similar_names_are_kept(tmp_path):
    names = ["Left-Cerebral-White-Matter", "Globus pallidus", "TE1a", "TF", "T_1", "Subiculum"]
    assert load_source(write_tsv(tmp_path / "x.tsv", SERIES, names)).space.names == names


def test_match_regions_false_keeps_named_non_regions(tmp_path):
    path = write_tsv(tmp_path / "x.tsv", TABLE.assign(csf=NOISE))
    assert load_source(path, match_regions=False).space.size == 7


def test_non_region_is_dropped_from_both_axes_of_a_matrix(tmp_path):
    path = write_tsv(tmp_path / "x.tsv", TABLE.assign(CSF=NOISE).corr(), index=True)
    expected = np.corrcoef(SERIES.T) - np.eye(6)
    np.testing.assert_allclose(load_source(path, "connectivity").values, expected, atol=1e-6)


def test_lookup_table_identifies_a_non_region(tmp_path):
    np.save(tmp_path / "x.npy", np.c_[NOISE, SERIES])
    (names := tmp_path / "names.txt").write_text("\n".join(["global_signal", *REGION_NAMES]))
    samples = load_source(tmp_path / "x.npy", region_names=str(names))
    np.testing.assert_array_equal(samples.values, SERIES)


@pytest.mark.parametrize("values", [np.c_[np.arange(40) * 0.72, SERIES], np.c_[SERIES, CODES]])
def test_unnamed_time_or_label_column_is_dropped(tmp_path, values):
    np.save(tmp_path / "x.npy", values)
    np.testing.assert_array_equal(load_source(tmp_path).values, SERIES)


def test_unnamed_global_signal_is_reported(tmp_path, caplog):
    np.save(tmp_path / "x.npy", np.c_[SERIES, SERIES.mean(axis=1)])
    load_source(tmp_path)
    assert "column 7 is the mean of the other columns" in caplog.text


def test_table_of_mostly_nuisance_columns_is_rejected(tmp_path):
    path = write_tsv(tmp_path / "x.tsv", SERIES[:, :3], ["csf", "wm", "other"])
    with pytest.raises(InputError, match="columns csf, wm are confounds"):
        load_source(path)


@pytest.mark.parametrize(
    ("text", "ids"),
    [
        ("FAG\tPre_L\t2001\nFAD\tPre_R\t2002\n", [2001, 2002]),
        ("FAG Pre_L 2001\nFAD Pre_R 2002\n", [2001, 2002]),
        ("Pre_L,2002\nPre_R,2001\n", [2002, 2001]),
        ("Pre_L\t-38.5\t-5\t50\nPre_R\t41\t-8\t52\n", None),
        ("#No. Label Name: R G B A\n\n7 Pre_L 1 2 3 0\n# right\n9 Pre_R 4 5 6 0\n", [7, 9]),
    ],
)
def test_headerless_lookup_table_gives_names_and_ids(tmp_path, text, ids):
    (path := tmp_path / "labels.txt").write_text(text)
    assert read_region_names(path) == (["Pre_L", "Pre_R"], ids)


@pytest.mark.parametrize(
    "names", [["Region 2", "Region 1"], ["Left amygdala", "Insular region"], ["Vis 1", "Motor 1"]]
)
def test_list_of_names_keeps_words_and_numbers(tmp_path, names):
    (path := tmp_path / "labels.txt").write_text("\n".join(names))
    assert read_region_names(path) == (names, None)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("FAG\tPre_L\t2001\nFAD\tPre_R\tn/a\n", "Add a header row"),
        ("Pre_L,2001,checked\nPre_R,2002,checked\n", "Add a header row"),
        ("index,name\n", "a header and no regions"),
        ("index,name\n1,Pre_L\n2,\n", "line 3: the region has no name"),
    ],
)
def test_ambiguous_or_incomplete_lookup_table_is_rejected(tmp_path, text, message):
    (path := tmp_path / "labels.txt").write_text(text)
    with pytest.raises(InputError, match=message):
        read_region_names(path)
