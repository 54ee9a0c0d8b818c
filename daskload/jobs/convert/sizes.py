"""Numbers groups from a list of their sizes, which LightGBM keeps in a file beside the data."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from daskload.core.arrays import Array, chunks_of, offsets_of
from daskload.core.digests import digest
from daskload.core.errors import InputError
from daskload.core.rows import large_strings, numpy_view
from daskload.core.schema import DenseType
from daskload.formats.source import Chunk, ReadOptions, Source, Values
from daskload.formats.tables.field_specs import FieldSpec
from daskload.formats.text.files import BOM, SourceFile
from daskload.jobs.inputs import Input

_PIECE_ROWS = 2**22
_LARGEST = 2**36  # no dataset has more rows
_NUMBER = r"^\+?(\d+\.?\d*|\.\d+)([eE][+-]?\d{1,3})?$"  # NumPy's savetxt writes 5 as 5.0e+00


class _SizeList(NamedTuple):
    name: str
    sizes: Array


@dataclass(frozen=True, slots=True)
class GroupSizes:
    """What the `{"sizes": ...}` of one field lists."""

    field: str
    lists: list[_SizeList]

    @classmethod
    def read(cls, spec: FieldSpec, source_options: Mapping[str, Any] | None) -> GroupSizes:
        """Read the files that the spec names, or take the numbers that it gives."""
        given = spec.file
        items = given if isinstance(given, list | tuple) else [given]
        if not all(isinstance(item, str | os.PathLike) for item in items):
            return cls(spec.name, [_given(spec.name, given)])
        # They are found as files of label ids are, which any text passes for.
        options = ReadOptions().for_labels()
        files = Input.find(given, "ids", options, None, source_options, n_paired=len(items)).files
        return cls(spec.name, [_read(file) for file in files])

    def described(self) -> dict[str, str]:
        """Describe it for a manifest, so that a rerun can tell if the sizes are the same."""
        sizes = np.concatenate([each.sizes for each in self.lists]).astype("<i8")
        return {"form": "sizes", "sizes": digest(sizes.data)}

    def source_for(self, tables: Sequence[Source]) -> Source:
        """Make a source of each row's group. The sizes must add up: file by file, if paired."""
        pairs = [(list(tables), self.lists)]
        if len(tables) == len(self.lists):
            pairs = [([table], [each]) for table, each in zip(tables, self.lists, strict=True)]
        for some_tables, lists in pairs:
            n_rows = sum(table.n_rows for table in some_tables)
            total = sum(int(each.sizes.sum()) for each in lists)
            if total != n_rows:
                raise InputError(
                    f"The sizes in {_name(lists)} add up to {total:,}, and {_name(some_tables)} "
                    f"has {n_rows:,} rows. Give the number of rows in each group, one on a line: "
                    "in one file, or in a file for each source, in their order."
                )
        starts = offsets_of(np.concatenate([each.sizes for each in self.lists]))
        pieces = []
        for rows in chunks_of(int(starts[-1]), _PIECE_ROWS):
            first, stop = np.searchsorted(starts, [rows.start, rows.stop], "right").tolist()
            pieces.append(_NumberPiece(self.field, rows, first, starts[first:stop]))
        return Source(_name(self.lists), int(starts[-1]), {self.field: DenseType("int64")}, pieces)


@dataclass(frozen=True, slots=True)
class _NumberPiece:
    """Gives some rows the numbers of their groups."""

    field: str
    rows: slice
    next_group: int  # the first that starts after the first row
    starts: Array  # of that group and those after it

    @property
    def n_bytes(self) -> int:
        return int(self.rows.stop - self.rows.start)

    def read(self) -> Iterator[Chunk]:
        for chunk in chunks_of(self.n_bytes):
            rows = self.rows.start + np.arange(chunk.start, chunk.stop)
            numbers = self.next_group - 1 + np.searchsorted(self.starts, rows, "right")
            yield Chunk({self.field: Values(rows, numbers)}, chunk.stop / self.n_bytes)


def _read(file: SourceFile) -> _SizeList:
    import pyarrow.compute as pc  # slow to import

    with file.open() as stream:
        text = stream.read().removeprefix(BOM).decode(errors="replace").encode()
    lines = pc.ascii_trim_whitespace(
        pc.split_pattern_regex(large_strings([text]), r"\r\n?|\n").flatten()
    )
    numbers = pc.if_else(pc.match_substring_regex(lines, _NUMBER), lines, "-1")
    is_blank = numpy_view(pc.binary_length(lines), "int64") == 0
    sizes = numpy_view(numbers.cast(pa.float64()), "float64")
    is_unfit = _is_unfit(sizes) & ~is_blank
    if is_unfit.any():
        line = int(is_unfit.argmax())
        raise InputError(
            f"{file}, line {line + 1:,}: {lines[line].as_py()!r:.80} is not a number of rows. Give "
            "one whole number on each line, and no header."
        )
    return _SizeList(str(file), sizes[~is_blank].astype(np.int64))


def _given(field: str, given: Any) -> _SizeList:
    sizes = np.asarray(given)
    if sizes.ndim != 1 or sizes.dtype.kind not in "iuf":
        raise TypeError(
            f"The 'sizes' of the field {field!r} are a file, a list of files, or a list of "
            f"numbers; not {given!r:.80}."
        )
    is_unfit = _is_unfit(sizes)
    if is_unfit.any():
        raise InputError(
            f"Size {is_unfit.argmax():,} (counting from 0) of the field {field!r} is "
            f"{sizes[is_unfit.argmax()]}, which is not a number of rows. Give whole numbers."
        )
    return _SizeList(f"the field {field!r}", sizes.astype(np.int64))


def _is_unfit(sizes: Array) -> Array:
    return np.asarray((sizes != np.floor(sizes)) | (sizes < 0) | (sizes > _LARGEST))


def _name(named: Sequence[Source] | Sequence[_SizeList]) -> str:
    return named[0].name + (f" with {len(named) - 1} more" if len(named) > 1 else "")
