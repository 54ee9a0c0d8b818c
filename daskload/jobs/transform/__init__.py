"""Writes a view as a new dataset: `transform` through steps, and `save` in a new order."""
