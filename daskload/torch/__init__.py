"""Sparse batches for PyTorch."""

from daskload.torch.augment import FeatureDropout, MixUp
from daskload.torch.batch import SparseBatch
from daskload.torch.iterable import SparseIterableDataset
from daskload.torch.loader import Loader

__all__ = ["FeatureDropout", "Loader", "MixUp", "SparseBatch", "SparseIterableDataset"]
