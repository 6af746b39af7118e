"""The correspondence of two atlases, from their files, and the resampling of parameters by it."""

import logging
from pathlib import Path
from types import SimpleNamespace

import nibabel
import numpy as np
import pandas as pd
import pytest
import torch
from nilearn.image import resample_to_img
from scipy.spatial.distance import cdist
from support import pipelines

from brain_decoding.core.feature_space import FeatureSpace
from brain_decoding.data.config import DataConfig
from brain_decoding.errors import InputError
from brain_decoding.features.correspondence import (
    match_centroids,
    match_overlaps,
    register_centroids,
    resample_parameter,
)
from brain_decoding.modules.pretrain_config import PretrainConfig
from brain_decoding.readers.options import ReadOptions
from brain_decoding.readers.region_locations import read_region_locations
from brain_decoding.training.transfer_regions import compute_correspondence

OPTIONS = "pretrain.regions", "pretrain.axes"


def create_cortex(count):
    """Return evenly spread points on an ellipsoid with a brain's extent."""
    heights, angles = np.linspace(-1, 1, count), np.arange(count) * np.pi * (3 - 5**0.5)
    radii = np.sqrt(1 - heights**2)
    points = np.column_stack([radii * np.cos(angles), radii * np.sin(angles), heights])
    return points * (60, 78, 50) + (0, -15, 15)


def create_state(points):
    """Return a state whose mean connectivity has networks that differ between front and back."""
    waves = np.random.default_rng(0).normal(0, 0.05, (3, 6))
    loadings = np.sin(np.column_stack([abs(points[:, 0]), points[:, 1:]]) @ waves + 1)
    matrix = loadings @ loadings.T + 3 * np.exp(-cdist(points, points) / 20)
    template = matrix[np.triu_indices(len(points), 1)]
    novelty = SimpleNamespace(regions=np.arange(len(points)), template=template)
    return SimpleNamespace(space=FeatureSpace(len(points)), novelty=novelty)


def match_tables(target, source, states, **options):
    for name, points in (("target.csv", target), ("source.csv", source)):
        pd.DataFrame(points, columns=list("xyz")).to_csv(name, index=False)
    files = {"regions": "target.csv", "encoder_regions": "source.csv", "encoder_axes": "RAS"}
    config = SimpleNamespace(pretrain=PretrainConfig(**files | options), data=DataConfig())
    return compute_correspondence(config, states[0], config, states[1])


def read_locations(path, size, names=None):
    return read_region_locations(Path(path), FeatureSpace(size, names), OPTIONS)


@pytest.mark.parametrize(("target_count", "source_count"), [(150, 400), (400, 150)])
def test_resampling_preserves_smooth_maps_and_weighted_sums(target_count, source_count):
    points = create_cortex(target_count), create_cortex(source_count)
    matrix = match_centroids(*points)
    target_map, source_map = (torch.from_numpy(np.sin(each[:, 1] / 40)) for each in points)
    initial = torch.zeros(target_count).double()
    embedding = resample_parameter(source_map, initial, matrix, 0, "embedding")
    torch.testing.assert_close(embedding, target_map, rtol=0, atol=0.15)
    weights = resample_parameter(source_map, initial, matrix, 0, "weights")
    torch.testing.assert_close(weights @ target_map, source_map @ source_map, rtol=0.06, atol=0)


def test_unmatched_region_keeps_its_initialisation_and_other_features_are_copied():
    matrix = np.array([[3.0, 1, 0, 0], [0, 1, 0, 0], [0, 0, 0, 0]])
    source, initial = torch.tensor([[4.0, 8, 1, 1, 7]]), torch.full((1, 4), -1.0)
    assert resample_parameter(source, initial, matrix, 1, "embedding").tolist() == [[5, 8, -1, 7]]
    # Half of the source regions have no counterpart, so the others' weights double.
    assert resample_parameter(source, initial, matrix, 1, "weights").tolist() == [[16, 8, -1, 7]]


def test_deep_region_and_empty_map_have_no_counterpart():
    target = np.vstack([create_cortex(150), [0, -15, 15], [np.nan] * 3])
    assert match_centroids(target, create_cortex(400)).any(axis=1).tolist() == [1] * 150 + [0, 0]


def test_coinciding_centroids_are_not_smoothed():
    source, order = create_cortex(50), np.random.default_rng(0).permutation(50)[:45]
    np.testing.assert_array_equal(match_centroids(source[order] + 0.5, source), np.eye(50)[order])


def test_only_a_whole_brain_in_another_space_is_registered():
    source, target = create_cortex(400), create_cortex(150)
    np.testing.assert_allclose(register_centroids(0.85 * target + 30, source), target, atol=4)
    for points in (target, target[target[:, 0] < 0] + 30, target[target[:, 1] < -40] + 30):
        np.testing.assert_array_equal(register_centroids(points, source), points)


def test_reversed_orientation_is_refused_by_connectivity(working_directory, caplog):
    target, source = create_cortex(100), create_cortex(200)
    states, written = list(map(create_state, (target, source))), target * (-1, -1, 1) + (0, -30, 0)
    with pytest.raises(InputError, match=r"Set `pretrain\.axes` to RAS"):
        match_tables(written, source, states)
    with pytest.raises(InputError, match=r"opposite orientations.*mean connectivity"):
        match_tables(written, source, states, axes="RAS")
    nearest = match_tables(written, source, states, axes="LPS").argmax(axis=1)
    assert np.linalg.norm(source[nearest] - target, axis=1).max() < 15
    assert not [record for record in caplog.records if record.levelno >= logging.WARNING]
    match_tables(np.random.default_rng(0).permutation(target), source, states, axes="RAS")
    assert "Check the row order" in caplog.text


def test_reversed_orientation_is_refused_by_shape_without_connectivity(working_directory):
    target, source = create_cortex(100), create_cortex(200)
    for points in (target, source):
        points[:, 0] *= 0.7 - (points[:, 1] + 15) / 150  # narrower at the front
    states = [SimpleNamespace(space=FeatureSpace(size), novelty=None) for size in (100, 200)]
    assert match_tables(target, source, states, axes="RAS").any(axis=1).all()
    with pytest.raises(InputError, match=r"opposite orientations.*centroids"):
        match_tables(target, source, states, axes="LPS")


def test_too_little_correspondence_is_refused(working_directory):
    target, source = create_cortex(100), create_cortex(200)[140:]
    states = [SimpleNamespace(space=FeatureSpace(size), novelty=None) for size in (100, 60)]
    with pytest.raises(InputError, match=r"Only \d+ of the 100 regions"):
        match_tables(target, source, states, axes="RAS")


def test_overlap_of_label_images_matches_nilearn(working_directory):
    rng, coarse_affine = np.random.default_rng(0), np.diag([-3.0, 3, 3, 1])
    coarse_affine[:3, 3] = 10, -2, -2
    fine = nibabel.Nifti1Image(rng.integers(0, 6, (9, 8, 7), np.int16), np.eye(4))
    coarse = nibabel.Nifti1Image(rng.integers(0, 4, (6, 5, 5), np.int16), coarse_affine)
    fine.to_filename("fine.nii.gz")
    coarse.to_filename("coarse.nii")
    resampled = resample_to_img(coarse, fine, "nearest").get_fdata()
    expected = pd.crosstab(resampled.ravel(), fine.get_fdata().ravel()).to_numpy()[1:, 1:]
    target = read_locations("coarse.nii", 3, ["3", "1", "2"])
    intersections, sizes, _ = target.compute_overlap(read_locations("fine.nii.gz", 5))
    np.testing.assert_array_equal(intersections, expected[[2, 0, 1]])
    assert sizes[0] == pytest.approx(27 * (coarse.get_fdata() == 3).sum())

    # Without the options, each run's own atlas is used.
    config, encoder_config = (
        SimpleNamespace(pretrain=PretrainConfig(), data=DataConfig(read=ReadOptions(atlas=name)))
        for name in ("fine.nii.gz", "coarse.nii")
    )
    states = [SimpleNamespace(space=FeatureSpace(size)) for size in (5, 3)]
    matrix = compute_correspondence(config, states[0], encoder_config, states[1])
    np.testing.assert_array_equal(matrix, expected.T)


def test_marginal_overlap_is_no_counterpart_but_a_contained_sphere_is():
    intersections = np.array([[60.0, 0], [5, 0], [0, 4]])
    matrix = match_overlaps(intersections, np.array([100, 100, 100]), np.array([80, 4]))
    assert matrix.tolist() == [[60, 0], [0, 0], [0, 4]]


def test_overlap_of_cifti_labels_follows_vertices_and_names(working_directory):
    labels = np.repeat(range(1, 7), 2)
    for name, first, size in (("a", 0, 20), ("b", 1, 20), ("c", 0, 99)):
        axis = pipelines.create_surface_axis(range(first, first + 12), size=size)
        pipelines.write_dlabel(Path(f"{name}.dlabel.nii"), [labels], axis)
    target = read_locations("a.dlabel.nii", 6, pipelines.REGION_NAMES[::-1])
    intersections, *_ = target.compute_overlap(read_locations("b.dlabel.nii", 6))
    np.testing.assert_array_equal(intersections[::-1], np.eye(6) + np.eye(6, k=-1))
    with pytest.raises(InputError, match=r"20 vertices.*99 vertices"):
        target.compute_overlap(read_locations("c.dlabel.nii", 6))


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("regions.csv", "name\na\nb\n", "has no coordinates"),
        ("regions.csv", "r,a,s\n1,2,3\n", r"found 1 rows.*`pretrain\.regions`"),
        ("lh.aparc.annot", "", "one hemisphere"),
        ("atlas.nii", "text", "NIfTI"),
        ("atlas.dlabel.nii", "text", "CIFTI"),
    ],
)
def test_invalid_region_file_is_refused(tmp_path, name, text, message):
    (tmp_path / name).write_text(text)
    with pytest.raises(InputError, match=message):
        read_locations(tmp_path / name, 2)
