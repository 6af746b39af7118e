"""Train `FactoredNetwork`s on stored activation, under strong input noise."""

from collections.abc import Iterator
from threading import Event

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, one_hot

from brain_decoding.core.lazy_imports import defer_compiler_import
from brain_decoding.features.relevance import EPSILON, compute_relevance, split_variance
from brain_decoding.features.threads import map_in_threads
from brain_decoding.modules.discriminant import whiten_samples
from brain_decoding.modules.optimizers import compute_cosine_schedule
from brain_decoding.networks.dropout import create_mask_generator, use_mask_generator
from brain_decoding.networks.factored import FactoredNetwork, NoiseInvariance

BATCH_SIZE, EPOCH_COUNT = 256, 32
MIN_STEP_COUNT, MAX_STEP_COUNT = 250, 3000
LEARNING_RATE, WEIGHT_DECAY, WARMUP_FRACTION = 6e-3, 0.3, 0.15
LABEL_SMOOTHING = 0.1
SMALL_SIZES, LARGE_SIZES = (48, 256), (96, 512)
"""Spatial filters and hidden units."""
SMALL_NOISE_STD, LARGE_NOISE_STD = 1.2, 0.8
"""Relative to the inputs. It is the regulariser that matters most."""
MIN_LARGE_WINDOWS = 16_000
NOISE_POOL_SIZE = 2**21
"""Slices of one pool serve as noise, as drawing it would take a third of each step."""


def train_factored_networks(
    values: Tensor, labels: Tensor, masks: Tensor, class_count: int, invariance: NoiseInvariance
) -> list[FactoredNetwork]:
    """Train networks concurrently, as a step is too small to divide among threads.

    Args:
        values: The windows' activation, (windows, cosines, regions).
        labels: Their class indices, (windows,).
        masks: The windows that each network trains on, (networks, windows).
        class_count: Number of classes.
        invariance: As for `FactoredNetwork`.

    Returns:
        Networks in evaluation mode, whose first layers include the inputs' standardisation.
    """
    trainers = [_Trainer(values[mask], labels[mask], class_count, invariance) for mask in masks]
    noise, cancelled = torch.randn(NOISE_POOL_SIZE + BATCH_SIZE * values[0].numel()), Event()
    # With fewer threads than networks, the networks take turns: threads that share a core are
    # preempted while they hold the GIL.
    worker_count = min(torch.get_num_threads(), len(trainers))
    turns = [trainer.iter_turns(noise, worker_count, cancelled) for trainer in trainers]
    turns *= worker_count
    try:
        with defer_compiler_import():
            for first in range(0, len(turns), worker_count):
                map_in_threads(next, turns[first : first + worker_count])
    finally:
        cancelled.set()  # after Ctrl-C, the other threads would train to the end
    return [trainer.finalize_network() for trainer in trainers]


class _Trainer:
    """One network and its standardised inputs. Only the constructor uses torch's generator."""

    def __init__(
        self, values: Tensor, labels: Tensor, class_count: int, invariance: NoiseInvariance
    ) -> None:
        window_count, cosine_count, region_count = values.shape
        is_large = window_count >= MIN_LARGE_WINDOWS
        sizes = LARGE_SIZES if is_large else SMALL_SIZES
        self.noise_std = LARGE_NOISE_STD if is_large else SMALL_NOISE_STD
        self.network = FactoredNetwork(region_count, cosine_count, class_count, *sizes, invariance)
        self.network.norms.copy_(values.norm(dim=2, keepdim=True).mean(dim=0))
        for chunk in values.split(BATCH_SIZE):
            chunk.copy_(self.network.scale_patterns(chunk))
        self.whiten, self.mean = whiten_samples(values)
        targets = one_hot(labels, class_count).float()
        class_means, between, within = split_variance(values, targets)
        values.flatten(1).addmm_(targets, class_means)
        relevance = compute_relevance(between, within)
        std = values.mul_(relevance).std() + EPSILON
        # The rounding error of float16 is a thousandth of the noise.
        self.inputs, self.labels, self.scale = values.div_(std).half(), labels, relevance / std
        step_count = EPOCH_COUNT * window_count // BATCH_SIZE
        step_count = min(max(step_count, MIN_STEP_COUNT), MAX_STEP_COUNT)
        self.batches = torch.randint(window_count, (step_count, BATCH_SIZE))
        self.noise_starts = torch.randint(NOISE_POOL_SIZE, (step_count,)).tolist()
        self.mask_generator = create_mask_generator()

    def iter_turns(self, noise: Tensor, turn_count: int, cancelled: Event) -> Iterator[None]:
        """Train in `turn_count` parts with slices of the standard normal `noise`."""
        network, step_count = self.network, len(self.batches)
        optimizer = torch.optim.AdamW(network.parameters(), weight_decay=WEIGHT_DECAY, fused=True)
        batch = torch.empty(BATCH_SIZE, *self.inputs.shape[1:])
        for steps in torch.arange(step_count).tensor_split(turn_count):
            with use_mask_generator(self.mask_generator):
                for step in steps.tolist():
                    if cancelled.is_set():
                        return
                    indices, start = self.batches[step], self.noise_starts[step]
                    factor = compute_cosine_schedule(step, step_count, WARMUP_FRACTION)
                    optimizer.param_groups[0]["lr"] = LEARNING_RATE * factor
                    values = batch.flatten(1).copy_(self.inputs.flatten(1).index_select(0, indices))
                    values.view(-1).add_(noise[start : start + batch.numel()], alpha=self.noise_std)
                    logits, labels = network.classify_patterns(batch), self.labels[indices]
                    cross_entropy(logits, labels, label_smoothing=LABEL_SMOOTHING).backward()
                    optimizer.step()
                    optimizer.zero_grad()
            yield

    def finalize_network(self) -> FactoredNetwork:
        """Move the inputs' standardisation into the first layers."""
        network = self.network.eval().requires_grad_(False)
        filters = network.filters.weight
        filtered_mean = self.whiten(self.mean) * self.scale @ filters.T
        network.hidden.bias.sub_(network.hidden.weight @ filtered_mean.flatten())
        filters.copy_(self.whiten(filters * self.scale))
        return network
