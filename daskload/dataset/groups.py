"""Splits that keep the rows of each group, which share a field's value, in one piece.

Each value has a seeded 64-bit hash, and a piece takes a run of hashes. Saved splits depend on every
bit of that hash: docs/format.md specifies it.
"""

import hashlib
from collections.abc import Callable, Sequence

import numpy as np
import pyarrow as pa

from daskload.dataset.fields import field_type
from daskload.dataset.view import View
from daskload.segments.concatenation import Concatenation
from daskload.support.arrays import Array
from daskload.table.arrow import text_of
from daskload.table.categories import as_strings, codes_of
from daskload.table.row_set import RowSet
from daskload.table.rows import Column, Rows
from daskload.table.schema import CategoryType, DenseType, TextType
from daskload.table.string_index import text_hashes

Hashing = Callable[[Rows], Array]
_BUCKET_BITS = 16


def stable_groups(view: View, field: str, fractions: Array, seed: int) -> list[RowSet]:
    """The runs are shares of all possible hashes, so no row has a say in another's piece."""
    ends = np.cumsum(fractions / fractions.sum())[:-1]
    firsts = [int(end * 2**64) for end in ends.tolist() if end < 1]
    hashing, is_hit = _hashing(view, field, seed), np.zeros(2**_BUCKET_BITS, bool)

    def noting(rows: Rows) -> Array:
        hashes = hashing(rows)
        is_hit[hashes >> np.uint64(64 - _BUCKET_BITS)] = True
        return hashes

    pieces = _dealt(view, field, noting, firsts, len(fractions))
    if _has_a_gap(np.flatnonzero(is_hit)):
        raise ValueError(
            f"These rows are one piece of a split by {field!r} with seed={seed}, so the same seed "
            "would not give the sizes asked for. Pass another seed, or make all pieces at once."
        )
    return pieces


def _has_a_gap(buckets: Array) -> bool:
    """One that chance would leave less than once in 10^12 times."""
    widest = (np.diff(buckets, prepend=-1, append=2**_BUCKET_BITS).max() - 1) / 2**_BUCKET_BITS
    return bool((len(buckets) + 1) * (1 - widest) ** len(buckets) < 1e-12)


def nearest_groups(view: View, field: str, sizes: Sequence[float], seed: int) -> list[RowSet]:
    """The runs are cut where the pieces come nearest to these sizes."""
    hashing, hashes, n_read = _hashing(view, field, seed), np.empty(view.n_rows, np.uint64), 0
    for found in view.scan([field], hashing):
        hashes[n_read : n_read + len(found)] = found
        n_read += len(found)
    hashes.sort()
    is_edge = np.ones(len(hashes) + 1, bool)
    np.not_equal(hashes[1:], hashes[:-1], out=is_edge[1:-1])
    edges = np.flatnonzero(is_edge)
    if len(edges) - 1 < np.count_nonzero(sizes):
        raise ValueError(
            f"The field {field!r} has {len(edges) - 1} value(s) here, so some of the "
            f"{len(sizes)} pieces would be empty. Ask for fewer, group by another field, or leave "
            "out groups=."
        )
    cuts = edges[_nearest_edges(edges, sizes)]
    firsts = hashes[cuts[cuts < len(hashes)]].tolist()
    del hashes, is_edge, edges
    return _matched(_dealt(view, field, hashing, firsts, len(sizes)), sizes)


def _matched(runs: list[RowSet], sizes: Sequence[float]) -> list[RowSet]:
    """One large group can fall to a small piece. The pieces then trade runs, by size."""
    lengths = np.array([len(run) for run in runs])
    by_size = np.empty(len(runs), int)
    by_size[np.argsort(sizes, kind="stable")] = np.argsort(lengths, kind="stable")
    gain = np.abs(lengths - sizes).sum() - np.abs(lengths[by_size] - sizes).sum()
    return [runs[number] for number in by_size] if gain >= 1 else runs


def _nearest_edges(edges: Array, sizes: Sequence[float]) -> list[int]:
    """Where each piece but the first starts. One that should have rows gets a group at least."""
    numbers, n_after = [0], int(np.count_nonzero(sizes))
    for size, end in zip(sizes[:-1], np.cumsum(sizes), strict=False):
        after = int(np.clip(np.searchsorted(edges, int(end), "right"), 1, len(edges) - 1))
        nearest = after - int(end - edges[after - 1] <= edges[after] - end)
        n_after -= size > 0
        least, most = numbers[-1] + (size > 0), len(edges) - 1 - n_after
        numbers.append(min(max(nearest, least), most) if size else numbers[-1])
        numbers[-1] = numbers[-1] if n_after else most
    return numbers[1:]


def _dealt(
    view: View, field: str, hashing: Hashing, firsts: list[int], n_pieces: int
) -> list[RowSet]:
    """`firsts` has the least hash of each piece but the first."""
    starts = np.array(firsts, np.uint64)
    found = view.scan([field], lambda r: (r.ids, np.searchsorted(starts, hashing(r), "right")))
    return RowSet.of_pieces(found, n_pieces, view.segment.n_source_rows)


def _hashing(view: View, field: str, seed: int) -> Hashing:
    """A value hashes as its text, so neither its type nor its code matters. A null is ""."""
    type = field_type(view.segment, field)
    if isinstance(view.segment, Concatenation) and view.segment.fixes(field):
        raise ValueError(
            f"The categories of {field!r} were fixed, which makes one group of all other values. "
            "Split first, and then fix each piece's, with like or concat."
        )
    if isinstance(type, CategoryType):
        _refuse_two_spellings(view, field)
        strings = pa.concat_arrays(
            [view.segment.categories(field), pa.array([""], pa.large_string())]
        )
        by_code = _hashes(text_of(strings), seed)
        return lambda rows: by_code[rows.columns[field].values]
    if isinstance(type, TextType):
        return lambda rows: _hashes(rows.columns[field], seed)
    if isinstance(type, DenseType) and type.width is None:
        return lambda rows: _hashes(_as_text(rows.columns[field], type, field), seed)
    raise ValueError(f"groups takes a field with one value a row, and {field!r} is a {type}.")


def _refuse_two_spellings(view: View, field: str) -> None:
    """Release 0.2 kept `7.0` in a CSV file as that text, where `7` is stored for it today."""
    import pyarrow.compute as pc  # slow to import

    for _, member in view.segment.members if len(view.segment.members) > 1 else ():
        own = member.categories(field)
        if not pc.all(pc.match_substring_regex(own, r"^-?\d+\.0$")).as_py():
            continue
        places = codes_of(pc.utf8_slice_codeunits(own, 0, -2), view.segment.categories(field))
        if places.max() >= 0:
            text = own[places.argmax()].as_py()
            raise ValueError(
                f"The field {field!r} has {text!r} in {member.name} and {text[:-2]!r} in another "
                "member, which would be two groups. Convert the first again, with overwrite=True."
            )


def _as_text(column: Column, type: DenseType, field: str) -> Column:
    values = np.asarray(column.values).view(type.dtype)
    if type.is_time:
        values = values.astype(f"{values.dtype.kind}8[ns]").view(np.int64)
    elif values.dtype.kind in "bf":
        values = values.astype(np.float64)
    try:
        return text_of(as_strings(pa.array(values)).fill_null(""))
    except pa.ArrowInvalid as error:
        raise ValueError(
            f"The field {field!r} cannot name groups: {error}. Store it as integers or text."
        ) from None


def _hashes(text: Column, seed: int) -> Array:
    key = np.frombuffer(hashlib.sha256(f"groups/{seed}".encode()).digest(), "<u8")[0]
    return text_hashes(text, int(key))
