"""Node embeddings of small dense graphs."""

from brain_decoding.features.embeddings.config import Embedding
from brain_decoding.features.embeddings.dispatch import embed

__all__ = ["Embedding", "embed"]
