"""Finds the formats, and tells which one a file is in.

Nothing is registered. Any module or package in `formats/` is a reader if it defines `FORMAT`, and a
writer if it defines `EXPORTS`.
"""

import importlib
import pkgutil
import re
from dataclasses import replace
from functools import cache
from types import ModuleType

from fsspec.utils import infer_compression

from daskload import formats
from daskload.core.errors import InputError
from daskload.formats.export import Export, FileExport
from daskload.formats.jsonl.scanner import ONE_ON_EACH_LINE
from daskload.formats.mtx.reader import BANNER, NO_BANNER
from daskload.formats.source import Format, ReadOptions
from daskload.formats.text.files import BOM, SourceFile
from daskload.storage.filesystems.base import Stamp
from daskload.storage.location import Location


@cache
def readable_formats() -> dict[str, Format]:
    return {module.FORMAT.name: module.FORMAT for module in _modules() if hasattr(module, "FORMAT")}


def format_named(name: str, keyword: str) -> Format:
    known = readable_formats()
    if name not in known:
        raise ValueError(f"{keyword} must be one of {', '.join(sorted(known))}; not {name!r}.")
    return known[name]


def export_named(name: str) -> Export | FileExport:
    known: dict[str, Export | FileExport] = {
        export.name: export for module in _modules() for export in getattr(module, "EXPORTS", ())
    }
    if name not in known:
        raise ValueError(f"format must be one of {', '.join(sorted(known))}; not {name!r}.")
    return known[name]


def source_file(location: Location, stamp: Stamp, compression: str | None) -> SourceFile:
    """Makes a `SourceFile`, inferring its compression from its name if asked to."""
    file = SourceFile(location, stamp)
    name = location.name.lower()
    if compression != "infer":
        return replace(file, compression=compression)
    # Zarr is read inside its zip file, and Parquet's writers name the codec of its pages.
    if name.endswith(".zarr.zip") or (".parquet." in name and file.head().startswith(b"PAR1")):
        return file
    return replace(file, compression=infer_compression(name))


def format_of(file: SourceFile, options: ReadOptions) -> Format:
    """Returns the file's format, or raises an error that says what it looks like."""
    format = recognised(file)
    if not options.is_labels:
        return format or _unnamed_format(file, options)
    if format and format.name == "svmlight" and not _by_suffix(file):
        format = None  # its features would be taken for the labels
    if format and format.name == "csv" and options.columns is None:
        raise InputError(
            f'{file} could list the label ids of each row (pass label_format="ids"), or be a table '
            'with a column of labels or a column for each label (pass label_format="csv").'
        )
    if format:
        return format
    has_banner = BANNER.match(file.head().removeprefix(BOM))
    return readable_formats()["mtx" if has_banner else "ids"]


def recognised(file: SourceFile, *, among_parts: bool = False) -> Format | None:
    """Recognises a file's format by its suffix, or else by its first bytes."""
    format = _by_suffix(file)
    if format:
        return format
    candidates = [f for f in readable_formats().values() if f.has_parts or not among_parts]
    try:
        head = file.head().removeprefix(BOM)
    except InputError:
        if among_parts:  # whatever else a folder holds need not be sound
            return None
        raise
    return next((f for f in candidates if f.recognises and f.recognises(file, head)), None)


def _modules() -> list[ModuleType]:
    names = (module.name for module in pkgutil.iter_modules(formats.__path__))
    return [importlib.import_module(f"{formats.__name__}.{name}") for name in names]


def _by_suffix(file: SourceFile) -> Format | None:
    name = file.location.name.lower()
    known = readable_formats().values()
    names = (name, name.rpartition(".")[0]) if file.compression else (name,)
    return next((f for f in known if any(n.endswith(f.suffixes) for n in names)), None)


def _unnamed_format(file: SourceFile, options: ReadOptions) -> Format:
    """Takes an unrecognised file for MatrixMarket if it has the banner, or else raises."""
    head = file.head().removeprefix(BOM)
    keyword = options.keyword("format")
    if BANNER.match(head) or not head.strip():
        return readable_formats()["mtx"]
    line = head.lstrip().partition(b"\n")[0].rstrip(b"\r")
    problem = NO_BANNER.format(keyword=keyword)
    look = _look_of(head.lstrip(), keyword)
    if look:
        problem = f"Its name does not tell its format. It looks like {look}."
    raise file.error(head.index(line), line, problem)


def _look_of(head: bytes, keyword: str) -> str | None:
    """Guesses from its first bytes what a file is, and says how to read it."""
    if b"\0" in head or head.startswith(b"%"):
        return None
    if re.match(rb'(\[\s*)?\{\s*"', head):
        return f"one JSON array, or pretty-printed JSON. {ONE_ON_EACH_LINE.rstrip('.')}"
    if re.match(rb"([-+\d.,:e]+ )*('?[\w-]+)?\|[\w:.]* +[^\s|]+( [^\s|]|:|\s*\n)", head):
        return (
            f"Vowpal Wabbit's text, which no {keyword}= reads. Save it as svmlight; or as Parquet "
            f'with lists of strings, which a hash reads. If it is a table, pass {keyword}="csv"'
        )
    if re.match(rb"\d+ \d+( \d+)?\s*\n[\d, ]*\d+:", head):
        return f'the Extreme Classification Repository\'s text. If so, pass {keyword}="xc"'
    for mark, name in ((b"\t", "tabs"), (b";", "semicolons"), (b",", "commas"), (b"|", "bars")):
        if mark in head.partition(b"\n")[0]:
            return (
                f'a table with {name} between its cells. If so, pass {keyword}="csv", or give it '
                "the suffix .csv or .tsv"
            )
    return None
