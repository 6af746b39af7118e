"""The base of classifiers whose weights come from a solver, and not from gradient steps."""

from typing import Any, ClassVar

import numpy as np

from brain_decoding.core.batch import Batch
from brain_decoding.data.dataset import WindowDataset
from brain_decoding.modules.classifier import Classifier
from brain_decoding.networks.base import Network


class SolvedClassifier(Classifier):
    """Trains in one epoch of one step, which calls `solve`.

    Args:
        network: The network whose weights `solve` sets.
    """

    trainer_overrides: ClassVar[dict[str, Any]] = {
        "max_epochs": 1,
        "limit_train_batches": 1,
        "precision": "32-true",
        "devices": 1,
        "num_nodes": 1,
        "strategy": "auto",
    }

    def __init__(self, network: Network) -> None:
        super().__init__(network)
        self.automatic_optimization = False

    def solve(
        self, dataset: WindowDataset, groups: np.ndarray, batch_size: int
    ) -> dict[str, float]:
        """Set the network's weights, and return any scalars to log.

        Args:
            dataset: The fixed windows of the training samples.
            groups: The group id of every sample of `dataset.samples`. Tuning must hold out whole
                groups.
            batch_size: Windows to compute at a time.
        """
        raise NotImplementedError

    def configure_optimizers(self) -> None:
        return None

    def training_step(self, batch: Batch, batch_idx: int) -> Any:
        data = self.trainer.datamodule  # type: ignore[attr-defined]
        splits = ["train", "val"] if data.state.is_refitted else ["train"]
        dataset, groups = data.graphs(*splits), data.split_plan.groups
        self._scalars = self.solve(dataset, groups, data.config.batch_size) or {}

    def on_train_epoch_end(self) -> None:
        self.log_scalars({f"train/{name}": value for name, value in self._scalars.items()})
