"""Opens Parquet files as the sources of a conversion."""

from collections.abc import Sequence
from dataclasses import replace

from daskload.core.errors import InputError
from daskload.core.threads import in_parallel
from daskload.formats.parquet.table import PARALLEL_FILES, tables_for
from daskload.formats.source import Format, Reading, Source
from daskload.formats.tables.opening import KEYWORDS, open_tables
from daskload.formats.text.files import SourceFile


def open_files(files: Sequence[SourceFile], reading: Reading) -> list[Source]:
    tables = tables_for(files, reading.fields, reading.options)
    ours = next((table for table in tables if table.is_ours), None)
    if ours:
        raise InputError(
            f"{ours.name} is part of a daskload dataset, whose rows may be shuffled. Use "
            "daskload.open_dataset on its folder."
        )
    return list(in_parallel(_with_span_of_labels, open_tables(tables, reading), PARALLEL_FILES))


FORMAT = Format(
    "parquet",
    (".parquet", ".parq", ".pq"),
    open_files,
    KEYWORDS,
    recognises=lambda _, head: head.startswith(b"PAR1"),
    has_parts=True,
)


def _with_span_of_labels(source: Source) -> Source:
    """Notes the least and the greatest label id in the footer, which may spare a pass."""
    labels = source.label_column
    if not labels or not labels.name or labels.is_text:
        return source
    return replace(source, label_column=labels._replace(span=source.table.span(labels.name)))
