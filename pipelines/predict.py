"""Use a model that train_tfidf.py saved: label a new file, or score one raw row.

A file's labels are written as Parquet, in its source order and by the source's label ids. `top` and
`top_scores` are each row's best. `chosen_indices` and `chosen_values` are the labels that reach
their thresholds, with their probabilities.
"""

import argparse
import json
import tempfile
from pathlib import Path

import numpy as np
import torch
from tagger import Tagger

import daskload
from daskload import steps
from daskload.torch import Loader, SparseBatch


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("file", nargs="?", help="features, in any format that convert reads")
    parser.add_argument("out", nargs="?", help="a folder or URL for its labels")
    parser.add_argument("--row", help='instead: columns from 0 and their values, as in "3:1 17:2"')
    parser.add_argument("--feature-base", type=int, help="0 or 1, if not as the format has it")
    parser.add_argument("--top-k", type=int, default=5)
    parser.add_argument("--overwrite", action="store_true")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    args = parser.parse_args()
    if not (args.out if args.row is None else args.file is None):
        parser.error("give either a file and a folder for its labels, or --row")
    return args


def label_file(model: Tagger, args: argparse.Namespace, folder: str) -> None:
    rows = daskload.convert(
        args.file,
        folder,
        n_features=model.n_features,
        feature_base=args.feature_base,
        shuffle=False,
    )
    fitted, names = list(model.fitted), model.feature_names
    if names and rows.feature_names not in (None, names):  # a table's columns in another order
        fitted.insert(0, steps.SelectFeatures(names))
    with daskload.ResultWriter(args.out, rows, overwrite=args.overwrite) as out:
        for batch in Loader(rows, 1024, steps=fitted, device=args.device):
            scores = model(batch).sigmoid()
            best, chosen = scores.topk(args.top_k), scores * (scores >= model.thresholds)
            out.add(batch, top=best.indices, top_scores=best.values, chosen=chosen.to_sparse())
    print(f"Wrote the labels of {len(rows):,} rows to {args.out}")


def score_row(model: Tagger, args: argparse.Namespace) -> None:
    row = np.zeros((1, model.n_features), np.float32)
    for column, _, value in (entry.partition(":") for entry in args.row.split()):
        if not (column.isdecimal() and int(column) < model.n_features):
            raise ValueError(f"{column!r} is not a column from 0 to {model.n_features - 1}.")
        row[0, int(column)] += float(value)
    if not np.isfinite(row).all():
        raise ValueError("--row holds a value that is not finite.")
    batch = SparseBatch.from_scipy(steps.apply(model.fitted, row)).to(args.device)
    [scores] = model(batch).sigmoid()
    best, chosen = scores.topk(args.top_k), (scores >= model.thresholds).nonzero()[:, 0].tolist()
    answer = {"top": best.indices.tolist(), "top_scores": best.values.tolist(), "chosen": chosen}
    if model.label_names:
        answer["chosen_names"] = [model.label_names[label] for label in chosen]
    print(json.dumps(answer))


@torch.inference_mode()
def main() -> None:
    args = arguments()
    try:
        model = Tagger.load(args.model).to(args.device)
        args.top_k = min(args.top_k, len(model.known_labels))
        if args.row is not None:
            return score_row(model, args)
        with tempfile.TemporaryDirectory() as folder:
            return label_file(model, args, folder)
    except (daskload.DaskloadError, ValueError, OSError) as error:
        raise SystemExit(f"Error: {error}") from None


if __name__ == "__main__":
    main()
