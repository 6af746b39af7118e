"""The instantiated objects of a run."""

from dataclasses import dataclass
from typing import Any

import torch
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.utilities.exceptions import MisconfigurationException

from brain_decoding.config import RunConfig
from brain_decoding.core.lazy_imports import set_determinism
from brain_decoding.data.datamodule import BrainDataModule
from brain_decoding.errors import InputError
from brain_decoding.inference.hardware import (
    resolve_device,
    resolve_precision,
    select_fastest_precision,
)
from brain_decoding.modules.classifier import Classifier
from brain_decoding.modules.solved import SolvedClassifier
from brain_decoding.training.callbacks import AtomicCheckpointIO


@dataclass(frozen=True)
class Experiment:
    """What LightningCLI instantiates from a `RunConfig`.

    Attributes:
        config: The settings.
        datamodule: The data, split and with fitted features.
        model: The untrained classifier.
        trainer_options: `config.trainer`, with its classes instantiated.
    """

    config: RunConfig
    datamodule: BrainDataModule
    model: Classifier
    trainer_options: dict[str, Any]

    def get_trainer_objects(self, key: str) -> list[Any]:
        """Return the user's `callbacks` or `plugins` as a list."""
        value = self.trainer_options[key]
        return [] if value is None else list(value) if isinstance(value, list) else [value]

    def create_trainer(self, callbacks: list[Callback], **overrides: Any) -> Trainer:
        """Create a Trainer on the GPU if there is one, by default in the fastest precision."""
        plugins = [*self.get_trainer_objects("plugins"), AtomicCheckpointIO()]
        options: dict[str, Any] = (
            self.trainer_options | overrides | {"callbacks": callbacks, "plugins": plugins}
        )
        device = resolve_device(options["accelerator"])
        precision = options["precision"] or select_fastest_precision(device, self.model.network)
        options |= {"accelerator": device.type, "precision": resolve_precision(device, precision)}
        # Deterministic mode would otherwise fill every new tensor with NaN first.
        torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
        is_solved_on_cpu = isinstance(self.model, SolvedClassifier) and device.type == "cpu"
        if is_solved_on_cpu and options["deterministic"] is True:
            set_determinism(True)
            options["deterministic"] = None
        try:
            return Trainer(**options)
        except (MisconfigurationException, ValueError, TypeError) as error:
            raise InputError(f"`trainer`: {' '.join(str(error).split())[:400]}") from error
