import anndata
import numpy as np
import pandas as pd
import pytest
import scanpy
import scipy.sparse as sp
from helpers import variable_cells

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
