"""Finds the formats, and the one that a file or folder is in."""

import importlib
import pkgutil
from functools import cache

from daskload.sources import formats
from daskload.sources.formats.mtx.header import BANNER
from daskload.sources.interface import Format, ReadOptions
from daskload.sources.text.files import BOM, SourceFile
from daskload.support.errors import InputError


@cache
def readable_formats() -> dict[str, Format]:
    names = (module.name for module in pkgutil.iter_modules(formats.__path__))
    modules = (importlib.import_module(f"{formats.__name__}.{name}") for name in names)
    return {module.FORMAT.name: module.FORMAT for module in modules if hasattr(module, "FORMAT")}


def format_named(name: str, keyword: str) -> Format:
    known = readable_formats()
    if name not in known:
        raise ValueError(f"{keyword} must be one of {', '.join(sorted(known))}; not {name!r}.")
    return known[name]


def format_of(file: SourceFile, options: ReadOptions) -> Format:
    """By its suffix. Failing that it is MatrixMarket, whose banner will say if it is not."""
    known = readable_formats()
    name = file.location.name.lower()
    names = (name, name.rpartition(".")[0]) if file.compression else (name,)
    format = next((f for f in known.values() if any(n.endswith(f.suffixes) for n in names)), None)
    if not options.is_labels:
        return format or known["mtx"]
    if format and format.name == "csv" and options.columns is None:
        raise InputError(
            f'{file} could list the label ids of each row (pass label_format="ids"), or be a table '
            'with a column of ids or a column for each label (pass label_format="csv").'
        )
    return format or known["mtx" if BANNER.match(file.head().removeprefix(BOM)) else "ids"]
