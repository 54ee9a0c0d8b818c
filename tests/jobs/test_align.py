"""Files whose features differ, against anndata.concat; and what is known of each feature."""

import anndata
import h5py
import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from click.testing import CliRunner
from formats.test_tenx import write_files, write_folder, write_h5
from helpers import dense
from hypothesis import given, settings
from hypothesis import strategies as st

import daskload
from daskload import steps
from daskload.cli.main import main

GENES = ["Cd4", "7SK", "actb", "É1", "Zfp", "MT-1"]


def sample(genes, seed=0, layout=sp.csr_matrix):
    counts = np.random.default_rng(seed).poisson(1, (5, len(genes))).astype(np.float32)
    var = {"length": [len(gene) for gene in genes], "n_cells": seed + 9 * np.arange(len(genes))}
    obs = pd.DataFrame(index=[f"c{seed}-{n}" for n in range(5)])
    layers = {"spliced": sp.csr_matrix(counts // 2)}
    return anndata.AnnData(layout(counts), obs, pd.DataFrame(var, genes), layers=layers)


def write(cells, path):
    """Returns the keywords that it needs."""
    frame = cells.to_df()
    if path.suffix == ".h5ad":
        cells.write_h5ad(path)
        return {"fields": {"spliced": "layers/spliced"}}
    if path.suffix == ".10x":
        genes = "".join(f"{gene}\t{gene.upper()}\n" for gene in frame)
        write_files(
            path,
            {
                "matrix.mtx": frame.to_numpy().T,
                "genes.tsv": genes,
                "barcodes.tsv": "\n".join(frame.index),
            },
        )
        return {}
    (frame.T if path.suffix == ".tsv" else frame).to_csv(path)
    return {"transpose": path.suffix == ".tsv"}


@pytest.mark.parametrize("suffix", [".h5ad", ".10x", ".csv", ".tsv"])
@settings(max_examples=8)
@given(st.lists(st.permutations(GENES), min_size=1, max_size=3), st.booleans())
def test_against_anndata(tmp_path_factory, suffix, orders, is_outer):
    folder = tmp_path_factory.mktemp("samples")
    lists = [list(dict.fromkeys([*order[: 2 + n], "Cd4"])) for n, order in enumerate(orders)]
    samples = [
        sample(genes, n, [sp.csr_matrix, sp.csc_matrix][n % 2]) for n, genes in enumerate(lists)
    ]
    keywords = [write(each, folder / f"{n}{suffix}") for n, each in enumerate(samples)].pop()
    align, join = ("union", "outer") if is_outer else ("intersection", "inner")
    dataset = daskload.convert(folder / f"*{suffix}", folder / "out", align=align, **keywords)
    expected = anndata.concat(samples, join=join)
    assert (dataset.feature_ids or dataset.feature_names) == list(expected.var_names)
    assert (dense(dataset), dataset.row_names) == (
        expected.X.toarray().tolist(),
        list(expected.obs_names),
    )
    if suffix == ".10x":
        assert dataset.feature_names == [gene.upper() for gene in expected.var_names]
    if suffix == ".h5ad":
        [batch] = daskload.batches(dataset, 99)
        assert (batch.fields["spliced"] != expected.layers["spliced"][batch.row_ids]).nnz == 0
        table = dataset.feature_table
        assert table["length"].to_pylist() == list(map(len, table["name"].to_pylist()))


@pytest.mark.parametrize(
    ("suffix", "wanted"),
    [
        (".h5ad", ["Zfp", "new", "Cd4"]),
        (".10x", ["ZFP", "new", "CD4"]),
        (".10x", ["Zfp", "new", "Cd4"]),
    ],
)
def test_a_list_lets_later_samples_join(tmp_path, caplog, suffix, wanted):
    samples, members = [sample(GENES, 1), sample(GENES[:3], 2)], []
    for number, cells in enumerate(samples):
        write(cells, path := tmp_path / f"{number}{suffix}")
        members.append(daskload.convert(path, tmp_path / f"day-{number}", align=wanted))
    assert "all zero: new" in caplog.text
    whole = daskload.concat(members)
    expected = pd.concat([cells.to_df() for cells in samples]).reindex(
        columns=["Zfp", "new", "Cd4"]
    )
    assert wanted in (whole.feature_names, whole.feature_ids)
    assert dense(whole) == expected.fillna(0).to_numpy().tolist()
    with pytest.raises(daskload.DatasetError, match="its align was"):
        daskload.convert(path, tmp_path / "day-1", align=wanted[::-1])


@pytest.mark.parametrize(
    ("second", "align", "message", "cure"),
    [
        ("b,c\n3,4", None, 'other columns.*align="union"', "union"),
        ("b,c,c\n3,4,5", "union", "several features named 'c'.*a list without them", ["b"]),
        ("x,y\n3,4", "intersection", r"2.csv has no feature.*'x'", "union"),
        ("x,y\n3,4", ["a"], r"2.csv has none of the features", ["a", "x"]),
        ("3,4", "union", r"2.csv does not name its features", None),
        ("b,c\n3,4", ["b", "b"], "holds 'b' twice", ["b"]),
    ],
)
def test_refusals(tmp_path, second, align, message, cure):
    source = write_files(tmp_path / "in", {"1.csv": "a,b\n1,2", "2.csv": second}) / "*.csv"
    with pytest.raises(daskload.InputError, match=message):
        daskload.convert(source, tmp_path / "out", align=align)
    assert cure is None or len(daskload.convert(source, tmp_path / "out", align=cure)) == 2


@pytest.mark.parametrize("align", ["union", "intersection"])
def test_ids_that_match_nothing_can_give_way_to_names(tmp_path, align):
    first, _ = write_folder(tmp_path / "s1", 3, is_new=True, genes=[("E1", "a"), ("E2", "b")])
    second, _ = write_folder(tmp_path / "s2", 4, is_new=True, genes=[("X", "b"), ("X", "a")])
    with pytest.raises(daskload.InputError, match=r"matched by id.*feature_ids=False"):
        daskload.convert(tmp_path / "s?", tmp_path / "out", align=align)
    joined = daskload.convert(tmp_path / "s?", tmp_path / "out", align=["a", "b"])
    expected = np.vstack([first.toarray(), second.toarray()[:, ::-1]])
    np.testing.assert_array_equal(joined.to_scipy()[0].toarray(), expected)
    named = daskload.convert(tmp_path / "s?", tmp_path / "named", align=align, feature_ids=False)
    np.testing.assert_array_equal(named.to_scipy()[0].toarray(), expected)


def test_what_cannot_be_aligned(tmp_path):
    cells = sample(GENES)
    cells.layers["dense"] = cells.X.toarray()
    cells.write_h5ad(path := tmp_path / "a.h5ad")
    with pytest.raises(daskload.InputError, match="'layers/dense' is dense"):
        daskload.convert(path, tmp_path / "out", align=["Zfp"], fields={"d": "layers/dense"})
    with pytest.raises(ValueError, match="not 'outer'"):
        daskload.convert(path, tmp_path / "out", align="outer")
    with pytest.raises(ValueError, match="align does not apply to arrays"):
        daskload.convert(np.eye(2), tmp_path / "out", align="union")


@pytest.mark.parametrize(
    ("how", "rows"), [("union", [[1, 2, 0], [0, 3, 4]]), ("genes.txt", [[0, 2], [4, 3]])]
)
def test_on_the_command_line(tmp_path, monkeypatch, how, rows):
    monkeypatch.chdir(
        write_files(tmp_path, {"1.csv": "a,b\n1,2", "2.csv": "c,b\n4,3", "genes.txt": "c\nb\n"})
    )
    assert "--align union" in CliRunner().invoke(main, ["convert", "*.csv", "out"]).output
    assert CliRunner().invoke(main, ["convert", "*.csv", "out", "--align", how]).exit_code == 0
    assert dense(daskload.open_dataset("out")) == rows


def test_var_follows_its_features(tmp_path):
    samples = [sample(GENES, seed) for seed in (1, 2)]
    for number, cells in enumerate(samples):
        cells.var = cells.var.assign(
            kind=pd.Categorical(list("aabbab")), mt=[False] * 5 + [True], mean=np.nan
        )
        cells.write_h5ad(tmp_path / f"{number}.h5ad")
    one, other = (daskload.convert(tmp_path / f"{n}.h5ad", tmp_path / f"day-{n}") for n in (0, 1))
    expected = samples[0].var.reset_index(names="name")
    pd.testing.assert_frame_equal(
        one.feature_table.to_pandas(), expected, check_dtype=False, check_categorical=False
    )
    agreed = ["name", "length", "kind", "mt", "mean"]
    whole = daskload.concat([one, other])
    for dataset in (
        whole,
        daskload.save(whole, tmp_path / "a"),
        daskload.convert(tmp_path / "*.h5ad", tmp_path / "b"),
    ):
        assert dataset.feature_table.column_names == agreed
    chosen = daskload.transform(whole, tmp_path / "c", [steps.SelectFeatures([5, 3, 0])])
    again = daskload.transform(chosen, tmp_path / "d", [steps.SelectFeatures([2, 0])])
    assert again.feature_table.select(["name", "mt"]).to_pydict() == {
        "name": ["Cd4", "MT-1"],
        "mt": [False, True],
    }
    assert daskload.transform(one, tmp_path / "e", [steps.HashFeatures(6)]).feature_table is None
    wide = daskload.convert(tmp_path / "0.h5ad", tmp_path / "f", n_features=7)
    assert wide.feature_table["length"].to_pylist()[5:] == [4, None]


def test_the_feature_types_of_10x(tmp_path):
    types = ["Gene Expression", "Gene Expression", "Antibody Capture"]
    genes = "".join(f"id{n}\tG{n}\t{type}\n" for n, type in enumerate(types))
    files = {"matrix.mtx": np.ones((3, 2)), "features.tsv": genes, "barcodes.tsv": "A\nC"}
    with h5py.File(path := write_h5(tmp_path / "a.h5", ["matrix"]), "a") as file:
        file["matrix/features/feature_type"] = np.char.encode(types)
    for number, source in enumerate([write_files(tmp_path / "in", files), path]):
        table = daskload.convert(source, tmp_path / str(number)).feature_table
        assert (table.column_names, table["feature_type"].to_pylist()) == (
            ["name", "id", "feature_type"],
            types,
        )


def test_a_union_of_studies_that_share_nothing_is_refused(tmp_path):
    paths = [tmp_path / "a.h5ad", tmp_path / "b.h5ad"]
    write(sample(GENES), paths[0])
    write(sample(["ENSG1", "ENSG2"]), paths[1])
    with pytest.raises(daskload.InputError, match=r"b\.h5ad shares no feature.*first is 'ENSG1'"):
        daskload.convert(paths, tmp_path / "out", align="union")


def test_a_union_of_tables_that_share_nothing_is_warned_of(tmp_path, caplog):
    (tmp_path / "1.csv").write_text("a,b\n1,2\n")
    (tmp_path / "2.csv").write_text("c,d\n3,4\n")
    joined = daskload.convert(tmp_path / "?.csv", tmp_path / "out", align="union")
    assert dense(joined) == [[1, 2, 0, 0], [0, 0, 3, 4]]
    assert "2.csv shares no feature with the sources before it. Its first is 'c'" in caplog.text


def test_a_var_column_does_not_hide_the_names(tmp_path):
    (cells := sample(GENES)).var["name"] = list("uvwxyz")
    write(cells, tmp_path / "a.h5ad")
    table = daskload.convert(tmp_path / "a.h5ad", tmp_path / "out").feature_table.to_pydict()
    assert (table["name"], table["source_name"]) == (GENES, list("uvwxyz"))
