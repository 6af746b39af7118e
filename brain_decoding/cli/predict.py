"""The `validate`, `test` and `predict` commands."""

from dataclasses import replace
from pathlib import Path

import pandas as pd
from jsonargparse import ArgumentParser

from brain_decoding.checkpoints.run_directory import RunDirectory
from brain_decoding.cli.command_line import CommandLine, add_text_arguments
from brain_decoding.cli.scoring_options import (
    add_scoring_arguments,
    load_named_checkpoint,
    load_scoring_samples,
    resolve_scoring_config,
)
from brain_decoding.core.predictions import Predictions
from brain_decoding.core.samples import SampleSet
from brain_decoding.errors import require
from brain_decoding.evaluation.prediction_files import write_predictions
from brain_decoding.inference.predictor import Predictor
from brain_decoding.inference.scoring import predict_all, predict_held_out
from brain_decoding.inference.tracing import (
    compute_trace,
    expand_blocks_to_runs,
    label_windows,
    require_traceable,
)
from brain_decoding.readers.options import ReadOptions
from brain_decoding.reports import prediction_outputs
from brain_decoding.reports.console import format_predictions, format_scores
from brain_decoding.storage.files import create_numbered_directory


def add_arguments(parser: ArgumentParser, command: str) -> None:
    """Define the options of `validate`, `test` or `predict`."""
    parser.description = (
        "Score the run's own split or, of another source, the subjects that the model has not seen."
    )
    add_text_arguments(
        parser, output="The predictions' file; metrics.json goes beside it. Default: under logs/."
    )
    if command == "predict":
        parser.description = "Predict the class or value of every sample of a source."
        add_text_arguments(
            parser,
            embeddings="Also write each sample's embedding to this .csv, .tsv or .npz file.",
            trace="Also write each window's prediction to this .csv or .tsv file, with figures.",
        )
        help_text = "Frames between the trace's windows. null: a tenth of the window."
        parser.add_argument("--trace_step", type=int | None, help=help_text)
    add_scoring_arguments(parser)


def run_command(command_line: CommandLine) -> None:
    """Score a source with a checkpoint, and write the predictions."""
    command, options, output = command_line.command, command_line.options, command_line.output_path
    predictor = Predictor.from_checkpoint(checkpoint := load_named_checkpoint(command_line))
    data, inference_config = resolve_scoring_config(command_line, checkpoint, predictor.state)
    predictor = replace(predictor, config=inference_config)
    if output and (output.is_dir() or not output.suffix):
        output /= "predictions.csv"
    embeddings_path, trace_path = (
        Path(options[name]).expanduser() if options.get(name) else None
        for name in ("embeddings", "trace")
    )
    _check_extra_outputs(predictor, output, embeddings_path, trace_path, options.get("trace_step"))
    samples = load_scoring_samples(data, predictor.state, with_control=command != "predict")
    if output:
        prediction_outputs.check_predictions_path(output, Path(data.source), any(samples.labels))
    unaligned, samples = samples, predictor.align(samples)
    if command == "predict":
        predictions = predict_all(predictor, samples)
    else:
        predictions = predict_held_out(predictor, samples, "test" if command == "test" else "val")
    if not output:
        run = RunDirectory.find_containing(checkpoint.path)
        parent = run.logs if run and Path.cwd() in run.logs.resolve().parents else Path("logs")
        output = create_numbered_directory(parent, command) / "predictions.csv"
    write_predictions(predictions, output)
    print(f"Scored with {checkpoint.path}\n{format_scores(predictions)}")
    if command == "predict":
        print(format_predictions(predictions))
    suffix = ", metrics.json beside it" if predictions.has_target.any() else ""
    print(f"  results      {output}{suffix}")
    if embeddings_path:
        embeddings = predictor.compute_embeddings(samples)
        prediction_outputs.write_embeddings(embeddings_path, samples.metadata, embeddings)
        print(f"  embeddings   {embeddings_path} ({embeddings.shape[1]} values per sample)")
    if trace_path:
        table = _tabulate_trace(predictor, unaligned, samples, options.trace_step)
        _write_trace(
            trace_path, table, predictor, predictions, checkpoint.description.config.data.read
        )


def _check_extra_outputs(
    predictor: Predictor,
    output: Path | None,
    embeddings_path: Path | None,
    trace_path: Path | None,
    trace_step: int | None,
) -> None:
    """Refuse what could not be written, before any scan is read."""
    require(
        trace_step is None or (trace_step >= 1 and trace_path),
        f"--trace_step is {trace_step}. Use 1 or more frames, along with --trace FILE.",
    )
    paths = [path.resolve() for path in (output, embeddings_path, trace_path) if path]
    require(
        len(set(paths)) == len(paths),
        "Two of --output, --embeddings and --trace name one file. Give each its own.",
    )
    if embeddings_path:
        prediction_outputs.check_embeddings_path(embeddings_path)
    if trace_path:
        prediction_outputs.check_trace_path(trace_path)
        require_traceable(predictor, trace_step)


def _tabulate_trace(
    predictor: Predictor, unaligned: SampleSet, samples: SampleSet, step: int | None
) -> pd.DataFrame:
    """Trace the aligned `samples` or, with a model of activation, the whole runs of blocks."""
    runs = expand_blocks_to_runs(unaligned) if predictor.state.pipeline.cosine_count else unaligned
    traced = samples if runs is unaligned else predictor.align(runs)
    trace = compute_trace(predictor, traced, step)
    table = prediction_outputs.identify_windows(traced.metadata, trace)
    if traced is not samples and "label" in table:
        table["label"] = label_windows(trace, traced, unaligned)
    return table


def _write_trace(
    path: Path,
    table: pd.DataFrame,
    predictor: Predictor,
    predictions: Predictions,
    training_options: ReadOptions,
) -> None:
    protocol, warning = predictions.provenance.protocol, ""
    if protocol.seen_count:
        warning = (
            f"not held out: the model has seen some of these {protocol.grouping.smallest_unit}s"
        )
    elif protocol.has_inferred_groups or not protocol.has_subject_ids:
        # A run cannot be recognised by the digests of its blocks.
        warning = (
            "not known whether held out: without subject ids, the model may have seen these runs"
        )
    subject = "prediction" if predictions.target_spec.is_regression else "state"
    title = f"The {subject} in windows of {predictor.state.window} frames"
    title += " (simulated)" if predictions.provenance.is_simulated else ""
    if predictor.state.pipeline.cosine_count and training_options.events:
        title += f"; a block's own window starts {training_options.delay:g} s after its onset"
    prediction_outputs.write_trace(path, table, f"{title}; {warning}" if warning else title)
    print(f"  trace        {path}, with {path.with_suffix('.png').name}, .svg and .pdf beside it")
    if warning:
        print(f"               {warning}")
