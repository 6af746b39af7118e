"""The dimensions of `study.space`, and Optuna's sampler over them."""

import math
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Self

from brain_decoding.config import RunConfig
from brain_decoding.errors import InputError, require
from brain_decoding.parsing.run_parser import RunParser
from brain_decoding.studies.config import format_option_value
from brain_decoding.studies.runner import SOURCE_KEYS

if TYPE_CHECKING:
    from optuna.distributions import BaseDistribution

FIXED_OPTIONS = {
    **{f"data.{key}": "the data source" for key in (*SOURCE_KEYS, "control")},
    "data.split": "the split",
    "data.window": "which samples are long enough to be evaluated",
    "data.allow_confounds": "the confound corrections",
    "data.adjust_for": "the confound corrections",
    "data.features.length_blind": "the confound corrections",
    "model.class_path": "whether there is a validation set",
    "config": "any setting, including the data and the split",
    "seed_everything": "only the seed",
    "name": "only the run's name",
}
"""What each option that cannot be searched would change."""
PROBE_COUNT = 20
"""Random points of which one must parse, for a space to be valid."""
SIGNIFICANT_DIGITS = 6
CLASS_SUFFIX = ".class_path"

Settings = dict[str, str]
"""A point of a space: each option's value, as on the command line."""


@dataclass(frozen=True)
class Choices:
    """A categorical dimension. Optuna draws an index, as it accepts no lists or mappings."""

    values: list[Any]

    def create_distribution(self) -> "BaseDistribution":
        from optuna.distributions import CategoricalDistribution

        return CategoricalDistribution(range(len(self.values)))

    def get_value(self, drawn: Any) -> Any:
        return self.values[drawn]


@dataclass(frozen=True)
class Range:
    """A numeric dimension that includes both bounds."""

    low: float
    high: float
    log: bool = False
    step: float | None = None
    is_integer: bool = False

    @classmethod
    def parse(cls, option: str, entry: Any) -> Self:
        """Validate the `entry` of `option` in `study.space`."""
        prefix = f"--study.space: {option} is {format_option_value(entry)}."
        require(
            isinstance(entry, dict)
            and {"low", "high"} <= entry.keys() <= {"low", "high", "log", "step"}
            and isinstance(entry.get("log", False), bool),
            f"{prefix} Use a list of choices, or a range: {{low: 1, high: 8}}, optionally with "
            "log: true or a step.",
        )
        numbers = {key: _parse_number(value) for key, value in entry.items() if key != "log"}
        require(all(map(math.isfinite, numbers.values())), f"{prefix} Use finite numbers.")
        low, high, step = numbers["low"], numbers["high"], numbers.get("step")
        require(low < high, f"{prefix} Use a low below high.")
        log = entry.get("log", False)
        require(
            not log or (low > 0 and step is None),
            f"{prefix} With log, use a low above 0 and no step.",
        )
        require(
            step is None or (step > 0 and math.isclose(n := (high - low) / step, round(n))),
            f"{prefix} Use a step above 0 that divides high minus low.",
        )
        return cls(low, high, log, step, all(number.is_integer() for number in numbers.values()))

    def create_distribution(self) -> "BaseDistribution":
        from optuna.distributions import FloatDistribution, IntDistribution

        if self.is_integer:
            return IntDistribution(int(self.low), int(self.high), self.log, int(self.step or 1))
        return FloatDistribution(self.low, self.high, self.log, self.step)

    def get_value(self, drawn: Any) -> Any:
        if self.is_integer:
            return int(drawn)
        return min(max(float(f"{drawn:.{SIGNIFICANT_DIGITS}g}"), self.low), self.high)


class Sampler:
    """A TPE sampler with a history of its own, in memory.

    Its suggestions depend only on its arguments and the reported costs, so a search resumes by
    reporting the stored costs again.

    Args:
        dimensions: By option.
        seed: The sampler's seed.
        random_count: Number of initial suggestions that ignore the costs.
    """

    def __init__(
        self, dimensions: dict[str, Choices | Range], seed: int, random_count: int
    ) -> None:
        import optuna

        optuna.logging.set_verbosity(optuna.logging.WARNING)
        sampler = optuna.samplers.TPESampler(seed=seed, n_startup_trials=random_count)
        self._study, self._dimensions = optuna.create_study(sampler=sampler), dimensions

    def suggest_settings(self) -> Settings:
        """Return the next trial's settings."""
        dimensions = self._dimensions.items()
        self._trial = self._study.ask({k: d.create_distribution() for k, d in dimensions})
        return {k: format_option_value(d.get_value(self._trial.params[k])) for k, d in dimensions}

    def report_cost(self, cost: float) -> None:
        """Record the cost of the last suggestion. Lower is better, and a failure's is infinite."""
        self._study.tell(self._trial, cost)


class SearchSpace:
    """`study.space`, as changes to one config.

    Args:
        dimensions: The result of `parse_dimensions`.
        base: The settings that are not searched.
    """

    def __init__(self, dimensions: dict[str, Choices | Range], base: RunConfig) -> None:
        self.dimensions, self._base = dict(dimensions), base
        self._configs: dict[tuple[str, ...], RunConfig] = {}
        values = self._find_valid_config().flatten()
        for option, dimension in self.dimensions.items():
            # Bounds such as 0 and 1 do not make an option an integer.
            if isinstance(dimension, Range) and type(values.get(normalize_option(option))) is float:
                self.dimensions[option] = replace(dimension, is_integer=False)

    def parse_settings(self, settings: Settings) -> RunConfig:
        """Return the base config with `settings`; raise `InputError` if they are invalid."""
        args = tuple(f"--{option}={value}" for option, value in settings.items())
        if args not in self._configs:  # the searches of all folds begin with the same settings
            self._configs[args] = RunParser(list(args), self._base).run_config
        return self._configs[args]

    def _find_valid_config(self) -> RunConfig:
        """Refuse a misspelt option or a value of the wrong type before any training."""
        sampler = Sampler(self.dimensions, 0, PROBE_COUNT)
        for _ in range(PROBE_COUNT - 1):
            with suppress(InputError):
                return self.parse_settings(sampler.suggest_settings())
        try:
            return self.parse_settings(sampler.suggest_settings())
        except InputError as error:
            raise InputError(f"--study.space gives no valid settings: {error}") from error


def parse_dimensions(entries: dict[str, Any]) -> dict[str, Choices | Range]:
    """Validate `study.space`, and return its dimensions by option."""
    dimensions: dict[str, Choices | Range] = {}
    entries = _flatten_entries(entries)
    # Sorted, so that a class precedes its arguments and the file's order has no effect.
    for option in sorted(entries, key=lambda key: normalize_option(key).removesuffix(CLASS_SUFFIX)):
        _require_searchable(option)
        is_list = isinstance(entry := entries[option], list) and entry
        dimensions[option] = Choices(entry) if is_list else Range.parse(option, entry)
    return dimensions


def normalize_option(option: str) -> str:
    """Return one spelling of a dotted option: that of `RunConfig.flatten`."""
    return option.replace(".init_args", "").removesuffix("+")


def _flatten_entries(entries: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """Join nested options with dots. --study.space.model.mixup, for one, arrives nested."""
    flat: dict[str, Any] = {}
    for key, entry in entries.items():
        is_section = isinstance(entry, dict) and entry and not {"low", "high"} & entry.keys()
        flat |= _flatten_entries(entry, f"{prefix}{key}.") if is_section else {prefix + key: entry}
    return flat


def _require_searchable(option: str) -> None:
    key = f"{normalize_option(option)}."
    for fixed, effect in FIXED_OPTIONS.items():
        require(
            not key.startswith(f"{fixed}.") and not f"{fixed}.".startswith(key),
            f"--study.space cannot search {option}, which can change {effect}. Remove it, or "
            "compare its values with --study.grid or --study.variants.",
        )


def _parse_number(value: Any) -> float:
    """Return NaN unless `value` is a number. YAML reads 1e-4 as text."""
    with suppress(TypeError, ValueError):
        return float(value)
    return math.nan
