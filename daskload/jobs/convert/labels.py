"""Makes a matrix of a column of labels: ids, names, or a yes and a no.

Which of these it holds, and each name's id, must be settled for all sources at once.
"""

from __future__ import annotations

import logging
from collections.abc import Callable, Sequence, Set
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from daskload.core.errors import InputError
from daskload.formats.source import (
    Awaiting,
    Chunk,
    Entries,
    Piece,
    ReadOptions,
    Shape,
    Source,
    Values,
)
from daskload.formats.tables.column_choice import parts_of
from daskload.formats.tables.labels import by_id, by_name, yes_or_no
from daskload.jobs.categories import distinct_strings
from daskload.jobs.runner.runner import Runner, Task
from daskload.jobs.runner.shared import SharedStrings
from daskload.jobs.stacking import map_chunks
from daskload.storage.destination import Run

# Takes a source's name and a column's, with some values of that column.
Encoding = Callable[[str, str | None, Values], Entries]
_MOST_IDS_FOR_A_LABEL = 100  # sparser numbers, such as years, are names and not ids
_OTHER = 2  # stands for any number but -1, 0 and 1


def encode_labels(
    sources: list[Source],
    field: str,
    options: ReadOptions,
    names: Sequence[str] | None,
    runner: Runner,
    run: Run | None,
) -> tuple[list[Source], list[str] | None]:
    """Make the sources give their labels as a matrix. Also returns any names that were found."""
    columns = [(source, source.label_column) for source in sources if source.label_column]
    if not columns:
        return sources, None
    pieces = [(source.name, piece) for source, column in columns for piece in column.pieces]
    spans = [column.span for _, column in columns]
    shape = Shape(None, has_values=False)
    found = None
    encoding: Encoding
    texts = [source for source, column in columns if column.is_text]
    if texts:
        other = next((s for s in sources if not any(s is text for text in texts)), None)
        if other:
            raise InputError(
                f"The labels are text in {texts[0].name} but numbers in {other.name}. Save them "
                "alike in every file."
            )
        if names is None:
            known = _as_found(distinct_strings(pieces, field, runner), texts[0], options)
        else:
            known = pa.array(names, pa.large_string())
        encoding = partial(_by_shared_name, SharedStrings(known, run))
        found = known.to_pylist()
        shape = shape._replace(n_columns=len(known))
    else:
        no = _number_for_no(spans, pieces, field, options, runner)
        if no is None:
            encoding = partial(by_id, options)
            shape = shape._replace(zero_may_mean_no=True)
        else:
            encoding = partial(yes_or_no, no)
            shape = shape._replace(n_columns=1)
    return [_encoded(source, field, shape, encoding) for source in sources], found


def _by_shared_name(names: SharedStrings, file: str, column: str | None, values: Values) -> Entries:
    return by_name(names.get(), file, column, values)


def _as_found(names: pa.Array, source: Source, options: ReadOptions) -> pa.Array:
    """Order the names that were found. Ids between separators keep their own columns."""
    import pyarrow.compute as pc  # slow to import

    if not len(names):
        return names
    if not parts_of(options.columns):
        if 2 * pc.match_substring(names, "|").true_count > len(names) and source.label_column:
            logging.getLogger("daskload").warning(
                "Most labels in %s hold a '|', and each is taken whole. If a cell lists several, "
                "pass label_columns={'indices': %r, 'separator': '|'}.",
                source.name,
                source.label_column.name,
            )
        return names
    if pc.match_substring_regex(names, r"^(0|[1-9]\d{0,8})$").false_count:
        return names
    ids = np.sort(np.asarray(names.cast(pa.int64())))
    base = options.feature_base or 0
    n_ids = options.n_features or int(ids[-1]) + 1 - base
    is_numbering = options.n_features is not None or n_ids <= _MOST_IDS_FOR_A_LABEL * len(ids)
    if is_numbering and base <= ids[0] and ids[-1] < base + n_ids:
        ids = np.arange(base, base + n_ids)
    return pa.array(ids).cast(pa.large_string())


def _number_for_no(
    spans: list[tuple[float, float] | None],
    pieces: list[tuple[str, Piece | Awaiting]],
    field: str,
    options: ReadOptions,
    runner: Runner,
) -> int | None:
    """Find the number that says no in a column of yes and no. Returns None if it holds ids.

    That is -1 beside +1; or 0, if there is one label and no sign that 0 is its id.
    """
    zero_means_no = options.n_features == 1 and options.feature_base is None

    def could_be_yes_or_no(numbers: Set[float]) -> bool:
        return numbers <= {-1, 1} or (zero_means_no and numbers <= {0, 1})

    if all(spans):  # the files' own statistics may settle it
        ends = {end for span in spans for end in span or ()}
        if not could_be_yes_or_no(ends):
            return None
        if -1 not in ends:
            return 0 if zero_means_no else None
    first = pieces[0][1] if pieces else None
    if first is not None and not isinstance(first, Awaiting):
        seen = _numbers_in(first, field, most_chunks=1)
        if not could_be_yes_or_no(seen):  # as nearly always, which spares the pass
            return None
        if zero_means_no and 0 in seen:  # any number but 0 and 1 is then refused as it is read
            return 0
    tasks = [
        Task(partial(_numbers_in_block, piece.make_piece, field), piece.n_bytes, needs=piece.block)
        if isinstance(piece, Awaiting)
        else Task(partial(_numbers_in, piece, field), piece.n_bytes)
        for _, piece in pieces
    ]
    seen = set[int]().union(*runner.run("labels", tasks))
    if not could_be_yes_or_no(seen):
        return None
    if -1 in seen:
        return -1
    return 0 if zero_means_no else None


def _numbers_in(piece: Piece, field: str, most_chunks: int | None = None) -> set[int]:
    """Collect which of -1, 0, 1 and any other number a piece's labels have."""
    seen = set[int]()
    for number, chunk in enumerate(piece.read(), 1):
        values = chunk.fields[field]
        assert isinstance(values, Values)
        numbers = values.data.astype(np.float64)
        seen.update(np.unique(np.where(np.isin(numbers, (-1, 0, 1)), numbers, _OTHER)).tolist())
        if number == most_chunks or _OTHER in seen:
            break
    return seen


def _numbers_in_block(make_piece: Callable[[Any], Piece], field: str, block: Any) -> set[int]:
    return _numbers_in(make_piece(block), field)


def _encoded(source: Source, field: str, shape: Shape, encoding: Encoding) -> Source:
    if source.label_column is None:
        return source
    encode = partial(encoding, source.name, source.label_column.name)
    source = map_chunks(source, partial(_encode_chunk, field, encode))
    readers = {**source.readers}
    if field in readers:
        readers[field] = _EncodedReader(readers[field].columns, shape, readers[field].read, encode)
    return replace(source, fields={**source.fields, field: shape}, readers=readers)


def _encode_chunk(field: str, encode: Callable[[Values], Entries], chunk: Chunk) -> Chunk:
    values = chunk.fields.get(field)
    if not isinstance(values, Values):
        return chunk
    return chunk._replace(fields={**chunk.fields, field: encode(values)})


@dataclass(frozen=True, slots=True)
class _EncodedReader:
    columns: tuple[str, ...]
    shape: Shape
    read_values: Callable[[pa.RecordBatch, int], Any]
    encode: Callable[[Values], Entries]

    def read(self, batch: pa.RecordBatch, first_row: int) -> Entries:
        return self.encode(self.read_values(batch, first_row))
