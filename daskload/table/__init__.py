"""Rows in memory: their schema, sets of them, gathering and packing."""
