"""NeuroGraph's resting-state data sets, and the subject ids that a user supplies for them."""

import numpy as np
import pandas as pd
import pytest
import torch
from support.files import write_neurograph
from support.pipelines import create_parent, load_source
from torch_geometric.datasets import NeuroGraphDataset

from brain_decoding.errors import InputError
from brain_decoding.readers import downloads
from brain_decoding.readers.sources import SourceConfig, load_samples
from brain_decoding.splitting.config import SplitConfig
from brain_decoding.splitting.groups import compute_group_ids

LABELS = {
    "HCPGender": ([1, 0, 0, 1], ["M", "F", "F", "M"]),
    "HCPAge": ([2, 0, 1, 1], ["31-35", "22-25", "26-30", "26-30"]),
    "HCPFI": ([20.0, 7.0, 20.0, 24.0], ["20.0", "7.0", "20.0", "24.0"]),
    "HCPWM": ([112.89, np.nan, 78.08, 100.0], ["112.89", "", "78.08", "100.0"]),
}


def test_urls_are_those_of_pyg():
    assert NeuroGraphDataset.filenames == downloads.NEUROGRAPH_ARCHIVES
    assert f"{NeuroGraphDataset.url}/" == downloads.NEUROGRAPH_URL


@pytest.mark.parametrize("name", LABELS)
def test_published_and_reprocessed_files_have_the_same_samples(tmp_path, name, caplog):
    values, expected = LABELS[name]
    matrices = write_neurograph(tmp_path / f"{name}.pt", values)
    # With its raw file in place, PyG downloads nothing, and writes processed/data.pt.
    create_parent(tmp_path / name / "raw/data.pt").hardlink_to(tmp_path / f"{name}.pt")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(NeuroGraphDataset, "download", pytest.fail)
        patch.setattr(
            "torch_geometric.io.fs.torch_load", lambda path: torch.load(path, weights_only=False)
        )
        NeuroGraphDataset(str(tmp_path), name)
    for path in (f"{name}.pt", f"{name}/raw/data.pt", f"{name}/processed/data.pt"):
        samples = load_source(tmp_path / path)
        assert np.array_equal(samples.values, matrices.flatten(0, 1))
        assert list(samples.labels) == expected
        assert samples.is_regression == (name in ("HCPFI", "HCPWM"))
        assert list(compute_group_ids(samples, SplitConfig())) == [0, 1, 2, 3]
    assert "twins and siblings" in caplog.text


def test_measurement_may_be_read_as_classes_on_request(tmp_path):
    write_neurograph(path := tmp_path / "HCPFI.pt", LABELS["HCPFI"][0])
    assert not load_samples(SourceConfig(str(path), target_type="classification")).is_regression


@pytest.mark.parametrize(
    ("name", "values", "message"),
    [
        ("graphs", [0, 1, 1], "Name it after one of HCPTask, HCPGender"),
        ("graphs", [3.0, 24.0], "from 3 to 24, are not the seven tasks"),
        ("HCPGender", [0, 1, 2], "those of HCPGender are the integers 0 to 1"),
    ],
)
def test_labels_of_unknown_meaning_are_rejected(tmp_path, name, values, message):
    write_neurograph(tmp_path / f"{name}.pt", values)
    with pytest.raises(InputError, match=message):
        load_source(tmp_path / f"{name}.pt")


@pytest.fixture
def graph_table():
    """The subjects of the graphs of `LABELS`, in another order."""
    columns = {"Graph": [3, 0, 1, 2], "Subject": [100400, 100100, 100200, 100300]}
    return pd.DataFrame(columns | {"Gender": list("MMFF"), "PMAT24_A_CR": [24, 20, 7, 20]})


def load_with_table(directory, name, table, **options):
    write_neurograph(directory / f"{name}.pt", LABELS[name][0])
    table.to_csv(path := directory / "graphs.csv", index=False)
    return load_source(directory / f"{name}.pt", participants=str(path), **options)


@pytest.mark.parametrize("has_own_table", [False, True])
@pytest.mark.parametrize(("name", "covariate"), [("HCPFI", "Gender"), ("HCPGender", "PMAT24_A_CR")])
def test_supplied_families_are_the_groups(
    tmp_path, graph_table, name, covariate, has_own_table, caplog
):
    families = graph_table.assign(Family_ID=["51_81", "51_81", "52_82", "53_83"])
    families.to_csv(path := tmp_path / "restricted.csv", index=False)
    if has_own_table:
        samples = load_with_table(tmp_path, name, graph_table, families=str(path))
    else:
        samples = load_with_table(tmp_path, name, families)
    assert list(samples.metadata) == ["path", "subject", "label", covariate, "family"]
    assert list(samples.get_column("subject")) == ["100100", "100200", "100300", "100400"]
    assert list(samples.labels) == LABELS[name][1]
    assert list(compute_group_ids(samples, SplitConfig())) == [0, 1, 2, 0]
    assert "twins" not in caplog.text


@pytest.mark.parametrize(
    ("name", "graphs", "message"),
    [
        (
            "HCPGender",
            [3, 1, 0, 2],
            "line 4: Gender is 'F', but the label of HCPGender.pt#0 is 'M'",
        ),
        ("HCPFI", [3, 1, 0, 2], "line 4: PMAT24_A_CR is '7', but the label of HCPFI.pt#0"),
        ("HCPFI", [4, 1, 2, 3], "one row for each graph from 0 to 3"),
        ("HCPFI", None, "needs the columns graph"),
    ],
)
def test_table_that_does_not_match_the_graphs_is_rejected(
    tmp_path, graph_table, name, graphs, message
):
    table = graph_table.assign(Graph=graphs).dropna(axis=1)
    with pytest.raises(InputError, match=message):
        load_with_table(tmp_path, name, table)


def test_families_need_subject_ids(tmp_path):
    write_neurograph(path := tmp_path / "HCPAge.pt", LABELS["HCPAge"][0])
    with pytest.raises(InputError, match="families` needs subject ids"):
        load_source(path, families="restricted.csv")
