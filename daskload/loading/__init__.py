"""Plans an epoch and streams its batches, for `Loader`, `SparseIterableDataset` and `batches`."""
