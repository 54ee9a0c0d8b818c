"""Converts sources to a dataset. Read `options`, `sources`, `stack` and `job`, in that order."""
