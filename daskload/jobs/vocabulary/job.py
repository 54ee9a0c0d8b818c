"""Gives each `NamedMatrix` of some sources its names, and adds the pieces that read it."""

from __future__ import annotations

import logging
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import pyarrow as pa

from daskload.core import categories
from daskload.core.arrays import MIB
from daskload.core.builtin_fields import FEATURES
from daskload.core.errors import InputError
from daskload.core.schema import Schema
from daskload.formats.source import Chunk, Entries, Piece, Source
from daskload.formats.tables.named_matrix import NamedMatrix, NamedNumbers, TokenReader
from daskload.jobs.runner.local import LocalBackend
from daskload.jobs.runner.receipts import ResumableTask
from daskload.jobs.runner.runner import Runner, Task
from daskload.jobs.runner.shared import SharedStrings
from daskload.jobs.sort.plan import Sizes
from daskload.jobs.stacking import MappedPiece
from daskload.jobs.vocabulary.count import Count, CountedPiece, Counts
from daskload.jobs.vocabulary.files import Sections
from daskload.jobs.vocabulary.merge import Merge, Merged, limited, plan_merges
from daskload.jobs.writing import claiming
from daskload.storage.destination import Run
from daskload.storage.location import Location
from daskload.storage.string_lists import decode_stream, encode_batches, stream_of

_UNSEEN = "unseen in "  # before a field's name, in a piece's tally
_FEWEST_MERGES = 8  # so that a vocabulary of any size keeps some cores busy


@dataclass(frozen=True)
class FoundNames:
    """A matrix's names, of which those that were counted still lie in scratch."""

    n_columns: int
    parts: Sequence[Sections | bytes]
    run: Run

    def batches(self) -> Iterator[Any]:
        """Yields them as `write_string_list` takes them."""
        for part in self.parts:
            yield from part.read(self.run) if isinstance(part, Sections) else [part]

    def strings(self) -> pa.Array:
        return decode_stream(b"".join(stream_of(self.batches())))


def named_matrices(sources: Sequence[Source]) -> list[str]:
    """Lists the fields that are read by a vocabulary, which all sources must agree on."""
    owners = {
        field: source
        for source in sources
        for field, reader in source.readers.items()
        if isinstance(reader, NamedMatrix)
    }
    for field, owner in owners.items():
        for source in sources:
            if field in source.fields and not isinstance(source.readers.get(field), NamedMatrix):
                raise InputError(
                    f"The column {owner.readers[field].columns[0]!r} holds strings in {owner.name} "
                    f"but numbers in {source.name}. Save it alike in every file; or add "
                    "'min_count': 1 beside its 'indices', which takes numbers for names too."
                )
    return list(owners)


def with_known_names(
    sources: Sequence[Source], names: Mapping[str, pa.Array], range_bytes: int, run: Run | None
) -> list[Source]:
    """Makes these fields look their tokens up. The pieces tally those that they do not find."""
    shared = {field: SharedStrings(strings, run) for field, strings in names.items()}
    result = []
    for source in sources:
        readers = {
            f: _reader(source, f).with_names(shared[f].get) for f in names if f in source.fields
        }
        if readers:
            tallying = {field: replace(r, keeps_unseen=True) for field, r in readers.items()}
            pieces = source.table.pieces(tallying, range_bytes)
            source = _extended(source, readers, [MappedPiece(p, _drop_unseen) for p in pieces])
        result.append(source)
    return result


def with_counted_names(
    sources: Sequence[Source], fields: Collection[str], sizes: Sizes, run: Run, runner: Runner
) -> tuple[list[Source], dict[str, FoundNames]]:
    """Counts these fields' tokens. The sources then read them from scratch."""
    if not fields:
        return list(sources), {}
    vocabularies = _counted(sources, fields, sizes, run, runner)
    _merge(list(vocabularies.values()), sizes, run, runner)

    found = {}
    result = list(sources)
    for field in fields:
        found[field], pieces = _numbered(sources, field, vocabularies, sizes.range_bytes, run)
        for number, source in enumerate(result):
            reader = replace(_reader(source, field), n_columns=found[field].n_columns)
            result[number] = _extended(source, {field: reader}, pieces[number])
    return result, found


def with_names_in_memory(
    sources: Sequence[Source], known: Mapping[str, pa.Array], range_bytes: int, runner: Runner
) -> tuple[list[Source], dict[str, pa.Array]]:
    """Serves a job that has no one run: it counts in a temporary folder, and then looks up."""
    fields = named_matrices(sources)
    names = {field: known[field] for field in fields if field in known}
    unknown = [field for field in fields if field not in known]
    if unknown:
        if runner.backend.is_cluster:  # whose workers would not see that folder
            runner = Runner(LocalBackend("threads"), runner.job)
        sizes = Sizes.choose(0, runner.backend.thread_memory(), range_bytes, None)
        with TemporaryDirectory(prefix="daskload-") as path:
            folder = Location.parse(path)
            with claiming(runner, folder, None, overwrite=True, is_scratch_small=True) as claimed:
                run = claimed.start(None, sizes, [])
                _, found = with_counted_names(sources, unknown, sizes, run, runner)
                names |= {field: each.strings() for field, each in found.items()}
    return with_known_names(sources, names, range_bytes, None), names


def with_categories(schema: Schema, fields: Collection[str]) -> Schema:
    """Marks the fields whose names are stored as categories, as all are but the features'."""
    return Schema.of(
        (name, replace(type, has_categories=True) if name in fields and name != FEATURES else type)  # type: ignore[call-arg]
        for name, type in schema
    )


def log_unseen_tokens(source_name: str, tallies: Sequence[Mapping[str, int]]) -> None:
    for key in sorted({key for tally in tallies for key in tally if key.startswith(_UNSEEN)}):
        logging.getLogger("daskload").warning(
            "%s has %s word(s) or value(s) that are not in the vocabulary of %r. They are dropped.",
            source_name,
            f"{sum(tally.get(key, 0) for tally in tallies):,}",
            key.removeprefix(_UNSEEN),
        )


class _PartOf(NamedTuple):
    """Names one part of a `NamedMatrix`."""

    field: str
    number: int


class _Counted:
    """One vocabulary on its way through the stages."""

    def __init__(self, reader: TokenReader, n_sources: int) -> None:
        self.reader = reader  # the first source's
        self.file = reader.file + (f" with {n_sources - 1:,} more" if n_sources > 1 else "")
        self.counts: list[Counts] = []
        self.owners: list[int] = []  # the number of each one's source
        self.merges: list[Merge] = []
        self.merged: list[Merged] = []
        self.n_kept = 0

    def refusal(self, problem: str) -> InputError:
        names = ", ".join(map(repr, self.reader.vocabulary.names))
        return InputError(f"{self.file}, column {names}: {problem}")


def _counted(
    sources: Sequence[Source], fields: Collection[str], sizes: Sizes, run: Run, runner: Runner
) -> dict[_PartOf, _Counted]:
    """Counts all vocabularies, in one pass."""
    vocabularies = {
        _PartOf(field, number): _Counted(part, len(sources))
        for field in fields
        for number, part in enumerate(_reader(sources[0], field).parts)
        if isinstance(part, TokenReader)
    }
    keys = {str(number): part_of for number, part_of in enumerate(vocabularies)}
    tasks: list[Task[list[Counts]]] = []
    owners = []
    for owner, source in enumerate(sources):
        readers = {key: _reader(source, field).parts[n] for key, (field, n) in keys.items()}
        for piece in source.table.pieces(readers, sizes.range_bytes):
            work = Count(f"vocabulary-{len(tasks)}", piece, sizes.part_bytes, run)
            resumable = ResumableTask(run, work.name, work, _counts_from_json)
            tasks.append(Task(resumable, piece.n_bytes))
            owners.append(owner)
    for owner, written in zip(owners, runner.run("vocabulary", tasks), strict=True):
        for counts in written:
            vocabularies[keys[counts.key]].counts.append(counts)
            vocabularies[keys[counts.key]].owners.append(owner)
    return vocabularies


def _counts_from_json(stored: list[Any]) -> list[Counts]:
    return [Counts.from_json(fields) for fields in stored]


def _merge(vocabularies: Sequence[_Counted], sizes: Sizes, run: Run, runner: Runner) -> None:
    """Plans and runs each vocabulary's merges, and refuses one that is too large or empty."""
    for number, each in enumerate(vocabularies):
        n_bytes = sum(counts.tokens.n_bytes for counts in each.counts)
        task_bytes = min(max(n_bytes // _FEWEST_MERGES, MIB), sizes.part_bytes // 4)
        rule = each.reader.vocabulary
        each.merges = plan_merges(f"merge-{number}", each.counts, rule.min_count, task_bytes, run)
        if rule.max_columns is not None:
            histograms = runner.run("rank", [Task(m.histogram, m.n_bytes) for m in each.merges])
            each.merges = limited(each.merges, histograms, rule.max_columns)

    planned = [(each, merge) for each in vocabularies for merge in each.merges]
    results: dict[int, Merged] = {}

    def add(index: int, merged: Merged) -> None:
        results[index] = merged
        each, _ = planned[index]
        each.n_kept += merged.n_kept
        if each.n_kept > categories.MAX_CATEGORIES:
            raise each.refusal(
                f"the vocabulary has over {categories.MAX_CATEGORIES:,} entries, which is the "
                "limit. Raise 'min_count', give 'max_columns', or hash with 'n_columns'."
            )

    tasks = [Task(ResumableTask(run, m.name, m, Merged.from_json), m.n_bytes) for _, m in planned]
    runner.each("merge", tasks, add)
    for index, (each, _) in enumerate(planned):
        each.merged.append(results[index])
    for each in vocabularies:
        _require_some(each)


def _require_some(each: _Counted) -> None:
    rule = each.reader.vocabulary
    what = "word" if rule.cut.ngrams else "value"
    n_distinct = sum(merged.n_distinct for merged in each.merged)
    if n_distinct and not each.n_kept:
        raise each.refusal(
            f"no {what} is left, as none of its {n_distinct:,} is in {rule.min_count:,} rows. "
            "Lower 'min_count'."
        )
    # Beside other parts, one column may be empty for a day.
    if not n_distinct and not each.reader.prefix:
        meaning = " A word is two or more letters or digits." if rule.cut.ngrams else ""
        raise each.refusal(f"no row has a {what}.{meaning} Check that this is the right column.")


def _numbered(
    sources: Sequence[Source],
    field: str,
    vocabularies: Mapping[_PartOf, _Counted],
    range_bytes: int,
    run: Run,
) -> tuple[FoundNames, dict[int, list[Piece]]]:
    """Lays a matrix's parts side by side. Also returns the pieces that read it, by source."""
    pieces = defaultdict[int, list[Piece]](list)
    names: list[Sections | bytes] = []
    n_columns = 0
    for number, part in enumerate(_reader(sources[0], field).parts):
        if isinstance(part, NamedNumbers):
            shift = partial(_shift_columns, n_columns)
            for owner, source in enumerate(sources):
                own: Any = _reader(source, field).parts[number]
                found = source.table.pieces({field: own.reader}, range_bytes)
                pieces[owner] += [MappedPiece(piece, shift) for piece in found]
            names.append(encode_batches(part.strings()))
            n_columns += len(part.names)
            continue
        each = vocabularies[_PartOf(field, number)]
        numbers: list[list[tuple[Sections, int]]] = [[] for _ in each.counts]
        for merge, merged in zip(each.merges, each.merged, strict=True):
            for place, of_counts in enumerate(merge.lists):
                numbers[of_counts].append((merged.numbers.only(place, place + 1), n_columns))
            names.append(merged.names)
            n_columns += merged.n_kept
        for owner, counts, its_numbers in zip(each.owners, each.counts, numbers, strict=True):
            pieces[owner].append(CountedPiece(field, counts.rows, its_numbers, run))
    return FoundNames(n_columns, names, run), pieces


def _reader(source: Source, field: str) -> NamedMatrix:
    reader = source.readers[field]
    assert isinstance(reader, NamedMatrix)
    return reader


def _extended(
    source: Source, readers: Mapping[str, NamedMatrix], pieces: Sequence[Piece]
) -> Source:
    return replace(
        source,
        fields={**source.fields, **{field: reader.shape for field, reader in readers.items()}},
        pieces=[*source.pieces, *pieces],
        readers={**source.readers, **readers},
    )


def _matrices(chunk: Chunk) -> dict[str, Entries]:
    return {field: found for field, found in chunk.fields.items() if isinstance(found, Entries)}


def _drop_unseen(chunk: Chunk) -> Chunk:
    found = _matrices(chunk)
    kept = {field: entries.where(entries.columns >= 0) for field, entries in found.items()}
    n_unseen = {_UNSEEN + field: len(found[field].rows) - len(kept[field].rows) for field in found}
    return Chunk(kept, chunk.done, {key: n for key, n in n_unseen.items() if n})


def _shift_columns(first_column: int, chunk: Chunk) -> Chunk:
    found = _matrices(chunk).items()
    shifted = {name: each._replace(columns=each.columns + first_column) for name, each in found}
    return chunk._replace(fields=shifted)
