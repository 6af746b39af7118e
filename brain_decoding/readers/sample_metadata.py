"""What a source's cache entry holds beside the values."""

from base64 import b64decode, b64encode
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from brain_decoding.core.feature_space import FeatureSpace
from brain_decoding.core.provenance import DataSource, Kind
from brain_decoding.core.samples import Run, SampleSet, TrialAcquisition
from brain_decoding.readers.denoising import DETRENDED
from brain_decoding.storage.rows import RowWriter


@dataclass
class SampleMetadata:
    """Everything in a `SampleSet` but its values, in types that JSON can hold.

    Attributes:
        rows: Each sample's manifest row.
        views: Each sample's run index, start and stop.
        digests: Each sample's hash.
        runs: The fields of each `Run`, with an index in `missing_sets` as its `missing_regions`.
        region_counts: Each run's number of regions. They are equal unless there are errors.
        kind: What the runs are.
        space: The fields of the `FeatureSpace`.
        measure: How matrices were computed or which statistic maps hold, if the files state it.
        missing_sets: The distinct sets of missing regions. A subject's maps share a large one.
    """

    rows: list[Mapping[str, str]]
    views: list[tuple[int, int, int]]
    digests: list[str]
    runs: list[dict[str, Any]]
    region_counts: list[int]
    kind: Kind
    space: dict[str, Any]
    measure: str | None
    missing_sets: list[list[int]]

    def create_sample_set(self, source: DataSource, flat_values: np.ndarray) -> SampleSet:
        """Attach the runs' concatenated values. Runs with another region count are dropped."""
        runs = [_decode_run(fields, self.missing_sets) for fields in self.runs]
        space = FeatureSpace(**self.space)
        views, is_valid = np.array(self.views), np.equal(self.region_counts, space.size)
        ends = np.cumsum([run.length for run in runs] * np.array(self.region_counts))
        if ends[-1] != len(flat_values):
            raise ValueError(f"expected {ends[-1]} values, found {len(flat_values)}")
        is_kept = is_valid[views[:, 0]]
        if not is_valid.all():
            writer, arrays = RowWriter(), np.split(flat_values, ends[:-1])
            for index in np.flatnonzero(is_valid):
                writer.append(arrays[index])
            flat_values, runs = writer.to_array(), [runs[i] for i in np.flatnonzero(is_valid)]
            views[:, 0] = is_valid.cumsum()[views[:, 0]] - 1
        detrended = {DETRENDED in run.steps for run in runs}
        samples = SampleSet.from_runs(
            runs,
            np.asarray(flat_values).reshape(-1, space.size),
            views[is_kept],
            source=source,
            metadata=pd.DataFrame(self.rows, dtype=str).fillna("")[is_kept].reset_index(drop=True),
            kind=self.kind,
            space=space,
            measure=self.measure,
            is_detrended=detrended.pop() if len(detrended) == 1 and self.kind == "series" else None,
        )
        vars(samples)["digests"] = np.array(self.digests)[is_kept]  # avoids reading all values
        return samples


def encode_run(run: Run, missing_set_index: int) -> dict[str, Any]:
    """Return a run's fields, with its arrays as Base64: JSON parses numbers slowly."""
    arrays = {
        name: b64encode(value.tobytes()).decode()
        for name, value in vars(run).items()
        if isinstance(value, np.ndarray)
    }
    return vars(run) | arrays | {"missing_regions": missing_set_index}


def _decode_run(fields: dict[str, Any], missing_sets: list[list[int]]) -> Run:
    run = replace(Run(**fields), missing_regions=missing_sets[fields["missing_regions"]])
    if fields["trial"] is not None:
        run = replace(run, trial=TrialAcquisition(*fields["trial"]))
    if fields["coverage"] is not None:
        run = replace(run, coverage=np.frombuffer(b64decode(fields["coverage"]), np.uint8))
    if fields["confounds"] is None:
        return run
    flat = np.frombuffer(b64decode(fields["confounds"]), np.float32)
    return replace(run, confounds=flat.reshape(run.length, len(flat) // run.length))
