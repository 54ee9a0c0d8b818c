"""The order in which files are stacked."""

import re
from collections.abc import Iterable

from daskload.storage.location import Location


def natural_order(locations: Iterable[Location]) -> list[Location]:
    """Sorted with part-2 before part-10."""

    def key(location: Location) -> tuple[list[int | str], str]:
        pieces = re.split(r"(\d+)", location.path)
        return [int(piece) if i % 2 else piece for i, piece in enumerate(pieces)], location.path

    return sorted(locations, key=key)
