"""Reads dense tables in text. The modules, in the order of their work:

`layout` finds from a file's first lines where its table starts, with `header` and `marks`.
`survey` counts the rows, finds the kinds of cell in some columns, and leaves out a line of totals.
`table` gives those columns their types, and makes the pieces that tasks read.
`reader` decides which columns are features, labels, fields and row names.
`splitting` cuts chunks of text into rows and cells, for the survey and for the pieces.
"""

from daskload.formats.csv.reader import FORMAT

__all__ = ["FORMAT"]
