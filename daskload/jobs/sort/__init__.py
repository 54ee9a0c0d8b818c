"""Sorts the fields of rows into stored order, in bounded memory. `job.py` runs the stages."""
