"""Writes and reads the scratch files of the count and the merge, which are lists of sections."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import pyarrow as pa
from isal.isal_zlib import crc32

from daskload.core.arrays import offsets_of
from daskload.storage.destination import Run


class Sections(NamedTuple):
    """Some consecutive sections of a scratch file."""

    name: str
    edges: list[int]
    crc32s: list[int]

    @classmethod
    def write(cls, run: Run, name: str, sections: Sequence[Any]) -> Sections:
        run.write(run.scratch / name, *sections)
        edges = offsets_of([len(section) for section in sections]).tolist()
        return cls(name, edges, [crc32(section) for section in sections])

    @property
    def n_bytes(self) -> int:
        return self.edges[-1] - self.edges[0]

    def only(self, start: int, stop: int) -> Sections:
        return Sections(self.name, self.edges[start : stop + 1], self.crc32s[start:stop])

    def read(self, run: Run) -> list[pa.Buffer]:
        buffer = pa.allocate_buffer(self.n_bytes)
        spans = [slice(a - self.edges[0], b - self.edges[0]) for a, b in pairwise(self.edges)]

        def is_sound(data: Any) -> bool:
            return [crc32(memoryview(data)[span]) for span in spans] == self.crc32s

        if self.n_bytes:
            run.read_scratch(self.name, memoryview(buffer).cast("B"), self.edges[0], is_sound)
        return [buffer[span] for span in spans]


def packed(columns: Mapping[str, pa.Array]) -> pa.Buffer:
    """Makes a section of some equally long arrays."""
    batch = pa.RecordBatch.from_arrays(list(columns.values()), list(columns))
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, batch.schema) as writer:
        writer.write_batch(batch)
    return sink.getvalue()


def unpacked(section: pa.Buffer) -> pa.RecordBatch:
    return pa.ipc.open_stream(section).read_next_batch()
