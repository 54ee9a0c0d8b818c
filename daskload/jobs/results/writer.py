"""Defines `ResultWriter`. Each rank sorts and writes its rows; rank 0 checks all, and commits."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing, suppress
from typing import Any, Self, TypedDict

import numpy as np
import pyarrow as pa

from daskload.core.arguments import flag, optional_whole_number
from daskload.core.arrays import Array
from daskload.core.builtin_fields import ROW_ID
from daskload.core.errors import DatasetError, InputError
from daskload.core.row_set import RowSet
from daskload.dataset.dataset import Dataset
from daskload.dataset.opening import view_of
from daskload.dataset.provenance import IDENTITY_KEY, RowIdentity, growing_identities, identity_of
from daskload.dataset.view import View
from daskload.formats.tables.table import SOURCE_ROWS_KEY
from daskload.jobs.destinations import check_destination
from daskload.jobs.results.columns import as_record_batch, described, difference, row_ids_of
from daskload.jobs.results.files import Sorter, write_file
from daskload.jobs.results.kept import kept_names, with_fields, with_no_rows
from daskload.jobs.results.rendezvous import Follower, Leader, count_attempt
from daskload.loading.options import find_ranks
from daskload.storage.location import Location, Url, is_hidden
from daskload.storage.retries import cleaning_up
from daskload.storage.segment import Segment
from daskload.storage.staging import Staging, files_of, staging

_RECORD = "_results.json"
_GUARD = "part-unfinished.parquet"  # which is not Parquet, and so stops any reader


class ResultWriter:
    """Writes a result for each of a dataset's rows as plain Parquet, in bounded memory.

    Use it in a `with` block. Leaving that checks the rows and commits the files, which have
    `row_id`, any `row_name`, the kept fields and the results. Each rank's files are in source
    order. After an exception nothing is written, and an earlier result stays.

    Args:
        dest: A folder of its own, as a path or any fsspec URL.
        dataset: The `Dataset` or view that the loader has, or its URL.
        keep: Fields to write beside the results, with categories as strings and times as times.
            They are read from `dataset`, so the loader need not deliver them, and its steps do not
            change them.
        partial: Allow rows without a result.
        overwrite: Replace an earlier result.
        rank: This process's number. By default it is found as a loader finds it.
        world_size: The number of processes, found likewise. Each needs a writer, even with no rows.
        timeout: The seconds for which leaving the block waits for another rank.
        scratch: A local folder with room for this rank's results; by default the temporary one.
        storage_options: Passed to fsspec for `dest`.

    Example:
        >>> with daskload.ResultWriter("totals", dataset) as out:
        ...     for batch in Loader(dataset, 2):
        ...         out.add(batch, total=batch.dense_features().sum(dim=1))
        >>> pq.read_table("totals").to_pydict()
        {'row_id': [0, 1, 2, 3], 'total': [1.0, 3.0, 4.0, 4.0]}
    """

    def __init__(
        self,
        dest: Url,
        dataset: Dataset | Url,
        *,
        keep: str | Sequence[str] | None = None,
        partial: bool = False,
        overwrite: bool = False,
        rank: int | None = None,
        world_size: int | None = None,
        timeout: float = 1800,
        scratch: Url | None = None,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        self._folder = Location.parse(dest, storage_options)
        self._view = view_of(dataset)
        self._kept = kept_names(self._view.segment, keep)
        self._partial = flag("partial", partial)
        self._overwrite = flag("overwrite", overwrite)
        self._rank = optional_whole_number("rank", rank, minimum=0)
        self._world_size = optional_whole_number("world_size", world_size, minimum=1)
        if not timeout > 0:
            raise ValueError(f"timeout must be above 0 seconds, not {timeout}.")
        self._timeout = timeout
        self._scratch = None if scratch is None else Location.parse(scratch)
        if self._scratch and not self._scratch.is_local:
            raise ValueError(f"scratch must be a folder on a local disk, not {self._scratch}.")
        self._exits: ExitStack | None = None

    def __enter__(self) -> Self:
        if self._exits is not None:
            raise RuntimeError("This ResultWriter is open already. Use one with block at a time.")
        self._refuse_losses()
        if self._scratch:
            self._scratch.make_folder()
        self._done = _DoneRows(self._view)
        self._batch_check = _BatchCheck(self._view.segment)
        self._whose = _identity_metadata(self._view.segment)
        self._schema: pa.Schema | None = None
        self._has_rows = False
        self._meeting: Leader | Follower | None = None
        self._exits = ExitStack()
        sorter = Sorter(self._scratch.path if self._scratch else None)
        self._sorter = self._exits.enter_context(closing(sorter))
        try:
            if self._has_other_ranks():  # the sooner they meet, the sooner each hears of a failure
                self._join()
        except BaseException as error:
            exits, self._exits = self._exits, None
            exits.__exit__(type(error), error, None)
            raise
        return self

    def add(self, rows: Any, /, **arrays: Any) -> None:
        """Take the results of some rows.

        Args:
            rows: A batch, or row ids.
            arrays: Each result by name: numbers or strings of shape (rows,) or (rows, width), as
                tensors on any device, arrays or lists. None is a null, and so is NaN among strings.
                A sparse matrix is written as the list columns `<name>_indices` and
                `<name>_values`. An Arrow array of lists, of any lengths, is written as it is.

        Raises:
            InputError: A length or a type is wrong, a row is repeated or not in the dataset, or the
                batch is another dataset's.
        """
        if self._exits is None:
            raise RuntimeError("Call add within the block `with ResultWriter(...) as out:`.")
        meeting = self._meeting or self._join()
        if isinstance(meeting, Leader):
            meeting.welcome_newcomers()
        self._batch_check.refuse_others(rows)
        ids = row_ids_of(rows)
        batch = as_record_batch(ids, arrays, self._schema if self._has_rows else None)
        taken = [name for name in self._kept if name in batch.schema.names]
        if taken:
            raise InputError(f"The field {taken[0]!r} is kept. Give the result another name.")
        if self._has_rows and len(ids) and not batch.schema.equals(self._schema, True):
            assert self._schema is not None
            how = difference(described(self._schema), described(batch.schema))
            if how:
                raise InputError(
                    f"These results differ from the first: {how}. Give every call the same "
                    "names, dtypes and widths."
                )
            batch = batch.select(self._schema.names)
        self._done.add(ids)
        if not self._has_rows:  # an empty list has no dtype of its own
            self._schema = batch.schema
            self._has_rows = len(ids) > 0
        if len(ids):
            self._sorter.add(batch)

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        assert self._exits is not None
        try:
            if error is not None:
                with cleaning_up():  # the other ranks should hear of it
                    if not self._meeting and self._has_other_ranks():
                        self._join()
                self._exits.__exit__(kind, error, traceback)
                return
            with self._exits:
                meeting = self._meeting or self._join()
                if isinstance(meeting, Leader):
                    self._lead(meeting)
                else:
                    self._follow(meeting)
            self._attempts.note_success()
        finally:
            self._exits = None

    def _refuse_losses(self) -> None:
        segment = self._view.segment
        check_destination(self._folder, segment.folders, segment.patterns, for_dataset=False)
        is_there, is_folder = self._folder.exists(), self._folder.is_folder()
        if is_there and not is_folder:
            raise DatasetError(f"The destination {self._folder} is a file. Name a folder.")
        stage = Staging(self._folder, _RECORD, "result")
        stage.refuse_losses(overwrite=self._overwrite)
        names = self._folder.names() if is_folder else []
        others = {name for name in names if not is_hidden(name)} - {*stage.old_names, _GUARD}
        if others:
            raise DatasetError(
                f"{self._folder / min(others)} is not part of a result, and readers would take it "
                "for one. Choose a new or empty folder."
            )

    def _has_other_ranks(self) -> bool:
        """Look for other ranks now. A framework may yet start them within the block."""
        with suppress(ValueError):
            return find_ranks(self._rank, self._world_size).world_size > 1
        return False

    def _join(self) -> Leader | Follower:
        assert self._exits is not None
        self._ranks = rank, world_size = find_ranks(self._rank, self._world_size)
        self._exits.push(self._tell_the_others)  # so that it runs after the staging has ended
        self._attempts = attempts = count_attempt(self._folder, rank, world_size)
        if rank:
            self._meeting = Follower(self._folder, self._timeout, attempts, rank)
        else:
            staged = staging(self._folder, _RECORD, "result", overwrite=self._overwrite)
            self._stage, self._run = self._exits.enter_context(staged)
            self._meeting = Leader(self._folder, self._timeout, attempts, world_size, self._run.id)
        return self._meeting

    def _tell_the_others(self, _: Any, error: BaseException | None, __: Any) -> None:
        reason = None if error is None else f"{type(error).__name__}: {error}"
        if reason is None:
            if isinstance(self._meeting, Leader):
                self._meeting.dismiss(None)
            return
        with cleaning_up():
            if isinstance(self._meeting, Follower):
                self._meeting.give_up(reason)
            elif self._meeting:
                self._meeting.dismiss(reason)

    def _lead(self, meeting: Leader) -> None:
        meeting.welcome_newcomers(now=True)
        if self._ranks.world_size == 1 and not self._partial:
            self._done.require_all()  # before the work of writing
        files = self._write(self._run.id)
        types = self._types
        for report in meeting.reports():
            types = self._checked(report, types)
            rows = RowSet.from_text(report["rows"], self._view.segment.n_source_rows)
            self._done.add_rank(report["rank"], rows)
            files += report["files"]
        if not self._partial:
            self._done.require_all()
        if not files:
            files = [f"part-00000-00000-{self._run.id}.parquet"]
            schema = self._schema or pa.schema({ROW_ID: pa.int64()})
            no_rows = with_no_rows(schema, self._view.segment, self._kept)
            write_file(self._run.folder / files[0], no_rows, self._whose)
        meeting.remove_half_written()
        self._stage.commit(self._run, files, _GUARD)

    def _follow(self, meeting: Follower) -> None:
        run = meeting.run()
        rank = self._ranks.rank
        rows = self._done.rows.to_text()
        files = self._write(run)
        meeting.report(_Report(rank=rank, job=self._job, types=self._types, rows=rows, files=files))
        stage = Staging(self._folder, _RECORD, "result")
        if not (stage.is_finished and any(run in name for name in stage.old_names)):
            raise meeting.replaced()

    def _write(self, run: str) -> list[str]:
        blocks = self._sorter.in_order()
        folder = files_of(self._folder, run)
        names = []
        if self._kept and self._has_rows:
            scratch = self._scratch.path if self._scratch else None
            done = View(self._view.segment, self._done.rows)
            blocks = with_fields(blocks, done, self._kept, scratch)
        folder.make_folder()
        for number, rows in enumerate(blocks):
            names.append(f"part-{self._ranks.rank:05}-{number:05}-{run}.parquet")
            write_file(folder / names[-1], rows, self._whose)
        return names

    def _checked(self, report: _Report, types: dict[str, str] | None) -> dict[str, str] | None:
        """Refuse a rank's report that disagrees with those before. Returns the results' types."""
        if report["job"] != self._job:
            raise InputError(
                f"Rank {report['rank']} has another dataset, view or world size than rank 0, or "
                "keeps other fields. Give every rank's ResultWriter the same."
            )
        how = difference(types, report["types"]) if types and report["types"] else None
        if how:
            raise InputError(
                f"The results of rank {report['rank']} differ from a lower rank's: {how}. Give "
                "every rank the same names, dtypes and widths."
            )
        return types or report["types"]

    @property
    def _job(self) -> list[Any]:
        return [*self._view.segment.fingerprint, self._view.id, self._ranks.world_size, self._kept]

    @property
    def _types(self) -> dict[str, str] | None:
        return described(self._schema) if self._has_rows else None


def _identity_metadata(segment: Segment) -> dict[bytes, str]:
    """Says in a result's files which dataset their row ids belong to."""
    identity = identity_of(segment)
    return {SOURCE_ROWS_KEY: str(identity.n_source_rows), IDENTITY_KEY: identity.to_json()}


class _BatchCheck:
    """Refuses batches whose row ids stand for other rows than a segment's."""

    def __init__(self, segment: Segment) -> None:
        self._name = segment.name
        # Members at a concatenation's end change no earlier id, so it takes batches from before.
        identities = growing_identities(segment, with_contents=False)
        self._by_size = {identity.n_source_rows: identity for identity in identities}
        self._whole = identities[-1]

    def refuse_others(self, rows: Any) -> None:
        """Refuse another dataset's batch. Bare ids pass, as does a batch that no loader made."""
        identities: Sequence[RowIdentity] = getattr(rows, "_identities", ())
        others = [number for number, each in enumerate(identities) if not self._is_ours(each)]
        if not others:
            return
        if len(identities) == 1:
            raise InputError(
                f"This batch is of another dataset than {self._name}, which this ResultWriter was "
                f"given{self._difference(identities[0])}. Give it the dataset or view that the "
                "loader has. If the row ids do hold in both, pass batch.row_ids to add."
            )
        present = np.intersect1d(np.asarray(rows.dataset_ids), others)
        if len(present):
            raise InputError(
                f"This batch has rows of dataset {present[0]} of a mixture, which is another than "
                f"{self._name}. Load each dataset by itself, with a ResultWriter of its own; or "
                "give both the loader and the writer their daskload.concat."
            )

    def _is_ours(self, identity: RowIdentity) -> bool:
        ours = self._by_size.get(identity.n_source_rows)
        return ours is not None and ours.matches(identity)

    def _difference(self, theirs: RowIdentity) -> str:
        if theirs.is_reordering_of(self._whole):
            return ": it has the same members in another order"
        return ""


class _DoneRows:
    """Tracks which of a view's rows have a result."""

    def __init__(self, view: View) -> None:
        self._view = view
        self.rows = RowSet.of_chunks([], view.segment.n_source_rows)

    def add(self, ids: Array) -> None:
        """Count these rows, or refuse them all."""
        is_known = self._view.contains(ids)
        if not is_known.all():
            raise InputError(
                f"Row {ids[is_known.argmin()]} is not among the rows of {self._view.segment.name} "
                "that this ResultWriter was given. Give it the dataset or view that the loader "
                "has, and give add the batch or its row_ids."
            )
        ordered = np.sort(ids)
        repeats = [*ids[self.rows.contains(ids)][:1], *ordered[1:][np.diff(ordered) == 0][:1]]
        if repeats:
            raise InputError(
                f"Row {repeats[0]} has a result already. Make one pass, with a loader that has no "
                "weights or epoch_rows, and give add all of a batch's results at once."
            )
        self.rows.insert(ids)

    def add_rank(self, rank: int, rows: RowSet) -> None:
        for ids in rows.chunks():
            repeats = ids[self.rows.contains(ids)]
            if len(repeats):
                raise InputError(
                    f"Row {repeats[0]} has a result from rank {rank}, and from a lower one. Give "
                    "the loader and the ResultWriter the same ranks. A DistributedSampler repeats "
                    "rows, and a Loader does not."
                )
            self.rows.insert(ids)

    def require_all(self) -> None:
        missing = self._view.row_set.without(self.rows)
        if len(missing):
            raise InputError(
                f"{len(missing):,} of the {self._view.n_rows:,} rows have no result, such as row "
                f"{missing.at(np.zeros(1, np.int64))[0]}. Loop to the end of a loader that has "
                "no drop_last; or pass partial=True."
            )


class _Report(TypedDict):
    """What a follower has written."""

    rank: int
    job: list[Any]
    types: dict[str, str] | None
    rows: str
    files: list[str]
