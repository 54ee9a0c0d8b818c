"""Reads a dataset's files. Bytes are checked before use, and a fault names its file."""

from __future__ import annotations

import json
import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from typing import Any

import pyarrow as pa
from isal.isal_zlib import crc32

from daskload.segments.stored.manifest import RESTORE, Extent, Manifest, SideFile, as_dataset_error
from daskload.storage.failures import MissingFileError, StorageError
from daskload.storage.location import Location
from daskload.support.errors import CorruptDatasetError, DatasetError


@dataclass(frozen=True, slots=True)
class Files:
    folder: Location
    dataset_id: str

    def fetch(self, name: str, extents: Sequence[Extent]) -> pa.Buffer:
        """Extents that lie end to end, in one request. Call it within `blaming`."""
        start, stop, file = extents[0].start, extents[-1].stop, self.folder / name

        def is_sound(read: Any) -> bool:
            view = memoryview(read)
            return all(crc32(view[e.start - start : e.stop - start]) == e.crc32 for e in extents)

        if file.names_a_cache:  # a part never changes, so a copy will do if it is sound
            with suppress(StorageError):
                copy = replace(file, is_cached=True)
                if (data := copy.read_range(start, stop, is_sound)) is not None:
                    return pa.py_buffer(data)
        if (data := file.read_range(start, stop, is_sound)) is None:
            raise ValueError(f"bytes {start:,} to {stop:,} fail their checksum")
        return pa.py_buffer(data)

    def read_side_file(self, side: SideFile) -> Any:
        with self.blaming(side.name):
            data = (self.folder / side.name).read(lambda data: crc32(data) == side.crc32)
            if crc32(data) != side.crc32:
                raise ValueError("its checksum does not match")
            return json.loads(data)

    @contextmanager
    def blaming(self, name: str) -> Iterator[None]:
        """Turn what goes wrong with one of the files into an error that names it."""
        try:
            yield
        except MissingFileError as error:
            raise CorruptDatasetError(f"{error} {self._cure(name)}") from None
        except StorageError as error:
            raise as_dataset_error(error) from None
        except NotImplementedError as error:
            raise DatasetError(f"{self.folder / name} {error}. Upgrade daskload.") from None
        except (ValueError, OSError, LookupError, StopIteration, struct.error) as error:
            raise self.damage(name, str(error)) from None

    def damage(self, name: str, cause: str) -> CorruptDatasetError:
        return CorruptDatasetError(f"{self.folder / name} is damaged: {cause}. {RESTORE}")

    def _cure(self, name: str) -> str:
        try:
            manifest = Manifest.read(self.folder)
        except DatasetError:
            return "Check that the dataset is still there and can be reached."
        if manifest.id != self.dataset_id:
            return "The dataset was replaced after it was opened; open it again."
        if name not in manifest.file_names:
            return "Its fields were replaced after the dataset was opened; open it again."
        return RESTORE
