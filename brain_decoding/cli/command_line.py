"""The parser of every command's own options. What it does not define is left for `RunParser`."""

import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from jsonargparse import ArgumentParser, Namespace

from brain_decoding.errors import require
from brain_decoding.parsing.config_files import find_config, read_config
from brain_decoding.parsing.errors import parse_arguments
from brain_decoding.storage.settings import filter_config

if TYPE_CHECKING:  # it imports torch
    from brain_decoding.checkpoints.description import RunDescription


class CommandLine:
    """A command line, divided into the command's own options and the options of a run.

    Entries of config files are divided likewise. Options override configs wherever they stand.

    Args:
        command: The command's name.
        tokens: The arguments after it.
        add_arguments: Defines the command's own options, given the parser and `command`.

    Attributes:
        config_files: The contents of each `--config`, by its path.
        run_options: The tokens that are neither the command's own nor a `--config`.
        options: The command's own options, with defaults.
    """

    def __init__(
        self, command: str, tokens: list[str], add_arguments: Callable[[ArgumentParser, str], None]
    ) -> None:
        self.command, self.parser = command, create_parser(command, add_arguments)
        self._own_keys = set(self.parser.get_defaults().keys()) - {"config"}
        self.config_files: list[tuple[Path, dict[str, Any]]] = []
        self.run_options: list[str] = []
        self._own_options: list[str] = []
        destination, remaining = self._own_options, iter(tokens)
        for token in remaining:
            flag, separator, value = token.partition("=")
            if flag in ("--config", "-c"):
                path = find_config(value if separator else next(remaining, ""))
                self.config_files.append((path, read_config(path)))
                continue
            if flag.startswith("--") or flag == "-h":
                # fit's help is that of `RunParser`, which lists the options of a run.
                is_own_help = flag in ("-h", "--help") and command != "fit"
                is_own = is_own_help or self._is_own_key(flag[2:].removesuffix("+"))
                is_own |= command == "inspect"  # it has no run
                destination = self._own_options if is_own else self.run_options
            destination.append(token)
        self.options = self.parse_options()

    @property
    def requests_help(self) -> bool:
        """Whether `RunParser` is to print its help, or that of a class."""
        return any(re.fullmatch(r"-h|--(\S+\.)?help(=.*)?", token) for token in self.run_options)

    @property
    def run_name(self) -> str | None:
        """`--name`, or the first config's stem."""
        name = self.options.name or next((path.stem for path, _ in self.config_files), None)
        require(
            name is None or not re.search(r"[/\\]|^\.*$", name),
            f"--name is '{name}'. It names a directory, so use a plain word without slashes.",
        )
        return name

    @property
    def output_path(self) -> Path | None:
        """`--output`, if given."""
        return Path(self.options.output).expanduser() if self.options.output else None

    @property
    def checkpoint_location(self) -> Path:
        """`--ckpt_path`, where `last` and `best` stand for the directory of the run's name."""
        location = self.options.ckpt_path
        require(location, "Pass --ckpt_path: a checkpoint, or a directory like checkpoints/gcjepa.")
        if location not in ("last", "best"):
            return Path(location).expanduser()
        require(self.run_name, f"--ckpt_path {location} needs the run's --config or --name.")
        return Path("checkpoints", str(self.run_name))

    def parse_options(
        self, description: "RunDescription | None" = None, defaults: bool = True
    ) -> Namespace:
        """Parse the command's own options.

        Args:
            description: An existing run's description; the config entries that it has are skipped.
            defaults: Whether to include the options that were not given.
        """
        tokens = [*self._get_config_tokens(True, description), *self._own_options]
        return parse_arguments(self.parser, tokens, f"{self.command} --help", defaults)

    def get_run_arguments(self, description: "RunDescription | None" = None) -> list[str]:
        """Return the tokens for `RunParser`, without the config entries that `description` has."""
        return [*self._get_config_tokens(False, description), *self.run_options]

    def _get_config_tokens(self, is_own: bool, description: "RunDescription | None") -> list[str]:
        def is_selected(key: str, value: Any) -> bool:
            is_known = description and description.has_config_entry(key, value)
            # A section that is not a mapping goes to its parser too, which refuses it.
            is_own_section = any(own.startswith(f"{key}.") for own in self._own_keys)
            return (self._is_own_key(key) or is_own_section) == is_own and not is_known

        tokens = []
        for path, contents in self.config_files:
            if selected := filter_config(contents, is_selected):
                # By path if possible, so that an error names the file and line.
                tokens.append(f"--config={path if selected == contents else json.dumps(selected)}")
        return tokens

    def _is_own_key(self, key: str) -> bool:
        return any(f"{key}.".startswith(f"{own}.") for own in self._own_keys)


def create_parser(
    command: str, add_arguments: Callable[[ArgumentParser, str], None]
) -> ArgumentParser:
    """Create the parser of one command's own options."""
    parser = ArgumentParser(
        prog=f"brain-decoding {command}",
        usage=f"brain-decoding {command} [options]",
        exit_on_error=False,
        allow_abbrev=False,
        print_config=None,
    )
    parser.add_argument(
        "--config", action="config", help="A YAML file, or a shipped config's name."
    )
    add_arguments(parser, command)
    return parser


def add_text_arguments(parser: ArgumentParser, **descriptions: str) -> None:
    """Add optional string options, each with its help text."""
    for name, description in descriptions.items():
        # Not `str | None`, which would parse "#1" and "null" as None.
        parser.add_argument(f"--{name}", type=str, help=description)
