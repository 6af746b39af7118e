"""Property tests: text formatting does not affect values, and bad input raises `InputError`."""

import contextlib
import csv
import gzip
import io

import numpy as np
import pandas as pd
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from brain_decoding.errors import InputError
from brain_decoding.readers.formats import read_scan
from brain_decoding.readers.manifest import read_manifest
from brain_decoding.readers.options import ReadOptions

deterministic_settings = settings(
    max_examples=150,
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
dialects = st.fixed_dictionaries(
    {
        "delimiter": st.sampled_from(",;\t"),
        "line_ending": st.sampled_from(["\n", "\r\n", "\r"]),
        "quoting": st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
        "leading_rows": st.sampled_from([[], [[]], [["My study"], []]]),
        "trailing_rows": st.sampled_from([[], [[], []], [["", ""]]]),
        "encoding": st.sampled_from(["utf-8", "utf-8-sig"]),
    }
)
cell_texts = st.text("abzÉé0_- ,'\"", min_size=1, max_size=6).map(lambda text: f"r{text}x")


def write_rows(path, rows, delimiter, line_ending, quoting, leading_rows, trailing_rows, encoding):
    text = io.StringIO()
    writer = csv.writer(text, delimiter=delimiter, lineterminator=line_ending, quoting=quoting)
    writer.writerows([*leading_rows, *rows, *trailing_rows])
    contents = text.getvalue().encode(encoding)
    path.write_bytes(gzip.compress(contents) if path.suffix == ".gz" else contents)
    return path


@pytest.fixture(scope="module")
def work_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("properties")


@deterministic_settings
@given(
    dialects,
    st.tuples(st.integers(6, 12), st.integers(2, 9)),
    st.integers(0, 99),
    st.sampled_from(["none", "names", "sequential", "ids"]),
    st.sampled_from(["{:.4f}", "{!r}", "{:.18e}"]),
    st.sampled_from([1e-6, 1, 10_000]),
    st.tuples(st.booleans(), st.booleans(), st.booleans()),
)
def test_series_round_trips_in_any_text_format(
    work_directory, dialect, shape, seed, header, number_format, scale, flags
):
    has_index, has_decimal_comma, is_compressed = flags
    scale = max(scale, 1) if number_format == "{:.4f}" else scale
    values = np.random.default_rng(seed).normal(size=shape) * scale
    rows = [[number_format.format(value) for value in frame] for frame in values.tolist()]
    expected = np.array(rows, dtype=float).astype(np.float32)
    if has_decimal_comma and dialect["delimiter"] != ",":
        rows = [[cell.replace(".", ",") for cell in row] for row in rows]
    names = {
        "names": [f"área {region}" for region in range(shape[1])],
        "ids": [str(1001 + 7 * region) for region in range(shape[1])],
    }.get(header)
    header_rows = [] if header == "none" else [names or list(range(shape[1]))]
    if has_index:
        header_rows, rows = (
            [["", *row] for row in header_rows],
            [[n, *row] for n, row in enumerate(rows)],
        )
    path = write_rows(
        work_directory / ("scan.csv.gz" if is_compressed else "scan.csv"),
        header_rows + rows,
        **dialect,
    )
    scan = read_scan(path, "series", ReadOptions())
    np.testing.assert_array_equal(scan.values, expected)
    assert scan.region_names == names


@deterministic_settings
@given(
    dialects,
    st.lists(
        st.tuples(
            cell_texts,
            st.sampled_from(["007", "7", "1e3", "é"]),
            st.sampled_from(["None", "NA", ""]),
            cell_texts,
        ),
        min_size=3,
        max_size=6,
    ),
    st.sampled_from([str, str.upper, lambda name: f" {name.title()} "]),
)
def test_manifest_round_trips_in_any_text_format(work_directory, dialect, rows, format_name):
    header = [*map(format_name, ("path", "subject", "label")), "Site"]
    table = read_manifest(write_rows(work_directory / "m.csv", [header, *rows], **dialect))
    expected = pd.DataFrame(rows, columns=["path", "subject", "label", "Site"], dtype=str)
    pd.testing.assert_frame_equal(table.reset_index(drop=True), expected)


TOKENS = ["1", "0", "2.5", "-", "e", "1e999", "nan", "n/a", "a", "path", "label", "start", "#", '"']
TOKENS += [",", ",", ";", "\t", " ", "\n", "\n", "\r", "\0", "²", "\u2028", "1,2\n", "3.5,4\n"]


@settings(deterministic_settings, max_examples=600)
@given(st.lists(st.sampled_from(TOKENS), max_size=25).map("".join), st.booleans())
def test_arbitrary_text_is_read_or_raises_input_error(work_directory, text, is_matrix):
    (path := work_directory / "any.csv").write_bytes(text.encode())
    with contextlib.suppress(InputError):
        scan = read_scan(path, "connectivity" if is_matrix else "series", ReadOptions())
        assert scan.values.dtype == np.float32
        assert min(scan.values.shape) >= 2
    with contextlib.suppress(InputError):
        assert (read_manifest(path)["path"] != "").all()
