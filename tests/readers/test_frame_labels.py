"""Blocks from a file with one label per frame."""

import numpy as np
import pytest
import scipy.io
from support import pipelines
from support.pipelines import generate_series, load_source

from brain_decoding.errors import InputError

CODES = np.repeat([1.0, 2.0, np.nan, 2.0], [10, 12, 2, 16])
NAMES = ["n/a" if np.isnan(code) else ["left hand", "rest"][int(code) - 1] for code in CODES]
RANGES = [("0", "10"), ("10", "22"), ("24", "40")]
WRITERS = {
    "column.mat": lambda path: scipy.io.savemat(path, {"labels": CODES[:, None], "tr": 2}),
    "vector.npy": lambda path: np.save(path, CODES),
    "column.txt": lambda path: np.savetxt(path, CODES),
    "row.csv": lambda path: np.savetxt(path, CODES[None], delimiter=","),
    "header.csv": lambda path: np.savetxt(path, CODES, header="y", comments=""),
    "names.mat": lambda path: scipy.io.savemat(path, {"labels": np.array(NAMES, object)}),
    "names.npy": lambda path: np.save(path, NAMES),
    "names.txt": lambda path: path.write_text("\n".join(NAMES)),
    "names.tsv": lambda path: pipelines.write_tsv(path, {"chunks": 0, "Labels": NAMES}),
}


def load_blocks(directory, file_name, **options):
    np.save(directory / "run.npy", generate_series(0))
    (directory / "m.csv").write_text(f"path,events_file\nrun.npy,{file_name}\n")
    samples = load_source(directory / "m.csv", **{"delay": 0} | options)
    return [tuple(row) for row in samples.metadata[["start", "stop", "label"]].to_numpy()]


@pytest.mark.parametrize("file_name", WRITERS)
def test_consecutive_frames_with_one_label_are_a_block(tmp_path, file_name):
    WRITERS[file_name](tmp_path / file_name)
    labels = ["left hand", "rest", "rest"] if "names" in file_name else "122"
    expected = [(*frames, label) for frames, label in zip(RANGES, labels, strict=True)]
    assert load_blocks(tmp_path, file_name) == expected


def test_delay_shifts_frame_labels_and_requires_a_repetition_time(tmp_path):
    np.save(tmp_path / "y.npy", CODES)
    blocks = load_blocks(tmp_path, "y.npy", delay=4, repetition_time=2)
    assert blocks == [("2", "12", "1"), ("12", "24", "2"), ("26", "40", "2")]
    with pytest.raises(InputError, match="no repetition time"):
        load_blocks(tmp_path, "y.npy", delay=4)


def test_labels_of_dropped_frames_are_skipped(tmp_path):
    np.save(tmp_path / "y.npy", np.r_[[3] * 5, CODES])
    with pytest.raises(InputError, match="found 45 values, expected one label for each of the 40"):
        load_blocks(tmp_path, "y.npy")
    assert [block[:2] for block in load_blocks(tmp_path, "y.npy", dropped_frames=5)] == RANGES


def test_label_option_selects_among_vectors(tmp_path):
    np.savez(tmp_path / "y.npz", task=CODES, session=np.zeros(40))
    with pytest.raises(InputError, match="task, session all have one value per frame"):
        load_blocks(tmp_path, "y.npz")
    assert len(load_blocks(tmp_path, "y.npz", label="task")) == 3
