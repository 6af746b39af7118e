"""The `data.features` options."""

from dataclasses import dataclass, field, replace
from typing import Any, Literal, Self

from brain_decoding.core.provenance import Kind
from brain_decoding.errors import require
from brain_decoding.features.edges import Edges
from brain_decoding.features.embeddings import Embedding
from brain_decoding.features.statistics import PAPER_STATISTICS
from brain_decoding.features.whitening import Whitening

Connectivity = Literal["pearson", "fisher_z", "ledoit_wolf", "partial", "tangent", "log_covariance"]
ALL_EDGES = Edges(keep="all", negative="keep")


@dataclass(frozen=True)
class FeatureConfig:
    """How a window becomes a network's inputs.

    A node's features are its connectivity row, statistics, embedding, spectrum and activation, in
    that order.

    Args:
        connectivity: The measure between regions. Supplied matrices count as `pearson`.
        edges: Which connections are edges.
        rows: Whether each region's connectivity row is among its features.
        statistics: Statistics of each region's series: `paper` (the GCN paper's nine), `auto`
            (those, if there are series), or tsfresh's mapping of calculators to parameters.
        scaling: How series are scaled for statistics and for networks of series: each `region`
            z-scored in the window, the `window` scaled as a whole, or `none`. The last two reveal
            run length if the files were normalised per run.
        select: Keep only the statistics that FRESH finds relevant at this false discovery rate.
        embedding: The node embedding.
        shuffle_graph: A control: permute the adjacency's regions, but not the nodes'.
        spectrum: Whether each region's amplitude spectrum is among its features, if there are
            series. It captures a task's periodicity, which connectivity discards.
        activation: Whether each region's response is among its features: its slowest cosines in
            the window, relative to its run. `auto`: unless samples are whole runs with windows of
            over 64 frames. Voxels, supplied activation and samples of under 4 frames have no other
            features.
        whitening: How series are prepared for `log_covariance`, `spectrum` and `activation`.
        length_blind: Run-length correction: if run length differs by class, remove the effects of
            detrending and confound regression that depend on it.
    """

    connectivity: Connectivity = "pearson"
    edges: Edges = ALL_EDGES
    rows: bool = True
    statistics: Literal["paper", "auto"] | dict[str, Any] | None = None
    scaling: Literal["region", "window", "none"] = "region"
    select: float | None = None
    embedding: Embedding = field(default_factory=Embedding)
    shuffle_graph: bool = False
    spectrum: bool = False
    activation: bool | Literal["auto"] = False
    whitening: Whitening = field(default_factory=Whitening)
    length_blind: bool = True

    def __post_init__(self) -> None:
        require(
            self.rows or self.has_descriptors or self.spectrum or self.activation,
            "`data.features` leaves the nodes without features. Set rows, statistics, spectrum, "
            "activation or embedding.method.",
        )
        require(
            self.connectivity not in ("tangent", "log_covariance") or not self.embedding.method,
            f"`data.features.embedding` cannot use {self.connectivity} connectivity, which depends "
            "on the training subjects. Choose another `data.features.connectivity`.",
        )
        require(
            self.select is None or (0 < self.select <= 1 and self.statistics),
            f"`data.features.select` is {self.select}. Use a rate such as 0.05, and statistics.",
        )

    @property
    def has_descriptors(self) -> bool:
        """Whether nodes have statistics or embeddings, which are expensive and hence cached."""
        return bool(self.statistics or self.embedding.method)

    @property
    def has_only_activation(self) -> bool:
        """Whether nodes have no other features."""
        return not (self.rows or self.has_descriptors or self.spectrum)

    @property
    def calculators(self) -> dict[str, Any]:
        """`statistics` as tsfresh's mapping; empty if there are none."""
        return dict(PAPER_STATISTICS if isinstance(self.statistics, str) else self.statistics or {})

    @property
    def is_maskable(self) -> bool:
        """Whether removing a region's row and column removes all information about its series."""
        return (
            self.rows
            and not self.shuffle_graph
            and not self.spectrum
            and not self.activation
            and self.connectivity in ("pearson", "fisher_z")
            and self.edges.keep in ("all", "threshold")
            and not self.embedding.method
            and (not self.statistics or self.scaling != "window")
        )

    def resolve_for(self, kind: Kind) -> Self:
        """Return the config with explicit statistics; refuse what samples of `kind` cannot give."""
        if kind != "connectivity":
            return replace(self, statistics=self.calculators or self.statistics)
        require(
            self.activation is not True
            and (self.activation is False or not self.has_only_activation),
            "`data.features.activation` needs series or activation estimates, and this source "
            "holds only connectivity matrices. Set it to false, and use rows.",
        )
        require(
            not (self.statistics and self.statistics != "auto") and not self.select,
            "`data.features.statistics` describe a region's time series, and this source holds "
            "only connectivity matrices. Set it to null, and use an embedding or rows.",
        )
        require(
            self.connectivity not in ("ledoit_wolf", "partial"),
            f"`data.features.connectivity` {self.connectivity} needs time series, and this source "
            "holds only matrices. Use pearson, fisher_z, tangent or log_covariance.",
        )
        return replace(self, statistics=None, spectrum=False, activation=False)
