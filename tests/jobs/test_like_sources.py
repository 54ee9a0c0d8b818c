"""`like=` with each kind of source, with keywords that override the recipe, and with bad input."""

import json
import logging

import anndata
import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from click.testing import CliRunner
from helpers import write_mtx
from sklearn.feature_extraction import FeatureHasher

import daskload
from daskload import DatasetError, Encoder, InputError, steps
from daskload.cli.main import main


def features(dataset):
    return dataset.to_scipy()[0].toarray().tolist()


def labels(dataset):
    return dataset.to_scipy()[1].toarray().tolist()


def field(dataset, name):
    return dataset.table([name])[name].to_pylist()


def n_missed(dataset):
    [batch] = daskload.batches(dataset, 1000)
    return np.diff(batch._missed_labels.indptr)[np.argsort(batch.row_ids)].tolist()


@pytest.fixture
def convert(tmp_path):
    """Converts a text, a DataFrame or anything else, under a name that gives the format."""

    def run(name, source, **keywords):
        file = tmp_path / name
        file.parent.mkdir(exist_ok=True)
        if isinstance(source, str):
            file.write_text(source)
        elif isinstance(source, pd.DataFrame) and name.endswith(".parquet"):
            source.to_parquet(file)
        elif isinstance(source, anndata.AnnData):
            source.write_h5ad(file)
        else:
            file = source
        dest = tmp_path / "out" / name.replace("/", "-")
        return daskload.convert(file, dest, overwrite=True, **keywords)

    return run


PETS = "a,b,kind,site\n1,2,cat,x\n3,0,dog,y\n0,5,dog,x\n"


@pytest.fixture
def pets(convert):
    return convert("pets.csv", PETS, label_columns="kind", fields=["site"])


def cells(genes, X, ids=None, **obs):
    var = pd.DataFrame({} if ids is None else {"gene_ids": ids}, index=genes)
    obs = pd.DataFrame(obs, index=[f"cell-{row}" for row in range(len(X))])
    return anndata.AnnData(sp.csr_matrix(np.array(X, np.float32)), obs, var)


def test_a_test_sets_dog_is_the_training_sets_dog(convert, pets, caplog):
    with caplog.at_level(logging.WARNING):
        test = convert("t.csv", "site,note,kind,b,a\ny,hi,dog,1,2\nz,ho,eel,3,4\n", like=pets)
    assert (features(test), labels(test)) == ([[2, 1], [4, 3]], [[0, 1], [0, 0]])
    assert (field(test, "site"), n_missed(test)) == (["y", None], [0, 1])
    assert "1 label(s) that" in caplog.text
    assert "1 row(s) with a value of 'site'" in caplog.text


def test_like_takes_a_view_an_address_an_encoder_and_its_file(convert, pets, tmp_path):
    encoder = Encoder(pets, steps.fit(pets, [steps.SelectFeatures(top_k=1)]))
    encoder.save(tmp_path / "encoder.bin")
    saved = daskload.save(pets, tmp_path / "saved")
    both = daskload.concat([pets, pets])
    apart = convert("apart.csv", "b,a,kind\n1,2,dog\n7,0,dog\n", label_columns="kind")
    for other in pets.select([0]), pets.url, encoder, tmp_path / "encoder.bin", saved, both:
        for test in convert("t.csv", "b,a,kind\n1,2,dog\n7,0,dog\n", like=other), apart.like(other):
            assert (features(test), labels(test)) == ([[2, 1], [0, 7]], [[0, 1], [0, 1]])
    with pytest.raises(TypeError, match="like takes a dataset"):
        convert("t.csv", PETS, like=daskload.mix([pets]))
    with pytest.raises(DatasetError, match="is not a dataset"):
        convert("t.csv", PETS, like=tmp_path / "nothing")


def test_labels_and_fields_that_the_source_lacks_are_left_out(convert, pets):
    test = convert("t.parquet", pd.DataFrame({"b": [1], "a": [2]}), like=pets)
    assert (features(test), test.n_labels, list(test.fields)) == ([[2, 1]], None, [])


def test_a_table_that_lacks_a_feature_is_refused_with_cures_that_work(convert, pets):
    text = "a,beta,kind\n1,2,cat\n3,4,dog\n"
    with pytest.raises(InputError, match=r"lacks the column 'b'.*columns=.*dataset\.like"):
        convert("t.csv", text, like=pets)
    with pytest.raises(InputError, match="lacks the feature 'b'"):
        convert("t.csv", text, like=pets, columns=["a"])
    assert features(convert("t.csv", text, columns=["a"]).like(pets)) == [[1, 0], [3, 0]]
    renamed = convert("t.csv", text, like=pets, columns=["beta", "a"])
    assert (renamed.feature_names, features(renamed)) == (["a", "b"], [[1, 2], [3, 4]])
    assert features(convert("u.csv", text, like=renamed)) == [[1, 2], [3, 4]]


def test_columns_that_were_given_other_names_are_read_by_their_own(convert):
    train = convert("a.csv", "a,b\n1,2\n3,4\n", feature_names=["one", "two"])
    test = convert("b.csv", "b,a\n1,2\n3,4\n", like=train)
    assert (test.feature_names, features(test)) == (["one", "two"], [[2, 1], [4, 3]])


def test_a_renamed_field_or_label_keeps_its_codes_and_a_new_field_is_added(convert, pets):
    text = "a,b,animal,place,id\n1,2,dog,y,7\n1,2,dog,y,8\n"
    fields = {"site": "place", "id": "id"}
    test = convert("t.csv", text, like=pets, label_columns="animal", fields=fields)
    assert (labels(test), field(test, "id")) == ([[0, 1]] * 2, [7, 8])
    assert test.fields["site"].categories == ["x", "y"]


def test_a_file_without_a_header_or_labels_is_hashed_under_the_training_files_numbers(convert):
    keywords = {"columns": {"hash": ["3", "4"], "n_columns": 32}, "header": False}
    keywords |= {"label_columns": "0", "n_labels": 1, "fields": {"counts": ["1", "2"]}}
    train = convert("train.tsv", "1\t5\t6\tred\tcar\n0\t7\t8\tblue\tvan\n", **keywords)
    text = "1\t2\tblue\tcar\n0\t4\tred\tbus\n"
    with pytest.raises(InputError, match=r"has 4 columns and no header.*had 5.*columns="):
        convert("test.tsv", text, like=train)
    own = {"columns": {"hash": ["2", "3"], "n_columns": 32}}
    assert list(convert("test.tsv", text, like=train, **own).fields) == []
    test = convert("test.tsv", text, like=train, **own, fields={"counts": ["0", "1"]})
    hasher = FeatureHasher(32, input_type="string", alternate_sign=False)
    expected = hasher.transform([["3=blue", "4=car"], ["3=red", "4=bus"]])
    assert (features(test), test.n_labels) == (expected.toarray().tolist(), None)
    assert field(test, "counts") == [[1, 2], [0, 4]]
    fitted = steps.fit(train, [steps.Tfidf()])
    assert len(daskload.batches(test, 2, steps=fitted)) == 1
    apart = convert("apart.tsv", text, header=False, **own)
    with pytest.raises(InputError, match=r'hash 32 of \["2", "3"\], not.*like=other'):
        daskload.batches(apart, 2, steps=fitted)
    with pytest.raises(InputError, match="like=other"):
        apart.like(train)
    with pytest.raises(InputError, match="hash 16"):
        convert("test.tsv", text, like=train, columns={"hash": ["2", "3"], "n_columns": 16})


def test_names_that_look_like_numbers_stay_names(convert):
    train = convert(
        "a.parquet", pd.DataFrame({"a": [1, 2, 3], "y": ["10", "2", "x"]}), label_columns="y"
    )
    for name, source in (
        ("b.csv", "a,y\n1,2\n1,0\n"),
        ("b.parquet", pd.DataFrame({"a": 1, "y": [2, 0]})),
    ):
        test = convert(name, source, like=train)
        assert (labels(test), n_missed(test)) == ([[0, 1, 0], [0, 0, 0]], [0, 1])


def test_a_column_for_each_label_may_lack_some(convert):
    train = convert("a.csv", "a,p,q,r\n1,1,0,0\n2,0,1,1\n", label_columns=["p", "q", "r"])
    assert labels(convert("b.csv", "a,r\n1,1\n2,0\n", like=train)) == [[0, 0, 1], [0, 0, 0]]
    test = convert("c.csv", "a,s,q\n1,1,1\n2,0,0\n", like=train, label_columns=["s", "q"])
    assert (labels(test), n_missed(test)) == ([[0, 1, 0], [0, 0, 0]], [1, 0])


def test_fields_take_the_training_datas_types(convert):
    train = pd.DataFrame({"a": [1], "n": np.int8([1]), "f": np.float32([1]), "flag": ["True"]})
    train = train.assign(at=pd.to_datetime(["2026-01-01"]).as_unit("s"), code=["007"])
    train = convert("a.parquet", train, fields=["n", "f", "flag", "at", "code"])
    test = pd.DataFrame({"a": [1], "n": [2.0], "f": [0.1], "flag": [True], "code": [7]})
    test = test.assign(at=pd.to_datetime(["2026-02-03 04:05:06"]).as_unit("ns"))
    read = convert("b.parquet", test, like=train)
    assert read.fields == train.fields
    assert read.table().to_pylist()[0] == {
        **{"row_id": 0, "n": 2, "f": float(np.float32(0.1)), "flag": "True", "code": None},
        "at": pd.Timestamp("2026-02-03 04:05:06"),
    }
    for number in 2.5, 300:
        with pytest.raises(InputError, match="'n' holds a value that a number of int8 cannot"):
            convert("b.parquet", test.assign(n=number), like=train)


def test_svmlight_takes_the_width_and_the_base_and_drops_what_lies_beyond(convert):
    train = convert("a.txt", "0 0:1 2:1\n2 1:1\n", feature_base=0, dtype="float64")
    narrow = convert("b.txt", "0 0:5\n", like=train)
    assert (features(narrow), labels(narrow), narrow.dtype) == ([[5, 0, 0]], [[1, 0, 0]], "float64")
    wide = convert("c.txt", "1,7 1:5 90000000000:1\n", like=train)
    assert (features(wide), labels(wide), n_missed(wide)) == ([[0, 5, 0]], [[0, 1, 0]], [1])
    assert convert("d.txt", " 1:5\n", like=train).n_labels is None


def test_yes_or_no_stays_one_label(convert):
    train = convert("a.svm", "+1 1:1\n-1 2:1\n")
    assert labels(convert("b.svm", "1 1:1\n0 2:1\n", like=train)) == [[1], [0]]
    two = convert("c.svm", "1 1:1\n0 2:1\n")
    with pytest.raises(InputError, match="1 labels, not 2"):
        convert("d.svm", "+1 1:1\n-1 2:1\n", like=two)


def test_a_format_and_a_transposition_hold_only_for_files_of_that_format(convert, tmp_path):
    X = sp.csr_array(np.arange(6.0).reshape(2, 3))
    train = convert("a", write_mtx(tmp_path / "a.mtx", X.T), transpose=True)
    assert features(convert("b", write_mtx(tmp_path / "b.mtx", X.T), like=train)) == features(train)
    assert features(convert("c", X, like=train)) == features(train)
    plain = write_mtx(tmp_path / "d.mtx", X)
    assert features(convert("d", plain, like=train, transpose=False)) == features(train)
    table = convert("e.dat", "a;b\n1,5;2\n3;4\n", format="csv", decimal=",")
    assert features(convert("f.dat", "b;a\n1,250;2\n3;4\n", like=table)) == [[2, 1.25], [4, 3]]


def test_a_matrix_without_names_must_fit_named_columns(convert, pets):
    assert features(convert("b", np.eye(2), like=pets)) == [[1, 0], [0, 1]]
    with pytest.raises(InputError, match=r"3 features, not 2.*feature_names="):
        convert("b", np.eye(3), like=pets)
    named = convert("b", np.eye(3), like=pets, feature_names=["b", "c", "a"])
    assert features(named) == [[0, 1], [0, 0], [1, 0]]
    with pytest.raises(InputError, match=r"only 2 of the 9 features.*transpose="):
        convert("c", np.ones((9, 2)), like=convert("d", np.ones((2, 9))))


def test_a_dataframe_goes_by_its_columns_names(convert):
    table, marks = (
        pd.DataFrame({"a": [1, 2], "b": [3, 4]}),
        pd.DataFrame({"p": [1, 0], "q": [0, 1]}),
    )
    train = convert("a", table, labels=marks)
    test = convert("b", table[["b", "a"]], labels=marks[["q", "p"]], like=train)
    assert (features(test), labels(test)) == (features(train), labels(train))


def test_text_labels_cannot_take_the_ids_of_labels_without_names(convert):
    train = convert("a.csv", "a,y\n1,0\n2,1\n", label_columns="y")
    with pytest.raises(InputError, match=r"text, such as 'cat'.*label_names="):
        convert("b.csv", "a,y\n1,cat\n2,dog\n", like=train)


def test_a_new_study_is_matched_by_id_with_its_layers_and_its_genes_table(convert):
    first = cells(["A", "B", "C"], [[1, 2, 3]], ["e1", "e2", "e3"], type=["T"])
    second = cells(["C2", "D", "A"], [[4, 5, 6]], ["e3", "e4", "e1"], type=["T"])
    for each in first, second:
        each.layers["spliced"] = 10 * each.X
    keywords = {"label_columns": "type", "fields": {"spliced": "layers/spliced"}}
    train = convert("a.h5ad", first, **keywords)
    apart = convert("apart.h5ad", second, **keywords)
    for test in convert("b.h5ad", second, like=train), apart.like(train):
        assert (test.feature_names, test.feature_ids) == (["A", "B", "C"], ["e1", "e2", "e3"])
        assert test.feature_table["gene_ids"].to_pylist() == ["e1", None, "e3"]
        [batch] = daskload.batches(daskload.concat([test, train]).select([0]), 1)
        assert batch.features.toarray().tolist() == [[6, 0, 4]]
        assert batch.fields["spliced"].toarray().tolist() == [[60, 0, 40]]
    batch = Encoder(train)(second)
    assert (batch.features.toarray().tolist(), batch.labels.toarray()) == ([[6, 0, 4]], [[1]])
    assert batch.fields["spliced"].toarray().tolist() == [[60, 0, 40]]


def test_each_of_several_studies_is_matched_in_its_own_way(convert, tmp_path):
    train = convert("a.h5ad", cells(["A", "B", "C"], [[1, 2, 3]], ["e1", "e2", "e3"]))
    cells(["e3", "e2"], [[4, 5]]).write_h5ad(tmp_path / "by-id.h5ad")
    cells(["B", "A", "Z"], [[6, 7, 8]]).write_h5ad(tmp_path / "by-name.h5ad")
    assert features(convert("b", tmp_path / "by-*.h5ad", like=train)) == [[0, 5, 4], [7, 6, 0]]
    few = cells(["A", "Z"], [[1, 2]])
    few.write_h5ad(tmp_path / "by-zeal.h5ad")
    for source in tmp_path / "by-*.h5ad", tmp_path / "by-zeal.h5ad":
        with pytest.raises(InputError, match=r"by-zeal.h5ad has only 1 of the 3 features"):
            convert("b", source, like=train)
    with pytest.raises(InputError, match="only 1 of the 3 features"):
        Encoder(train)(few)
    cured = convert("c", tmp_path / "by-zeal.h5ad", align=train.feature_names).like(train)
    assert features(cured) == [[1, 0, 0]]


def test_align_goes_by_the_ids_in_var(convert, tmp_path):
    cells(["A", "B"], [[1, 2]], ["e1", "e2"]).write_h5ad(tmp_path / "s1.h5ad")
    cells(["B2", "A"], [[3, 4]], ["e2", "e1"]).write_h5ad(tmp_path / "s2.h5ad")
    cells(["e2", "e1"], [[5, 6]]).write_h5ad(tmp_path / "s3.h5ad")
    joined = convert("all", tmp_path / "s*.h5ad", align="intersection")
    assert (joined.feature_names, joined.feature_ids) == (["A", "B"], ["e1", "e2"])
    assert features(joined) == [[1, 2], [4, 3], [6, 5]]


@pytest.mark.parametrize(
    "study", [cells(["e1", "e2"], [[1, 2]]), cells(["a", "b"], [[1, 2]], ["e1", "e2"])]
)
def test_10x_and_anndata_that_were_aligned_to_one_list_of_ids_can_be_joined(
    convert, tmp_path, study
):
    (sample := tmp_path / "sample").mkdir()
    write_mtx(sample / "matrix.mtx", sp.csr_array([[3], [4], [5]]))
    (sample / "genes.tsv").write_text("e1\tA\ne2\tB\ne3\tC\n")
    (sample / "barcodes.tsv").write_text("AC-1\n")
    ids = ["e2", "e1"]
    both = daskload.concat([convert("s.h5ad", study, align=ids), convert("10x", sample, align=ids)])
    assert (both.feature_ids, features(both)) == (ids, [[2, 1], [4, 3]])


@pytest.mark.parametrize("name", ["X.mtx", "X.svm", "array"])
def test_feature_names_name_the_columns_that_align_goes_by(convert, tmp_path, name):
    X = sp.csr_array([[1.0, 2.0, 3.0]])
    source = {"X.mtx": write_mtx(tmp_path / "X.mtx", X), "X.svm": " 1:1 2:2 3:3 4:4\n", "array": X}
    dataset = convert(name, source[name], feature_names=["a", "b", "c"], align=["c", "z", "a"])
    assert (dataset.feature_names, features(dataset)) == (["c", "z", "a"], [[3, 0, 1]])


def test_a_dataset_that_has_been_through_steps_is_refused(convert, pets, tmp_path):
    logged = daskload.transform(pets, tmp_path / "logged", [steps.Log1p()])
    with pytest.raises(InputError, match=r"\['Log1p'\], and like= applies none.*Encoder"):
        convert("t.csv", PETS, like=logged)
    assert features(convert("t.csv", PETS, like=Encoder(logged))) == features(pets)
    with pytest.raises(InputError, match=r"its steps are \[\], not \['Log1p'\]"):
        pets.like(logged)
    with pytest.raises(ValueError, match="Leave out align="):
        convert("t.csv", PETS, like=pets, align="union")


def test_a_rerun_is_done_only_if_it_is_like_the_same(convert, pets, tmp_path):
    file, dest = tmp_path / "pets.csv", tmp_path / "again"
    first = daskload.convert(file, dest, like=pets)
    assert daskload.convert(file, dest, like=pets.url)._segment.id == first._segment.id
    other = convert("other.csv", PETS.replace("cat", "eel"), label_columns="kind", fields=["site"])
    with pytest.raises(DatasetError, match="not made like= a dataset of these"):
        daskload.convert(file, dest, like=other)


@pytest.mark.parametrize(
    "scheduler", ["synchronous", "processes", pytest.param("cluster", marks=pytest.mark.slow)]
)
def test_every_scheduler_and_block_size_gives_the_same(tmp_path, request, scheduler):
    rng = np.random.default_rng(0)
    genes, X = [f"g{n}" for n in range(700)], rng.poisson(rng.random((90, 1)), (90, 700))
    order, kinds = rng.permutation(700), rng.choice(list("abcde"), 90)
    cells(genes[:650], X[:3, :650], type=list("cab"), site=list("aba")).write_h5ad(
        tmp_path / "a.h5ad"
    )
    cells([genes[n] for n in order], X[:, order], type=kinds, site=kinds).write_h5ad(
        tmp_path / "b.h5ad"
    )
    train = daskload.convert(
        tmp_path / "a.h5ad", tmp_path / "a", label_columns="type", fields=["site"]
    )
    scheduler = request.getfixturevalue("client") if scheduler == "cluster" else scheduler
    small = {"range_bytes": 40_000, "part_bytes": 60_000, "scheduler": scheduler}
    test = daskload.convert(tmp_path / "b.h5ad", tmp_path / "b", like=train, **small)
    test.verify()
    apart = daskload.convert(
        tmp_path / "b.h5ad", tmp_path / "c", label_columns="type", fields=["site"]
    )
    saved = daskload.save(apart.like(train), tmp_path / "d", scheduler=scheduler, part_bytes=60_000)
    for dataset in test, saved:
        assert features(dataset) == X[:, :650].tolist()
        assert labels(dataset) == (kinds[:, None] == train.label_names).tolist()
        assert n_missed(dataset) == np.isin(kinds, ["d", "e"]).tolist()
        assert field(dataset, "site") == [kind if kind in "ab" else None for kind in kinds]


def test_the_command_line_takes_like(pets, tmp_path):
    (tmp_path / "t.csv").write_text("b,a,kind\n1,2,dog\n3,4,dog\n")
    command = [
        "convert",
        str(tmp_path / "t.csv"),
        str(tmp_path / "t"),
        "--like",
        pets.url,
        "--json",
    ]
    assert json.loads(CliRunner().invoke(main, [*command, "--dry-run"]).stdout)["n_rows"] == 2
    assert json.loads(CliRunner().invoke(main, command).stdout)["n_labels"] == 2
    assert features(daskload.open_dataset(tmp_path / "t")) == [[2, 1], [4, 3]]


def test_files_of_one_name_in_other_folders_are_other_files(convert, tmp_path):
    donors = [convert(f"donor{n}/counts.csv", "a\n1\n2\n", file_field="donor") for n in (1, 2)]
    names = ["counts.csv", "donor2/counts.csv"]
    both = daskload.concat(donors)
    assert field(both, "donor") == [names[0]] * 2 + [names[1]] * 2
    assert daskload.mix(donors).fields["donor"].categories == names
    assert sorted(len(piece) for piece in both.split([0.5, 0.5], groups="donor")) == [2, 2]
    pieces = [daskload.save(donors[1].select([row]), tmp_path / f"piece-{row}") for row in (0, 1)]
    assert daskload.concat([donors[0], *pieces]).fields["donor"].categories == names
    for other, expected in (donors[0], None), (donors[1], names[0]), (both, names[1]):
        again = daskload.convert(
            tmp_path / "donor2/counts.csv", tmp_path / "again", like=other, overwrite=True
        )
        assert field(again, "donor") == field(donors[1].like(other), "donor") == [expected] * 2


def test_a_dataframe_must_have_every_feature_as_a_table_must(convert, pets):
    with pytest.raises(InputError, match="lacks the column 'b'"):
        convert("t", pd.DataFrame({"a": [1], "B": [2]}), like=pets)
    train = convert("train", pd.DataFrame({"a": [1], "b": [2], "c": [3]}))
    with pytest.raises(InputError, match=r"Record 0 .*lacks the column 'c'"):
        Encoder(train)([{"a": 1, "b": 2, "C": 3}])
    assert features(convert("t.csv", "c,b,a\n1,2,3\n", like=train)) == [[3, 2, 1]]


def test_several_renamed_columns_pair_up_in_order_and_that_is_logged(convert, pets, caplog):
    with pytest.raises(InputError, match=r"columns=\['a', 'b'\], with .* in their places"):
        convert("t.csv", "q,p\n1,2\n", like=pets)
    assert features(convert("t.csv", "q,p\n1,2\n", like=pets, columns=["p", "q"])) == [[2, 1]]
    assert "reads 'p' as 'a', 'q' as 'b'" in caplog.text


def test_a_file_without_a_header_may_lack_labels_that_came_last(convert):
    keywords = {"columns": {"hash": ["0", "1"], "n_columns": 99}, "header": False}
    train = convert("train.csv", "a,b,1\nc,d,0\n", label_columns="2", **keywords)
    test = convert("test.csv", "a,b\nc,d\n", like=train)
    assert (features(test), test.n_labels) == (features(train), None)
    train = convert("train.csv", "1,a,b\n0,c,d\n", label_columns="2", **keywords)
    assert (
        Encoder(train)(pd.DataFrame([[1, "a"]])).features.toarray().tolist() == features(train)[:1]
    )
    keywords["columns"]["hash"] = ["1", "2"]
    train = convert("train.csv", "1,a,b,x\n0,c,d,y\n", label_columns="0", **keywords)
    with pytest.raises(InputError, match="3 numbered columns, and the training file had 4"):
        Encoder(train)(pd.DataFrame([["a", "b", "x"]]))


@pytest.mark.parametrize(
    "cells",
    [
        ("1.0", "2.0"),
        ("1.0", "1.5"),
        ("1.0", "v2"),
        ("1", "2"),
        (" a", "b "),
        ("True", "False"),
        ("\\N", "x"),
    ],
)
def test_a_cell_of_a_csv_file_is_hashed_and_coded_as_it_was_in_training(convert, tmp_path, cells):
    lines = ["n,x,y\n", *(f"{number},{cell},{number == 0}\n" for number, cell in enumerate(cells))]
    keywords = {"columns": {"hash": "x", "n_columns": 999}, "fields": {"x": {"category": "x"}}}
    train = convert("train.csv", "".join(lines), label_columns="y", **keywords)
    [expected] = daskload.batches(train.select([0]), 1)
    [found] = daskload.batches(convert("test.csv", "".join(lines[:2]), like=train), 1)
    table, encoder = pd.read_csv(tmp_path / "test.csv"), Encoder(train)
    for batch in (
        found,
        encoder(table),
        encoder(table.to_dict("records")),
        encoder([{"x": cells[0], "y": True}]),
    ):
        assert batch.features.indices.tolist() == expected.features.indices.tolist()
        assert batch.fields["x"] == expected.fields["x"]
        assert batch.labels.toarray() == [[1]]
    with pytest.raises(InputError, match="column 'y': found 'True'"):
        encoder([{"x": "a", "y": "True"}])


def test_svmlight_counts_from_what_it_states_or_else_from_what_the_training_file_did(convert):
    train = convert("a.svm", "# Column indices are zero-based\n0 0:1\n1 2:1\n")
    assert features(convert("b.svm", "0 1:5\n", like=train)) == [[0, 5, 0]]
    stated = "# Column indices are one-based\n0 1:5\n"
    assert features(convert("c.svm", stated, like=train)) == [[5, 0, 0]]
    assert features(convert("c.svm", stated, like=train, feature_base=0)) == [[0, 5, 0]]


@pytest.mark.parametrize(
    ("known", "unseen", "columns"), [("x", "z", "y"), ([0], [1], {"indices": "y"})]
)
def test_a_dataset_with_one_label_takes_unseen_ones_too(convert, known, unseen, columns):
    train = convert("a.parquet", pd.DataFrame({"a": [1], "y": [known]}), label_columns=columns)
    table = pd.DataFrame({"a": [1, 2], "y": [known, unseen]})
    test, batch = convert("b.parquet", table, like=train), Encoder(train)(table)
    assert (labels(test), n_missed(test)) == ([[1], [0]], [0, 1])
    assert (batch.labels.toarray().tolist(), batch._missed_labels.nnz) == ([[1], [0]], 1)


def test_unseen_values_are_kept_by_a_field_of_another_name(convert, pets):
    test = convert("t.csv", "a,b,site\n1,2,z\n3,4,y\n", like=pets, fields={"any_site": "site"})
    assert (field(test, "site"), field(test, "any_site")) == ([None, "y"], ["z", "y"])


def test_a_matrix_cannot_be_like_hashed_columns(convert):
    hashed = convert("a.csv", "a,b\nx,y\nx,z\n", columns={"hash": "a", "n_columns": 4})
    with pytest.raises(InputError, match="is a matrix, which cannot show"):
        convert("b", np.eye(4), like=hashed)


def test_a_refusal_under_like_gives_a_cure_that_works(tmp_path):
    (tmp_path / "train.csv").write_text("site,at,y\na,2026-01-02,1\nb,2026-01-03,0\n")
    hashed = {"hash": ["site"], "n_columns": 64}
    keywords = {"columns": hashed, "label_columns": "y", "fields": ["at"], "shuffle": False}
    train = daskload.convert(tmp_path / "train.csv", tmp_path / "train", **keywords)
    (tmp_path / "new.csv").write_text("host,at,y\na,02/01/2026,\nb,03/01/2026,\n")
    cures = [
        (r"give columns=\{'hash'", {"columns": ["host"]}),
        (r"label_columns=\[\]", {"label_columns": []}),
        ("'format'", {"fields": {"at": {"time": "at", "format": "%d/%m/%Y"}}}),
    ]
    given = {"shuffle": False}
    for message, cure in cures:
        with pytest.raises(daskload.InputError, match=message):
            daskload.convert(tmp_path / "new.csv", tmp_path / "new", like=train, **given)
        given |= cure
    new = daskload.convert(tmp_path / "new.csv", tmp_path / "new", like=train, **given)
    assert (new.to_scipy()[0] != train.to_scipy()[0]).nnz == 0
    assert new.table()["at"].equals(train.table()["at"])
