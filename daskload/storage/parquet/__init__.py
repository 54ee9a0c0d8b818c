"""The small corner of Parquet that parts use, written and read directly.

A general reader expands two levels for every entry of every list column before it can find the
rows, and that is most of its time. Here a column chunk is one page and its levels are plain
bitmaps, so rows are found a word at a time, and once for both columns of a matrix. The files are
standard Parquet all the same: `verify` reads them with Arrow, and compares.
"""
