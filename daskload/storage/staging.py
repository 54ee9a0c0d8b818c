"""Writes a folder of exported files or results: first aside, and then moved into place at once.

A record lists the files that were written, so that a later writer replaces those and no others.
The old ones leave before the new ones come, so the two are never mixed.
"""

import json
import logging
import posixpath
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from daskload.core.errors import DatasetError
from daskload.storage.commit import (
    CLAIM_NAME,
    Claim,
    Move,
    commit,
    exclusive_folder,
    new_token,
    read_published,
    successor_name,
)
from daskload.storage.destination import Run
from daskload.storage.errors import MissingFileError
from daskload.storage.filesystems.base import final_name
from daskload.storage.location import Location, remove_all
from daskload.storage.manifest import is_dataset
from daskload.storage.retries import cleaning_up

_STAGE_NAME = "_daskload_export"

logger = logging.getLogger("daskload")


class Staging:
    def __init__(self, folder: Location, record: str, what: str) -> None:
        """`what` is "export" or "result"."""
        self._what = what
        self._folder, self._record, self._stage = folder, folder / record, folder / _STAGE_NAME
        listed = self._listed()
        self.is_finished = isinstance(listed, list)
        self.old_names: list[str] = (
            listed["unfinished"] if isinstance(listed, dict) else listed or []
        )

    def start(self) -> Run:
        """Starts a run. Its `folder` takes the finished files, and its `scratch` any others."""
        run_id, claim = new_token(), Claim.take(self._folder)
        if not self._is_half_moved():
            self._stage.remove(recursive=True)
        run = Run(run_id, files_of(self._folder, run_id), self._stage / f"{run_id}-scratch", claim)
        run.scratch.make_folder()
        self._remove_half_written()
        return run

    def refuse_collisions(self, names: list[str]) -> None:
        taken = sorted(self._present(names) - set(self.old_names))
        if taken:
            raise DatasetError(
                f"{self._folder / taken[0]} is in the way, and daskload did not write it. Remove "
                "it, or choose another destination."
            )

    def refuse_losses(self, *, overwrite: bool) -> None:
        if is_dataset(self._folder):
            verb = "Export" if self._what == "export" else "Write it"
            raise DatasetError(
                f"{self._folder} holds a dataset, and other files there would stop Parquet "
                f"readers. {verb} elsewhere."
            )
        if self.is_finished and not overwrite:
            raise DatasetError(
                f"{self._folder} already holds an earlier {self._what} of this kind. Pass "
                "overwrite=True to replace it."
            )

    def commit(self, run: Run, names: list[str], guard: str | None = None) -> None:
        """Replaces the old files by the run's.

        Readers start from the first name, so it is the first to leave and the last to come. For
        readers that take any files that they find, the file `guard` stands there meanwhile.
        """
        self.refuse_collisions(names)
        present, aside = self._present(self.old_names), run.scratch / "old"
        old = [name for name in self.old_names if name in present]
        stale = sorted(set(old) - set(names))
        make_folders(self._folder, names)
        make_folders(aside, old)
        moves = [Move(self._folder / name, aside / name) for name in old]
        moves += [Move(run.folder / name, self._folder / name) for name in reversed(names)]
        if guard:
            waiting, standing = run.scratch / guard, self._folder / guard
            waiting.write(b"daskload was stopped while it moved files here. Write them again.\n")
            arrival = [] if standing.exists() else [Move(waiting, standing)]
            moves = [*arrival, *moves, Move(standing, run.scratch / "guard")]
        meanwhile = json.dumps({"unfinished": names + stale}).encode()
        commit(run.claim, moves, self._record, json.dumps(names).encode(), meanwhile)
        for folder in sorted({posixpath.dirname(name) for name in stale} - {""}, reverse=True):
            (self._folder / folder).remove_if_empty()

    def clean_up(self, run: Run) -> None:
        run.claim.release()
        if run.claim.holder():
            return
        if not self._is_half_moved():
            self._stage.remove(recursive=True)
            return
        logger.warning(
            "The %s in %s is unfinished; run it again. Until then, any files of the earlier "
            "one that are missing lie under %s.",
            *(self._what, self._folder, self._stage),
        )
        run.folder.remove(recursive=True)

    def _remove_half_written(self) -> None:
        """Remove the temporary files of a writer that was killed as it claimed or committed."""
        ours = CLAIM_NAME, self._record.name, successor_name(self._record.name)
        names = self._folder.names()
        remove_all([self._folder / n for n in names if n not in ours and final_name(n) in ours])

    def _is_half_moved(self) -> bool:
        return isinstance(self._listed(), dict)

    def _listed(self) -> Any:
        """Reads the record: a list of names, a dict while files are being moved, or None."""
        try:
            listed = _decode(read_published(self._record, lambda data: _decode(data) is not None))
        except MissingFileError:
            return None
        if listed is None:
            raise DatasetError(
                f"{self._record} is damaged, so the files of the earlier {self._what} are "
                "unknown. Remove it and them, or choose another destination."
            )
        return listed

    def _present(self, names: list[str]) -> set[str]:
        folders = {posixpath.dirname(name) for name in names}
        listings = {f: (self._folder / f if f else self._folder).names() for f in folders}
        return {posixpath.join(f, n) for f, inner in listings.items() for n in inner} & set(names)


@contextmanager
def staging(
    folder: Location, record: str, what: str = "export", *, overwrite: bool
) -> Iterator[tuple[Staging, Run]]:
    with exclusive_folder(folder):
        stage = Staging(folder, record, what)
        stage.refuse_losses(overwrite=overwrite)
        run = stage.start()
        try:
            yield stage, run
        except BaseException:
            with cleaning_up():
                stage.clean_up(run)
            raise
        stage.clean_up(run)


def files_of(folder: Location, run_id: str) -> Location:
    """Where a run's finished files wait."""
    return folder / _STAGE_NAME / f"{run_id}-files"


def make_folders(parent: Location, names: list[str]) -> None:
    for folder in {posixpath.dirname(name) for name in names}:
        (parent / folder if folder else parent).make_folder()


def _decode(record: bytes) -> Any:
    with suppress(ValueError):
        listed = json.loads(record)
        if isinstance(listed, list) or (isinstance(listed, dict) and "unfinished" in listed):
            return listed
    return None
