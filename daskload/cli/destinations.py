"""Keeps a command from writing over what its user did not mean to replace.

If a glob is all that was typed, the shell's last match takes the place of DEST.
"""

from __future__ import annotations

import os
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import click

from daskload.core.errors import DatasetError
from daskload.storage.commit import publish
from daskload.storage.destination import is_written_by_jobs
from daskload.storage.location import Location, is_hidden
from daskload.storage.manifest import MANIFEST_NAME, Manifest, is_dataset, with_places

_HEAD_BYTES = 4096

_FORGOTTEN = "If it is one of the sources, add a destination after it"


def refuse_other_files(
    sources: Sequence[str], dest: str, storage_options: Mapping[str, Any] | None
) -> None:
    """Refuse a DEST of `convert` that holds other files and lies beside a source."""
    folder = Location.parse(dest, storage_options)
    if not folder.is_local or not folder.is_folder() or is_dataset(folder):
        return
    others = [name for name in folder.names() if not (is_hidden(name) or is_written_by_jobs(name))]
    if others and any(_is_beside(source, folder) for source in sources):
        raise click.ClickException(
            f"The destination {folder} holds other files, such as {min(others)}. {_FORGOTTEN}; "
            "otherwise name a new or empty folder."
        )


def refuse_replacing_a_source(sources: Sequence[str], keywords: Mapping[str, Any]) -> None:
    """Refuse a DEST of `save` or `transform` that looks like one more of their sources."""
    folder = Location.parse(keywords["dest"], keywords["storage_options"])
    places = [Location.parse(source, keywords["storage_options"]).place for source in sources]
    origin = None
    with suppress(DatasetError):  # which the job explains
        origin = with_places(Manifest.read(folder).origin)
    if origin is None or folder.place in places:
        return
    copied = {each["name"] for each in origin["sources"] if each["role"] == "dataset"}
    if copied & set(places):
        return
    is_next_in_series = re.sub(r"\d+", "0", folder.place) == re.sub(r"\d+", "0", places[-1])
    is_saved = bool(copied) and "steps" not in origin["options"]
    if is_next_in_series or (len(sources) > 1 and not is_saved):
        raise click.ClickException(
            f"Writing {folder} would destroy a dataset that is no earlier copy of these datasets. "
            f"{_FORGOTTEN}; otherwise remove it first."
        )


def _is_beside(source: str, folder: Location) -> bool:
    return "://" not in source and Location.parse(source).parent.place == folder.parent.place


@dataclass(frozen=True)
class ReportFile:
    """Where an HTML report is saved. It replaces only an earlier one, and harms no dataset."""

    address: str
    mark: bytes  # which stands near the start of every page of this kind
    parameter: str  # that gave the address

    def check(self) -> None:
        if self._is_stream:
            return
        file = self._file
        for folder in Path(file.path).parents if file.is_local else ():
            if (folder / MANIFEST_NAME).is_file() and Location.parse(folder).shows_to_readers(file):
                raise click.BadParameter(
                    f"{folder} holds a dataset, and a page there would stop Parquet readers. Write "
                    "it outside that folder.",
                    param_hint=self.parameter,
                )
        head = bytearray(min(file.stamp().n_bytes, _HEAD_BYTES) if file.exists() else 0)
        if head and not file.read_into(head, 0, lambda data: self.mark in bytes(data)):
            raise click.BadParameter(
                f"{file} is not an earlier report, so it is not replaced. Choose another name, or "
                "remove it.",
                param_hint=self.parameter,
            )

    def save(self, content: bytes) -> None:
        if self._is_stream:
            try:
                Path(self.address).write_bytes(content)
            except OSError as error:
                raise click.FileError(self.address, error.strerror) from None
            return
        self.check()  # the job may have made a dataset there
        self._file.parent.make_folder()
        publish(self._file, content)

    @property
    def _is_stream(self) -> bool:
        """Whether it is no ordinary file, as /dev/stdout is not."""
        return os.path.exists(self.address) and not os.path.isfile(self.address)

    @property
    def _file(self) -> Location:
        file = Location.parse(self.address)
        return Location.parse(file.place) if file.is_local else file  # a link stays a link
