"""Build a manifest from a path pattern with fields, such as `data/{subject}/{label}.npy`."""

import glob
import re
from collections.abc import Collection
from pathlib import Path

import pandas as pd

from brain_decoding.core.provenance import Kind
from brain_decoding.errors import format_truncated_list, require
from brain_decoding.readers.activation import MapContainer
from brain_decoding.readers.arrays import ArrayContainer
from brain_decoding.readers.conventions import RUN_ENTITIES, parse_name
from brain_decoding.readers.formats import CONTAINERS, READERS, is_scan_candidate
from brain_decoding.readers.manifest import KNOWN_COLUMNS
from brain_decoding.readers.options import ReadOptions
from brain_decoding.readers.scan import ACTIVATION_HINT
from brain_decoding.readers.sidecars import exclude_sidecars

PLACEHOLDER = re.compile(r"(\{[^\W\d]\w*\}|\*\*/|\*+)")
"""A field or a wildcard. Splitting on it puts literals at even indices and these at odd ones."""
BIDS_KEYS = tuple(f"{key}-" for key in RUN_ENTITIES)
FRAGMENT_SEPARATOR = re.compile(f"(?:{'|'.join(f'(?<={re.escape(s)})' for s in CONTAINERS)})#")


def is_pattern(source: str) -> bool:
    """Return whether `source` contains a field or a wildcard."""
    return bool(PLACEHOLDER.search(source))


def match_pattern(pattern: Path, kind: Kind, options: ReadOptions) -> tuple[Path, pd.DataFrame]:
    """Find the scans that match a pattern.

    Args:
        pattern: A path with `{field}`, `*` or `**/` placeholders. After a container's name and
            `#`, placeholders match the names or indices of the scans in that file.
        kind: What the files hold.
        options: Supplies `variable` and `stack_axis` for containers.

    Returns:
        The directory above the first placeholder, and a manifest with a `path` column relative to
        it and one column per field.
    """
    depth = next(i for i, part in enumerate(pattern.parts) if PLACEHOLDER.search(part))
    directory, template = Path(*pattern.parts[:depth]), "/".join(pattern.parts[depth:])
    file_template, *fragment = FRAGMENT_SEPARATOR.split(template, maxsplit=1)
    file_glob = "".join(
        glob.escape(token) if index % 2 == 0 else token if token == "**/" else "*"
        for index, token in enumerate(PLACEHOLDER.split(file_template))
    )
    file_glob = re.sub(r"(?<![^/])(\*\*/)|\*+", lambda match: match[1] or "*", file_glob)
    files = sorted(path for path in directory.glob(file_glob) if not path.is_dir())
    paths = [path for path in files if is_scan_candidate(path.name, kind)]
    if mask := options.get_path("mask"):
        paths = [path for path in paths if not (path.exists() and path.samefile(mask))]
    require(
        paths or not files,
        f"`data.source` {pattern} matches only {format_truncated_list((f.name for f in files), 2)}"
        ", which are sidecar files or of an unsupported format. Match files of one of the formats "
        f"{', '.join(sorted(s for s in (*READERS, *CONTAINERS) if not s.endswith('.gz')))}."
        + ("" if kind == "activation" else f" {ACTIVATION_HINT}"),
    )
    names = [path.relative_to(directory).as_posix() for path in exclude_sidecars(paths)]
    names = [name for name in names if "/." not in f"/{name}"]
    if fragment:
        names = _list_fragments(directory, names, fragment[0], kind, options)

    general, bids = (
        [_compile_template(template, is_lazy, is_bids) for is_lazy in (False, True)]
        for is_bids in (False, True)
    )
    records = []
    for name in names:
        greedy, lazy = bids if bids[0].fullmatch(name) else general
        if (longest := greedy.fullmatch(name)) and (shortest := lazy.fullmatch(name)):
            require(
                longest.groupdict() == shortest.groupdict(),
                f"`data.source` {pattern}: {name} matches as both {longest.groupdict()} and "
                f"{shortest.groupdict()}. Make the pattern more specific, or write a manifest.",
            )
            records.append({**longest.groupdict(), "path": name})
    require(
        records,
        f"`data.source` {pattern}: no scan matches this pattern. A field or * matches part of one "
        "path component, and **/ matches any number of directories.",
    )
    table = pd.DataFrame(records)
    return directory, table[["path", *table.columns.drop("path")]]


def _list_fragments(
    root: Path, files: list[str], template: str, kind: Kind, options: ReadOptions
) -> list[str]:
    """Return `<file>#<fragment>` for each scan in `files` whose fragment matches `template`."""
    names, file_by_size, matches = [], {}, _compile_template(template).fullmatch
    for file in files:
        path = root / file
        entries = CONTAINERS[parse_name(file).suffix](path)
        candidates: Collection[str]
        if kind == "activation":
            candidates = MapContainer.from_arrays(path, entries, options).list_maps()
            has_default, fragments = True, list(filter(matches, filter(None, candidates)))
        else:
            arrays = ArrayContainer(path, entries, options)
            has_default = bool(options.variable) or len(arrays.variables) == 1
            candidates = arrays.default_selection if has_default else arrays.scans
            fragments = list(filter(matches, candidates)) or list(filter(matches, arrays.scans))
        require(
            fragments,
            f"{path}: #{template} matches none of its scans, which are "
            f"{format_truncated_list(candidates)}. Adapt the pattern to these names.",
        )
        names += [f"{file}#{fragment}" for fragment in fragments]
        if has_default and fragments == [str(index) for index in range(len(fragments))]:
            file_by_size[len(fragments)] = file
    stacks = format_truncated_list(f"{file} ({size})" for size, file in file_by_size.items())
    require(
        len(file_by_size) <= 1 or "{subject}" not in template.lower(),
        f"The stacks {stacks} differ in size, so an index does not identify a subject. Check "
        "`data.read.stack_axis`, or omit the #, write a manifest with inspect `output`, and fill "
        "in its subjects.",
    )
    return names


def _compile_template(
    template: str, is_lazy: bool = False, is_bids: bool = False
) -> re.Pattern[str]:
    """Translate a template to a regular expression. A repeated field becomes a backreference.

    Args:
        template: The pattern, relative to its directory.
        is_lazy: Whether placeholders match as little as possible.
        is_bids: Whether a field after a BIDS key, such as `task-`, excludes underscores.
    """
    parts, seen_fields, modifier = [], set(), "?" if is_lazy else ""
    for index, token in enumerate(tokens := PLACEHOLDER.split(template)):
        name = token[1:-1].lower() if token[1:-1].lower() in KNOWN_COLUMNS else token[1:-1]
        if index % 2 == 0:
            parts.append(re.escape(token))
        elif token.startswith("*"):
            parts.append(f"(?:.*/)?{modifier}" if token == "**/" else f"[^/]*{modifier}")
        else:
            is_entity = is_bids and tokens[index - 1].endswith(BIDS_KEYS)
            group = f"(?P<{name}>[^/{'_' if is_entity else ''}]+{modifier})"
            parts.append(f"(?P={name})" if name in seen_fields else group)
            seen_fields.add(name)
    return re.compile("".join(parts))
