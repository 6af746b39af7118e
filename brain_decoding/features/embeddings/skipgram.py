"""Node2Vec and Walklets, with the skip-gram objective optimized on full co-occurrence matrices.

The objective depends on the walks only through the co-occurrence counts of region pairs (Levy and
Goldberg 2014, "Neural word embedding as implicit matrix factorization"). For a small graph the
counts fit in one matrix, and a full-batch step takes three matrix products.
"""

import numpy as np
import torch
from torch import Tensor

from brain_decoding.features.embeddings.config import Embedding
from brain_decoding.features.embeddings.walks import compute_expected_pairs, sample_pairs

NEGATIVE_SAMPLE_COUNT = 5  # word2vec's default
# Tuned for link prediction on a resting-state connectome.
WEIGHT_DECAY = 0.05
INITIAL_SCALE = 0.1
LEARNING_RATE = 0.4
BETA1 = 0.6
BETA2 = 0.9


def embed_node2vec(graph: Tensor, embedding: Embedding) -> Tensor:
    """Embed regions by their co-occurrence in second-order biased random walks.

    Grover and Leskovec (2016), "node2vec: scalable feature learning for networks".

    Args:
        graph: Non-negative edge weights, (regions, regions).
        embedding: Walk and optimization settings.

    Returns:
        (regions, dimensions). Isolated regions get zeros.
    """
    count_pairs = compute_expected_pairs if embedding.p == embedding.q == 1 else sample_pairs
    is_connected = graph.sum(dim=1) > 0
    if not is_connected.any():
        return graph[:, :0]
    pairs = count_pairs(_build_walk_graph(graph, is_connected), embedding)
    # word2vec samples the window size uniformly, which weights smaller offsets more.
    offset_weights = torch.arange(embedding.window_size, 0, -1, dtype=graph.dtype)
    pooled = torch.tensordot(offset_weights[None], pairs, dims=1)
    return _fit_skipgram(pooled, is_connected, embedding.dimensions, embedding)


def embed_walklets(graph: Tensor, embedding: Embedding) -> Tensor:
    """Embed regions separately for each walk offset, and concatenate the results.

    Perozzi et al. (2017), "Don't walk, skip! Online learning of multi-scale network embeddings".

    Args:
        graph: Non-negative edge weights, (regions, regions).
        embedding: Walk and optimization settings.

    Returns:
        (regions, window * dimensions_per_scale). Isolated regions get zeros.
    """
    is_connected = graph.sum(dim=1) > 0
    if not is_connected.any():
        return graph[:, :0]
    pairs = compute_expected_pairs(_build_walk_graph(graph, is_connected), embedding)
    return _fit_skipgram(pairs, is_connected, embedding.dimensions_per_scale, embedding)


def _build_walk_graph(graph: Tensor, is_connected: Tensor) -> Tensor:
    """Drop isolated regions and add self loops, as karateclub does, for better link prediction."""
    return graph[is_connected][:, is_connected].fill_diagonal_(1)


def _fit_skipgram(pairs: Tensor, is_connected: Tensor, width: int, embedding: Embedding) -> Tensor:
    """Maximize sum(positive * log sigmoid(score) + negative * log sigmoid(-score)) with Adam.

    The second moment is shared by the coordinates of a vector, and weight decay is proportional to
    the vector's pair count.

    Args:
        pairs: Co-occurrence counts of the non-isolated regions, (scales, connected, connected).
        is_connected: Mask of the non-isolated regions, (regions,).
        width: Number of dimensions per scale.
        embedding: Provides `steps` and `seed`.

    Returns:
        (regions, scales * width).
    """
    positive = pairs + pairs.mT
    frequency = positive.sum(dim=1, keepdim=True)
    # Uniform negative sampling predicts links better than word2vec's frequency-based sampling.
    total = positive + NEGATIVE_SAMPLE_COUNT * frequency.mT / pairs.shape[-1]

    # Sample for all regions, so that initial values do not depend on which are isolated.
    gaussian = np.random.RandomState(embedding.seed).standard_normal((width, len(is_connected)))
    initial = torch.from_numpy(gaussian).float()[:, is_connected] * INITIAL_SCALE
    # Storing vectors as columns makes the products up to four times faster at small widths.
    parameters = initial.repeat(2, len(pairs), 1, 1)
    centers, contexts = parameters
    gradient, first_moment, second_moment = torch.zeros(3, *parameters.shape)
    error = positive.new_empty(positive.shape)
    for step in range(embedding.steps):
        torch.bmm(centers.mT, contexts, out=error).sigmoid_()
        torch.addcmul(positive, total, error, value=-1, out=error)
        torch.bmm(contexts, error.mT, out=gradient[0])
        torch.bmm(centers, error, out=gradient[1])
        gradient.addcmul_(parameters, frequency, value=-WEIGHT_DECAY)
        first_moment.lerp_(gradient, 1 - BETA1)
        second_moment.lerp_(gradient.square().mean(dim=-2, keepdim=True), 1 - BETA2)
        bias_correction = (1 - BETA2 ** (step + 1)) ** 0.5 / (1 - BETA1 ** (step + 1))
        step_size = LEARNING_RATE * (1 - step / embedding.steps) * bias_correction
        parameters.addcdiv_(first_moment, second_moment.sqrt().add_(1e-8), value=step_size)
    vectors = pairs.new_zeros(len(is_connected), len(pairs) * width)
    vectors[is_connected] = centers.flatten(0, 1).T
    return vectors
