"""Normalise 10x counts, cut them to chosen genes, and train an autoencoder on dense batches."""

import argparse
import tempfile

import numpy as np
import torch
from torch import nn

import daskload
from daskload import steps
from daskload.torch import Loader


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", nargs="+", help="10x folders")
    parser.add_argument("--genes", nargs="+", help="symbols; by default the most variable")
    parser.add_argument("--n-genes", type=int, default=100)
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        try:
            counts = daskload.convert(args.folders, f"{folder}/counts", format="10x")
            recipe = [steps.DropRows(min_features=1), steps.Normalize(total=1e4), steps.Log1p()]
            cells = daskload.transform(counts, f"{folder}/normalised", recipe)
            genes = (
                args.genes or np.argsort(-daskload.stats(cells).feature_variances)[: args.n_genes]
            )
            cells = daskload.transform(cells, f"{folder}/chosen", [steps.SelectFeatures(genes)])
        except daskload.DaskloadError as error:
            raise SystemExit(f"Error: {error}") from None
        print(f"{len(cells):,} cells; genes: {', '.join((cells.feature_names or [])[:5])}, ...")

        torch.manual_seed(0)
        model = nn.Sequential(
            nn.Linear(cells.n_features, 16), nn.ReLU(), nn.Linear(16, cells.n_features)
        )
        optimizer = torch.optim.Adam(model.to(args.device).parameters(), 1e-2)
        loader = Loader(cells, 128, device=args.device)
        for epoch in range(args.epochs):
            total = torch.zeros((), device=args.device)
            for batch in loader:
                dense = batch.dense_features()
                loss = nn.functional.mse_loss(model(dense), dense)
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
                total += loss.detach() * len(batch)
            print(f"epoch {epoch + 1:>2}  error {total.item() / len(cells):.3f}")


if __name__ == "__main__":
    main()
