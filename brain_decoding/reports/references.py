"""Author-year citations of the works in references.toml, and the bibliography of a text."""

import tomllib
from functools import cache
from importlib.resources import files
from typing import Any

VENUE_FIELDS = ("journal", "booktitle", "howpublished", "volume", "pages")


def cite(*keys: str) -> str:
    """Return a citation in parentheses, such as "(Holm 1979; Shen et al. 2017)"."""
    return f"({'; '.join(map(format_citation, keys))})"


def format_citation(key: str) -> str:
    """Return a work's authors and year, such as "Ledoit and Wolf 2004"."""
    work = load_references()[key]
    names = [author.partition(",")[0] for author in work["author"]]
    authors = f"{names[0]} et al." if names[2:] or "others" in names else " and ".join(names)
    return work.get("label", f"{authors} {work['year']}")


def find_cited_keys(text: str) -> list[str]:
    """Return the keys of the works that `text` cites, in alphabetical order."""
    return sorted(key for key in load_references() if format_citation(key) in text)


def format_reference(key: str) -> str:
    """Return a work's entry in a reference list."""
    work = load_references()[key]
    authors = ", ".join("et al." if name == "others" else name for name in work["author"])
    venue = ", ".join(str(work[name]) for name in VENUE_FIELDS if name in work)
    text = ". ".join(filter(None, [f"{authors} ({work['year']})", work["title"], venue]))
    return f"{text}. https://doi.org/{work['doi']}" if "doi" in work else f"{text}."


def format_bibtex(key: str) -> str:
    """Return a work's BibTeX entry."""
    fields = dict(load_references()[key])
    entry_type, _ = fields.pop("type"), fields.pop("label", None)
    fields["author"] = " and ".join(fields["author"])
    fields["title"] = f"{{{fields['title']}}}"  # keeps the case of "fMRI" in every style
    if "pages" in fields:
        fields["pages"] = fields["pages"].replace("-", "--")
    lines = "".join(f"  {name} = {{{value}}},\n" for name, value in fields.items())
    return f"@{entry_type}{{{key},\n{lines}}}\n".replace("&", r"\&")


@cache
def load_references() -> dict[str, dict[str, Any]]:
    """Return each work's fields by its key."""
    return tomllib.loads(files(__package__).joinpath("references.toml").read_text(encoding="utf-8"))
