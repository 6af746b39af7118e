"""One person or one scan under two subject ids is one group, and nothing else is."""

import numpy as np
import pandas as pd
import pytest
from scipy.signal import butter, lfilter, sosfiltfilt
from scipy.sparse.csgraph import connected_components

from brain_decoding.core.feature_space import FeatureSpace
from brain_decoding.core.provenance import DataSource
from brain_decoding.core.samples import Run, SampleSet
from brain_decoding.core.split_plan import GroupColumn
from brain_decoding.data.identities import IdentitySet
from brain_decoding.errors import InputError
from brain_decoding.splitting import scan_index
from brain_decoding.splitting.config import SplitConfig
from brain_decoding.splitting.folds import assign_folds
from brain_decoding.splitting.groups import (
    _find_component_minima,
    compute_group_names,
    describe_linked_subjects,
)
from brain_decoding.splitting.splits import create_split_plan
from brain_decoding.splitting.subject_ids import parse_person_id

COPY_TRANSFORMS = {
    "units per region": lambda run: run * np.geomspace(0.01, 50, run.shape[1]) + 100,
    "z-scored and rounded": lambda run: ((run - run.mean(0)) / run.std(0)).round(2),
    "integers": lambda run: (10000 + 30 * run).round(),
    "float16": lambda run: (50 + run).astype(np.float16),
    "dummy frames dropped": lambda run: 3 * run[5:],
    "excerpt": lambda run: 3 * run[60:110],
    "censored": lambda run: np.delete(run, [20, 21, 55, 90, 91, 92, 130], axis=0),
    "overlapping range": lambda run: np.vstack([run[70:], -run[:60]]),
}


def simulate_runs(count, frame_count=150, region_count=20, seed=0):
    """Autocorrelated runs with a global signal, (count, frames, regions)."""
    noise = np.random.default_rng(seed).normal(size=(count, frame_count, region_count + 1))
    return lfilter([1], [1, -0.7], noise[..., 1:] + 0.5 * noise[..., :1], axis=1)


def create_samples(arrays, views=None, kind="series", **columns):
    indices = np.arange(len(arrays if views is None else views))
    defaults = {"path": indices, "subject": indices, "label": indices % 2}
    return SampleSet.from_runs(
        [Run(len(array)) for array in arrays],
        np.concatenate(arrays, dtype=np.float32),
        None if views is None else np.array(views),
        source=DataSource("test"),
        metadata=pd.DataFrame(defaults | columns).astype(str),
        kind=kind,
        space=FeatureSpace(arrays[0].shape[1]),
    )


def list_groups(*arguments, **options):
    return pd.factorize(compute_group_names(create_samples(*arguments, **options)))[0].tolist()


def match_training_scans(training, others):
    identities = IdentitySet.from_samples(
        create_samples(training), np.arange(len(training)), GroupColumn()
    )
    subjects = [f"new {index}" for index in range(len(others))]
    return identities.match_samples(create_samples(others, subject=subjects)).tolist()


@pytest.mark.parametrize("region_count", [5, 20, 200])
@pytest.mark.parametrize("transform", COPY_TRANSFORMS.values(), ids=COPY_TRANSFORMS)
def test_copy_of_a_scan_joins_its_group(transform, region_count):
    runs = simulate_runs(6, region_count=region_count)
    arrays = [*runs, *(transform(run)[:80] for run in runs[:3])]
    assert list_groups(arrays) == [*range(6), 0, 1, 2]


@pytest.mark.parametrize("transform", COPY_TRANSFORMS.values(), ids=COPY_TRANSFORMS)
def test_copy_of_a_training_scan_is_recognised(transform):
    runs = simulate_runs(8)
    assert match_training_scans(runs[:4], list(map(transform, runs))) == [True] * 4 + [False] * 4


def add_task_response(runs):
    response = np.sin(np.arange(runs.shape[1]) / 5)[:, None] * np.linspace(-2, 2, runs.shape[2])
    return runs + 10 * response


def add_saturation_and_padding(runs):
    runs[:, :3] += np.outer([300, 100, 30], np.linspace(-1, 1, runs.shape[2]))
    return np.pad(runs + np.linspace(-500, 500, runs.shape[2]), ((0, 0), (0, 30), (0, 0)))


@pytest.mark.parametrize("region_count", [4, 20])
@pytest.mark.parametrize(
    "transform",
    [
        add_task_response,
        add_saturation_and_padding,
        lambda runs: sosfiltfilt(butter(4, 0.14, output="sos"), runs, axis=1),
        lambda runs: runs * (np.arange(runs.shape[2]) % 2),
    ],
    ids=["task response", "saturation and padding", "low-pass", "constant regions"],
)
def test_different_scans_with_shared_structure_stay_apart(transform, region_count):
    runs = transform(simulate_runs(60, region_count=region_count))
    assert list_groups(runs) == list(range(60))
    assert not any(match_training_scans(runs[:30], runs[30:]))


def test_copies_share_a_split_and_a_fold_and_are_searched_once(monkeypatch):
    calls, find = [], scan_index.find_duplicate_series
    monkeypatch.setattr(scan_index, "find_duplicate_series", lambda s: calls.append(1) or find(s))
    runs = simulate_runs(20, seed=3)
    samples = create_samples([*runs, *(runs[:, 4:] / 7)])
    splits = create_split_plan(samples, SplitConfig()).splits
    folds = assign_folds(samples.with_columns(site="x"), SplitConfig())
    assert (splits[:20] == splits[20:]).all()
    assert (folds[:20] == folds[20:]).all()
    assert len(calls) == 1
    assert "one scan under two subject ids" in describe_linked_subjects(samples)[0]


def test_split_column_that_divides_copies_is_refused_with_the_pair():
    runs = simulate_runs(6)
    samples = create_samples([*runs, runs[0] * 2], split=["train"] * 6 + ["test"])
    with pytest.raises(InputError, match=r"0, 6 in two splits.* 0 \(0\) and 6 \(6\)"):
        create_split_plan(samples, SplitConfig())


@pytest.mark.parametrize(("skipped", "extra"), [(0, 0), (0, 1), (5, 0)])
def test_concatenated_subjects_stay_apart_and_a_copy_joins_only_one(skipped, extra):
    runs = simulate_runs(8)
    views = [(0, 150 * k + skipped, min(1200, 150 * k + 150 + extra)) for k in range(8)]
    assert list_groups([np.vstack(runs), runs[2] * 2], [*views, (1, 0, 150)]) == [*range(8), 2]


@pytest.mark.parametrize("bounds", [((0, 75), (75, 150)), ((0, 10), (5, 15))])
def test_continuous_or_overlapping_ranges_of_one_run_are_one_group(bounds):
    views = [(run, *frames) for run in range(12) for frames in bounds]
    assert list_groups(simulate_runs(12), views) == np.repeat(range(12), 2).tolist()


def test_copy_of_a_run_joins_blocks_that_it_does_not_overlap():
    runs = simulate_runs(2)
    views = [(0, 0, 30), (1, 0, 30), (2, 100, 130)]
    assert list_groups([*runs, runs[0] * 2], views) == [0, 1, 0]


@pytest.mark.parametrize("region_count", [8, 50])
@pytest.mark.parametrize(
    "transform", [lambda m: m.round(2), np.arctanh, lambda m: np.arctanh(m).astype(np.float16)]
)
def test_copy_of_a_matrix_joins_its_group(transform, region_count):
    runs = simulate_runs(30, region_count=region_count)
    matrices = [np.corrcoef(run.T) - np.eye(region_count) for run in runs]
    arrays = [*matrices, *map(transform, matrices[:3])]
    assert list_groups(arrays, kind="connectivity") == [*range(30), 0, 1, 2]


def test_similar_matrices_stay_apart():
    rng = np.random.default_rng(0)
    matrices = rng.uniform(-0.8, 0.8, (20, 20)) + 0.002 * rng.normal(size=(50, 20, 20))
    assert list_groups(matrices + matrices.mT, kind="connectivity") == list(range(50))


@pytest.mark.parametrize(
    "subject",
    [
        *("sub-01", "sub-01_ses-2", "sub-01/ses-pre", "sub-01ses02", "ses-2_sub-01", "01_Session2"),
        *("sub-01_ses-1_task-rest_run-02", "01-visit_3", "01_run1", "01_tp2", "01_MR2"),
        *("01_V1_MR", "01_retest", "01_post", "01_baseline", "sub-01_scan2"),
    ],
)
def test_session_and_run_are_not_part_of_a_person_id(subject):
    assert parse_person_id(subject) == "01"


@pytest.mark.parametrize(
    "subject",
    [
        *("", "session1", "run_7", "control_run7", "site1_scan7", "site1_run107", "low_SES_01"),
        *("SES-low_01", "nurses-12", "moses1", "fam1_t2", "12_1", "12b", "wave1_003", "1_test_4"),
    ],
)
def test_number_that_may_be_the_person_is_kept(subject):
    assert parse_person_id(subject) == subject


def test_sessions_of_a_person_are_one_group_and_seen_together():
    subjects = ["sub-1_ses-1", "sub-10_ses-1", "sub-1_ses-2", "1"]
    runs = simulate_runs(4)
    assert list_groups(runs, subject=subjects) == [0, 1, 0, 0]
    others = create_samples(runs[1:], subject=subjects[1:])
    for identities in (
        IdentitySet.from_samples(
            create_samples(runs, subject=subjects), np.array([0]), GroupColumn()
        ),
        IdentitySet.from_identifiers(subjects[:1], "salt"),  # as format 1 is migrated
    ):
        assert identities.match_samples(others).tolist() == [False, True, True]


def test_components_match_scipy():
    pairs, adjacency = np.random.default_rng(0).integers(200, size=(120, 2)), np.zeros((200, 200))
    adjacency[*pairs.T] = 1
    components = connected_components(adjacency, directed=False)[1]
    expected = np.unique(components, return_index=True)[1][components]
    assert _find_component_minima(pairs, 200).tolist() == expected.tolist()


def test_signature_keys_equal_those_in_stored_checkpoints():
    values = (np.arange(40 * 20).reshape(40, 20) ** 3 % 1009).astype(np.float32)
    identities = IdentitySet("salt", "", signatures="KAAAAEfiLckLuEoVWLmevihJY0XVnUKrz9fOW/tVawA=")
    assert identities.match_samples(create_samples([values, -values])).tolist() == [True, False]
