"""The cache of scans that are slow to read."""

import dataclasses
import io
import json
from collections.abc import Callable
from pathlib import Path

import numpy as np

from brain_decoding.readers.scan import Scan
from brain_decoding.storage.cache import Cache, compute_file_fingerprint, read_entry

MIN_CACHED_BYTES = 2**23
"""Smaller inputs are read as fast as they are looked up."""
TUPLE_FIELDS = {
    field.name for field in dataclasses.fields(Scan) if isinstance(field.default, tuple)
}
"""JSON stores these as lists."""


def open_scan_cache(paths: list[Path]) -> Cache | None:
    """Return the cache for what is read from `paths`; None if they are small."""
    if sum(path.stat().st_size for path in paths if path.is_file()) <= MIN_CACHED_BYTES:
        return None
    # A large source needs its size on disk to be mapped, whether it is cached or not.
    return Cache("scans", "core", "readers", allows_oversize=True)


def load_cached(parcellate: Callable[[], Scan], image_path: Path, *key: object) -> Scan:
    """Return `parcellate()`, computed once per image and `key`, whatever the denoising options."""
    if (cache := open_scan_cache([image_path])) is None:
        return parcellate()
    path = cache.get_path(".npz", compute_file_fingerprint(image_path), *key)
    if contents := read_entry(path):
        with np.load(io.BytesIO(contents)) as entry:
            fields = json.loads(entry["fields"].item())
            fields |= {name: tuple(fields[name]) for name in TUPLE_FIELDS}
            return Scan(**fields, **{name: entry[name] for name in entry if name != "fields"})
    scan, buffer = parcellate(), io.BytesIO()
    arrays = {name: value for name, value in vars(scan).items() if isinstance(value, np.ndarray)}
    others = {name: value for name, value in vars(scan).items() if name not in arrays}
    text = json.dumps(others, default=np.generic.item)
    np.savez(buffer, allow_pickle=False, fields=text, **arrays)
    cache.write_bytes(path, buffer.getvalue())
    return scan
