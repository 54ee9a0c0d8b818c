"""Exports a view as a folder of files, in three stages.

1. **count** each piece's rows and entries, which headers and offsets need.
2. **encode** each piece into streams of bytes. For a format of shards, those are the files.
3. **write** any other format's files, by joining ranges of the streams in scratch.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from daskload.core.arrays import MIB, Array, cut_by_size, offsets_of
from daskload.core.row_set import RowSet
from daskload.dataset.view import View, ViewPiece
from daskload.formats.export import Export, ExportedRows, Output, Totals
from daskload.jobs.export.rows import (
    PIECE_BYTES,
    count_rows,
    in_source_order,
    only_kept,
    recoded,
    repeating,
)
from daskload.jobs.runner.progress import report
from daskload.jobs.runner.runner import Runner, Task
from daskload.storage.destination import Run
from daskload.storage.location import Location
from daskload.storage.retries import cleaning_up
from daskload.storage.staging import make_folders, staging

_CHUNK_BYTES = 2 * MIB  # encoded at once; text takes many times that on the way
_COPY_BYTES = 8 * MIB

_ScratchRange = tuple[str, int, int]  # a scratch file, and a range of its bytes


def write_folder(
    view: View,
    folder: Location,
    writer: Export,
    fields: list[str],
    runner: Runner,
    *,
    has_features: bool,
    overwrite: bool,
    scheduler: Any,
    progress: bool | None,
) -> list[str]:
    """Returns the names of the files."""
    record = f"{writer.record_folder}_export-{writer.name}.json"
    with (
        staging(folder, record, overwrite=overwrite) as (stage, run),
        runner.stopping(cleaning_up()(run.claim.release)),
    ):
        runner.backend.probe([*view.landmarks, ("the destination", run.claim.file)])
        if writer.group_field in fields:
            view = in_source_order(view, run, scheduler, progress)
        info, pieces, befores, kept_codes = count_rows(
            view, fields, runner, has_features=has_features, row_bytes=writer.row_bytes
        )
        lacks_rows = view.n_rows < info.n_source_rows
        row_set = view.row_set if lacks_rows and writer.numbers_rows else None
        settings = _Settings(writer, info.totals, kept_codes, row_set)
        outputs = list(writer.outputs(info)) if writer.outputs else []  # shards need none
        names = [output.name for output in outputs]
        stage.refuse_collisions([*names, *writer.rivals])
        make_folders(run.folder, ["", *names])

        sizes = _encode_all(pieces, befores, settings, run, runner)
        _write_outputs(outputs, sizes, run, runner)
        names = names or [_shard_name(number, *streams) for number, streams in enumerate(sizes)]
        stage.commit(run, names)
    return names


def _encode_all(
    pieces: list[ViewPiece], befores: list[Totals], settings: _Settings, run: Run, runner: Runner
) -> list[dict[str, int]]:
    """Encode each piece, given the totals of those before it."""
    tasks = []
    for number, (piece, before) in enumerate(zip(pieces, befores, strict=True)):
        work = partial(repeating, _encode, run, settings, number, piece, before)
        tasks.append(Task(work, piece.n_bytes, piece.n_rows))
    return runner.run("encode", tasks)


def _shard_name(number: int, stream: str) -> str:
    """Name the file of one piece's stream. It is not quoted, as WebHDFS decodes a name twice."""
    return f"shard-{number:05d}.{stream.replace('/', '-')}"


class _Settings(NamedTuple):
    """What is the same for all of an export's pieces."""

    writer: Export
    whole: Totals
    kept_codes: dict[str, RowSet]  # of the fields whose other categories are left out
    row_set: RowSet | None


def _encode(
    run: Run, settings: _Settings, number: int, piece: ViewPiece, before: Totals
) -> dict[str, int]:
    """Encode one piece, and return how many bytes went to each stream."""
    writer, whole, kept_codes, row_set = settings
    folder = run.scratch if writer.outputs else run.folder
    first_row = before.n_rows
    fields = list(whole.n_items)
    categories = only_kept(piece.segment.all_categories(fields), kept_codes)
    sizes: Counter[str] = Counter()
    files = {}
    with ExitStack() as stack:
        for stored in piece.blocks(fields):
            run.claim.check()
            rows = recoded(stored, kept_codes)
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
    spans = (slice(span.start, span.stop) for span in cut_by_size(weights, PIECE_BYTES))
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
        repeating(_write_file, run, output, ranges)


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
