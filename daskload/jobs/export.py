"""Exports a view in another program's format, in three stages.

1. **count** each piece's rows and entries, which headers and offsets need.
2. **encode** each piece into streams of bytes. For a format of shards, those are the files.
3. **write** any other format's files, by joining ranges of the streams in scratch.
"""

from __future__ import annotations

import logging
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import replace
from functools import partial, reduce
from itertools import accumulate
from typing import Any, NamedTuple, TypeVar

import numpy as np

from daskload.core.arrays import MIB, Array, cut_by_size, offsets_of
from daskload.core.bijection import RowOrder
from daskload.core.builtin_fields import FEATURES, extra_names, matrix_names
from daskload.core.categories import codes_in
from daskload.core.meaning import padded
from daskload.core.row_set import RowSet
from daskload.core.rows import Rows
from daskload.dataset.view import View, ViewPiece
from daskload.formats.export import Export, ExportedRows, ExportInfo, Output, Totals
from daskload.formats.registry import export_named
from daskload.jobs.destinations import check_destination
from daskload.jobs.runner.progress import report
from daskload.jobs.runner.runner import Runner, Task, running
from daskload.jobs.transform.job import save
from daskload.storage.destination import Run
from daskload.storage.errors import BrokenStreamError
from daskload.storage.location import Location
from daskload.storage.retries import cleaning_up, with_retries
from daskload.storage.segment import Segment
from daskload.storage.staging import make_folders, staging
from daskload.storage.writer import Categories

_PIECE_BYTES = 128 * MIB  # about a shard
_CHUNK_BYTES = 2 * MIB  # encoded at once; text takes many times that on the way
_COPY_BYTES = 8 * MIB

_ScratchRange = tuple[str, int, int]  # a scratch file, and a range of its bytes
Result = TypeVar("Result")


def export(
    view: View,
    folder: Location,
    format: str,
    *,
    overwrite: bool,
    scheduler: Any,
    progress: bool | None,
) -> list[str]:
    writer = export_named(format)
    segment = view.segment
    check_destination(folder, segment.folders, for_dataset=False)
    fields = matrix_names(segment.schema) + writer.holds(segment.schema)
    left_out = [name for name in extra_names(segment.schema) if name not in fields]
    if left_out:
        logging.getLogger("daskload").warning(
            "The fields %s are left out: %s has no place for their kind, or their name has more "
            "than letters, digits, spaces and ._+- in it. dataset.table() gives them, with the "
            "row ids.",
            left_out,
            format,
        )
    title = f"export {view.name} to {folder} as {format}"
    record = f"{writer.record_folder}_export-{format}.json"
    with (
        running(
            scheduler, title, progress=progress, source=segment.name, destination=str(folder)
        ) as runner,
        staging(folder, record, overwrite=overwrite) as (stage, run),
        runner.stopping(cleaning_up()(run.claim.release)),
    ):
        runner.backend.probe([*view.landmarks, ("the destination", run.claim.file)])
        if writer.group_field in fields:
            view = _in_source_order(view, run, scheduler, progress)
        pieces = view.pieces(fields, _PIECE_BYTES, writer.row_bytes)
        tasks = [Task(partial(_count, p, fields), p.n_bytes, p.n_rows) for p in pieces]
        counts = runner.run("count", tasks)
        totals = [each.totals for each in counts]
        *befores, whole = accumulate(totals, Totals.plus, initial=Totals())

        lacks_rows = view.n_rows < segment.n_source_rows
        kept_codes = _kept_codes(segment.all_categories(fields), counts) if lacks_rows else {}
        row_set = view.row_set if lacks_rows and writer.numbers_rows else None
        settings = _Settings(writer, whole, kept_codes, row_set)
        outputs = _outputs(segment, fields, settings)
        names = [output.name for output in outputs]
        stage.refuse_collisions([*names, *writer.rivals])
        make_folders(run.folder, ["", *names])

        sizes = _encode_all(pieces, befores, settings, run, runner)
        _write_outputs(outputs, sizes, run, runner)
        names = names or [_shard_name(number, *streams) for number, streams in enumerate(sizes)]
        stage.commit(run, names)
        runner.job.rows_written = view.n_rows
    return [str(folder / name) for name in names]


def _outputs(segment: Segment, fields: list[str], settings: _Settings) -> list[Output]:
    """Ask the format which files to make of the streams. A format of shards needs none."""
    axis = segment.axis(FEATURES)
    info = ExportInfo(
        segment.schema.only(fields),
        segment.n_source_rows,
        settings.whole,
        axis.names and padded(axis.names, axis.n_columns),
        _only(segment.all_categories(fields), settings.kept_codes),
    )
    return list(settings.writer.outputs(info)) if settings.writer.outputs else []


def _encode_all(
    pieces: list[ViewPiece], befores: list[Totals], settings: _Settings, run: Run, runner: Runner
) -> list[dict[str, int]]:
    """Encode each piece, given the totals of those before it."""
    tasks = []
    for number, (piece, before) in enumerate(zip(pieces, befores, strict=True)):
        work = partial(_repeating, _encode, run, settings, number, piece, before)
        tasks.append(Task(work, piece.n_bytes, piece.n_rows))
    return runner.run("encode", tasks)


def _shard_name(number: int, stream: str) -> str:
    """Name the file of one piece's stream. It is not quoted, as WebHDFS decodes a name twice."""
    return f"shard-{number:05d}.{stream.replace('/', '-')}"


def _repeating(write: Callable[..., Result], *arguments: Any) -> Result:
    """Call `write` again if its stream breaks, since a broken one cannot be taken up."""
    return with_retries(
        partial(write, *arguments), lambda error: str(error).rstrip("."), only=BrokenStreamError
    )


def _in_source_order(view: View, run: Run, scheduler: Any, progress: bool | None) -> View:
    """Give the same rows by ascending id, by way of a copy in scratch if they lie otherwise."""
    if not view.n_rows or view.segment.is_in_source_order:
        return view
    copy = save(
        view,
        run.scratch / "sorted",
        RowOrder("identity"),
        groups=False,
        overwrite=True,
        scheduler=scheduler,
        progress=progress,
        keeps_every_field=False,
    )
    return View(copy)


class _PieceCounts(NamedTuple):
    totals: Totals
    codes: dict[str, RowSet]  # those that the rows have, of each category field


class _Settings(NamedTuple):
    """What is the same for all of an export's pieces."""

    writer: Export
    whole: Totals
    kept_codes: dict[str, RowSet]  # of the fields whose other categories are left out
    row_set: RowSet | None


def _count(piece: ViewPiece, fields: list[str]) -> _PieceCounts:
    categories = piece.segment.all_categories(fields)
    totals = Totals()
    codes = {name: RowSet.of_chunks([], len(strings)) for name, strings in categories.items()}
    for rows in piece.blocks(fields):
        totals = totals.plus(Totals.of(rows))
        for name, found in codes.items():
            found.insert(codes_in(rows.columns[name]))
    return _PieceCounts(totals, codes)


def _kept_codes(categories: Categories, counts: list[_PieceCounts]) -> dict[str, RowSet]:
    """Unite the codes that the pieces have, for each category field."""
    return {
        name: reduce(
            RowSet.united, (c.codes[name] for c in counts), RowSet.of_chunks([], len(each))
        )
        for name, each in categories.items()
    }


def _only(categories: Categories, kept_codes: Mapping[str, RowSet]) -> Categories:
    kept = {name: categories[name].filter(codes.mask()) for name, codes in kept_codes.items()}
    return {**categories, **kept}


def _recoded(rows: Rows, kept_codes: Mapping[str, RowSet]) -> Rows:
    """Close up the codes over the categories that are left out."""
    columns = dict(rows.columns)
    for name, kept in kept_codes.items():
        codes = np.array(columns[name].values)
        codes[codes >= 0] = kept.ranks(codes[codes >= 0])
        columns[name] = replace(columns[name], values=codes)
    return Rows(rows.ids, columns)


def _encode(
    run: Run, settings: _Settings, number: int, piece: ViewPiece, before: Totals
) -> dict[str, int]:
    """Encode one piece, and return how many bytes went to each stream."""
    writer, whole, kept_codes, row_set = settings
    folder = run.scratch if writer.outputs else run.folder
    first_row = before.n_rows
    fields = list(whole.n_items)
    categories = _only(piece.segment.all_categories(fields), kept_codes)
    sizes: Counter[str] = Counter()
    files = {}
    with ExitStack() as stack:
        for stored in piece.blocks(fields):
            run.claim.check()
            rows = _recoded(stored, kept_codes)
            for span in cut_by_size(rows.row_bytes() + writer.row_bytes, _CHUNK_BYTES):
                chunk = ExportedRows(rows.slice(span), before, whole, categories, row_set)
                for stream, data in writer.encode(chunk).items():
                    if stream not in files:
                        files[stream] = stack.enter_context(
                            (folder / _shard_name(number, stream)).streaming()
                        )
                    files[stream](data.view(np.uint8))
                    sizes[stream] += data.nbytes
                before = before.plus(Totals.of(chunk.rows))
            report((before.n_rows - first_row) / piece.n_rows)
        for write in files.values():
            write(writer.shard_trailer)
    return dict(sizes)


def _write_outputs(
    outputs: list[Output], sizes: list[dict[str, int]], run: Run, runner: Runner
) -> None:
    """Make the output files from the streams, several small ones to a task."""
    starts: dict[str | None, Array] = defaultdict(lambda: np.zeros(1, np.int64))
    starts |= {
        stream: offsets_of([size.get(stream, 0) for size in sizes])
        for stream in set().union(*sizes)
    }
    plans = [(output, list(_ranges(output, starts[output.stream]))) for output in outputs]
    weights = [
        len(output.head) + sum(stop - start for _, start, stop in ranges)
        for output, ranges in plans
    ]
    spans = (slice(span.start, span.stop) for span in cut_by_size(weights, _PIECE_BYTES))
    runner.run("write", [Task(partial(_write, run, plans[s]), sum(weights[s])) for s in spans])


def _ranges(output: Output, starts: Array) -> Iterator[_ScratchRange]:
    """Find an output's bytes in scratch. `starts` says where each piece begins in its stream."""
    span = output.span or range(starts[-1])
    for number in np.flatnonzero((starts[:-1] < span.stop) & (starts[1:] > span.start)).tolist():
        first, stop = starts[number : number + 2].tolist()
        if first < stop:  # else the task wrote no such file
            name = _shard_name(number, output.stream or "")
            yield name, max(span.start - first, 0), min(span.stop, stop) - first


def _write(run: Run, plans: list[tuple[Output, list[_ScratchRange]]]) -> None:
    for output, ranges in plans:
        _repeating(_write_file, run, output, ranges)


def _write_file(run: Run, output: Output, ranges: list[_ScratchRange]) -> None:
    with (run.folder / output.name).streaming() as write:
        write(output.head)
        chunks = _read_scratch(run, ranges)
        if output.finish:
            write(output.finish(b"".join(chunks)))
        else:
            for chunk in chunks:
                write(chunk)


def _read_scratch(run: Run, ranges: list[_ScratchRange]) -> Iterator[bytearray]:
    for name, start, stop in ranges:
        run.claim.check()
        for position in range(start, stop, _COPY_BYTES):
            chunk = bytearray(min(_COPY_BYTES, stop - position))
            (run.scratch / name).read_into(chunk, position)
            yield chunk
