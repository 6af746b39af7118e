"""A batch of windows, as a network's named inputs."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

if TYPE_CHECKING:
    from torch import Tensor

InputName = Literal["nodes", "adjacency", "series", "activation", "run_graph", "subject_graph"]
GRAPH_INPUTS: tuple[InputName, ...] = ("nodes", "adjacency")
RUN_GRAPH_INPUTS: tuple[InputName, ...] = ("run_graph", "subject_graph")


@dataclass  # not frozen: Lightning copies it field by field to convert its precision
class Batch:
    """The inputs that a network declares, with their targets.

    Attributes:
        inputs: In the order of the network's `input_names`: `nodes` (batch, regions, features),
            `adjacency` (batch, regions, regions), `series` (batch, frames, regions),
            `activation` (batch, regions, cosines), or the Pearson matrices `run_graph` and
            `subject_graph` (batch, regions, regions).
        targets: Targets as `TargetSpec.encode_for_training` gives them, (batch,). With
            `data.adjust_for`, training batches of classes hold probabilities, (batch, classes).
        sample_indices: The index in the `SampleSet` of each window's sample, (batch,).
    """

    inputs: dict[InputName, Tensor]
    targets: Tensor
    sample_indices: Tensor

    def __len__(self) -> int:
        return len(self.targets)
