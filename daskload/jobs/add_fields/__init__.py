"""The job that adds fields to a stored dataset, beside its parts."""
