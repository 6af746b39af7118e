"""The `training` entry of a run's metrics.json."""

from dataclasses import asdict, dataclass, fields
from typing import Any, Self


@dataclass(frozen=True)
class ActivationSummary:
    """The choices that the training data made for a model of activation.

    Attributes:
        cosine_count: Activation features per region.
        trend_degree: Of the polynomial that is removed from each run; None if there is no baseline.
        uses_connectivity: Whether the model reads connectivity too.
        has_weights: Whether it reads the activation other than through its small networks.
        network_count: Number of small networks in the ensemble.
    """

    cosine_count: int
    trend_degree: int | None
    uses_connectivity: bool
    has_weights: bool
    network_count: int


@dataclass(frozen=True)
class TrainingSummary:
    """The epoch, validation loss and hardware of a run's best checkpoint.

    Attributes:
        best_epoch: Its epoch, counted from 1.
        validation_loss: Its validation loss; None without a validation set.
        window: Frames per window; None for whole runs and supplied matrices.
        corrections: What acquisition matching and balancing did.
        hardware: The device and the precision.
        watched: The network's `watched` scalars, such as alpha/layer_1.
        activation: How the model uses activation; None if it does not.
        is_refitted: Whether it was trained on the validation samples too.
    """

    best_epoch: int
    validation_loss: float | None
    window: int | None
    corrections: list[str]
    hardware: str
    watched: dict[str, float]
    activation: ActivationSummary | None = None
    is_refitted: bool = False

    def to_dict(self) -> dict[str, Any]:
        """Return one flat mapping, with the watched scalars last."""
        values = asdict(self)
        watched = values.pop("watched")
        return values | watched

    @classmethod
    def from_dict(cls, values: dict[str, Any]) -> Self:
        """Invert `to_dict`."""
        watched = dict(values)
        named = {f.name: watched.pop(f.name) for f in fields(cls) if f.name in watched}
        if activation := named.get("activation"):
            named["activation"] = ActivationSummary(**activation)
        return cls(**named, watched=watched)
