"""Supervised training of any network."""

from dataclasses import replace
from threading import Lock
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, mse_loss

from brain_decoding.core.batch import Batch
from brain_decoding.core.targets import RegressionSpec
from brain_decoding.data.datamodule import BrainDataModule
from brain_decoding.errors import require
from brain_decoding.evaluation.prediction_intervals import fit_prediction_intervals
from brain_decoding.modules.optimizers import OptimizerConfig
from brain_decoding.modules.sample_metrics import SampleMetrics
from brain_decoding.modules.task import BaseTask
from brain_decoding.networks.base import Network

_COUNT_LOCK = Lock()
"""Worker threads share a batch on a CPU. Not an attribute, so that modules can be copied."""


class Classifier(BaseTask):
    """Cross-entropy on windows or, for a measurement, the squared error of its z-score.

    A sample is scored by the mean of its windows' outputs.

    Args:
        network: The network to train.
        optimizer: The optimizer and its schedule.
        mixup: Mix pairs of windows and labels, with weights from Beta(mixup, mixup); 0 is off.
        label_smoothing: Fraction of each label's probability that is spread over all classes.
        freeze_encoder: Train only the readout, as a linear probe of the pretrained encoder.
    """

    supports_regression: ClassVar[bool] = False
    """A subclass with its own `prepared_loss` or `solve` sets this if it handles a measurement."""

    def __init__(
        self,
        network: Network,
        optimizer: OptimizerConfig = OptimizerConfig(),
        mixup: float = 0.0,
        label_smoothing: float = 0.0,
        freeze_encoder: bool = False,
    ) -> None:
        super().__init__(network, optimizer)
        require(mixup >= 0, f"`model.mixup` is {mixup}. Use 0 or more.")
        require(
            0 <= label_smoothing < 1,
            f"`model.label_smoothing` is {label_smoothing}. Use 0 to below 1.",
        )
        require(
            not freeze_encoder or hasattr(network, "encoder"),
            f"`model.freeze_encoder`: {type(network).__name__} has no encoder. Set it to false.",
        )
        self.mixup, self.label_smoothing = mixup, label_smoothing
        self.freeze_encoder = freeze_encoder
        self.sample_metrics = SampleMetrics()
        self._has_final_intervals = False  # a solver's out-of-fold errors outnumber validation's
        self._window_counts: Tensor | None = None  # correct and total, over the training epoch

    @property
    def is_regression(self) -> bool:
        """Whether the target is a measurement, for which the network has a single output."""
        return self.network.classes == 1

    def forward(self, *inputs: Tensor) -> Tensor:
        """Return the network's logits (batch, classes) for its inputs, in their declared order."""
        return self.network(*inputs)

    def setup(self, stage: str) -> None:
        self.network.requires_grad_(True)
        if self.freeze_encoder:
            self.network.get_submodule("encoder").requires_grad_(False)

    def on_train_start(self) -> None:
        self._window_counts = torch.zeros(2, dtype=torch.int64, device=self.device)

    def reset_epoch_totals(self) -> None:
        super().reset_epoch_totals()
        if self._window_counts is not None:
            self._window_counts.zero_()  # in place: a captured step adds to this memory

    def on_train_epoch_start(self) -> None:
        if self.freeze_encoder:
            self.network.get_submodule("encoder").eval()

    def prepare_batch(self, inputs: tuple[Tensor, ...], targets: Tensor) -> tuple[Tensor, ...]:
        classes = torch.arange(self.network.classes, device=targets.device)
        columns = targets.view(len(targets), -1)
        if not targets.is_floating_point():  # class indices
            columns = columns == classes
        prepared = *inputs, columns.to(inputs[0].dtype)
        if not self.mixup:
            return prepared
        concentration = torch.full((len(targets),), self.mixup, device=targets.device)
        beta = torch.distributions.Beta(concentration, concentration, validate_args=False)
        weights = beta.sample()
        # Nodes and adjacency are often one tensor, which is then mixed once.
        mixed = {tensor: _mix_neighbors(tensor, weights) for tensor in set(prepared)}
        return tuple(mixed[tensor] for tensor in prepared)

    def prepared_loss(self, *prepared: Tensor) -> Tensor:
        """Return the mean loss of the network's inputs followed by targets (batch, classes).

        For a graph network that is `prepared_loss(nodes, adjacency, target)`.
        """
        *inputs, target = prepared
        if self.network.has_penalty:
            logits, penalty = self.network.compute_logits_and_penalty(*inputs)
        else:
            logits, penalty = self(*inputs), None
        if self.is_regression:
            loss = mse_loss(logits.float(), target.float())
        else:
            self._count_correct(logits, target)
            loss = cross_entropy(logits, target, label_smoothing=self.label_smoothing)
        return loss if penalty is None else loss + penalty

    def on_train_epoch_end(self) -> None:
        super().on_train_epoch_end()
        if self._window_counts is not None and self._window_counts[1]:
            self.log_scalars({"train/accuracy": self._window_counts[0] / self._window_counts[1]})

    def validation_step(self, batch: Batch, batch_idx: int) -> None:
        logits = self.split_batch(*batch.inputs.values()).compute_outputs(self)
        self.sample_metrics.update(logits, batch)

    def test_step(self, batch: Batch, batch_idx: int) -> None:
        self.validation_step(batch, batch_idx)

    def on_validation_epoch_end(self) -> None:
        if self.is_regression and self.trainer.state.fn == "fit" and not self._has_final_intervals:
            logits, _, sample_indices = self.sample_metrics.average_windows()
            self.calibrate_intervals(logits, sample_indices.numpy())
        self._log_metrics("val")

    def on_test_epoch_end(self) -> None:
        self._log_metrics("test")

    def calibrate_intervals(
        self, logits: Tensor, sample_indices: np.ndarray, link: list[list[float]] | None = None
    ) -> None:
        """Store a regression's interval width, and any `link`, in the data state.

        Args:
            logits: Outputs for samples whose groups were held out, (samples, 1).
            sample_indices: Those samples, (samples,).
            link: As in `RegressionSpec`.
        """
        data = getattr(self.trainer, "datamodule", None)
        if isinstance(data, BrainDataModule) and isinstance(data.state.target_spec, RegressionSpec):
            spec = replace(data.state.target_spec, link=link)
            targets = spec.encode(data.samples.labels[sample_indices])
            predicted, groups = spec.compute_outputs(logits)[:, 0], data.split_plan.groups
            data.state.target_spec = fit_prediction_intervals(
                spec, predicted, targets, groups[sample_indices]
            )
            self._has_final_intervals = self.training  # as in `solve`, and not in validation

    def _count_correct(self, logits: Tensor, target: Tensor) -> None:
        if self._window_counts is not None:
            is_correct = logits.argmax(dim=1) == target.argmax(dim=1)
            counts = torch.stack([is_correct, torch.ones_like(is_correct)]).sum(dim=1)
            with _COUNT_LOCK:
                self._window_counts += counts

    def _log_metrics(self, split: str) -> None:
        metrics = self.sample_metrics.compute()
        self.sample_metrics.reset()
        for name, value in metrics.items():
            self.log_scalars({f"{split}/{name}": value}, prog_bar=name in ("accuracy", "r"))


def _mix_neighbors(batch: Tensor, weights: Tensor) -> Tensor:
    """Interpolate each window with its neighbor; batches are already in random order."""
    return batch.lerp(batch.roll(1, 0), weights.to(batch.dtype).view(-1, *[1] * (batch.ndim - 1)))
