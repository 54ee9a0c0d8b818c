"""Steps for `daskload.transform`. A function from a CSR block to another is a step too."""

from daskload.steps.base import Step
from daskload.steps.columns import DropRareLabels, DropRows, SelectFeatures
from daskload.steps.hashing import HashFeatures
from daskload.steps.values import Binarize, Log1p, MaxAbsScale, Normalize, Tfidf, VarianceScale

__all__ = [
    "Binarize",
    "DropRareLabels",
    "DropRows",
    "HashFeatures",
    "Log1p",
    "MaxAbsScale",
    "Normalize",
    "SelectFeatures",
    "Step",
    "Tfidf",
    "VarianceScale",
]
