"""The transformation from windows to network inputs, the same in training and prediction."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any, Self

import torch
from torch import Tensor, nn

from brain_decoding.core.batch import GRAPH_INPUTS, InputName
from brain_decoding.core.provenance import Kind
from brain_decoding.core.samples import compute_digest
from brain_decoding.features import connectivity as estimators
from brain_decoding.features.activation import compute_activation
from brain_decoding.features.band_powers import equalize_band_powers
from brain_decoding.features.config import FeatureConfig
from brain_decoding.features.edges import select_edges
from brain_decoding.features.embeddings import embed
from brain_decoding.features.log_covariance import compute_log_covariance, compute_regularized_log
from brain_decoding.features.spectrum import (
    compute_amplitude_spectrum,
    flatten_region_spectra,
    flatten_spectrum,
)
from brain_decoding.features.statistics import node_statistics
from brain_decoding.features.whitening import rescale_amplitudes
from brain_decoding.storage.schema import load_dataclass

SUPPLIED_SHRINKAGE = 0.1
"""Supplied correlation matrices may be singular, which the matrix logarithm does not allow."""
EMBEDDED_PART = "embedded_graph"
CORRELATION_ESTIMATORS = {
    "pearson": estimators.pearson,
    "fisher_z": estimators.pearson,  # transformed once its diagonal is zero
    "ledoit_wolf": estimators.ledoit_wolf,
    "partial": estimators.partial_correlation,
}


class FeaturePipeline(nn.Module):
    """Computes network inputs from windows. Its buffers are fitted on training samples.

    Windows are (batch, frames, regions) for series, (batch, regions, regions) for matrices and
    (batch, 1, regions) for activation estimates. A buffer exists only if `config` needs it:

    - `tangent_whitening`, `covariance_whitening`, `spectrum_whitening`: (regions, regions).
    - `frequencies`: those of the spectrum, in cycles per frame.
    - `activation_cosines`: the indices of the cosines that are activation features.
    - `activation_mean` and `activation_scale`, or `trend_degree`, `baseline_length` and
      `needs_baseline`: what `fit_baseline` decided.
    - `carryover_frames`: the indices of a window's first frames, which the activation excludes.
    - `has_matched_noise`: whether the activation's noise is known not to reflect the acquisition.
    - `has_matched_denoising`: the same, apart from the blocks' positions in their runs.
    - `graph_length`: the frames of each run from which `run_graph` is computed.
    - `region_permutation`: the shuffled graph's region order.
    - `descriptor_mean`, `descriptor_scale`: the standardisation of statistics and embeddings.
    - `<part>_nuisance_directions`, `<part>_nuisance_mean`: the run-length correction, which fixes
      the connectivity, spectrum or descriptors at their training mean along these directions.
    - `connectivity_mean`, `connectivity_distance`: it also keeps correlations at this distance from
      this mean.
    - `embedded_graph_*`: the same four buffers, for the connectivity that is embedded. With them,
      cached descriptors depend on the training samples.
    - `flattens_regions`: marks that statistics see each region's spectrum flattened, and are
      z-scored over regions.
    - `band_components`, `band_powers`: its correction of the `series` input.
    - `is_shared`: marks that other folds fit the same whitening and correction.

    Args:
        config: The features, resolved for `kind`.
        kind: What the windows are.
        flattens_spectrum: Whether the run-length correction equalises each window's mean spectrum
            before statistics and networks of series see it.
    """

    def __init__(self, config: FeatureConfig, kind: Kind, flattens_spectrum: bool = False) -> None:
        super().__init__()
        self.config, self.kind, self.flattens_spectrum = config, kind, flattens_spectrum

    def forward(
        self,
        windows: Tensor,
        input_names: Sequence[InputName] = GRAPH_INPUTS,
        descriptors: Tensor | None = None,
        normalized: Tensor | None = None,
    ) -> dict[InputName, Tensor]:
        """Compute only the named inputs, whose shapes `Batch` lists.

        Args:
            windows: A batch of equally long windows.
            input_names: The inputs to return, in this order.
            descriptors: The cached `compute_descriptors(windows)`, if nodes have descriptors.
            normalized: The windows as `RunNormalizer` gives them, if there is activation.
                They are overwritten.
        """
        inputs: dict[InputName, Tensor] = {}
        if "series" in input_names:
            inputs["series"] = self._scale_series(windows, hasattr(self, "band_powers"))
        if normalized is not None:
            normalized[:, : self.get_buffer_length("carryover_frames")] = 0
            inputs["activation"] = compute_activation(normalized, self.cosine_count)
            inputs["nodes"] = inputs["activation"]  # unless nodes have other features
        if self.uses_connectivity(input_names):
            needs_parts = "adjacency" in input_names or self.config.rows or self.config.spectrum
            parts = self._compute_parts(windows) if needs_parts else {}
            if descriptors is not None:
                parts["descriptors"] = self._scale_descriptors(descriptors)
            parts = {name: self._correct_run_length(name, part) for name, part in parts.items()}
            if "adjacency" in input_names:
                adjacency = self._select_edges(parts["connectivity"])
                inputs["adjacency"] = self.permute_graph(adjacency)
            if "nodes" in input_names:
                blocks = self._list_node_blocks(parts)
                blocks += [inputs["activation"]] if self.cosine_count else []
                inputs["nodes"] = torch.cat(blocks, dim=-1) if blocks[1:] else blocks[0]
        return {name: inputs[name] for name in input_names}

    @property
    def cosine_count(self) -> int:
        """Activation features per region; 0 if there are none."""
        return self.get_buffer_length("activation_cosines")

    def uses_connectivity(self, input_names: Sequence[InputName]) -> bool:
        """Return whether these inputs need a matrix of regions by regions."""
        has_graph_nodes = "nodes" in input_names and not self.config.has_only_activation
        return has_graph_nodes or "adjacency" in input_names

    def set_buffers(self, **tensors: Tensor) -> None:
        """Register fitted tensors as buffers."""
        for name, tensor in tensors.items():
            self.register_buffer(name, tensor)

    def get_buffer_length(self, buffer_name: str) -> int:
        """Return a buffer's length, or 0 if it does not exist."""
        return len(getattr(self, buffer_name, ()))

    def count_node_features(self, region_count: int) -> int:
        """Return the size of the last axis of `nodes`."""
        row_length = region_count if self.config.rows else 0
        return (
            row_length
            + self.get_buffer_length("descriptor_mean")
            + self.get_buffer_length("frequencies")
            + self.cosine_count
        )

    def compute_mean_nodes(self, windows: Tensor) -> Tensor:
        """Return the mean of these windows' `nodes`, with zero activation, (regions, features).

        It requires `has_linear_correction`, and is much faster than averaging `forward`.
        """
        parts = self._compute_parts(windows, windows.new_full([len(windows)], 1 / len(windows)))
        parts = {name: self._correct_run_length(name, part) for name, part in parts.items()}
        nodes = torch.cat(self._list_node_blocks(parts), dim=-1)[0]
        return nn.functional.pad(nodes, (0, self.cosine_count))

    @property
    def has_linear_correction(self) -> bool:
        """Whether nodes are log-covariances and spectra, which are corrected by a linear map."""
        return (
            self._has_series_log_covariance and self.config.rows and not self.config.has_descriptors
        )

    def sum_uncorrected_parts(self, windows: Tensor, weights: Tensor) -> dict[str, Tensor]:
        """Return `sum_windows` of the parts that denoising affects, before their correction."""
        parts = self._compute_parts(windows, weights)
        if self.config.calculators:
            statistics = self._compute_statistics(windows)
            # Embeddings are too expensive to recompute.
            padding = 0, self.get_buffer_length("descriptor_mean") - statistics.shape[2]
            descriptors = self._scale_descriptors(nn.functional.pad(statistics, padding))
            parts["descriptors"] = estimators.sum_windows(descriptors, weights)
        return parts

    def compute_connectivity(self, windows: Tensor) -> Tensor:
        """Return (batch, regions, regions), with a zero diagonal unless it is a matrix logarithm.

        The diagonal of supplied matrices is zeroed in place: nothing reads it, and batches are
        large.
        """
        measure = self.config.connectivity
        if measure == "tangent":
            covariances = self.compute_shrunk_covariances(windows)
            return estimators.tangent(covariances, self.get_buffer("tangent_whitening"))
        if measure == "log_covariance":
            if self.kind == "series":
                return self._compute_log_covariance(self._balance_amplitudes(windows))
            whitening = self.get_buffer("covariance_whitening")
            matrices = whitening @ estimators.set_diagonal_(windows.clone(), 1) @ whitening
            return compute_regularized_log(
                matrices, self.config.whitening.get_floor(len(whitening))
            )
        matrices = (
            windows if self.kind == "connectivity" else CORRELATION_ESTIMATORS[measure](windows)
        )
        matrices.diagonal(dim1=-2, dim2=-1).zero_()
        return estimators.fisher_z(matrices) if measure == "fisher_z" else matrices

    def compute_shrunk_covariances(self, windows: Tensor) -> Tensor:
        """Return the positive definite inputs of the tangent map, (batch, regions, regions)."""
        if self.kind == "series":
            return estimators.ledoit_wolf(windows)
        return estimators.set_diagonal_(windows * (1 - SUPPLIED_SHRINKAGE), 1)

    def compute_scatter_matrix(self, windows: Tensor) -> Tensor:
        """Return the sum that the partial whitening is fitted on, (regions, regions)."""
        if self.kind != "series":
            return estimators.set_diagonal_(windows.clone(), 1).sum(dim=0)
        frames = self._balance_amplitudes(windows).flatten(0, 1)
        return frames.T @ frames

    def compute_descriptors(self, windows: Tensor) -> Tensor:
        """Return statistics and embeddings, (batch, regions, descriptors), before scaling."""
        parts = []
        if self.config.calculators:
            parts.append(self._compute_statistics(windows))
        if self.config.embedding.method:
            matrices = self._correct_run_length(EMBEDDED_PART, self.compute_connectivity(windows))
            adjacency = self._select_edges(matrices)
            parts.append(embed(adjacency.clamp(min=0), self.config.embedding))
        return torch.cat(parts, dim=-1).float()

    def copy_for_descriptors(self) -> Self:
        """Return a copy with only what `compute_descriptors` needs, to send to other processes."""
        pipeline = type(self)(self.config, self.kind, self.flattens_spectrum)
        for name, tensor in self.named_buffers():
            if name.startswith((EMBEDDED_PART, "flattens_regions")):
                pipeline.register_buffer(name, tensor.cpu())
        return pipeline

    def describe_descriptors(self) -> str:
        """Return all that `compute_descriptors` depends on besides its windows, as a cache key."""
        buffers = self.copy_for_descriptors().buffers()
        digests = [compute_digest(tensor.flatten().numpy()) for tensor in buffers]
        return repr((self.config, self.kind, self.flattens_spectrum, *digests))

    def describe_mean_nodes(self) -> str:
        """Return all that `compute_mean_nodes` depends on besides its windows, as a cache key."""
        prefixes = "covariance", "connectivity", "spectrum", "frequencies"
        buffers = (tensor for name, tensor in self.named_buffers() if name.startswith(prefixes))
        return repr((self.config, *(compute_digest(x.flatten().cpu().numpy()) for x in buffers)))

    def permute_graph(self, adjacency: Tensor, inverse: bool = False) -> Tensor:
        """Apply or undo the shuffled-graph control on (batch, regions, regions), if it is on."""
        if not self.config.shuffle_graph:
            return adjacency
        order = self.get_buffer("region_permutation").to(adjacency.device)
        order = order.argsort() if inverse else order
        return adjacency[:, order][:, :, order]

    def to_dict(self) -> dict[str, Any]:
        """Return the arguments and buffers, as plain values and CPU tensors."""
        return {
            "config": asdict(self.config),
            "kind": self.kind,
            "flattens_spectrum": self.flattens_spectrum,
            "buffers": {name: tensor.cpu() for name, tensor in self.named_buffers()},
        }

    @classmethod
    def from_dict(cls, saved: dict[str, Any]) -> Self:
        """Invert `to_dict`."""
        config = load_dataclass(FeatureConfig, saved["config"])
        pipeline = cls(config, saved["kind"], saved["flattens_spectrum"])
        pipeline.set_buffers(**saved["buffers"])
        return pipeline

    @property
    def _has_series_log_covariance(self) -> bool:
        return self.kind == "series" and self.config.connectivity == "log_covariance"

    def _compute_parts(self, windows: Tensor, weights: Tensor | None = None) -> dict[str, Tensor]:
        """Return the connectivity and any spectrum; with `weights`, their `sum_windows`."""
        if self._has_series_log_covariance or self.config.spectrum:
            balanced = self._balance_amplitudes(windows)
        if self._has_series_log_covariance:
            connectivity = self._compute_log_covariance(balanced, weights)
        else:
            connectivity = estimators.sum_windows(self.compute_connectivity(windows), weights)
        if not self.config.spectrum:
            return {"connectivity": connectivity}
        signals = balanced @ self.get_buffer("spectrum_whitening")
        spectrum = compute_amplitude_spectrum(signals, self.get_buffer("frequencies"))
        return {"connectivity": connectivity, "spectrum": estimators.sum_windows(spectrum, weights)}

    def _compute_log_covariance(self, balanced: Tensor, weights: Tensor | None = None) -> Tensor:
        whitening = self.get_buffer("covariance_whitening")
        floor = self.config.whitening.get_floor(len(whitening))
        return compute_log_covariance(balanced @ whitening, floor, weights)

    def _list_node_blocks(self, parts: dict[str, Tensor]) -> list[Tensor]:
        names = ["connectivity", "descriptors", "spectrum"][0 if self.config.rows else 1 :]
        return [parts[name] for name in names if name in parts]

    def _compute_statistics(self, windows: Tensor) -> Tensor:
        if not hasattr(self, "flattens_regions"):
            return node_statistics(self._scale_series(windows), self.config.calculators)
        series = estimators.standardize(flatten_region_spectra(windows))
        statistics = node_statistics(series, self.config.calculators)
        zscores, std = estimators.compute_zscores(statistics)
        # The variance is 1 up to rounding in every region, which must not become a feature.
        return zscores * (std > 1e-4 * statistics.mean(dim=1, keepdim=True).abs())

    def _select_edges(self, connectivity: Tensor) -> Tensor:
        edges = self.config.edges
        return connectivity if edges.is_dense else select_edges(connectivity, edges)

    def _correct_run_length(self, part: str, values: Tensor) -> Tensor:
        if (directions := getattr(self, f"{part}_nuisance_directions", None)) is None:
            return values
        flat = values.flatten(1)
        excess = flat @ directions.T - self.get_buffer(f"{part}_nuisance_mean")
        corrected = torch.addmm(flat, excess, directions, alpha=-1)
        if (distance := getattr(self, f"{part}_distance", None)) is not None:
            deviations = corrected.sub_(mean := self.get_buffer(f"{part}_mean"))
            factors = distance / deviations.norm(dim=1, keepdim=True).clamp(min=1e-12)
            corrected = torch.addcmul(mean, deviations, factors)
        return corrected.masked_fill_(flat == 0, 0).view_as(values)  # constant regions stay zero

    def _scale_descriptors(self, descriptors: Tensor) -> Tensor:
        mean, scale = map(self.get_buffer, ("descriptor_mean", "descriptor_scale"))
        return (descriptors - mean) * scale

    def _balance_amplitudes(self, windows: Tensor) -> Tensor:
        return rescale_amplitudes(windows, self.config.whitening.amplitude)

    def _scale_series(self, windows: Tensor, equalizes_bands: bool = False) -> Tensor:
        if self.flattens_spectrum:
            windows = flatten_spectrum(windows)
        if equalizes_bands:
            buffers = map(self.get_buffer, ("band_components", "band_powers"))
            windows = equalize_band_powers(windows, *buffers)
        if self.config.scaling == "region":
            return estimators.standardize(windows)
        if self.config.scaling == "none":
            return windows
        shifted = windows - windows[:, :1]  # leaves a constant region exactly zero
        centered = shifted - shifted.mean(dim=1, keepdim=True)
        return estimators.standardize(centered.flatten(1)[..., None]).view_as(windows)
