"""The LightningDataModule."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from lightning.pytorch import LightningDataModule
from numpy.typing import ArrayLike

from brain_decoding.core.batch import GRAPH_INPUTS, RUN_GRAPH_INPUTS, Batch, InputName
from brain_decoding.core.samples import SampleSet
from brain_decoding.core.split_plan import TRAINING_SPLITS, SplitPlan
from brain_decoding.core.targets import NO_TARGET
from brain_decoding.data.config import DataConfig
from brain_decoding.data.controls import apply_control
from brain_decoding.data.dataset import WindowDataset
from brain_decoding.data.partner_dataset import create_partner_datasets
from brain_decoding.data.preparation import create_training_dataset, prepare_data
from brain_decoding.data.state import DataState
from brain_decoding.data.window_batches import CPU
from brain_decoding.data.windows import draw_windows
from brain_decoding.errors import require
from brain_decoding.readers.in_memory import Arrays, format_column, read_arrays, validate_column
from brain_decoding.readers.sources import load_samples
from brain_decoding.readers.targets import apply_target_type
from brain_decoding.splitting.groups import compute_group_ids


@dataclass(frozen=True)
class BatchLoader:
    """Batches that are generated anew each epoch, on the device and hence without workers."""

    iter_batches: Callable[[], Iterator[Batch]]
    batch_count: int

    def __len__(self) -> int:
        return self.batch_count

    def __iter__(self) -> Iterator[Batch]:
        # A generator: on resuming, Lightning calls iter() before it has restored the epoch.
        yield from self.iter_batches()


class BrainDataModule(LightningDataModule):
    """Windows of samples as network inputs, in stratified splits that keep groups whole.

    It takes the fields of `DataConfig` as arguments, and reads nothing until it is used.

    Attributes:
        config: The arguments.
        input_names: The inputs to prepare features for. Set it before first use if the network's
            are not `nodes` and `adjacency`.
    """

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__()
        self.config = DataConfig(*args, **options)
        if isinstance(path := self.config.source, Path):  # absolute: never a data set's name
            self.config = replace(self.config, source=str(path.expanduser().absolute()))
        self.input_names: Sequence[InputName] = GRAPH_INPUTS
        self.seed = torch.initial_seed()
        self._given_samples: SampleSet | None = None

    @classmethod
    def from_config(cls, config: DataConfig, samples: SampleSet | None = None) -> Self:
        """Create the data module of `config`, with `samples` in place of its source if given."""
        datamodule = cls(**vars(config))
        datamodule._given_samples = samples
        return datamodule

    @classmethod
    def from_arrays(cls, scans: Arrays, y: ArrayLike, groups: ArrayLike, **options: Any) -> Self:
        """Create the data module of arrays in memory.

        Args:
            scans: One (frames, regions) array or DataFrame per sample.
            y: Their labels, (samples,).
            groups: Their subjects, (samples,).
            **options: Any field of `DataConfig` but `source`.
        """
        config = DataConfig("", **options)
        samples = read_arrays(scans, config.kind, config.read)
        labels = format_column(validate_column("y", y, len(samples)))
        subjects = format_column(validate_column("groups", groups, len(samples)))
        samples = samples.with_columns(label=labels, subject=subjects)
        return cls.from_config(config, apply_target_type(samples, config.target_type))

    @cached_property
    def samples(self) -> SampleSet:
        """The source's samples, under the negative control if there is one."""
        samples = self._given_samples or load_samples(self.config)
        return apply_control(samples, self.config.control, self.config.split)

    @cached_property
    def state(self) -> DataState:
        """The split, the window and the fitted features."""
        state, self.matched_samples = prepare_data(self.samples, self.config, self.input_names)
        return state

    @cached_property
    def matched_samples(self) -> SampleSet:
        """The samples after acquisition matching, which all windows are cut from."""
        state = self.state  # which sets this attribute, unless it was loaded
        return vars(self).get("matched_samples") or state.matcher.apply(self.samples)

    @cached_property
    def split_plan(self) -> SplitPlan:
        """Each sample's split and group."""
        return SplitPlan(self.state.splits, compute_group_ids(self.samples, self.config.split))

    @property
    def regions(self) -> int:
        """The number of regions, for `Network.regions`."""
        return self.state.space.size

    @property
    def node_features(self) -> int:
        """Features per node or, for series alone, frames per window; for `Network.features`."""
        if set(self.input_names) == {"series"}:
            return self.state.window or 0
        if set(self.input_names) - set(RUN_GRAPH_INPUTS) == {"activation"}:
            return self.state.pipeline.cosine_count
        return self.state.pipeline.count_node_features(self.regions)

    @property
    def classes(self) -> int:
        """The number of classes, or 1 for a measurement; for `Network.classes`."""
        return self.state.target_spec.output_count

    def graphs(self, split: str, *other_splits: str) -> WindowDataset:
        """Return the fixed windows of train, val or test. Indexing gives PyG `Data`."""
        dataset = self._create_evaluation_dataset(split, *other_splits)
        if dataset.descriptors:  # on all cores, which indexing one by one would not use
            dataset.descriptors.precompute(self.split_plan.get_indices(split, *other_splits))
        return dataset

    def draw_activation(self, count: int) -> tuple[torch.Tensor, torch.Tensor]:
        """Return the activation and the stratum indices of up to `count` fixed training windows."""
        dataset = self._create_training_dataset(TRAINING_SPLITS, ["activation"])
        order = draw_windows(dataset.windows, min(count, len(dataset)), np.random.default_rng(0))
        batches = dataset.iter_batches(self.config.batch_size, order=order)
        training, classes = (
            self.split_plan.get_indices("train"),
            np.full(len(self.samples), NO_TARGET),
        )
        classes[training] = np.unique(self.samples.get_strata(training), return_inverse=True)[1]
        targets = torch.from_numpy(classes[dataset.windows.sample_indices[order]])
        return torch.cat([batch.inputs["activation"] for batch in batches]), targets

    def train_dataloader(self) -> BatchLoader:
        trainer, task = self.trainer, self._task
        is_pretraining = not getattr(task, "needs_labels", True)
        if getattr(task, "uses_whole_runs", False):
            dataset = self._partner_datasets[0]
            min_size = len(dataset) // (self.state.window or 1)  # each frame about once
        else:
            splits = TRAINING_SPLITS if is_pretraining else ["train"]
            dataset = self._create_training_dataset(splits, self._get_input_names())
            min_size = len(self.split_plan.get_indices(*splits))
            dataset = dataset if is_pretraining else dataset.with_residual_classes()
            vars(self).pop("_partner_datasets", None)  # which hold a copy of the runs
        rank, world_size = (trainer.global_rank, trainer.world_size) if trainer else (0, 1)
        epoch_size = self.config.epoch_size
        if not getattr(getattr(task, "network", None), "adds_noise", False):
            epoch_size = min(epoch_size, len(dataset))  # more would only repeat the same inputs
        epoch_size = max(min_size, epoch_size)
        # Only full batches: a short one disturbs batch norm and a captured CUDA graph.
        batch_size = min(self.config.batch_size, max(2, epoch_size))
        batch_count = -(-epoch_size // (batch_size * world_size))

        def iter_batches() -> Iterator[Batch]:
            epoch = trainer.current_epoch if trainer else 0
            rng = np.random.default_rng([self.seed, is_pretraining, epoch])
            order = draw_windows(dataset.windows, batch_count * batch_size * world_size, rng)
            return dataset.iter_batches(batch_size, self._device, order[rank::world_size].copy())

        return BatchLoader(iter_batches, batch_count)

    def val_dataloader(self) -> BatchLoader:
        return self._create_evaluation_loader("val")

    def test_dataloader(self) -> BatchLoader:
        return self._create_evaluation_loader("test")

    def transfer_batch_to_device(self, batch: Any, device: Any, dataloader_idx: int) -> Any:
        return batch

    def state_dict(self) -> dict[str, Any]:
        return self.state.to_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        state = DataState.from_dict(state_dict, self.samples.source.name)
        require(
            state.is_own_data(self.samples),
            f"{self.samples.source}: these are not the scans, subjects, groups and labels that the "
            "run began with. Restore those, or start a new run without `ckpt_path`.",
        )
        self.state = state
        for derived in ("split_plan", "matched_samples"):
            vars(self).pop(derived, None)

    @property
    def _device(self) -> torch.device:
        return self.trainer.strategy.root_device if self.trainer else CPU

    @property
    def _task(self) -> Any:
        return self.trainer and self.trainer.lightning_module

    @cached_property
    def _partner_datasets(self) -> tuple[WindowDataset, WindowDataset]:
        names = self._get_input_names()
        return create_partner_datasets(self.matched_samples, self.split_plan, self.state, names)

    def _get_input_names(self) -> Sequence[InputName]:
        return getattr(getattr(self._task, "network", None), "input_names", self.input_names)

    def _create_training_dataset(
        self, splits: Sequence[str], input_names: Sequence[InputName]
    ) -> WindowDataset:
        samples, indices = self.matched_samples, self.split_plan.get_indices(*splits)
        return create_training_dataset(samples, indices, self.state, self.config, input_names)

    def _create_evaluation_dataset(self, *splits: str) -> WindowDataset:
        samples, indices = self.matched_samples, self.split_plan.get_indices(*splits)
        windows = self.state.create_evaluation_windows(samples, indices)
        return self.state.create_dataset(samples, windows, self._get_input_names())

    def _create_evaluation_loader(self, split: str) -> BatchLoader:
        """Every process scores every sample once, so that none is padded or counted twice."""
        if split not in self.state.splits:
            return BatchLoader(lambda: iter(()), 0)
        if getattr(self._task, "uses_whole_runs", False):
            dataset = self._partner_datasets[1]
        else:
            dataset = self._create_evaluation_dataset(split)
        if split == "val" and self.state.is_refitted and self._task:
            dataset = dataset.with_inputs()  # it is scored by the stored out-of-fold logits
        batch_size = self.config.batch_size
        batch_count = -(-len(dataset) // batch_size)
        return BatchLoader(lambda: dataset.iter_batches(batch_size, self._device), batch_count)
