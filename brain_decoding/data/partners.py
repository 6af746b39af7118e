"""Find, without labels, other groups' runs that fluctuate in synchrony with a run.

Spontaneous activity is independent between people, so only a shared stimulus or task timing can
correlate two subjects' runs. Averaging such runs cancels the rest.
"""

import numpy as np
import torch
from torch import Tensor

from brain_decoding.core.samples import SampleSet
from brain_decoding.data.run_normalization import count_skipped_frames
from brain_decoding.data.windows import count_response_frames
from brain_decoding.features.activation import project_onto_cosines
from brain_decoding.features.whitening import compute_activation_whitening

MAX_PARTNER_COUNT = 16
MIN_Z_SCORE, ALPHA = 3, 0.05
MAX_CANDIDATE_COUNT = 2048
"""Bounds the memory, and keeps the time linear in the number of runs."""
MIN_SPAN_COUNT, MAX_SPAN_COUNT, COMPARED_COSINE_COUNT = 8, 16, 4
CHUNK_SIZE, MAX_WHITENING_RUNS = 512, 64


def find_partners(
    runs: SampleSet, groups: np.ndarray, queries: np.ndarray, candidates: np.ndarray
) -> list[np.ndarray]:
    """Return each query's most synchronous candidates of other groups, if significantly so.

    Args:
        runs: Normalised runs, one per sample.
        groups: Their group ids, (runs,).
        queries: The indices of the runs that need partners.
        candidates: The indices of the runs that can be partners.
    """
    from scipy.stats import norm, poisson

    candidates = np.random.default_rng(0).permutation(candidates)[:MAX_CANDIDATE_COUNT]
    spans = _choose_spans(runs, candidates)
    references = _compute_terms(runs, candidates, spans)
    chance_count = poisson.isf(ALPHA, len(candidates) * norm.sf(MIN_Z_SCORE))
    whitening = compute_activation_whitening(references[:, :MAX_WHITENING_RUNS].flatten(0, 1))
    precision = whitening @ whitening
    partners: list[np.ndarray] = []
    for chunk in np.split(queries, range(CHUNK_SIZE, len(queries), CHUNK_SIZE)):
        sums, squares = torch.zeros(2, len(chunk), len(candidates))
        terms = _compute_terms(runs, chunk, spans)
        for term, reference in zip(terms, references, strict=True):
            products = term @ precision @ reference.T
            sums += products
            squares.addcmul_(products, products)
        # Without synchrony, each product is as likely to be negative.
        z_scores = sums / squares.sqrt_().clamp_(min=1e-12)
        z_scores[torch.from_numpy(groups[chunk, None] == groups[candidates])] = 0
        best = z_scores.topk(min(MAX_PARTNER_COUNT, len(candidates)))
        is_partner = (best.values > MIN_Z_SCORE).numpy()
        is_partner &= is_partner.sum(axis=1, keepdims=True) > chance_count
        partners += map(np.compress, is_partner, candidates[best.indices.numpy()])
    return partners


def average_runs(runs: SampleSet, index: int, partners: np.ndarray) -> np.ndarray:
    """Return the mean of a run and its partners at each of its frames, (frames, regions)."""
    frames = _get_frames(runs, index)[0]
    frame_count = int(frames[-1]) + 1
    total, counts = torch.zeros(frame_count, runs.space.size), torch.zeros(frame_count, 1)
    for member in (index, *partners):
        rows, values = _get_frames(runs, member, frame_count)
        total.index_add_(0, rows, values)
        counts[rows] += 1
    return (total[frames] / counts[frames]).numpy()


def _get_frames(runs: SampleSet, index: int, stop: float = np.inf) -> tuple[Tensor, Tensor]:
    """Return the acquisition indices below `stop`, which censoring does not shift, and values."""
    rows = runs.get_run(index).get_acquisition_indices()[runs.get_file_frames(index)]
    rows = rows[rows < stop]
    return torch.from_numpy(rows), torch.from_numpy(runs.get_values(index)[: len(rows)])


def _choose_spans(runs: SampleSet, indices: np.ndarray) -> range:
    """Return the compared spans' first frames. The start of any run evokes the same response."""
    first = int(np.median([count_skipped_frames(runs.get_run(index)) for index in indices]))
    lengths = runs.lengths[indices] - first
    # A z-score is at most the square root of the number of terms.
    span = min(count_response_frames(runs.repetition_time), np.median(lengths) // MIN_SPAN_COUNT)
    span = max(int(span), 1)
    return range(first, first + span * np.clip(lengths.max() // span, 1, MAX_SPAN_COUNT), span)


def _compute_terms(runs: SampleSet, indices: np.ndarray, spans: range) -> Tensor:
    """Return the slowest cosines of each span, (spans * cosines, runs, regions)."""
    terms = torch.empty(len(spans) * COMPARED_COSINE_COUNT, len(indices), runs.space.size)
    for position, index in enumerate(indices):
        frames = torch.zeros(spans.stop, runs.space.size)
        frames.index_copy_(0, *_get_frames(runs, index, spans.stop))
        frames = frames[spans.start :].view(len(spans), spans.step, -1)
        terms[:, position] = project_onto_cosines(frames, COMPARED_COSINE_COUNT).mT.flatten(0, 1)
    return terms
