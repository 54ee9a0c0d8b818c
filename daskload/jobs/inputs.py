"""Finds what one argument of a job names, files or arrays, and notices when files change."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from typing import Any

from daskload.core.builtin_fields import FEATURES
from daskload.core.errors import InputError
from daskload.formats import arrays
from daskload.formats.discovery import Search
from daskload.formats.recipe import DATAFRAME
from daskload.formats.registry import format_named
from daskload.formats.source import Counted, CountingPass, Format, Reading, ReadOptions, Source
from daskload.formats.tables.column_choice import names_in
from daskload.formats.tables.in_memory import MemoryTable, is_in_memory_table
from daskload.formats.tables.opening import KEYWORDS, open_tables
from daskload.formats.tables.widening import widened
from daskload.formats.text.files import SourceFile, TextRange, reading_source
from daskload.jobs.runner.runner import Runner, Task
from daskload.storage.errors import StorageError
from daskload.storage.filesystems.base import Stamp
from daskload.storage.location import Location
from daskload.storage.manifest import Origin, unknown_version, with_places

_TYPICAL_INFLATION = 4
_IN_MEMORY = Format(DATAFRAME, (), lambda files, reading: [], KEYWORDS)  # it has no files to open


@dataclass(frozen=True)
class Input:
    """The files of one format, or the arrays in memory, that one argument names."""

    options: ReadOptions
    format: Format | None = None
    files: Sequence[SourceFile] = ()
    arrays: Sequence[Any] = ()
    names: Sequence[str] | None = None  # of the arrays' columns, if they were DataFrames

    @classmethod
    def find(
        cls,
        source: Any,
        format: str | None,
        options: ReadOptions,
        dest: Location | None,
        source_options: Mapping[str, Any] | None,
        compression: str | None = "infer",
        n_paired: int = 0,
    ) -> Input:
        """Look up the files of `source`.

        A file that is named twice is read once, unless there are `n_paired` files in all: those go
        one by one with as many files of features.
        """
        items = list(source) if isinstance(source, list | tuple) else [source]
        if not items:
            raise InputError("The list of sources is empty. Name at least one file.")
        if not all(isinstance(item, str | os.PathLike) for item in items):
            return cls(
                options, arrays=arrays.accept(source, options), names=_names_of(items, options)
            )
        try:
            addresses = [Location.parse(item, source_options) for item in items]
        except StorageError as error:
            raise InputError(str(error)) from None
        named = None if format is None else format_named(format, options.keyword("format"))
        return cls(options, *Search(named, compression, options, dest, n_paired).find(addresses))

    @classmethod
    def of_tables(cls, source: Any, options: ReadOptions) -> Input | None:
        """Take a table in memory, or a list of tables or of records. Else return None."""
        items = list(source) if isinstance(source, list | tuple) else [source]
        if not items or not all(map(is_in_memory_table, items)):
            return None
        if isinstance(source, list | tuple) and all(isinstance(item, Mapping) for item in items):
            columns = dict.fromkeys(chain.from_iterable(items))
            items = [{column: [item.get(column) for item in items] for column in columns}]
        tables = [MemoryTable(item) for item in items]
        for number, table in enumerate(tables if len(tables) > 1 else ()):
            table.name = f"table {number} (counting from 0)"
        return cls(options, _IN_MEMORY, arrays=tables)

    @property
    def format_name(self) -> str | None:
        return self.format.name if self.format else None

    @property
    def keywords(self) -> frozenset[str]:
        """The keywords of `convert` that apply to its format."""
        return self.format.keywords if self.format else arrays.KEYWORDS

    @property
    def n_bytes(self) -> int:
        """About its size as text."""
        sizes = [f.stamp.n_bytes * (_TYPICAL_INFLATION if f.compression else 1) for f in self.files]
        return sum(sizes) + sum(map(arrays.size_of, self.arrays))

    @property
    def table_folders(self) -> list[Location]:
        """The folders of parts or partitions, and the Delta tables, that its files belong to."""
        roots = {file.membership.root: file.location for file in self.files if file.membership}
        return [replace(location, path=root) for root, location in roots.items()]

    def open(self, reading: Reading) -> list[Source]:
        if self.format is _IN_MEMORY:
            used = [names_in(reading.options.columns or ()), *(s.columns for s in reading.fields)]
            for table in self.arrays:
                table.require_readable(chain(names_in(reading.options.label_columns or ()), *used))
            return widened(open_tables(self.arrays, reading), reading.count)
        if self.format:
            return widened(self.format.open(self.files, reading), reading.count)
        sources = [arrays.open_array(array, reading) for array in self.arrays]
        if self.names is None or reading.options.transpose:
            return sources
        return [replace(source, column_names={FEATURES: list(self.names)}) for source in sources]

    def fingerprints(self) -> list[dict[str, Any]]:
        """Describe each file or array as a manifest records it, so that a rerun can compare."""
        role = "labels" if self.options.is_labels else self.options.field or "features"
        stamps = [(str(file), file.stamp) for file in self.files]
        stamps += [
            (name, Stamp(n, version)) for name, n, version in map(arrays.stamp_of, self.arrays)
        ]
        return [
            {
                "role": role,
                "name": name,
                "n_bytes": stamp.n_bytes,
                "version": stamp.version or unknown_version(),
                **({"fine_version": stamp.fine_version} if stamp.fine_version else {}),
            }
            for name, stamp in stamps
        ]

    def check_unchanged(self) -> None:
        for file in self.files:
            assert self.format is not None
            with reading_source():
                now = self.format.stamp(file.location)
            if not file.stamp.matches(now):
                raise InputError(
                    f"{file} changed while it was being read. Convert it again once it is complete."
                )


def _names_of(items: list[Any], options: ReadOptions) -> list[str] | None:
    """Find the column names of DataFrames, which must all have the same."""
    stacked = items if hasattr(items[0], "shape") else items[:1]  # else they are one array's rows
    first, *others = map(arrays.column_names_of, stacked)
    if first and any(names not in (None, first) for names in others):
        raise InputError(
            f"The DataFrames of {'labels' if options.is_labels else 'features'} differ in their "
            "columns, or in their order. Stack them with pandas.concat."
        )
    return first


def files_to_probe(inputs: Sequence[Input]) -> list[tuple[str, Location]]:
    return [("a source", file.location) for input in inputs for file in input.files]


def counting_pass(runner: Runner) -> CountingPass:
    """Make the function by which a text format counts its rows on the job's scheduler."""

    def count(work: Callable[[TextRange], Counted], ranges: Sequence[TextRange]) -> list[Counted]:
        return runner.run("count", [Task(partial(work, text), text.n_bytes) for text in ranges])

    return count


def work_version(origin: Origin, inputs: Sequence[Input], *, overwrite: bool) -> Any:
    """Say what a killed run must have had for its work to be taken up.

    That is more than a finished dataset must match. An overwrite is asked for when something has
    changed, so it does not trust a file's time alone.
    """
    stamps = [file.stamp for input in inputs for file in input.files]
    if overwrite and not all(stamp.change_mark for stamp in stamps):
        return unknown_version()
    return [with_places(origin), stamps]


@contextmanager
def unchanging(inputs: Sequence[Input]) -> Iterator[None]:
    """Raise if a file changes during the block. That error replaces any fault found in it."""
    try:
        yield
    except InputError:
        for input in inputs:
            input.check_unchanged()
        raise
    for input in inputs:
        input.check_unchanged()
