"""Sparse batches for PyTorch."""

import sys

from daskload.torch.augment import FeatureDropout, MixUp
from daskload.torch.batch import SparseBatch
from daskload.torch.iterable import SparseIterableDataset
from daskload.torch.loader import Loader
from daskload.torch.map_style import SparseDataset
from daskload.torch.nn.layers import SampledOutput, SparseLinear, sparse_bce_with_logits
from daskload.torch.nn.metrics import RankingMetrics, label_propensities

__all__ = [
    "FeatureDropout",
    "Loader",
    "MixUp",
    "RankingMetrics",
    "SampledOutput",
    "SparseBatch",
    "SparseDataset",
    "SparseIterableDataset",
    "SparseLinear",
    "label_propensities",
    "sparse_bce_with_logits",
]

# A model saved whole by `torch.save` names the module where an earlier release defined its layers.
for _module in ("layers", "metrics"):
    sys.modules[f"{__name__}.{_module}"] = sys.modules[__name__]
