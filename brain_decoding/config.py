"""`RunConfig`: every setting of a run, typed."""

from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any, Literal, Self

from brain_decoding.core.batch import InputName
from brain_decoding.data.config import DataConfig
from brain_decoding.errors import format_truncated_list, require
from brain_decoding.modules.pretrain_config import PretrainConfig
from brain_decoding.networks.base import Network, import_class
from brain_decoding.storage.schema import load_dataclass
from brain_decoding.storage.settings import flatten_config


@dataclass(frozen=True)
class EarlyStoppingConfig:
    """Which epoch is kept, and when a stage stops.

    Args:
        monitor: The validation metric that selects the best classifier; loss breaks ties of
            accuracy. Pretraining and regression always use their loss.
        patience: Validated epochs without improvement before stopping; null never stops.
    """

    monitor: Literal["loss", "accuracy"] = "loss"
    patience: int | None = 15

    def __post_init__(self) -> None:
        require(
            self.patience is None or self.patience >= 1,
            f"`early_stopping.patience` is {self.patience}. Use 1 or more, or null.",
        )


@dataclass(frozen=True)
class ModelConfig:
    """The LightningModule. Users can name their own classes, so its arguments are a mapping.

    Attributes:
        class_path: The import path of a `Classifier`.
        init_args: Its arguments; `network` has a `class_path` and `init_args` of its own.
    """

    class_path: str
    init_args: dict[str, Any]

    @property
    def network_class_path(self) -> str:
        """The import path of the `Network`."""
        return self.init_args["network"]["class_path"]

    @property
    def network_args(self) -> dict[str, Any]:
        """The network's fields, except those that are set from the data."""
        return self.init_args["network"].get("init_args", {})

    @property
    def input_names(self) -> tuple[InputName, ...]:
        """The inputs that the network declares."""
        return import_class(self.network_class_path, Network).input_names

    @property
    def is_solved(self) -> bool:
        """Whether it is a `SolvedClassifier`, which needs neither seeds nor a validation set."""
        from brain_decoding.modules.solved import SolvedClassifier  # imports Lightning

        return issubclass(import_class(self.class_path, object), SolvedClassifier)


@dataclass(frozen=True)
class RunConfig:
    """Every setting of a run, as config.yaml holds it.

    Attributes:
        seed_everything: The training seed.
        trainer: The arguments of Lightning's `Trainer`.
        model: The classifier and its network.
        data: The source, split, windows and features.
        name: The run's name.
        pretrain: The self-supervised stage.
        early_stopping: Which epoch is kept.
    """

    seed_everything: int
    trainer: dict[str, Any]
    model: ModelConfig
    data: DataConfig
    name: str | None
    pretrain: PretrainConfig
    early_stopping: EarlyStoppingConfig

    @classmethod
    def from_dict(cls, values: dict[str, Any]) -> Self:
        """Invert `to_dict`."""
        return load_dataclass(cls, values)

    @property
    def user_class_paths(self) -> list[str]:
        """The import paths of the classes from other packages that the settings name."""
        return [
            path
            for path in _iter_class_paths(self.to_dict())
            if not path.startswith("brain_decoding.")
        ]

    def to_dict(self) -> dict[str, Any]:
        """Return the settings as nested plain values."""
        return asdict(self)

    def flatten(self) -> dict[str, Any]:
        """Return the settings by their dotted parameter names."""
        return flatten_config(self.to_dict())

    def override(self, changes: Mapping[str, Any]) -> Self:
        """Return a copy with these dotted keys, such as `data.split.fold`, set."""
        values = self.to_dict()
        for dotted_key, value in changes.items():
            *parents, key = dotted_key.split(".")
            section = values
            for parent in parents:
                section = section[parent]
            section[key] = value
        return self.from_dict(values)

    def with_absolute_paths(self) -> Self:
        """Return a copy whose data paths are independent of the working directory."""
        source, read = self.data.source and self.data.absolute_source, self.data.read
        return replace(
            self, data=replace(self.data, source=source, read=read.with_absolute_paths())
        )

    def without_unused_validation(self) -> Self:
        """Return a copy in which a solved model trains on its validation groups too."""
        is_unused = self.model.is_solved and not self.data.split.val_from_fold
        return self.override({"data.split.val": 0.0}) if is_unused else self

    def require_unchanged(
        self, given: Mapping[str, Any], free_prefixes: tuple[str, ...], remedy: str
    ) -> None:
        """Refuse changed settings, so that none is silently ignored.

        Args:
            given: Values by dotted name.
            free_prefixes: The beginnings of the names that may change.
            remedy: The end of the error message.
        """
        saved = self.flatten()
        # A user's class may have gained an argument since the run began.
        keys = [
            *saved,
            *(key for key in given if key not in saved and not key.startswith("model.")),
        ]
        changes = [
            f"`{key}` {given.get(key, 'unset')} (was {saved.get(key, 'unset')})"
            for key in keys
            if saved.get(key, ...) != given.get(key, ...) and not key.startswith(free_prefixes)
        ]
        listed = format_truncated_list(changes)
        require(not changes, f"The run was trained with other settings: {listed}. {remedy}")


def _iter_class_paths(value: Any) -> Iterator[str]:
    if isinstance(value, dict):
        if "class_path" in value:
            yield value["class_path"]
        value = list(value.values())
    for item in value if isinstance(value, list) else ():
        yield from _iter_class_paths(item)
