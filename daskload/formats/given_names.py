"""Takes the lists of names that users give, as they are or from files with one on each line."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Mapping, Sequence, Set
from numbers import Integral
from typing import Any, NamedTuple

from daskload.core.alignment import AlignBy
from daskload.core.errors import InputError
from daskload.formats.text.name_lists import looks_like_header, read_rows
from daskload.storage.errors import StorageError
from daskload.storage.location import Location


class GivenNames(NamedTuple):
    """A name for each column, from a list or from a file with one on each line."""

    keyword: str
    texts: list[str]
    file: str | None = None

    @classmethod
    def of(cls, keyword: str, given: Any, source_options: Mapping[str, Any] | None) -> GivenNames:
        if isinstance(given, str | os.PathLike):
            names = cls(keyword, *_read_names(given, source_options))
        elif isinstance(given, Mapping | Set) or not hasattr(given, "__len__"):
            raise TypeError(
                f"{keyword} is a list in the columns' order, or a file; not a "
                f"{type(given).__name__}."
            )
        else:
            items = given.to_pylist() if hasattr(given, "to_pylist") else given
            names = cls(keyword, [_name_text(keyword, item) for item in items])
        repeated = [name for name, count in Counter(names.texts).items() if count > 1]
        if not names.texts or (repeated and keyword != "feature_names"):
            problem = f"holds {repeated[0]!r} twice" if repeated else "is empty"
            raise InputError(f"{names} {problem}. Give it one name for each column.")
        return names

    def __str__(self) -> str:
        return f"{self.keyword} ({self.file})" if self.file else self.keyword

    def fitted(self, widths: Sequence[tuple[str, int | None]], asked: int | None) -> list[str]:
        """Check the names against the sources' widths, and return them without any header line.

        `asked` is the width that the user gave.
        """
        texts = self.texts
        known = [(file, n) for file, n in widths if n is not None]
        has_header = bool(self.file) and looks_like_header(texts[:1])
        fits = {max((n for _, n in known), default=None), asked} - {None}
        if has_header and len(texts) not in fits:
            if len(texts) - 1 in fits:
                return texts[1:]
            if not fits:
                raise InputError(
                    f"{self} starts with {texts[0]!r}, which could be a header or a name. Pass "
                    f"n_{self.keyword.removesuffix('_names')}s= to tell how many names there are."
                )
        if (known and len(texts) not in fits) or (asked is not None and len(texts) > asked):
            file, width = max(known, key=lambda each: each[1]) if known else ("the dataset", asked)
            raise InputError(
                f"{self} has {len(texts):,} names, and {file} has {width:,} columns. Give one name "
                "for each, in their order."
            )
        return texts


def _name_text(keyword: str, item: Any) -> str:
    if isinstance(item, bytes):
        try:
            return item.decode()
        except UnicodeDecodeError:
            raise InputError(
                f"{keyword} holds {item!r:.80}, which is not UTF-8. Decode it."
            ) from None
    if not isinstance(item, str | Integral):
        raise TypeError(f"{keyword} must hold a string for each column, not {item!r:.80}.")
    return str(item)


def _read_names(address: Any, source_options: Mapping[str, Any] | None) -> tuple[list[str], str]:
    from daskload.formats.registry import source_file  # which loads the readers of formats

    try:
        location = Location.parse(address, source_options)
        file = source_file(location, location.stamp(), "infer")
        rows = read_rows(file, is_strict=True)
    except StorageError as error:
        raise InputError(f"{error} Names are a list, or a file with one on each line.") from None
    wide = next((row for row in rows if len(row) > 1), None)
    if wide:
        raise InputError(
            f"{file} has several columns, as in {wide!r:.200}, and any could hold the names. Read "
            "the right one, and pass it as a list."
        )
    return [row[0] for row in rows], str(file)


def align_by(given: Any, source_options: Mapping[str, Any] | None) -> AlignBy | None:
    if given is None or (isinstance(given, str) and given in ("union", "intersection")):
        return given
    if isinstance(given, str) or not (isinstance(given, os.PathLike) or hasattr(given, "__len__")):
        raise ValueError(
            f'align is "union", "intersection", a list of names, or the pathlib.Path of a file of '
            f"them; not {given!r}."
        )
    return GivenNames.of("align", given, source_options).texts
