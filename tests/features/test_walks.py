import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

from brain_decoding.features.embeddings import Embedding
from brain_decoding.features.embeddings.walks import compute_expected_pairs, sample_pairs

# A triangle with a pendant node, so that all three Node2Vec bias cases occur.
GRAPH = np.array([[0, 1, 2, 0], [1, 0, 0.5, 0], [2, 0.5, 0, 3], [0, 0, 3, 1]])
WALK_LENGTH, WINDOW_SIZE = 5, 3


def enumerate_pairs(p, q):
    """Sum pair counts over all possible walks, weighted by their Node2Vec probabilities."""
    pairs = np.zeros((WINDOW_SIZE, 4, 4))

    def extend_walk(walk, probability):
        if len(walk) == WALK_LENGTH:
            for offset in range(1, WINDOW_SIZE + 1):
                np.add.at(pairs[offset - 1], (walk[:-offset], walk[offset:]), probability)
            return
        weights = GRAPH[walk[-1]].copy()
        if len(walk) > 1:
            weights /= [p if x == walk[-2] else 1 if GRAPH[walk[-2], x] else q for x in range(4)]
        for next_region in weights.nonzero()[0]:
            extend_walk([*walk, next_region], probability * weights[next_region] / weights.sum())

    for start in range(4):
        extend_walk([start], 1)
    return pairs


def test_expected_pairs_match_enumeration():
    embedding = Embedding("node2vec", window=WINDOW_SIZE, walk_length=WALK_LENGTH)
    actual = compute_expected_pairs(torch.from_numpy(GRAPH).float(), embedding)
    assert_allclose(actual, enumerate_pairs(1, 1), atol=1e-5)


@pytest.mark.parametrize(("p", "q"), [(1, 1), (0.25, 4), (4, 0.25), (1, 1e-6), (1e-6, 1)])
def test_sampled_pairs_match_enumeration(p, q):
    embedding = Embedding(
        "node2vec", p=p, q=q, window=WINDOW_SIZE, walk_length=WALK_LENGTH, walk_number=20_000
    )
    actual = sample_pairs(torch.from_numpy(GRAPH).float(), embedding)
    assert_allclose(actual, enumerate_pairs(p, q), atol=0.04)
