"""The whole multi-label job: TF-IDF, early stopping, thresholds, and a model for predict.py.

With no files, it makes up a small problem.
"""

import argparse
import copy
import tempfile
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import torch
from common import argument_parser, datasets
from tagger import Tagger

import daskload
from daskload import steps
from daskload.torch import (
    LazyAdam,
    Loader,
    RankingMetrics,
    ThresholdMetrics,
    label_propensities,
    prior_logits,
    sparse_bce_with_logits,
)


def arguments() -> argparse.Namespace:
    parser = argument_parser(__doc__)
    parser.add_argument("--model", type=Path, help="save it here, with its encoder and thresholds")
    parser.add_argument("--min-label-count", type=int, default=1, help="to be learnt")
    parser.add_argument("--patience", type=int, default=3, help="epochs without a better score")
    parser.add_argument("--predictions", type=Path, help="text: each test row's best labels")
    parser.add_argument("--top-k", type=int, default=5, help="how many of those")
    parser.set_defaults(learning_rate=1e-2, epochs=30)
    args = parser.parse_args()
    for path in filter(None, (args.model, args.predictions)):  # now, and not after training
        path.parent.mkdir(parents=True, exist_ok=True)
    return args


@torch.no_grad()
def evaluate(model: Tagger, rows: Loader, *metrics: RankingMetrics | ThresholdMetrics) -> None:
    model.eval()
    for batch in rows:
        logits = model(batch)
        for each in metrics:
            each.update(logits, batch)


def train(model: Tagger, rows: Loader, valid: Loader, args: argparse.Namespace) -> None:
    """Ends with the weights of the epoch that was best on `valid`."""
    optimizer = LazyAdam(model.parameters(), args.learning_rate)
    best_score, best_epoch, best_weights = -1.0, 0, model.state_dict()
    for epoch in range(args.epochs):
        model.train()
        for batch in rows:
            optimizer.zero_grad()
            sparse_bce_with_logits(model(batch), batch).backward()
            optimizer.step()
        ranking = RankingMetrics([5])
        evaluate(model, valid, ranking)
        score = ranking.compute()["ndcg@5"]
        print(f"epoch {epoch + 1:>2}  validation nDCG@5 {100 * score:.1f}")
        if score > best_score:
            best_score, best_epoch, best_weights = score, epoch, copy.deepcopy(model.state_dict())
        elif epoch - best_epoch >= args.patience:
            break
    model.load_state_dict(best_weights)


@torch.no_grad()
def write_best_labels(
    model: Tagger, rows: daskload.Dataset, batches: Loader, args: argparse.Namespace
) -> None:
    with tempfile.TemporaryDirectory() as folder, args.predictions.open("w") as text:
        with daskload.ResultWriter(folder, rows) as out:
            for batch in batches:
                best = model(batch).topk(min(args.top_k, len(model.source_labels))).indices
                out.add(batch, top=model.source_labels[best])
        for file in sorted(Path(folder).glob("*.parquet")):
            np.savetxt(text, np.stack(pq.read_table(file)["top"].to_numpy()), "%d", delimiter=",")


def main() -> None:
    args = arguments()
    with datasets(args) as (rows, test_rows):
        train_rows, valid_rows = rows.split([0.9, 0.1], seed=1, stratify=True)
        recipe = [steps.Tfidf(), steps.DropRareLabels(args.min_label_count)]
        fitted = steps.fit(train_rows, recipe)
        batches = Loader(
            train_rows, args.batch_size, steps=fitted, seed=args.seed, device=args.device
        )
        valid, test = (
            Loader(each, 1024, steps=fitted, device=args.device) for each in (valid_rows, test_rows)
        )
        counts, kept = daskload.stats(train_rows).label_counts, batches.source_labels
        assert counts is not None
        assert kept is not None

        torch.manual_seed(args.seed)
        model = Tagger(daskload.Encoder(train_rows, fitted), args.hidden)
        model.source_labels.copy_(torch.tensor(kept))
        model.output.bias.data = prior_logits(counts[kept], len(train_rows))
        train(model.to(args.device), batches, valid, args)
        choosing = ThresholdMetrics(len(kept))
        evaluate(model, valid, choosing)
        model.thresholds.copy_(choosing.best_thresholds())
        if args.model:
            model.save(args.model)

        ranking = RankingMetrics(propensities=label_propensities(counts[kept], len(train_rows)))
        chosen = ThresholdMetrics(len(kept), model.thresholds)
        evaluate(model, test, ranking, chosen)
        for name, value in (ranking.compute() | chosen.compute()).items():
            print(f"{name:<12} {100 * value:.1f}")
        if args.predictions:
            write_best_labels(model, test_rows, test, args)


if __name__ == "__main__":
    main()
