"""Refuses labels, or a field's file, whose row names show another order than the features' do."""

from collections.abc import Iterator, Sequence

import pyarrow as pa

from daskload.segments.builtin import ROW_NAME
from daskload.sources.interface import Source, Values
from daskload.support.errors import InputError

_N_COMPARED = 10_000  # of the first rows


def refuse_other_row_names(features: Sequence[Source], others: Sequence[Source]) -> None:
    """Rows match by position. Names that the features do not have say nothing about the order."""
    import pyarrow.compute as pc  # slow to import

    n_paired = len(features) if len(features) == len(others) else 1
    for source, other in zip(features[:n_paired], others, strict=False):
        theirs = _first_names(other)
        ours = _first_names(source) if len(theirs) else theirs
        n_rows = min(len(ours), len(theirs))
        ours, theirs = ours[:n_rows], theirs[:n_rows]
        misplaced = ours.filter(pc.not_equal(ours, theirs))
        if not len(misplaced):
            continue
        n_found = sum(pc.is_in(names, misplaced).true_count for names in _names(other))
        if 2 * n_found > len(misplaced):
            row = pc.not_equal(ours, theirs).index(True).as_py()
            raise InputError(
                f"{other.name} has the row names of {source.name} in another order: row {row} "
                f"(counting from 0) is {theirs[row].as_py()!r:.80}, and not "
                f"{ours[row].as_py()!r:.80}. Rows match by position, so save it in their order."
            )


def _first_names(source: Source) -> pa.Array:
    found, n_found = [pa.nulls(0, pa.large_string())], 0
    for names in _names(source):
        found.append(names)
        n_found += len(names)
        if n_found >= _N_COMPARED:
            break
    return pa.concat_arrays(found)[:_N_COMPARED]


def _names(source: Source) -> Iterator[pa.Array]:
    for piece in source.name_pieces:
        for chunk in piece.read():
            names = chunk.fields[ROW_NAME]
            assert isinstance(names, Values)
            yield names.data
