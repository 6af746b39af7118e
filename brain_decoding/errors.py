"""The exception for invalid input, and the notation of parameters in messages.

A message names a parameter by its dotted config key in backticks, as in "`data.read.layout`". That
is how Python callers see it. Other interfaces apply their own spelling with `format_parameters`.
"""

import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import SupportsInt

PARAMETER_PATTERN = re.compile(r"`([a-z_]+(?:\.[a-z_]+)*)`")


class InputError(Exception):
    """An invalid file or parameter value. The message names it and gives the remedy."""

    @property
    def parameters(self) -> list[str]:
        """The config keys that the message names, in order of appearance."""
        return list(dict.fromkeys(PARAMETER_PATTERN.findall(str(self))))


def require(condition: object, message: str) -> None:
    """Raise an `InputError` with `message` unless `condition` is true."""
    if not condition:
        raise InputError(message)


def format_parameters(message: str, format_name: Callable[[str], str]) -> str:
    """Return `message` with each parameter spelled as `format_name(key)`."""
    return PARAMETER_PATTERN.sub(lambda match: format_name(match[1]), message)


def format_truncated_list(items: Iterable[object], max_count: int = 5) -> str:
    """Join the first `max_count` items with commas, and count the remainder."""
    names = [str(item) for item in items]
    remainder = f" and {len(names) - max_count} more" if len(names) > max_count else ""
    return ", ".join(names[:max_count]) + remainder


def format_count(count: SupportsInt, noun: str) -> str:
    """Return a count with its noun, as in "1 sample" and "2 samples"."""
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"


@contextmanager
def convert_parse_errors(
    path: Path | str, file_type: str, remedy: str = "Copy it again."
) -> Iterator[None]:
    """Convert any exception in the block to an `InputError` that names `path`.

    Libraries raise many exception types on a damaged file.
    """
    try:
        yield
    except (InputError, PermissionError):
        raise
    except MemoryError as error:
        raise InputError(f"{path}: too large for the free memory. Split the file.") from error
    except Exception as error:
        cause = " ".join(str(error).split())[:160] or type(error).__name__
        raise InputError(f"{path}: not a valid {file_type} ({cause}). {remedy}") from error
