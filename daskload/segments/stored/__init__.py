"""daskload's own format: a manifest, and Parquet parts."""
