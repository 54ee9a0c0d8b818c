"""One page about a dataset, with no scripts and nothing to fetch."""
