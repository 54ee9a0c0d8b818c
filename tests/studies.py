"""Small studies of single cells, laid out as different tools publish them."""

import anndata
import numpy as np
import pandas as pd
import scipy.sparse as sp

N_GENES = 60
IDS = np.array([f"ENSG{number:011}" for number in range(N_GENES)])
SYMBOLS = np.array(["MT-1", "MT-2", *(f"G{number}" for number in range(2, N_GENES))])
TYPES = np.array(["B", "T", "NK"])
_PROFILES = np.random.RandomState(0).gamma(0.8, 3, (len(TYPES), N_GENES))


def cells(seed, genes=range(N_GENES), n_cells=90):
    """Counts of these genes, known by symbol. `uns["counts"]` has them as a table, by id."""
    rng, genes = np.random.RandomState(seed), list(genes)
    kinds = rng.randint(len(TYPES), size=n_cells)
    counts = rng.poisson(_PROFILES[kinds][:, genes]).astype("float32")
    obs = {"donor": rng.choice(["D1", "D2", "D3", "D4"], n_cells), "type": TYPES[kinds]}
    obs = pd.DataFrame(obs, [f"s{seed}-{number}" for number in range(n_cells)])
    made = anndata.AnnData(sp.csr_matrix(counts), obs, pd.DataFrame(index=SYMBOLS[genes]))
    made.uns["counts"] = pd.DataFrame(counts, obs.index, IDS[genes])
    return made


def ids_of(study):
    return study.uns["counts"].columns.to_numpy()


def as_cellxgene(study):
    study.var = pd.DataFrame({"feature_name": pd.Categorical(study.var_names)}, ids_of(study))
    study.raw = study.copy()
    study.X = study.X.log1p()
    return study


def as_scanpy(study):
    study.var["gene_ids"] = ids_of(study)
    study.layers["counts"] = study.X
    study.X = study.X.log1p()
    return study


def written(study, path):
    study.copy().write_h5ad(path)
    return path


def three(folder):
    """Writes three studies, and gives each with its file and the place of its counts."""
    studies = [
        (as_cellxgene(cells(1, range(55))), "raw/X"),
        (as_scanpy(cells(2, range(59, 2, -1))), "layers/counts"),
        (cells(3, [*range(30, 58), *range(28)]), None),
    ]
    return [(s, written(s, folder / f"{n}.h5ad"), at) for n, (s, at) in enumerate(studies)]
