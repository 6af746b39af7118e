"""Co-occurrence counts of regions in random walks.

Both public functions return (window, regions, regions). Entry [k, i, j] counts how often a walk
visits i and, k + 1 steps later, j, normalized to one walk per starting region.
"""

import numpy as np
import torch
from torch import Tensor

from brain_decoding.features.embeddings.config import Embedding

MAX_PROPOSAL_ROUNDS = 16  # extreme p or q reject nearly all proposals; then sample directly
MAX_DIRECT_WALK_COUNT = 16  # up to this many walks, direct sampling is cheaper than rejection


def compute_expected_pairs(graph: Tensor, embedding: Embedding) -> Tensor:
    """Compute the exact expected co-occurrence counts of first-order walks.

    Args:
        graph: Edge weights without isolated regions, (regions, regions).
        embedding: Provides `window` and `walk_length`.

    Returns:
        (window, regions, regions).
    """
    transition = graph / graph.sum(dim=1, keepdim=True)
    occupancy = [graph.new_ones(len(graph))]
    for _ in range(embedding.walk_length - 2):
        occupancy.append(occupancy[-1] @ transition)
    visits = torch.stack(occupancy).cumsum(dim=0)
    powers = [transition]
    for _ in range(embedding.window_size - 1):
        powers.append(powers[-1] @ transition)
    # A pair at a larger offset has fewer possible starting positions in a walk.
    return torch.stack(powers).mul_(visits.flip(0)[: embedding.window_size, :, None])


def sample_pairs(graph: Tensor, embedding: Embedding) -> Tensor:
    """Estimate co-occurrence counts of second-order walks, whose exact expectation is costly.

    Args:
        graph: Edge weights without isolated regions, (regions, regions).
        embedding: Provides `window`, `walk_length`, `walk_number`, `p`, `q` and `seed`.

    Returns:
        (window, regions, regions).
    """
    region_count = len(graph)
    sampler = _WalkSampler(graph.double().numpy(), embedding)
    path = [np.repeat(np.arange(region_count), embedding.walk_number)]
    path.append(sampler.sample_neighbors(path[0]))
    while len(path) < embedding.walk_length:
        path.append(sampler.sample_step(path[-2], path[-1]))
    walks = np.stack(path)
    offsets = range(1, embedding.window_size + 1)
    pair_indices = (walks[:-offset] * region_count + walks[offset:] for offset in offsets)
    counts = [np.bincount(indices.ravel(), minlength=region_count**2) for indices in pair_indices]
    pairs = torch.from_numpy(np.stack(counts)).float()
    return pairs.reshape(-1, region_count, region_count) / embedding.walk_number


class _WalkSampler:
    """Vectorized rejection sampler: proposes by edge weight and accepts by Node2Vec's bias."""

    def __init__(self, weights: np.ndarray, embedding: Embedding) -> None:
        self.weights = weights
        self.rng = np.random.RandomState(embedding.seed)
        # bias[previous, next] is 1/p for a return, 1 for a neighbour of previous, else 1/q.
        self.bias = np.where(weights > 0, 1, 1 / embedding.q)
        np.fill_diagonal(self.bias, 1 / embedding.p)
        self.envelope = max(1, 1 / embedding.q)
        self.return_excess = max(0, 1 / embedding.p - self.envelope)
        self.degree = weights.sum(axis=1)
        # The edges of region i partition [i, i + 1], so one searchsorted call serves all walks.
        sources, self.targets = weights.nonzero()
        cumulative = weights.cumsum(axis=1)
        self.edge_ends = sources + cumulative[sources, self.targets] / cumulative[sources, -1]

    def sample_neighbors(self, current: np.ndarray) -> np.ndarray:
        position = current + self.rng.random_sample(len(current))
        return self.targets[self.edge_ends.searchsorted(position)]

    def sample_step(self, previous: np.ndarray, current: np.ndarray) -> np.ndarray:
        next_regions = np.empty_like(current)
        pending = np.arange(len(current))
        for _ in range(MAX_PROPOSAL_ROUNDS):
            if len(pending) <= MAX_DIRECT_WALK_COUNT:
                break
            proposed, is_accepted = self._propose_step(previous[pending], current[pending])
            next_regions[pending] = proposed
            pending = pending[~is_accepted]
        cumulative = (self.weights[current[pending]] * self.bias[previous[pending]]).cumsum(axis=1)
        thresholds = cumulative[:, -1:] * self.rng.random_sample((len(pending), 1))
        next_regions[pending] = (cumulative > thresholds).argmax(axis=1)
        return next_regions

    def _propose_step(self, previous: np.ndarray, current: np.ndarray) -> tuple[np.ndarray, ...]:
        proposed = self.sample_neighbors(current)
        # Sample the return bias above the envelope separately, so a small p adds no rejections.
        excess = self.return_excess * self.weights[current, previous] / self.degree[current]
        height = self.rng.random_sample(len(current)) * (self.envelope + excess)
        is_return = height > self.envelope
        is_accepted = is_return | (height < self.bias[previous, proposed])
        return np.where(is_return, previous, proposed), is_accepted
