"""Simulated block and event-related designs, whose conditions differ in activation."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from brain_decoding.core.provenance import DataSource
from brain_decoding.core.samples import SampleSet
from brain_decoding.readers.collector import SampleCollector
from brain_decoding.readers.event_samples import Row, Sample
from brain_decoding.readers.events import Event
from brain_decoding.readers.options import ReadOptions
from brain_decoding.readers.scan import Scan
from brain_decoding.readers.simulator_config import (
    BLOCK_SECONDS,
    LEAD_IN_SECONDS,
    TRIAL_SECONDS,
    SimulationConfig,
)
from brain_decoding.readers.simulator_signals import (
    Schedule,
    build_latin_square,
    compute_background,
    compute_responses,
)
from brain_decoding.readers.simulator_voxels import VoxelGrid
from brain_decoding.readers.trials import extract_trials, format_onset
from brain_decoding.storage.rows import RowWriter

NETWORK_COUNT = 7
PATTERN_SCALES = {"blocks": 1.0, "trials": 1.4}
"""Multiply `signal`, so that the two designs are about equally difficult."""
INDIVIDUAL_SCALE = 0.5
"""Of a subject's deviation from the shared patterns and networks, relative to those."""
JITTER_FRACTION = 0.25
"""A trial's onset deviates from a regular grid by up to this fraction of the spacing."""


def simulate_activation(config: SimulationConfig) -> SampleSet:
    """Generate one sample per block or trial."""
    collector = SampleCollector(writer := RowWriter())
    for row, scan, schedule in generate_runs(config):
        events = [
            Event(onset, onset + schedule.duration, f"condition_{condition + 1}")
            for onset, condition in zip(schedule.onsets.tolist(), schedule.conditions, strict=True)
        ]
        list_samples = _cut_blocks if config.design == "blocks" else _estimate_trials
        for cells, sample_scan, frames in list_samples(scan, events, config.repetition_time):
            run_key = row["path"], cells.get("onset")
            collector.add_sample(row | cells, sample_scan, run_key, frames)
    source = DataSource("simulated", is_from_simulator=True)
    metadata = collector.finalize("series", are_files=False)
    return metadata.create_sample_set(source, writer.to_array())


def generate_runs(config: SimulationConfig) -> Iterator[tuple[Row, Scan, Schedule]]:
    """Yield the manifest row, the series and the events of each run.

    Every event evokes a pattern that all conditions share, plus its condition's own. Subjects
    deviate from both and differ in their response's latency, and events differ in amplitude.
    """
    rng, frames = np.random.default_rng(config.seed), np.arange(config.frame_count)
    repetition_time = config.repetition_time

    grid = VoxelGrid(config.voxels) if config.voxels else None

    def draw_maps(count: int) -> np.ndarray:
        if grid:
            return grid.draw_maps(rng, count)
        return rng.standard_normal((count, config.regions), np.float32)

    shared_maps = draw_maps(1 + config.tasks + NETWORK_COUNT)
    amplitude = config.signal * PATTERN_SCALES[config.design]
    for subject_index in range(config.subjects):
        subject = f"simulated-{config.seed}-{subject_index:03d}"
        maps = shared_maps + INDIVIDUAL_SCALE * draw_maps(len(shared_maps))
        patterns, networks = maps[0] + maps[1 : config.tasks + 1], maps[config.tasks + 1 :]
        patterns = patterns * grid.response_weights if grid else patterns
        time_scale = rng.uniform(0.85, 1.15)
        for run_index, schedule in enumerate(_draw_schedules(rng, config)):
            values = compute_background(rng, draw_maps(len(frames)), networks, repetition_time)
            responses = compute_responses(schedule, frames * repetition_time, time_scale)
            responses *= amplitude * rng.lognormal(0, 0.2, len(schedule.onsets))
            courses = responses @ np.eye(config.tasks)[schedule.conditions]
            values += courses.astype(np.float32) @ patterns
            run = str(run_index + 1)
            scan = Scan(
                values,
                kind="series",
                repetition_time=repetition_time,
                censored=np.zeros(len(frames), bool),
                frame_numbers=frames,
                geometry=grid.geometry if grid else None,
            )
            yield {"path": f"{subject}/run-{run}", "subject": subject, "run": run}, scan, schedule


def _cut_blocks(scan: Scan, events: list[Event], repetition_time: float) -> Iterator[Sample]:
    """Yield blocks of one length, so that length is uninformative at any repetition time."""
    for event in events:
        start = int(np.ceil((event.onset + ReadOptions.delay) / repetition_time))
        stop = start + int(event.duration / repetition_time)
        yield {"label": event.label, "start": str(start), "stop": str(stop)}, scan, (start, stop)


def _estimate_trials(scan: Scan, events: list[Event], repetition_time: float) -> Iterator[Sample]:
    times, path = np.arange(len(scan.values)) * repetition_time, Path("simulated")
    for event, estimate in extract_trials(path, path, scan, times, events, [])[0]:
        yield {"label": event.label, "onset": format_onset(event.onset)}, estimate, None


def _draw_schedules(rng: np.random.Generator, config: SimulationConfig) -> list[Schedule]:
    """Draw one subject's runs. Blocks are counterbalanced; trials are shuffled and jittered."""
    event_count = config.tasks * config.repetition_count
    grid = LEAD_IN_SECONDS + np.arange(event_count) * config.event_spacing
    if config.design == "blocks":
        square = rng.permutation(config.tasks)[build_latin_square(config.tasks)]
        rows = np.resize(square, (config.repetition_count, config.runs, config.tasks))
        return [Schedule(grid, BLOCK_SECONDS, order.ravel()) for order in rows.swapaxes(0, 1)]
    jitters = rng.uniform(0, 2 * JITTER_FRACTION * config.event_spacing, (config.runs, event_count))
    return [
        Schedule(onsets, TRIAL_SECONDS, rng.permutation(event_count) % config.tasks)
        for onsets in (grid + jitters).round(2)
    ]
