"""Adds fields to a stored dataset, in files beside its parts."""
