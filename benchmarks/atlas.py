"""An atlas's preprocessing and export, beside scanpy; and scVI's batches, beside its own loader.

Cells have about 1,650 counts among 30,000 genes, and come from ten studies. The peers get a tenth
of them, which fits in memory. Imports are not timed, and neither is scanpy's reading of its file.
"""

import shutil
import sys
import time
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import harness
from benchmarks.contestant import enter

_CELLS, _GENES, _MOLECULES = 1_000_000, 30_000, 2_660
_STUDIES, _TYPES, _BLOCK = 10, 20, 500
_CHOSEN, _COMPONENTS = 2_000, 50


def _block(rng: np.random.Generator, profiles: Any, n_cells: int) -> Any:
    """Draws each cell's molecules from its type's genes."""
    from scipy.sparse import csr_array

    places = rng.integers(profiles.shape[1], size=(n_cells, _MOLECULES))
    genes = profiles[rng.integers(_TYPES, size=(n_cells, 1)), places]
    offsets = np.arange(n_cells + 1, dtype=np.int32) * _MOLECULES
    ones = np.ones(genes.size, np.float32)
    counts = csr_array((ones, np.sort(genes).ravel(), offsets), shape=(n_cells, _GENES))
    counts.sum_duplicates()
    return counts


def _studies(folder: Path, n_cells: int) -> list[Path]:
    """Converts each study by itself, unless an earlier run has."""
    from scipy.sparse import vstack

    import daskload

    rng = np.random.default_rng(0)
    weights = rng.lognormal(0, 2, _GENES) * np.where(rng.random((_TYPES, _GENES)) < 0.03, 6, 1)
    profiles = np.array([rng.choice(_GENES, 2**18, p=w / w.sum()) for w in weights], np.int32)
    names = [f"gene-{number}" for number in range(_GENES)]
    paths = [folder / f"atlas-{n_cells}/study-{number}" for number in range(_STUDIES)]
    for number, path in enumerate(paths):
        if not path.exists():
            rng, n_own = np.random.default_rng(number), n_cells // _STUDIES
            sizes = [min(_BLOCK, n_own - first) for first in range(0, n_own, _BLOCK)]
            counts = vstack([_block(rng, profiles, size) for size in sizes])
            study = daskload.convert(counts, path, feature_names=names)
            daskload.add_fields(study, {"study": [f"study-{number}"] * n_own})
    return paths


def _atlas(folder: str | Path) -> Any:
    import daskload

    return daskload.open_dataset(f"{folder}/study-*")


def _choice() -> Any:
    from daskload import steps

    return steps.HighlyVariable(_CHOSEN, by="study", flavor="seurat_v3")


def _answer(is_chosen: Any, shares: Any, components: Any) -> list[Any]:
    """Depends on the genes, and on the components that stand out from the noise."""
    first = float(np.abs(components[:, 0]).mean())
    return [int(np.flatnonzero(is_chosen).sum()), f"{shares[:_TYPES].sum():.3g}", f"{first:.3g}"]


def preprocess(folder: str) -> dict[str, Any]:
    """Fits the steps, and works out every cell's components, as scanpy does."""
    import skmisc.loess  # noqa: F401

    import daskload
    import daskload.jobs.stats
    from daskload import steps

    started = time.perf_counter()
    atlas = _atlas(folder)
    recipe = [steps.Normalize(total=1e4), steps.Log1p(), _choice(), steps.PCA(_COMPONENTS)]
    *_, genes, pca = fitted = steps.fit(atlas, recipe)
    assert isinstance(pca, steps.PCA)
    fit_seconds = time.perf_counter() - started
    components = np.empty((len(atlas), _COMPONENTS), np.float32)
    for batch in daskload.batches(atlas, 1024, steps=fitted, shuffle="stored"):
        components[batch.row_ids] = batch.fields["pca"]
    seconds = time.perf_counter() - started
    answer = _answer(genes.state, pca.explained_variance_ratio, components)
    return {"seconds": seconds, "fit_seconds": fit_seconds, "answer": answer}


def with_scanpy(file: str, solver: str) -> dict[str, Any]:
    import scanpy

    cells = scanpy.read_h5ad(file)
    started = time.perf_counter()
    scanpy.pp.highly_variable_genes(
        cells, n_top_genes=_CHOSEN, batch_key="study", flavor="seurat_v3"
    )
    scanpy.pp.normalize_total(cells, target_sum=1e4)
    scanpy.pp.log1p(cells)
    scanpy.pp.pca(cells, _COMPONENTS, svd_solver=solver)
    seconds = time.perf_counter() - started
    shares = cells.uns["pca"]["variance_ratio"]
    return {
        "seconds": seconds,
        "answer": _answer(cells.var["highly_variable"], shares, cells.obsm["X_pca"]),
    }


def export(folder: str, file: str) -> dict[str, Any]:
    import h5py

    import daskload

    atlas = _atlas(folder)
    daskload.export(atlas, file, "h5ad", overwrite=True)
    with h5py.File(file) as root:
        first, stop = root["X/indptr"][-2:]
        last = atlas.take([len(atlas) - 1])[0]
        harness.require_equal("export", root["X/data"][first:stop].tolist(), last.data.tolist())
        return {"counts_a_cell": stop / len(atlas)}


def _epoch(loader: Any) -> dict[str, Any]:
    next(iter(loader))
    started = time.perf_counter()
    totals = np.sum([(len(batch["X"]), float(batch["X"].sum())) for batch in loader], axis=0)
    return {"rows_a_second": totals[0] / (time.perf_counter() - started), "answer": list(totals)}


def datamodule(folder: str, genes: str = "") -> dict[str, Any]:
    import daskload
    from daskload.torch.scvi import DataModule

    fitted = daskload.open_dataset(genes).steps if genes else None
    cells = _atlas(folder) if genes else folder
    return _epoch(DataModule(cells, "study", valid=0, steps=fitted).train_dataloader())


def scvi_loader(file: str) -> dict[str, Any]:
    import anndata
    import scvi

    cells = anndata.read_h5ad(file, backed="r")
    scvi.model.SCVI.setup_anndata(cells, batch_key="study")
    splitter = scvi.dataloaders.DataSplitter(
        scvi.model.SCVI(cells).adata_manager, 1.0, batch_size=128
    )
    splitter.setup()
    return _epoch(splitter.train_dataloader())


def main() -> None:
    import daskload

    with harness.arguments(__doc__, rounds=3) as args:
        python = harness.python_of("interop", args)
        n_cells = int(_CELLS * args.scale)
        small = _studies(args.folder, n_cells // 10)[0].parent
        chosen = daskload.transform(_atlas(small), small / "chosen", [_choice()])
        files = [small / "all.h5ad", small / "chosen.h5ad"]
        for dataset, file in zip((_atlas(small), chosen), files, strict=True):
            daskload.export(dataset, file, "h5ad", overwrite=True)
        harness.warm(files)

        def compare(title: str, field: str, style: str, calls: dict[str, tuple[Any, ...]]) -> None:
            answers = []

            def timed(call: tuple[Any, ...], checks: bool) -> harness.Run:
                run = harness.run("atlas", *call, python=python)
                answers.append(run["answer"])
                harness.require_equal(str(call), answers[-1], answers[0])
                return run

            names = harness.chosen(list(calls), args)
            results = harness.in_turn(
                {name: partial(timed, calls[name]) for name in names}, args.rounds
            )
            if names:
                harness.print_table(title, results, field, style)

        calls: dict[str, tuple[Any, ...]] = {"daskload": ("preprocess", small)}
        calls["scanpy"] = "with_scanpy", files[0], "arpack"
        calls["scanpy, from the covariance"] = "with_scanpy", files[0], "covariance_eigh"
        compare(f"Preprocessing {n_cells // 10:,} cells", "seconds", ".1f", calls)
        calls = {"DataModule": ("datamodule", chosen.url)}
        calls["DataModule, choosing genes as it reads"] = "datamodule", small, chosen.url
        calls["scvi-tools, backed"] = "scvi_loader", files[1]
        compare(f"Batches of 128 cells and {_CHOSEN:,} genes", "rows_a_second", ",.0f", calls)

        if harness.chosen(["whole"], args):
            whole = _studies(args.folder, n_cells)[0].parent
            for call in ("preprocess", whole), ("export", whole, whole / "out/all.h5ad"):
                run = harness.run("atlas", *call, python=python)
                print(f"{n_cells:,} cells, {call[0]}:", run)
            shutil.rmtree(whole / "out")


if __name__ == "__main__":
    if sys.argv[1:2] and not sys.argv[1].startswith("-"):
        functions = preprocess, with_scanpy, export, datamodule, scvi_loader
        enter({function.__name__: function for function in functions})
    else:
        main()
