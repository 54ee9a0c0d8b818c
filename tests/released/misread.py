"""Sources that the first release misread without a word. Run under that release, once:

cd tests && python -m released.misread fixtures/release-1-misread
"""

import json
import shutil
import sys
import tempfile
from pathlib import Path

import anndata
import numpy as np
import pandas as pd
from helpers import write_mtx

import daskload
from released.behaviour import set_times

# Each source's keywords, and what a rerun says of it.
CASES = {
    "quoted.csv": ({}, "header was taken for a row"),
    "named.csv": ({}, "row names were dropped"),
    "tenx": ({}, "names of genes or cells"),
    "parts": ({"columns": ["a"]}, "other files of the table"),
    "clicks.svm": ({"n_labels": 1}, "a 0 now means no"),
    "age.h5ad": ({"label_columns": {"dense": "age"}}, "dense target"),
}


def convert(root, name, **more):
    keywords = CASES[name][0] | more
    return daskload.convert(root / "sources" / name, root / "datasets" / name, **keywords)


def write_sources(folder):
    texts = {"quoted.csv": '"7","8"\n1,2\n', "named.csv": ",a\nx,1\ny,2\n"}
    texts |= {"clicks.svm": "0 1:1\n0 2:1\n"}
    texts |= {"tenx/genes.tsv": '"g1"\t"a"\n', "tenx/barcodes.tsv": '"A"\n"C"\n'}
    for name in ("tenx", "parts"):
        (folder / name).mkdir(parents=True)
    for name, text in texts.items():
        (folder / name).write_bytes(text.encode())
    write_mtx(folder / "tenx/matrix.mtx", np.array([[1, 2]]))
    for name in ("0.parquet", "000001_0"):
        pd.DataFrame({"a": [1]}).to_parquet(folder / "parts" / name)
    obs = pd.DataFrame({"age": [35, 62]}, ["A", "C"])
    anndata.AnnData(np.eye(2), obs).write_h5ad(folder / "age.h5ad")
    set_times(folder)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        root = Path(temporary, "release")
        write_sources(root / "sources")
        for name in CASES:
            convert(root, name)
        (root / "root.json").write_text(json.dumps(str(root)) + "\n")
        shutil.copytree(root, sys.argv[1])
