"""Find and read config files, shipped ones and the user's."""

import json
from pathlib import Path

import yaml

from brain_decoding.errors import InputError, require

PACKAGE = Path(__file__).parents[1]
# A wheel holds the configs inside the package; a checkout has them beside it.
SHIPPED_CONFIGS = (
    PACKAGE / "configs" if (PACKAGE / "configs").is_dir() else PACKAGE.parent / "configs"
)


def format_shipped_configs(prefix: str = "") -> str:
    """List the names of the shipped configs under `prefix`, for a message."""
    return ", ".join(
        sorted(prefix + path.stem for path in (SHIPPED_CONFIGS / prefix).glob("*.yaml"))
    )


def find_config(name: str) -> Path:
    """Return a file, or a shipped config by its name or by its path in the checkout."""
    shipped = SHIPPED_CONFIGS / f"{name.removeprefix('configs/').removesuffix('.yaml')}.yaml"
    for path in (Path(name).expanduser(), shipped):
        if path.is_file():
            return path
    known = format_shipped_configs("studies/" if "studies/" in name else "")
    raise InputError(f"--config {name}: no such file. The shipped ones are {known}.")


def read_config(path: Path) -> dict:
    """Return a config file's contents, without validating its keys."""
    try:
        settings = yaml.safe_load(path.read_bytes())
    except yaml.YAMLError as error:
        raise InputError(f"{path}: not valid YAML: {' '.join(str(error).split())}") from error
    require(isinstance(settings, dict), f"{path}: expected settings such as 'trainer:'. Add some.")
    return json.loads(json.dumps(settings, default=str))  # a name may look like a date
