"""A report: one self-contained HTML page, and files of its tables, figures and Methods text."""

import base64
import re
from dataclasses import dataclass, field
from importlib.resources import files
from pathlib import Path
from typing import Any

import jinja2
import pandas as pd
from matplotlib.figure import Figure

from brain_decoding.evaluation.bootstrap import ConfidenceInterval
from brain_decoding.reports.figure_files import render_figure
from brain_decoding.reports.metric_labels import format_metric, format_score
from brain_decoding.reports.references import find_cited_keys, format_bibtex, format_reference
from brain_decoding.storage.files import open_atomic, write_text
from brain_decoding.storage.tables import write_table

HEADINGS = {"p_holm": "p, Holm", "scans": "Samples", "folder": "Directory"}
METHODS_TITLE = "Methods"
METHODS_FILES = ("methods.txt", "methods.bib")


@dataclass
class Section:
    """One section of a report.

    Attributes:
        title: The heading.
        text: The paragraphs under the heading, separated by empty lines.
        figures: Figures by description, which is their alt text and determines their file name.
        tables: Tables by file stem.
        long_tables: Tables that are written as CSV files, but only named on the page.
    """

    title: str
    text: str = ""
    figures: dict[str, Figure] = field(default_factory=dict)
    tables: dict[str, pd.DataFrame] = field(default_factory=dict)
    long_tables: dict[str, pd.DataFrame] = field(default_factory=dict)


@dataclass
class Report:
    """The results of a run or a study.

    Attributes:
        title: The page's title.
        header: The data source and the protocol. Every CSV file repeats them as columns, since it
            may be shared without the page.
        warnings: Limitations that affect the interpretation of the results.
        findings: The main results, as sentences.
        sections: The detailed results. The one titled `METHODS_TITLE` also goes to `METHODS_FILES`.
        figure_note: A line under every figure, such as "Simulated data".
        with_png: Whether figures are written as PNG, which the page then shows, in place of PDF.
            That suits figures with so many elements that a PDF, or a browser, would be slow.
    """

    title: str
    header: dict[str, str]
    warnings: list[str] = field(default_factory=list)
    findings: list[str] = field(default_factory=list)
    sections: list[Section] = field(default_factory=list)
    figure_note: str = ""
    with_png: bool = False

    def write(self, directory: Path) -> None:
        """Write the files of `list_files` under `directory`."""
        for name, table in self._get_tables().items():
            missing = {key: text for key, text in self.header.items() if key not in table}
            write_table(directory / name, expand_intervals(table).assign(**missing))
        for name, text in self._format_methods_files().items():
            write_text(directory / name, text)
        formats, data_uris = self._get_figure_formats(), {}
        for stem, figure in self._get_figures().items():
            contents = render_figure(figure, formats, self.figure_note)
            for suffix, content in contents.items():
                with open_atomic(directory / f"{stem}.{suffix}") as file:
                    file.write(content)
            data_uris[figure] = _to_data_uri(formats[0], contents[formats[0]])
        environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined)
        environment.filters |= {"format_cell": _format_cell, "format_heading": _format_heading}
        environment.filters |= {"to_file_stem": to_file_stem, "list_references": _list_references}
        template = files(__package__).joinpath("report.html.jinja").read_text(encoding="utf-8")
        context = {"data_uris": data_uris, "formats": formats, "methods_title": METHODS_TITLE}
        page = environment.from_string(template).render(report=self, **context)
        write_text(directory / "report.html", page)

    def format_summary(self, directory: Path) -> str:
        """Return the console summary of the report that was written to `directory`."""
        lines = [f"{key}: {text}" for key, text in self.header.items()]
        lines += [*self.warnings, *self.findings]
        lines.append(f"results: {directory / 'report.html'}, with tables in {directory / 'tables'}")
        return "\n  ".join([f"\n{self.title}", *lines])

    def list_files(self) -> list[str]:
        """Return the relative paths of the files that `write` creates."""
        formats = self._get_figure_formats()
        figures = (f"{stem}.{suffix}" for stem in self._get_figures() for suffix in formats)
        return ["report.html", *self._format_methods_files(), *self._get_tables(), *figures]

    def _get_figure_formats(self) -> tuple[str, ...]:
        """Return the suffixes of each figure's files; the page shows the first."""
        return ("png", "svg") if self.with_png else ("svg", "pdf")

    def _format_methods_files(self) -> dict[str, str]:
        """Return the contents of `METHODS_FILES`, if there is such a section."""
        text = "".join(section.text for section in self.sections if section.title == METHODS_TITLE)
        if not text:
            return {}
        references = _list_references(text)
        paragraphs = [text, *(["References", "\n".join(references)] if references else [])]
        contents = (
            "\n\n".join(paragraphs) + "\n",
            "\n".join(map(format_bibtex, find_cited_keys(text))),
        )
        return dict(zip(METHODS_FILES, contents, strict=True))

    def _get_tables(self) -> dict[str, pd.DataFrame]:
        items = (item for s in self.sections for item in (s.tables | s.long_tables).items())
        return {f"tables/{name}.csv": table for name, table in items}

    def _get_figures(self) -> dict[str, Figure]:
        items = (item for section in self.sections for item in section.figures.items())
        return {f"figures/{to_file_stem(name)}": figure for name, figure in items}


def to_file_stem(description: str) -> str:
    """Convert arbitrary text, such as a class name, to a portable file stem."""
    return re.sub(r"[^a-z0-9]+", "_", description.lower())[:60].strip("_")


def expand_intervals(table: pd.DataFrame) -> pd.DataFrame:
    """Replace each column of intervals by the columns <name>, <name>_low and <name>_high."""
    columns: dict[str, Any] = {}
    for name, column in table.items():
        if len(column) and isinstance(column.iloc[0], ConfidenceInterval):
            for suffix, part in zip(("", "_low", "_high"), zip(*column, strict=True), strict=True):
                columns[f"{name}{suffix}"] = list(part)
        else:
            columns[str(name)] = column.to_numpy()
    return pd.DataFrame(columns)


def _list_references(text: str) -> list[str]:
    return list(map(format_reference, find_cited_keys(text)))


def _format_cell(value: Any) -> str:
    if isinstance(value, ConfidenceInterval):
        return format_score(value)
    if value is None or pd.isna(value):
        return "n/a"
    return format_score(value) if isinstance(value, float) else str(value)


def _format_heading(name: str) -> str:
    if "." in name:  # a config key
        return name
    return HEADINGS.get(name) or format_metric(name, capitalize=True)


def _to_data_uri(suffix: str, image: bytes) -> str:
    mime_subtype = "svg+xml" if suffix == "svg" else suffix
    return f"data:image/{mime_subtype};base64,{base64.b64encode(image).decode()}"
