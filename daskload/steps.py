"""Steps for `daskload.transform`. A function from a CSR block to another is a step too."""

import sys

from daskload.step_kinds.base import Step
from daskload.step_kinds.columns import DropRareLabels, DropRows, SelectFeatures
from daskload.step_kinds.hashing import HashFeatures
from daskload.step_kinds.values import Binarize, Log1p, MaxAbsScale, Normalize, Tfidf, VarianceScale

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

# A step that a user has pickled names the module where an earlier release defined it.
for _module in ("columns", "hashing", "values"):
    sys.modules[f"{__name__}.{_module}"] = sys.modules[__name__]
