"""Dense tables in text.

`layout` decides from a file's first lines how it is laid out, with `delimiters`, `header` and
`marks`. `survey` counts its rows and finds its columns' kinds, leaving out what `totals` finds.
`quotes` gives whole rows, `splitting` has Arrow cut them into cells, `numbers` reads those exactly,
and `reader` says what each column is for.
"""

from daskload.formats.csv.reader import FORMAT

__all__ = ["FORMAT"]
