"""Synchronous runs, and the pretraining data made from them. All data are simulated."""

import numpy as np
import pandas as pd
import pytest
import torch

from brain_decoding.core.feature_space import FeatureSpace
from brain_decoding.core.provenance import DataSource
from brain_decoding.core.samples import Run, SampleSet
from brain_decoding.data.datamodule import BrainDataModule
from brain_decoding.data.partner_dataset import create_partner_datasets
from brain_decoding.data.partners import average_runs, find_partners
from brain_decoding.data.run_graphs import RunGraphs
from brain_decoding.data.run_normalization import RunNormalizer
from brain_decoding.data.windows import Windows, choose_response_length
from brain_decoding.splitting.config import SplitConfig

FRAME_COUNT, REGION_COUNT = 200, 30


def create_runs(arrays, censored_frames=None):
    runs = [Run(len(array), (censored_frames or {}).get(i, [])) for i, array in enumerate(arrays)]
    values = [array[run.get_frame_indices()] for array, run in zip(arrays, runs, strict=True)]
    return SampleSet.from_runs(
        runs,
        np.concatenate(values).astype(np.float32),
        source=DataSource(""),
        metadata=pd.DataFrame({"path": list(map(str, range(len(runs))))}),
        kind="series",
        space=FeatureSpace(arrays[0].shape[1]),
    )


def simulate_designs(run_count, signal):
    """Even and odd runs share different evoked responses."""
    rng = np.random.default_rng(0)
    evoked = signal * rng.normal(size=(2, FRAME_COUNT // 10, REGION_COUNT)).repeat(10, axis=1)
    return [evoked[i % 2] + rng.normal(size=evoked[0].shape) for i in range(run_count)]


def test_partners_share_the_design_and_not_the_group():
    indices, groups = np.arange(20), np.arange(20) // 4
    runs = create_runs(simulate_designs(20, 0.5), {0: list(range(25, 40))})
    for index, partners in enumerate(find_partners(runs, groups, indices, indices[:16])):
        is_expected = (indices % 2 == index % 2) & (groups != groups[index]) & (indices < 16)
        assert sorted(partners) == indices[is_expected].tolist()


def test_independent_runs_with_one_start_transient_rarely_have_partners():
    transient, indices = 9 * np.exp(-np.arange(FRAME_COUNT) / 2)[:, None], np.arange(600)
    runs = create_runs([run + transient for run in simulate_designs(600, 0)])
    assert (
        np.mean([len(each) > 0 for each in find_partners(runs, indices, indices, indices)]) < 0.05
    )


def test_short_runs_have_partners():
    runs, indices = create_runs([run[:56] for run in simulate_designs(8, 2)]), np.arange(8)
    assert sorted(find_partners(runs, indices, indices, indices)[0]) == [2, 4, 6]


def test_average_aligns_censored_and_shorter_runs_by_time():
    arrays = [np.random.default_rng(i).normal(size=(n, 3)) for i, n in enumerate((8, 10, 5))]
    actual = average_runs(create_runs(arrays, {0: [1], 1: [2, 3]}), 0, np.array([1, 2]))
    stacked = np.stack([arrays[0], arrays[1][:8], np.r_[arrays[2], np.full((3, 3), np.nan)]])
    stacked[1, 2:4] = np.nan
    np.testing.assert_allclose(actual, np.delete(np.nanmean(stacked, axis=0), 1, 0), atol=1e-6)


def create_block_data(directory, input_names=("activation",), **options):
    rows = []
    for index, run in enumerate(simulate_designs(12, 0.5)):
        np.save(directory / f"{index}.npy", run[: FRAME_COUNT - 50 * (index % 2)])
        cells = {"path": f"{index}.npy", "subject": f"s{index // 2}"}
        for start, label in zip((30, 90), np.roll(["a", "b"], index), strict=True):
            rows.append(cells | {"label": label, "start": start, "stop": start + 10})
    pd.DataFrame(rows).to_csv(directory / "scans.csv", index=False)
    data = BrainDataModule(str(directory / "scans.csv"), window="response", **options)
    data.input_names = input_names
    return data


@pytest.mark.parametrize("split_by", ["subject", "scan"])
def test_pretraining_covers_training_runs_and_no_held_out_frame(tmp_path, split_by):
    data = create_block_data(tmp_path, split=SplitConfig(by=split_by, val=0.2))
    samples, plan = data.samples, data.split_plan
    dataset, _ = create_partner_datasets(samples, plan, data.state, ["activation"])

    def collect_frames(source, indices, starts, lengths):
        ranges = zip(source.offsets[indices] + starts, lengths, strict=True)
        return {row for first, length in ranges for row in range(first, first + length)}

    windows, held_out = dataset.windows, plan.get_indices("val", "test")
    used = collect_frames(dataset.samples, windows.sample_indices, windows.starts, windows.lengths)
    assert not used & collect_frames(samples, held_out, 0, samples.lengths[held_out])
    if split_by == "subject":
        run_indices = set(samples.views[plan.splits == "train", 0])
        assert len(used) == sum(samples.runs[index].length for index in run_indices)


@pytest.mark.parametrize("name", ["run_graph", "subject_graph"])
def test_run_graphs_are_correlations_of_equally_many_frames(tmp_path, name):
    data = create_block_data(tmp_path, ("activation", name))
    normalizer = RunNormalizer(data.samples, data.state.pipeline)
    shortest = len(normalizer.normalize_run(1))
    assert shortest < len(normalizer.normalize_run(0))
    graphs = [np.corrcoef(normalizer.normalize_run(index)[:shortest].T) for index in (0, 1)]
    expected = graphs[0] if name == "run_graph" else np.mean(graphs, axis=0)
    actual = RunGraphs(normalizer).compute_input(name, Windows(*np.array([[0], [0], [10]])))
    torch.testing.assert_close(actual[0], torch.tensor(expected - np.eye(REGION_COUNT)).float())


@pytest.mark.parametrize(
    ("length", "repetition_time", "expected"),
    [(300, 0.72, 22), (300, 2, 8), (300, None, 16), (300, 8, 4), (6, 0.72, 6)],
)
def test_response_window_lasts_16_seconds(length, repetition_time, expected):
    lengths, labels = np.array([length, 400, 2]), np.array(["a", "b", ""])
    assert choose_response_length(lengths, labels, repetition_time) == expected
