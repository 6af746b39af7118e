"""Validation and test metrics of samples, accumulated from batches of windows."""

import torch
from torch import Tensor
from torchmetrics import Metric

from brain_decoding.core.batch import Batch
from brain_decoding.core.targets import RegressionSpec
from brain_decoding.data.window_batches import average_by_sample
from brain_decoding.evaluation.metrics import compute_metrics


class SampleMetrics(Metric):
    """Averages each sample's window logits, and applies `compute_metrics`."""

    logits: list[Tensor]
    targets: list[Tensor]
    sample_indices: list[Tensor]

    def __init__(self) -> None:
        super().__init__(sync_on_compute=False)  # every process scores every sample
        for name in ("logits", "targets", "sample_indices"):
            self.add_state(name, [], dist_reduce_fx="cat")

    def update(self, logits: Tensor, batch: Batch) -> None:
        self.logits.append(logits)
        self.targets.append(batch.targets)
        self.sample_indices.append(batch.sample_indices)

    def average_windows(self) -> tuple[Tensor, Tensor, Tensor]:
        """Return each sample's mean logits, its target and its index, on the CPU."""
        indices = torch.cat(self.sample_indices).cpu()
        logits, first = average_by_sample(torch.cat(self.logits), indices)
        return logits, torch.cat(self.targets).cpu()[first], indices[first]

    def compute(self) -> dict[str, float]:
        logits, targets, _ = self.average_windows()
        if targets.is_floating_point():  # errors are in the training labels' standard deviations
            return compute_metrics(
                RegressionSpec().compute_outputs(logits), targets.double().numpy()
            )
        return compute_metrics(logits.softmax(dim=1).numpy(), targets.numpy())
