"""The stored format: the manifest, the Parquet parts, and access to them through fsspec."""
