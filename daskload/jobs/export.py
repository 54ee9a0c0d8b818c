"""The export job: count, encode each portion into streams, cut the files from those, commit."""

import importlib
import pkgutil
import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import replace
from functools import partial, reduce
from itertools import accumulate
from typing import Any, NamedTuple, TypeVar

import numpy as np

from daskload import formats as exports
from daskload.core.arrays import MIB, Array, cut_by_size, offsets_of
from daskload.core.bijection import RowOrder
from daskload.core.builtin_fields import FEATURES, extra_names, matrix_names
from daskload.core.categories import codes_in
from daskload.core.meaning import for_every_column
from daskload.core.row_set import RowSet
from daskload.core.rows import Rows
from daskload.dataset.view import View, ViewPiece
from daskload.formats.export import Export, ExportedRows, ExportInfo, Output, Totals
from daskload.jobs.destinations import refuse_writing_inside
from daskload.jobs.runner.progress import report
from daskload.jobs.runner.runner import Runner, Task, running
from daskload.jobs.transform import job as copying
from daskload.storage.destination import Run
from daskload.storage.errors import BrokenStreamError
from daskload.storage.location import Location
from daskload.storage.retries import cleaning_up, with_retries
from daskload.storage.staging import make_folders, staging
from daskload.storage.writer import Categories

_PIECE_BYTES = 128 * MIB  # about a shard
_BLOCK_BYTES = 2 * MIB  # encoded at once; text takes many times that on the way
_COPY_BYTES = 8 * MIB

ScratchSlice = tuple[str, int, int]  # a scratch file, and a range of its bytes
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
    writer, segment = _export_named(format), view.segment
    refuse_writing_inside(folder, segment.folders)
    fields = matrix_names(segment.schema) + writer.holds(segment.schema)
    if left_out := [name for name in extra_names(segment.schema) if name not in fields]:
        warnings.warn(
            f"The fields {left_out} are left out: {format} has no place for their kind, or "
            "their name has more than letters, digits, spaces and ._+- in it. dataset.table() "
            "gives them, with the row ids.",
            stacklevel=3,
        )
    title = f"export {view.name} to {folder} as {format}"
    with (
        running(
            scheduler, title, progress=progress, source=segment.name, destination=str(folder)
        ) as runner,
        staging(folder, f"{writer.record_folder}_export-{format}.json", overwrite=overwrite) as (
            stage,
            run,
        ),
        runner.stopping(cleaning_up()(run.claim.release)),
    ):
        runner.backend.probe([*view.landmarks, ("the destination", run.claim.file)])
        if writer.group_field in fields:
            view = _in_source_order(view, run, scheduler, progress)
        is_part = view.n_rows < segment.n_source_rows
        portions = view.pieces(fields, _PIECE_BYTES, writer.row_bytes)
        counts = runner.run(
            "count", [Task(partial(_count, p, fields), p.n_bytes, p.n_rows) for p in portions]
        )
        totals = [each.totals for each in counts]
        *befores, whole = accumulate(totals, Totals.plus, initial=Totals())
        categories = segment.all_categories(fields)
        kept = _kept_codes(categories, counts) if is_part else {}
        axis = segment.axis(FEATURES)
        description = ExportInfo(
            segment.schema.only(fields),
            segment.n_source_rows,
            whole,
            for_every_column(axis.names, axis.n_columns),
            _only(categories, kept),
        )
        encoding = _Encoding(
            writer, whole, kept, view.row_set if is_part and writer.numbers_rows else None
        )
        outputs = list(writer.outputs(description)) if writer.outputs else []
        names = [output.name for output in outputs]
        stage.refuse_collisions([*names, *writer.rivals])
        make_folders(run.folder, ["", *names])
        tasks = [
            Task(
                partial(_repeating, _encode, run, encoding, number, portion, before),
                portion.n_bytes,
                portion.n_rows,
            )
            for number, (portion, before) in enumerate(zip(portions, befores, strict=True))
        ]
        sizes = runner.run("encode", tasks)
        _write_outputs(outputs, sizes, run, runner)
        names = names or [_shard_name(number, *streams) for number, streams in enumerate(sizes)]
        stage.commit(run, names)
        runner.job.rows_written = view.n_rows
    return [str(folder / name) for name in names]


def _export_named(format: str) -> Export:
    modules = (
        f"{exports.__name__}.{module.name}" for module in pkgutil.iter_modules(exports.__path__)
    )
    known = {e.name: e for m in modules for e in getattr(importlib.import_module(m), "EXPORTS", ())}
    if format not in known:
        raise ValueError(f"format must be one of {', '.join(sorted(known))}; not {format!r}.")
    return known[format]  # type: ignore[no-any-return]


def _shard_name(number: int, stream: str) -> str:
    """Not quoted: a WebHDFS DataNode decodes a name twice."""
    return f"shard-{number:05d}.{stream.replace('/', '-')}"


def _repeating(write: Callable[..., Result], *arguments: Any) -> Result:
    """A stream that breaks cannot be taken up, so its files are written anew."""
    return with_retries(
        partial(write, *arguments), lambda error: str(error).rstrip("."), only=BrokenStreamError
    )


def _in_source_order(view: View, run: Run, scheduler: Any, progress: bool | None) -> View:
    """The same rows, by way of a copy in scratch if they are stored in another order."""
    if not view.n_rows or not any(member.is_shuffled for _, member in view.segment.members):
        return view
    request = copying.CopyRequest(
        view, run.scratch / "sorted", None, RowOrder("identity"), is_for_keeping=False
    )
    return View(copying.write(request, overwrite=True, scheduler=scheduler, progress=progress)[0])


class _Count(NamedTuple):
    totals: Totals
    codes: dict[str, RowSet]  # those that the rows have, of each category field


class _Encoding(NamedTuple):
    """What is the same for all of an export's portions."""

    writer: Export
    whole: Totals
    kept_codes: dict[str, RowSet]  # of the fields whose other categories are left out
    row_set: RowSet | None


def _count(portion: ViewPiece, fields: list[str]) -> _Count:
    categories, totals = portion.segment.all_categories(fields), Totals()
    codes = {name: RowSet.of_chunks([], len(strings)) for name, strings in categories.items()}
    for rows in portion.blocks(fields):
        totals = totals.plus(Totals.of(rows))
        for name, found in codes.items():
            found.insert(codes_in(rows.columns[name]))
    return _Count(totals, codes)


def _kept_codes(categories: Categories, counts: list[_Count]) -> dict[str, RowSet]:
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
    run: Run, encoding: _Encoding, number: int, portion: ViewPiece, before: Totals
) -> dict[str, int]:
    """Returns the bytes written to each stream."""
    writer, whole, kept_codes, row_set = encoding
    folder, first_row = run.scratch if writer.outputs else run.folder, before.n_rows
    fields = list(whole.n_items)
    categories = _only(portion.segment.all_categories(fields), kept_codes)
    sizes, files = Counter[str](), {}
    with ExitStack() as stack:
        for stored in portion.blocks(fields):
            run.claim.check()
            rows = _recoded(stored, kept_codes)
            for span in cut_by_size(rows.row_bytes() + writer.row_bytes, _BLOCK_BYTES):
                block = ExportedRows(rows.slice(span), before, whole, categories, row_set)
                for stream, data in writer.encode(block).items():
                    if stream not in files:
                        files[stream] = stack.enter_context(
                            (folder / _shard_name(number, stream)).streaming()
                        )
                    files[stream](data.view(np.uint8))
                    sizes[stream] += data.nbytes
                before = before.plus(Totals.of(block.rows))
            report((before.n_rows - first_row) / portion.n_rows)
        for write in files.values():
            write(writer.shard_trailer)
    return dict(sizes)


def _write_outputs(
    outputs: list[Output], sizes: list[dict[str, int]], run: Run, runner: Runner
) -> None:
    starts: dict[str | None, Array] = defaultdict(lambda: np.zeros(1, np.int64))
    starts |= {
        stream: offsets_of([size.get(stream, 0) for size in sizes])
        for stream in set().union(*sizes)
    }
    plans = [(output, list(_slices(output, starts[output.stream]))) for output in outputs]
    weights = [
        len(output.head) + sum(stop - start for _, start, stop in slices)
        for output, slices in plans
    ]
    shares = (slice(span.start, span.stop) for span in cut_by_size(weights, _PIECE_BYTES))
    runner.run("write", [Task(partial(_write, run, plans[s]), sum(weights[s])) for s in shares])


def _slices(output: Output, starts: Array) -> Iterator[ScratchSlice]:
    span = output.span or range(starts[-1])
    for number in np.flatnonzero((starts[:-1] < span.stop) & (starts[1:] > span.start)).tolist():
        first, stop = starts[number : number + 2].tolist()
        if first < stop:  # else the task wrote no such file
            name = _shard_name(number, output.stream or "")
            yield name, max(span.start - first, 0), min(span.stop, stop) - first


def _write(run: Run, plans: list[tuple[Output, list[ScratchSlice]]]) -> None:
    def pieces(slices: list[ScratchSlice]) -> Iterator[bytearray]:
        for name, start, stop in slices:
            run.claim.check()
            for position in range(start, stop, _COPY_BYTES):
                piece = bytearray(min(_COPY_BYTES, stop - position))
                (run.scratch / name).read_into(piece, position)
                yield piece

    def write_file(output: Output, slices: list[ScratchSlice]) -> None:
        with (run.folder / output.name).streaming() as write:
            write(output.head)
            for piece in (
                [output.finish(b"".join(pieces(slices)))] if output.finish else pieces(slices)
            ):
                write(piece)

    for plan in plans:
        _repeating(write_file, *plan)
