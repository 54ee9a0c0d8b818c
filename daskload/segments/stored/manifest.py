"""`_manifest.json`: all that is known about a dataset without opening a part."""

from __future__ import annotations

import json
import re
import zlib
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from typing import Any

from daskload.segments.builtin import FEATURES, LABELS, ROW_NAME, label_type
from daskload.segments.order import RowOrder
from daskload.storage.commit import read_published
from daskload.storage.failures import MissingFileError, StorageError, UnavailableError
from daskload.storage.location import Location
from daskload.support.errors import DatasetError
from daskload.table.schema import FieldType, MatrixType, Schema, TextType

MANIFEST_NAME = "_manifest.json"
FORMAT_VERSION = 1
RESTORE = "Restore it from a copy, or write the dataset again with overwrite=True."

_OWN_FILE = re.compile(r"part-[0-9a-f]{16}-\d+\.parquet|_[a-z_]+-[0-9a-f]{16}\.json")


class NoDatasetError(DatasetError):
    """The folder has no manifest."""


class DamagedManifestError(DatasetError):
    pass


class UnavailableDatasetError(DatasetError, UnavailableError):
    pass


def as_dataset_error(error: StorageError) -> DatasetError:
    kind = UnavailableDatasetError if isinstance(error, UnavailableError) else DatasetError
    return kind(str(error))


def is_dataset(folder: Location) -> bool:
    with suppress(MissingFileError, ValueError):
        body = json.loads(read_published(folder / MANIFEST_NAME, _has_its_checksum))
        return isinstance(body, dict) and body.get("format") == "daskload"
    return False


def part_name(run_id: str, number: int) -> str:
    return f"part-{run_id}-{number:05d}.parquet"


def side_file_name(run_id: str, subject: str) -> str:
    return f"_{subject}-{run_id}.json"


def is_data_file(name: str) -> bool:
    """Whether daskload gives this name to parts or side files."""
    return _OWN_FILE.fullmatch(name) is not None


@dataclass(frozen=True, slots=True)
class Extent:
    """Bytes `start` up to `stop` of a file, and their CRC-32."""

    start: int
    stop: int
    crc32: int


@dataclass(frozen=True, slots=True)
class RowGroup:
    n_rows: int
    n_items: list[int]  # of each field. Format 1 does not count the bytes of row names.
    edges: list[int]  # between its extents, which lie end to end
    crc32s: list[int]

    @property
    def extents(self) -> list[Extent]:
        return list(map(Extent, self.edges, self.edges[1:], self.crc32s))


@dataclass(frozen=True, slots=True)
class Part:
    name: str
    n_bytes: int
    footer: Extent
    row_groups: list[RowGroup]

    @classmethod
    def from_json(cls, part: dict[str, Any]) -> Part:
        groups = [_record(RowGroup, group) for group in part["row_groups"]]
        return cls(part["name"], part["n_bytes"], _record(Extent, part["footer"]), groups)


@dataclass(frozen=True, slots=True)
class SideFile:
    name: str
    crc32: int


@dataclass(frozen=True, slots=True)
class Manifest:
    id: str
    n_rows: int
    n_source_rows: int  # more than are stored, after a filter; a side file then says which
    schema: Schema
    order: RowOrder
    origin: dict[str, Any]  # the sources and options, which decide whether a rerun has work to do
    parts: list[Part]
    side_files: dict[str, SideFile] = field(default_factory=dict)
    replaces: str | None = None  # an id, by which that dataset's files are known if they remain

    @property
    def file_names(self) -> set[str]:
        return {part.name for part in self.parts} | {s.name for s in self.side_files.values()}

    def encode(self) -> bytes:
        body: dict[str, Any] = {"format": "daskload", "version": FORMAT_VERSION, **asdict(self)}
        labels = label_type(self.schema)
        body["schema"] = {
            "features": asdict(self.schema[FEATURES]),
            "labels": labels and asdict(labels),
            "has_row_names": ROW_NAME in self.schema,
        }
        for part, plain in zip(self.parts, body["parts"], strict=True):
            plain["row_groups"] = [
                {
                    "n_rows": group.n_rows,
                    "n_feature_entries": group.n_items[0],
                    "n_label_entries": group.n_items[1] if labels else 0,
                    "extent": asdict(group.extents[0]),
                }
                for group in part.row_groups
            ]
        return json.dumps({**body, "crc32": checksum(body)}).encode() + b"\n"

    @classmethod
    def read(cls, folder: Location) -> Manifest:
        file = folder / MANIFEST_NAME
        try:
            return _decode(json.loads(read_published(file, _has_its_checksum)), file)
        except MissingFileError:
            raise NoDatasetError(
                f"{folder} is not a dataset: it has no {MANIFEST_NAME}. Give the folder that "
                "daskload.convert wrote, or run the conversion again if it never finished."
            ) from None
        except StorageError as error:
            raise as_dataset_error(error) from None
        except (ValueError, KeyError, TypeError) as error:
            raise DamagedManifestError(f"{file} is damaged: {error}. {RESTORE}") from None


def _record(kind: Any, stored: dict[str, Any]) -> Any:
    """Keys that a later release adds, within a format version, are ignored."""
    return kind(*(stored[name] for name in kind.__match_args__))


def checksum(body: Any) -> int:
    """Independent of spacing and key order, so a reformatted manifest still opens."""
    return zlib.crc32(json.dumps(body, sort_keys=True, separators=(",", ":")).encode())


def _has_its_checksum(data: bytes) -> bool:
    with suppress(ValueError):
        body = json.loads(data)
        return isinstance(body, dict) and body.pop("crc32", None) == checksum(body)
    return False


def _decode(body: Any, file: Location) -> Manifest:
    if not isinstance(body, dict) or body.get("format") != "daskload":
        raise DamagedManifestError(f"{file} is not a daskload manifest. Check the folder's name.")
    if body["version"] != FORMAT_VERSION:
        raise DatasetError(
            f"{file} has format version {body['version']}, and this daskload reads up to "
            f"version {FORMAT_VERSION}. Upgrade daskload."
        )
    if body.pop("crc32") != checksum(body):
        raise ValueError("its checksum does not match")
    if body["order"]["kind"] not in ("identity", "feistel"):
        raise DatasetError(f"{file} has a row order that this daskload lacks. Upgrade daskload.")
    stored = body["schema"]
    types: dict[str, FieldType] = {
        name: _record(MatrixType, stored[name]) for name in (FEATURES, LABELS) if stored[name]
    }
    for part in body["parts"]:
        for group in part["row_groups"]:
            extent = group["extent"]
            group["n_items"] = [group["n_feature_entries"], group["n_label_entries"]][: len(types)]
            group["edges"], group["crc32s"] = [extent["start"], extent["stop"]], [extent["crc32"]]
    types |= {ROW_NAME: TextType()} if stored["has_row_names"] else {}
    manifest = Manifest(
        id=body["id"],
        n_rows=body["n_rows"],
        n_source_rows=body["n_source_rows"],
        schema=Schema.of(types.items()),
        order=_record(RowOrder, body["order"]),
        origin=body["origin"],
        parts=[Part.from_json(part) for part in body["parts"]],
        side_files={
            subject: _record(SideFile, side) for subject, side in body["side_files"].items()
        },
        replaces=body.get("replaces"),
    )
    # These become paths, so they must not lead out of a folder.
    if not manifest.id.isalnum() or not all(map(is_data_file, manifest.file_names)):
        raise ValueError("it holds a name that daskload never gives")
    return manifest
