"""The arguments of `convert`, checked, with the files that they name looked up."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np

from daskload.jobs.convert.options import ConvertOptions
from daskload.segments.order import RowOrder
from daskload.segments.stored.origin import Origin, unknown_version, with_places
from daskload.segments.stored.writer import MAX_ROW_GROUP_BYTES, ROW_GROUP_BYTES
from daskload.sources.discovery.finding import find_files
from daskload.sources.discovery.registry import format_named
from daskload.sources.formats import arrays
from daskload.sources.interface import Format, Reading, ReadOptions, Source
from daskload.sources.text.files import SourceFile, reading_source
from daskload.storage.failures import StorageError
from daskload.storage.filesystems.base import Stamp
from daskload.storage.location import Location, Url
from daskload.support.arguments import flag, optional_whole_number, whole_number
from daskload.support.errors import InputError

DTYPES = ("float32", "float64", "int64")
_TYPICAL_INFLATION = 4
_FORMAT_KEYWORDS = ("feature_base", "label_base", "transpose", "columns", "label_columns", "header")


@dataclass(frozen=True)
class Input:
    """The `source` argument or the `labels` one: files in one format, or arrays in memory."""

    options: ReadOptions
    format: Format | None = None
    files: Sequence[SourceFile] = ()
    arrays: Sequence[Any] = ()

    @classmethod
    def find(
        cls,
        source: Any,
        format: str | None,
        options: ReadOptions,
        asked: ConvertOptions,
        dest: Location,
    ) -> Input:
        items = list(source) if isinstance(source, list | tuple) else [source]
        if not items:
            raise InputError("The list of sources is empty. Name at least one file.")
        if not all(isinstance(item, str | os.PathLike) for item in items):
            return cls(options, arrays=arrays.accept(source, options))
        try:
            addresses = [Location.parse(item, asked.source_options) for item in items]
        except StorageError as error:
            raise InputError(str(error)) from None
        named = None if format is None else format_named(format, options.keyword("format"))
        return cls(options, *find_files(addresses, named, asked.compression, options, dest))

    @property
    def keywords(self) -> frozenset[str]:
        return self.format.keywords if self.format else arrays.KEYWORDS

    @property
    def n_bytes(self) -> int:
        """About its size as text."""
        sizes = [f.stamp.n_bytes * (_TYPICAL_INFLATION if f.compression else 1) for f in self.files]
        return sum(sizes) + sum(map(arrays.size_of, self.arrays))

    def open(self, reading: Reading) -> list[Source]:
        if self.format:
            return self.format.open(self.files, reading)
        return [arrays.open_array(array, reading) for array in self.arrays]

    def fingerprints(self) -> list[dict[str, Any]]:
        role = "labels" if self.options.is_labels else "features"
        stamps = [(str(file), file.stamp) for file in self.files]
        stamps += [
            (name, Stamp(n, version)) for name, n, version in map(arrays.stamp_of, self.arrays)
        ]
        return [
            {
                "role": role,
                "name": name,
                "n_bytes": stamp.n_bytes,
                "version": stamp.version or unknown_version(),
                **({"fine_version": stamp.fine_version} if stamp.fine_version else {}),
            }
            for name, stamp in stamps
        ]

    def check_unchanged(self) -> None:
        for file in self.files:
            assert self.format is not None
            with reading_source():
                now = self.format.stamp(file.location)
            # Some mounts number their inodes anew as they go.
            if now._replace(inode=file.stamp.inode) != file.stamp:
                raise InputError(
                    f"{file} changed while it was being read. Convert it again once it is complete."
                )


@dataclass(frozen=True)
class Request:
    features: Input
    labels: Input | None
    order: RowOrder
    folder: Location
    scratch: Location | None
    range_bytes: int | None
    part_bytes: int | None
    row_group_bytes: int
    origin: Origin

    @classmethod
    def of(cls, source: Any, dest: Url, asked: ConvertOptions) -> Request:
        options = _read_options(asked)
        seed = whole_number("seed", asked.seed, minimum=0)
        range_bytes, part_bytes, row_group_bytes = (
            optional_whole_number(name, getattr(asked, name), minimum=1)
            for name in ("range_bytes", "part_bytes", "row_group_bytes")
        )
        storage, scratch = asked.storage_options, asked.scratch
        folder = Location.parse(dest, storage)
        features, labels = _find_inputs(source, asked, options, folder)
        inputs = [features, labels] if labels else [features]
        # Defaults are left out, so a keyword that a later release adds changes no fingerprint.
        defaults = asdict(ReadOptions())
        chosen = {name: value for name, value in asdict(options).items() if value != defaults[name]}
        chosen |= {"dtype": options.dtype, "shuffle": flag("shuffle", asked.shuffle)}
        chosen |= {"seed": seed} if asked.shuffle else {}
        chosen |= {i.options.keyword("format"): i.format.name for i in inputs if i.format}
        chosen |= {"transpose_labels": True} if asked.transpose_labels else {}
        chosen |= {"row_group_bytes": row_group_bytes} if row_group_bytes else {}
        return cls(
            features=features,
            labels=labels,
            order=RowOrder("feistel", seed) if asked.shuffle else RowOrder("identity"),
            folder=folder,
            scratch=None if scratch is None else Location.parse(scratch, storage),
            range_bytes=range_bytes,
            part_bytes=part_bytes,
            row_group_bytes=min(row_group_bytes or ROW_GROUP_BYTES, MAX_ROW_GROUP_BYTES),
            origin={"sources": [s for i in inputs for s in i.fingerprints()], "options": chosen},
        )

    @property
    def inputs(self) -> list[Input]:
        return [self.features, self.labels] if self.labels else [self.features]

    def work_version(self, *, overwrite: bool) -> Any:
        """What a killed run's work must match to be used: more than a finished dataset must.

        An overwrite is asked for when something has changed, so it trusts no time alone.
        """
        stamps = [file.stamp for input in self.inputs for file in input.files]
        if overwrite and not all(stamp.change_mark for stamp in stamps):
            return unknown_version()
        return [with_places(self.origin), stamps]


def _read_options(asked: ConvertOptions) -> ReadOptions:
    try:
        dtype = np.dtype(asked.dtype).name
    except TypeError:
        dtype = ""
    if dtype not in DTYPES:
        raise ValueError(f"dtype must be one of {', '.join(DTYPES)}; not {asked.dtype!r}.")
    numbers = {
        name: optional_whole_number(name, getattr(asked, name), minimum=0)
        for name in ("n_features", "n_labels", "feature_base", "label_base")
    }
    for name in ("feature_base", "label_base"):
        if numbers[name] not in (None, 0, 1):
            raise ValueError(f"{name} must be 0 or 1, not {numbers[name]}.")
    return ReadOptions(
        dtype=dtype,
        n_features=numbers["n_features"],
        n_labels=numbers["n_labels"],
        feature_base=numbers["feature_base"],
        label_base=numbers["label_base"],
        transpose=flag("transpose", asked.transpose),
        check_counts=flag("check_counts", asked.check_counts),
        columns=_plain(asked.columns),
        label_columns=_plain(asked.label_columns),
        header=None if asked.header is None else flag("header", asked.header),
    )


def _plain(columns: Any) -> Any:
    """Columns as JSON gives them back, so that a rerun's compare equal."""
    if columns is None or isinstance(columns, Mapping):
        return columns and dict(columns)
    return [str(name) for name in ([columns] if np.isscalar(columns) else columns)]


def _find_inputs(
    source: Any, asked: ConvertOptions, options: ReadOptions, dest: Location
) -> tuple[Input, Input | None]:
    if asked.labels is None:
        for name in ("label_format", "transpose_labels"):
            if getattr(asked, name):
                raise ValueError(f"{name} describes labels=, which was not given.")
        features, labels = Input.find(source, asked.format, options, asked, dest), None
    else:
        feature_options = replace(
            options, n_labels=None, label_base=None, label_columns=None, skips_labels=True
        )
        label_options = replace(
            options.for_labels(), transpose=flag("transpose_labels", asked.transpose_labels)
        )
        features = Input.find(source, asked.format, feature_options, asked, dest)
        labels = Input.find(asked.labels, asked.label_format, label_options, asked, dest)
    _refuse_idle_keywords([features, labels] if labels else [features])
    return features, labels


def _refuse_idle_keywords(inputs: list[Input]) -> None:
    """A keyword that is silently ignored would leave its user with other data than they meant."""
    for input in inputs:
        for name in _FORMAT_KEYWORDS:
            is_set = getattr(input.options, name) is not getattr(ReadOptions(), name)
            users = inputs if name == "header" else [input]
            if is_set and not any(name in user.keywords for user in users):
                kind = f"the {input.format.name} format" if input.format else "arrays"
                raise ValueError(f"{input.options.keyword(name)} does not apply to {kind}.")
