"""Render a figure as SVG, PDF and PNG files whose content names no path and no date."""

import io
from collections.abc import Sequence
from typing import Any

from matplotlib import rc_context
from matplotlib.figure import Figure
from matplotlib.transforms import Bbox

from brain_decoding.core.provenance import DataSource

RC_PARAMS: dict[Any, Any] = {
    "svg.fonttype": "none",  # editable text, instead of glyph outlines
    "svg.hashsalt": "brain_decoding",  # reproducible element ids
    "pdf.fonttype": 42,  # TrueType; journals refuse the default Type 3
}
PNG_DPI, EMBEDDED_RASTER_DPI = 150, 300
NOTE_HEIGHT_INCHES = 0.18


def render_figure(
    figure: Figure, formats: Sequence[str], note: str = "", creator: str = "brain_decoding"
) -> dict[str, bytes]:
    """Return the contents of a file in each of `formats`, which are svg, pdf or png.

    Args:
        figure: The figure. Its layout is frozen.
        formats: The file suffixes.
        note: A line under the figure, for what a reader must know without the report.
        creator: The software that the files' metadata name.
    """
    metadata: dict[str, dict[str, str | None]] = {
        "svg": {"Creator": creator, "Date": None},
        "pdf": {"Creator": creator, "CreationDate": None},
        "png": {"Software": creator},
    }
    caption = figure.text(0.005, 0, note, va="top", fontsize=8, color="dimgrey", parse_math=False)
    # A fixed margin: a tight bounding box would first measure every outline of a glass brain.
    box = Bbox.from_extents(0, -NOTE_HEIGHT_INCHES, *figure.get_size_inches()) if note else None
    contents = {}
    with rc_context(RC_PARAMS):
        for suffix in formats:
            options: dict[str, Any] = {"dpi": PNG_DPI if suffix == "png" else EMBEDDED_RASTER_DPI}
            options |= {"format": suffix, "bbox_inches": box, "metadata": metadata[suffix]}
            figure.savefig(buffer := io.BytesIO(), **options)
            contents[suffix] = buffer.getvalue()
            figure.set_layout_engine(None)  # or each further format would be drawn twice
    caption.remove()
    return contents


def format_figure_note(source: DataSource) -> str:
    """Return the note for figures of simulated data or of permuted labels; otherwise ""."""
    notes = {
        "Simulated data": source.is_simulated,
        "Permuted labels": source.control == "permutation",
    }
    return ". ".join(note for note, applies in notes.items() if applies)
