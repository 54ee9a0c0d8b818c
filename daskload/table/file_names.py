"""Keeps apart files of one name in different folders, once their datasets meet.

`file_field=` names each file by its path from the folder that holds all of one conversion. So
`donor1/counts.csv` and `donor2/counts.csv`, converted apart, are both `counts.csv`.
"""

import posixpath
import zlib
from typing import Any

import pyarrow as pa

from daskload.table.categories import warn_of_shared_files
from daskload.table.left_out import is_placeholder
from daskload.table.schema import CategoryType


def folder_tag(place: str) -> str:
    """Tells a folder from others without giving its address: its name, and a checksum."""
    return f"{posixpath.basename(place)}#{zlib.crc32(place.encode()):08x}"


def distinct_files(
    field: str, lists: list[pa.Array], types: list[Any], ids: list[str]
) -> list[pa.Array]:
    """Puts its folder before each name that an earlier dataset has for a file elsewhere.

    Each dataset has a list of names, a type and an id. Earlier names never change, so neither
    does a split or a code when a dataset is added.
    """
    if any(type.folder is None for type in types):
        warn_of_shared_files(field, dict(zip(ids, lists, strict=True)).values())
        return lists
    owners: dict[str, tuple[str, str]] = {}  # the folder and own name of each name given out

    def name_for(folder: str, name: str) -> str:
        free = (
            each
            for each in _spellings(folder, name)
            if each not in owners or owners[each] == (folder, name)
        )
        chosen = next(free, name)
        owners[chosen] = folder, name
        return chosen

    renamed = []
    for names, type in zip(lists, types, strict=True):
        pairs = zip(names.to_pylist(), is_placeholder(names), strict=True)
        texts = [name if is_blank else name_for(type.folder, name) for name, is_blank in pairs]
        renamed.append(pa.array(texts, pa.large_string()))
    return renamed


def as_known(names: pa.Array, folder: str | None, type: CategoryType, known: pa.Array) -> pa.Array:
    """Spells the names of a folder's files as a field of this type would, which has `known`."""
    if folder is None or type.folder in (None, folder):
        return names
    listed = set(known.to_pylist())
    spellings = (_spellings(folder, name) for name in names.to_pylist())
    texts = [full if full in listed else short for _, short, full in spellings]
    return pa.array(texts, pa.large_string())


def _spellings(folder: str, name: str) -> tuple[str, str, str]:
    return name, f"{folder.rpartition('#')[0]}/{name}", f"{folder}/{name}"
