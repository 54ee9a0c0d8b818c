"""Table formats whose log says which of a folder's Parquet files hold the table today."""

from __future__ import annotations

import json
import re
import tempfile
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import pyarrow as pa

from daskload.sources.discovery.parts import PARALLEL_REQUESTS
from daskload.sources.libraries import library
from daskload.sources.text.files import Membership
from daskload.storage.failures import StorageError, UnavailableError
from daskload.storage.location import Location
from daskload.storage.patterns import natural_order
from daskload.support.errors import InputError
from daskload.support.threads import in_parallel

_DELTA_LOG = "_delta_log"
# Reader features that leave the data files plain Parquet, or whose use shows in the log.
_HONOURED = {
    "columnMapping",
    "deletionVectors",
    "timestampNtz",
    "v2Checkpoint",
    "vacuumProtocolCheck",
    "variantType",
    "variantType-preview",
}
_EXPORT = "Write its rows to plain Parquet with the engine that owns it, and convert that."


class Lakes:
    """Finds the table that a file belongs to. Each folder is looked at once."""

    def __init__(self) -> None:
        self._tables: dict[str, tuple[str, Location] | None] = {}
        self._current: dict[str, dict[str, Membership]] = {}

    def around(self, folder: Location) -> tuple[str, Location] | None:
        """The kind and the root of a table of which `folder` is the root, or a partition."""
        if folder.path not in self._tables:
            kind, name = _kind_of(folder), folder.name
            # Iceberg keeps its files in data/, and Delta may spread them over short random names.
            is_inner = "=" in name or name == "data" or name.isdigit() or len(name) == 2
            is_inner &= folder.parent.path not in ("", folder.path)
            self._tables[folder.path] = (
                (kind, folder) if kind else self.around(folder.parent) if is_inner else None
            )
        return self._tables[folder.path]

    def look_around(self, folders: Iterable[Location]) -> None:
        """Ahead of `around`, since a table may have thousands of partitions."""
        distinct = {folder.path: folder for folder in folders}.values()
        list(in_parallel(self.around, distinct, PARALLEL_REQUESTS))

    def current_files(self, kind: str, root: Location) -> dict[str, Membership]:
        """By path, in order."""
        if kind != "Delta":
            raise InputError(
                f"{root} is an Apache {kind} table, whose files may hold deleted and outdated "
                f"rows. {_EXPORT}"
            )
        if root.path not in self._current:
            self._current[root.path] = _delta_files(root)
        return self._current[root.path]


def _kind_of(folder: Location) -> str | None:
    try:
        names = [] if folder.is_web else folder.names()
    except UnavailableError:
        raise
    except StorageError:  # one may be allowed to read a file, and not to list what is around it
        return None
    if _DELTA_LOG in names:
        return "Delta"
    if any(name.startswith(".hoodie") for name in names):
        return "Hudi"
    has_records = "metadata" in names and (folder / "metadata").is_folder()
    records = (folder / "metadata").names() if has_records else []
    return "Iceberg" if any(".metadata.json" in name for name in records) else None


def _delta_files(root: Location) -> dict[str, Membership]:
    deltalake = library("deltalake", f"The Delta table {root}")
    # deltalake reads a copy of the log, so that any storage and any credentials of ours will do.
    with tempfile.TemporaryDirectory() as copy:
        fetch = partial(_fetch, root, Path(copy))
        list(in_parallel(fetch, _log_files(root / _DELTA_LOG), PARALLEL_REQUESTS))
        try:
            table = deltalake.DeltaTable(copy)
            features = set(table.protocol().reader_features or ())
            _refuse_features(root, sorted(features - _HONOURED))
            fields = json.loads(table.schema().to_json())["fields"]
            schema = pa.schema(table.schema().to_arrow())
            adds = pa.table(table.get_add_actions(flatten=False)).to_pylist()
            keys = table.metadata().partition_columns
        except InputError:
            raise
        except Exception as error:  # its Rust core raises plain exceptions too
            reason = str(error).replace(copy, str(root)).splitlines()[0].rstrip(".")
            raise InputError(
                f"The log of the Delta table {root} cannot be read: {reason}. If the table was "
                f"copied, copy all of {_DELTA_LOG} again."
            ) from None
    if any(add.get("deletion_vector") for add in adds):
        _refuse_features(root, ["deletion vectors"])
    if any(
        f["metadata"].get("delta.columnMapping.physicalName", f["name"]) != f["name"]
        for f in fields
    ):
        _refuse_features(root, ["column mapping"])
    if any(re.match(r"/|\w+:/", add["path"]) for add in adds):
        _refuse_features(root, ["files in another folder, as a shallow clone does"])
    members = {
        (root / unquote(add["path"])).path: Membership(root.path, _keys(add, keys, schema), schema)
        for add in adds
    }
    files = natural_order(root / unquote(add["path"]) for add in adds)
    return {file.path: members[file.path] for file in files}


def _log_files(log: Location) -> list[Location]:
    """Commits before the last whole checkpoint are history, and may be very many."""
    files = [entry.location for entry in log.walk() if not entry.is_folder]
    versions = [
        int(f.name[:20]) for f in files if re.fullmatch(r"\d{20}\.checkpoint\.parquet", f.name)
    ]
    first = max(versions, default=0)
    return [
        file
        for file in files
        if (
            int(file.name[:20]) >= first
            if file.name[:20].isdigit()
            else file.parent.name == "_sidecars"
        )
    ]


def _fetch(root: Location, copy: Path, file: Location) -> None:
    target = copy / file.path.removeprefix(root.path).lstrip("/")
    target.parent.mkdir(parents=True, exist_ok=True)
    target.write_bytes(file.read())


def _keys(add: dict[str, Any], names: list[str], schema: pa.Schema) -> dict[str, pa.Scalar]:
    return {name: pa.scalar(add["partition"][name], schema.field(name).type) for name in names}


def _refuse_features(root: Location, features: list[str]) -> None:
    if features:
        raise InputError(
            f"The Delta table {root} uses {' and '.join(features)}, which daskload cannot honour. "
            + _EXPORT
        )
