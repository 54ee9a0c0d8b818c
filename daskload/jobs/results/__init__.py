"""`ResultWriter`: a model's output for each row, as plain Parquet."""
