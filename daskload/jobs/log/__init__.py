"""Converts a log, in which the lines that share a key make one row: `convert(rows=, order=)`.

    request    says which columns a line needs, and opens them as ordinary fields
    lines      packs each line into a record for its key's row, and makes rows of sorted records
    job        finds the keys, and runs the external sort between those two

A row's id is its key's place among the sorted keys. So the sort, which brings together what has one
row, needs nothing new: a row's lines are to it the items of a sequence.
"""
