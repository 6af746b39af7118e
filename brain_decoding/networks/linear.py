"""The networks whose weights come from a solver."""

from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from brain_decoding.core.batch import InputName
from brain_decoding.networks.base import Network
from brain_decoding.networks.factored import FactoredNetwork


@dataclass(eq=False, repr=False, kw_only=True)
class LinearNetwork(Network):
    """A linear layer on the strict upper triangle of the adjacency matrix."""

    def __post_init__(self) -> None:
        super().__post_init__()
        rows, columns = torch.triu_indices(self.regions, self.regions, offset=1)
        self.upper_indices: Tensor
        self.register_buffer("upper_indices", rows * self.regions + columns, persistent=False)
        self.head = nn.Linear(len(rows), self.classes)

    def extract_features(self, nodes: Tensor, adjacency: Tensor) -> Tensor:
        """Return the head's input: the adjacency's strict upper triangle, (batch, pairs)."""
        return adjacency.flatten(1).gather(1, self.upper_indices.expand(len(adjacency), -1))

    def forward(self, nodes: Tensor, adjacency: Tensor) -> Tensor:
        return self.head(self.extract_features(nodes, adjacency))


@dataclass(eq=False, repr=False, kw_only=True)
class RegionReadout(Network):
    """A linear layer on the flattened node features, plus any branches that its solver attaches.

    A branch is a `FactoredNetwork` of the activation, which is the last of a node's features.
    """

    input_names: ClassVar[tuple[InputName, ...]] = ("nodes",)

    def __post_init__(self) -> None:
        super().__post_init__()
        self.head = nn.Linear(self.regions * self.features, self.classes)
        self.branches = nn.ModuleList()
        self.register_load_state_dict_pre_hook(_create_saved_branches)

    def extract_features(self, nodes: Tensor) -> Tensor:
        """Return the head's input, (batch, regions * features)."""
        return nodes.flatten(1)

    def forward(self, nodes: Tensor) -> Tensor:
        logits = self.head(self.extract_features(nodes))
        for branch in self.branches:
            logits = logits + branch(nodes)
        return logits

    def find_used_features(self) -> Tensor:
        """Return whether the head has a nonzero weight for each node feature, (features,)."""
        return self.head.weight.view(-1, self.features).any(dim=0)

    def select_last_features(self, count: int) -> "RegionReadout":
        """Return a network of each node's last `count` features, which shares the branches."""
        weight = self.head.weight.unflatten(1, (self.regions, self.features))[..., -count:]
        with torch.random.fork_rng([]):  # its initial weights are overwritten
            network = RegionReadout(regions=self.regions, features=count, classes=self.classes)
        network.head.load_state_dict({"weight": weight.flatten(1), "bias": self.head.bias})
        network.branches = self.branches
        return network.train(self.training)


def _create_saved_branches(
    network: RegionReadout, state: dict[str, Tensor], prefix: str, *_: Any
) -> None:
    """The training data decide whether there are branches, so only the weights show it."""
    branches = nn.ModuleList()
    while (name := f"{prefix}branches.{len(branches)}") + ".norms" in state:
        cosines, filter_count, hidden_size = (
            len(state[f"{name}.{key}"]) for key in ("norms", "filters.weight", "hidden.bias")
        )
        sizes = network.regions, cosines, network.classes, filter_count, hidden_size
        branches.append(FactoredNetwork(*sizes))
    network.branches = branches.to(network.head.weight.device).train(network.training)
