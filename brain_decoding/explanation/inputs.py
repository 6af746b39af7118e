"""A network's inputs packed into one tensor, and the region or connection of each entry."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from brain_decoding.core.batch import RUN_GRAPH_INPUTS, InputName
from brain_decoding.core.targets import RegressionSpec
from brain_decoding.data.dataset import WindowDataset
from brain_decoding.explanation.results import ImportanceMaps
from brain_decoding.features.statistics import statistic_names
from brain_decoding.inference.predictor import Predictor

MAX_BATCH_ENTRIES = 2**20
MAX_BATCH_SIZE = 128


class PackedNetwork:
    """A network as a function of one tensor (batch, regions, columns).

    A region's columns are its node features, its adjacency row, its frames and its cosines, as far
    as the network's `input_names` include `nodes`, `adjacency`, `series` and `activation`.

    Args:
        predictor: The model. Its network is moved to the device, and its parameters are frozen.

    Attributes:
        widths: The column count of each input, in column order.
        column_kinds: The kind of feature in each column, (columns,).
        connection_blocks: The column ranges that hold one connection to each region.
        frequencies: Those of the spectral features in cycles per frame; empty if there are none.
        batch_size: Windows per batch, which bounds the memory.
        output_scale: The labels' units per unit of a regression's output; 1 for logits.
    """

    def __init__(self, predictor: Predictor) -> None:
        self.path, self.device, state = predictor.path, predictor.device, predictor.state
        self.network = predictor.network.to(self.device).requires_grad_(False)
        self.pipeline, self.region_count = state.pipeline, state.space.size
        self.target_spec = spec = state.target_spec
        self.output_scale = spec.scale if isinstance(spec, RegressionSpec) else 1.0
        kinds: dict[InputName, list[str]] = {
            "nodes": self._list_node_kinds(),
            "adjacency": ["adjacency"] * self.region_count,
            **dict.fromkeys(RUN_GRAPH_INPUTS, ["adjacency"] * self.region_count),
            "series": ["series"] * (state.window or 0),
            "activation": ["activation"] * self.pipeline.cosine_count,
        }
        self.widths = {name: len(kinds[name]) for name in kinds if name in self.network.input_names}
        columns = [kind for name in self.widths for kind in kinds[name]]
        self.column_kinds = np.array(columns)
        starts = [columns.index(k) for k in ("connectivity rows", "adjacency") if k in columns]
        self.connection_blocks = [slice(start, start + self.region_count) for start in starts]
        self.frequencies = np.empty(0, np.float32)
        if "spectrum" in columns:
            self.frequencies = self.pipeline.get_buffer("frequencies").cpu().numpy()
        # Graph inputs are computed from a (regions, regions) matrix, whatever their own width.
        has_matrix = starts or self.pipeline.uses_connectivity(self.network.input_names)
        width = self.region_count if has_matrix else state.window or 1
        entry_count = self.region_count * max(width, self.widths.get("series", 0))
        self.batch_size = min(max(MAX_BATCH_ENTRIES // entry_count, 1), MAX_BATCH_SIZE)

    def iter_batches(
        self, dataset: WindowDataset, order: np.ndarray
    ) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield the indices and packed inputs of the windows in `order`, in bounded batches."""
        size = self.batch_size
        batches = dataset.iter_batches(size, self.device, order) if len(order) else ()
        for indices, batch in zip(torch.from_numpy(order).split(size), batches, strict=False):
            blocks = [
                self._convert_block(name, batch.inputs[name], inverse=True) for name in self.widths
            ]
            yield indices, torch.cat(blocks, dim=2)

    def compute_logits(self, inputs: Tensor) -> Tensor:
        """Return the outputs (batch, outputs), after `center_outputs`."""
        blocks = dict(zip(self.widths, inputs.split([*self.widths.values()], dim=2), strict=True))
        logits = self.network(
            *(
                self._convert_block(name, blocks[name]).contiguous()
                for name in self.network.input_names
            )
        )
        return self.center_outputs(logits, dim=1)

    def center_outputs(self, values: Tensor, dim: int) -> Tensor:
        """Subtract the mean over the classes in `dim`, as a common offset favours no class."""
        return values if self.target_spec.is_regression else values - values.mean(dim, keepdim=True)

    def expand_region_mask(self, mask: Tensor) -> Tensor:
        """Extend `mask` (batch, regions) to all entries that describe the selected regions."""
        entries = mask[:, :, None].repeat(1, 1, len(self.column_kinds))
        for block in self.connection_blocks:
            entries[:, :, block] |= mask[:, None, :]
        return entries

    def aggregate_maps(self, importance: Tensor) -> ImportanceMaps:
        """Sum `importance` (classes, regions, columns) into each of the maps."""
        values = importance.float().cpu().numpy()
        regions, connections = values.sum(axis=2), np.empty((len(values), 0, 0), np.float32)
        if self.connection_blocks:
            directed = np.sum([values[..., block] for block in self.connection_blocks], axis=0)
            connections = (directed + directed.mT) * ~np.eye(self.region_count, dtype=bool)
            regions += (directed.sum(axis=1) - directed.sum(axis=2)) / 2
        is_activation = self.column_kinds == "activation"
        activation = regions if is_activation.all() else values[..., is_activation].sum(axis=2)
        return ImportanceMaps(regions, connections, self.extract_spectrum(importance), activation)

    def aggregate_by_kind(self, contributions: Tensor) -> dict[str, np.ndarray]:
        """Sum `contributions` (classes, regions, columns) to (classes,) per kind of feature."""
        sums, kinds = contributions.cpu().numpy().sum(axis=1), self.column_kinds
        return {kind: sums[:, kinds == kind].sum(axis=1) for kind in dict.fromkeys(kinds.tolist())}

    def extract_connections(self, values: Tensor) -> np.ndarray:
        """Return the first of `connection_blocks` with a zero diagonal, or (classes, 0, 0)."""
        if not self.connection_blocks:
            return np.empty((len(values), 0, 0), np.float32)
        block = values[..., self.connection_blocks[0]].cpu().numpy()
        return block * ~np.eye(self.region_count, dtype=bool)

    def extract_spectrum(self, values: Tensor) -> np.ndarray:
        """Return the spectral columns of `values`, (classes, regions, frequencies)."""
        columns = np.flatnonzero(self.column_kinds == "spectrum")
        return values[..., columns.tolist()].float().cpu().numpy()

    def extract_activation(self, values: Tensor) -> np.ndarray:
        """Return the cosines of `values` (..., columns), once even if two inputs hold them."""
        columns = np.flatnonzero(self.column_kinds == "activation")[: self.pipeline.cosine_count]
        return values[..., columns.tolist()].cpu().numpy()

    def _list_node_kinds(self) -> list[str]:
        config, get_buffer_length = self.pipeline.config, self.pipeline.get_buffer_length
        rows = ["connectivity rows"] * (self.region_count if config.rows else 0)
        statistics = statistic_names(config.calculators) if config.calculators else []
        embedding = ["embedding"] * (get_buffer_length("descriptor_mean") - len(statistics))
        spectrum = ["spectrum"] * get_buffer_length("frequencies")
        activation = ["activation"] * self.pipeline.cosine_count
        return rows + statistics + embedding + spectrum + activation

    def _convert_block(self, name: InputName, block: Tensor, inverse: bool = False) -> Tensor:
        """Convert a block of columns to the network's input `name`, or back if `inverse`.

        Columns are in the true region order even under the shuffled-graph control, so that
        importance is attributed to the true connections.
        """
        if name in ("adjacency", *RUN_GRAPH_INPUTS):
            return self.pipeline.permute_graph(block, inverse)
        return block.mT if name == "series" else block
