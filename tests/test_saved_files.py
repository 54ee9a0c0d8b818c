"""Files as people save them: the recorded cases, and every reader on a cluster over HTTP."""

import json

import numpy as np
import pandas as pd
import pytest
import zarr
from formats.test_stores import CELLS, write_as_0_6, write_zipped
from formats.test_tenx import COUNTS, GENE_LINES, write_files, write_h5
from helpers import dense, label_lists
from servers import Files, serving

import daskload


def check(case, dataset):
    assert case["verdict"] != "refuse"
    assert dense(dataset) == case["dense"]
    for name in {"feature_names", "feature_ids", "row_names"} & case.keys():
        assert getattr(dataset, name) == case[name]
    if "labels" in case:
        names = case.get("label_names") or range(dataset.n_labels)
        found = dataset.label_names if "label_names" in case else names
        assert sorted(found) == sorted(names)
        assert [[found[i] for i in row] for row in label_lists(dataset)] == [
            [names[i] for i in row] for row in case["labels"]
        ]
    if "label_values" in case:
        assert dataset.to_scipy()[1].tolil().data.tolist() == case["label_values"]
    for name, values in case.get("fields", {}).items():
        assert dataset.table(name)[name].to_pylist() == values


def test_the_recorded_cases(real_data, tmp_path):
    cases = json.loads((real_data / "saved/expected.json").read_text())
    assert len(cases) > 50
    for number, case in enumerate(cases):
        path, refusal = real_data / "saved" / case["path"], None
        try:
            check(case, daskload.convert(path, tmp_path / str(number), **case["options"]))
        except daskload.InputError as error:
            refusal = str(error).lower()
        assert refusal is None or case["verdict"] != "read", refusal
        assert refusal is None or all(word.lower() in refusal for word in case.get("mentions", ()))


@pytest.mark.integration
@pytest.mark.filterwarnings("ignore::UserWarning:zarr", "ignore:Writing zarr v2")
def test_on_a_cluster_from_a_web_server(client, tmp_path):
    lists = {"a_matrix.mtx": COUNTS.T, "a_genes.tsv": GENE_LINES, "a_barcodes.tsv": '"x"\n"A"\n"C"'}
    root = write_files(tmp_path / "www", lists | {"heart_scale": "0.5 1:1 3:2\n1.5 2:3\n"})
    write_h5(root / "a.h5", ["matrix"])
    write_as_0_6(root / "old.h5ad")
    write_zipped(root / "a.zarr.zip", inside=True)
    zarr.create_array(root / "plain.zarr", data=COUNTS, chunks=(1, 2))
    table = pd.DataFrame(COUNTS, ["A", "C"], list("abc")).assign(y=["p", "q"], w=[1, 2.5])
    table.to_csv(root / "a.csv")
    table[list("abc")].T.to_csv(root / "t.csv")
    (root / "k=1").mkdir()
    table.to_parquet(root / "k=1/000000_0")
    cells = CELLS.X.toarray()
    with serving(Files, root) as server:
        for name, keywords, expected in [
            ("a_matrix.mtx", {"format": "10x"}, COUNTS),
            ("a.h5", {}, COUNTS),
            ("old.h5ad", {"label_columns": "donor"}, cells),
            ("a.zarr.zip", {"label_columns": "donor"}, cells),
            ("inner.zarr", {}, cells),
            ("plain.zarr", {}, COUNTS),
            ("a.csv", {"label_columns": "y", "fields": ["w"]}, COUNTS),
            ("t.csv", {"transpose": True}, COUNTS),
            ("k=1/000000_0", {"label_columns": "y", "fields": ["w", "k"]}, COUNTS),
            ("heart_scale", {"fields": ["target"]}, COUNTS),
        ]:
            url, dest = f"http://{server.address}/{name}", tmp_path / "out" / name
            dataset = daskload.convert(url, dest, scheduler=client, **keywords)
            np.testing.assert_array_equal(dense(dataset), expected, name)
