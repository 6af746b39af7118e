"""Nested settings by their dotted names, in which `init_args` is omitted."""

import hashlib
import json
from collections.abc import Callable, Iterable, Mapping
from typing import Any


def flatten_config(values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Return each value that is not a mapping, by its dotted name."""
    flat: dict[str, Any] = {}
    for key, value in values.items():
        if isinstance(value, dict):
            flat |= flatten_config(value, _extend_prefix(prefix, key))
        else:
            flat[f"{prefix}{key}"] = value
    return flat


def filter_config(
    values: Mapping[str, Any], predicate: Callable[[str, Any], bool], prefix: str = ""
) -> dict[str, Any]:
    """Return the nested settings for whose dotted name and value `predicate` is true."""
    selected = {}
    for key, value in values.items():
        if isinstance(value, dict) and value:
            if section := filter_config(value, predicate, _extend_prefix(prefix, key)):
                selected[key] = section
        elif predicate(f"{prefix}{key}", value):
            selected[key] = value
    return selected


def compute_config_digests(config_files: Iterable[Mapping[str, Any]]) -> list[str]:
    """Hash every entry of these config files' contents."""
    entries = (entry for contents in config_files for entry in flatten_config(contents).items())
    return sorted({compute_entry_digest(*entry) for entry in entries})


def compute_entry_digest(key: str, value: Any) -> str:
    """Hash one setting by its dotted name."""
    return hashlib.sha256(json.dumps([key, value], sort_keys=True).encode()).hexdigest()[:16]


def _extend_prefix(prefix: str, key: str) -> str:
    return prefix if key == "init_args" else f"{prefix}{key}."
