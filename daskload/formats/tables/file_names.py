"""Adds `file_field=`, a category that names the file or folder that each row came from."""

from __future__ import annotations

import logging
import posixpath
from collections.abc import Iterator, Sized
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from daskload.core.arrays import chunks_of
from daskload.core.categories import as_known, folder_tag
from daskload.core.meaning import Meaning
from daskload.core.schema import CategoryType
from daskload.formats.source import Chunk, Source, Values
from daskload.storage.addresses import place_of

_PIECE_ROWS = 2**22
_CHUNK_ROWS = 2**16

logger = logging.getLogger("daskload")


def with_file_names(
    sources: list[Source], field: str, like: Meaning | None
) -> tuple[list[Source], pa.Array]:
    """Adds the field to each source. Also returns its categories.

    Those are the sources' paths from the folder that holds them all.
    """
    places = [source.folder or source.name for source in sources]
    paths = [posixpath.normpath(f"/{place}") for place in places]
    shared = posixpath.commonpath([posixpath.dirname(path) for path in paths])
    names = [posixpath.relpath(path, shared) for path in paths]
    folder = place_of(places[0]).removesuffix(f"/{names[0]}")
    type = CategoryType(names_files=True, folder=folder_tag(folder))
    categories = pa.array(list(dict.fromkeys(names)), pa.large_string())
    if like is not None and field in like.categories:
        categories = like.categories[field]
        wanted = like.schema[field]
        assert isinstance(wanted, CategoryType)
        strings = as_known(pa.array(names, pa.large_string()), type.folder, wanted, categories)
        names = strings.to_pylist()
        type = wanted
        n_unseen = len(set(names) - set(categories.to_pylist()))
        if n_unseen:
            logger.warning(
                "%s file(s) are new to the field %r of %s, so their rows get the code -1. To keep "
                "their names, give file_field= another name.",
                f"{n_unseen:,}",
                field,
                like.name,
            )
    named = [
        _with_field(source, field, _FileNameReader(name, type))
        for source, name in zip(sources, names, strict=True)
    ]
    return named, categories


def _with_field(source: Source, field: str, reader: _FileNameReader) -> Source:
    spans = chunks_of(source.n_rows, _PIECE_ROWS)
    return replace(
        source,
        fields={**source.fields, field: reader.shape},
        pieces=[*source.pieces, *(_FileNamePiece(field, reader, span) for span in spans)],
        readers={**source.readers, field: reader},
    )


@dataclass(frozen=True, slots=True)
class _FileNameReader:
    name: str
    shape: CategoryType
    columns = ()

    def read(self, batch: Sized, first_row: int) -> Values:
        names = pa.repeat(pa.scalar(self.name, pa.large_string()), len(batch))
        return Values(first_row + np.arange(len(batch)), names)


@dataclass(frozen=True, slots=True)
class _FileNamePiece:
    field: str
    reader: _FileNameReader
    span: slice

    @property
    def n_bytes(self) -> int:
        return int(self.span.stop - self.span.start)

    def read(self) -> Iterator[Chunk]:
        for chunk in chunks_of(self.n_bytes, _CHUNK_ROWS):
            names = self.reader.read(range(chunk.start, chunk.stop), self.span.start + chunk.start)
            yield Chunk({self.field: names}, chunk.stop / self.n_bytes)
