"""The daily job: convert each new day, and go on training the last model on the latest days.

A day is a Parquet file with the columns `words` and `tags`, which are lists of ids, and `user`.
The tags may be names instead. The first run saves an `Encoder`, and every day is read like that.
A tenth of the users are held out, and they are the same ones every day. With no files, it makes up
some days. Run it again without a new day, and it finds nothing to do.
"""

import argparse
import re
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from common import LEARNING_RATE, make_model, precision, restore, save, summed_loss

import daskload
from daskload.torch import LazyAdam, Loader


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("days", nargs="*", type=Path, help="files whose names sort by date")
    parser.add_argument("--data", type=Path, default="data/daily", help="for datasets and models")
    parser.add_argument("--last", type=int, default=7, help="how many days to train on")
    parser.add_argument("--n-features", type=int, default=2000, help="the first run fixes it")
    parser.add_argument("--n-labels", type=int, default=100, help="likewise")
    parser.add_argument("--demo-days", type=int, default=3, help="how many to make up")
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--batch-size", type=int, default=128)
    parser.add_argument("--hidden", type=int, default=256)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    return parser.parse_args()


def by_date(path: Path) -> str:
    """day-9 comes before day-10."""
    return re.sub(r"\d+", lambda number: number[0].zfill(20), path.stem)


def saved_encoder(first_day: Path, args: argparse.Namespace) -> daskload.Encoder:
    path = args.data / "encoder"
    if not path.exists():
        first = daskload.open_parquet(
            first_day,
            columns={"indices": "words"},
            label_columns={"indices": "tags"},
            n_features=args.n_features,
            n_labels=args.n_labels,
        )
        daskload.Encoder(first).save(path)
    return daskload.Encoder.load(path)


def convert(day: Path, encoder: daskload.Encoder, args: argparse.Namespace) -> daskload.Dataset:
    """It finds a day done that was converted before.

    `user` is no part of the encoder, which would give all new users' names the same code.
    """
    return daskload.convert(day, args.data / "converted" / day.stem, like=encoder, fields=["user"])


def main(args: argparse.Namespace) -> None:
    days = sorted(args.days or write_demo(args), key=by_date)[-args.last :]
    encoder = saved_encoder(days[0], args)
    recent = daskload.concat([convert(day, encoder, args) for day in days])
    # A model is named after the last day that it has seen.
    models = args.data / "models"
    models.mkdir(exist_ok=True)
    path = models / f"{days[-1].stem}.npz"
    if path.exists():
        print(f"Nothing to do: {path} has seen {days[-1].name}.")
        return
    train, valid = recent.split([0.9, 0.1], groups="user", stable=True)
    print(f"{len(days)} days: {len(train):,} rows to train on, and {len(valid):,} held out")

    model = make_model(train, args.hidden).to(args.device)
    optimizer = LazyAdam(model.parameters(), LEARNING_RATE)
    stateful = {"model": model, "optimizer": optimizer}
    step = 0
    earlier = [each for each in models.glob("*.npz") if by_date(each) < by_date(path)]
    if earlier:
        last = max(earlier, key=by_date)
        step = restore(last, stateful)
        print(f"going on from {last.name}: {precision(model, valid, args.device)}")
    loader = Loader(train, args.batch_size, seed=step, device=args.device)
    for _ in range(args.epochs):
        for batch in loader:
            optimizer.zero_grad()
            (summed_loss(model, batch) / args.batch_size).backward()
            optimizer.step()
    save(path, stateful, step + args.epochs * len(loader))
    print(f"saved {path.name}: {precision(model, valid, args.device)}")


def write_demo(args: argparse.Namespace, n_rows: int = 4000) -> list[Path]:
    """Each tag favours some words, and each day brings some new users."""
    folder = args.data / "demo"
    folder.mkdir(parents=True, exist_ok=True)
    vocabulary = np.random.default_rng(0).integers(args.n_features, size=(args.n_labels, 20))
    paths = [folder / f"day-{day:03d}.parquet" for day in range(1, args.demo_days + 1)]
    for day, path in enumerate(paths, 1):
        if not path.exists():
            rng = np.random.default_rng(day)
            tags = rng.integers(args.n_labels, size=(n_rows, 2))
            words = vocabulary[np.repeat(tags, 6, axis=1), rng.integers(20, size=(n_rows, 12))]
            users = rng.integers(500 + 50 * day, size=n_rows)
            pq.write_table(
                pa.table({"words": list(words), "tags": list(tags), "user": users}), path
            )
    return paths


if __name__ == "__main__":
    try:
        main(arguments())
    except (daskload.DaskloadError, ValueError) as error:
        raise SystemExit(f"Error: {error}") from None
