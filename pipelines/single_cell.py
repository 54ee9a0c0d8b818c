"""From samples of raw counts to an embedding of each cell, in an AnnData store.

It joins the samples, drops poor cells, picks variable genes within each sample, holds out some
donors, and trains an autoencoder that is told the sample. `anndata.read_zarr` opens the result.
It has the raw counts of all genes, with its cells shuffled; `obs.row_id` gives their source order.
"""

import argparse
import tempfile

import torch
from torch import Tensor, nn

import daskload
from daskload import steps
from daskload.torch import Loader, SparseBatch


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", nargs="+", help="10x folders, or AnnData files")
    parser.add_argument("--out", help="a folder to keep the data in, and cells.zarr")
    parser.add_argument("--sample", help="an obs column; by default the file, or one file's donor")
    parser.add_argument("--donor", help="an obs column; by default the sample")
    parser.add_argument("--align", choices=["intersection", "union"], default="intersection")
    parser.add_argument("--min-counts", type=int, default=1, help="of a cell")
    parser.add_argument("--max-mito", type=float, help="the share of MT- genes; by default 0.2")
    parser.add_argument("--genes", nargs="+", help="symbols; by default the most variable")
    parser.add_argument("--n-genes", type=int, default=100)
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    return parser.parse_args()


class Autoencoder(nn.Module):
    """It is told the sample, so the code need not spend itself on that."""

    def __init__(self, n_genes: int, n_samples: int) -> None:
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(n_genes, 16), nn.ReLU())
        self.decoder = nn.Linear(16, n_genes)
        self.sample_effects = nn.Embedding(n_samples + 1, n_genes)  # the first is for none
        nn.init.zeros_(self.sample_effects.weight)  # which stays so for a sample that is held out

    def forward(self, batch: SparseBatch) -> tuple[Tensor, Tensor]:
        """Each cell's code, and the error of rebuilding the cell from it."""
        cells = batch.dense_features() - self.sample_effects(batch.fields["sample"] + 1)
        codes = self.encoder(cells)
        return codes, (self.decoder(codes) - cells).square().mean(1)


def good_cells(args: argparse.Namespace, folder: str) -> daskload.Dataset:
    sample = args.sample or (args.donor if len(args.folders) == 1 else None)
    columns = {"sample": sample, "donor": args.donor}
    counts = daskload.convert(
        args.folders,
        f"{folder}/counts",
        align=args.align,
        fields={name: {"category": column} for name, column in columns.items() if column},
        file_field=None if sample else "sample",
    )
    mito = [name for name in counts.feature_names or [] if name.upper().startswith("MT-")]
    quality = [steps.RowSums("total_counts")]
    limits = [("total_counts", ">=", args.min_counts)]
    if mito:
        quality.append(steps.RowSums("mito_share", mito, share=True))
        limits.append(("mito_share", "<=", 0.2 if args.max_mito is None else args.max_mito))
    elif args.max_mito is None:
        print("No gene's name starts with MT-, so cells are chosen by their counts alone.")
    else:
        raise SystemExit("Error: no gene's name starts with MT-. Leave out --max-mito.")
    cells = daskload.transform(counts, f"{folder}/cells", quality)
    good = cells.where(limits)
    print(f"{len(good):,} of {len(cells):,} cells are kept, with {cells.n_features:,} genes")
    return good


def train(model: Autoencoder, cells: Loader, held_out: Loader, epochs: int) -> None:
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    for epoch in range(epochs):
        losses = []
        for batch in cells:
            loss = model(batch)[1].mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.detach())
        with torch.no_grad():
            unseen = torch.cat([model(batch)[1] for batch in held_out]).mean()
        print(
            f"epoch {epoch + 1:>2}  error {torch.stack(losses).mean():.3f}  held out {unseen:.3f}"
        )


def main(args: argparse.Namespace, folder: str) -> None:
    cells, donor = good_cells(args, folder), "donor" if args.donor else "sample"
    has_donors = len(cells.fields[donor].categories or []) > 1  # else any cells are held out
    seen, unseen = cells.split([0.8, 0.2], groups=donor if has_donors else None)
    genes = steps.SelectFeatures(args.genes) if args.genes else None
    recipe = [steps.Normalize(total=1e4), steps.Log1p()]
    fitted = steps.fit(seen, [*recipe, genes or steps.HighlyVariable(args.n_genes, by="sample")])

    torch.manual_seed(0)
    batches = Loader(seen, 128, steps=fitted, device=args.device)
    n_samples = len(cells.fields["sample"].categories or [])
    model = Autoencoder(batches.n_features, n_samples).to(args.device)
    held_out = Loader(unseen, 1024, steps=fitted, device=args.device)
    train(model, batches, held_out, args.epochs)

    results = f"{folder}/embeddings"
    with daskload.ResultWriter(results, cells, overwrite=True) as out, torch.no_grad():
        for batch in Loader(cells, 1024, steps=fitted, device=args.device):
            codes, errors = model(batch)
            out.add(batch, X_autoencoder=codes, error=errors)
    cells = daskload.add_fields(cells, results, overwrite=True)
    if args.out:
        daskload.export(cells, f"{folder}/cells.zarr", "zarr", overwrite=True)
        print(f"Wrote {folder}/cells.zarr")


if __name__ == "__main__":
    args = arguments()
    with tempfile.TemporaryDirectory() as temporary:
        try:
            main(args, args.out or temporary)
        except (daskload.DaskloadError, ValueError) as error:
            raise SystemExit(f"Error: {error}") from None
