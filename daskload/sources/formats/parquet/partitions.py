"""Columns that exist only as the names of folders, such as `year=2024/`."""

import re
from collections.abc import Callable, Collection, Sequence
from urllib.parse import unquote

import pyarrow as pa

from daskload.sources.formats.parquet.footers import opened
from daskload.sources.text import cells
from daskload.sources.text.files import SourceFile
from daskload.support.threads import in_parallel

PARALLEL_FILES = 16
_NULL = "__HIVE_DEFAULT_PARTITION__"
_OLD_DUCKDB = re.compile(r"DuckDB($| version v(0|1\.[0-4])\.)")  # which writes NULL for a null
# Writers pad these so that the folders sort. They are numbers, and not ids.
_CALENDAR = re.compile(
    r"(.*_)?(month|mon|week|day|hour|hr|minute|min|second|mm?|dd?|hh?)", re.IGNORECASE
)


def keys_of(
    files: Sequence[SourceFile],
    verbatim: Collection[str],
    is_number: Callable[[str], bool],
    with_nulls: Collection[str],
) -> list[dict[str, pa.Scalar]]:
    """Finds each file's keys, typed alike in all.

    A padded id such as `007` stays text, unless `is_number` says that a number is asked for.
    Only in the keys `with_nulls` does a word such as NULL stand for a null.
    """
    texts = list(in_parallel(_texts_of, files, PARALLEL_FILES))
    found: list[dict[str, pa.Scalar]] = [{} for _ in files]
    for key in dict.fromkeys(key for each in texts for key in each):
        values = cells.typed_keys(
            pa.array([each.get(key) for each in texts], pa.large_string()),
            is_verbatim=key in verbatim,
            is_number=is_number(key) or bool(_CALENDAR.fullmatch(key)),
            has_nulls=key in with_nulls,
        )
        for keys, each, value in zip(found, texts, values, strict=True):
            if key in each:
                keys[key] = value
    logged = [file.membership and file.membership.keys for file in files]
    return [keys | dict(more or {}) for keys, more in zip(found, logged, strict=True)]


def keys_in(path: str) -> dict[str, str | None]:
    pairs = (step.partition("=") for step in path.split("/"))
    return {unquote(k): None if v == _NULL else unquote(v) for k, sign, v in pairs if k and sign}


def _texts_of(file: SourceFile) -> dict[str, str | None]:
    keys = keys_in(file.location.parent.path)
    if "NULL" in keys.values():
        with opened(file) as parquet:
            if _OLD_DUCKDB.match(parquet.metadata.created_by or ""):
                return {key: None if text == "NULL" else text for key, text in keys.items()}
    return keys
