"""Finds the meaning that `like` asks for: that of a dataset, an encoder, or an address of either.

An encoder's file is read and written here, since it is a stored meaning with some steps.
"""

from __future__ import annotations

import gzip
import io
import json
import os
import zipfile
import zlib
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import BinaryIO
from weakref import WeakKeyDictionary

import numpy as np
from isal import igzip

from daskload.core.builtin_fields import MISSED_LABELS, ROW_NAME
from daskload.core.compatibility import MismatchError
from daskload.core.errors import DatasetError, InputError
from daskload.core.meaning import Meaning
from daskload.dataset.lookup import Options, open_view
from daskload.steps.base import Step
from daskload.steps.serialization import from_json, to_json
from daskload.storage.errors import StorageError
from daskload.storage.location import Location, Url
from daskload.storage.manifest import as_dataset_error
from daskload.storage.segment import Segment

ENCODER_NAME = "the encoder"  # in messages

_FORMAT = "daskload encoder"
_VERSION = 1

_meanings: WeakKeyDictionary[Segment, Meaning] = WeakKeyDictionary()


class HasMeaning(ABC):
    """What other data can be read like: a `Dataset` or an `Encoder`."""

    @abstractmethod
    def _meaning_to_match(self) -> Meaning:
        """Gives the meaning, with its recipe. An encoder's is that of its steps' input."""


def meaning_of(other: HasMeaning | Url, storage_options: Options = None) -> Meaning:
    if isinstance(other, str | os.PathLike):
        return _meaning_at(other, storage_options)
    if not isinstance(other, HasMeaning):
        raise TypeError(
            f"like takes a dataset, a view, an Encoder or an address; not a {type(other).__name__}."
        )
    return other._meaning_to_match()


def meaning_of_segment(segment: Segment) -> Meaning:
    """Reads it only once, so that all views that are like one dataset share its lists of names."""
    if segment not in _meanings:
        names = [name for name in segment.schema.names if name not in (ROW_NAME, MISSED_LABELS)]
        schema = segment.schema.only(names)
        meaning = segment.meaning(schema.names)
        _meanings[segment] = replace(meaning, schema=schema, recipe=segment.recipe)
    return _meanings[segment]


def _meaning_at(address: Url, storage_options: Options) -> Meaning:
    try:
        view = open_view(address, storage_options)
    except DatasetError:
        file = Location.parse(address, storage_options)
        if file.is_folder() or not file.exists():
            raise
    else:
        return meaning_of_segment(view.segment)
    with explaining_encoder_errors(file):
        meaning, _ = read_encoder(file)
    return meaning


def write_encoder(file: Location | BinaryIO, meaning: Meaning, steps: Sequence[Step]) -> None:
    body = {
        "format": _FORMAT,
        "version": _VERSION,
        "meaning": meaning.to_json(),
        "steps": to_json(steps),
    }
    try:
        if isinstance(file, Location):
            file.parent.make_folder()
        file.write(igzip.compress(json.dumps(body).encode(), compresslevel=1, mtime=0))
    except StorageError as error:
        raise as_dataset_error(error) from None


def read_encoder(file: Location | BinaryIO) -> tuple[Meaning, list[Step]]:
    """Reads what `write_encoder` wrote. Call it within `explaining_encoder_errors`."""
    data = file.read()
    if data.startswith(b"PK"):  # a tagger's file is a zip, which holds its encoder
        data = np.load(io.BytesIO(data), allow_pickle=False)["encoder"].tobytes()
    body = json.loads(gzip.decompress(data))
    if body["format"] != _FORMAT:
        raise ValueError("it holds something else")
    if body["version"] > _VERSION:
        raise DatasetError(f"It is in format {body['version']}. Upgrade daskload.")
    return Meaning.from_json(body["meaning"], ENCODER_NAME), from_json(body["steps"])


@contextmanager
def explaining_encoder_errors(file: object) -> Iterator[None]:
    """Turns any failure to read or use an encoder's file into an InputError with its cure."""
    try:
        yield
    except StorageError as error:
        raise InputError(f"{error} Name a file that Encoder.save wrote.") from None
    except DatasetError as error:
        raise InputError(f"A newer daskload wrote {file}. {error}") from None
    except (
        OSError,
        EOFError,
        zlib.error,
        zipfile.BadZipFile,
        ValueError,
        LookupError,
        TypeError,
    ) as error:
        raise InputError(
            f"{file} is damaged, or is not an encoder's file: {error}. Restore it from a copy, "
            "or write it again with Encoder.save."
        ) from None


def unchanged_meaning_of(other: HasMeaning | Url, storage_options: Options) -> Meaning:
    """Finds the meaning to read a source like, and refuses one that has been through steps."""
    meaning = meaning_of(other, storage_options)
    if meaning.steps:
        raise MismatchError(
            f"{meaning.name} has been through the steps {[step.kind for step in meaning.steps]}, "
            "and like= applies none. Pass the dataset that transform was given, or "
            "like=daskload.Encoder(dataset); then apply the steps to the result."
        )
    return meaning
