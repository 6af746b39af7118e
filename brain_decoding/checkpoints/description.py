"""A run's description: complete in run.json, and without paths or subject ids in checkpoints."""

from dataclasses import dataclass, field, replace
from typing import Any, Self

from brain_decoding import __version__
from brain_decoding.config import RunConfig
from brain_decoding.readers.sources import SourceConfig
from brain_decoding.storage.settings import compute_entry_digest

FORMAT_VERSION = 2
"""The version of checkpoints and run directories. Changing either needs a migration."""
REDACTED = "private"
RESUPPLIABLE_PREFIXES = ("data.source", "data.read.", "trainer.")
"""The redacted keys that a user may give again. The others are not needed, nor verifiable."""


@dataclass(frozen=True)
class RunDescription:
    """A run's identity and settings.

    Attributes:
        run_id: A hash that links a checkpoint to its run.json.
        config: The settings.
        source_name: The training data, as the user named them.
        config_digests: A hash of each entry of the config files that the run began with. Passing
            such a file again must not undo the options that overrode it.
        source_digest: A hash of the absolute `data.source`, which recognises it after redaction.
        redacted_keys: The config keys whose values were removed, and could not be restored.
    """

    run_id: str
    config: RunConfig
    source_name: str
    config_digests: list[str]
    source_digest: str
    redacted_keys: list[str] = field(default_factory=list)

    def is_own_source(self, source: str) -> bool:
        """Return whether `source` names the run's training data."""
        return compute_source_digest(SourceConfig(source).absolute_source) == self.source_digest

    def has_config_entry(self, key: str, value: Any) -> bool:
        """Return whether the run began with this config file entry, and still has its value."""
        # A file can supply a redacted path or class again. "simulated" is every shipped config's
        # placeholder for the source.
        is_resupplied = key.startswith(RESUPPLIABLE_PREFIXES) and value != "simulated"
        if is_resupplied and any(f"{key}.".startswith(f"{name}.") for name in self.redacted_keys):
            return False
        return compute_entry_digest(key, value) in self.config_digests

    def redact(self) -> Self:
        """Return a copy without the settings that can hold a path or a subject id."""
        data, trainer = self.config.data, self.config.trainer
        changes: dict[str, Any] = {
            f"data.read.{option}": True if option == "events" else None
            for option in data.read.path_options
        }
        if data.source and not data.is_built_in:
            changes["data.source"] = ""
        for option in ("subjects", "within_value"):
            if getattr(data.split, option) is not None:
                changes[f"data.split.{option}"] = None
        if data.split.fold is not None and not isinstance(data.split.folds, int):
            changes["data.split.fold"] = REDACTED  # a column's value, which may be a subject id
        for option in ("encoder_from", "encoder_regions", "regions"):
            if getattr(self.config.pretrain, option):
                changes[f"pretrain.{option}"] = REDACTED
        for key in ("logger", "callbacks", "plugins", "profiler", "strategy"):
            if isinstance(trainer.get(key), dict | list):  # a class, whose arguments may be paths
                changes[f"trainer.{key}"] = "auto" if key == "strategy" else None
        return replace(
            self,
            config=self.config.override(changes),
            source_name=f"{REDACTED} data" if "data.source" in changes else self.source_name,
            redacted_keys=sorted({*self.redacted_keys, *changes}),
        )

    def restore(self, full: "RunDescription") -> Self:
        """Return a copy with the redacted settings taken from the run's `full` description."""
        values, changes = full.config.to_dict(), {}
        for key in self.redacted_keys:
            changes[key] = values
            for part in key.split("."):
                changes[key] = changes[key][part]
        config, remaining = self.config.override(changes), full.redacted_keys
        return replace(self, config=config, source_name=full.source_name, redacted_keys=remaining)

    def to_dict(self) -> dict[str, Any]:
        """Return plain values, with the format and the package version."""
        versions = {"format": FORMAT_VERSION, "version": __version__}
        fields = {name: value for name, value in vars(self).items() if name != "config"}
        return versions | fields | {"settings": self.config.to_dict()}

    @classmethod
    def from_dict(cls, saved: dict[str, Any]) -> Self:
        """Invert `to_dict`."""
        names = "run_id", "source_name", "config_digests", "source_digest", "redacted_keys"
        return cls(config=RunConfig.from_dict(saved["settings"]), **{n: saved[n] for n in names})


def compute_source_digest(absolute_source: str) -> str:
    """Return the `source_digest` of a run on this source."""
    return compute_entry_digest("absolute source", absolute_source)
