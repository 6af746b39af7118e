"""Samples that are unlike the training data are marked, and held-out subjects are not."""

from functools import cache
from pathlib import Path

import numpy as np
import pytest
from scipy.signal import lfilter
from support.commands import run_command
from support.files import read_probabilities, read_table

from brain_decoding.core.provenance import DataSource
from brain_decoding.core.split_plan import SplitPlan
from brain_decoding.data.novelty import NoveltyDetector, _compute_edges
from brain_decoding.readers.collector import collect_scans
from brain_decoding.readers.scan import Scan

TRANSFORMS = {
    "white": lambda x, rng: rng.normal(size=x.shape),
    "autocorrelated": lambda x, rng: lfilter([1], [1, -0.9], rng.normal(size=x.shape), axis=0),
    "permuted": lambda x, rng: x[:, rng.permutation(x.shape[1])],
    "reversed": lambda x, rng: x[:, ::-1],
    "hemispheres": lambda x, rng: np.roll(x, x.shape[1] // 2, axis=1),
    "atlas": lambda x, rng: simulate_scans(1, rng.integers(99), atlas_seed=1)[0],
}


def simulate_scans(count, seed, region_count=40, frame_count=120, atlas_seed=0):
    """Return one scan per subject, of six networks that are similar in both hemispheres."""
    rng, shape = np.random.default_rng([atlas_seed]), (6, region_count)
    mixing = np.tile(rng.normal(size=(6, region_count // 2)), 2) + 0.3 * rng.normal(size=shape)
    rng = np.random.default_rng([seed, 1])
    return [
        rng.normal(size=(frame_count, 6)) @ (mixing + 0.4 * rng.normal(size=shape))
        + 2 * rng.normal(size=(frame_count, region_count))
        for _ in range(count)
    ]


def create_samples(scans, kind="series"):
    if kind == "connectivity":
        scans = [np.corrcoef(scan.T) for scan in scans]
    rows = [{"path": str(i), "subject": str(i), "label": "ab"[i % 2]} for i in range(len(scans))]
    return collect_scans(DataSource("test"), rows, [Scan(s.astype("f4")) for s in scans], kind)


def fit_detector(scans, kind="series", splits="train"):
    plan = SplitPlan(np.broadcast_to(splits, len(scans)), np.arange(len(scans)))
    return NoveltyDetector.fit(create_samples(scans, kind), plan, None)


@cache
def get_detector(kind="series"):
    return NoveltyDetector.from_dict(fit_detector(simulate_scans(60, 0), kind).to_dict())


def find_novel(detector, scans, kind="series"):
    return detector.find_novel_samples(create_samples(scans, kind), np.arange(len(scans)))


@pytest.mark.parametrize("kind", ["series", "connectivity"])
@pytest.mark.parametrize("name", TRANSFORMS)
def test_unlike_samples_are_marked(name, kind):
    rng = np.random.default_rng(0)
    scans = [TRANSFORMS[name](scan, rng) for scan in simulate_scans(20, 1)]
    assert find_novel(get_detector(kind), scans, kind).all()


@pytest.mark.parametrize("frame_count", [8, 25, 120, 600])
def test_held_out_subjects_of_any_length_are_not_marked(frame_count):
    assert find_novel(get_detector(), simulate_scans(200, 1, frame_count=frame_count)).mean() < 0.01


@pytest.mark.parametrize("subject_count", [6, 60])
@pytest.mark.parametrize("region_count", [4, 20])
def test_noise_is_not_marked_after_training_on_noise(subject_count, region_count):
    rng, rates = np.random.default_rng(0), []
    for _ in range(5):
        scans = list(rng.normal(size=(subject_count + 100, 30, region_count)))
        rates.append(find_novel(fit_detector(scans[100:]), scans[:100]).mean())
    assert np.mean(rates) < 0.01


def test_result_is_independent_of_batch_units_and_a_missing_region():
    rng = np.random.default_rng(0)
    scans = simulate_scans(3, 1) + list(rng.normal(size=(3, 120, 40)))
    expected = [False] * 3 + [True] * 3
    assert [find_novel(get_detector(), [scan])[0] for scan in scans] == expected
    scale = rng.uniform(1, 100, 40) * (np.arange(40) != 7)
    assert list(find_novel(get_detector(), [9000 + scale * scan for scan in scans])) == expected


def test_detector_ignores_held_out_samples_and_needs_five_subjects():
    scans, splits = simulate_scans(10, 0), np.array(["train"] * 8 + ["val", "test"])
    np.testing.assert_equal(vars(fit_detector(scans, splits=splits)), vars(fit_detector(scans[:8])))
    assert fit_detector(scans[:4]) is None


def test_detector_of_1000_regions_is_small_and_finds_swapped_hemispheres():
    scans = simulate_scans(24, 0, region_count=1000)
    detector = fit_detector(scans[4:])
    assert sum(tensor.nbytes for tensor in detector.to_dict().values()) < 20_000
    assert not find_novel(detector, scans[:4]).any()
    assert find_novel(detector, [np.roll(scan, 500, axis=1) for scan in scans[:4]]).all()


def write_manifest(name, scans):
    lines = ["path,subject,label"]
    for index, scan in enumerate(scans):
        np.save(f"{name}{index}.npy", scan)
        lines.append(f"{name}{index}.npy,{name}{index},{'ab'[index % 2]}")
    Path(f"{name}.csv").write_text("\n".join(lines))
    return f"--data.source={name}.csv"


def test_predict_and_test_note_a_novel_sample_and_warn_once(working_directory, caplog, capsys):
    run_command("fit", "--config=linear", write_manifest("train", simulate_scans(30, 0)))
    assert "unlike" not in caplog.text
    scans = simulate_scans(3, 1)
    source = write_manifest("new", [scans[0], scans[1][:, ::-1], scans[2]])
    for command in ("test", "predict"):
        caplog.clear()
        run_command(command, "--ckpt_path=checkpoints/linear", source, "--output=out.csv")
        notes = list(read_table("out.csv")["prediction_note"])
        assert notes == ["", "unlike the training data", ""]
        np.testing.assert_allclose(read_probabilities("out.csv").sum(axis=1), 1, atol=1e-5)
        [warning] = [message for message in caplog.messages if "unlike" in message]
        assert "1 of 3 samples" in warning
        assert "new1.npy" in warning
    assert "new1.npy (unlike the training data)" in capsys.readouterr().out


@pytest.mark.parametrize("frame_counts", [[8], [19], [20], [60], [8, 19, 12], [60, 8, 20]])
def test_edges_equal_the_square_root_of_the_correlation_matrix(frame_counts):
    segments = [np.random.default_rng(count).normal(size=(count, 20)) for count in frame_counts]
    segments[0][:, 3] = 5  # a constant region has no edges
    all_edges = _compute_edges(segments, np.arange(20), "series")
    for values, actual in zip(segments, all_edges, strict=True):
        is_present = np.ptp(values, axis=0) > 0
        eigenvalues, vectors = np.linalg.eigh(np.corrcoef(values[:, is_present].T))
        root = np.full((20, 20), np.nan)
        roots = (eigenvalues - eigenvalues[0]) ** 0.5
        root[np.ix_(is_present, is_present)] = vectors * roots @ vectors.T
        expected = root[np.triu_indices(20, 1)]
        expected = np.nan_to_num(expected - np.nanmean(expected))
        np.testing.assert_allclose(actual, expected / np.linalg.norm(expected), atol=1e-5)
