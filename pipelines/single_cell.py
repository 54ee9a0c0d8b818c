"""Normalise counts, cut them to chosen genes, and train an autoencoder that knows each donor."""

import argparse
import tempfile

import numpy as np
import torch
from torch import Tensor, nn

import daskload
from daskload import steps
from daskload.torch import Loader


class Autoencoder(nn.Module):
    """The decoder is told the donor, so the code need not spend itself on that."""

    def __init__(self, n_genes: int, n_donors: int) -> None:
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(n_genes, 16), nn.ReLU())
        self.decoder = nn.Linear(16, n_genes)
        self.donor_effects = nn.Embedding(n_donors + 1, n_genes)  # the first is for none
        nn.init.zeros_(self.donor_effects.weight)

    def forward(self, cells: Tensor, donors: Tensor) -> Tensor:
        effects = self.donor_effects(donors + 1)
        return self.decoder(self.encoder(cells - effects)) + effects  # type: ignore[no-any-return]


def prepare(args: argparse.Namespace, folder: str) -> daskload.Dataset:
    counts = daskload.convert(
        args.folders,
        f"{folder}/counts",
        fields={"donor": {"category": args.donor}} if args.donor else None,
        file_field=None if args.donor else "donor",
    )
    recipe = [steps.DropRows(min_features=1), steps.Normalize(total=1e4), steps.Log1p()]
    cells = daskload.transform(counts, f"{folder}/normalised", recipe)
    genes = args.genes or np.argsort(-daskload.stats(cells).feature_variances)[: args.n_genes]
    return daskload.transform(cells, f"{folder}/chosen", [steps.SelectFeatures(genes)])


def train(cells: daskload.Dataset, epochs: int, device: str) -> None:
    donors = cells.fields["donor"].categories or []
    print(f"{len(cells):,} cells; genes: {', '.join((cells.feature_names or [])[:5])}, ...")
    print(f"{len(donors):,} donor(s): {', '.join(donors[:5])}")
    torch.manual_seed(0)
    model = Autoencoder(cells.n_features, len(donors)).to(device)
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    loader = Loader(cells, 128, device=device)
    for epoch in range(epochs):
        total = torch.zeros((), device=device)
        for batch in loader:
            dense = batch.dense_features()
            loss = nn.functional.mse_loss(model(dense, batch.fields["donor"]), dense)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            total += loss.detach() * len(batch)
        print(f"epoch {epoch + 1:>2}  error {total.item() / len(cells):.3f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", nargs="+", help="10x folders, or AnnData files")
    parser.add_argument("--donor", help="an obs column; by default each folder or file is a donor")
    parser.add_argument("--genes", nargs="+", help="symbols; by default the most variable")
    parser.add_argument("--n-genes", type=int, default=100)
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        try:
            cells = prepare(args, folder)
        except (daskload.DaskloadError, ValueError) as error:
            raise SystemExit(f"Error: {error}") from None
        train(cells, args.epochs, args.device)


if __name__ == "__main__":
    main()
