import numpy as np
import pytest
import torch
from lightning.pytorch import Trainer
from torch_geometric.loader import DataLoader
from torch_geometric.utils import to_dense_adj

from brain_decoding.core.batch import GRAPH_INPUTS
from brain_decoding.data.datamodule import BrainDataModule
from brain_decoding.data.preparation import create_training_dataset
from brain_decoding.data.windows import choose_window_length, draw_windows
from brain_decoding.features.config import FeatureConfig
from brain_decoding.modules.classifier import Classifier
from brain_decoding.networks.transformer import GraphTransformer
from brain_decoding.readers.simulator import SimulationConfig

SMALL = SimulationConfig(subjects=6, regions=6)


def test_short_outliers_do_not_determine_window_length():
    lengths, labels = np.repeat([176, 405], 10), np.repeat(["a", "b"], 10)
    lengths[[0, 15]] = 20
    assert (
        choose_window_length(lengths, labels)
        == choose_window_length(lengths, labels, longest=True)
        == 117
    )
    assert choose_window_length(np.full(20, 30), labels, longest=True) == 30


def test_training_windows_have_fixed_length_all_starts_and_equal_sample_weights():
    data = BrainDataModule(simulation=SMALL)
    indices = data.split_plan.get_indices("train")
    windows = create_training_dataset(
        data.samples, indices, data.state, data.config, GRAPH_INPUTS
    ).windows
    drawn = draw_windows(windows, 28 * 500, np.random.default_rng(0))
    assert set(windows.lengths) == {117}
    assert set(np.unique(windows.sample_indices[drawn], return_counts=True)[1]) == {500}
    is_shortest = data.samples.lengths[windows.sample_indices[drawn]] == 176
    assert set(windows.starts[drawn][is_shortest]) == set(range(60))


@pytest.mark.parametrize("window", ["auto", "whole"])
def test_evaluation_batches_match_numpy_correlations_and_cover_each_sample(window):
    data = BrainDataModule(
        simulation=SMALL, features=FeatureConfig(length_blind=False), window=window, batch_size=5
    )
    windows = data.graphs("test").windows
    actual = torch.cat([batch.inputs["adjacency"] for batch in data.test_dataloader()])
    for matrix, index, start, length in zip(actual, *vars(windows).values(), strict=True):
        expected = np.corrcoef(data.samples.get_values(index)[start : start + length].T) - np.eye(6)
        np.testing.assert_allclose(matrix, expected, atol=1e-5)
    for index in data.split_plan.get_indices("test"):
        ends = (windows.starts + windows.lengths)[windows.sample_indices == index]
        assert ends.max() == data.samples.lengths[index]


def test_pyg_graphs_equal_dense_batches():
    data = BrainDataModule(simulation=SMALL, batch_size=4)
    sparse, dense = next(iter(DataLoader(data.graphs("val"), 4))), next(iter(data.val_dataloader()))
    adjacency = to_dense_adj(sparse.edge_index, sparse.batch, sparse.edge_weight)
    torch.testing.assert_close(adjacency, dense.inputs["adjacency"])
    assert torch.equal(sparse.y, dense.targets)


def test_scaler_zeroes_statistics_that_are_constant_up_to_rounding():
    data = BrainDataModule(simulation=SMALL, features=FeatureConfig(rows=False, statistics="paper"))
    nodes = torch.cat([batch.inputs["nodes"] for batch in data.train_dataloader()])
    std = nodes.std(dim=(0, 1))
    assert (std == 0).sum() == 2
    assert ((std[std > 0] - 1).abs() < 0.3).all()


@pytest.mark.parametrize("precision", ["32-true", "64-true"])
def test_plain_lightning_trainer_fits_and_tests(working_directory, precision):
    data = BrainDataModule(simulation=SMALL)
    sizes = {"regions": data.regions, "features": data.node_features, "classes": data.classes}
    model = Classifier(GraphTransformer(**sizes, width=8, depth=1))
    trainer = Trainer(
        max_epochs=2,
        logger=False,
        enable_checkpointing=False,
        accelerator="cpu",
        precision=precision,
    )
    trainer.fit(model, data)
    assert 0 < trainer.test(model, data)[0]["test/loss"] < 5


def test_run_length_correction_requires_windows_and_a_length_confound():
    def has_length_correction(**options):
        return hasattr(
            BrainDataModule(**options).state.pipeline, "connectivity_nuisance_directions"
        )

    assert has_length_correction(simulation=SMALL)
    assert not has_length_correction(simulation=SMALL, window="whole")
    assert not has_length_correction(simulation=SimulationConfig(subjects=6, regions=6, frames=50))


def test_run_length_correction_preserves_symmetry_and_zero_rows():
    windows = torch.randn(3, 117, 6).index_fill(2, torch.tensor(1), 5.0)
    adjacency = BrainDataModule(simulation=SMALL).state.pipeline(windows)["adjacency"]
    torch.testing.assert_close(adjacency, adjacency.mT)
    assert adjacency.count_nonzero() == 3 * 5 * 4
