"""Tells whether two datasets' row ids stand for the same rows. Ids count from 0 in every dataset.

A dataset's source rows are those of its originals, in turn (see `provenance.py`). An original is
known in three ways, each of which outlasts something that the others do not:

| Mark     | Stays the same when                                              |
|----------|------------------------------------------------------------------|
| id       | its folder is copied, or fields are added                        |
| source   | the same files are converted or opened again, with any keywords  |
| contents | those files have moved, and are read with the same keywords      |

Each kind of mark is hashed over all originals. So an identity is small however many there are, and
shows no address.
"""

from __future__ import annotations

import hashlib
import json
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple
from weakref import WeakKeyDictionary

from daskload.segments.concatenation import PARALLEL_MEMBERS
from daskload.segments.interface import Segment
from daskload.segments.provenance import PROVENANCE, Marks, marks_of
from daskload.support.threads import in_parallel

IDENTITY_KEY = b"daskload.rows"  # in the metadata of what `ResultWriter` writes


class RowIdentity(NamedTuple):
    n_source_rows: int
    marks: dict[str, str]  # of the kinds that every original has
    unordered: int  # a hash of the originals' ids, which is the same in any order

    def __hash__(self) -> int:
        return self.unordered

    @classmethod
    def from_json(cls, text: bytes) -> RowIdentity:
        recorded = json.loads(text)
        return cls(recorded["n_source_rows"], recorded["marks"], recorded["unordered"])

    def to_json(self) -> str:
        return json.dumps(self._asdict())

    def matches(self, other: RowIdentity) -> bool:
        if self.n_source_rows != other.n_source_rows:
            return False
        if self.marks.items() & other.marks.items():
            return True
        # A copy by an earlier release did not record whose rows it has. They may be the other's.
        is_known = "source" in self.marks and "source" in other.marks
        return not is_known and not self.is_reordering_of(other)

    def is_reordering_of(self, other: RowIdentity) -> bool:
        """Whether both have the same originals, but not in the same order."""
        return self.unordered == other.unordered and self.marks["id"] != other.marks["id"]


_of_batches: WeakKeyDictionary[Segment, RowIdentity] = WeakKeyDictionary()


def identity_of(segment: Segment) -> RowIdentity:
    """Computes the identity that results record."""
    return growing_identities(segment, with_contents=True)[-1]


def identity_for_batches(segment: Segment) -> RowIdentity:
    """Leaves out the contents, for which a loader would have to read from every file of a table."""
    if segment not in _of_batches:
        _of_batches[segment] = growing_identities(segment, with_contents=False)[-1]
    return _of_batches[segment]


def growing_identities(segment: Segment, *, with_contents: bool) -> list[RowIdentity]:
    """Computes the identity of the first original, of the first two, and so on up to all."""
    identities: list[RowIdentity] = []
    n_rows = unordered = 0
    for n_own_rows, own in _originals(segment, with_contents):
        before = identities[-1].marks if identities else dict.fromkeys(own, "")
        marks = {kind: _digest(before[kind] + own[kind]) for kind in before if kind in own}
        n_rows += n_own_rows
        unordered = (unordered + int(_digest(own["id"]), 16)) % 2**48
        identities.append(RowIdentity(n_rows, marks, unordered))
    return identities


def _originals(segment: Segment, with_contents: bool) -> Iterator[tuple[int, Marks]]:
    members = [member.segment for member in segment.members]
    read = partial(marks_of, with_contents=with_contents)
    must_read = with_contents or any(PROVENANCE in member.side_digests for member in members)
    if must_read and len(members) > 1:
        found = list(in_parallel(read, members, PARALLEL_MEMBERS))
    else:
        found = [read(member) for member in members]
    for originals in found:
        yield from originals


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]
