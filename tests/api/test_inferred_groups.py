"""Calibration of `BrainClassifier` when it infers the groups."""

import numpy as np
import pytest
from support.files import simulate_arrays

from brain_decoding import BrainClassifier
from brain_decoding.data.inferred_groups import infer_groups
from brain_decoding.readers.in_memory import read_arrays
from brain_decoding.readers.options import ReadOptions
from brain_decoding.readers.simulator import SimulationConfig, simulate_samples


def simulate_subjects(rng, subject_count, scan_count, region_count=30):
    """As in real rest, a few strong modes vary between scans, and weak ones identify a subject."""
    modes, scans = np.random.default_rng(0).normal(size=(3, region_count)), []
    for _ in range(subject_count):
        mixing = np.eye(region_count) + 0.12 * rng.normal(size=(region_count, region_count))
        for _ in range(scan_count):
            shared = rng.normal(size=(60, 3)) * rng.lognormal(0, 0.7, 3) @ modes
            scans.append(shared + rng.normal(size=(60, region_count)) @ mixing)
    return scans


@pytest.mark.parametrize(("subject_count", "scan_count"), [(40, 1), (20, 3)])
def test_confidence_on_random_labels_is_near_chance(subject_count, scan_count):
    confidences = []
    for rng in map(np.random.default_rng, range(3)):
        labels = rng.permutation(np.arange(subject_count) % 2).repeat(scan_count)
        model = BrainClassifier().fit(simulate_subjects(rng, subject_count, scan_count), labels)
        confidences.append(model.predict_proba(simulate_subjects(rng, 30, 1)).max(axis=1))
    assert np.mean(confidences) < 0.62


def test_inferred_groups_do_not_depend_on_random_labels():
    samples = simulate_samples(SimulationConfig(40, tasks=2, frames=60, signal=0))
    permuted = samples.with_columns(label=np.random.default_rng(0).permutation(samples.labels))
    first, second = (infer_groups(s).get_column("subject") for s in (samples, permuted))
    assert first.tolist() == second.tolist()


def test_inferred_groups_of_matrices_keep_subjects_whole():
    matrices = [np.corrcoef(scan.T) for scan in simulate_subjects(np.random.default_rng(0), 20, 3)]
    samples = read_arrays(matrices, "connectivity", ReadOptions()).with_columns(
        label=["a", "b"] * 30
    )
    groups = infer_groups(samples).get_column("subject").reshape(20, 3)
    assert (groups == groups[:, :1]).all(axis=1).mean() >= 0.75


@pytest.mark.parametrize("class_count", [2, 12])
def test_distinct_classes_do_not_become_the_groups(class_count):
    scans, labels, _ = simulate_arrays(subjects=25, regions=21, tasks=class_count, signal=3.0)
    count = 20 * class_count
    model = BrainClassifier().fit(scans[:count], labels[:count])
    is_true = labels[count:, None] == model.classes_
    assert model.predict_proba(scans[count:])[is_true].mean() > 0.96


@pytest.mark.parametrize(("subject_count", "map_count"), [(80, 1), (40, 4)])
def test_confidence_on_random_labels_of_maps_is_near_chance(subject_count, map_count):
    confidences = []
    for rng in map(np.random.default_rng, range(4)):
        subjects = rng.normal(size=(subject_count + 50, 40))
        maps = subjects[:subject_count].repeat(map_count, axis=0)
        labels = (np.arange(subject_count) % 2).repeat(map_count)
        model = BrainClassifier().fit(maps + rng.normal(0, 0.5, maps.shape), labels)
        confidences.append(model.predict_proba(subjects[subject_count:]).max(axis=1))
    assert np.mean(confidences) < 0.62


def test_inferred_groups_of_maps_do_not_depend_on_units():
    maps = np.random.default_rng(0).normal(size=(60, 12))
    first, second = (
        infer_groups(
            read_arrays(x, "activation", ReadOptions()).with_columns(label=["a", "b"] * 30)
        )
        for x in (maps, maps * np.logspace(-3, 3, 12))
    )
    assert first.get_column("subject").tolist() == second.get_column("subject").tolist()
