"""Saving an HTML report so that it replaces only an earlier one, and harms no dataset."""

import os
from dataclasses import dataclass
from pathlib import Path

import click

from daskload.storage.commit import publish
from daskload.storage.location import Location
from daskload.storage.manifest import MANIFEST_NAME

_HEAD_BYTES = 4096


@dataclass(frozen=True)
class ReportFile:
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
        """Such as /dev/stdout."""
        return os.path.exists(self.address) and not os.path.isfile(self.address)

    @property
    def _file(self) -> Location:
        file = Location.parse(self.address)
        return Location.parse(file.place) if file.is_local else file  # a link stays a link
