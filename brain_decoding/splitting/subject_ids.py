"""Recognise subject ids that name one person's sessions or runs."""

import re

from brain_decoding.readers.manifest import normalize_subject_id

_SEPARATOR = r"[-_./ ]"
_END = r"(?![a-z0-9])"
SESSION_PATTERN = re.compile(
    rf"(?:{_SEPARATOR}|(?<=\d))"
    rf"(?:(?-i:ses)-[a-z0-9]+|(?:session|visit|timepoint){_SEPARATOR}?\d+){_END}"
    rf"|^(?:ses|session|visit){_SEPARATOR}?\d+{_SEPARATOR}(?=sub)",
    re.IGNORECASE,
)
"""What names a session in any id."""
NUMBERED_SESSION_PATTERN = re.compile(
    rf"(?:(?:{_SEPARATOR}|(?<=\d))(?:ses|sess|run|tp|wave|day|mr){_SEPARATOR}?\d{{1,2}}"
    rf"|{_SEPARATOR}(?:(?:run|task|acq|dir)-[a-z0-9]+|v\d_mr"
    rf"|(?:pre|post|test|retest|baseline|follow-?up)\d?$)){_END}",
    re.IGNORECASE,
)
"""What names a session or a run after a person's number. In control_run7, 7 may be the person."""
SCAN_PATTERN = re.compile(rf"^(sub[a-z]*{_SEPARATOR}?\d+){_SEPARATOR}(?:scan|v)-?\d+$", re.I)
"""A scan number after an explicit subject number. In site1_scan7, 7 may be the person."""


def parse_person_id(subject: str) -> str:
    """Return a subject id without its session and run: "01" for sub-01_ses-2 and 01_visit1."""
    person = SESSION_PATTERN.sub("", subject)
    digit = re.search(r"\d", person)
    start = digit.end() if digit else len(person)
    while match := NUMBERED_SESSION_PATTERN.search(person, start):
        person = person[: match.start()] + person[match.end() :]
    return normalize_subject_id(SCAN_PATTERN.sub(r"\1", person) or subject)
