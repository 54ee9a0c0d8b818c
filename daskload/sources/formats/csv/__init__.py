"""Dense tables in text.

`layout` decides from a file's first lines how it is laid out, with `delimiters` and `header`.
`splitting` has Arrow cut rows into cells, `numbers` reads those exactly, and `reader` says what
each column is for.
"""

from daskload.sources.formats.csv.reader import FORMAT

__all__ = ["FORMAT"]
