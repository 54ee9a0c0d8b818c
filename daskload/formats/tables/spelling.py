"""Gives typed values the text that they had in a CSV file, for data that is read like that file.

A CSV cell is hashed, or made a category, as it is written. So 7.0, True and a date must be spelled
as the training file had them.
"""

from typing import NamedTuple

import pyarrow as pa

from daskload.core.categories import as_strings
from daskload.formats.text.cells import as_integers, typed


class Spelling(NamedTuple):
    """What a CSV file showed of one column."""

    are_whole: bool  # its numbers, so that 7.0 is 7
    boolean: str  # as it wrote one
    is_padded: bool  # with leading zeros, which a number has lost

    def text(self, array: pa.Array) -> pa.Array:
        """Gives the cells that the CSV reader would, had pandas written the array to a file."""
        import pyarrow.compute as pc  # slow to import

        if pa.types.is_nested(array.type):
            return array
        strings = as_strings(array)
        if pa.types.is_boolean(array.type):
            if self.boolean.islower():
                return strings
            return (
                pc.ascii_upper(strings) if self.boolean.isupper() else pc.ascii_capitalize(strings)
            )
        if pa.types.is_timestamp(array.type):
            return pc.replace_substring_regex(strings, r"( 00:00:00)?(\.0+)?$", "")
        if pa.types.is_floating(array.type) and not self.are_whole:
            return pc.replace_substring_regex(strings, r"^(-?\d+)$", r"\1.0")
        strings = typed(pc.ascii_trim(strings, " "), pa.large_string())
        return as_integers(strings) if self.are_whole else strings
