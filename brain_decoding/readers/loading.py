"""Read a source's files into a `SampleSet`, through the cache if they are large."""

import json
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import xxhash

from brain_decoding.core.provenance import DataSource, Kind
from brain_decoding.core.samples import SampleSet
from brain_decoding.readers.collector import Margins, SampleCollector
from brain_decoding.readers.folders.discovery import DiscoveredSource
from brain_decoding.readers.nifti import list_image_files
from brain_decoding.readers.options import ReadOptions
from brain_decoding.readers.sample_metadata import SampleMetadata
from brain_decoding.readers.sample_reader import SampleReader
from brain_decoding.readers.scan_cache import open_scan_cache
from brain_decoding.storage.cache import compute_file_fingerprint, map_entry, read_entry
from brain_decoding.storage.rows import RowWriter

FINGERPRINT_THREAD_COUNT = 4
"""They wait for the disk concurrently."""


@dataclass(frozen=True)
class LoadReport:
    """The result of reading a source.

    Attributes:
        samples: The valid samples; None if errors left none.
        warnings: What was excluded, or is doubtful.
        errors: Why scans were rejected, if errors were collected instead of raised.
    """

    samples: SampleSet | None
    warnings: list[str]
    errors: list[str]


def read_files(
    source: DataSource,
    discovery: DiscoveredSource,
    kind: Kind,
    options: ReadOptions,
    model_region_count: int | None = None,
    collect_errors: bool = False,
) -> LoadReport:
    """Read every file that `discovery` lists.

    Args:
        source: The origin to record.
        discovery: The source's rows.
        kind: What the arrays are, if the format does not define it.
        options: How to read them.
        model_region_count: When scoring, the model's number of regions.
        collect_errors: List every error in the report, instead of raising the first.
    """
    reader = SampleReader(discovery, kind, options, for_training=model_region_count is None)

    def read_samples(
        writer: RowWriter, region_count: int | None = model_region_count, margins: Margins = (0, 0)
    ) -> tuple[SampleMetadata, list[str], list[str]]:
        collector = SampleCollector(writer, region_count, margins, collect_errors)
        warnings = reader.read_into(collector)
        if resolved := collector.resolve_margins():
            writer.clear()
            return read_samples(writer, *resolved)
        metadata = collector.finalize(kind)
        return metadata, warnings + collector.list_warnings(), list(dict.fromkeys(collector.errors))

    paths = [*reader.list_paths(), *filter(None, [options.get_path("mask")])]
    paths = [file for path in paths for file in list_image_files(path)]
    cache, writer = open_scan_cache(paths), RowWriter()
    if cache:
        with ThreadPoolExecutor(FINGERPRINT_THREAD_COUNT) as executor:
            fingerprints = list(executor.map(compute_file_fingerprint, paths))
        settings = kind, options, discovery.event_column, model_region_count
        inputs = reader.entries, [path.absolute() for path in paths], fingerprints
        key = xxhash.xxh3_128_hexdigest(ascii((settings, inputs)).encode())  # once: it is long
        entry_paths = [cache.get_path(suffix, key) for suffix in (".f32", ".json")]
        if report := _load_entries(source, *entry_paths):
            return report
    metadata, warnings, errors = read_samples(writer)
    if cache and metadata.rows and not errors:
        values_path, metadata_path = entry_paths
        contents = json.dumps({"metadata": vars(metadata), "warnings": warnings}).encode()
        # A mapping of the entry shares its pages with other processes.
        if (values := writer.store_entry(cache, values_path)) is not None:
            cache.write_bytes(metadata_path, contents)
            return LoadReport(metadata.create_sample_set(source, values), warnings, errors)
    samples = metadata.create_sample_set(source, writer.to_array()) if metadata.rows else None
    return LoadReport(samples, warnings, errors)


def _load_entries(source: DataSource, values_path: Path, metadata_path: Path) -> LoadReport | None:
    if not (contents := read_entry(metadata_path)) or (values := map_entry(values_path)) is None:
        return None
    entry = json.loads(contents)
    samples = SampleMetadata(**entry["metadata"]).create_sample_set(source, values)
    return LoadReport(samples, entry["warnings"], [])
