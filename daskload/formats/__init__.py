"""Reads and writes other programs' formats. `source` and `export` say what a format provides."""
