"""Another program's Parquet, read where it lies."""
