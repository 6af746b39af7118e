"""A trained classifier, rebuilt from its checkpoint alone and without Lightning."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
import torch
from torch import Tensor

from brain_decoding.checkpoints.checkpoint import Checkpoint
from brain_decoding.core.batch import RUN_GRAPH_INPUTS, InputName
from brain_decoding.core.progress import create_progress_bar
from brain_decoding.core.samples import SampleSet
from brain_decoding.data.dataset import WindowDataset
from brain_decoding.data.shared_features import SharedFeatures, can_average_nodes
from brain_decoding.data.state import DataState, get_min_length
from brain_decoding.data.window_batches import average_by_sample
from brain_decoding.data.windows import Windows
from brain_decoding.errors import InputError, format_truncated_list, require
from brain_decoding.inference.alignment import align_samples
from brain_decoding.inference.hardware import HALF_DTYPES, resolve_device, resolve_precision
from brain_decoding.modules.micro_batches import MicroBatches
from brain_decoding.networks.base import Network, build_network
from brain_decoding.networks.linear import RegionReadout


@dataclass(frozen=True)
class InferenceConfig:
    """Where and how windows are scored. In float32, results do not depend on the batch."""

    batch_size: int = 32
    accelerator: str = "auto"
    precision: str | int | None = "32-true"


@dataclass(frozen=True)
class Predictor:
    """A trained network, with the state of its data. Its methods take aligned samples.

    Attributes:
        network: In evaluation mode.
        state: The classes, regions, window and features that it was trained with.
        path: Its checkpoint, for messages and provenance.
        config: Where and how to compute.
    """

    network: Network
    state: DataState
    path: Path
    config: InferenceConfig = InferenceConfig()

    @classmethod
    def from_checkpoint(
        cls, checkpoint: Checkpoint, config: InferenceConfig = InferenceConfig()
    ) -> Self:
        """Rebuild the network, and load its weights."""
        path = checkpoint.path
        require(
            not checkpoint.is_pretraining,
            f"{path}: this is a pretrained encoder, which has no classifier yet. Use the run's "
            "best.ckpt, or train one with `pretrain.encoder_from`.",
        )
        network = build_network(checkpoint.contents["network"])
        try:
            network.load_state_dict(checkpoint.get_weights())
        except RuntimeError as error:
            raise InputError(
                f"{path}: its weights do not fit {type(network).__name__}. Restore the "
                "version of that class that it was trained with."
            ) from error
        return cls(network.eval(), checkpoint.load_data_state(), path, config)

    @property
    def device(self) -> torch.device:
        """The device that `config` selects."""
        return resolve_device(self.config.accelerator)

    @property
    def min_length(self) -> int:
        """The fewest frames of a series that can be scored."""
        return get_min_length(self.state.window, self.state.pipeline, self.network.input_names)

    def align(self, samples: SampleSet) -> SampleSet:
        """Return `samples` with the model's region order, repetition time and kind."""
        return align_samples(samples, self.state, self.path, "series" in self.network.input_names)

    def predict_outputs(self, samples: SampleSet, indices: np.ndarray) -> np.ndarray:
        """Return `TargetSpec.compute_outputs`, one row for each of the ascending `indices`."""
        return self.state.target_spec.compute_outputs(self.predict_logits(samples, indices))

    def predict_logits(self, samples: SampleSet, indices: np.ndarray) -> Tensor:
        """Return each sample's mean logits (len(indices), classes), for ascending indices."""
        windows = self.state.create_evaluation_windows(samples, indices)
        network, pipeline = self.network.to(self.device), self.state.pipeline
        if type(network) is RegionReadout and not pipeline.cosine_count:  # linear in the nodes
            dataset = self._create_dataset(samples, windows, network.input_names)
            if can_average_nodes(dataset, self.device):
                means = SharedFeatures(samples, pipeline).iter_mean_nodes(windows)
                means = create_progress_bar("Scoring", len(indices), iterable=means, unit="sample")
                with torch.no_grad():
                    return torch.cat([network(nodes[None]) for nodes in means]).double()
        logits = self.compute_window_logits(samples, windows)
        return average_by_sample(logits, torch.from_numpy(windows.sample_indices))[0]

    def compute_window_logits(self, samples: SampleSet, windows: Windows) -> Tensor:
        """Return logits (windows, classes), on the CPU."""
        # Keeping each batch's own small result would fragment the heap that activations need.
        logits = torch.empty(len(windows), self.network.classes, device=self.device)
        network, input_names = self._prune_network()

        def compute_logits(*inputs: Tensor) -> Tensor:
            return MicroBatches(inputs, network, network).compute_outputs(network)

        batches = self._iter_outputs(compute_logits, input_names, samples, windows)
        for batch, destination in zip(batches, logits.split(self.config.batch_size), strict=True):
            destination.copy_(batch)
        return logits.cpu()

    def compute_embeddings(self, samples: SampleSet) -> np.ndarray:
        """Return the last layer's input, averaged over each sample's windows, (samples, size)."""
        windows = self.state.create_evaluation_windows(samples, np.arange(len(samples)))
        indices, sums = torch.from_numpy(windows.sample_indices), None
        # Accumulated per batch: a linear model's embedding is as large as the graph.
        batches = self._iter_outputs(self.network.embed, self.network.input_names, samples, windows)
        for batch, rows in zip(batches, indices.split(self.config.batch_size), strict=True):
            sums = torch.zeros(len(samples), batch.shape[1]) if sums is None else sums
            sums.index_add_(0, rows, batch.float().cpu())
        assert sums is not None
        return sums.div_(indices.bincount()[:, None]).numpy()

    def compute_embedding_size(self) -> int:
        """Return the size of an embedding, which networks do not declare."""
        network, pipeline = self.network, self.state.pipeline
        creators = {  # lazily: an adjacency matrix of voxels would not fit in memory
            "nodes": lambda: torch.zeros(network.regions, network.features),
            "adjacency": lambda: torch.eye(network.regions),
            **dict.fromkeys(RUN_GRAPH_INPUTS, lambda: torch.eye(network.regions)),
            "series": lambda: torch.zeros(self.state.window or 1, network.regions),
            "activation": lambda: torch.zeros(network.regions, pipeline.cosine_count),
        }
        with torch.no_grad():
            return network.embed(*(creators[n]()[None] for n in network.input_names)).shape[1]

    def _prune_network(self) -> tuple[Network, Sequence[InputName]]:
        """Return an equivalent network with its inputs, which omit connectivity of zero weight."""
        network, count = self.network.to(self.device), self.state.pipeline.cosine_count
        if (
            type(network) is RegionReadout
            and 0 < count < network.features
            and not self.state.covariates  # their effects were fitted for `nodes`
            and not network.find_used_features()[:-count].any()
        ):
            return network.select_last_features(count).to(self.device), ["activation"]
        return network, network.input_names

    def _create_dataset(
        self, samples: SampleSet, windows: Windows, input_names: Sequence[InputName]
    ) -> WindowDataset:
        if samples.kind == "series":
            short = np.unique(windows.sample_indices[windows.lengths < self.min_length])
            unit = "frames after acquisition matching" if samples.file_frames else "frames"
            names = (f"{samples.get_name(i)} ({samples.lengths[i]} {unit})" for i in short)
            require(
                not len(short),
                f"{format_truncated_list(names)}: too short for this model, which needs "
                f"{self.min_length} frames. Leave them out.",
            )
        return self.state.create_dataset(samples, windows, input_names)

    def _iter_outputs(
        self,
        function: Callable[..., Tensor],
        input_names: Sequence[InputName],
        samples: SampleSet,
        windows: Windows,
    ) -> Iterator[Tensor]:
        """Apply the network, or a method of it, to each batch of windows."""
        dataset = self._create_dataset(samples, windows, input_names)
        device, batch_size = self.device, self.config.batch_size
        self.network.to(device)
        dtype = HALF_DTYPES.get(resolve_precision(device, self.config.precision or "32-true"))
        batches, batch_count = (
            dataset.iter_batches(batch_size, device),
            -(-len(dataset) // batch_size),
        )
        for batch in create_progress_bar("Scoring", batch_count, iterable=batches):
            with torch.no_grad(), torch.autocast(device.type, dtype, enabled=dtype is not None):
                output = function(*batch.inputs.values())
            yield output
