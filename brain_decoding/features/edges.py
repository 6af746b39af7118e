"""Selection of graph edges from connectivity matrices."""

from dataclasses import dataclass
from typing import Literal, get_args

import numpy as np
import torch
from torch import Tensor

from brain_decoding.errors import require

EdgeRule = Literal["all", "threshold", "share", "nearest"]
NegativePolicy = Literal["drop", "absolute", "keep"]

SHIPPED_VALUES = {"nearest": 3}
"""Those of configs/gcn.yaml. Like defaults, they remain set when a user selects another rule."""


@dataclass(frozen=True)
class Edges:
    """Options for converting a connectivity matrix to an adjacency matrix.

    Args:
        keep: Selection rule: `all` connections, those at or above `threshold`, the strongest
            fraction (`share`), or each region's k strongest (`nearest`).
        threshold: Minimum edge strength, in the units of the connectivity measure.
        share: Fraction of all region pairs that become edges.
        nearest: Number of neighbours per region. An edge is kept if either endpoint selects it.
        negative: Whether to drop negative connections, take their absolute value, or keep their
            sign. The last two rank connections by magnitude.
        weighted: Use connectivity values as edge weights. If false, use only their signs.
    """

    keep: EdgeRule = "share"
    threshold: float = 0.3
    share: float = 0.1
    nearest: int = 10
    negative: NegativePolicy = "drop"
    weighted: bool = True

    def __post_init__(self) -> None:
        rules, policies = get_args(EdgeRule), get_args(NegativePolicy)
        for option, is_valid, expected in (
            ("keep", self.keep in rules, f"one of {', '.join(rules)}"),
            ("threshold", self.threshold >= 0, "0 or more"),
            ("share", 0 < self.share <= 1, "a fraction in (0, 1], such as 0.1"),
            ("nearest", self.nearest >= 1, "1 or more"),
            ("negative", self.negative in policies, f"one of {', '.join(policies)}"),
        ):
            require(
                is_valid,
                f"`data.features.edges.{option}` is {getattr(self, option)}; use {expected}.",
            )
        for option in ("threshold", "share", "nearest"):
            value = getattr(self, option)
            is_preset = value in (getattr(Edges, option), SHIPPED_VALUES.get(option))
            require(
                self.keep == option or is_preset,
                f"`data.features.edges.{option}` has no effect with the rule {self.keep}. "
                f"Set `data.features.edges.keep` to {option}.",
            )

    @property
    def is_dense(self) -> bool:
        """Whether the adjacency is the connectivity itself."""
        return (self.keep, self.negative, self.weighted) == ("all", "keep", True)


def select_edges(connectivity: Tensor, edges: Edges) -> Tensor:
    """Convert connectivity matrices to adjacency matrices.

    All connections tied with the weakest edge are kept, so the result does not depend on the
    order of regions. A zero connection is never an edge.

    Args:
        connectivity: (batch, regions, regions). Only the strict upper triangle is read.
        edges: Selection options.

    Returns:
        Adjacency (batch, regions, regions), symmetric, with a zero diagonal.
    """
    upper = connectivity.triu(1)
    weights = upper + upper.mT
    if edges.negative == "drop":
        weights = weights.clamp_(min=0)
    elif edges.negative == "absolute":
        weights = weights.abs()
    if edges.keep != "all":
        strength = (weights.abs() if edges.negative == "keep" else weights).detach()
        mask = torch.empty_like(strength)  # a CPU does not vectorize Boolean masks
        weights = weights * torch.ge(strength, _compute_min_strength(strength, edges), out=mask)
    return weights if edges.weighted else weights.sign()


def _compute_min_strength(strength: Tensor, edges: Edges) -> Tensor | float:
    """Return the minimum edge strength, broadcastable to (batch, regions, regions)."""
    region_count = strength.shape[-1]
    if edges.keep == "threshold":
        return edges.threshold
    if edges.keep == "share":
        edge_count = max(1, round(edges.share * region_count * (region_count - 1) / 2))
        # The symmetric matrix contains each pair twice.
        return _find_kth_largest(strength.flatten(-2), 2 * edge_count)[..., None, None]
    thresholds = _find_kth_largest(strength, edges.nearest).contiguous()
    return torch.minimum(thresholds[..., :, None], thresholds[..., None, :])


def _find_kth_largest(values: Tensor, k: int) -> Tensor:
    """Return the k-th largest value on the last axis, or the minimum if the axis is shorter."""
    rank = max(0, values.shape[-1] - k)
    if values.device.type != "cpu":
        return values.kthvalue(rank + 1).values
    # np.partition uses SIMD and is several times faster than torch.kthvalue on a CPU.
    return torch.from_numpy(np.partition(values.numpy(), rank)[..., rank])
