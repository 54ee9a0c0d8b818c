"""From studies that disagree to a classifier of cell types, and `.h5ad` files that scanpy plots.

It joins the studies by gene, drops poor cells, holds out donors within each study, and fits the
choice of genes and the principal components on the rest. If the studies have cell types, it trains
a classifier on the components, and predicts the types of a new study.

A study is a file or a 10x folder, followed by any of counts=, donor= and type=:

    single_cell.py a.h5ad,counts=raw/X,donor=donor_id,type=cell_type b.h5ad,type=celltype \
        --new c.h5ad,counts=layers/counts --out atlas
"""

import argparse
from typing import NamedTuple

import torch
from torch import nn

import daskload
from daskload import steps
from daskload.torch import Loader, sparse_bce_with_logits


class Study(NamedTuple):
    path: str
    counts: str | None = None  # the matrix, if it is not X
    donor: str | None = None  # a column of obs. Without it, the study is one donor.
    type: str | None = None  # a column of obs


def study(text: str) -> Study:
    path, *settings = text.split(",")
    return Study(path, **dict(setting.split("=", 1) for setting in settings))


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("studies", nargs="+", type=study)
    parser.add_argument("--new", type=study, help="a study whose cell types are to be predicted")
    parser.add_argument("--out", required=True, help="a folder for the data and the results")
    parser.add_argument("--overwrite", action="store_true", help="replace other studies in --out")
    parser.add_argument("--min-genes", type=int, default=10, help="that a cell must have")
    parser.add_argument("--max-mito", type=float, help="the share of MT- genes; by default 0.2")
    parser.add_argument("--n-genes", type=int, default=2000)
    parser.add_argument("--components", type=int, default=50)
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    return parser.parse_args()


def converted(
    study: Study, name: str, args: argparse.Namespace, like: daskload.Dataset | None = None
) -> daskload.Dataset:
    return daskload.convert(
        study.path,
        f"{args.out}/{name}",
        like=like,
        columns=study.counts,
        label_columns=study.type,
        fields={"donor": {"category": study.donor}} if study.donor else None,
        file_field="study",
        overwrite=args.overwrite,
    )


def good_cells(counts: daskload.Dataset, dest: str, args: argparse.Namespace) -> daskload.Dataset:
    quality = [steps.RowSums("total_counts"), steps.RowSums("n_genes", nonzero=True)]
    limits = [("n_genes", ">=", args.min_genes)]
    mitochondrial = [name for name in counts.feature_names or [] if name.upper().startswith("MT-")]
    if mitochondrial:
        quality.append(steps.RowSums("mito_share", mitochondrial, share=True))
        limits.append(("mito_share", "<=", 0.2 if args.max_mito is None else args.max_mito))
    elif args.max_mito is None:
        print("No gene that all studies have starts with MT-, so cells are chosen by genes alone.")
    else:
        raise SystemExit("No gene that all studies have starts with MT-. Leave out --max-mito.")
    good = daskload.transform(counts, dest, quality, overwrite=True).where(limits)
    print(f"{len(good):,} of {len(counts):,} cells are kept, with {good.n_features:,} genes")
    return good


def training_and_held_out(cells: daskload.Dataset) -> list[daskload.Dataset]:
    if "donor" in cells.fields:
        return cells.split([0.8, 0.2], groups=["study", "donor"], stratify="study")
    has_several = len(cells.fields["study"].categories or []) > 1
    return cells.split([0.8, 0.2], groups="study" if has_several else None)


def trained(train: Loader, held_out: Loader, args: argparse.Namespace) -> nn.Module:
    torch.manual_seed(0)
    model = nn.Linear(args.components, train.n_labels or 0).to(args.device)
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    for epoch in range(args.epochs):
        for batch in train:
            loss = sparse_bce_with_logits(model(batch.fields["pca"]), batch)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        n_right = 0.0
        for batch in held_out:
            best = model(batch.fields["pca"]).argmax(1, keepdim=True)
            n_right += float(batch.dense_labels().gather(1, best).sum())
        print(f"epoch {epoch + 1:>2}  held-out accuracy {n_right / len(held_out.dataset):.3f}")
    return model


def write(loader: Loader, model: nn.Module | None, types: list[str], stem: str) -> None:
    """Stores each cell's components and predicted type, and exports the cells with them."""
    cells = loader.dataset
    assert isinstance(cells, daskload.Dataset)
    with daskload.ResultWriter(f"{stem}-results", cells, overwrite=True) as out, torch.no_grad():
        for batch in loader:
            components = batch.fields["pca"]
            best = model(components).argmax(1).tolist() if model else None
            predicted = {"predicted_type": [types[label] for label in best]} if best else {}
            out.add(batch, X_pca=components, **predicted)
    cells = daskload.add_fields(cells, f"{stem}-results", overwrite=True)
    print("Wrote", *daskload.export(cells, f"{stem}.h5ad", "h5ad", overwrite=True))


def main(args: argparse.Namespace) -> None:
    studies = [converted(each, f"study-{n}", args) for n, each in enumerate(args.studies)]
    atlas = daskload.concat(studies, align="intersection", keep_fields=True)
    cells = good_cells(atlas, f"{args.out}/cells", args)
    train, held_out = training_and_held_out(cells)
    recipe = [
        steps.Normalize(total=1e4),
        steps.Log1p(),
        steps.HighlyVariable(args.n_genes, by="study", flavor="seurat_v3"),
        steps.PCA(args.components),
    ]
    fitted = steps.fit(train, recipe)

    def loader(cells: daskload.Dataset) -> Loader:
        return Loader(cells, 256, fields="pca", steps=fitted, device=args.device)

    types = cells.label_names or []
    model = trained(loader(train), loader(held_out), args) if types else None
    write(loader(cells), model, types, f"{args.out}/atlas")
    if args.new:
        counts = converted(args.new, "new-counts", args, like=atlas)
        write(loader(good_cells(counts, f"{args.out}/new", args)), model, types, f"{args.out}/new")


if __name__ == "__main__":
    try:
        main(arguments())
    except (daskload.DaskloadError, ValueError) as error:
        raise SystemExit(f"Error: {error}") from None
