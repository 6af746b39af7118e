"""LightningCLI: from configs and options to a `RunConfig`, and from that to an `Experiment`."""

import json
from copy import copy
from typing import Any, ClassVar

import torch
from lightning.pytorch import seed_everything
from lightning.pytorch.cli import LightningArgumentParser, LightningCLI

# Imported so that configs can name their classes without a module.
import brain_decoding.modules.connectome
import brain_decoding.modules.linear
import brain_decoding.modules.ridge
import brain_decoding.networks.bnt
import brain_decoding.networks.bolt
import brain_decoding.networks.gcn
import brain_decoding.networks.residual_gnn  # noqa: F401
from brain_decoding.checkpoints.checkpoint import DATA_STATE_KEY, Checkpoint
from brain_decoding.config import EarlyStoppingConfig, RunConfig
from brain_decoding.core.samples import SampleSet
from brain_decoding.data.datamodule import BrainDataModule
from brain_decoding.errors import require
from brain_decoding.modules.classifier import Classifier
from brain_decoding.modules.pretrain_config import PretrainConfig
from brain_decoding.parsing.errors import parse_arguments
from brain_decoding.training.experiment import Experiment

TRAINER_DEFAULTS = {
    "devices": 1,
    "deterministic": True,
    "max_epochs": 100,
    "num_sanity_val_steps": 0,
    "enable_model_summary": False,
    "log_every_n_steps": 1,
}
NETWORK_SIZES = {"regions": "regions", "features": "node_features", "classes": "classes"}
"""The network's fields that are linked to attributes of the data module."""


class RunParser(LightningCLI):
    """Parses on construction, and reads no data until `build_experiment`.

    Args:
        args: Options in command-line form; a `--config` is a file or JSON text.
        base: Settings that `args` override.

    Attributes:
        run_config: The result, with `data.split.val` resolved for the model.
    """

    _shared_parser: ClassVar[LightningArgumentParser | None] = None
    _last_parser: ClassVar["RunParser | None"] = None

    def __init__(self, args: list[str], base: RunConfig | None = None) -> None:
        super().__init__(
            Classifier,
            BrainDataModule,
            subclass_mode_model=True,
            save_config_callback=None,
            trainer_defaults=TRAINER_DEFAULTS,
            seed_everything_default=0,
            parser_kwargs={
                "prog": "brain-decoding fit",
                "usage": "brain-decoding fit --config CONFIG [--ckpt_path PATH] [options]",
                "description": "Options override configs, and later configs override earlier ones. "
                "--ckpt_path resumes a checkpoint, a run directory or, as `last`, this name's "
                "newest run.",
                "exit_on_error": False,
                "allow_abbrev": False,
                "dump_header": None,
            },
            args=[f"--config={json.dumps(base.to_dict())}", *args] if base else args,
            run=False,
            auto_configure_optimizers=False,
            load_from_checkpoint_support=False,
        )

    @classmethod
    def from_run_config(cls, config: RunConfig) -> "RunParser":
        """Return the parser of an earlier `run_config`, such as a fold's.

        Parsing takes as long as a small run. It is repeated only if the model or the trainer
        differs, as `build_experiment` takes all else from `run_config`.
        """
        last = RunParser._last_parser
        if not last or (last.run_config.model, last.run_config.trainer) != (
            config.model,
            config.trainer,
        ):
            last = RunParser._last_parser = cls([], config)
        parser = copy(last)
        parser.run_config = config
        return parser

    def setup_parser(self, *args: Any, **options: Any) -> None:
        """Build the parser once: that is slow, and studies and searches parse hundreds of times."""
        if RunParser._shared_parser is None:
            super().setup_parser(*args, **options)
            RunParser._shared_parser = self.parser
        self.parser = RunParser._shared_parser

    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        parser.add_argument("--name", type=str | None, help="The run's name; the config's stem.")
        parser.add_class_arguments(PretrainConfig, "pretrain")
        parser.add_class_arguments(EarlyStoppingConfig, "early_stopping")
        for field, attribute in NETWORK_SIZES.items():
            target = f"model.init_args.network.init_args.{field}"
            parser.link_arguments(f"data.{attribute}", target, apply_on="instantiate")

    def parse_arguments(self, parser: LightningArgumentParser, args: Any) -> None:
        self.config = parse_arguments(parser, args, "fit --help")
        if isinstance(given := self.config.trainer.callbacks, list):  # `+=` again, on resuming
            self.config.trainer.callbacks = [c for i, c in enumerate(given) if c not in given[:i]]
        seed = self.config.seed_everything
        require(0 <= seed < 2**32, f"--seed_everything is {seed}. Use 0 to {2**32 - 1}.")
        if isinstance(seed, bool):  # a run cannot resume without a recorded seed
            self.config.seed_everything = torch.seed() % 2**32
        # Parsing has validated the values. Validating again, and YAML, take six times as long.
        text = parser.dump(self.config, format="json", skip_unset=False, skip_validation=True)
        config = RunConfig.from_dict(json.loads(text))
        if (split := config.data.split).val is None:
            config = config.override({"data.split.val": split.validation_fraction})
            config = config.without_unused_validation() if split.is_final else config
        self.run_config = config

    def instantiate_classes(self) -> None:
        """Deferred to `build_experiment`."""

    def build_experiment(
        self, samples: SampleSet | None = None, checkpoint: Checkpoint | None = None
    ) -> Experiment:
        """Seed, prepare the data, and create the untrained model.

        Args:
            samples: Used in place of `data.source`, if given.
            checkpoint: When resuming, supplies the split and the fitted features.
        """
        config = self.run_config

        def create_datamodule(*_: Any, **__: Any) -> BrainDataModule:
            datamodule = BrainDataModule.from_config(config.data, samples)
            datamodule.input_names = config.model.input_names
            if checkpoint:
                datamodule.load_state_dict(checkpoint.contents[DATA_STATE_KEY])
            return datamodule

        seed_everything(config.seed_everything, workers=True, verbose=False)
        instantiators: Any = [(create_datamodule, BrainDataModule, True)]
        objects = self.parser.instantiate(self.config.clone(), instantiators=instantiators)
        return Experiment(config, objects["data"], objects["model"], dict(objects["trainer"]))
