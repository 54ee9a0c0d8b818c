"""Where a dataset's rows come from. `interface.py` has what every kind offers."""
