"""Reads and writes `_manifest.json`: all that is known of a dataset without opening a part."""

from __future__ import annotations

import json
import re
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from daskload.core.bijection import RowOrder
from daskload.core.digests import checksum
from daskload.core.errors import CorruptDatasetError, DatasetError
from daskload.core.schema import (
    FIELD_TYPES,
    Schema,
    field_as_json,
    field_from_json,
    record_from_json,
)
from daskload.storage.addresses import place_of
from daskload.storage.commit import new_token, read_published
from daskload.storage.errors import MissingFileError, StorageError, UnavailableError
from daskload.storage.location import Location
from daskload.storage.upgrade import as_format_2

MANIFEST_NAME = "_manifest.json"
FORMAT_VERSION = 3
CATEGORIES = "categories"  # the side file that has every field's, up to format 2
ORDER = "order"  # the side file of a dataset that is stored by groups
RESTORE = "Restore it from a copy, or write the dataset again with overwrite=True."

_OWN_FILE = re.compile(
    r"(part|_fields)-[0-9a-f]{16}-\d+\.parquet|_[a-z_]+-[0-9a-f]{16}(\.json|(-\d+)?\.arrows)"
)

# These keys are left out where they are unset, so that an earlier manifest keeps its checksum.
_UNGROUPED = {"n_groups": None, "group_field": None}

Origin = dict[str, Any]  # a dataset's sources and options, which show if a rerun has work


class NoDatasetError(DatasetError):
    """The folder has no manifest."""


class DamagedManifestError(CorruptDatasetError):
    """The manifest cannot be read."""

    pass


class UnavailableDatasetError(DatasetError, UnavailableError):
    """The dataset's storage does not answer. That may pass."""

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


def addition_name(run_id: str, number: int) -> str:
    """Names a file of added fields. Other Parquet readers skip it, by its underscore."""
    return f"_fields-{run_id}-{number:05d}.parquet"


def side_file_name(run_id: str, subject: str, suffix: str = "json") -> str:
    return f"_{subject}-{run_id}.{suffix}"


def categories_name(run_id: str, number: int) -> str:
    """Names a file of one field's categories. The field's own name might not suit a file."""
    return f"_{CATEGORIES}-{run_id}-{number}.arrows"


def categories_subject(field: str) -> str:
    return f"{CATEGORIES}/{field}"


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
    n_items: list[int | None]  # of each field; format 1 does not count the bytes of row names
    longest_row: int | None  # in decoded bytes; None in format 1
    edges: list[int]  # between its extents, which lie end to end
    crc32s: list[int]
    n_groups: int | None = None  # if the dataset is stored by groups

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
        groups = [record_from_json(RowGroup, _UNGROUPED | group) for group in part["row_groups"]]
        return cls(part["name"], part["n_bytes"], record_from_json(Extent, part["footer"]), groups)


@dataclass(frozen=True, slots=True)
class SideFile:
    name: str
    crc32: int


@dataclass(frozen=True, slots=True)
class Addition:
    """Fields that one run added, in files whose row groups match those of the parts."""

    id: str  # which is the fields' version
    schema: Schema
    origin: dict[str, Any]
    parts: list[Part]
    side_files: dict[str, SideFile]


@dataclass(frozen=True, slots=True)
class Manifest:
    id: str
    n_rows: int
    n_source_rows: int  # more than are stored, after a filter; a side file then says which
    schema: Schema
    order: (
        RowOrder  # of the kind "groups", it has only the seed; the side file `ORDER` has the rest
    )
    origin: dict[str, Any]  # the sources and options, which decide whether a rerun has work to do
    parts: list[Part]
    side_files: dict[str, SideFile] = field(default_factory=dict)
    replaces: str | None = None  # an id, by which that dataset's files are known if they remain
    additions: list[Addition] = field(default_factory=list)
    group_field: str | None = None
    # These two are as it was read.
    version: int = FORMAT_VERSION
    crc32: int | None = None

    @property
    def writes(self) -> list[Manifest | Addition]:
        """The first write, and then each addition."""
        return [self, *self.additions]

    @property
    def all_parts(self) -> list[Part]:
        return [part for write in self.writes for part in write.parts]

    @property
    def file_names(self) -> set[str]:
        sides = (side for write in self.writes for side in write.side_files.values())
        return {part.name for part in self.all_parts} | {side.name for side in sides}

    @property
    def has_unknown_keys(self) -> bool:
        """Whether it has keys of a later release, which writing it again would lose."""
        return self.version > 1 and self.crc32 not in (None, checksum(self._body(self.version)))

    def with_addition(self, addition: Addition) -> Manifest:
        """Adds fields. An earlier addition goes once all its fields have been replaced."""
        additions = [*self.additions, addition]
        latest = {name: each.id for each in additions for name in each.schema.names}
        kept = [each for each in additions if each.id in latest.values()]
        return replace(self, additions=kept, version=FORMAT_VERSION, crc32=None)

    def encode(self) -> bytes:
        body = self._body(FORMAT_VERSION)
        return json.dumps({**body, "crc32": checksum(body)}).encode() + b"\n"

    def _body(self, version: int) -> dict[str, Any]:
        body = {"format": "daskload", **_plain(self), "version": version}
        del body["crc32"]
        return body | {"additions": list(map(_plain, self.additions))}

    @classmethod
    def read(cls, folder: Location) -> Manifest:
        file = folder / MANIFEST_NAME
        try:
            return _decode(json.loads(read_published(file, _has_its_checksum)), file)
        except MissingFileError:
            raise NoDatasetError(
                f"{folder} is not a dataset: it has no {MANIFEST_NAME}. Give the folder that "
                "daskload.convert wrote, or run the conversion again if it never finished. "
                "daskload.open_parquet opens another program's Parquet."
            ) from None
        except StorageError as error:
            raise as_dataset_error(error) from None
        except (ValueError, KeyError, TypeError) as error:
            raise DamagedManifestError(f"{file} is damaged: {error}. {RESTORE}") from None


def _plain(write: Manifest | Addition) -> dict[str, Any]:
    body = asdict(write, dict_factory=_without_unset)
    del body["schema"]
    return body | {"fields": [field_as_json(field) for field in write.schema]}


def _without_unset(items: list[tuple[str, Any]]) -> dict[str, Any]:
    return {key: value for key, value in items if value is not None or key not in _UNGROUPED}


def _has_its_checksum(data: bytes) -> bool:
    with suppress(ValueError):
        body = json.loads(data)
        return isinstance(body, dict) and body.pop("crc32", None) == checksum(body)
    return False


def _decode(body: Any, file: Location) -> Manifest:
    if not isinstance(body, dict) or body.get("format") != "daskload":
        raise DamagedManifestError(f"{file} is not a daskload manifest. Check the folder's name.")
    if body["version"] not in range(1, FORMAT_VERSION + 1):
        raise DatasetError(
            f"{file} has format version {body['version']}, and this daskload reads up to "
            f"version {FORMAT_VERSION}. Upgrade daskload."
        )
    crc32 = body.pop("crc32")
    if crc32 != checksum(body):
        raise ValueError("its checksum does not match")
    if needs := body.get("requires"):
        raise DatasetError(f"{file} requires {needs}, which this daskload lacks. Upgrade daskload.")
    if body["order"]["kind"] not in ("identity", "feistel", "groups"):
        raise DatasetError(f"{file} has a row order that this daskload lacks. Upgrade daskload.")
    body = as_format_2(body) if body["version"] == 1 else body
    first = _decode_write(body, file)
    manifest = Manifest(
        **{name: getattr(first, name) for name in Addition.__match_args__},
        n_rows=body["n_rows"],
        n_source_rows=body["n_source_rows"],
        order=record_from_json(RowOrder, body["order"]),
        replaces=body.get("replaces"),
        additions=[_decode_write(addition, file) for addition in body["additions"]],
        group_field=body.get("group_field"),
        version=body["version"],
        crc32=crc32,
    )
    # These become paths, so they must not lead out of a folder.
    are_ids_plain = all(write.id.isalnum() for write in manifest.writes)
    if not are_ids_plain or not all(map(is_data_file, manifest.file_names)):
        raise ValueError("it holds a name that daskload never gives")
    sizes = [
        [g.n_rows for part in write.parts for g in part.row_groups] for write in manifest.writes
    ]
    if any(each != sizes[0] for each in sizes):
        raise ValueError("the row groups of its added fields are not those of its parts")
    return manifest


def _decode_write(body: dict[str, Any], file: Location) -> Addition:
    if any(field["type"] not in FIELD_TYPES for field in body["fields"]):
        raise DatasetError(
            f"{file} has a kind of field that this daskload lacks. Upgrade daskload."
        )
    return Addition(
        body["id"],
        Schema.of(map(field_from_json, body["fields"])),
        body["origin"],
        [Part.from_json(part) for part in body["parts"]],
        {subject: record_from_json(SideFile, side) for subject, side in body["side_files"].items()},
    )


def unknown_version() -> str:
    """Makes a version that matches no other, for a source that cannot show that it is unchanged."""
    return f"unknown-{new_token()}"


def with_places(origin: Origin) -> Origin:
    """Normalises the sources' addresses, so that all their spellings compare equal."""
    sources = [source | {"name": place_of(source["name"])} for source in origin["sources"]]
    return origin | {"sources": sources}


def difference(old: Origin, new: Origin) -> str | None:
    """Describes the first thing in which two origins differ."""
    had, has = ({source["role"] for source in origin["sources"]} for origin in (old, new))
    if "labels" in had ^ has:
        return f"it was made {'with' if 'labels' in had else 'without'} labels="
    if old["options"].get("like") != new["options"].get("like"):
        if "like" not in new["options"]:
            return "it was made with like="
        return "it was not made like= a dataset of these columns, labels and categories"
    for name in sorted(old["options"].keys() | new["options"].keys()):
        if old["options"].get(name) != new["options"].get(name):
            was, now = (
                f"{o['options'][name]!r:.300}" if name in o["options"] else "unset"
                for o in (old, new)
            )
            return f"its {name} was {was}, not {now}"
    was, now = (", ".join(s["name"] for s in with_places(o)["sources"]) for o in (old, new))
    if was != now:
        return f"it was made from {was[:300]}, not {now[:300]}"
    for before, after in zip(old["sources"], new["sources"], strict=True):
        if after["version"].startswith("unknown") or before["version"].startswith("unknown"):
            return f"there is no telling whether {after['name']} has changed since"
        # Only what both recorded: an earlier release, or another client, saw less.
        if any(before[key] != after[key] for key in before.keys() & after.keys() - {"name"}):
            return f"{after['name']} has changed since (its size, its time or its content)"
    return None
