"""The steps of acquisition matching, against independent computations on simulated data."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from nilearn.signal import clean
from scipy.stats import chi2_contingency, wishart

from brain_decoding.core.feature_space import FeatureSpace
from brain_decoding.core.provenance import DataSource
from brain_decoding.core.samples import Run, SampleSet
from brain_decoding.data.acquisition.association import TrainingLabels
from brain_decoding.data.acquisition.matcher import AcquisitionMatcher
from brain_decoding.data.acquisition.noise_level import resample_matrix
from brain_decoding.data.acquisition.planning import plan_training
from brain_decoding.data.config import DataConfig
from brain_decoding.data.controls import ControlConfig, apply_control
from brain_decoding.data.windows import choose_window_length, create_training_windows
from brain_decoding.errors import InputError
from brain_decoding.readers.options import ReadOptions
from brain_decoding.readers.sources import load_samples
from brain_decoding.splitting.config import SplitConfig

LABELS = np.arange(60) % 2
ALL_TRAINING = SplitConfig(val=0, test=0)


def create_samples(runs, values=None, views=None, **columns):
    if values is None:
        values = np.random.default_rng(0).normal(size=(sum(run.length for run in runs), 6))
    count = len(runs if views is None else views)
    defaults = {"path": range(count), "subject": range(count), "label": np.arange(count) % 2}
    return SampleSet.from_runs(
        runs,
        values.astype(np.float32),
        views,
        source=DataSource("scans.csv"),
        metadata=pd.DataFrame(defaults | columns).astype(str),
        kind="series",
        space=FeatureSpace(values.shape[1]),
    )


def plan(samples, **options):
    return plan_training(samples, DataConfig(split=ALL_TRAINING, **options))


@pytest.mark.parametrize("high_pass", [None, 0.02])
def test_segments_equal_denoising_each_segment_alone(tmp_path, high_pass):
    rng = np.random.default_rng(0)
    raw, motion = rng.normal(size=(150, 6)), rng.normal(size=(150, 6)).cumsum(axis=0)
    np.save(tmp_path / "run.npy", raw)
    np.savetxt(tmp_path / "motion.txt", motion)
    (tmp_path / "scans.csv").write_text("path,label,confounds_file\nrun.npy,a,motion.txt\n")
    config = DataConfig(str(tmp_path / "scans.csv"))
    options = replace(config.read, high_pass=high_pass, repetition_time=2.0)
    matched = AcquisitionMatcher(segment_length=60).apply(
        load_samples(replace(config, read=options))
    )
    if high_pass:
        raw, motion = (
            clean(x, standardize=None, high_pass=high_pass, t_r=2) for x in (raw, motion)
        )
    segments = [slice(start, start + 60) for start in (0, 45, 90)]
    expected = [clean(raw[rows], confounds=motion[rows], standardize=None) for rows in segments]
    np.testing.assert_allclose(matched.get_values(0), np.concatenate(expected), atol=1e-4)
    assert matched.get_file_frames(0).tolist() == np.r_[tuple(segments)].tolist()
    starts = create_training_windows(matched, np.array([0]), 58).starts
    assert starts.tolist() == [0, 1, 2, 60, 61, 62, 120, 121, 122]


def test_whole_ratio_of_repetition_times_keeps_every_third_acquired_frame():
    samples = create_samples([Run(30, censored_frames=[4, 6], repetition_time=0.72)])
    matched = AcquisitionMatcher(repetition_time=2.16).apply(samples)
    frames = [0, 3, *range(9, 30, 3)]
    assert matched.get_file_frames(0).tolist() == frames
    rows = np.searchsorted(samples.runs[0].get_frame_indices(), frames)
    np.testing.assert_array_equal(matched.get_values(0), samples.get_values(0)[rows])


def test_fractional_ratio_interpolates_smooth_signals_and_keeps_noise_white():
    def compute_waves(seconds):
        return np.sin(seconds[:, None] * np.linspace(0.1, 0.4, 6) + np.arange(6))

    runs, matcher = [Run(2000, repetition_time=2.0)], AcquisitionMatcher(repetition_time=2.5)
    smooth = matcher.apply(create_samples(runs, compute_waves(np.arange(2000) * 2.0))).get_values(0)
    np.testing.assert_allclose(smooth[5:-5], compute_waves(np.arange(1600) * 2.5)[5:-5], atol=0.04)
    noise = matcher.apply(create_samples(runs)).get_values(0)
    assert noise.var() == pytest.approx(1, abs=0.05)
    assert abs((noise[1:] * noise[:-1]).mean()) < 0.04  # sinc interpolation gives -0.18


def test_every_sample_gets_the_gaps_of_both_classes():
    runs = [Run(100, censored_frames=list(range(10, 12 + 10 * label))) for label in LABELS]
    samples = create_samples(runs)
    matched = plan(samples).matcher.apply(samples)
    for index in range(len(samples)):
        steps = np.diff(frames := matched.get_file_frames(index))
        assert sorted(steps[steps > 1] - 1) == [2, 12]
        rows = np.searchsorted(runs[index].get_frame_indices(), frames)
        np.testing.assert_array_equal(matched.get_values(index), samples.get_values(index)[rows])
    assert (matched.digests == samples.digests).all()


def test_variables_that_are_balanced_over_classes_change_nothing():
    variants = [Run(80, repetition_time=1.0), Run(50, [3, 4], [], 2.0, [1], ["detrended"])]
    samples = create_samples([variants[i // 2 % 2] for i in range(60)], site=np.arange(60) // 20)
    result = plan(samples)
    assert result.matcher.apply(samples) is samples
    assert set(result.split_plan.splits) == {"train"}


def test_held_out_samples_do_not_affect_the_matcher():
    runs = [Run(40, missing_regions=[2] if i >= 30 and i % 2 else []) for i in range(60)]
    samples = create_samples(runs, split=["train"] * 30 + ["test"] * 30)
    assert plan_training(samples, DataConfig()).matcher == AcquisitionMatcher()


def create_covered_samples(coverage, **columns):
    runs = [Run(4, coverage=row.astype(np.uint8)) for row in coverage]
    values = np.random.default_rng(0).normal(size=(4 * len(runs), coverage.shape[1]))
    return create_samples(runs, values, **columns)


def test_regions_whose_coverage_differs_by_class_are_masked():
    coverage = np.random.default_rng(0).integers(90, 101, (60, 300))
    coverage[:, 7], coverage[:, 200] = 100 - 25 * LABELS, coverage[:, 200] - 8 * (1 - LABELS)
    samples = create_covered_samples(coverage)
    assert plan(samples).matcher.masked_regions == [7, 200]
    assert not plan(samples, allow_confounds="missing_regions").matcher.masked_regions
    with pytest.raises(InputError, match="would mask 4 of 4 regions"):
        plan(create_covered_samples(coverage[:, [7] * 4]))


@pytest.mark.parametrize(
    ("class_sizes", "loss_rate"), [((4, 4), 1), ((30, 30), 1), ((57, 3), 0.02)]
)
def test_coverage_that_varies_between_subjects_masks_no_region(class_sizes, loss_rate):
    rng, shape = np.random.default_rng(0), (sum(class_sizes), 300)
    subjects = np.repeat(np.arange(shape[0]), 2)
    columns = {"subject": subjects, "label": np.repeat([0, 1], class_sizes)[subjects]}
    cohorts = (
        100 - rng.integers(0, 40, shape) * (rng.random(shape) < loss_rate) for _ in range(20)
    )
    matchers = [plan(create_covered_samples(c[subjects], **columns)).matcher for c in cohorts]
    assert sum(bool(matcher.masked_regions) for matcher in matchers) <= 1


def test_steps_name_the_unit_of_the_features():
    assert AcquisitionMatcher(masked_regions=[1, 4], missing_count=3).list_steps("voxels") == [
        "2 of the voxels were masked in every sample",
        "voxels were masked at random until each sample lacked 3",
    ]


def test_sites_are_balanced_in_training():
    sites = np.where(np.arange(60) % 10 < 2, 1 - LABELS, LABELS)
    result = plan(create_samples([Run(40)] * 60, SITE_ID=sites))
    is_kept = result.split_plan.splits == "train"
    assert pd.crosstab(sites[is_kept], LABELS[is_kept]).to_numpy().tolist() == [[6, 6], [6, 6]]
    assert result.excluded_counts == {"SITE_ID": 36}


def test_a_minority_of_initial_samples_is_excluded_from_training():
    views = np.array([(run, start, start + 20) for run in range(60) for start in range(0, 120, 20)])
    labels = (views[:, 1] >= 60).astype(int)
    result = plan(create_samples([Run(120)] * 60, views=views, subject=views[:, 0], label=labels))
    assert ((result.split_plan.splits == "unused") == (views[:, 1] == 0)).all()
    assert result.matcher == AcquisitionMatcher()


@pytest.mark.parametrize(
    ("name", "changes", "columns"),
    [
        ("scanner", {}, {"scanner": np.array(["prisma", "trio"])[LABELS]}),
        ("site_name", {}, {"site_name": LABELS}),
        ("repetition_time", {"repetition_time": 2.0}, {}),
        ("denoising", {"steps": ["filtered"]}, {}),
        ("censoring", {"censored_frames": list(range(5, 35))}, {}),
        ("missing_regions", {"missing_regions": [0, 1, 2, 3]}, {}),
    ],
)
def test_inseparable_confound_is_refused_until_allowed(name, changes, columns):
    samples = create_samples(
        [replace(Run(40), **changes) if x else Run(40) for x in LABELS], **columns
    )
    with pytest.raises(InputError, match=f"{name} cannot be separated.*allow_confounds` to {name}"):
        plan(samples)
    assert plan(samples, allow_confounds=name).matcher == AcquisitionMatcher()


def test_perfect_confound_counts_in_a_cohort_too_small_for_significance():
    with pytest.raises(InputError, match="0 of the 2 with the value"):
        plan(create_samples([Run(40)] * 4, site=list("abab")))
    assert not plan(create_samples([Run(40)] * 4, site=list("abcd"))).excluded_counts


def test_thresholded_matrices_of_unequal_runs_are_refused():
    rng = np.random.default_rng(0)
    matrices = np.array([np.corrcoef(rng.normal(size=(6, (20, 80)[label]))) for label in LABELS])
    samples = create_samples([Run(6)] * 60, np.vstack(matrices.clip(min=0) - np.eye(6)))
    with pytest.raises(InputError, match=r"run length cannot be separated.*unthresholded"):
        plan(replace(samples, kind="connectivity"))


def test_masked_region_does_not_affect_the_noise_matching_of_the_others():
    rng = np.random.default_rng(0)
    matrices = np.array([np.corrcoef(rng.normal(size=(40, (60, 400)[label]))) for label in LABELS])
    matrices -= np.eye(40)
    covered = replace(create_samples([Run(40)] * 60, np.vstack(matrices)), kind="connectivity")
    matcher = replace(plan(covered).matcher, masked_regions=[3])
    matrices[:, 3] = matrices[:, :, 3] = 0
    uncovered = replace(covered, values=np.vstack(matrices).astype(np.float32))
    assert matcher.noise
    np.testing.assert_array_equal(matcher.apply(covered).values, matcher.apply(uncovered).values)


def test_site_may_be_the_label_or_the_held_out_unit():
    samples = create_samples([Run(40)] * 60, site=LABELS)
    assert not plan(samples, read=ReadOptions(label="site")).excluded_counts
    samples = create_samples([Run(40)] * 60, site=np.arange(60) % 6 + 10)
    for split in (SplitConfig(group="site"), SplitConfig(folds="site", fold="10")):
        assert not plan_training(samples, DataConfig(split=split)).excluded_counts


def test_unknown_allowed_confound_is_refused_with_the_choices():
    with pytest.raises(InputError, match=r"includes age.*censoring.*denoising, site"):
        plan(create_samples([Run(40)] * 60, site="a"), allow_confounds="site,age")


@pytest.mark.parametrize("seed", range(5))
def test_association_agrees_with_scipy_and_counts_a_group_once(seed):
    values = (np.random.default_rng(seed).random(60) < 0.3 + 0.25 * LABELS).astype(int)
    p_value = chi2_contingency(pd.crosstab(values, LABELS), correction=False).pvalue
    for repeats in (1, 10):
        groups = np.repeat(np.arange(60), repeats)
        training = TrainingLabels(np.arange(len(groups)), LABELS[groups], groups)
        assert training.is_associated(values[groups], level=1.01 * p_value)
        assert not training.is_associated(values[groups], level=0.99 * p_value)


@pytest.mark.parametrize("frame_count", [4, 30])
def test_resampled_matrices_have_the_distribution_of_sample_correlations(frame_count):
    rng, matrix = np.random.default_rng(0), np.full((6, 6), 0.4) + 0.6 * np.eye(6)
    actual = [resample_matrix(matrix, 1 / frame_count, rng)[0, 5] for _ in range(3000)]
    draws = wishart(frame_count, matrix[:2, :2]).rvs(3000, random_state=0)
    expected = draws[:, 0, 1] / np.sqrt(draws[:, 0, 0] * draws[:, 1, 1])
    quantiles = [0.1, 0.5, 0.9]
    np.testing.assert_allclose(
        np.quantile(actual, quantiles), np.quantile(expected, quantiles), atol=0.05
    )


def test_permutation_keeps_a_family_with_one_label_together():
    families = np.arange(60) // 2
    samples = create_samples([Run(10)] * 60, family=families, label=families % 2)
    permuted = apply_control(samples, ControlConfig("permutation"), SplitConfig()).labels
    assert (permuted[::2] == permuted[1::2]).all()
    assert (permuted != samples.labels).any()


def test_automatic_window_is_bounded():
    assert choose_window_length(np.full(4, 50_000), np.array(list("abab")), longest=True) == 1200
