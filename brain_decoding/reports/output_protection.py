"""The one rule for outputs: a command replaces only what the same command wrote earlier."""

import json
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from brain_decoding.errors import format_truncated_list, require
from brain_decoding.storage.files import write_text
from brain_decoding.storage.schema import read_json

OUTPUT_NAME_PATTERN = re.compile(
    r"((tables|figures|maps)/)?\w+\.(csv|json|html|png|svg|pdf|nii\.gz|dscalar\.nii)"
    r"|methods\.(txt|bib)"
)
"""The only names that a marker can claim, so that an edited marker cannot delete other files."""


def require_replaceable(
    option: str, paths: Iterable[Path], is_own_output: Callable[[Path], object], description: str
) -> None:
    """Refuse to overwrite any of `paths` that exists and is not an earlier output.

    Args:
        option: The flag and value that named the paths, for the message.
        paths: What is about to be written.
        is_own_output: Recognises an earlier output.
        description: What an earlier output would be, such as "a trace".
    """
    existing = filter(Path.exists, paths)
    foreign = sorted(path for path in existing if path.is_dir() or not is_own_output(path))
    require(
        not foreign,
        f"{option}: {format_truncated_list(foreign, 3)} exists, and is not {description}. Choose "
        "another path.",
    )


class OutputDirectory:
    """A directory of results, in which a marker file lists the files that the command wrote.

    Args:
        path: The directory; it need not exist.
        marker_name: The marker's file name, which is specific to the command.
        remedy: What to do if the marker is damaged.
    """

    def __init__(self, path: Path, marker_name: str, remedy: str) -> None:
        require(path.is_dir() or not path.exists(), f"--output {path} is a file. Name a directory.")
        self.path, self._marker_path = path, path / marker_name
        self._own_names: set[str] = set()
        if self._marker_path.exists():
            marker = read_json(self._marker_path, {"files": [str]}, "output marker", remedy)
            self._own_names = set(filter(OUTPUT_NAME_PATTERN.fullmatch, marker["files"]))

    def require_available(self, names: Iterable[str]) -> None:
        """Refuse if any of these relative paths holds something that the marker does not list."""
        paths = (self.path / name for name in set(names) - self._own_names)
        require_replaceable(
            f"--output {self.path}", paths, lambda _: False, "this command's output"
        )

    def write_marker(self, **fields: Any) -> None:
        """Write the marker, with `fields` before the list of files."""
        contents = fields | {"files": sorted(self._own_names)}
        write_text(self._marker_path, json.dumps(contents, indent=2, ensure_ascii=False) + "\n")

    @contextmanager
    def replace_outputs(self, names: set[str], **fields: Any) -> Iterator[None]:
        """Claim `names` for the block to write, and afterwards delete other earlier outputs.

        The marker is written first, so that an interrupted command can be repeated.
        """
        self.require_available(names)
        stale_names, self._own_names = self._own_names - names, self._own_names | names
        self.write_marker(**fields)
        yield
        for name in stale_names:
            (self.path / name).unlink(missing_ok=True)
        self._own_names = set(names)
        self.write_marker(**fields)
