"""Match a run's regions to those of the encoder that it starts from."""

import logging
from contextlib import suppress
from pathlib import Path

import numpy as np

from brain_decoding.config import RunConfig
from brain_decoding.core.feature_space import FeatureSpace
from brain_decoding.data.state import DataState
from brain_decoding.errors import InputError, require
from brain_decoding.features import correspondence
from brain_decoding.modules.pretrain_config import PretrainConfig
from brain_decoding.readers.options import ReadOptions
from brain_decoding.readers.region_locations import RegionLocations, read_region_locations

log = logging.getLogger(__name__)

MIN_MATCHED_FRACTION = 0.5
MIN_COMPARED_REGIONS = 40
"""The connectivity of fewer regions can agree by chance in any orientation."""
MIN_AGREEMENT = 0.15
"""The partial correlation of mean connectivity that counts as evidence, or as a difference."""


def find_region_order(
    pretrain: PretrainConfig, encoder_state: DataState, state: DataState
) -> list[int] | None:
    """Return the index here of each of the encoder's regions; None if the atlases may differ."""
    space, encoder_space = state.space, encoder_state.space
    identity = list(range(space.size))
    if state.fingerprint == encoder_state.fingerprint:
        return identity
    if space.size == encoder_space.size and not (pretrain.regions or pretrain.encoder_regions):
        with suppress(InputError):  # raised on evidence of different atlases
            return space.find_permutation(encoder_space, "", "") or identity
    return None


def compute_correspondence(
    config: RunConfig, state: DataState, encoder_config: RunConfig, encoder_state: DataState
) -> np.ndarray:
    """Return the matrix (regions, the encoder's regions), from overlaps or else from centroids."""
    prefix = f"`pretrain.encoder_from` {config.pretrain.encoder_from}"
    require(
        not (state.space.is_dense or encoder_state.space.is_dense),
        f"{prefix}: voxels and grayordinates do not transfer to other locations. Use that run's "
        "`data.read.mask` or atlas.",
    )
    files = {
        "pretrain.encoder_regions": config.pretrain.encoder_regions
        or _get_atlas_file(encoder_config.data.read),
        "pretrain.regions": config.pretrain.regions or _get_atlas_file(config.data.read),
    }
    missing = " and ".join(f"`{option}`" for option, file in files.items() if not file)
    require(
        not missing,
        f"{prefix}: matching its {encoder_state.space.size} regions to this run's "
        f"{state.space.size} other regions needs their locations. Set {missing} to a label image, "
        "or to a table with the columns x, y and z.",
    )
    source, target = (
        _read_locations(
            config.pretrain,
            option_prefix,
            str(files[f"pretrain.{option_prefix}regions"]),
            read,
            space,
        )
        for option_prefix, read, space in (
            ("encoder_", encoder_config.data.read, encoder_state.space),
            ("", config.data.read, state.space),
        )
    )
    if overlap := target.compute_overlap(source):
        matrix, method = correspondence.match_overlaps(*overlap), "overlap"
    else:
        matrix, method = _match_coordinates(target, state, source, encoder_state)
    matched_count = int(matrix.any(axis=1).sum())
    require(
        matched_count >= MIN_MATCHED_FRACTION * len(matrix),
        f"Only {matched_count} of the {len(matrix)} regions of {target.path} correspond to any of "
        f"{source.path}. Give `pretrain.regions` and `pretrain.encoder_regions` in one space, or "
        "use an encoder whose atlas covers these regions.",
    )
    log.info(
        "%d of %d regions are matched to the encoder's %d by %s.",
        *(matched_count, *matrix.shape, method),
    )
    return matrix


def _get_atlas_file(read: ReadOptions) -> str | None:
    return read.atlas if "atlas" in read.path_options else None


def _read_locations(
    pretrain: PretrainConfig, option_prefix: str, file: str, read: ReadOptions, space: FeatureSpace
) -> RegionLocations:
    """Read one run's regions, whose two options start with `option_prefix`: "encoder_" or ""."""
    options = f"pretrain.{option_prefix}regions", f"pretrain.{option_prefix}axes"
    axes = getattr(pretrain, f"{option_prefix}axes")
    return read_region_locations(Path(file).expanduser(), space, options, axes, read.atlas_map)


def _match_coordinates(
    target: RegionLocations, state: DataState, source: RegionLocations, encoder_state: DataState
) -> tuple[np.ndarray, str]:
    """Return the correspondence and its method's name; refuse coordinates that are reversed."""
    if target.centroids is None or source.centroids is None:
        raise InputError(
            f"{(target if target.structures else source).path} has no coordinates. Set both "
            "`pretrain.regions` and `pretrain.encoder_regions` to .dlabel.nii files, or neither."
        )
    points, reversed_points = target.centroids, target.centroids * (-1, -1, 1)
    if not (target.is_mni and source.is_mni):
        points, reversed_points = (
            correspondence.register_centroids(each, source.centroids)
            for each in (points, reversed_points)
        )
    method = "coordinates" if points is target.centroids else "coordinates, shifted and scaled"
    # The shape of a brain is weak evidence: in a scanner's space, it can fit better in reverse.
    is_reversed = correspondence.fits_better(reversed_points, points, source.centroids)
    evidence = "the centroids lie nearer to each other"
    agreements = [
        _measure_agreement(each, state, source.centroids, encoder_state)
        for each in (points, reversed_points)
    ]
    agreement, reversed_agreement = agreements
    if abs(agreement - reversed_agreement) > MIN_AGREEMENT:  # false for NaN
        is_reversed = reversed_agreement > agreement
        evidence = f"mean connectivity correlates at {reversed_agreement:.2f}, not {agreement:.2f}"
    require(
        not is_reversed,
        f"{target.path} and {source.path} have opposite orientations: with front and back "
        f"reversed, {evidence}. Correct `pretrain.axes` or `pretrain.encoder_axes` (RAS or LPS).",
    )
    if agreement < MIN_AGREEMENT:
        log.warning(
            "At these coordinates, the two cohorts' mean connectivity correlates at only %.2f. "
            "Check the row order and space of `pretrain.regions` and `pretrain.encoder_regions`.",
            agreement,
        )
    elif not np.isnan(agreement):
        method += f" (mean connectivity correlates at {agreement:.2f})"
    return correspondence.match_centroids(points, source.centroids), method


def _measure_agreement(
    points: np.ndarray, state: DataState, encoder_points: np.ndarray, encoder_state: DataState
) -> float:
    """Correlate the mean connectivity that each run stores of its training samples; else NaN."""
    target, source = state.novelty, encoder_state.novelty
    if not (target and source) or min(len(points), len(encoder_points)) < MIN_COMPARED_REGIONS:
        return np.nan
    return correspondence.correlate_connectivity(
        points[target.regions], target.template, encoder_points[source.regions], source.template
    )
