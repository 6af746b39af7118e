"""The recommended classifier's models of activation: discriminants, and small networks."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor
from torch.nn import ModuleList

from brain_decoding.data.dataset import WindowDataset
from brain_decoding.data.window_batches import CPU, average_by_sample
from brain_decoding.data.windows import create_training_windows
from brain_decoding.features.pipeline import FeaturePipeline
from brain_decoding.features.spatial_filters import SpatialFilter, create_smoothing_filter
from brain_decoding.modules.calibration import Blend
from brain_decoding.modules.discriminant import fit_discriminants
from brain_decoding.modules.factored_training import train_factored_networks
from brain_decoding.modules.linear_fit import LinearFit, TrainingSet
from brain_decoding.networks.factored import FactoredNetwork, NoiseInvariance

FOLD_COUNT, LARGE_FOLD_COUNT, MIN_LARGE_SAMPLES = 5, 3, 4000
MAX_SYSTEM_SIZE = 4096
"""A solve takes cubic time in the smaller of its samples and its features."""
MAX_VALUE_COUNT = 2**27
"""Of activation in memory, of which a solve holds up to three more copies."""
BATCH_VALUE_COUNT, SCORING_BATCH_SIZE = 2**21, 32

NETWORK_COUNT, NETWORK_FOLD_COUNT = 3, 10
"""Each network holds out one fold. Together they train on every sample, so none is refitted."""
MIN_NETWORK_WINDOWS = 1000
MAX_NETWORK_REGIONS = 2000


@dataclass(frozen=True)
class NetworkFit:
    """Trained networks, and their scores of the samples that one of them held out.

    Attributes:
        networks: The networks.
        is_held_out: Whether each training sample is such a sample, (samples,).
        held_out: Those samples.
        window_logits: The scores of their windows, (held-out windows, classes).
    """

    networks: list[FactoredNetwork]
    is_held_out: Tensor
    held_out: TrainingSet
    window_logits: Tensor

    def blend_with(self, fit: LinearFit) -> tuple[Blend, Tensor]:
        """Return the blend with a linear model, and its logits with the held-out rows blended."""
        rows, calibrator = self.held_out.window_rows, self.held_out.create_calibrator()
        linear, blended = fit.logits[self.is_held_out], fit.logits.clone()
        own = average_by_sample(self.window_logits, rows)[0]
        window_losses: Tensor | float = 0
        if len(rows) > len(own):
            # Single windows count too, as in short scans and traces. A linear model that is exact
            # on a run's mean window can be poor on each one.
            scores = _score_windows(
                lambda nodes: nodes.flatten(1) @ fit.weight.flatten(1).T,
                self.held_out.dataset.with_inputs("nodes"),
            )
            scores += (linear - average_by_sample(scores, rows)[0])[rows]
            weights = (calibrator.weights / rows.bincount())[rows]
            by_window = replace(calibrator, labels=calibrator.labels[rows], weights=weights)
            window_losses = by_window.compute_blend_losses(scores, self.window_logits)
        blend = calibrator.fit_blend(linear, own, window_losses)
        blended[self.is_held_out] = blend.first * linear + blend.second * own + blend.offsets
        return blend, blended

    def rescale(self, factor: float) -> ModuleList:
        """Scale the networks in place, so that their sum is `factor` times their mean."""
        for network in self.networks:
            for parameter in network.output.parameters():
                parameter.mul_(factor / len(self.networks))
        return ModuleList(self.networks)


def fit_activation_discriminants(training: TrainingSet, device: torch.device = CPU) -> LinearFit:
    """Fit the discriminants on each sample's mean window."""
    dataset = training.dataset
    space, pipeline = dataset.samples.space, dataset.pipeline
    feature_count = space.size * pipeline.cosine_count
    max_sample_count = MAX_VALUE_COUNT // feature_count
    if feature_count > MAX_SYSTEM_SIZE:
        max_sample_count = min(max_sample_count, MAX_SYSTEM_SIZE)
    smoothers: list[SpatialFilter] = [lambda values: values]
    smoothers += filter(None, [create_smoothing_filter(space)])
    shards, fits = training.assign_shards(max_sample_count), []
    for index in shards.unique():
        shard = training.select(shards == index)
        values = _load_activation(shard.dataset, shard.window_rows).to(device)
        weight, bias, logits = fit_discriminants(
            values,
            shard.create_calibrator(),
            shard.assign_folds(count_discriminant_folds(len(training))),
            smoothers,
            shard.covariates,
        )
        other_count = pipeline.count_node_features(space.size) - pipeline.cosine_count
        fits.append(LinearFit(torch.nn.functional.pad(weight.mT, (other_count, 0)), bias, logits))
    return LinearFit.from_shards(fits, shards)


def count_discriminant_folds(sample_count: int) -> int:
    """Return the tuning folds. With many samples, three tune as well as five in 60% of the time."""
    return FOLD_COUNT if sample_count < MIN_LARGE_SAMPLES else LARGE_FOLD_COUNT


def is_time_locked(training: TrainingSet) -> bool:
    """Return whether a sample's mean window has a response, unlike that of a whole, long run."""
    pipeline = training.dataset.pipeline
    return bool(
        getattr(pipeline, "needs_baseline", True) or not pipeline.get_buffer("trend_degree")
    )


def has_data_for_networks(training: TrainingSet) -> bool:
    """Return whether the windows are many enough, and the regions few enough, for a network."""
    dataset = training.dataset
    space = dataset.samples.space
    is_small = not space.is_dense and space.size <= MAX_NETWORK_REGIONS
    return is_small and len(dataset) >= MIN_NETWORK_WINDOWS


def fit_activation_networks(training: TrainingSet) -> NetworkFit:
    """Train networks on single windows."""
    drawn, folds = _draw_windows(training), training.assign_folds(NETWORK_FOLD_COUNT)
    values = _load_activation(drawn, torch.arange(len(drawn)))
    labels, invariance = torch.from_numpy(drawn.targets), _select_invariance(drawn.pipeline)
    window_folds = folds[training.indices.searchsorted(drawn.windows.sample_indices)]
    held_out_folds = folds.unique()[:NETWORK_COUNT]
    masks = window_folds != held_out_folds[:, None]
    networks = train_factored_networks(values, labels, masks, training.class_count, invariance)
    held_out = training.select(is_held_out := torch.isin(folds, held_out_folds))
    logits = _score_windows(
        lambda activation: torch.cat([network(activation) for network in networks], dim=1),
        held_out.dataset.with_inputs("activation"),
    ).unflatten(1, (len(networks), -1))
    own = torch.searchsorted(held_out_folds, folds[is_held_out][held_out.window_rows])
    return NetworkFit(networks, is_held_out, held_out, logits[torch.arange(len(own)), own])


def _draw_windows(training: TrainingSet) -> WindowDataset:
    """Return as many windows at random starts: on a grid, a network would learn only its phases."""
    dataset = training.dataset
    max_count = MAX_VALUE_COUNT // (dataset.samples.space.size * dataset.pipeline.cosine_count)
    count, length = -(-len(dataset) // len(training)), int(dataset.windows.lengths.max())
    windows = create_training_windows(dataset.samples, training.indices, length, count)
    order = np.sort(np.random.default_rng(0).permutation(len(windows))[:max_count])
    return dataset.with_inputs("activation").with_windows(windows[order])


def _select_invariance(pipeline: FeaturePipeline) -> NoiseInvariance:
    if not pipeline.get_buffer("has_matched_noise"):
        return NoiseInvariance.ALL
    return NoiseInvariance.POWER if pipeline.get_buffer("needs_baseline") else NoiseInvariance.NONE


def _score_windows(model: Callable[[Tensor], Tensor], dataset: WindowDataset) -> Tensor:
    """Apply `model` to the dataset's one input; return (windows, outputs) in float64."""
    batches = dataset.iter_batches(SCORING_BATCH_SIZE)
    return torch.cat([model(*batch.inputs.values()) for batch in batches]).double()


def _load_activation(dataset: WindowDataset, rows: Tensor) -> Tensor:
    """Return the mean activation of the windows of each of `rows`, (rows, cosines, regions)."""
    region_count, counts = dataset.samples.space.size, rows.bincount()
    values = torch.zeros(len(counts), dataset.pipeline.cosine_count, region_count)
    batch_size = max(1, BATCH_VALUE_COUNT // (region_count * int(dataset.windows.lengths.max())))
    batches = dataset.with_inputs("activation").iter_batches(batch_size)
    for batch, batch_rows in zip(batches, rows.split(batch_size), strict=True):
        values.index_add_(0, batch_rows, batch.inputs["activation"].mT)
    return values.div_(counts[:, None, None])
