"""The one stream of batches behind `Loader`, `SparseIterableDataset` and `batches`."""
