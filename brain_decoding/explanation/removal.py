"""The removal check: compare removing the most important regions with removing random ones."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from brain_decoding.core.progress import create_progress_bar
from brain_decoding.data.window_batches import average_by_sample
from brain_decoding.explanation.inputs import PackedNetwork
from brain_decoding.explanation.results import ImportanceMaps, RemovalResult, compute_nanmean
from brain_decoding.explanation.windows import HeldOutWindows
from brain_decoding.modules.micro_batches import MicroBatches

REMOVED_FRACTIONS = (0.1, 0.25, 0.5)
RANDOM_DRAW_COUNT = 2
"""Regions are drawn independently for each sample, so a few draws cover many sets."""


@torch.no_grad()
def run_removal_check(
    model: PackedNetwork,
    windows: HeldOutWindows,
    ranking_maps: list[ImportanceMaps],
    fill: Tensor,
    seed: int,
) -> list[RemovalResult]:
    """Score `windows.subset` with all entries of some regions replaced.

    Args:
        model: The network.
        windows: The held-out windows.
        ranking_maps: For each half, the importance in other samples. A ranking from its own would
            select regions that helped by chance, and pass this check without any signal.
        fill: The replacement values, (regions, columns).
        seed: Of the random regions.

    Returns:
        The result for no removed region, and one for each of `REMOVED_FRACTIONS`.
    """
    counts = sorted({max(1, round(f * model.region_count)) for f in REMOVED_FRACTIONS})
    importance = np.stack([compute_nanmean(maps.regions) for maps in ranking_maps])
    ranks = (-importance).argsort(axis=1).argsort(axis=1)

    def draw_ranks(draw: int, row: int) -> np.ndarray:
        """Draw one row of an array (draws, samples, regions), which is too large for voxels."""
        offset = (draw * len(windows.predictions) + row) * model.region_count
        rng = np.random.Generator(np.random.PCG64(seed).advance(offset))
        return rng.random(model.region_count).argsort()

    def score_batch(batch: Tensor) -> Tensor:
        micro_batches = MicroBatches([batch], model.network, model.network)
        return micro_batches.compute_outputs(model.compute_logits)

    batch_logits = []
    with create_progress_bar("Removing regions", len(windows.subset)) as progress:
        for indices, batch in model.iter_batches(windows.dataset, windows.subset):
            halves, rows = windows.halves[indices.numpy()], windows.rows[indices.numpy()]
            random_ranks = [
                [draw_ranks(draw, row) for row in rows.tolist()]
                for draw in range(RANDOM_DRAW_COUNT)
            ]
            rankings = torch.from_numpy(np.array([ranks[halves], *random_ranks]))
            logits = [score_batch(batch.clone())]
            for is_removed in (ranking < count for count in counts for ranking in rankings):
                mask = model.expand_region_mask(is_removed.to(batch.device))
                logits.append(score_batch(torch.where(mask, fill, batch)))
            batch_logits.append(torch.stack(logits, dim=1))
            progress.update(len(batch))

    rows = windows.rows[windows.subset]
    means, _ = average_by_sample(torch.cat(batch_logits), torch.from_numpy(rows))
    scored = windows.get_scored_predictions().select(np.unique(rows))
    outputs = map(scored.target_spec.compute_outputs, means.unbind(dim=1))
    variants = (replace(scored, outputs=values) for values in outputs)
    intact = next(variants)
    return [RemovalResult(0, intact, [intact] * RANDOM_DRAW_COUNT)] + [
        RemovalResult(count, next(variants), [next(variants) for _ in range(RANDOM_DRAW_COUNT)])
        for count in counts
    ]
