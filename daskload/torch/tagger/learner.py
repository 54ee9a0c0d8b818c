"""Defines `Learner`: all that is learnt from some training rows, and from no others."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

import daskload
from daskload import steps
from daskload.core.arrays import Array
from daskload.core.system import release_memory
from daskload.torch.nn.layers import prior_logits
from daskload.torch.tagger import plan as planning
from daskload.torch.tagger.held_out import shuffled
from daskload.torch.tagger.plan import Plan
from daskload.torch.tagger.ranks import Rank
from daskload.torch.tagger.shortlist import Shortlist
from daskload.torch.tagger.training import Training

_SAMPLE_ROWS = 4000
_CHUNK_PAIRS = 2**23  # of features and labels, which are counted at once
_COUNTED_ROWS = 2_000_000, 16_000_000  # the fewest and the most, by the number of labels
# The entries, and 50 for each row, that a cheap run goes through: about ten seconds.
_CHEAP_WORK = 25_000_000


class Wishes(NamedTuple):
    """What the user has set. A size of None is chosen."""

    hidden: int | None
    epochs: int | None
    max_features: int | None
    seed: int
    progress: bool | None


@dataclass(frozen=True)
class Learner:
    rows: daskload.Dataset
    stats: daskload.Stats
    fitted: list[steps.Step]
    plan: Plan
    n_features: int  # after the steps
    rank: Rank
    seed: int

    @classmethod
    def of(cls, rows: daskload.Dataset, wishes: Wishes, rank: Rank) -> Learner:
        """Fits the steps and makes a plan, or refuses the rows."""
        stats = daskload.stats(rows, progress=wishes.progress)
        planning.require_values(rows, stats)
        sample = next(shuffled(rows, [], _SAMPLE_ROWS)).features
        recipe = planning.recipe_for(stats, sample, wishes.max_features)
        fitted = steps.fit(rows, recipe, progress=wishes.progress)
        sample, n_labels = steps.apply(fitted, sample), rows.n_labels or 0
        plan = planning.plan_for(stats, sample, n_labels, wishes.hidden, wishes.epochs)
        planning.require_memory(plan, sample.shape[1], n_labels, rank)
        return cls(rows, stats, fitted, plan, sample.shape[1], rank, wishes.seed)

    @property
    def label_counts(self) -> Array:
        assert self.stats.label_counts is not None
        return self.stats.label_counts

    @property
    def has_one_label_a_row(self) -> bool:
        counts = self.label_counts
        return (
            len(counts) > 1 and not self.stats.n_unlabelled_rows and counts.sum() == len(self.rows)
        )

    def is_cheap(self, epochs: int) -> bool:
        return epochs * self.stats.n_rows * (self._entries_a_row + 50) <= _CHEAP_WORK

    def count_shortlist(self) -> Shortlist:
        n_labels, n_rows = len(self.label_counts), self.stats.n_rows
        pairs_a_row = self._entries_a_row * max(self.label_counts.sum() / n_rows, 1)
        chunk_rows = int(max(_CHUNK_PAIRS / max(pairs_a_row, 8), 1))
        fewest, most = _COUNTED_ROWS
        n_chunks = -(-min(max(100 * n_labels, fewest), most) // chunk_rows)
        batches = islice(shuffled(self.rows, self.fitted, chunk_rows), n_chunks)
        chunks = ((batch.features, batch.labels) for batch in batches)
        shortlist = Shortlist.count(chunks, (self.n_features, n_labels), self.plan.labels_a_feature)
        release_memory()
        return shortlist

    def training(self, plan: Plan, shortlist: Shortlist) -> Training:
        label_logits = prior_logits(self.label_counts, self.stats.n_rows)
        return Training(plan, shortlist, label_logits, self.rows, self.fitted, self.rank, self.seed)

    @property
    def _entries_a_row(self) -> float:
        return float(self.stats.feature_counts.sum() / self.stats.n_rows)
