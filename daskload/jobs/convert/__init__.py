"""The conversion job: from arguments to sources, and through the sort to a dataset."""
