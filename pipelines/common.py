"""What the training scripts share: their arguments, the demo data, the model and its scores."""

import argparse
import json
import tempfile
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import scipy.io
import scipy.sparse
import torch
from torch import Tensor, nn

import daskload
from daskload.torch import Loader, SparseBatch, SparseLinear, sparse_bce_with_logits

TOP_K = (1, 3, 5)
LEARNING_RATE = 3e-3


def argument_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    files = {"nargs": "+", "metavar": ("FEATURES", "LABELS")}
    parser.add_argument("--train", help="features, then labels unless it holds them", **files)  # type: ignore[arg-type]
    parser.add_argument("--dataset", help="instead of --train: what convert wrote, or a glob")
    parser.add_argument("--test", help="the same; by default a tenth of the training rows", **files)  # type: ignore[arg-type]
    parser.add_argument("--feature-base", type=int, help="0 or 1, if not as the format has it")
    parser.add_argument("--data", type=Path, help="keep the converted datasets in this folder")
    parser.add_argument("--epochs", type=int, default=12)
    parser.add_argument("--batch-size", type=int, default=128)
    parser.add_argument("--hidden", type=int, default=256)
    parser.add_argument("--learning-rate", type=float, default=LEARNING_RATE)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    return parser


@contextmanager
def datasets(args: argparse.Namespace) -> Iterator[tuple[daskload.Dataset, daskload.Dataset]]:
    """Convert the user's files, or the demo's, into a training and a test set."""
    with tempfile.TemporaryDirectory() as temporary:
        folder = args.data or Path(temporary)
        try:
            if args.dataset:
                train = daskload.open_dataset(args.dataset)
            else:
                train = _convert(args.train or write_demo(folder), folder / "train", args)
            if train.steps:
                raise SystemExit("Error: --dataset takes raw rows. Pass what transform was given.")
            if train.n_labels is None:
                raise SystemExit("Error: training needs labels. Pass --train FEATURES LABELS.")
            if args.test:
                test = _convert(args.test, folder / "test-like-train", args, like=train)
                _require_labels(test, args.test[-1])
            else:
                train, test = train.split([0.9, 0.1])
        except (daskload.DaskloadError, ValueError) as error:
            raise SystemExit(f"Error: {error}") from None
        yield train, test


def _convert(
    files: list[str], dest: Path, args: argparse.Namespace, like: daskload.Dataset | None = None
) -> daskload.Dataset:
    labels = files[1:] or None
    return daskload.convert(
        files[0], dest, like=like, labels=labels, feature_base=args.feature_base
    )


def _require_labels(test: daskload.Dataset, file: str) -> None:
    batches = daskload.batches(test, 1024, world_size=1)
    if test.n_labels is None or not any(labels.nnz for _, labels in batches):
        raise SystemExit(
            f"Error: scoring needs labels that the training set has, and {file} has none. "
            "Pass --test FEATURES LABELS."
        )


def write_demo(folder: Path, n_rows: int = 10_000) -> list[str]:
    """A learnable problem: labels favour some words, and a row mixes its labels' with noise."""
    paths = [folder / "demo_features.mtx", folder / "demo_labels.mtx"]
    if not paths[1].exists():
        rng, n_features, n_labels = np.random.default_rng(0), 2000, 100
        vocabulary = rng.integers(n_features, size=(n_labels, 20))
        labels = rng.integers(n_labels, size=(n_rows, 3))
        telling = vocabulary[np.repeat(labels, 4, axis=1), rng.integers(20, size=(n_rows, 12))]
        words = np.hstack([telling, rng.integers(n_features, size=(n_rows, 20))])
        folder.mkdir(parents=True, exist_ok=True)
        for path, columns, width in zip(
            paths, (words, labels), (n_features, n_labels), strict=True
        ):
            cells = np.repeat(np.arange(n_rows), columns.shape[1]), columns.ravel()
            matrix = scipy.sparse.coo_array((np.ones(columns.size), cells), shape=(n_rows, width))
            scipy.io.mmwrite(path, matrix)
    return [str(path) for path in paths]


def make_model(dataset: daskload.Dataset, hidden: int) -> nn.Module:
    """A step updates only the features that its batch holds."""
    assert dataset.n_labels is not None
    layers = OrderedDict[str, nn.Module](
        first=SparseLinear(dataset.n_features, hidden, sparse=True),
        relu=nn.ReLU(),
        dropout=nn.Dropout(0.5),
        last=nn.Linear(hidden, dataset.n_labels),
    )
    return nn.Sequential(layers)


def upgrade(model_state: dict[str, Any], optimizer_state: dict[str, Any], prefix: str = "") -> None:
    """Version 0.1 numbered the layers, and its first was an `nn.Linear`: the transpose."""
    if f"{prefix}0.weight" in model_state:
        for old, new in ("0", "first"), ("3", "last"):
            for name in "weight", "bias":
                model_state[f"{prefix}{new}.{name}"] = model_state.pop(f"{prefix}{old}.{name}")
        model_state[f"{prefix}first.weight"] = model_state[f"{prefix}first.weight"].T
        for name in "exp_avg", "exp_avg_sq":
            optimizer_state["state"][0][name] = optimizer_state["state"][0][name].T.contiguous()


def seed_step(seed: int, step: int, rank: int) -> None:
    """Dropout then follows from the step, so a resume on any ranks needs no saved random state."""
    torch.manual_seed(int(np.random.SeedSequence([seed, step, rank]).generate_state(1)[0]))


def set_learning_rate(optimizer: torch.optim.Optimizer, learning_rate: float | None) -> None:
    """A checkpoint brings its own rate, which holds unless --learning-rate was passed."""
    if learning_rate is not None:
        for group in optimizer.param_groups:
            group["lr"] = learning_rate


def summed_loss(model: nn.Module, batch: SparseBatch) -> Tensor:
    """Summed, not averaged, so that an empty batch after a resume gives 0 and not NaN."""
    return sparse_bce_with_logits(model(batch), batch, reduction="sum")


@torch.no_grad()
def precision(model: nn.Module, test: daskload.Dataset, device: str | torch.device) -> str:
    model.eval()
    hits = torch.zeros(max(TOP_K), device=device)
    for batch in Loader(test, 1024, device=device, world_size=1):
        logits = model(batch)
        best = logits.topk(min(max(TOP_K), logits.shape[1])).indices
        hits[: best.shape[1]] += (batch.dense_labels(best) > 0).sum(dim=0)
    model.train()
    return "  ".join(f"P@{k} {100 * hits[:k].sum() / (k * len(test)):.1f}" for k in TOP_K)


def save(path: Path, stateful: dict[str, Any], step: int) -> None:
    """Arrays and JSON in an .npz: unlike torch.save's pickle, loading it can run no code."""
    arrays: dict[str, Any] = {}

    def set_aside(tensor: torch.Tensor) -> dict[str, str]:
        name = str(len(arrays))
        arrays[name] = tensor.cpu().numpy()
        return {"tensor": name}

    states = {"step": step} | {name: part.state_dict() for name, part in stateful.items()}
    text, temporary = json.dumps(states, default=set_aside), path.with_suffix(".tmp")
    with temporary.open("wb") as file:
        np.savez(file, states=text, **arrays)
    temporary.replace(path)


def restore(path: Path, stateful: dict[str, Any]) -> int:
    with np.load(path) as saved:

        def revive(fields: dict[str, Any]) -> Any:
            if set(fields) == {"tensor"}:
                return torch.from_numpy(saved[fields["tensor"]])
            # JSON made text of the numbers by which an optimizer knows its parameters.
            return {int(key) if key.isdigit() else key: value for key, value in fields.items()}

        states = json.loads(saved["states"].item(), object_hook=revive)
    upgrade(states["model"], states["optimizer"])
    for name, part in stateful.items():
        part.load_state_dict(states[name])
    return int(states["step"])
