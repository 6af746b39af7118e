"""The claims of the paragraph on the data."""

import re
from importlib.metadata import version
from pathlib import Path

import pytest

from support.methods_claims.assertions import RANGE, assert_range
from support.methods_claims.registry import register_claim


def assert_cohort(p, count, simulated, subject_count, package_version):
    assert int(count) == (p.used["label"] != "").sum()
    assert bool(simulated) == p.runs[0].state.source.is_simulated
    assert int(subject_count) == p.used["subject"].nunique()
    assert package_version == version("brain_decoding")


COHORT = r"(\d+) (simulated )?samples of (\d+) subjects?"


@register_claim(rf"We classified {COHORT} into (\d+) classes \((.+)\) with brain_decoding (\S+)")
def check_classes(p, count, simulated, subject_count, class_count, sizes, package_version):
    assert_cohort(p, count, simulated, subject_count, package_version)
    counts = p.used["label"].value_counts().sort_index()
    assert int(class_count) == len(counts) == len(p.runs[0].state.target_spec.classes)
    expected = "; ".join(f"{name}, n = {n}" for name, n in counts.items())
    if counts.nunique() == 1:
        expected = f"{', '.join(counts.index)}; {counts.iloc[0]} samples each"
    assert sizes == expected


@register_claim(
    rf"We predicted (.+) \(mean (\S+), SD (\S+), range (\S+) to (\S+)\) in {COHORT} with "
    r"brain_decoding (\S+)"
)
def check_measurement(p, name, *groups):
    assert name == (p.data["read"]["label"] or "a continuous label")
    expected = p.used["label"].astype(float).agg(["mean", "std", "min", "max"])
    assert list(map(float, groups[:4])) == pytest.approx(list(expected), rel=5e-3)
    assert_cohort(p, *groups[4:])


@register_claim(r"Another (\d+) samples? of the source entered none of these models")
def check_unused_count(p, count):
    assert int(count) == len(p.runs[0].table) - len(p.used)


@register_claim(r"The data had (\d+) regions")
def check_region_count(p, count):
    assert (int(count), None) == (p.runs[0].state.space.size, p.runs[0].state.space.atlas)


@register_claim(r"The images were reduced to (\d+) regions with the atlas (\S+)")
def check_atlas(p, count, name):
    assert (int(count), name) == (p.runs[0].state.space.size, Path(p.data["read"]["atlas"]).name)


@register_claim(rf"Each sample was a run of {RANGE} frames")
def check_run_lengths(p, frames):
    assert_range(frames, p.inputs["frames"])


@register_claim(rf"Each sample was a block of {RANGE} frames from one of (\d+) runs, (.+)")
def check_blocks(p, frames, run_count, timing):
    starts, stops = (p.used[name].astype(int) for name in ("start", "stop"))
    assert_range(frames, stops - starts)
    assert int(run_count) == p.used["path"].nunique()
    if "onsets" not in p.inputs:
        assert timing == "at the frames that the source specified"
        return
    pattern = r"at the times of its events, shifted by a haemodynamic delay of (\S+) s"
    delay = float(re.fullmatch(pattern, timing)[1])
    assert set(starts * p.inputs["repetition_time"] - delay) == set(p.inputs["onsets"])


@register_claim(r"The repetition time was (?:not given|(\S+) s)")
def check_repetition_time(p, seconds):
    assert (seconds and float(seconds)) == p.runs[0].state.repetition_time


@register_claim("We applied no confound regression, detrending or filter to the series")
def check_no_denoising(p):
    assert p.runs[0].state.is_detrended is False
    assert p.data["read"]["high_pass"] is p.data["read"]["low_pass"] is None
    assert "confound_count" not in p.inputs


@register_claim(
    r"Each run was denoised by linear detrending, a fifth-order Butterworth filter \(high-pass, "
    r"(\S+) Hz\) and regression of (\d+) confounds \((.+)\), with nilearn"
)
def check_denoising(p, cutoff, count, names):
    assert p.runs[0].state.is_detrended
    assert (float(cutoff), None) == (p.data["read"]["high_pass"], p.data["read"]["low_pass"])
    assert (int(count), names) == (p.inputs["confound_count"], p.data["read"]["confounds"])


@register_claim(r"We censored (\d+) frames \((\S+)%\)")
def check_censoring(p, count, percentage):
    censored_count, frame_count = p.inputs["censored"]
    assert int(count) == censored_count
    assert float(percentage) == pytest.approx(100 * censored_count / frame_count, abs=0.05)


@register_claim(r"The censoring threshold was a framewise displacement of (\S+) mm")
def check_displacement(p, threshold):
    assert float(threshold) == p.data["read"]["max_displacement"]
