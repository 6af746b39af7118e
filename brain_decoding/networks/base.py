"""The base class of all networks."""

from dataclasses import dataclass, fields
from importlib import import_module
from typing import Any, ClassVar

from torch import Tensor, nn

from brain_decoding.core.batch import GRAPH_INPUTS, InputName
from brain_decoding.errors import InputError, require
from brain_decoding.features.pipeline import FeaturePipeline

LARGE_LAYER = 2048
"""Regions times width from which bf16 products on a CPU outweigh the cost of conversion."""


@dataclass(eq=False, repr=False, kw_only=True)
class Network(nn.Module):
    """Maps a batch of windows to logits. Subclasses are dataclasses, so checkpoints store fields.

    Args:
        regions: Number of regions; set from the data.
        features: Features per node or, if the only input is `series` or `activation`, frames per
            window or cosines; set from the data.
        classes: Number of classes, or 1 for a measurement; set from the data.

    Attributes:
        input_names: The arguments of `forward`, in order: `nodes` (batch, regions, features),
            `adjacency` (batch, regions, regions), `series` (batch, frames, regions) or
            `activation` (batch, regions, cosines). No other input is computed.
    """

    input_names: ClassVar[tuple[InputName, ...]] = GRAPH_INPUTS

    regions: int
    features: int
    classes: int

    def __post_init__(self) -> None:
        super().__init__()

    def forward(self, *inputs: Any, **named: Any) -> Tensor:
        """Return the logits (batch, classes) of the inputs that `input_names` lists."""
        raise NotImplementedError

    def embed(self, *inputs: Any, **named: Any) -> Tensor:
        """Return the input of the last layer, which must be called `head`, (batch, size)."""
        head = getattr(self, "head", None)
        if not isinstance(head, nn.Module):
            raise InputError(
                f"{type(self).__name__} gives no embeddings. Call its last layer 'head', or "
                "override its embed method."
            )
        head_inputs: list[Tensor] = []
        with head.register_forward_pre_hook(lambda _, args: head_inputs.append(args[0])):
            self(*inputs, **named)
        return head_inputs[-1].flatten(1)

    def compute_logits_and_penalty(self, *inputs: Tensor) -> tuple[Tensor, Tensor]:
        """Return the logits and a scalar to add to the training loss, a mean over the windows."""
        raise NotImplementedError

    def fit_statistics(
        self, activation: Tensor, targets: Tensor, pipeline: FeaturePipeline
    ) -> None:
        """Fit buffers to training windows, on the CPU.

        Args:
            activation: (windows, regions, cosines).
            targets: Indices of classes or of a measurement's quantile bins, or `NO_TARGET` if
                unlabelled, (windows,).
            pipeline: The fitted features.
        """
        raise NotImplementedError

    @property
    def needs_statistics(self) -> bool:
        """Whether training first calls `fit_statistics`."""
        return False

    @property
    def adds_noise(self) -> bool:
        """Whether a window differs each time that it is trained on, so an epoch may repeat it."""
        return False

    @property
    def has_penalty(self) -> bool:
        """Whether training calls `compute_logits_and_penalty` in place of `forward`."""
        return False

    @property
    def capturable(self) -> bool:
        """Whether `forward` never synchronises the GPU, so that it can run as a CUDA graph."""
        return False

    @property
    def separable(self) -> bool:
        """Whether windows never affect each other, so that micro-batches give the same result."""
        return False

    @property
    def bound_by_products(self) -> bool:
        """Whether large matrix products dominate on a CPU, so that bf16 is faster there."""
        return False

    def watched(self) -> dict[str, Tensor]:
        """Return scalars to log to TensorBoard after each epoch."""
        return {}

    def to_dict(self) -> dict[str, Any]:
        """Return the class path and fields from which `build_network` recreates this network."""
        return {
            "class_path": f"{type(self).__module__}.{type(self).__qualname__}",
            "init_args": {field.name: getattr(self, field.name) for field in fields(self)},
        }

    def require_positive(self, *options: str) -> None:
        """Raise `InputError` if any of these fields is below 1."""
        for option in options:
            value = getattr(self, option)
            require(value >= 1, f"`model.network.{option}` is {value}. Use 1 or more.")


def is_built_in(module: nn.Module) -> bool:
    """Return whether `module`'s class is this package's, and not a user's subclass."""
    return type(module).__module__.startswith("brain_decoding.")


def build_network(saved: dict[str, Any]) -> Network:
    """Create an untrained network from `Network.to_dict`."""
    return import_class(saved["class_path"], Network)(**saved["init_args"])


def import_class(path: str, base: type) -> Any:
    """Import a subclass of `base`. Anything else is refused, as the caller will call it."""
    module, _, name = path.rpartition(".")
    try:
        found = getattr(import_module(module), name)
    except (ImportError, AttributeError, ValueError) as error:
        raise InputError(f"{path} cannot be imported. Check its name, or install it.") from error
    require(
        isinstance(found, type) and issubclass(found, base),
        f"{path} is not a {base.__name__}. Name a subclass of {base.__module__}.{base.__name__}.",
    )
    return found
