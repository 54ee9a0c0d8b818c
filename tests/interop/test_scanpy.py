import anndata
import numpy as np
import pandas as pd
import pytest
import scanpy
import scipy.sparse as sp
from helpers import ROOT, python, variable_cells
from sklearn.decomposition import PCA

import daskload
from daskload import steps


def assert_same_genes(counts, samples, n, by, folder):
    cells = anndata.AnnData(sp.csr_matrix(counts, copy=True))
    cells.obs["sample"] = pd.Categorical(samples)
    scanpy.pp.normalize_total(cells, target_sum=1e4)
    scanpy.pp.log1p(cells)
    scanpy.pp.highly_variable_genes(cells, n_top_genes=n, batch_key=by)
    dataset = daskload.convert(counts, folder, row_group_bytes=50_000)
    dataset = daskload.add_fields(dataset, {"sample": samples})
    recipe = [steps.Normalize(total=1e4), steps.Log1p(), steps.HighlyVariable(n, by)]
    ours = np.flatnonzero(steps.fit(dataset, recipe)[-1].state)
    assert ours.tolist() == np.flatnonzero(cells.var["highly_variable"]).tolist()


@pytest.mark.parametrize("by", [None, "sample"])
@pytest.mark.parametrize("n", [12, 150, 390, 1000])
@pytest.mark.parametrize("seed", range(4))
def test_highly_variable_picks_scanpys_genes(tmp_path, seed, n, by):
    assert_same_genes(*variable_cells(seed), n, by, tmp_path)


@pytest.mark.parametrize("by", [None, "sample"])
@pytest.mark.parametrize("n", [20, 100])
def test_the_same_on_real_cells(real_data, tmp_path, n, by):
    counts = scanpy.read_10x_mtx(real_data / "tenx/scanpy_v3_chr21").X.tocsr()
    assert_same_genes(counts, np.resize(["x", "y", "z"], counts.shape[0]), n, by, tmp_path)


REAL_FILES = [
    "tenx/scanpy_v3_chr21",
    "tenx/seurat_v2",
    "scvi-tools/brainlarge_dataset_test.h5ad",
    "scvi-tools/exp_activation_totalvi_adata.h5ad",
    "scvi-tools/pbmc_5k_protein_v3.h5ad",
    "scvi-tools/pbmc_10k_protein_v3.h5ad",
    "scvi-tools/pre_logits_fix_scanvi_adata.h5ad",
    "scvi-tools/TM_droplet_mat.h5ad",
]


@pytest.fixture(params=REAL_FILES)
def real(request, real_data, tmp_path):
    """The same cells for scanpy and for daskload, dealt into two samples."""
    path = real_data / request.param
    if not path.exists():
        pytest.skip(f"needs {request.param} among the real data sets")
    cells = scanpy.read_10x_mtx(path) if path.is_dir() else anndata.read_h5ad(path)
    cells.X = sp.csr_matrix(cells.X, dtype="float32")
    cells.obs["sample"] = pd.Categorical(np.resize(["x", "y"], cells.n_obs))
    dataset = daskload.convert(path, tmp_path / "cells", fields=True, row_group_bytes=50_000)
    return cells, daskload.add_fields(dataset, {"sample": list(cells.obs["sample"])})


def test_quality_figures_are_scanpys(real, tmp_path):
    cells, dataset = real
    cells.var["mt"] = cells.var_names.str.startswith("MT-") | (np.arange(cells.n_vars) == 3)
    scanpy.pp.calculate_qc_metrics(cells, qc_vars=["mt"], percent_top=None, inplace=True)
    recipe = [
        steps.RowSums("total_counts"),
        steps.RowSums("n_genes_by_counts", nonzero=True),
        steps.RowSums("share", np.flatnonzero(cells.var["mt"]), share=True),
    ]
    ours = daskload.transform(dataset, tmp_path / "measured", recipe).table()
    for name in "total_counts", "n_genes_by_counts":
        np.testing.assert_array_equal(ours[name], cells.obs[name])
    np.testing.assert_allclose(ours["share"], cells.obs["pct_counts_mt"].fillna(0) / 100, 1e-6)


@pytest.mark.parametrize("by", [None, "sample"])
@pytest.mark.parametrize("share", [0.05, 0.12, 0.3])
def test_genes_are_scanpys_and_components_are_scikit_learns(real, by, share):
    cells, dataset = real
    n_genes = max(int(share * cells.n_vars), 3)
    n = min(n_genes // 2, 20)
    recipe = [steps.Normalize(total=1e4), steps.Log1p()]
    choice = steps.HighlyVariable(n_genes, by, flavor="seurat_v3")
    if cells.n_vars < 14:  # scanpy's curve fails too, or ends the process
        with pytest.raises(daskload.InputError, match="too few that differ"):
            steps.fit(dataset, [choice])
        is_chosen = np.ones(cells.n_vars, bool)
        fitted = steps.fit(dataset, [*recipe, steps.PCA(n)])
    else:
        keywords = {"n_top_genes": n_genes, "batch_key": by, "flavor": "seurat_v3"}
        try:
            scanpy.pp.highly_variable_genes(cells, **keywords)
        except ValueError:  # for a small sample, which its users then give a wider span
            scanpy.pp.highly_variable_genes(cells, **keywords, span=0.5)
        is_chosen = cells.var["highly_variable"].to_numpy()
        fitted = steps.fit(dataset, [*recipe, choice, steps.PCA(n)])
        np.testing.assert_array_equal(fitted[2].state, is_chosen)

    scanpy.pp.normalize_total(cells, target_sum=1e4)
    scanpy.pp.log1p(cells)
    X = cells.X[:, is_chosen].toarray().astype(float)
    theirs = PCA(n, svd_solver="full").fit(X)
    np.testing.assert_allclose(fitted[-1].components, theirs.components_, atol=1e-4)
    [batch] = daskload.batches(dataset, cells.n_obs, steps=fitted, shuffle=False)
    np.testing.assert_allclose(batch.fields["pca"], theirs.transform(X), atol=1e-3)


@pytest.mark.parametrize("by", [None, "sample"])
@pytest.mark.parametrize("n", [12, 150, 390, 1000])
@pytest.mark.parametrize("seed", range(4))
def test_seurat_v3_picks_scanpys_genes(tmp_path, seed, n, by):
    counts, samples = variable_cells(seed)
    cells = anndata.AnnData(sp.csr_matrix(counts), {"sample": pd.Categorical(samples)})
    scanpy.pp.highly_variable_genes(cells, n_top_genes=n, batch_key=by, flavor="seurat_v3")
    dataset = daskload.add_fields(daskload.convert(counts, tmp_path), {"sample": samples})
    [ours] = steps.fit(dataset, [steps.HighlyVariable(n, by, flavor="seurat_v3")])
    np.testing.assert_array_equal(ours.state, cells.var["highly_variable"])


def test_the_guide_runs_whole_and_its_files_are_plotted(tmp_path, monkeypatch):
    monkeypatch.setenv("MPLBACKEND", "agg")
    (tmp_path / "pipelines").symlink_to(ROOT / "pipelines")
    python(ROOT / "tests/manual.py", ROOT / "docs/guides/cells.md", cwd=tmp_path)
    assert set(anndata.read_h5ad(tmp_path / "atlas.h5ad").obsm) == {"X_pca", "X_scVI", "labels"}
    new = anndata.read_h5ad(tmp_path / "result/new.h5ad")
    axes = scanpy.pl.embedding(new, "pca", color=["predicted_type", "GENE5"], show=False)
    assert [len(each.collections[0].get_offsets()) for each in axes] == [new.n_obs] * 2
