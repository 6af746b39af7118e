"""Dispatch of a batch of graphs to the configured embedding method."""

import torch
from torch import Tensor

from brain_decoding.features.embeddings.axes import align_vectors, resize_vectors
from brain_decoding.features.embeddings.config import Embedding
from brain_decoding.features.embeddings.karateclub_backend import run_estimator
from brain_decoding.features.embeddings.proximity import embed_netmf, embed_randne
from brain_decoding.features.embeddings.skipgram import embed_node2vec, embed_walklets

NATIVE_FUNCTIONS = {
    "netmf": embed_netmf,
    "randne": embed_randne,
    "node2vec": embed_node2vec,
    "walklets": embed_walklets,
}


def embed(adjacency: Tensor, embedding: Embedding) -> Tensor:
    """Embed the regions of each graph. Global random state is neither read nor modified.

    Args:
        adjacency: (batch, regions, regions), symmetric. Negative weights and the diagonal are
            ignored.
        embedding: The method and its settings.

    Returns:
        (batch, regions, dimensions), float32 and finite; the width is 0 if `method` is None.
    """
    width = 0 if embedding.method is None else embedding.dimensions
    vectors = torch.empty(*adjacency.shape[:2], width, dtype=torch.float32)
    if embedding.method is not None:
        # One graph at a time on the CPU: its matrices fit in cache, and rounding errors, which
        # eigenvectors can amplify, do not depend on the rest of the batch.
        with torch.autocast("cpu", enabled=False):
            for index, graph in enumerate(adjacency.detach().cpu()):
                vectors[index] = _embed_graph(graph, embedding.method, embedding)
    return vectors.to(adjacency.device)


def _embed_graph(graph: Tensor, method: str, embedding: Embedding) -> Tensor:
    graph = graph.float().clamp(min=0).fill_diagonal_(0)
    if embedding.backend == "karateclub":
        vectors = run_estimator(graph, embedding)
    else:
        vectors = NATIVE_FUNCTIONS[method](_normalize_weights_(graph), embedding)
    vectors = resize_vectors(vectors, embedding.dimensions)
    # RandNE uses the same projection for every graph, so it is already aligned.
    needs_alignment = embedding.align and method != "randne"
    return align_vectors(vectors, embedding.seed) if needs_alignment else vectors


def _normalize_weights_(graph: Tensor) -> Tensor:
    """Scale edges in place to a mean weight of 1, the weight of a self loop."""
    total = graph.sum()
    return graph.div_(total / graph.sign().sum()) if total > 0 else graph
