"""Columns that exist only as the names of folders, such as `year=2024/`."""

from collections.abc import Collection, Sequence
from urllib.parse import unquote

import pyarrow as pa

from daskload.sources.text import cells
from daskload.sources.text.files import SourceFile

_NULLS = ("__HIVE_DEFAULT_PARTITION__", "NULL")  # the second is DuckDB's


def keys_of(files: Sequence[SourceFile], verbatim: Collection[str]) -> list[dict[str, pa.Scalar]]:
    """Each file's keys, typed alike in all. Those in `verbatim` stay text, as `007` should."""
    texts = [keys_in(file.location.parent.path) for file in files]
    found: list[dict[str, pa.Scalar]] = [{} for _ in files]
    for key in dict.fromkeys(key for each in texts for key in each):
        values = pa.array([each.get(key) for each in texts], pa.large_string())
        if type := cells.type_of(cells.kinds_of(values), is_verbatim=key in verbatim):
            typed = cells.typed(values, type)
            if len(typed.drop_null().unique()) == len(values.filter(typed.is_valid()).unique()):
                values = typed  # unless that would make one of 007 and 7
        for keys, each, value in zip(found, texts, values, strict=True):
            if key in each:
                keys[key] = value
    logged = [file.membership and file.membership.keys for file in files]
    return [keys | dict(more or {}) for keys, more in zip(found, logged, strict=True)]


def keys_in(path: str) -> dict[str, str | None]:
    pairs = (step.partition("=") for step in path.partition("?")[0].split("/"))
    return {unquote(k): None if v in _NULLS else unquote(v) for k, sign, v in pairs if k and sign}
