"""What `BrainClassifier` and `BrainRegressor` share: training, reading samples, checkpoints."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from numbers import Real
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd
import torch
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.utils.validation import check_is_fitted

from brain_decoding.api.covariates import split_covariates
from brain_decoding.api.inputs import (
    ESTIMATOR_NAMES,
    infer_kind,
    is_manifest,
    prepare_container,
    read_new_samples,
    read_training_samples,
)
from brain_decoding.api.isolation import isolate_global_state
from brain_decoding.checkpoints.checkpoint import Checkpoint, load_checkpoint
from brain_decoding.checkpoints.run_directory import find_checkpoint
from brain_decoding.config import RunConfig
from brain_decoding.core.provenance import Kind
from brain_decoding.core.samples import SampleSet
from brain_decoding.core.targets import TargetSpec, TargetType
from brain_decoding.data.state import DataState
from brain_decoding.errors import InputError, format_parameters, require
from brain_decoding.inference.predictor import InferenceConfig, Predictor
from brain_decoding.inference.scoring import (
    warn_of_novel_samples,
    warn_of_short_samples,
    warn_of_unseen_categories,
)
from brain_decoding.inference.tracing import compute_trace, require_traceable
from brain_decoding.readers.in_memory import Arrays
from brain_decoding.readers.options import ReadOptions, split_option_list
from brain_decoding.readers.sources import SourceConfig
from brain_decoding.storage.settings import flatten_config

CONFIG_SECTIONS = ("data", "model", "trainer", "pretrain", "early_stopping", "seed_everything")
MACHINE_SPECIFIC_KEYS = ("accelerator", "precision", "logger", "enable_progress_bar")
PARAMETER_NAMES = {
    "data.read.repetition_time": "`repetition_time`",
    "data.read.layout": "the layout",  # arrays have no such option
}
type Config = str | Path | dict[str, Any]


class EstimatorInputError(InputError, ValueError):
    """An `InputError` that is also what scikit-learn expects for invalid input."""


@contextmanager
def _guard_call() -> Iterator[Path]:
    """Isolate global state, and use the estimator's parameter names in an `InputError`."""
    try:
        with isolate_global_state() as temporary_directory:
            yield temporary_directory
    except InputError as error:
        message = format_parameters(str(error), lambda key: PARAMETER_NAMES.get(key, f"`{key}`"))
        raise EstimatorInputError(message).with_traceback(error.__traceback__) from error.__cause__


class BaseBrainEstimator(TransformerMixin, BaseEstimator):
    """Any config as a scikit-learn estimator, with the code of the `fit` and `predict` commands.

    Series are a list of (frames, regions) arrays or DataFrames, which may differ in length, or one
    (samples, frames, regions) array. Activation is one (samples, features) array or DataFrame. A
    DataFrame with a `path` column is a manifest. The covariates of `data.adjust_for` are columns of
    a DataFrame, beside its features, its `path` or one column of arrays. No call leaves a file or
    changes a global setting.

    Args:
        config: A shipped config's name, a YAML file or its contents; or a list of those, in which
            later ones override earlier ones.
        settings: Command-line options without their dashes, such as `{"data.window": 60}`. In
            `set_params` and searches, that one is `data__window`.
        repetition_time: Seconds per frame of `X`, which is resampled if the model's differs.
        random_state: The training seed. None uses the config's, so fits are reproducible.

    Attributes:
        n_features_in_: The number of regions or voxels.
        checkpoint_: The fitted model as a dictionary, as `save` writes it.
    """

    _target_type: ClassVar[TargetType]
    # With metadata routing enabled, searches and cross-validation pass `groups` by default.
    __metadata_request__fit: ClassVar[dict[str, bool]] = {"groups": True}
    # As configured in `fit`. A loaded run's repetition time applies only to its own files.
    _read_options: ReadOptions = ReadOptions()

    def __init__(
        self,
        config: Config | Sequence[Config] = "recommended",
        settings: Mapping[str, Any] | None = None,
        *,
        repetition_time: float | None = None,
        random_state: int | None = None,
    ) -> None:
        self.config = config
        self.settings = settings
        self.repetition_time = repetition_time
        self.random_state = random_state

    def fit(self, X: Arrays, y: ArrayLike, groups: ArrayLike | None = None) -> Self:
        """Train on all samples. Tuning and validation hold out whole groups.

        Args:
            X: The samples.
            y: Their classes or measurements, (samples,).
            groups: Their subjects, (samples,). If None, a manifest's, or else clusters.
        """
        settings, target_type = self._get_settings(), self._target_type
        if self.random_state is not None:
            require(
                isinstance(self.random_state, int | np.integer),
                f"random_state is {self.random_state!r}. Use an integer, or None.",
            )
            settings["seed_everything"] = self.random_state
        configs = self.config if isinstance(self.config, list | tuple) else [self.config]
        with _guard_call() as temporary_directory:
            from brain_decoding.api import fitting

            given_type = flatten_config(settings).get("data.target_type", "auto")
            require(
                given_type in ("auto", target_type),
                f"settings: data.target_type is {given_type}, but {type(self).__name__} always "
                f"does {target_type}. Omit it, or use {_get_other_name(target_type)}.",
            )
            settings.pop("data.target_type", None)  # so that it follows, and overrides, a section
            X, settings["data.target_type"] = prepare_container(X), target_type
            parser = fitting.parse_settings(configs, settings, is_manifest(X))
            X, covariates = split_covariates(
                X, split_option_list(parser.run_config.data.adjust_for)
            )
            if (kind := infer_kind(X, parser.run_config.data.kind)) != parser.run_config.data.kind:
                parser = fitting.parse_settings(configs, settings | {"data.kind": kind}, False)
            read_options = parser.run_config.data.read
            source = self._create_source(kind, read_options)
            samples, labels = read_training_samples(X, y, groups, source, temporary_directory)
            samples = samples.with_columns(**covariates)
            contents = fitting.train_model(parser, samples, temporary_directory).contents
        self.n_features_in_, self._read_options = samples.space.size, read_options
        self.checkpoint_ = contents
        self._record_labels(labels)
        return self

    def transform(self, X: Arrays) -> np.ndarray:
        """Return the last layer's input, averaged over each sample's windows, (samples, size)."""
        with _guard_call() as directory:
            predictor = self._create_predictor()
            return predictor.compute_embeddings(self._read_samples(predictor, X, directory))

    def fit_transform(self, X: Arrays, y: ArrayLike, groups: ArrayLike | None = None) -> np.ndarray:
        """Call `fit`, and return the embeddings of `X`, (samples, size)."""
        with _guard_call():
            arrays = prepare_container(X)
        return self.fit(arrays, y, groups).transform(arrays)

    def get_feature_names_out(self, input_features: ArrayLike | None = None) -> np.ndarray:
        """Return the names of `transform`'s columns, (size,). `input_features` is ignored."""
        with _guard_call():
            size = self._create_predictor().compute_embedding_size()
        return np.array([f"embedding_{index}" for index in range(size)], object)

    def trace(
        self,
        scan: ArrayLike | pd.DataFrame,
        step: int | None = None,
        covariates: Mapping[str, Any] | None = None,
    ) -> pd.DataFrame:
        """Predict each sliding window of one run.

        Args:
            scan: The run, (frames, regions).
            step: The stride in frames; None is a tenth of the window.
            covariates: The run's value of each column of `data.adjust_for`.

        Returns:
            One row per window: `window_start`, `window_stop`, `seconds` if the repetition time is
            given, `predicted`, and `p_<class>` or else `predicted_low` and `predicted_high`.
        """
        with _guard_call() as directory:
            require_traceable(predictor := self._create_predictor(), step)
            X: Any = [scan]
            if adjustment := predictor.state.covariates:
                example = dict.fromkeys(adjustment.names, "...")
                require(
                    covariates is not None, f"The model is adjusted. Pass covariates={example}."
                )
                X = pd.DataFrame([covariates]).assign(scan=pd.Series(X, dtype=object))
            samples = self._read_samples(predictor, X, directory, single_name="scan")
            table = compute_trace(predictor, samples, step).reset_index(drop=True)
        return table.assign(predicted=self._decode_labels(table["predicted"]))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a checkpoint for `load` and `--ckpt_path`, without file paths or subject ids.

        Args:
            path: The file, which is replaced if it exists.
        """
        checkpoint, path = self._get_checkpoint(), Path(path).expanduser()
        require(not path.is_dir(), f"{path} is a directory. Name a file, such as model.ckpt in it.")
        checkpoint.save(path)

    @classmethod
    def load(cls, path: str | os.PathLike[str], *, repetition_time: float | None = None) -> Self:
        """Return the fitted estimator of a checkpoint, whose loading cannot run code.

        Its `config` holds the run's settings, so that a clone trains with them. Without the run's
        run.json, they lack any Trainer callbacks and plugins, and `pretrain.encoder_from` must be
        set again.

        Args:
            path: A checkpoint, or a run directory such as `checkpoints/recommended`.
            repetition_time: Seconds per frame of the arrays that it will be given.
        """
        with _guard_call():
            checkpoint = load_checkpoint(find_checkpoint(Path(path).expanduser(), "best.ckpt"))
            state, description = Predictor.from_checkpoint(checkpoint).state, checkpoint.description
            is_regression = state.target_spec.is_regression
            require(
                is_regression == (cls._target_type == "regression"),
                f"{path} predicts {'a measurement' if is_regression else 'classes'}. Load it with "
                f"{_get_other_name(cls._target_type)}.load.",
            )
        model = cls(
            _get_portable_config(description.config, state), repetition_time=repetition_time
        )
        model.checkpoint_ = checkpoint.without_user_callbacks().get_redacted_contents()
        model.n_features_in_ = state.space.size
        model._read_options = state.get_read_options(description.config.data.read)
        model._restore_labels(state.target_spec)
        return model

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """Return the parameters and, with `deep`, each of `settings` as `set_params` names it."""
        settings = self.settings if deep and isinstance(self.settings, Mapping) else {}
        options = {str(key).replace(".", "__"): value for key, value in settings.items()}
        return options | super().get_params(deep=False)

    def set_params(self, **params: Any) -> Self:
        """Set parameters and config options. `data__window=60` is stored in `settings`."""
        dotted = {key.replace("__", "."): value for key, value in params.items()}
        options = {key: dotted[key] for key in dotted if key.split(".")[0] in CONFIG_SECTIONS}
        super().set_params(**{key: dotted[key] for key in dotted.keys() - options.keys()})
        if options:  # appended, so that they override a whole section that was set earlier
            others = {k: value for k, value in self._get_settings().items() if k not in options}
            self.settings = others | options
        return self

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.three_d_array = True
        tags.transformer_tags.preserves_dtype = []
        return tags

    def _record_labels(self, labels: np.ndarray) -> None:
        """Store what the text labels in `checkpoint_` lack of the validated `y`, (samples,)."""

    def _restore_labels(self, target_spec: TargetSpec) -> None:
        """Set the attributes of `_record_labels` from a loaded `checkpoint_`."""

    def _decode_labels(self, predicted: pd.Series) -> np.ndarray:
        """Convert the `predicted` column of a command's table to the dtype of `y`."""
        return predicted.to_numpy()

    def _get_settings(self) -> dict[str, Any]:
        """Return a copy of `settings` with dotted keys."""
        require(
            self.settings is None or isinstance(self.settings, Mapping),
            f'settings is {self.settings!r}. Use a dict such as {{"data.window": 60}}.',
        )
        items = (self.settings or {}).items()
        return {str(key).lstrip("-").replace("__", "."): value for key, value in items}

    def _create_source(self, kind: Kind, options: ReadOptions) -> SourceConfig:
        options = replace(options, label=None)  # `y` replaces a manifest's label column
        if self.repetition_time is not None:
            require(
                isinstance(self.repetition_time, Real),
                f"repetition_time is {self.repetition_time!r}. Use seconds, such as 0.72, or None.",
            )
            options = replace(options, repetition_time=float(self.repetition_time))
        return SourceConfig("", kind, options, target_type=self._target_type)

    def _get_checkpoint(self) -> Checkpoint:
        check_is_fitted(self)
        return Checkpoint.from_contents(self.checkpoint_, Path("the model"))

    def _create_predictor(self) -> Predictor:
        checkpoint, settings = self._get_checkpoint(), flatten_config(self._get_settings())
        batch_size = settings.get("data.batch_size", checkpoint.description.config.data.batch_size)
        config = InferenceConfig(int(batch_size), settings.get("trainer.accelerator", "auto"))
        return Predictor.from_checkpoint(checkpoint, config)

    def _predict_logits(self, X: Arrays) -> tuple[torch.Tensor, TargetSpec]:
        """Return the network's float64 outputs (samples, outputs), and their meaning."""
        with _guard_call() as directory:
            predictor = self._create_predictor()
            samples = self._read_samples(predictor, X, directory)
            logits = predictor.predict_logits(samples, np.arange(len(samples))).double()
        return logits, predictor.state.target_spec

    def _read_samples(
        self, predictor: Predictor, X: Arrays, directory: Path, single_name: str | None = None
    ) -> SampleSet:
        """Return `X` denoised and aligned as the training data were."""
        state, configured = predictor.state, self._read_options
        settings = flatten_config(self._get_settings())
        seconds = settings.get("data.read.repetition_time", configured.repetition_time)
        options = replace(
            state.get_read_options(configured),
            repetition_time=None if seconds is None else float(seconds),
            region_names=configured.region_names,
        )
        options = replace(options, events=configured.events or options.events)
        source = self._create_source(state.pipeline.kind, options)
        names = state.covariates.names if state.covariates else []
        X, covariates = split_covariates(prepare_container(X), names)
        samples = read_new_samples(X, source, state.space, directory, single_name)
        samples = predictor.align(samples.with_columns(**covariates))
        warn_of_short_samples(predictor, samples.lengths)
        for warn_of_samples in (warn_of_novel_samples, warn_of_unseen_categories):
            warn_of_samples(predictor, samples, np.arange(len(samples)))
        return samples


def _get_other_name(target_type: TargetType) -> str:
    """Return the name of the estimator that is not for `target_type`."""
    return next(name for key, name in ESTIMATOR_NAMES.items() if key != target_type)


def _get_portable_config(config: RunConfig, state: DataState) -> dict[str, Any]:
    """Return a run's settings without those that are specific to its machine or its files."""
    trainer = {k: value for k, value in config.trainer.items() if k not in MACHINE_SPECIFIC_KEYS}
    data = replace(config.data, read=state.get_read_options(config.data.read))
    return replace(config, trainer=trainer, data=data).to_dict()
