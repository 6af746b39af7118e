"""Run a jsonargparse parser, so that an invalid option raises one short `InputError`."""

import re
import textwrap
from argparse import ArgumentError

from jsonargparse import ArgumentParser, Namespace

from brain_decoding.errors import InputError, require

MAX_CAUSE_LENGTH = 400


def parse_arguments(
    parser: ArgumentParser, tokens: list[str], help_command: str, defaults: bool = True
) -> Namespace:
    """Parse `tokens`. An error ends by referring to `help_command`."""
    hint = f"See {help_command} for the options."
    try:
        options = parser.parse_args(tokens, defaults=defaults)
    except ArgumentError as error:
        raise InputError(f"{_summarize_error(error)} {hint}") from error
    # jsonargparse lets a config replace a group of options, or its parent, by any value.
    groups = list(parser.groups or ())
    for section in sorted({*groups, *(group.partition(".")[0] for group in groups)}):
        if section in options:
            require(
                isinstance(options[section], Namespace),
                f"--config: the section '{section}' is {options[section] or 'empty'}. Give it "
                f"options, or remove it. {hint}",
            )
    return options


def _summarize_error(error: Exception) -> str:
    """Reduce jsonargparse's nested message to the config line, the option and the root cause."""
    text = str(error)
    keys = dict.fromkeys(re.findall(r'Parser key "([^"]+)"', text))
    location = re.findall(r"Source: config file (.+)", text)[:1]
    if keys:
        location.append(f"--{'.'.join(keys)}")
    text = re.sub(r"(?s)\n\s*Source: .*", "", text)
    causes = []
    for line in text.rpartition("Subtype errors:")[2].splitlines():
        line = re.sub(r'Parser key "[^"]+":', "", line).strip(" -.")
        if line.startswith("Known subclasses"):
            line = re.sub(r"\w+\.", "", line)  # their names suffice, without their modules
        if line and not re.search("Problem with given class_path|^Expected a path but", line):
            causes.append(line)
    cause = textwrap.shorten(". ".join(causes), MAX_CAUSE_LENGTH, placeholder=" etc")
    return ": ".join([*location, cause]) + "."
