"""The workflow of `explain`: explain each model, and write the report and its files."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from brain_decoding.core.feature_space import FeatureSpace
from brain_decoding.core.samples import SampleSet
from brain_decoding.data.config import DataConfig
from brain_decoding.errors import InputError, require
from brain_decoding.evaluation.block_order import analyze_block_orders
from brain_decoding.explanation.explain import AttributionConfig, explain_model
from brain_decoding.explanation.fold_averaging import PooledExplanation
from brain_decoding.inference.predictor import Predictor
from brain_decoding.readers.coordinates import Axes
from brain_decoding.reports.block_order import describe_orders, iter_order_warnings
from brain_decoding.reports.explanation.anatomy import Anatomy, is_surface_atlas
from brain_decoding.reports.explanation.compose import compose_explanation_report
from brain_decoding.reports.explanation.images import list_images, write_image
from brain_decoding.reports.output_protection import OutputDirectory
from brain_decoding.reports.page import Report, Section
from brain_decoding.splitting.config import SplitConfig

log = logging.getLogger(__name__)

MARKER_NAME = "explanation.json"


@dataclass(frozen=True)
class ExplainOptions(AttributionConfig):
    """Options of `explain`.

    Args:
        regions: A table with one row per region and any of the columns name, network, x, y and z
            (mm). null: a regions.csv or regions.tsv beside the manifest, or
            --data.read.region_names.
        atlas: The NIfTI label image or probabilistic atlas that the scans were parcellated with.
            null: --data.read.atlas.
        axes: Whether the table's x, y and z increase to the right, anterior and superior (RAS), or
            to the left, posterior and superior (LPS). null: RAS if the headers or names show it.
    """

    regions: str | None = None
    atlas: str | None = None
    axes: Axes | None = None


def check_output_directory(output: Path) -> OutputDirectory:
    """Return `output` as an `OutputDirectory`; refuse it if it holds another command's report."""
    remedy = f"Pass a new --output, or move the files out of {output}."
    directory = OutputDirectory(output, MARKER_NAME, remedy)
    directory.require_available(["report.html"])
    return directory


def run_explanation(
    title: str,
    predictors: dict[str, Callable[[], Predictor]],
    samples: SampleSet,
    data: DataConfig,
    options: ExplainOptions,
    output: Path,
) -> Report:
    """Explain one model or each fold's, and write the report, tables, figures and maps.

    Args:
        title: The report's title.
        predictors: A loader of each fold's model by fold name; a single model's name is "".
        samples: The data as loaded, not yet aligned with a model.
        data: Where `samples` came from, which is also searched for a region table and an atlas.
        options: The command's options.
        output: The output directory. Only files of an earlier explanation are replaced.
    """
    folds, anatomy = [], None
    for name, load_predictor in predictors.items():
        predictor = load_predictor()
        # All folds have the same regions. An invalid region file fails before any computation.
        anatomy = anatomy or _load_anatomy(options, data, samples, predictor.state.space)
        if len(predictors) > 1:
            log.info("Explaining the fold %s.", name)
        fold = explain_model(predictor, samples, options)
        # Folds replace halves as replicates, whose maps of voxels would only fill the memory.
        folds.append(replace(fold, half_maps=[]) if len(predictors) > 1 else fold)
    assert anatomy is not None
    pooled = PooledExplanation(folds)
    report = compose_explanation_report(title, pooled, anatomy, list(predictors))
    if pooled.is_regression and data.read.label:
        report.header["target"] = data.read.label
    # The default split, as another source can lack the run's group column and subjects.
    if not pooled.is_regression and (designs := analyze_block_orders(samples, SplitConfig())):
        report.findings += iter_order_warnings(designs)
        text = f"{'. '.join(map(describe_orders, designs))}."
        report.sections.append(Section("Block order", text))
    _write_outputs(output, report, pooled, anatomy)
    return report


def _load_anatomy(
    options: ExplainOptions, data: DataConfig, samples: SampleSet, space: FeatureSpace
) -> Anatomy:
    """Read the region files. An explicit file must match the model; a default one is skipped."""
    anatomy = Anatomy.from_space(space)
    if space.is_dense:
        require(
            not (options.regions or options.atlas),
            f"--regions and --atlas describe the regions of an atlas, but this model has the "
            f"{anatomy.unit}s of a mask, whose locations it stores. Omit them.",
        )
        return anatomy
    source, table, volume = Path(data.source), None, None
    if samples.space.names == space.names:  # else the source's files describe other columns
        directory = source if source.is_dir() else source.parent
        siblings = [directory / "regions.csv", directory / "regions.tsv"] if source.exists() else []
        table = next(filter(Path.is_file, siblings), data.read.get_path("region_names"))
        volume = data.read.get_path("atlas")
    if volume and is_surface_atlas(volume):
        note = (
            f"{volume.name} is a surface atlas, which has no coordinates, so no brain figure is "
            "drawn. For one, pass --regions with x, y and z columns."
        )
        anatomy, volume = replace(anatomy, coordinate_note=note), None
    # Another --atlas can have the same regions in a different space than the scans.
    is_read_atlas = not options.atlas or Path(options.atlas).expanduser().absolute() == volume
    scan_names = {Path(path).name for path in samples.get_column("path")} if is_read_atlas else ()
    sources: list[tuple[Callable[[Anatomy, Path], Anatomy], str | None, Path | None]] = [
        (partial(Anatomy.with_table, axes=options.axes), options.regions, table),
        (partial(Anatomy.with_atlas, scan_names=scan_names), options.atlas, volume),
    ]
    for add_file, explicit_path, default_path in sources:
        if explicit_path:
            anatomy = add_file(anatomy, Path(explicit_path).expanduser())
        elif default_path:
            try:
                anatomy = add_file(anatomy, default_path)
            except InputError as error:
                log.warning("Not used for the figures: %s", error)
    return anatomy


def _write_outputs(
    output: Path, report: Report, pooled: PooledExplanation, anatomy: Anatomy
) -> None:
    images, folds = list_images(pooled, anatomy), pooled.folds
    fields = report.header | {
        "checkpoints": [fold.predictions.provenance.checkpoint for fold in folds],
        "method": "integrated gradients" if folds[0].uses_gradients else "activation patterns",
        **({} if pooled.is_regression else {"classes": pooled.output_names}),
        "scans": len(set(pooled.predictions.sample_indices)),
        "sampled_windows": sum(fold.window_count for fold in folds),
        "integration_error": max(fold.integration_error for fold in folds),
        "cautions": report.warnings,
    }
    names = {*report.list_files(), *images}
    with check_output_directory(output).replace_outputs(names, **fields):
        for name, maps in images.items():
            write_image(output / name, maps, anatomy)
        report.write(output)
