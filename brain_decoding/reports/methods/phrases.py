"""Phrases for quantities that differ between a condition's models, or between its runs."""

from collections.abc import Iterable


def format_range(values: Iterable[float], noun: str = "") -> str:
    """Return the extremes of `values`, as in "3 to 5 folds" or "1 fold"."""
    low, high = min(values := list(values)), max(values)
    text = f"{high:.7g}" if low == high else f"{low:.7g} to {high:.7g}"
    return f"{text} {noun}{'' if text == '1' else 's'}" if noun else text


def join_phrases(phrases: Iterable[str]) -> str:
    """Join the nonempty `phrases` as in "a, b and c"."""
    items = list(filter(None, phrases))
    return " and ".join(filter(None, [", ".join(items[:-1]), *items[-1:]]))


def join_sentences(*sentences: str) -> str:
    """Join the nonempty `sentences`."""
    return " ".join(filter(None, sentences))


def qualify_statement(text: str, applies: Iterable[object], noun: str = "models") -> str:
    """Return `text`, with a count if it applies to only some items; "" if it applies to none."""
    flags = list(map(bool, applies))
    if all(flags) or not any(flags):
        return text if any(flags) else ""
    return f"{text} (in {sum(flags)} of {len(flags)} {noun})"
