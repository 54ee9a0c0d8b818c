"""Writing a set of plain files: all are made aside, and moved into place only once all exist.

A record lists the files that were written, so that a later export replaces those and no others.
"""

import json
import posixpath
import secrets
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

from daskload.core.errors import DaskloadError, DatasetError
from daskload.store.destination import Claim, Run
from daskload.store.location import Location, MissingFileError
from daskload.store.locking import exclusive_folder

_STAGE_NAME = "_daskload_export"


class Staging:
    def __init__(self, folder: Location, record: str) -> None:
        self._folder, self._record, self._stage = folder, folder / record, folder / _STAGE_NAME
        self.old_names: set[str] | None = None
        with suppress(MissingFileError):
            self.old_names = set(json.loads(self._record.read()))

    def start(self) -> Run:
        """The run's `folder` takes the finished files, and its `scratch` any others."""
        run_id, claim = secrets.token_hex(8), Claim.take(self._folder)
        self._stage.remove(recursive=True)
        run = Run(run_id, self._stage / f"{run_id}-files", self._stage / f"{run_id}-scratch", claim)
        run.scratch.make_folder()
        return run

    def refuse_collisions(self, names: list[str]) -> None:
        if taken := sorted(self._present() & set(names) - (self.old_names or set())):
            raise DatasetError(
                f"{self._folder / taken[0]} is in the way, and daskload did not write it. Remove "
                "it, or choose another destination."
            )

    def commit(self, run: Run, names: list[str]) -> None:
        self.refuse_collisions(names)
        run.claim.check()
        old, aside = sorted((self.old_names or set()) & self._present()), run.scratch / "old"
        stale = set(old) - set(names)
        make_folders(self._folder, names)
        make_folders(aside, old)
        self._record.write(json.dumps(sorted(stale | set(names))).encode())  # in case of a kill
        moves = [(self._folder / name, aside / name) for name in old]
        moves += [(run.folder / name, self._folder / name) for name in names]
        with ExitStack() as undo:
            if self.old_names is None:
                undo.callback(self._record.remove)
            else:
                undo.callback(self._record.write, json.dumps(old).encode())
            for source, target in moves:
                source.move_to(target)
                undo.callback(target.move_to, source)
            undo.pop_all()
        self._record.write(json.dumps(names).encode())
        for folder in sorted({posixpath.dirname(name) for name in stale} - {""}, reverse=True):
            (self._folder / folder).remove_if_empty()

    def clean_up(self, run: Run) -> None:
        with suppress(DaskloadError):
            run.claim.release()
            if not run.claim.holder():
                self._stage.remove(recursive=True)

    def _present(self) -> set[str]:
        return {file.path.removeprefix(self._folder.path + "/") for file in self._folder.walk()}


@contextmanager
def staging(folder: Location, record: str, *, overwrite: bool) -> Iterator[tuple[Staging, Run]]:
    with exclusive_folder(folder):
        stage = Staging(folder, record)
        if stage.old_names is not None and not overwrite:
            raise DatasetError(
                f"{folder} already holds such an export. Pass overwrite=True to replace it."
            )
        run = stage.start()
        try:
            yield stage, run
        finally:
            stage.clean_up(run)


def make_folders(parent: Location, names: list[str]) -> None:
    for folder in {posixpath.dirname(name) for name in names}:
        (parent / folder if folder else parent).make_folder()
