"""Fits a tagger from start to end: holds out rows, plans, trains and calibrates."""

from __future__ import annotations

import io
import logging
from dataclasses import dataclass, replace

import numpy as np

import daskload
from daskload.torch.nn.metrics import RankingMetrics
from daskload.torch.tagger import held_out
from daskload.torch.tagger.calibration import calibrated
from daskload.torch.tagger.learner import Learner, Wishes
from daskload.torch.tagger.plan import N_SAMPLED, Plan, require_trainable
from daskload.torch.tagger.ranks import Rank
from daskload.torch.tagger.scorer import Proposer, Scorer
from daskload.torch.tagger.shortlist import Shortlist
from daskload.torch.tagger.storing import Origin
from daskload.torch.tagger.training import Checkpoint, seeded

_LEAST_GAIN = 0.005  # in the loss of a row, that is worth twice the epochs

logger = logging.getLogger("daskload.tagger")


@dataclass(frozen=True)
class Fitting:
    wishes: Wishes
    rank: Rank

    def run(
        self,
        dataset: daskload.Dataset,
        valid: daskload.Dataset | None,
        checkpoint: Checkpoint | None,
    ) -> tuple[daskload.Encoder, Scorer, Origin]:
        require_trainable(dataset)
        daskload.Encoder(dataset).save(io.BytesIO())  # which refuses a function among its steps
        if valid is None:
            train, valid = held_out.pieces(dataset, self.wishes.seed)
        else:
            require_trainable(valid)
            train, valid = dataset, valid.like(dataset)
        learner = Learner.of(train, self.wishes, self.rank)
        batches = held_out.read(valid, learner.fitted)
        self._tell_plan(learner, batches)

        shortlist = learner.count_shortlist()
        plan = (
            learner.plan if self.wishes.epochs else self._best_epochs(learner, shortlist, batches)
        )
        self._tell(
            f"Training for {plan.epochs} epoch(s), in batches of {plan.batch_size}, on {self.rank}."
        )
        # A tenth of a small dataset is too much to go without, and a second run costs little.
        trains_again = len(train) < len(dataset) and learner.is_cheap(plan.epochs)
        training = learner.training(plan, shortlist)
        for epoch in training.epochs(None if trains_again else checkpoint, self.wishes.progress):
            if epoch < plan.epochs and not learner.is_cheap(plan.epochs):
                self._checked(training.proposer(), batches, epoch)
        scorer = self._checked(training.proposer(), batches, plan.epochs)
        scores_all_labels = scorer.proposer.scores_all_labels
        if scores_all_labels:
            self._tell("The counts miss labels that the network finds, so it will score them all.")
        if learner.has_one_label_a_row:
            scorer = replace(scorer, is_exclusive=True)
            self._tell("Each row has one label, so the best is chosen, and needs no threshold.")
        else:
            self._tell(
                "The thresholds are those of the best held-out micro F1, with a median of "
                f"{np.median(scorer.thresholds):.2f}."
            )

        if trains_again:
            self._tell("Training again, on the held-out rows too.")
            del training
            learner = Learner.of(dataset, self.wishes, self.rank)
            plan = replace(learner.plan, epochs=plan.epochs)
            training = learner.training(plan, learner.count_shortlist())
            list(training.epochs(checkpoint, self.wishes.progress))
            proposer = replace(training.proposer(), scores_all_labels=scores_all_labels)
            scorer = replace(scorer, proposer=proposer)
        origin = Origin(len(learner.rows), learner.label_counts, len(learner.fitted))
        # The model uses no field, and their categories may be people's ids.
        return daskload.Encoder(dataset, learner.fitted)._without_fields(), scorer, origin

    def _best_epochs(
        self, learner: Learner, shortlist: Shortlist, batches: list[daskload.ScipyBatch]
    ) -> Plan:
        """Doubles the epochs from a quarter of the guess, while that is cheap and scores better."""
        guess = learner.plan
        if not learner.is_cheap(guess.epochs):
            return guess
        best, best_loss = guess, float("inf")
        epochs = max(guess.epochs // 4, 1)
        while learner.is_cheap(epochs) and epochs <= 8 * guess.epochs:
            training = learner.training(replace(guess, epochs=epochs, n_networks=1), shortlist)
            list(training.epochs(None, progress=False))
            _, loss = calibrated(training.proposer(), batches, seeded("cpu", self.wishes.seed))
            loss = self.rank.greatest(loss)  # so that all decide alike
            self._tell(f"A trial of {epochs} epoch(s) has the held-out loss {loss:.4f}.")
            if loss > best_loss - _LEAST_GAIN:
                break
            best, best_loss, epochs = replace(guess, epochs=epochs), loss, 2 * epochs
        return best

    def _checked(
        self, proposer: Proposer, batches: list[daskload.ScipyBatch], epoch: int
    ) -> Scorer:
        """Calibrates it, and shows its held-out score."""
        scorer, _ = calibrated(proposer, batches, seeded("cpu", self.wishes.seed))
        ks = [k for k in (1, 3, 5) if k <= proposer.width]
        metrics = RankingMetrics(ks)
        for batch in batches:
            metrics.update(scorer.score(batch.features).labels, batch)
        found = metrics.compute(across_ranks=False)
        shown = ", ".join(f"precision@{k} {100 * found[f'precision@{k}']:.1f}" for k in ks)
        self._tell(f"Held out, after epoch {epoch}: {shown}")
        return scorer

    def _tell_plan(self, learner: Learner, batches: list[daskload.ScipyBatch]) -> None:
        plan, rows, n_labels = learner.plan, learner.rows, len(learner.label_counts)
        n_held_out = sum(len(batch.row_ids) for batch in batches)
        names = ", ".join(type(step).__name__ for step in learner.fitted)
        output = f"{'a sample of the' if n_labels > N_SAMPLED else 'all'} {n_labels:,} labels"
        if plan.trains_on_shortlist:
            output += ", and each row's shortlist"
        self._tell(f"Learning from {len(rows):,} rows, with {n_held_out:,} held out.")
        self._tell(
            f"Steps: {names}. They keep {learner.n_features:,} of {rows.n_features:,} features."
        )
        self._tell(
            f"{plan.n_networks} network(s) of {plan.hidden} hidden units, trained on {output}."
        )

    def _tell(self, message: str) -> None:
        if self.rank.number == 0:
            logger.info(message)
