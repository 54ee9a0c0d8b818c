"""The Dask jobs. Workers import this package, so nothing in it may import torch."""
