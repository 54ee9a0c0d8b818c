"""Exports a view in another program's format: as a folder of files, or as one file."""
