"""Use a model that train_tfidf.py saved: label a new file, or score one raw row.

Both are read as the training data was, by the model's `Encoder`.

A file's labels are written as Parquet, in its source order and by the training set's label ids.
`top` and `top_scores` are each row's best. `chosen_indices` and `chosen_values` are the labels that
reach their thresholds, with their probabilities.
"""

import argparse
import json
import tempfile
from pathlib import Path

import numpy as np
import torch
from tagger import Tagger

import daskload
from daskload.torch import Loader, SparseBatch


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("file", nargs="?", help="features, in any format that convert reads")
    parser.add_argument("out", nargs="?", help="a folder or URL for its labels")
    parser.add_argument(
        "--row", help='instead: a JSON record, or columns from 0 and values, as in "3:1 17:2"'
    )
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
        args.file, folder, like=model.encoder, feature_base=args.feature_base, shuffle=False
    )
    ids = model.source_labels
    n_ids = int(ids.max()) + 1
    with daskload.ResultWriter(args.out, rows, overwrite=args.overwrite) as out:
        for batch in Loader(rows, 1024, steps=model.encoder.steps, device=args.device):
            scores = model(batch).sigmoid()
            best, chosen = scores.topk(args.top_k), scores.new_zeros(len(batch), n_ids)
            chosen[:, ids] = scores * (scores >= model.thresholds)
            out.add(batch, top=ids[best.indices], top_scores=best.values, chosen=chosen.to_sparse())
    print(f"Wrote the labels of {len(rows):,} rows to {args.out}")


def encode_row(encoder: daskload.Encoder, text: str) -> SparseBatch:
    if text.lstrip().startswith("{"):
        return SparseBatch.from_scipy(encoder([json.loads(text)]))
    row = np.zeros((1, encoder.n_features), np.float32)
    for column, _, value in (entry.partition(":") for entry in text.split()):
        if not (column.isdecimal() and int(column) < encoder.n_features):
            raise ValueError(f"{column!r} is not a column from 0 to {encoder.n_features - 1}.")
        row[0, int(column)] += float(value)
    if not np.isfinite(row).all():
        raise ValueError("--row holds a value that is not finite.")
    try:
        return SparseBatch.from_scipy(encoder(row))
    except daskload.InputError:  # it was trained on a table, so it takes only records
        names = encoder.feature_names
        if not names:
            raise ValueError("This model reads a table. Give --row a JSON record.") from None
        return SparseBatch.from_scipy(encoder([dict(zip(names, row[0].tolist(), strict=True))]))


def score_row(model: Tagger, args: argparse.Namespace) -> None:
    [scores] = model(encode_row(model.encoder, args.row).to(args.device)).sigmoid()
    best, chosen = scores.topk(args.top_k), (scores >= model.thresholds).nonzero()[:, 0]
    answer = {
        "top": model.source_labels[best.indices].tolist(),
        "top_scores": best.values.tolist(),
        "chosen": model.source_labels[chosen].tolist(),
    }
    if names := model.encoder.label_names:
        answer["chosen_names"] = [names[label] for label in chosen]
    print(json.dumps(answer))


@torch.inference_mode()
def main() -> None:
    args = arguments()
    try:
        model = Tagger.load(args.model).to(args.device)
        args.top_k = min(args.top_k, len(model.source_labels))
        if args.row is not None:
            return score_row(model, args)
        with tempfile.TemporaryDirectory() as folder:
            return label_file(model, args, folder)
    except (daskload.DaskloadError, ValueError, OSError) as error:
        raise SystemExit(f"Error: {error}") from None


if __name__ == "__main__":
    main()
