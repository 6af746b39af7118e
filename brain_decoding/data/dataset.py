"""Windows of a `SampleSet` as a dataset of network inputs."""

from collections.abc import Iterator, Sequence
from copy import copy
from itertools import repeat
from typing import TYPE_CHECKING, Self

import numpy as np
import torch
from torch import Tensor

from brain_decoding.core.batch import GRAPH_INPUTS, RUN_GRAPH_INPUTS, Batch, InputName
from brain_decoding.core.samples import SampleSet
from brain_decoding.core.targets import TargetSpec
from brain_decoding.data.adjacency_cache import AdjacencyCache
from brain_decoding.data.covariates.model import CovariateModel
from brain_decoding.data.descriptors import DescriptorStore
from brain_decoding.data.run_graphs import RunGraphs
from brain_decoding.data.run_normalization import RunNormalizer
from brain_decoding.data.window_batches import CPU, Segment, iter_window_batches
from brain_decoding.data.windows import Windows
from brain_decoding.features.pipeline import FeaturePipeline
from brain_decoding.pyg import import_pyg

if TYPE_CHECKING:
    from torch_geometric.data import Data


class WindowDataset(torch.utils.data.Dataset):
    """One item per window: dense batches from `iter_batches`, and PyG `Data` by index.

    Args:
        samples: The data.
        windows: The windows to serve.
        pipeline: Computes the inputs.
        target_spec: Encodes the labels.
        input_names: The inputs that a batch holds.
        covariate_model: Removes covariates from the inputs, and from a measurement.

    Attributes:
        targets: Each window's encoded target, (windows,).
        covariates: With a `covariate_model`, the terms of all `samples`, (samples, terms).
    """

    def __init__(
        self,
        samples: SampleSet,
        windows: Windows,
        pipeline: FeaturePipeline,
        target_spec: TargetSpec,
        input_names: Sequence[InputName] = GRAPH_INPUTS,
        covariate_model: CovariateModel | None = None,
    ) -> None:
        self.samples, self.windows, self.pipeline = samples, windows, pipeline
        self.input_names, self.target_spec = input_names, target_spec
        self._sample_targets = target_spec.encode_for_training(samples.labels)
        self.covariate_model, self.covariates = covariate_model, None
        if covariate_model:
            self.covariates = covariate_model.encode(samples, np.unique(windows.sample_indices))
            if target_spec.is_regression:  # or a network would learn to recover the covariates
                self._sample_targets -= covariate_model.predict_logits(self.covariates)[
                    :, 0
                ].numpy()
        self.targets = self._sample_targets[windows.sample_indices]
        self.descriptors, self._normalizer = None, RunNormalizer(samples, pipeline)
        self._run_graphs = RunGraphs(self._normalizer)
        self._adjacency_cache = AdjacencyCache(pipeline)
        if "nodes" in input_names and pipeline.config.has_descriptors:
            self.descriptors = DescriptorStore(samples, windows, pipeline)

    def __len__(self) -> int:
        return len(self.windows)

    def __getitem__(self, index: int) -> "Data":
        graphs = self.with_inputs(*GRAPH_INPUTS)
        pyg, batch = import_pyg(), next(graphs.iter_batches(1, order=np.array([index])))
        edges, weights = pyg.utils.dense_to_sparse(batch.inputs["adjacency"][0])
        nodes, targets = batch.inputs["nodes"][0], batch.targets
        return pyg.data.Data(
            nodes, edges, edge_weight=weights, y=targets, scan=batch.sample_indices
        )

    def select_samples(self, sample_indices: np.ndarray) -> Self:
        """Return the dataset of these samples' windows."""
        is_kept = np.isin(self.windows.sample_indices, sample_indices)
        return self.with_windows(self.windows[is_kept])

    def with_windows(self, windows: Windows) -> Self:
        """Return the dataset of other windows. With descriptors, they must be among its own."""
        dataset = copy(self)
        dataset.windows, dataset.targets = windows, self._sample_targets[windows.sample_indices]
        return dataset

    def with_residual_classes(self) -> Self:
        """Return the dataset whose targets, if they are classes, lack what covariates predict.

        They are then probabilities, (windows, classes). A network would otherwise learn to recover
        the covariates from what linear adjustment leaves of them.
        """
        model, dataset = self.covariate_model, copy(self)
        if model and self.covariates is not None and not self.target_spec.is_regression:
            design = self.covariates[self.windows.sample_indices]
            dataset.targets = model.compute_soft_targets(design, self.targets)
        return dataset

    def with_inputs(self, *input_names: InputName) -> Self:
        """Return the dataset whose batches hold these inputs, which the pipeline must support."""
        dataset = copy(self)
        dataset.input_names = input_names
        dataset.descriptors = self.descriptors if "nodes" in input_names else None
        return dataset

    def iter_batches(
        self, batch_size: int, device: torch.device = CPU, order: np.ndarray | None = None
    ) -> Iterator[Batch]:
        """Compute batches on `device`, of all windows or of the window indices in `order`."""
        order = np.arange(len(self)) if order is None else order
        windows = self.windows[order]
        # Transferred once, so that no batch waits for the host.
        targets, sample_indices = (
            torch.from_numpy(column).to(device).split(batch_size)
            for column in (self.targets[order], windows.sample_indices)
        )
        self.pipeline.to(device)
        segments = iter_window_batches(self.samples, windows, batch_size, device)
        store = self.descriptors
        descriptors = store.iter_batches(windows, batch_size) if store else repeat(None)
        batches = (
            windows[start : start + batch_size] for start in range(0, len(order), batch_size)
        )
        inputs = map(self._compute_inputs, batches, segments, descriptors)
        # Not a for loop, whose variables would keep the previous batch alive.
        yield from map(Batch, inputs, targets, sample_indices)

    def _compute_inputs(
        self, windows: Windows, segments: list[Segment], descriptors: Tensor | None
    ) -> dict[InputName, Tensor]:
        parts, names = [], [name for name in self.input_names if name not in RUN_GRAPH_INPUTS]
        # Only datasets with descriptors repeat a fixed set of windows.
        repeats_graphs = descriptors is not None and "adjacency" in names
        if uses_cache := repeats_graphs and self._adjacency_cache.is_applicable(segments[0][1]):
            names.remove("adjacency")
        for positions, signals in segments:
            cached = None if descriptors is None else descriptors[positions].to(signals.device)
            normalized = None
            if self.pipeline.cosine_count and names:
                normalized = self._normalizer.normalize(windows[positions], signals)
            parts.append(part := self.pipeline(signals, names, cached, normalized))
            if uses_cache:
                part["adjacency"] = self._adjacency_cache.load_batch(windows[positions], signals)
            for name in set(self.input_names) - set(part):
                part[name] = self._run_graphs.compute_input(name, windows[positions]).to(signals)
        inputs = {
            name: torch.cat([part[name] for part in parts]) if parts[1:] else parts[0][name]
            for name in self.input_names
        }
        if self.covariate_model is None or self.covariates is None:
            return inputs
        design = torch.from_numpy(self.covariates[windows.sample_indices]).to(segments[0][1])
        return {n: self.covariate_model.adjust_input(n, x, design) for n, x in inputs.items()}
