"""Reruns over a dataset that version 0.1 made, which misread some sources without a word.

Such a dataset still counts as done, so that a pipeline keeps running; but its user is told.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping
from typing import Any

from daskload.jobs.convert.options import ConvertOptions
from daskload.jobs.convert.request import Request
from daskload.jobs.inputs import Input
from daskload.segments.stored.destination import writing
from daskload.segments.stored.manifest import DamagedManifestError, Manifest, NoDatasetError
from daskload.segments.stored.origin import difference
from daskload.segments.stored.segment import StoredSegment
from daskload.sources.column_choice import names_in
from daskload.sources.discovery.finding import Found, Search
from daskload.sources.formats.anndata import layout
from daskload.sources.formats.csv.reader import UNNAMED
from daskload.sources.formats.csv.table import tables_of
from daskload.sources.formats.tenx import lists
from daskload.sources.stores.opening import opened
from daskload.sources.text.name_lists import counts_rows
from daskload.storage import patterns
from daskload.storage.location import Location, Url, is_hidden
from daskload.storage.patterns import natural_order
from daskload.support.errors import DaskloadError


def finished(source: Any, dest: Url, asked: ConvertOptions) -> StoredSegment | None:
    """The dataset at `dest`, if version 0.1 made it by this very call."""
    try:
        manifest = Manifest.read(folder := Location.parse(dest, asked.storage_options))
    except (NoDatasetError, DamagedManifestError):
        return None
    if "readers" in manifest.origin:
        return None
    request = Request.of(source, dest, asked, _FirstSearch)
    if difference(manifest.origin, request.origin):
        return None
    with writing(folder, request.scratch, overwrite=False, on_cluster=False) as destination:
        segment = StoredSegment(folder, destination.finished(request.origin) or manifest)
    try:
        doubt = _doubt(Request.of(source, dest, asked), segment)
    except DaskloadError as error:
        doubt = f"its source is now refused ({error})"
    if doubt:
        warnings.warn(
            f"{folder} is done, but daskload 0.1 made it and may have misread the source: {doubt}. "
            "Pass overwrite=True once, to convert it again.",
            stacklevel=3,
        )
    return segment


class _FirstSearch(Search):
    """It took all that a glob matched, and all in a folder that was named like Parquet."""

    def _matches(self, pattern: Location) -> list[Location]:
        return patterns.matches(pattern)

    def _current(self, found: list[Found]) -> list[Found]:
        return found

    def _in_folder(self, folder: Location) -> list[Found]:
        for format in self._formats("parquet") if self.options.columns else ():
            files = (e.location for e in folder.walk(skip=is_hidden) if not e.is_folder)
            named = [f for f in files if f.name.endswith(format.suffixes)]
            if parts := natural_order(f for f in named if not self._is_output(f)):
                return [Found(part, format) for part in parts]
        return super()._in_folder(folder)


def _doubt(request: Request, segment: StoredSegment) -> str | None:
    if difference(segment.manifest.origin, request.origin):
        return "other files of the table are read now"
    options = request.origin["options"]
    if options.get("n_labels") == 1 and "label_base" not in options:
        counts = (g.n_items[1] or 0 for part in segment.manifest.parts for g in part.row_groups)
        if sum(counts) == segment.manifest.n_rows:
            return "every row has the one label, though a 0 now means no"
    for input in request.sources.inputs:
        check = _CHECKS.get(input.format.name if input.format else "")
        if check and (doubt := check(input, segment)):
            return doubt
    return None


def _doubt_anndata(input: Input, segment: StoredSegment) -> str | None:
    asked = input.options.label_columns
    for file in input.files:
        with opened(file) as root:
            paths = [f"obs/{name}" for name in names_in(asked or ())]
            labels = [column for path in paths if (column := layout.find_column(root, path))]
            if labels and isinstance(asked, Mapping) and "dense" in asked:
                return "a dense target was taken for label ids"
            if labels and labels[0].categories and not segment.side_file("label_names"):
                return "the codes of categories were taken for label ids"
            for table in ("obs", "var"):
                index = layout.table_columns(root, table)
                column = index and layout.find_column(root, f"{table}/{index[0]}")
                if column and column.categories:
                    return f"the codes of categories were taken for the names in {table}"
    return None


def _doubt_10x(input: Input, segment: StoredSegment) -> str | None:
    stored = segment.side_file("feature_ids"), segment.side_file("feature_names")
    for genes, barcodes in zip(input.files[1::3], input.files[2::3], strict=True):
        found, cells = lists.gene_list(genes), lists.barcode_list(barcodes, 0)[0]
        lines = (line.text.strip().decode() for line in barcodes.lines() if line.text.strip())
        are_plain = all([line] == row for row, line in zip(cells.rows, lines, strict=False))
        has_header = None in (each.has_header(each.n_lines, None) for each in (found, cells))
        names = tuple(map(list, zip(*lists.genes_in(found, has_header=False), strict=True)))
        if has_header or not are_plain or (stored[0] and names != stored):
            return "a header, quotes or another column went into the names of genes or cells"
    return None


def _doubt_csv(input: Input, segment: StoredSegment) -> str | None:
    is_features = not (input.options.is_labels or input.options.field)
    stored = segment.side_file("feature_names")
    for found in (table.layout for table in tables_of(input.files, input.options.header)):
        if is_features and (found.has_header != bool(stored) or set(stored or ()) - {*found.names}):
            return "its header was taken for a row, or garbled"
        first = found.column(0)
        is_counting = not first or (first[0].isdecimal() and counts_rows(first, [int(first[0])]))
        if is_features and found.names[0] in UNNAMED and not is_counting:
            return "its row names were dropped"
    return None


_CHECKS: dict[str, Callable[[Input, StoredSegment], str | None]] = {
    "anndata": _doubt_anndata,
    "10x": _doubt_10x,
    "csv": _doubt_csv,
}
