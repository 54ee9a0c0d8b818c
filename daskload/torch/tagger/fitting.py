"""Makes a tagger's scorer from a dataset: plans it, holds out rows, trains and calibrates."""

from __future__ import annotations

import logging
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import islice

import numpy as np
import torch

import daskload
from daskload import steps
from daskload.core.arrays import Array
from daskload.core.system import available_memory, release_memory
from daskload.storage.location import Location
from daskload.torch.nn.layers import prior_logits
from daskload.torch.nn.metrics import RankingMetrics
from daskload.torch.tagger import plan as planning
from daskload.torch.tagger.calibration import calibrated
from daskload.torch.tagger.plan import N_SAMPLED, Plan
from daskload.torch.tagger.ranks import Rank
from daskload.torch.tagger.scorer import Proposer, Scorer
from daskload.torch.tagger.shortlist import Shortlist
from daskload.torch.tagger.training import Training, seeded

_HELD_OUT_SHARE, _HELD_OUT_ROWS, _MOST_VALID_ROWS = 0.1, 10_000, 50_000
_FEWEST_ROWS = 50  # of which any can be spared
_BATCH_ROWS = 1000
_CHUNK_PAIRS = 2**23  # of features and labels, which are counted at once
_COUNTED_ROWS = 2_000_000, 16_000_000  # the fewest and the most, by the number of labels
# The entries, and 50 for each row, that a trial of more epochs may go through: about ten seconds.
_TRIAL_WORK = 25_000_000
_LEAST_GAIN = 0.005  # in the loss of a row, that is worth twice the epochs

logger = logging.getLogger("daskload.tagger")


@dataclass(frozen=True)
class Fitting:
    """The choices that hold for every run on one dataset."""

    dataset: daskload.Dataset
    stats: daskload.Stats
    fitted: list[steps.Step]
    plan: Plan
    n_features: int
    rank: Rank
    seed: int
    progress: bool | None

    @classmethod
    def of(
        cls,
        dataset: daskload.Dataset,
        rank: Rank,
        *,
        hidden: int | None,
        epochs: int | None,
        max_features: int | None,
        seed: int,
        progress: bool | None,
    ) -> Fitting:
        planning.require_trainable(dataset)
        progress = progress if rank.number == 0 else False
        stats = daskload.stats(dataset, progress=progress)
        planning.require_values(dataset, stats)
        sample = next(_batches(dataset, [], 4 * _BATCH_ROWS)).features
        fitted = steps.fit(
            dataset, planning.recipe_for(stats, sample, max_features), progress=progress
        )
        sample, n_labels = steps.apply(fitted, sample), dataset.n_labels or 0
        plan = planning.plan_for(stats, sample, n_labels, hidden, epochs)
        n_features = sample.shape[1]
        planning.require_memory(plan, n_features, n_labels, available_memory(), "this machine")
        if rank.device.type == "cuda":
            at_hand = torch.cuda.mem_get_info(rank.device)[0]
            planning.require_memory(plan, n_features, n_labels, at_hand, "the GPU")
        return cls(dataset, stats, fitted, plan, n_features, rank, seed, progress)

    @property
    def label_counts(self) -> Array:
        assert self.stats.label_counts is not None
        return self.stats.label_counts

    def scorer(
        self, valid: daskload.Dataset | None, checkpoint: Location | None, *, chooses_epochs: bool
    ) -> Scorer:
        train, held_out = self._pieces(valid)
        self._tell_plan(train, held_out)
        shortlist, plan = self._shortlist(train), self.plan
        if chooses_epochs:
            plan = self._best_epochs(shortlist, train, held_out)
        self._tell(
            "Training for %d epoch(s), in batches of %d, on %s.",
            plan.epochs,
            plan.batch_size,
            self._where(),
        )
        # A tenth of a small dataset is too much to go without, and a second run costs little.
        trains_again = (
            valid is None and len(train) < len(self.dataset) and self._is_cheap(plan.epochs)
        )
        first_checkpoint = None if trains_again else checkpoint
        proposer = self._trained(plan, shortlist, train, held_out, first_checkpoint)
        scorer = self._checked(proposer, held_out, plan.epochs)
        if scorer.proposer.scores_all_labels:
            self._tell("The counts miss labels that the network finds, so it will score them all.")
        if trains_again:
            self._tell("Training again, on the held-out rows too.")
            final = self._trained(plan, self._shortlist(self.dataset), self.dataset, [], checkpoint)
            final = replace(final, scores_all_labels=scorer.proposer.scores_all_labels)
            scorer = replace(scorer, proposer=final)
        median = np.median(scorer.thresholds)
        self._tell(
            "The thresholds are those of the best held-out micro F1, with a median of %.2f.", median
        )
        return scorer

    def _pieces(
        self, valid: daskload.Dataset | None
    ) -> tuple[daskload.Dataset, list[daskload.ScipyBatch]]:
        """Gives the rows to train on, and those that are held out, which are read into memory."""
        train = self.dataset
        if valid is not None:
            planning.require_trainable(valid)
            valid = valid.like(train)
        elif len(train) < _FEWEST_ROWS:
            valid = train
        else:
            share = min(_HELD_OUT_SHARE, _HELD_OUT_ROWS / len(train))
            train, valid = train.split([1 - share, share], seed=self.seed)
        batches = _batches(valid, self.fitted, _BATCH_ROWS)
        return train, list(islice(batches, _MOST_VALID_ROWS // _BATCH_ROWS))

    def _shortlist(self, rows: daskload.Dataset) -> Shortlist:
        n_labels, n_rows = len(self.label_counts), self.stats.n_rows
        pairs_a_row = self._entries_a_row * max(self.label_counts.sum() / n_rows, 1)
        chunk_rows = int(max(_CHUNK_PAIRS / max(pairs_a_row, 8), 1))
        fewest, most = _COUNTED_ROWS
        n_chunks = -(-min(max(100 * n_labels, fewest), most) // chunk_rows)
        batches = islice(_batches(rows, self.fitted, chunk_rows), n_chunks)
        chunks = ((batch.features, batch.labels) for batch in batches)
        shortlist = Shortlist.count(chunks, (self.n_features, n_labels), self.plan.labels_a_feature)
        release_memory()
        return shortlist

    def _best_epochs(
        self, shortlist: Shortlist, train: daskload.Dataset, held_out: list[daskload.ScipyBatch]
    ) -> Plan:
        """Doubles the epochs from a quarter of the guess, while that is cheap and scores better."""
        if not self._is_cheap(self.plan.epochs):
            return self.plan
        best, best_loss = self.plan, float("inf")
        epochs = max(self.plan.epochs // 4, 1)
        while self._is_cheap(epochs) and epochs <= 8 * self.plan.epochs:
            trial = replace(self.plan, epochs=epochs)
            training = self._training(replace(trial, n_networks=1), shortlist, train)
            training.run(None, lambda _: None, progress=False)
            _, loss = calibrated(training.proposer(), held_out, seeded("cpu", self.seed))
            self._tell("A trial of %d epoch(s) has the held-out loss %.4f.", epochs, loss)
            if loss > best_loss - _LEAST_GAIN:
                break
            best, best_loss, epochs = trial, loss, 2 * epochs
        return best

    def _training(self, plan: Plan, shortlist: Shortlist, rows: daskload.Dataset) -> Training:
        label_logits = prior_logits(self.label_counts, self.stats.n_rows)
        return Training(plan, shortlist, label_logits, rows, self.fitted, self.rank, self.seed)

    def _trained(
        self,
        plan: Plan,
        shortlist: Shortlist,
        rows: daskload.Dataset,
        held_out: list[daskload.ScipyBatch],
        checkpoint: Location | None,
    ) -> Proposer:
        """Runs the epochs. If they are long, it shows the held-out score between them."""
        training = self._training(plan, shortlist, rows)

        def after_epoch(epoch: int) -> None:
            if held_out and epoch < plan.epochs and not self._is_cheap(plan.epochs):
                self._checked(training.proposer(), held_out, epoch)

        training.run(checkpoint, after_epoch, self.progress)
        return training.proposer()

    def _checked(
        self, proposer: Proposer, held_out: list[daskload.ScipyBatch], epoch: int
    ) -> Scorer:
        """Calibrates it, and shows its held-out score."""
        scorer, _ = calibrated(proposer, held_out, seeded("cpu", self.seed))
        metrics = RankingMetrics([k for k in (1, 3, 5) if k <= proposer.width])
        for batch in held_out:
            metrics.update(scorer.score(batch.features).labels, batch)
        found = metrics.compute(across_ranks=False)
        shown = (
            f"{name} {100 * value:.1f}" for name, value in found.items() if "precision" in name
        )
        self._tell("Held out, after epoch %d: %s", epoch, ", ".join(shown))
        return scorer

    def _tell_plan(self, train: daskload.Dataset, held_out: list[daskload.ScipyBatch]) -> None:
        plan, n_labels = self.plan, train.n_labels or 0
        n_held_out = sum(len(batch.row_ids) for batch in held_out)
        output = f"all {n_labels:,} labels"
        if n_labels > N_SAMPLED:
            output = f"a sample of the {n_labels:,} labels"
        if plan.trains_on_shortlist:
            output += ", and each row's shortlist"
        self._tell("Learning from %s rows, with %s held out.", f"{len(train):,}", f"{n_held_out:,}")
        self._tell(
            "Steps: %s. They keep %s of %s features.",
            ", ".join(type(step).__name__ for step in self.fitted),
            *(f"{self.n_features:,}", f"{train.n_features:,}"),
        )
        self._tell(
            "%d network(s) of %d hidden units, trained on %s.", plan.n_networks, plan.hidden, output
        )

    def _tell(self, message: str, *values: object) -> None:
        if self.rank.number == 0:
            logger.info(message, *values)

    def _where(self) -> str:
        device, world_size = self.rank.device.type, self.rank.world_size
        return (
            f"{world_size} ranks ({device})"
            if world_size > 1
            else f"the {device.replace('cuda', 'gpu').upper()}"
        )

    def _is_cheap(self, epochs: int) -> bool:
        return epochs * self.stats.n_rows * (self._entries_a_row + 50) <= _TRIAL_WORK

    @property
    def _entries_a_row(self) -> float:
        return float(self.stats.feature_counts.sum() / self.stats.n_rows)


def _batches(
    rows: daskload.Dataset, fitted: list[steps.Step], n_rows: int
) -> Iterator[daskload.ScipyBatch]:
    """Shuffles the rows, so that the first are a fair sample. Every rank gets the same ones."""
    return iter(daskload.batches(rows, n_rows, fields=[], steps=fitted, rank=0, world_size=1))
