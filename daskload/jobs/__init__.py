"""Runs the work behind each function in `api.py`, and writes results."""
