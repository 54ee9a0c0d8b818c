"""The parts of `test_crossing.py`. A new feature adds one entry to the table of its kind."""
