"""Defines `Tagger`: an encoder and a scorer, which are fitted, saved and used together."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa

import daskload
from daskload.core.arguments import flag, optional_whole_number, whole_number
from daskload.core.arrays import Array, chunks_of, offsets_of
from daskload.core.display import progress_bar
from daskload.storage.location import Location, Url
from daskload.torch.batch import Device
from daskload.torch.nn.metrics import RankingMetrics, label_propensities
from daskload.torch.nn.thresholds import ThresholdMetrics
from daskload.torch.tagger import archive
from daskload.torch.tagger.calibration import yes_or_no
from daskload.torch.tagger.fitting import Fitting
from daskload.torch.tagger.held_out import finite_features
from daskload.torch.tagger.inputs import Options, as_dataset, is_stored, is_text, training_data
from daskload.torch.tagger.learner import Wishes
from daskload.torch.tagger.plan import N_CANDIDATES
from daskload.torch.tagger.ranks import joined_ranks
from daskload.torch.tagger.scorer import Scored, Scorer
from daskload.torch.tagger.storing import Origin, read_model, write_model
from daskload.torch.tagger.training import Checkpoint

_BATCH_ROWS = 2048


class Tagger:
    """A model that gives rows their labels. It needs no tuning, and trains in bounded memory.

    You get one from `fit` or `load`. Any number of threads may use it.

    Attributes:
        encoder: The `daskload.Encoder` that turns records into what the model takes.

    Example:
        >>> daskload.torch.Tagger.fit(dataset).save("model.bin")
        >>> tagger = daskload.torch.Tagger.load("model.bin")
        >>> names, scores = tagger.predict([{"a": 2, "b": 0}], k=1)
        >>> names
        [['cat']]
    """

    def __init__(self, encoder: daskload.Encoder, scorer: Scorer, origin: Origin) -> None:
        self.encoder, self._scorer, self._origin = encoder, scorer, origin

    def __repr__(self) -> str:
        return f"<Tagger: {self.encoder.n_features:,} features, {self.encoder.n_labels:,} labels>"

    @classmethod
    def fit(
        cls,
        train: daskload.Dataset | Url,
        valid: Any = None,
        *,
        epochs: int | None = None,
        hidden: int | None = None,
        max_features: int | None = None,
        seed: int = 0,
        device: Device | None = None,
        checkpoint: Url | None = None,
        overwrite: bool = False,
        progress: bool | None = None,
        storage_options: Options = None,
    ) -> Tagger:
        """Train a model. What it chooses, and its held-out scores, are logged at the level INFO.

        Under `torchrun`, all ranks call this, and each gets the same model.

        Args:
            train: A `Dataset`, a view of one, or a dataset's URL. Any positive label is a yes.
            valid: A dataset or a source, whose rows choose the epochs and thresholds. Up to 50,000
                are used. By default a tenth of `train` is held out, or 10,000 rows if fewer.
            epochs: The passes over the rows. By default, fewer for more rows.
            hidden: The length of a row's embedding; by default 128.
            max_features: Use only so many of the commonest features; by default 1,048,576.
            seed: Decides the held-out rows, their order and the first weights.
            device: Where to train. By default a GPU, if there is one.
            checkpoint: A file that is written every minute, and from which the same call resumes.
                It stays at the end, so delete it once the model is saved.
            overwrite: Start anew if the checkpoint is damaged, or of another run.
            progress: Show progress bars. By default they are shown on a terminal.
            storage_options: Passed to fsspec for the addresses.

        Raises:
            InputError: The data has no labels or holds NaN, the model would not fit in memory, or
                the checkpoint is of another run.
        """
        wishes = Wishes(
            hidden=optional_whole_number("hidden", hidden, minimum=1),
            epochs=optional_whole_number("epochs", epochs, minimum=1),
            max_features=optional_whole_number("max_features", max_features, minimum=1),
            seed=whole_number("seed", seed, minimum=0),
            progress=progress,
        )
        train = training_data(train, storage_options)
        file = None if checkpoint is None else Location.parse(checkpoint, storage_options)
        with joined_ranks(device) as rank, ExitStack() as stack:
            if rank.number:
                wishes = wishes._replace(progress=False)
            elif file:
                archive.require_writable(file)
            if valid is not None:
                keywords = {"storage_options": storage_options}
                like = daskload.Encoder(train)
                valid = stack.enter_context(as_dataset(valid, like, wishes.progress, keywords))
            resumed = Checkpoint(file, flag("overwrite", overwrite)) if file else None
            return cls(*Fitting(wishes, rank).run(train, valid, resumed))

    def save(self, path: Url, *, storage_options: Options = None) -> None:
        """Write the encoder, the weights and the thresholds as one file, which replaces any other.

        The file holds no code. It holds the names of the features and the labels.

        Args:
            path: A path or any fsspec URL.
            storage_options: Passed to fsspec.
        """
        write_model(Location.parse(path, storage_options), self.encoder, self._scorer, self._origin)

    @classmethod
    def load(cls, path: Url, *, storage_options: Options = None) -> Tagger:
        """Read a file that `save` or `daskload train` wrote. The model runs on the CPU.

        Args:
            path: A path or any fsspec URL.
            storage_options: Passed to fsspec.

        Raises:
            InputError: The file is missing or damaged, or a newer daskload wrote it.
        """
        return cls(*read_model(Location.parse(path, storage_options)))

    def evaluate(
        self, dataset: Any, *, progress: bool | None = None, **keywords: Any
    ) -> dict[str, float]:
        """Score the model on rows with labels. A label that it does not know counts as missed.

        The dict has what `RankingMetrics` gives at 1, 3 and 5, with propensity-scored precision,
        and what `ThresholdMetrics` gives at the model's thresholds. All are from 0 to 1.

        Args:
            dataset: A `Dataset` or a dataset's URL; or a source, which is read `like` the model.
            progress: Show progress bars. By default they are shown on a terminal.
            keywords: For a source, more keywords of `daskload.convert`, such as `labels`.

        Raises:
            InputError: The rows have no labels, or lack a column that the model reads.
        """
        n_rows, counts, _ = self._origin
        ranking = RankingMetrics((1, 3, 5), label_propensities(counts, max(n_rows, 3)))
        decisions = ThresholdMetrics(len(counts), assume_logits=True)
        with self._read(dataset, self.encoder, progress, keywords) as rows:
            if rows.n_labels is None:
                raise daskload.InputError(
                    "The rows have no labels to compare with. Give them the column that the "
                    "training data had them in, or pass labels= or label_columns=."
                )
            for batch, scored in self._scored(rows, "evaluate", "stored", progress):
                ranking.update(scored.labels, batch)
                logits = np.where(self._scorer.are_chosen(scored), 1.0, -1.0)
                decisions.update(logits, yes_or_no(batch), candidates=scored.labels)
        return ranking.compute(across_ranks=False) | decisions.compute(across_ranks=False)

    def predict(
        self, records: Any, k: int | None = 5, **keywords: Any
    ) -> tuple[list[list[Any]], list[list[float]]]:
        """Give each record's best labels and their probabilities, from the best down, as two lists.

        A label is its name; or its id, if the labels have no names.

        Args:
            records: What an `Encoder` takes, such as a list of dicts; or what `evaluate` takes,
                whose rows then come in source order. For very many, use `write_predictions`.
            k: The labels for each record, up to 64. None gives those that reach their thresholds.
            keywords: For a source, more keywords of `daskload.convert`.
        """
        k = None if k is None else self._checked(k)
        names: list[list[Any]] = []
        scores: list[list[float]] = []
        for scored in self._scored_records(records, keywords):
            labels, found = self._names[scored.labels[:, :k]], scored.probabilities[:, :k]
            if k is None:
                is_chosen = self._scorer.are_chosen(scored)
                ends = np.cumsum(is_chosen.sum(axis=1))[:-1]
                names += [each.tolist() for each in np.split(labels[is_chosen], ends)]
                scores += [each.tolist() for each in np.split(found[is_chosen], ends)]
            else:
                names += labels.tolist()
                scores += found.tolist()
        return names, scores

    def write_predictions(
        self,
        dataset: Any,
        dest: Url,
        k: int = 5,
        *,
        keep: Sequence[str] = (),
        overwrite: bool = False,
        progress: bool | None = None,
        storage_options: Options = None,
        **keywords: Any,
    ) -> int:
        """Write each row's labels as Parquet, in source order, and return the number of rows.

        The columns are `row_id`, any `row_name`, the best `labels` with their `scores`, and as
        `chosen` the labels that reach their thresholds. The other keywords are as in `evaluate`.

        Args:
            dest: A folder of its own, as a path or any fsspec URL.
            k: The best labels to write for each row, up to 64.
            keep: A source's columns to write too, as text, such as an id; or a dataset's fields.
            overwrite: Replace earlier results.
            storage_options: Passed to fsspec for `dest`, and for a dataset's URL.
        """
        k, names = self._checked(k), pa.array(self._names)
        keep = [keep] if isinstance(keep, str) else list(keep)
        if os.fspath(dest).lower().endswith((".csv", ".tsv", ".txt", ".json", ".jsonl")):
            raise ValueError(
                "The results are a folder of Parquet. Name a folder, such as out/tags."
            )
        alone: dict[str, Any] = {"rank": 0, "world_size": 1, "storage_options": storage_options}
        keywords["storage_options"] = storage_options
        with (
            self._read(dataset, self._of_new_rows, progress, keywords, keep) as rows,
            daskload.ResultWriter(dest, rows, keep=keep, overwrite=overwrite, **alone) as out,
        ):
            for batch, scored in self._scored(rows, "predict", "stored", progress):
                labels, is_chosen = scored.labels, self._scorer.are_chosen(scored)
                offsets = offsets_of(is_chosen.sum(axis=1))
                out.add(
                    batch,
                    labels=pa.FixedSizeListArray.from_arrays(names.take(labels[:, :k].ravel()), k),
                    scores=scored.probabilities[:, :k],
                    chosen=pa.LargeListArray.from_arrays(offsets, names.take(labels[is_chosen])),
                )
            return len(rows)

    @cached_property
    def _names(self) -> Array:
        names = self.encoder.label_names
        return np.arange(self.encoder.n_labels or 0) if names is None else np.array(names, object)

    @cached_property
    def _of_new_rows(self) -> daskload.Encoder:
        """Rows that await their labels may hold anything in the labels' column."""
        return self.encoder._without_labels()

    def _checked(self, k: int) -> int:
        if whole_number("k", k, minimum=1) > N_CANDIDATES:
            raise ValueError(f"k is at most {N_CANDIDATES}, the labels that a row is scored for.")
        return min(k, self._scorer.proposer.width)

    @contextmanager
    def _read(
        self,
        given: Any,
        like: daskload.Encoder,
        progress: bool | None,
        keywords: dict[str, Any],
        keep: Sequence[str] = (),
    ) -> Iterator[daskload.Dataset]:
        """Gives a dataset in the model's columns."""
        with as_dataset(given, like, progress, keywords, keep) as rows:
            yield rows if self._has_had_steps(rows) else rows.like(self.encoder)

    def _has_had_steps(self, dataset: daskload.Dataset) -> bool:
        """Tells whether it was transformed, as the training data was. A loader checks by what."""
        return len(self.encoder.steps) > self._origin.n_own_steps and bool(dataset.steps)

    def _scored(
        self, rows: daskload.Dataset, title: str, shuffle: Any, progress: bool | None
    ) -> Iterator[tuple[daskload.ScipyBatch, Scored]]:
        fitted = self.encoder.steps[-self._origin.n_own_steps if self._has_had_steps(rows) else 0 :]
        options: dict[str, Any] = {"fields": [], "steps": fitted, "rank": 0, "world_size": 1}
        with progress_bar(title, len(rows), "row", progress=progress) as bar:
            for batch in daskload.batches(rows, _BATCH_ROWS, shuffle=shuffle, **options):
                yield batch, self._scorer.score(finite_features(batch, "the input"))
                bar.update(len(batch.row_ids))

    def _scored_records(self, records: Any, keywords: dict[str, Any]) -> Iterator[Scored]:
        if is_text(records):
            raise daskload.InputError(
                'A record is a dict, as in [{"title": "A text"}], and this is text that names no '
                "file. Put each text under the name of its column. Give several files as Paths."
            )
        if keywords or is_stored(records):
            with self._read(records, self._of_new_rows, False, keywords) as rows:
                yield from (scored for _, scored in self._scored(rows, "predict", False, False))
            return
        features = finite_features(self._of_new_rows(records), "the input")
        n_rows = features.shape[0]
        for span in chunks_of(n_rows, _BATCH_ROWS):  # slicing costs more than scoring one row
            yield self._scorer.score(features if n_rows <= _BATCH_ROWS else features[span])
