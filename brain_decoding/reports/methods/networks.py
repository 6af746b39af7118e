"""The sentences on a neural network and its training."""

from brain_decoding.config import RunConfig
from brain_decoding.errors import format_count
from brain_decoding.reports.methods.phrases import format_range, join_sentences
from brain_decoding.reports.methods.rivals import RIVAL_DESCRIBERS
from brain_decoding.reports.references import cite, format_citation
from brain_decoding.reports.results import ConditionResult

PRETEXT_DESCRIPTIONS = {
    "connectivity": "predicting the connectivity of sampled region pairs",
    "masked": "predicting a target encoder's latents of masked regions",
    "series": "predicting, from a masked window, a target encoder's latents of the same frames "
    "averaged with those of any synchronous runs of other training subjects",
}


def describe_network(result: ConditionResult) -> str:
    """Describe the architecture, any pretraining, and the supervised training."""
    config = result.config
    model, pretrain = config.model, config.pretrain
    text = f"The network was {_describe_architecture(config)}"
    if pretrain.encoder_from:
        text += ", initialised from another run's encoder"
    if pretrain.is_enabled:
        epochs = format_count(pretrain.max_epochs, "epoch")
        text += f", pretrained for up to {epochs} by {PRETEXT_DESCRIPTIONS[str(pretrain.pretext)]}"
    if is_user_class := model.class_path != "brain_decoding.modules.classifier.Classifier":
        text += f", with the classifier {model.class_path}"
    # A user's classifier need not have these arguments, and its training is then unknown.
    if model.is_solved or not {"optimizer", "mixup", "freeze_encoder"} <= model.init_args.keys():
        return f"{text}."
    return join_sentences(
        f"{text}.", _describe_training(result, is_user_class), _describe_epochs(result)
    )


def _describe_architecture(config: RunConfig) -> str:
    model = config.model
    path, network = model.network_class_path, model.network_args
    if describe_rival := RIVAL_DESCRIBERS.get(path):
        return describe_rival(network)
    text, details = path.rpartition(".")[2], []
    if {"depth", "width", "dropout"} <= network.keys():
        layers = format_count(network["depth"], "layer")
        details.append(f"{layers} of {network['width']}, dropout {network['dropout']}")
    if path == "brain_decoding.networks.transformer.GraphTransformer":
        bias = "with" if network["graph_bias"] else "without"
        text = f"a transformer over regions {bias} a learned graph bias"
        details.append(f"after {format_citation('shoumik2026')}")
    elif path.startswith("brain_decoding.networks.series."):
        scope = model.input_names[-1].removesuffix("_graph") if model.input_names[1:] else "group"
        bias = (
            f"a learned bias from the {scope}'s graph" if network["graph_bias"] else "no graph bias"
        )
        text = (
            "a transformer over regions' time courses, with attention within communities of up to "
            f"{network['community_size']} regions and {bias}"
        )
        text += ", whose regions were permuted" if config.data.features.shuffle_graph else ""
    elif path == "brain_decoding.networks.gcn.GCN":
        name = network["convolution"]
        convolution = (
            f"the convolution of {format_citation('kipf2017')}"
            if name == "kipf"
            else f"the {name} convolution"
        )
        text = f"a graph convolutional network with {convolution}"
        details.append(f"after {format_citation('saeidi2022')}")
    return f"{text} ({'; '.join(details)})" if details else text


def _describe_training(result: ConditionResult, is_user_class: bool) -> str:
    arguments = result.config.model.init_args
    optimizer = arguments["optimizer"]
    settings = (
        f"learning rate {optimizer['lr']:g}, {optimizer['schedule']} schedule, weight decay "
        f"{optimizer['weight_decay']:g}, batch size {result.config.data.batch_size}"
    )
    if arguments["mixup"]:
        settings += f", and mixup {cite('zhang2018mixup')} with alpha {arguments['mixup']:g}"
    loss = (
        " on the mean squared error of the z-scored label"
        if result.is_regression
        else " on the cross-entropy"
    )
    if (smoothing := arguments.get("label_smoothing")) and not result.is_regression:
        loss += f" with label smoothing of {smoothing:g}"
    return (
        f"{'Its readout' if arguments['freeze_encoder'] else 'It'} was trained"
        f"{'' if is_user_class else loss} with AdamW {cite('loshchilov2019')}: {settings}."
    )


def _describe_epochs(result: ConditionResult) -> str:
    config, kept = result.config, format_range(run.training.best_epoch for run in result.runs)
    if all(run.training.validation_loss is None for run in result.runs):
        return f"There was no validation, and we kept the last epoch (epoch {kept})."
    max_epochs, patience = config.trainer["max_epochs"] or -1, config.early_stopping.patience
    limits = [f"after {format_count(max_epochs, 'epoch')}"] if max_epochs > 0 else []
    if (max_steps := config.trainer["max_steps"]) > 0:
        limits.append(f"after {format_count(max_steps, 'step')}")
    if config.trainer["max_time"]:
        limits.append("at a time limit")
    if patience and not 0 < max_epochs <= patience:
        limits.append(f"after {format_count(patience, 'epoch')} without improvement")
    monitor = "loss" if result.is_regression else config.early_stopping.monitor
    return join_sentences(
        f"Training stopped {' or '.join(limits)}." if limits else "",
        f"We kept the epoch with the best validation {monitor} (epoch {kept}).",
    )
