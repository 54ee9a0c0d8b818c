"""Sparse batches for PyTorch."""

from daskload.torch.augment import FeatureDropout, MixUp
from daskload.torch.batch import SparseBatch
from daskload.torch.exporting import allow_exporting_with_batches
from daskload.torch.iterable import SparseIterableDataset
from daskload.torch.loader import Loader
from daskload.torch.map_style import SparseDataset
from daskload.torch.nn.clipping import allow_clipping_sparse_gradients
from daskload.torch.nn.layers import SampledOutput, SparseLinear, prior_logits
from daskload.torch.nn.lazy_adam import LazyAdam
from daskload.torch.nn.losses import sparse_bce_with_logits
from daskload.torch.nn.metrics import RankingMetrics, label_propensities
from daskload.torch.nn.thresholds import ThresholdMetrics
from daskload.torch.tagger.model import Tagger

__all__ = [
    "FeatureDropout",
    "LazyAdam",
    "Loader",
    "MixUp",
    "RankingMetrics",
    "SampledOutput",
    "SparseBatch",
    "SparseDataset",
    "SparseIterableDataset",
    "SparseLinear",
    "Tagger",
    "ThresholdMetrics",
    "label_propensities",
    "prior_logits",
    "sparse_bce_with_logits",
]

allow_clipping_sparse_gradients()
allow_exporting_with_batches()
