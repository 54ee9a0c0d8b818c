"""Statistics in words: for `info`, the report and a notebook."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from daskload.step_kinds.statistics import Stats

_IMBALANCE = 50  # the commonest label's rows, over the rarest's


def facts_of(stats: Stats) -> dict[str, str]:
    least, median, greatest = stats.row_length_quantiles([0, 0.5, 1])
    facts = {
        "rows": f"{stats.n_rows:,}",
        "features": f"{len(stats.feature_counts):,}",
        "nonzero values": f"{stats.feature_counts.sum():,}",
        "features a row": f"median {median:,} ({least:,} to {greatest:,})",
        "labels": "none" if stats.label_counts is None else f"{len(stats.label_counts):,}",
    }
    if (counts := stats.label_counts) is not None and len(counts):
        median_count = f"{np.median(counts):,.1f}".removesuffix(".0")
        facts["labels a row"] = f"mean {counts.sum() / max(stats.n_rows, 1):,.2f}"
        facts["rows a label"] = f"median {median_count} ({counts.min():,} to {counts.max():,})"
    return facts


def warnings_of(stats: Stats) -> list[str]:
    labels = np.empty(0, int) if stats.label_counts is None else stats.label_counts
    counts = {
        "Values that are NaN or infinite, which will make the loss NaN": stats.n_non_finite,
        "Labels never seen, which cannot be learned": (labels == 0).sum(),
        "Labels seen once, which cannot be both trained on and tested": (labels == 1).sum(),
        "Rows without labels": stats.n_unlabelled_rows * (stats.label_counts is not None),
        "Rows without features": stats.n_empty_rows,
        "Features never used": (stats.feature_counts == 0).sum(),
    }
    warnings = [f"{what}: {count:,}" for what, count in counts.items() if count]
    if len(seen := labels[labels > 0]) and seen.max() >= _IMBALANCE * seen.min():
        warnings.append(
            f"Labels are imbalanced, with {seen.min():,} to {seen.max():,} rows each. Split with "
            "stratify=True; train with prior_logits, and pos_weight or balanced_weights; and "
            "choose thresholds with ThresholdMetrics"
        )
    return warnings
