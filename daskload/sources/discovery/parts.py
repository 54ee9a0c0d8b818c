"""Folders in which a writer such as Spark, Hive or Dask has left one table in many files."""

import logging
import re
from functools import partial
from urllib.parse import unquote

from daskload.sources.discovery.registry import recognised, source_file
from daskload.sources.interface import Format
from daskload.storage.location import Entry, Location, is_hidden
from daskload.storage.patterns import natural_order
from daskload.support.threads import in_parallel

PARALLEL_REQUESTS = 16
# Spark's and Dask's, Hive's, Athena's, and Snowflake's and DuckDB's.
_PART = re.compile(r"part[-_.]|\d+\.part\b|\d{6}_\d+|\d{8}_\d{6}_\d{5}_|data_\d")
_UNFINISHED = re.compile(r"(\.(bak|tmp|temp|old|orig|crc)|~|_COPYING_)$|\.inprogress\b")
_RECORD = re.compile(
    r"_(SUCCESS|metadata|common_metadata|temporary|delta_log|spark_metadata|change_data)$"
    r"|_(started|committed)_|\.(hoodie|DS_Store$|_)|.*\.crc$|deletion_vector_.*\.bin$"
)

logger = logging.getLogger("daskload")


def is_record(name: str) -> bool:
    """Whether writers keep their own notes under this name."""
    return bool(_RECORD.match(name))


def parts_in(
    folder: Location, entries: list[Entry], format: Format | None, compression: str | None
) -> tuple[Format | None, list[Location]]:
    """The format and the files of the table that `entries`, all below `folder`, hold.

    Any Parquet files make a table. Text files do only if their writer's names or its `_SUCCESS`
    show that they belong together, or if their format was given.
    """
    files = [e for e in entries if not e.is_folder and not _UNFINISHED.search(e.location.name)]
    if (log := folder / "_spark_metadata").is_folder():
        committed = _committed_names(log)
        files = [e for e in files if e.location.name in committed]
    found = in_parallel(partial(_format_of, compression), files, PARALLEL_REQUESTS)
    # Hive and Spark write an empty file for a task without rows.
    kinds = [(e, f) for e, f in zip(files, found, strict=True) if e.stamp.n_bytes or f]
    if format is None:
        is_marked = (folder / "_SUCCESS").exists()
        formats = [f for e, f in kinds if f and f.has_parts and (is_marked or _is_part(e, f))]
        format = max(formats, key=lambda f: (f.name == "parquet", formats.count(f)), default=None)
    if format is None or not format.has_parts:
        return format, []
    # A part that shows no format is kept, so that it is read or refused, and never just lost.
    is_text = format.name != "parquet"
    kept = [
        e.location
        for e, f in kinds
        if f is format or (f is None and _is_part(e) and (is_text or "." not in e.location.name))
    ]
    if is_text and (strays := [file for file in kept if not _PART.match(file.name)]) != kept:
        kept = [file for file in kept if _PART.match(file.name)]
        if strays:  # such as the parts, merged
            logger.warning(
                "%s is not named like the parts beside it, so it is left out (with %d more). To "
                "read it too, give a list or a glob.",
                *(strays[0], len(strays) - 1),
            )
    paths = {file.path for file in kept}
    others = [e.location for e, _ in kinds if _is_part(e) and e.location.path not in paths]
    if kept and others:
        logger.warning(
            "%s is named like a part of the %s table in %s, but is in another format, so it is "
            "left out (with %d more).",
            *(others[0], format.name, folder, len(others) - 1),
        )
    return format, natural_order(kept)


def visible_entries(folder: Location) -> list[Entry]:
    # A partition key may start like a hidden name.
    return list(folder.walk(skip=lambda name: is_hidden(name) and not re.match(r"_\w+=", name)))


def _committed_names(log: Location) -> set[str]:
    """A Spark stream lists its files, and leaves those of failed batches lying among them."""
    files = [log / name for name in log.names() if re.fullmatch(r"\d+(\.compact)?", name)]
    texts = in_parallel(Location.read, files, PARALLEL_REQUESTS)
    paths = (path for text in texts for path in re.findall(rb'"path":"([^"]*)"', text))
    return {unquote(path.rpartition(b"/")[2]) for path in paths}


def _is_part(entry: Entry, format: Format | None = None) -> bool:
    return bool(_PART.match(entry.location.name) or (format and format.name == "parquet"))


def _format_of(compression: str | None, entry: Entry) -> Format | None:
    file = source_file(entry.location, entry.stamp, compression)
    return recognised(file, among_parts=True)
