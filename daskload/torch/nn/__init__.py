"""Layers, losses and metrics for sparse batches."""
