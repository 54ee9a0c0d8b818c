"""Writes a model's output for each row as plain Parquet, through `ResultWriter`."""
