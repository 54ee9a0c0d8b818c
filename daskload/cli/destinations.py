"""Refuses a DEST that is really the last source, as it is when a glob is all that was typed."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import click

from daskload.segments.stored.destination import is_written_by_jobs
from daskload.segments.stored.manifest import Manifest, is_dataset
from daskload.segments.stored.origin import with_places
from daskload.storage.location import Location, is_hidden
from daskload.support.errors import DatasetError

_FORGOTTEN = "If it is one of the sources, add a destination after it"


def refuse_other_files(sources: Sequence[str], keywords: Mapping[str, Any]) -> None:
    """For `convert`, whose sources may be folders of any kind."""
    folder = Location.parse(keywords["dest"], keywords["storage_options"])
    if not folder.is_local or not folder.is_folder() or is_dataset(folder):
        return
    others = [name for name in folder.names() if not (is_hidden(name) or is_written_by_jobs(name))]
    if others and any(_is_beside(source, folder) for source in sources):
        raise click.ClickException(
            f"The destination {folder} holds other files, such as {min(others)}. {_FORGOTTEN}; "
            "otherwise name a new or empty folder."
        )


def refuse_replacing_a_source(sources: Sequence[str], keywords: Mapping[str, Any]) -> None:
    """For `save` and `transform`, whose sources are datasets as their destination is."""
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
