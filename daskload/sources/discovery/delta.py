"""Reads a Delta table's log: its current files, their partition values, and its schema."""

from __future__ import annotations

import json
import re
import tempfile
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import pyarrow as pa

from daskload.sources.discovery.parts import PARALLEL_REQUESTS
from daskload.sources.libraries import library
from daskload.sources.text.files import Membership
from daskload.storage.location import Location
from daskload.storage.patterns import natural_order
from daskload.support.errors import InputError
from daskload.support.threads import in_parallel

LOG = "_delta_log"
EXPORT = "Write its rows to plain Parquet with the engine that owns it, and convert that."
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
_USED = ("path", "partition", "deletion_vector")


def current_files(root: Location) -> dict[str, Membership]:
    """Returns the files of the table's latest version, by path and in order."""
    deltalake = library("deltalake", f"The Delta table {root}")
    # deltalake reads a copy of the log, so that any storage and any credentials of ours will do.
    with tempfile.TemporaryDirectory() as copy:
        fetch = partial(_fetch, root, Path(copy))
        fetched = list(in_parallel(fetch, _log_files(root / LOG), PARALLEL_REQUESTS))
        try:
            for file in fetched:
                _replace_spark_types(file)
            table = deltalake.DeltaTable(copy)
            features = set(table.protocol().reader_features or ())
            _refuse_features(root, sorted(features - _HONOURED))
            fields = json.loads(table.schema().to_json())["fields"]
            schema = pa.schema(table.schema().to_arrow())
            actions = pa.table(table.get_add_actions(flatten=False))
            # Not the statistics, which may hold a year that Python cannot.
            adds = actions.select([c for c in actions.column_names if c in _USED]).to_pylist()
            keys = table.metadata().partition_columns
        except InputError:
            raise
        except Exception as error:  # its Rust core raises plain exceptions too
            reason = str(error).replace(copy, str(root)).splitlines()[0].rstrip(".")
            raise InputError(
                f"The log of the Delta table {root} cannot be read: {reason}. If its own engine "
                f"cannot read it either, restore {LOG}. Otherwise: {EXPORT}"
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
    entries = (entry for entry in log.walk() if not entry.is_folder)
    # A .crc file only repeats what the commits say.
    files = [entry.location for entry in entries if not entry.location.name.endswith(".crc")]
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


def _fetch(root: Location, copy: Path, file: Location) -> Path:
    target = copy / file.path.removeprefix(root.path).lstrip("/")
    target.parent.mkdir(parents=True, exist_ok=True)
    target.write_bytes(file.read())
    return target


def _replace_spark_types(file: Path) -> None:
    """Rewrites a log file's user-defined types, such as ML vectors, which deltalake refuses."""
    import pyarrow.parquet as pq

    if file.suffix == ".json" and b"udt" in (text := file.read_bytes()):
        actions = [json.loads(line) for line in text.splitlines() if line.strip()]
        for action in actions:
            _store_plainly(action.get("metaData"))
        file.write_text("\n".join(map(json.dumps, actions)))
    elif file.suffix == ".parquet" and "metaData" in pq.read_schema(file).names:
        column = pq.ParquetFile(file).read(["metaData"])["metaData"]
        if "udt" in str(column.drop_null().to_pylist()):
            records = column.to_pylist()
            for record in filter(None, records):
                _store_plainly(record)
            table = pq.ParquetFile(file).read()
            place = table.column_names.index("metaData")
            table = table.set_column(place, table.field(place), pa.array(records, column.type))
            pq.write_table(table, file)


def _store_plainly(metadata: dict[str, Any] | None) -> None:
    """Gives each user-defined type in the schema the type that its files hold."""
    if metadata:
        schema = json.loads(
            metadata["schemaString"],
            object_hook=lambda node: node["sqlType"] if node.get("type") == "udt" else node,
        )
        metadata["schemaString"] = json.dumps(schema)


def _keys(add: dict[str, Any], names: list[str], schema: pa.Schema) -> dict[str, pa.Scalar]:
    return {name: pa.scalar(add["partition"][name], schema.field(name).type) for name in names}


def _refuse_features(root: Location, features: list[str]) -> None:
    if features:
        raise InputError(
            f"The Delta table {root} uses {' and '.join(features)}, which daskload cannot honour. "
            + EXPORT
        )
