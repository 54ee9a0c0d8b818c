"""The arguments of `convert`, checked."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from daskload.core.arguments import flag, optional_whole_number, whole_number
from daskload.core.bijection import RowOrder
from daskload.jobs.convert.options import ConvertOptions
from daskload.jobs.convert.sources import Sources
from daskload.storage.location import Location, Url
from daskload.storage.manifest import Origin
from daskload.storage.writer import MAX_ROW_GROUP_BYTES, ROW_GROUP_BYTES


@dataclass(frozen=True)
class ConvertRequest:
    sources: Sources
    order: RowOrder
    folder: Location
    scratch: Location | None
    range_bytes: int | None
    part_bytes: int | None
    row_group_bytes: int
    origin: Origin

    @classmethod
    def of(cls, source: Any, dest: Url, asked: ConvertOptions) -> ConvertRequest:
        shuffle, seed = flag("shuffle", asked.shuffle), whole_number("seed", asked.seed, minimum=0)
        range_bytes, part_bytes, row_group_bytes = (
            optional_whole_number(name, getattr(asked, name), minimum=1)
            for name in ("range_bytes", "part_bytes", "row_group_bytes")
        )
        storage, scratch = asked.storage_options, asked.scratch
        folder = Location.parse(dest, storage)
        sources = Sources.find(source, asked, folder, storage)
        chosen = sources.chosen | {"shuffle": shuffle} | ({"seed": seed} if shuffle else {})
        chosen |= {"row_group_bytes": row_group_bytes} if row_group_bytes else {}
        fingerprints = [each for input in sources.inputs for each in input.fingerprints()]
        return cls(
            sources=sources,
            order=RowOrder("feistel", seed) if shuffle else RowOrder("identity"),
            folder=folder,
            scratch=None if scratch is None else Location.parse(scratch, storage),
            range_bytes=range_bytes,
            part_bytes=part_bytes,
            row_group_bytes=min(row_group_bytes or ROW_GROUP_BYTES, MAX_ROW_GROUP_BYTES),
            origin={"sources": fingerprints, "options": chosen},
        )
