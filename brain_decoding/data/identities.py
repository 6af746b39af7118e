"""Recognise a run's subjects in other data, without storing their ids."""

import base64
import hashlib
import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from brain_decoding.core.samples import SampleSet
from brain_decoding.core.split_plan import GroupColumn
from brain_decoding.readers.manifest import normalize_subject_id
from brain_decoding.splitting.groups import SUBJECT_COLUMN, compute_group_names
from brain_decoding.splitting.patch_keys import compute_patch_keys
from brain_decoding.splitting.runs import compute_run_identifiers, get_group_values, list_person_ids
from brain_decoding.splitting.scan_index import (
    compute_segment_ids,
    compute_signatures,
    list_segments,
)
from brain_decoding.splitting.subject_ids import parse_person_id

MIN_MATCH_COUNT = 4
MIN_MATCH_FRACTION = 1 / 3
"""Of the signature's keys that a copy of the sample's length would hold."""
SERIAL_ID_PATTERN = re.compile(
    r"(?P<prefix>(?:s|sbj|sub|subj|subject|p|pp|participant|id|pt|pat|patient|pilot|c|con|ctrl"
    r"|control|hc|f|fam|family|site)?[-_ ]?)(?P<number>0*\d{1,3})",
    re.IGNORECASE,
)
"""An id that many unrelated data sets use: a number below 1000, after at most a generic word."""


@dataclass(frozen=True)
class IdentitySet:
    """Salted hashes of subject ids, group values, sample digests and scan signatures.

    It stores no id in plain text, but can test whether any given id is a member.

    Attributes:
        salt: Differs between data sets, so that two checkpoints' subjects cannot be linked.
        hashes: The sorted hashes, joined by spaces: torch saves many separate strings slowly.
        group_column: The column that the group values come from.
        signatures: For each series, in Base64 and joined by spaces: its frame count, and 32-bit
            hashes of its signature keys. They identify a copy, and are too few to restore it.
        has_runs: Whether it is of a within-subject model, and also holds the keys of runs.
        shares_ids: Whether an equal id or group value in other data is a member. For an encoder
            from another cohort it is False, or None: only in data that `recognizes_cohort`.
    """

    salt: str
    hashes: str
    group_column: str = "subject"
    signatures: str = ""
    has_runs: bool = False
    shares_ids: bool | None = True

    @classmethod
    def from_identifiers(
        cls, identifiers: Iterable[str], salt: str, group_column: str = "subject"
    ) -> Self:
        """Hash sample digests, and subject ids with and without their sessions; skip blanks."""
        names = {name for given in identifiers if given for name in (given, parse_person_id(given))}
        hashes = {_hash_identifier(name, salt) for name in names}
        return cls(salt, " ".join(sorted(hashes)), group_column)

    @classmethod
    def from_samples(cls, samples: SampleSet, indices: np.ndarray, column: GroupColumn) -> Self:
        """Hash the subjects, groups, digests and signatures of the samples at `indices`."""
        salt, encoded = samples.fingerprint, []
        if samples.kind == "series":
            signatures = compute_signatures(samples)
            for segment in np.unique(compute_segment_ids(samples)[indices]):
                frame_count, keys = signatures[segment]
                words = np.append(frame_count, np.unique(_hash_keys(keys, salt))).astype("<u4")
                encoded.append(base64.b64encode(words.tobytes()).decode())
        name = "subject" if column.divides_subjects else column.name
        rows = [*_list_identifiers(samples, GroupColumn(name)), *_list_identifiers(samples, column)]
        if column.within:
            rows.append(_list_within_identifiers(samples, column.within))
        identities = cls.from_identifiers(
            set(np.array(rows)[:, indices].ravel().tolist()), salt, name
        )
        signatures_text = " ".join(sorted(encoded))
        return replace(identities, signatures=signatures_text, has_runs=column.divides_subjects)

    def contains(self, identifiers: np.ndarray) -> np.ndarray:
        """Return whether each of `identifiers`, of any shape, is a member."""
        members, distinct = set(self.hashes.split()), np.unique(identifiers).tolist()
        matches = [name for name in distinct if _hash_identifier(name, self.salt) in members]
        return np.isin(identifiers, matches)

    def match_samples(self, samples: SampleSet, column: GroupColumn = SUBJECT_COLUMN) -> np.ndarray:
        """Return whether each sample's group has a member: a subject, a group value or a scan.

        Args:
            samples: The samples to look up.
            column: The groups of the model that asks. If both it and this set are of one subject,
                runs are matched instead of subjects. They differ for another run's encoder.
        """
        if not (self.has_runs and column.divides_subjects):
            column = GroupColumn(self.group_column)
        is_match = np.zeros(len(samples), bool)
        if self.shares_ids or (self.shares_ids is None and self.recognizes_cohort(samples)):
            is_match = self.contains(_list_identifiers(samples, column)).any(axis=0)
        is_match |= self._match_scans(samples, ~is_match)
        groups = compute_group_names(samples, column)
        return np.isin(groups, groups[is_match])

    def list_common_ids(self, samples: SampleSet) -> list[str]:
        """Return the person ids and group values of `samples` that are members."""
        identifiers = _list_identifiers(samples, GroupColumn(self.group_column))[1:]
        if samples.has_inferred_groups:  # the names of clusters identify nobody
            return []
        members = np.unique(identifiers[self.contains(identifiers)]).tolist()
        names = (name.removeprefix(f"{self.group_column}=") for name in members)
        return sorted(set(map(parse_person_id, names)))

    def recognizes_cohort(self, samples: SampleSet) -> bool:
        """Return whether `samples` have a member's scan, or its id if that is no serial number."""
        if not all(map(SERIAL_ID_PATTERN.fullmatch, self.list_common_ids(samples))):
            return True
        return bool(self._match_scans(samples, np.ones(len(samples), bool)).any())

    def find_outside_samples(self, samples: SampleSet, within: str) -> np.ndarray:
        """Return whether each sample has a value of the column `within` that no member has."""
        identifiers = _list_within_identifiers(samples, within)
        return (identifiers != "") & ~self.contains(identifiers)

    def _match_scans(self, samples: SampleSet, is_selected: np.ndarray) -> np.ndarray:
        """Return whether each sample is a member's scan. Only selected ones are tried as copies."""
        is_match = self.contains(samples.digests)
        if self.signatures and samples.kind == "series":
            is_match |= self._match_signatures(samples, is_selected & ~is_match)
        return is_match

    def _match_signatures(self, samples: SampleSet, is_selected: np.ndarray) -> np.ndarray:
        """Return whether each selected sample's run is a rescaled or trimmed copy of a member."""
        words = [np.frombuffer(base64.b64decode(text), "<u4") for text in self.signatures.split()]
        frame_counts, sizes = np.array([(row[0], len(row) - 1) for row in words]).T
        stored = np.concatenate([row[1:] for row in words])
        order = stored.argsort()
        stored, owners = stored[order], np.repeat(np.arange(len(words)), sizes)[order]
        segment_ids, segments, matches = compute_segment_ids(samples), list_segments(samples), []
        for segment in np.unique(segment_ids[is_selected]):
            hashes = np.unique(_hash_keys(compute_patch_keys(segments[segment])[0], self.salt))
            starts, stops = (stored.searchsorted(hashes, side) for side in ("left", "right"))
            hits = [owners[starts[i] : stops[i]] for i in np.flatnonzero(starts < stops)]
            members, counts = np.unique(np.concatenate([owners[:0], *hits]), return_counts=True)
            expected = sizes[members] * (len(segments[segment]) / frame_counts[members]).clip(max=1)
            if (counts >= np.maximum(MIN_MATCH_COUNT, MIN_MATCH_FRACTION * expected)).any():
                matches.append(segment)
        return np.isin(segment_ids, matches)


def _list_identifiers(samples: SampleSet, column: GroupColumn) -> np.ndarray:
    """Return the digests, with runs or with subjects, persons and other groups, (rows, samples)."""
    if column.divides_subjects:
        runs = compute_run_identifiers(samples, column.name, str(column.within))
        return np.array([samples.digests, runs])
    rows = [samples.digests, samples.get_column("subject"), list_person_ids(samples)]
    if column.name != "subject":
        values = get_group_values(samples, column.name)
        rows.append(np.where(values == "", "", f"{column.name}=" + values))
    return np.array(rows)


def _list_within_identifiers(samples: SampleSet, within: str) -> np.ndarray:
    values = list_person_ids(samples) if within == "subject" else get_group_values(samples, within)
    return np.where(values == "", "", f"within {within}=" + values)


def _hash_identifier(identifier: str, salt: str) -> str:
    data = normalize_subject_id(identifier).encode(errors="surrogatepass")
    return hashlib.blake2b(data, key=salt.encode(), digest_size=10).hexdigest()


def _hash_keys(keys: np.ndarray, salt: str) -> np.ndarray:
    """Multiply-shift hashing to 32 bits, with a multiplier that depends on `salt`."""
    multiplier = np.uint64(int(_hash_identifier("signature", salt)[:16], 16) | 1)
    return (keys * multiplier >> np.uint64(32)).astype(np.uint32)
