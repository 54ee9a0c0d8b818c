"""Finds the files of a table that a writer such as Spark, Hive or Dask has left in a folder.

In a plain folder, the files' names and formats decide. In a lake, a log says which files hold the
table today: Delta's is read, and Hudi and Iceberg are refused.
"""

from __future__ import annotations

import json
import logging
import re
import tempfile
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import pyarrow as pa

from daskload.core.errors import InputError
from daskload.core.libraries import library
from daskload.core.threads import in_parallel
from daskload.formats.registry import recognised, source_file
from daskload.formats.source import Format
from daskload.formats.text.files import Membership
from daskload.storage.errors import StorageError, UnavailableError
from daskload.storage.location import Entry, Location, is_hidden
from daskload.storage.patterns import natural_order

PARALLEL_REQUESTS = 16
# Spark's and Dask's, Hive's, Athena's, and Snowflake's and DuckDB's.
_PART = re.compile(r"part[-_.]|\d+\.part\b|\d{6}_\d+|\d{8}_\d{6}_\d{5}_|data_\d")
_UNFINISHED = re.compile(r"(\.(bak|tmp|temp|old|orig|crc)|~|_COPYING_)$|\.inprogress\b")
_BOOKKEEPING = re.compile(
    r"_(SUCCESS|metadata|common_metadata|temporary|delta_log|spark_metadata|change_data)$"
    r"|_(started|committed)_|\.(hoodie|DS_Store$|_)|.*\.crc$|deletion_vector_.*\.bin$"
)

logger = logging.getLogger("daskload")

_DELTA_LOG = "_delta_log"
_EXPORT_IT = "Write its rows to plain Parquet with the engine that owns it, and convert that."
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
_USED_OF_ADDS = ("path", "partition", "deletion_vector")

_ICEBERG_METADATA = re.compile(r"(v\d+|\d{5,}-[0-9a-f-]{36})(\.gz)?\.metadata\.json(\.gz)?")


def parts_in(
    folder: Location, entries: list[Entry], format: Format | None, compression: str | None
) -> tuple[Format | None, list[Location]]:
    """Returns the format and the files of the table that `entries`, all below `folder`, hold.

    Any Parquet files make a table. Text files do only if their writer's names or its `_SUCCESS`
    show that they belong together, or if their format was given.
    """
    files = [e for e in entries if not e.is_folder and not _UNFINISHED.search(e.location.name)]
    log = folder / "_spark_metadata"
    if log.is_folder():
        committed = _committed_names(log)
        files = [e for e in files if e.location.name in committed]
    found = in_parallel(partial(_format_of, compression), files, PARALLEL_REQUESTS)
    # Hive and Spark write an empty file for a task without rows.
    kinds = [(e, f) for e, f in zip(files, found, strict=True) if e.stamp.n_bytes or f]
    format = format or _table_format(folder, kinds)
    if format is None or not format.has_parts:
        return format, []
    # A part that shows no format is kept, so that it is read or refused, and never just lost.
    is_text = format.name != "parquet"
    kept = [
        e.location
        for e, f in kinds
        if f is format or (f is None and _is_part(e) and (is_text or "." not in e.location.name))
    ]
    if is_text:
        kept = _without_strays(kept)
    paths = {file.path for file in kept}
    others = [e.location for e, _ in kinds if _is_part(e) and e.location.path not in paths]
    if kept and others:
        logger.warning(
            "%s is named like a part of the %s table in %s, but is in another format, so it is "
            "left out (with %d more).",
            others[0],
            format.name,
            folder,
            len(others) - 1,
        )
    return format, natural_order(kept)


def visible_entries(folder: Location) -> list[Entry]:
    # A partition key may start like a hidden name.
    return list(folder.walk(skip=lambda name: is_hidden(name) and not re.match(r"_\w+=", name)))


def is_bookkeeping(name: str) -> bool:
    """Tells whether a name is one of those that writers keep their own notes under."""
    return bool(_BOOKKEEPING.match(name))


def _table_format(folder: Location, kinds: list[tuple[Entry, Format | None]]) -> Format | None:
    """Chooses Parquet if any file is in it, and otherwise the commonest format of the parts."""
    is_marked = (folder / "_SUCCESS").exists()
    formats = [f for e, f in kinds if f and f.has_parts and (is_marked or _is_part(e, f))]
    named = [f for e, f in kinds if _is_part(e)]  # which outweigh any notes in JSON beside them

    def rank(format: Format) -> tuple[bool, int, bool, int]:
        is_json = format.name == "jsonl"
        return format.name == "parquet", named.count(format), not is_json, formats.count(format)

    return max(dict.fromkeys(formats), key=rank, default=None)


def _without_strays(files: list[Location]) -> list[Location]:
    """Where some files are named like parts, drops the others, such as a merged copy of them."""
    parts = [file for file in files if _PART.match(file.name)]
    strays = [file for file in files if not _PART.match(file.name)]
    if parts and strays:
        logger.warning(
            "%s is not named like the parts beside it, so it is left out (with %d more). To "
            "read it too, give a list or a glob.",
            strays[0],
            len(strays) - 1,
        )
    return parts or files


def _committed_names(log: Location) -> set[str]:
    """Reads a Spark stream's list of its files. Failed batches leave others among them."""
    files = [log / name for name in log.names() if re.fullmatch(r"\d+(\.compact)?", name)]
    texts = in_parallel(Location.read, files, PARALLEL_REQUESTS)
    paths = (path for text in texts for path in re.findall(rb'"path":"([^"]*)"', text))
    return {unquote(path.rpartition(b"/")[2]) for path in paths}


def _is_part(entry: Entry, format: Format | None = None) -> bool:
    return bool(_PART.match(entry.location.name) or (format and format.name == "parquet"))


def _format_of(compression: str | None, entry: Entry) -> Format | None:
    file = source_file(entry.location, entry.stamp, compression)
    return recognised(file, among_parts=True)


class Lakes:
    """Finds the table that a folder belongs to. Each folder is listed once."""

    def __init__(self) -> None:
        self._roots: dict[str, Lake | None] = {}

    def around(self, folders: Iterable[Location]) -> dict[str, LakeFolder]:
        """Finds the nearest table at or above each folder. Returns those in one, by address.

        A writer may spread its files over folders of any name, so all above are looked at.
        """
        distinct = {str(folder): folder for folder in folders}
        # A link may lead into a table, and a table's partition may be a link that leads out.
        spellings = {name: [_resolved(folder), folder] for name, folder in distinct.items()}
        unseen = {
            str(above): above
            for pair in spellings.values()
            for folder in pair
            for above in _upwards(folder)
            if str(above) not in self._roots
        }
        lakes = in_parallel(_lake_at, unseen.values(), PARALLEL_REQUESTS)
        self._roots.update(zip(unseen, lakes, strict=True))
        nearest = {name: self._nearest(a) or self._nearest(b) for name, (a, b) in spellings.items()}
        return {name: found for name, found in nearest.items() if found}

    def _nearest(self, folder: Location) -> LakeFolder | None:
        for above in _upwards(folder):
            lake = self._roots[str(above)]
            if lake:
                return LakeFolder(lake, folder.path)
        return None


@dataclass(frozen=True)
class Lake:
    """A Delta, Hudi or Iceberg table."""

    kind: str
    root: Location

    def __str__(self) -> str:
        return f"{self.kind} table {self.root}"

    @cached_property
    def folders(self) -> dict[str, dict[str, Membership]]:
        """The current files below each folder, in order. Their paths start from that folder."""
        if self.kind != "Delta":
            raise InputError(
                f"{self.root} is an Apache {self.kind} table, whose files may hold deleted and "
                f"outdated rows. {_EXPORT_IT}"
            )
        folders: dict[str, dict[str, Membership]] = defaultdict(dict)
        for path, membership in _delta_files(self.root).items():
            folder = path
            while len(folder) > len(self.root.path):
                folder = folder.rpartition("/")[0]
                folders[folder][path.removeprefix(f"{folder}/")] = membership
        return dict(folders)


@dataclass(frozen=True)
class LakeFolder:
    """The root of a table, or a folder within it."""

    lake: Lake
    path: str

    @property
    def current_files(self) -> dict[str, Membership]:
        return self.lake.folders.get(self.path, {})


def _resolved(folder: Location) -> Location:
    return replace(folder, path=folder.place) if folder.is_local else folder


def _upwards(folder: Location) -> Iterator[Location]:
    """Yields the folder and its parents. What lies under a hidden name is no part of a table."""
    yield folder
    is_top = folder.is_web or folder.parent.path in ("", "/", folder.path)
    is_outside = is_hidden(folder.name) and "=" not in folder.name
    if not (is_top or is_outside):
        yield from _upwards(folder.parent)


def _lake_at(folder: Location) -> Lake | None:
    try:
        names = [] if folder.is_web else folder.names()
        has_records = "metadata" in names and (folder / "metadata").is_folder()
        records = (folder / "metadata").names() if has_records else []
    except UnavailableError:
        raise
    except StorageError:  # one may be allowed to read a file, and not to list what is around it
        return None
    if _DELTA_LOG in names:
        return Lake("Delta", folder)
    if any(name.startswith(".hoodie") for name in names):
        return Lake("Hudi", folder)
    if any(_ICEBERG_METADATA.fullmatch(name) for name in records):
        return Lake("Iceberg", folder)
    return None


def _delta_files(root: Location) -> dict[str, Membership]:
    """Returns the files of a Delta table's latest version, by path and in order."""
    deltalake = library("deltalake", f"The Delta table {root} can be read")
    # deltalake reads a copy of the log, so that any storage and any credentials of ours will do.
    with tempfile.TemporaryDirectory() as copy:
        fetch = partial(_fetch, root, Path(copy))
        fetched = list(in_parallel(fetch, _log_files(root / _DELTA_LOG), PARALLEL_REQUESTS))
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
            adds = actions.select(
                [c for c in actions.column_names if c in _USED_OF_ADDS]
            ).to_pylist()
            keys = table.metadata().partition_columns
        except InputError:
            raise
        except Exception as error:  # its Rust core raises plain exceptions too
            reason = str(error).replace(copy, str(root)).splitlines()[0].rstrip(".")
            raise InputError(
                f"The log of the Delta table {root} cannot be read: {reason}. If its own engine "
                f"cannot read it either, restore {_DELTA_LOG}. Otherwise: {_EXPORT_IT}"
            ) from None
    _require_plain_files(root, adds, fields)
    members = {
        (root / unquote(add["path"])).path: Membership(root.path, _keys(add, keys, schema), schema)
        for add in adds
    }
    files = natural_order(root / unquote(add["path"]) for add in adds)
    return {file.path: members[file.path] for file in files}


def _require_plain_files(
    root: Location, adds: list[dict[str, Any]], fields: list[dict[str, Any]]
) -> None:
    """Refuses a table whose rows are not simply those of the Parquet files in its folder."""
    if any(add.get("deletion_vector") for add in adds):
        _refuse_features(root, ["deletion vectors"])
    for field in fields:
        stored_name = field["metadata"].get("delta.columnMapping.physicalName", field["name"])
        if stored_name != field["name"]:
            _refuse_features(root, ["column mapping"])
    if any(re.match(r"/|\w+:/", add["path"]) for add in adds):
        _refuse_features(root, ["files in another folder, as a shallow clone does"])


def _log_files(log: Location) -> list[Location]:
    """Lists the log from its last whole checkpoint on. Earlier commits may be very many."""
    entries = (entry for entry in log.walk() if not entry.is_folder)
    # A .crc file only repeats what the commits say.
    files = [entry.location for entry in entries if not entry.location.name.endswith(".crc")]
    checkpoints = [f for f in files if re.fullmatch(r"\d{20}\.checkpoint\.parquet", f.name)]
    first = max((int(file.name[:20]) for file in checkpoints), default=0)

    def is_needed(file: Location) -> bool:
        version = file.name[:20]
        return int(version) >= first if version.isdigit() else file.parent.name == "_sidecars"

    return [file for file in files if is_needed(file)]


def _fetch(root: Location, copy: Path, file: Location) -> Path:
    target = copy / file.path.removeprefix(root.path).lstrip("/")
    target.parent.mkdir(parents=True, exist_ok=True)
    target.write_bytes(file.read())
    return target


def _replace_spark_types(file: Path) -> None:
    """Rewrites a log file's user-defined types, such as ML vectors, which deltalake refuses."""
    import pyarrow.parquet as pq

    if file.suffix == ".json" and b"udt" in file.read_bytes():
        actions = [json.loads(line) for line in file.read_bytes().splitlines() if line.strip()]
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
            + _EXPORT_IT
        )
