"""`file_field=`: a category that names the file or folder that each row came from."""

import posixpath
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from daskload.sources.interface import Chunk, Source, Values
from daskload.support.arrays import chunks_of
from daskload.table.schema import CategoryType

_PIECE_ROWS = 2**22


def with_file_names(sources: list[Source], field: str) -> tuple[list[Source], pa.Array]:
    """Also returns the categories: each place's path from the folder that holds them all."""
    places = [source.folder or source.name for source in sources]
    paths = [posixpath.normpath(f"/{place}") for place in places]
    shared = posixpath.commonpath(list(map(posixpath.dirname, paths)))
    names = [posixpath.relpath(path, shared) for path in paths]
    named = []
    for source, name in zip(sources, names, strict=True):
        pieces = [_Name(field, name, span) for span in chunks_of(source.n_rows, _PIECE_ROWS)]
        fields = {**source.fields, field: CategoryType(names_files=True)}
        named.append(replace(source, fields=fields, pieces=[*source.pieces, *pieces]))
    return named, pa.array(list(dict.fromkeys(names)), pa.large_string())


@dataclass(frozen=True, slots=True)
class _Name:
    field: str
    name: str
    span: slice

    @property
    def n_bytes(self) -> int:
        return int(self.span.stop - self.span.start)

    def read(self) -> Iterator[Chunk]:
        for chunk in chunks_of(self.n_bytes, 2**16):
            rows = self.span.start + np.arange(chunk.start, chunk.stop)
            names = pa.repeat(pa.scalar(self.name, pa.large_string()), len(rows))
            yield Chunk({self.field: Values(rows, names)}, chunk.stop / self.n_bytes)
