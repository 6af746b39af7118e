"""Read back JSON files that this package wrote. A damaged file raises one `InputError`."""

import json
from dataclasses import is_dataclass
from pathlib import Path
from typing import Any, get_type_hints

from brain_decoding.errors import convert_parse_errors


def read_json(path: Path, schema: dict[str, Any], description: str, remedy: str) -> dict[str, Any]:
    """Load `path` and validate it against `schema`; `description` says what it should be."""
    with convert_parse_errors(path, description, remedy):
        contents = json.loads(path.read_bytes())
        validate_schema(contents, schema)
    return contents


def validate_schema(value: Any, schema: Any, name: str = "the top level") -> None:
    """Raise `ValueError` unless `value` matches `schema`.

    Args:
        value: The decoded JSON.
        schema: A type, `[item_schema]` for a list, or a dict of the required keys' schemas.
        name: What to call `value` in the message.
    """
    expected_type = type(schema) if isinstance(schema, dict | list) else schema
    if not isinstance(value, expected_type):
        raise ValueError(f"{name} has the type {type(value).__name__}")
    if isinstance(schema, list):
        for item in value:
            validate_schema(item, schema[0], f"an item of {name}")
    elif isinstance(schema, dict):
        for key, item_schema in schema.items():
            if key not in value:
                raise ValueError(f"the key '{key}' is missing")
            validate_schema(value[key], item_schema, f"'{key}'")


def load_dataclass[T](dataclass_type: type[T], values: dict[str, Any]) -> T:
    """Invert `dataclasses.asdict`. Fields that `values` lacks get their defaults."""
    field_types = get_type_hints(dataclass_type)
    return dataclass_type(
        **{
            name: load_dataclass(field_types[name], value)
            if is_dataclass(field_types.get(name))
            else value
            for name, value in values.items()
        }
    )
