"""Sparse batches for PyTorch."""

from daskload.torch.augment import FeatureDropout, MixUp
from daskload.torch.batch import SparseBatch
from daskload.torch.iterable import SparseIterableDataset
from daskload.torch.layers import SampledOutput, SparseLinear, sparse_bce_with_logits
from daskload.torch.loader import Loader
from daskload.torch.metrics import RankingMetrics, label_propensities

__all__ = [
    "FeatureDropout",
    "Loader",
    "MixUp",
    "RankingMetrics",
    "SampledOutput",
    "SparseBatch",
    "SparseIterableDataset",
    "SparseLinear",
    "label_propensities",
    "sparse_bce_with_logits",
]
