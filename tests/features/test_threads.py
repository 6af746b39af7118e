"""Each test runs in a subprocess, because the test suite is limited to one thread."""

import os
import subprocess
import sys

import pytest

SCRIPT_PREAMBLE = """
import torch
from brain_decoding.features.connectivity import ledoit_wolf, map_eigenvalues, partial_correlation
torch.manual_seed(0)
windows = torch.randn(5, 300, 160)
"""


def is_script_successful(script):
    environment = os.environ | {"OMP_NUM_THREADS": "2"}
    command = [sys.executable, "-c", SCRIPT_PREAMBLE + script]
    return subprocess.run(command, env=environment, timeout=120, check=False).returncode == 0


def test_threaded_decomposition_matches_serial_and_restores_thread_settings():
    assert is_script_successful("""
matrices, before = ledoit_wolf(windows), torch.__config__.parallel_info()
with torch.inference_mode():
    batched = map_eigenvalues(matrices.clone(), torch.log)
unbatched = torch.stack([map_eigenvalues(matrix, torch.log) for matrix in matrices])
torch.testing.assert_close(batched, unbatched, rtol=0, atol=1e-4)
assert torch.equal(batched, map_eigenvalues(matrices, torch.log))
assert torch.__config__.parallel_info() == before
torch.testing.assert_close(torch.linalg.inv(matrices) @ matrices, torch.eye(160).expand(5, -1, -1))
""")


def test_feature_caching_does_not_break_batched_inverse():
    assert is_script_successful("""
from brain_decoding import BrainDataModule
from brain_decoding.readers.simulator import SimulationConfig
from brain_decoding.features.config import FeatureConfig
before = torch.__config__.parallel_info()
simulation = SimulationConfig(subjects=6, regions=5, seed=41)
BrainDataModule(simulation=simulation, features=FeatureConfig(statistics="paper")).state
assert torch.__config__.parallel_info() == before
matrices = ledoit_wolf(windows)
torch.testing.assert_close(torch.linalg.inv(matrices) @ matrices, torch.eye(160).expand(5, -1, -1))
""")


def test_large_systems_are_solved_correctly_after_set_num_threads():
    assert is_script_successful("""
from brain_decoding.modules.ridge_path import solve_ridge_path
samples = torch.randn(400, 50).double() / 7
problem = samples @ samples.T, samples[:, :2], torch.arange(400) % 2, torch.tensor([0.1, 1.0])
expected = partial_correlation(windows), solve_ridge_path(problem[0].clone(), *problem[1:])
torch.set_num_threads(2)
torch.testing.assert_close((partial_correlation(windows), solve_ridge_path(*problem)), expected)
""")


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_map_in_threads_works_after_fork():
    assert is_script_successful("""
import os
from brain_decoding.features.threads import map_in_threads
assert map_in_threads(abs, [-1, -2]) == [1, 2]
if not os.fork():
    os._exit(map_in_threads(abs, [-3, -4]) != [3, 4])
assert os.wait()[1] == 0
""")


def test_shared_features_round_alike_on_any_number_of_threads():
    assert is_script_successful("""
import numpy as np
from brain_decoding import BrainDataModule
from brain_decoding.data.shared_features import SharedFeatures
from brain_decoding.features.config import FeatureConfig
from brain_decoding.features.threads import limit_threads
scans = [np.random.default_rng(i).normal(size=(100 + 60 * (i % 2), 200)) for i in range(12)]
features = FeatureConfig(connectivity="log_covariance", spectrum=True)
def compute_nodes():
    data = BrainDataModule.from_arrays(scans, [0, 1] * 6, np.arange(12) // 2, features=features)
    dataset = data.graphs("test")
    assert hasattr(dataset.pipeline, "spectrum_nuisance_directions")
    shared = SharedFeatures(dataset.samples, dataset.pipeline)
    return torch.stack([*shared.iter_mean_nodes(dataset.windows)])
before = torch.__config__.parallel_info()
assert torch.equal(compute_nodes(), limit_threads(1)(compute_nodes)())
assert torch.__config__.parallel_info() == before
""")


def test_iter_in_threads_keeps_order_and_reads_few_items_ahead():
    assert is_script_successful("""
from brain_decoding.features.threads import iter_in_threads
items = iter(range(100))
results = iter_in_threads(lambda item: (item, torch.get_num_threads()), items)
assert [next(results) for _ in range(10)] == [(item, 1) for item in range(10)]
assert next(items) < 16
""")
