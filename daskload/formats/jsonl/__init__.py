"""Reads JSON Lines: an object on each line, whose keys are a table's columns.

scanner    checks the lines, and finds the values of the wanted keys
arrays     makes Arrow arrays of those values
survey     counts the rows in a first pass, and gives each column one type
table      presents a file as a table, and makes the pieces that read it
"""

from daskload.formats.jsonl.table import FORMAT

__all__ = ["FORMAT"]
