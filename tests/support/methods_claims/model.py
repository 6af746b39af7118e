"""The claims of the paragraph on the model."""

import numpy as np

from brain_decoding.checkpoints.checkpoint import load_checkpoint
from support.methods_claims.assertions import RANGE, assert_folds, assert_range
from support.methods_claims.features import assert_connectivity
from support.methods_claims.registry import register_claim


def assert_baseline(p, text, runs):
    model = runs[0].config["model"]
    if model["class_path"].endswith("ConnectomeRegressor"):
        assert text.startswith("connectome-based predictive modelling")
        assert f"at p < {model['init_args']['threshold']}," in text
    else:
        assert model["class_path"].endswith("LinearClassifier")
        is_ridge, strengths = (
            runs[0].state.target_spec.is_regression,
            model["init_args"]["strengths"],
        )
        assert text.startswith("ridge" if is_ridge else "L2-regularised logistic")
        assert f"{len(strengths)} values of C from {min(strengths):g} to {max(strengths):g}" in text
    assert_folds(p, text, runs)


@register_claim("The model was ((?:L2|ridge|connectome).+)")
def check_baseline(p, text):
    assert_baseline(p, text, p.runs)


@register_claim('The condition "(.+)" used (.+?), and ((?:L2|ridge|connectome).+)')
def check_other_baseline(p, name, connectivity, text):
    assert_connectivity(connectivity, p.runs_by_condition[name][0])
    assert_baseline(p, text, p.runs_by_condition[name])


@register_claim("The model was a weighted ensemble of (.+)")
def check_ensemble(p, text):
    assert p.config["model"]["class_path"].endswith("RidgeClassifier")
    network, cosine_count = p.runs[0].network, p.runs[0].state.pipeline.cosine_count
    weight = sum(run.network.head.weight.abs() for run in p.runs).unflatten(
        1, (network.regions, -1)
    )
    others, activation = weight.tensor_split([weight.shape[2] - cosine_count], dim=2)
    assert ("ridge regressions of connectivity and spectra" in text) == bool(others.any())
    member = "ridge regressions" if network.classes == 1 else "discriminants"
    assert (f"{member} of activation" in text) == bool(activation.any())
    assert ("neural network" in text) == bool(len(network.branches))
    assert_folds(p, text, p.runs)


@register_claim("Those folds divided the training set, and their out-of-fold predictions set .+")
def check_tuning_samples(p):
    assert max(count for _, count in p.tuning) <= max(len(run.training) for run in p.runs)
    assert p.model["calibrated"]


@register_claim(
    r"In (\d+) of (\d+) models, the calibration was a monotone piecewise linear curve, .+"
)
def check_link(p, count, total):
    links = [link for run in p.runs if (link := run.state.target_spec.link)]
    assert (int(count), int(total)) == (len(links), len(p.runs))
    assert all((np.diff(outputs) >= 0).all() for _, outputs in links)


@register_claim(
    r"The half-width of the 90% prediction intervals was .+ absolute (\S+) residuals, .+"
)
def check_prediction_intervals(p, source):
    assert (source == "validation") == p.config["model"]["class_path"].endswith(".Classifier")
    for run in p.runs:
        spec, bounds = (
            run.state.target_spec,
            run.predictions.filter(like="predicted_").astype(float),
        )
        widths = np.ptp(bounds.to_numpy(), axis=1) / (2 * spec.half_width * spec.scale)
        factors = spec.width_trend[1] if spec.width_trend else [1]
        assert min(factors) - 1e-6 < widths.min() <= widths.max() < max(factors) + 1e-6


@register_claim(
    r"In (\d+) of (\d+) models the absolute residuals had a linear trend in the prediction, .+"
)
def check_width_trend(p, count, total):
    trends = [run.state.target_spec.width_trend for run in p.runs]
    assert (int(count), int(total)) == (len(trends) - trends.count(None), len(trends))


@register_claim(
    r"The network was (.+) \((\d+) layers of (\d+), dropout (\S+)\)(?:, pretrained for (.+))?"
)
def check_network(p, name, depth, width, dropout, pretraining):
    network, pretrain = p.runs[0].network, p.config["pretrain"]
    if type(network).__name__ == "GCN":
        assert network.convolution == "kipf"
        assert name == "a graph convolutional network with the convolution of Kipf and Welling 2017"
    else:
        assert network.graph_bias
        assert name == "a transformer over regions with a learned graph bias"
    assert (int(depth), int(width), float(dropout)) == (
        network.depth,
        network.width,
        network.dropout,
    )
    assert bool(pretraining) == (p.runs[0].checkpoint.path.parent / "pretrain").exists()
    if pretraining:
        assert pretraining.startswith(f"up to {pretrain['max_epochs']} epochs by predicting the")
        assert pretrain["pretext"] in pretraining


@register_claim(
    r"It was trained on the (.+) with AdamW: learning rate (\S+), (\w+) schedule, weight decay "
    r"(\S+), batch size (\d+)(?:, and mixup with alpha (\S+))?"
)
def check_optimizer(p, loss, rate, schedule, decay, batch_size, mixup):
    assert loss.startswith("mean squared") == p.runs[0].state.target_spec.is_regression
    expected = [p.model["optimizer"][name] for name in ("lr", "schedule", "weight_decay")]
    assert [float(rate), schedule, float(decay)] == expected
    assert (int(batch_size), float(mixup or 0)) == (p.data["batch_size"], p.model["mixup"])


@register_claim(r"Training stopped after (\d+) epochs")
def check_epoch_count(p, count):
    assert (
        int(count) == load_checkpoint(p.runs[0].checkpoint.path.with_name("last.ckpt")).epoch_count
    )


@register_claim(rf"We kept the epoch with the best validation (\w+) \(epoch {RANGE}\)")
def check_best_epoch(p, monitor, epochs):
    assert_range(epochs, [run.checkpoint.epoch_count for run in p.runs])
    # The callback ranks epochs by their loss, after their accuracy if that is monitored.
    assert len(p.runs[0].checkpoint.callback_state["latest"]) == {"loss": 1, "accuracy": 2}[monitor]
