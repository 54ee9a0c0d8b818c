"""Predict clicks from a Parquet table where it lies, and score the last day by its AUC.

The table is partitioned by `day`, and has a column `click` of 0 and 1. Its strings are hashed, so
there is no vocabulary to fit, and nothing is copied. With no table, it makes one up.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from scipy.stats import rankdata
from torch import Tensor, nn

import daskload
from daskload.torch import Loader, SparseBatch, SparseLinear


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", nargs="?", help="a folder or URL")
    parser.add_argument("--strings", nargs="+", default=["user", "site", "ad"], help="to hash")
    parser.add_argument("--numbers", nargs="+", default=["position", "visits"])
    parser.add_argument("--n-columns", type=int, default=2**20, help="the hash's width")
    parser.add_argument("--epochs", type=int, default=1)
    parser.add_argument("--batch-size", type=int, default=512)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    return parser.parse_args()


class Clicks(nn.Module):
    """Logistic regression on the strings, beside a small network on the numbers."""

    def __init__(self, n_columns: int, n_numbers: int) -> None:
        super().__init__()
        self.strings = SparseLinear(n_columns, 1, bias=False, sparse=True)
        self.numbers = nn.Sequential(nn.Linear(n_numbers, 32), nn.ReLU(), nn.Linear(32, 1))

    def forward(self, batch: SparseBatch) -> Tensor:
        numbers = batch.fields["numbers"].float().asinh()  # counts have long tails
        logits: Tensor = self.strings(batch) + self.numbers(numbers)
        return logits[:, 0]


@torch.no_grad()
def auc(model: Clicks, valid: daskload.Dataset, device: str) -> float:
    """The chance that a row with a click scores above one without."""
    loader = Loader(valid, 8192, device=device)
    pairs = [(model(batch).cpu(), batch.dense_labels().cpu()) for batch in loader]
    scores, clicks = (torch.cat(each).numpy().ravel() for each in zip(*pairs, strict=True))
    ranks = rankdata(scores)[clicks > 0]
    return float((ranks.mean() - (len(ranks) + 1) / 2) / (len(scores) - len(ranks)))


def main(table: str | Path, args: argparse.Namespace) -> None:
    rows = daskload.open_parquet(
        table,
        columns={"hash": args.strings, "n_columns": args.n_columns},
        label_columns="click",
        n_labels=1,
        fields={"day": "day", "numbers": {"dense": args.numbers, "fill": 0}},
    )
    # A partition key is known from the files' names, so these open no file.
    last = max(rows.fields["day"].categories or [rows.table("day")["day"].to_numpy().max()])
    train, valid = rows.where([("day", "<", last)]), rows.where([("day", "==", last)])
    if not len(train):
        raise SystemExit(
            f"Error: {table} has only the day {last}, and training needs an earlier one."
        )
    print(f"{len(train):,} rows to train on, and {len(valid):,} of the day {last} to score")

    model = Clicks(rows.n_features, len(args.numbers)).to(args.device)
    optimizer = torch.optim.Adagrad(model.parameters(), 0.1)
    loader = Loader(train, args.batch_size, fields=["numbers"], device=args.device)
    for epoch in range(args.epochs):
        for batch in loader:
            optimizer.zero_grad()
            clicks = batch.dense_labels()[:, 0]
            nn.functional.binary_cross_entropy_with_logits(model(batch), clicks).backward()
            optimizer.step()
        print(f"epoch {epoch + 1}: AUC {auc(model, valid, args.device):.3f}")


def write_demo(folder: Path, n_rows: int = 200_000) -> Path:
    """Each user, site and advertisement shifts the odds, and so does the place on the page."""
    rng = np.random.default_rng(0)
    position = rng.integers(1, 9, n_rows)
    odds, columns = -np.log(position), {}
    for name, n_values in {"user": 5000, "site": 200, "ad": 1000}.items():
        ids = (n_values * rng.random(n_rows) ** 2).astype(int)
        odds += rng.normal(0, 0.8, n_values)[ids]
        columns[name] = pa.array(np.char.mod(f"{name}-%x", ids))
    columns["visits"] = pa.array(rng.geometric(0.1, n_rows), mask=rng.random(n_rows) < 0.2)
    columns |= {"position": position, "click": (rng.logistic(size=n_rows) < odds).astype("int8")}
    columns["day"] = np.char.mod("2026-01-%02d", rng.integers(1, 8, n_rows))
    pq.write_to_dataset(pa.table(columns), folder, ["day"])
    return folder


if __name__ == "__main__":
    args = arguments()
    torch.sparse.check_sparse_tensor_invariants.disable()  # or Adagrad asks whether to check
    with tempfile.TemporaryDirectory() as temporary:
        try:
            main(args.table or write_demo(Path(temporary)), args)
        except (daskload.DaskloadError, ValueError) as error:
            raise SystemExit(f"Error: {error}") from None
