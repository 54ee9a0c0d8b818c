"""Keeps a task's result in scratch as JSON, so that a rerun need not do the task again."""

import json
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, dataclass
from typing import Any, Generic, TypeVar

from isal.isal_zlib import crc32

from daskload.core.digests import checksum
from daskload.jobs.runner.progress import report_reused
from daskload.storage.destination import Run
from daskload.storage.errors import MissingFileError
from daskload.storage.manifest import Part

Result = TypeVar("Result")


@dataclass(frozen=True, slots=True)
class ResumableTask(Generic[Result]):
    run: Run
    name: str
    work: Callable[..., Result]
    # Rebuilds the result, or raises MissingFileError if what it describes is gone.
    from_json: Callable[[Any], Result]

    def __call__(self, *inputs: Any) -> Result:
        receipt = self.run.scratch / f"{self.name}.json"
        with suppress(MissingFileError, ValueError):
            kept, expected = json.loads(receipt.read())
            if checksum(kept) == expected:
                reused = self.from_json(kept)
                report_reused()
                return reused
        self.run.claim.check()
        result = self.work(*inputs)
        plain = json.loads(json.dumps(result, default=asdict))
        self.run.write(receipt, json.dumps([plain, checksum(plain)]).encode())
        return result


def surviving_part(run: Run, fields: dict[str, Any]) -> Part:
    """Read a part's receipt, and raise MissingFileError unless the part is still sound.

    A failed run removes its parts but keeps their receipts, and a power cut may spoil both.
    """
    part = Part.from_json(fields)
    extents = [part.footer, *(extent for group in part.row_groups for extent in group.extents)]

    def is_sound(data: bytes) -> bool:
        return all(crc32(memoryview(data)[e.start : e.stop]) == e.crc32 for e in extents)

    aside = run.aside(part.name)
    file = aside if aside.exists() else run.folder / part.name  # the commit may have begun
    if not file.read_into(bytearray(part.n_bytes), 0, is_sound):
        raise MissingFileError(part.name)
    return part
