"""Refuse, before a run directory exists, the settings that would fail later or be ignored."""

from brain_decoding.errors import require
from brain_decoding.modules.connectome import ConnectomeRegressor
from brain_decoding.modules.pretext_tasks import PRETEXT_TASKS
from brain_decoding.modules.ridge import RidgeClassifier
from brain_decoding.networks.linear import LinearNetwork
from brain_decoding.training.experiment import Experiment


def check_experiment_config(experiment: Experiment) -> None:
    """Raise `InputError` if the sections of the experiment's config contradict each other."""
    config, network = experiment.config, experiment.model.network
    pretrain, trainer, features = config.pretrain, config.trainer, config.data.features
    require(
        hasattr(network, "encoder") or not pretrain.has_pretrained_encoder,
        f"`pretrain` needs a GraphTransformer or SeriesTransformer, not {type(network).__name__}. "
        "Omit it.",
    )
    if pretrain.is_enabled:
        suitable = [
            key for key, task in PRETEXT_TASKS.items() if isinstance(network, task.network_class)
        ]
        require(
            pretrain.pretext in suitable,
            f"`pretrain.pretext` {pretrain.pretext} cannot pretrain {type(network).__name__}. Use "
            f"{' or '.join([*suitable, 'null'])}.",
        )
    if pretrain.is_enabled and pretrain.pretext == "masked":
        require(
            experiment.datamodule.state.pipeline.config.is_maskable,
            "`pretrain.pretext` masked cannot mask a region in these `data.features`. Use rows "
            "of pearson or fisher_z, with all or threshold edges and no embedding.",
        )
    if pretrain.is_enabled and pretrain.pretext != "connectivity":
        require(
            config.data.batch_size > 1,
            f"`pretrain.pretext` {pretrain.pretext} needs `data.batch_size` above 1.",
        )
    require(
        pretrain.has_pretrained_encoder or not experiment.model.freeze_encoder,
        "`model.freeze_encoder` would probe a random encoder. Set `pretrain.pretext` or "
        "`pretrain.encoder_from`.",
    )
    require(
        ("nodes" in network.input_names and not isinstance(network, LinearNetwork))
        or not (features.has_descriptors or features.spectrum),
        f"{type(network).__name__} uses no node features. Omit `data.features.statistics`, "
        "embedding and spectrum.",
    )
    require(
        not config.data.refit or isinstance(experiment.model, RidgeClassifier),
        f"`data.refit`: {type(experiment.model).__name__} gives no out-of-fold scores for the "
        "validation samples. Set it to false or, to train on them, `data.split.val` to 0.",
    )
    require(
        experiment.model.is_regression or not isinstance(experiment.model, ConnectomeRegressor),
        f"{experiment.datamodule.samples.source} has classes, and connectome-based predictive "
        "modelling needs a measurement. Select one with `data.read.label`, or use linear.",
    )
    model_class = type(experiment.model)
    methods = (getattr(model_class, name, None) for name in ("prepared_loss", "solve"))
    is_custom = any(m and not m.__module__.startswith("brain_decoding.") for m in methods)
    require(
        not (is_custom and experiment.model.is_regression) or model_class.supports_regression,
        f"The label is a measurement, and {model_class.__name__} has its own loss or solver. If "
        "that handles one output, set its attribute supports_regression; for classes, set "
        "`data.target_type` to classification.",
    )
    require(
        not (config.data.adjust_for and isinstance(network, LinearNetwork))
        or features.edges.is_dense,
        "`data.adjust_for` cannot adjust selected edges, which are all that this model reads. Omit "
        "the options of `data.features.edges`.",
    )
    require(
        trainer["default_root_dir"] is None,
        "`trainer.default_root_dir`: runs are written under the working directory. Change to the "
        "directory that they should be in.",
    )
    require(
        trainer["check_val_every_n_epoch"] != 0 and trainer["val_check_interval"] in (None, 1.0),
        "Validation runs at the end of epochs, where runs resume. Use `data.epoch_size` or "
        "`trainer.check_val_every_n_epoch` of 1 or more, not `trainer.val_check_interval`.",
    )
    for option in ("max_epochs", "max_steps", "limit_train_batches", "accumulate_grad_batches"):
        require(
            trainer[option] != 0, f"`trainer.{option}` is 0, so nothing would train. Increase it."
        )
    require(
        trainer["enable_checkpointing"] is not False and not trainer["barebones"],
        "A run tests its best checkpoint, so it must write one. Omit "
        "`trainer.enable_checkpointing` and `trainer.barebones`.",
    )
