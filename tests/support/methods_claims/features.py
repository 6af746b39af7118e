"""The claims of the paragraph on the features."""

import re

import numpy as np
import pytest

from support.methods_claims.assertions import RANGE, assert_range
from support.methods_claims.registry import register_claim


@register_claim(rf"The input was windows of {RANGE} frames")
def check_window(p, frames):
    assert_range(frames, [run.state.window for run in p.runs])


@register_claim("The input was whole samples, so their length was visible to the model")
def check_whole_runs(p):
    assert p.runs[0].state.window is None


@register_claim(r"A longer sample's prediction was the mean .+ at most (\d+)% of their length")
def check_stride(p, percentage):
    assert int(percentage) == 100 * p.runs[0].state.window_step
    assert max(p.inputs["frames"]) > min(run.state.window for run in p.runs)


@register_claim(r"We excluded (\d+) samples from training or testing as too short")
def check_excluded_short_count(p, count):
    assert int(count) == np.any([run.table["split"] == "unused" for run in p.runs], axis=0).sum()


@register_claim(r"We tested (\d+) samples on fewer frames than a window")
def check_tested_short_count(p, count):
    frames = np.array(p.inputs["frames"])
    assert int(count) == sum(
        (frames[r.select("test").index] < r.state.window).sum() for r in p.runs
    )


@register_claim("To correct differences in acquisition, (.+)")
def check_corrections(p, text):
    stored = [clause for run in p.runs for clause in run.state.list_corrections()]
    for clause in text.split("; "):
        clause, count = re.fullmatch(r"(.+?)(?: \(in (\d+) of \d+ models\))?", clause).groups()
        assert stored.count(clause) == int(count or len(p.runs))


def assert_connectivity(text, run):
    features = run.state.pipeline.config
    descriptions = {
        "pearson": "the Pearson correlation",
        "fisher_z": "the Fisher z-transformed Pearson correlation",
        "tangent": "the Ledoit-Wolf estimate of the correlation matrix, projected onto the tangent "
        "space at the training samples' geometric mean",
        "log_covariance": "the regularised matrix logarithm of the covariance, after partial "
        f"whitening (strength {features.whitening.covariance}) by a mean over training samples",
    }
    assert text == descriptions[features.connectivity]


@register_claim("Connectivity was (.+)")
def check_connectivity(p, text):
    assert_connectivity(text, p.runs[0])


@register_claim(
    r"Edges were each region's (\d+) strongest connections \(weighted; negative .+ dropped\)"
)
def check_edges(p, count):
    edges = p.runs[0].state.pipeline.config.edges
    assert (edges.keep, edges.nearest) == ("nearest", int(count))
    assert (edges.weighted, edges.negative) == (True, "drop")


@register_claim("Each region's features were (.+)")
def check_node_features(p, text):
    pipeline = p.runs[0].state.pipeline
    features, embedding = pipeline.config, pipeline.config.embedding
    assert ("its connectivity row" in text) == features.rows
    assert ("its amplitude spectrum" in text) == hasattr(pipeline, "frequencies")
    assert ("tsfresh" in text) == bool(features.calculators)
    assert all(name.replace("_", " ") in text for name in features.calculators)
    phrase = f"{embedding.dimensions}-dimensional {embedding.method} embedding"
    assert (phrase in text.lower()) == bool(embedding.method)


@register_claim(r"Each region's activation was .+ window's (\d+) slowest cosines, .+? after (.+)")
def check_activation(p, cosine_count, baselines):
    pipelines = [run.state.pipeline for run in p.runs]
    assert {int(cosine_count)} == {
        min(run.state.pipeline.cosine_count, run.state.window) for run in p.runs
    }
    degrees = {int(getattr(pipeline, "trend_degree", -1)) for pipeline in pipelines}
    phrases = {-1: "training mean", 0: "its mean", 1: "linear trend", 2: "quadratic trend"}
    assert degrees == {degree for degree, phrase in phrases.items() if phrase in baselines}


@register_claim("To adjust for covariates, (.+) regressed out of the features .+?( as in ComBat)?")
def check_covariates(p, names, combat):
    for covariates in (run.state.covariates for run in p.runs):
        assert re.sub(r" \(to degree \d\)| were", "", names).split(", ") == covariates.names
        assert bool(combat) == ("log_scales" in covariates.effects["nodes"])


@register_claim("This is confound regression within each training set(; site means were .+)?")
def check_confound_regression(p, combat):
    for run in p.runs:
        assert bool(combat) == ("log_scales" in run.state.covariates.effects["nodes"])
        expected = run.training["age"].astype(float).mean()
        assert run.state.covariates.covariates[0].mean == pytest.approx(expected)


@register_claim("The model was trained on the label's residual from the covariates")
def check_residual_target(p):
    assert p.runs[0].state.target_spec.is_regression
    assert p.runs[0].state.covariates.slopes.any()
