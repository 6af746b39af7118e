"""Windows at every frame of whole runs, whose targets are the synchronous runs' mean activation."""

import logging
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from brain_decoding.core.batch import Batch, InputName
from brain_decoding.core.samples import SampleSet
from brain_decoding.core.split_plan import TRAINING_SPLITS, SplitPlan
from brain_decoding.data.dataset import WindowDataset
from brain_decoding.data.partners import average_runs, find_partners
from brain_decoding.data.run_normalization import RunNormalizer
from brain_decoding.data.state import DataState
from brain_decoding.data.window_batches import CPU, iter_window_batches
from brain_decoding.data.windows import (
    Windows,
    create_evenly_spaced_windows,
    create_training_windows,
)
from brain_decoding.features.activation import compute_frame_gains, project_onto_cosines
from brain_decoding.features.whitening import compute_activation_whitening

log = logging.getLogger(__name__)

MAX_WHITENING_FRAMES = 16384


class PartnerDataset(WindowDataset):
    """Its batches' targets are the mean activation (batch, regions, cosines) of partner runs.

    Attributes:
        means: For each of its samples, the frames' mean over the run and its partners.
        whitening: Of the targets, so that weak responses count too, (regions, regions).
    """

    means: SampleSet
    whitening: Tensor

    def iter_batches(
        self, batch_size: int, device: torch.device = CPU, order: np.ndarray | None = None
    ) -> Iterator[Batch]:
        windows = self.windows if order is None else self.windows[order]
        batches = super().iter_batches(batch_size, device, order)
        means = iter_window_batches(self.means, windows, batch_size, device)
        count, whitening = self.pipeline.cosine_count, self.whitening.to(device)
        for batch, segments in zip(batches, means, strict=True):
            targets = torch.cat([project_onto_cosines(part, count) for _, part in segments])
            batch.targets = (targets.mT @ whitening).mT
            yield batch


def create_partner_datasets(
    samples: SampleSet, plan: SplitPlan, state: DataState, input_names: Sequence[InputName]
) -> tuple[WindowDataset, WindowDataset]:
    """Return the training runs' dataset and that of the validation runs, if any."""
    (training_rows, training_views), (val_rows, val_views) = (
        _list_runs(samples, plan.get_indices(*splits)) for splits in (TRAINING_SPLITS, ["val"])
    )
    rows = np.r_[training_rows, val_rows]
    runs = SampleSet.from_runs(
        samples.runs,
        samples.run_values,
        np.r_[training_views, val_views],
        metadata=samples.metadata.iloc[rows].assign(label=""),
        **{name: getattr(samples, name) for name in ("source", "kind", "space")},
    )
    normalized, indices = _normalize_runs(runs, state), np.arange(len(rows))
    training, validation = np.split(indices, [len(training_rows)])
    partners = find_partners(normalized, plan.groups[rows], indices, training)
    log.info(
        "Pretraining: %d of %d runs have synchronous runs of other %ss as their targets.",
        sum(len(partners[index]) > 0 for index in training),
        len(training),
        state.group_column.unit,
    )
    windows = create_training_windows(runs, training, state.window)
    dataset = PartnerDataset(runs, windows, state.pipeline, state.target_spec, input_names)
    dataset.means = runs.map_samples(lambda i, _: average_runs(normalized, i, partners[i]))
    frames = dataset.means.values[: dataset.means.lengths[training].sum()]
    frames = frames[:: -(-len(frames) // MAX_WHITENING_FRAMES)]
    dataset.whitening = compute_activation_whitening(torch.tensor(frames))
    windows = create_evenly_spaced_windows(runs, indices, state.window, step=2)
    return dataset, dataset.with_windows(windows).select_samples(validation)


def _list_runs(samples: SampleSet, indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return a sample of each run and the run's view. Only samples are used of a divided run."""
    run_indices, is_selected = samples.views[:, 0], np.isin(np.arange(len(samples)), indices)
    is_divided = np.isin(run_indices, run_indices[~is_selected])
    whole = [(index, 0, samples.runs[index].frame_count) for index in run_indices]
    views = np.where(is_divided[:, None], samples.views, whole)[indices]
    views, first = np.unique(views, axis=0, return_index=True)
    return indices[first], views


def _normalize_runs(runs: SampleSet, state: DataState) -> SampleSet:
    normalizer = RunNormalizer(runs, state.pipeline)

    def normalize_run(index: int, values: np.ndarray) -> np.ndarray:
        window = Windows(*np.array([[index], [0], [len(values)]]))
        frames = normalizer.normalize(window, torch.tensor(values[None]))[0]
        return (frames * compute_frame_gains(frames)[:, None]).numpy()

    return runs.map_samples(normalize_run)
