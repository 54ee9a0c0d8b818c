"""Studies as they are published, and the atlas that joins them."""

import numpy as np
import pandas as pd
import pyarrow.compute as pc
import pytest
import studies
from helpers import dense
from studies import IDS, SYMBOLS, as_cellxgene, as_scanpy, cells, written

import daskload
from daskload import InputError, steps
from daskload.torch import Loader

pytestmark = pytest.mark.filterwarnings("ignore:.* names are not unique")


@pytest.fixture
def convert(tmp_path):
    def convert(name, study, **keywords):
        return daskload.convert(
            written(study, tmp_path / f"{name}.h5ad"), tmp_path / name, **keywords
        )

    return convert


@pytest.fixture(scope="module")
def three(tmp_path_factory):
    folder = tmp_path_factory.mktemp("studies")
    found = []
    for number, (study, path, counts) in enumerate(studies.three(folder)):
        keywords = {
            "columns": counts,
            "label_columns": "type",
            "fields": True,
            "file_field": "study",
        }
        found.append((study, daskload.convert(path, folder / f"data-{number}", **keywords)))
    return found


def with_var(index, **columns):
    study = cells(0, range(4))
    study.var = pd.DataFrame(columns, index)
    return study


@pytest.mark.parametrize("column", ["gene_ids", "gene_id", "feature_id"])
def test_ids_in_a_column(convert, column):
    dataset = convert("a", with_var(SYMBOLS[:4], **{column: IDS[:4]}))
    assert (dataset.feature_names, dataset.feature_ids) == (list(SYMBOLS[:4]), list(IDS[:4]))


@pytest.mark.parametrize("column", ["feature_name", "gene_symbols", "gene_name"])
def test_ids_as_the_index(convert, column):
    study = with_var(IDS[:4], **{column: pd.Categorical(["A", "A", None, "B"])})
    dataset = convert("a", study)
    assert (dataset.feature_names, dataset.feature_ids) == (["A", "A", IDS[2], "B"], list(IDS[:4]))
    assert daskload.Encoder(dataset)(study[:, ::-1]).features.toarray().tolist() == dense(dataset)
    by_id = Loader(dataset, 4, steps=[steps.SelectFeatures([IDS[3], IDS[1]])])
    assert by_id.feature_names == ["B", "A"]


def test_symbols_that_were_made_unique_are_no_ids(convert):
    dataset = convert("a", with_var(["A", "A-1", "A-2", "B"], gene_symbols=["A", "A", "A", "B"]))
    assert (dataset.feature_names, dataset.feature_ids) == (["A", "A-1", "A-2", "B"], None)


def test_ids_that_the_user_names(convert, tmp_path):
    study = with_var(SYMBOLS[:4], gene_ids=IDS[:4], entrez=[7, 5, 3, 1])
    named = convert("a", study, feature_ids="entrez")
    assert named.feature_ids == ["7", "5", "3", "1"]
    assert convert("b", study, feature_ids=list("wxyz")).feature_ids == list("wxyz")
    assert convert("c", study, feature_ids=False).feature_ids is None
    renamed = with_var(list("pqrs"), entrez=[1, 3, 5, 7])
    assert dense(convert("d", renamed, like=named)) == [row[::-1] for row in dense(named)]
    assert daskload.Encoder(named)(renamed).features.toarray()[:, ::-1].tolist() == dense(named)
    matrix = daskload.convert(np.eye(2), tmp_path / "matrix", feature_ids=["x", "y"])
    assert matrix.feature_ids == matrix.feature_names == ["x", "y"]


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ("entrez", r"a\.h5ad has no column 'entrez' in var.*\['gene_ids'\]"),
        (list("wxy"), r"feature_ids has 3 names, and .*a\.h5ad has 4"),
        (list("wxyw"), "feature_ids holds 'w' twice"),
    ],
)
def test_bad_ids(convert, given, message):
    with pytest.raises(InputError, match=message):
        convert("a", with_var(SYMBOLS[:4], gene_ids=IDS[:4]), feature_ids=given)


@pytest.mark.parametrize(("align", "join"), [("intersection", "inner"), ("union", "outer")])
def test_an_atlas_has_each_gene_in_one_column(three, align, join):
    atlas = daskload.concat([dataset for _, dataset in three], align=align)
    expected = pd.concat([study.uns["counts"] for study, _ in three], join=join).fillna(0)
    assert sorted(atlas.feature_ids) == sorted(expected.columns)
    assert atlas.feature_names == [SYMBOLS[int(id[4:])] for id in atlas.feature_ids]
    assert dense(atlas) == expected[atlas.feature_ids].to_numpy().tolist()
    assert atlas.row_names == list(expected.index)
    types = np.array(atlas.label_names)[atlas.to_scipy()[1].indices]
    assert types.tolist() == [kind for study, _ in three for kind in study.obs["type"]]


def test_an_atlas_of_views_and_listed_genes_takes_new_fields(three, tmp_path):
    copies = [daskload.save(dataset, tmp_path / str(n)) for n, (_, dataset) in enumerate(three)]
    wanted = ["G40", "G5", "G58"]
    atlas = daskload.concat([each.select([1, 5]) for each in copies], align=wanted)
    atlas = daskload.add_fields(atlas, {"n": np.arange(6.0)})
    tables = [study.uns["counts"].iloc[[1, 5]] for study, _ in three]
    assert atlas.feature_names == wanted
    assert dense(atlas) == pd.concat(tables).fillna(0)[IDS[[40, 5, 58]]].to_numpy().tolist()
    assert atlas.table("n")["n"].to_pylist() == list(range(6))


def test_a_new_study_is_read_like_the_atlas_wherever_its_counts_are(three, convert):
    atlas = daskload.concat([dataset for _, dataset in three], align="intersection")
    new = cells(4)
    expected = new.uns["counts"][atlas.feature_ids].to_numpy().tolist()
    assert dense(convert("plain", new, like=atlas)) == expected
    assert daskload.Encoder(atlas)(new).features.toarray().tolist() == expected
    with pytest.raises(
        InputError, match=r'logged\.h5ad, X holds fractions.*columns="layers/counts"'
    ):
        convert("logged", as_scanpy(new), like=atlas)
    with pytest.raises(InputError, match="holds fractions"):
        daskload.Encoder(atlas)(new)
    assert dense(convert("logged", new, like=atlas, columns="layers/counts")) == expected


def test_ids_of_other_versions_and_repeated_symbols_are_matched(convert):
    first = with_var(["A", "B", "A", "C"], gene_ids=[f"{id}.1" for id in IDS[:4]])
    second = with_var(
        ["C", "A", "B", "A"], gene_ids=[f"{id}.{n}" for n, id in enumerate(IDS[3::-1])]
    )
    third = with_var(["A-1", "C", "A", "B"])
    datasets = [
        convert(name, each) for name, each in zip("abc", (first, second, third), strict=True)
    ]
    atlas = daskload.concat(datasets, align="intersection")
    X = first.X.toarray()
    assert atlas.feature_ids == list(IDS[:4])
    assert dense(atlas) == np.vstack([X, X[:, ::-1], X[:, [2, 3, 0, 1]]]).tolist()
    assert dense(datasets[1].like(datasets[0])) == X[:, ::-1].tolist()


def test_repeated_ids_name_the_study_and_a_cure_that_works(convert):
    good = convert("good", with_var(list("abcd"), gene_ids=IDS[:4]))
    study = with_var(list("abcd"), gene_ids=IDS[[0, 1, 1, 3]])
    with pytest.raises(InputError, match=f"twice has several .*{IDS[1]}.*feature_ids=False"):
        daskload.concat([good, convert("twice", study)], align="union")
    cured = convert("cured", study, feature_ids=False)
    assert dense(daskload.concat([good, cured], align="union")) == dense(good) * 2


@pytest.mark.parametrize("align", ["union", "intersection", list(SYMBOLS[:4])])
def test_a_study_without_a_gene_in_common_is_named(convert, align):
    datasets = [convert("human", cells(0, range(4))), convert("mouse", with_var(list("abcd")))]
    with pytest.raises(InputError, match=r"mouse (has|shares) no.*one species"):
        daskload.concat(datasets, align=align)


def test_normalised_values_are_not_joined_to_counts(convert, tmp_path):
    counts, study = convert("counts", cells(0)), as_cellxgene(cells(1))
    with pytest.raises(InputError, match=r'logged holds fractions.*counts holds counts.*"raw/X"'):
        daskload.concat([counts, convert("logged", study)], align="union")
    with pytest.raises(InputError, match=r"logged\.h5ad holds fractions"):
        daskload.convert(tmp_path / "*.h5ad", tmp_path / "both", align="union")
    assert (
        len(daskload.concat([counts, convert("meant", study, columns="X")], align="union")) == 180
    )


def test_all_of_obs(convert):
    study = cells(0, n_cells=3)
    study.obs = study.obs.assign(
        age=pd.array([1, None, 3], "Int64"),
        is_sick=pd.array([None, True, False], "boolean"),
        n=pd.array([4, 5, 6], "Int32"),
        labels=[0.5, 1.5, 2.5],
        note=["x", "y", "z"],
    )
    found = convert("a", study, fields=True).table().to_pandas()
    expected = study.obs.rename(columns={"labels": "source_labels"})
    assert list(found.columns) == ["row_id", *expected.columns]
    for name in "age", "is_sick", "n", "source_labels":
        np.testing.assert_array_equal(found[name], expected[name].astype(float))
    assert (found["n"].dtype, list(found["note"])) == ("int32", ["x", "y", "z"])
    renamed = convert("b", study, fields={"person": "donor", "*": True})
    assert list(renamed.fields) == ["person", *expected.columns[1:]]


def test_columns_that_only_some_files_have_are_told(tmp_path, caplog):
    study = cells(1)
    study.obs["age"] = 3
    paths = [written(cells(0), tmp_path / "a.h5ad"), written(study, tmp_path / "b.h5ad")]
    assert list(daskload.convert(paths, tmp_path / "out", fields=True).fields) == ["donor", "type"]
    assert "Some files lack the columns ['age']" in caplog.text


@pytest.mark.parametrize("kind", ["memory", "csv", "parquet", "jsonl", "arrow", "in place"])
def test_all_other_plain_columns_of_a_table(tmp_path, kind):
    table = pd.DataFrame({"x": [1.0, 2], "y": [0, 1], "site": ["a", "b"], "n": [3, 4]})
    path = tmp_path / f"table.{kind.replace('in place', 'parquet')}"
    if kind == "csv":
        table.to_csv(path, sep=";")
    table["items"] = [[1], [2, 3]]
    if kind == "jsonl":
        table.to_json(path, orient="records", lines=True)
    elif kind == "arrow":
        table.to_feather(path)
    elif kind != "csv":
        table.to_parquet(path)
    keywords = {"columns": ["x"], "label_columns": "y", "fields": True}
    if kind == "in place":
        dataset = daskload.open_parquet(path, **keywords)
    else:
        dataset = daskload.convert(
            table if kind == "memory" else path, tmp_path / "out", **keywords
        )
    assert dataset.table().to_pydict() == {"row_id": [0, 1], "site": ["a", "b"], "n": [3, 4]}
    with pytest.raises(ValueError, match="Say which those are, with columns="):
        daskload.convert(table if kind == "memory" else path, tmp_path / "other", fields=True)


def test_kept_fields_are_null_where_a_study_lacks_them(convert, tmp_path):
    rich = cells(0, n_cells=4)
    rich.obs = rich.obs.assign(age=[30, 40, 50, 60], is_sick=True, organ=["gut", "lung"] * 2)
    bare = convert("bare", cells(1, range(50), n_cells=4), fields=["donor"])
    members = [bare, convert("rich", rich, fields=True)]
    assert list(daskload.concat(members, align="union").fields) == ["donor"]
    atlas = daskload.concat(members, align="union", keep_fields=True)
    atlas = daskload.add_fields(atlas, {"n": np.arange(8)})
    nested = daskload.concat([atlas, atlas.select([7])])
    for each in atlas, nested, daskload.save(atlas, tmp_path / "copy"):
        table = each.table().to_pydict()
        np.testing.assert_array_equal(table["age"][:8], [np.nan] * 4 + [30, 40, 50, 60])
        np.testing.assert_array_equal(table["is_sick"][:8], [np.nan] * 4 + [1] * 4)
        assert table["organ"][:8] == [None] * 4 + ["gut", "lung"] * 2
        assert each.where([("age", "<", 45)]).row_ids.tolist() == [4, 5]
        assert each.where(pc.field("organ").is_null()).row_ids.tolist() == [0, 1, 2, 3]
        assert set(daskload.stats(each, by="organ")) == {None, "gut", "lung"}
        assert sum(int(b.fields["organ"].eq(-1).sum()) for b in Loader(each, 3)) == 4
    halves = [
        each.split([0.5, 0.5], stratify="organ")[0]
        for each in (atlas, daskload.open_dataset(tmp_path / "copy"))
    ]
    assert halves[0].row_ids.tolist() == halves[1].row_ids.tolist()
    assert sorted(halves[0].table("organ")["organ"].to_pylist()[2:]) == ["gut", "lung"]
    assert sum(map(len, atlas.split([0.5, 0.5], groups="organ"))) == 8


def test_versioned_ids_after_many_others_are_all_kept(convert):
    def study(antibodies):
        made = cells(0, range(24))
        ids = [*(f"{id}.3" for id in IDS[:4]), *(f"CD{number}" for number in antibodies)]
        made.var = pd.DataFrame({"gene_ids": ids}, [f"name-{id}" for id in ids])
        return made

    atlas = daskload.concat(
        [convert("a", study(range(20))), convert("b", study(range(1, 21)))], align="union"
    )
    assert atlas.n_features == 25
    assert atlas.to_scipy()[0].sum() == 2 * study(range(20)).X.sum()


@pytest.mark.parametrize(
    ("index", "ids"), [("0 1 2 5", None), ("7 920 3 100500", "7 920 3 100500")]
)
def test_row_numbers_are_no_ids(convert, index, ids):
    dataset = convert("a", with_var(index.split(), gene_name=list("abcd")))
    assert (dataset.feature_names, dataset.feature_ids) == (list("abcd"), ids and ids.split())


def test_two_species_that_share_a_symbol_are_refused(convert):
    mouse = cells(1)
    mouse.var_names = ["G2", *(f"g{number}" for number in range(59))]
    with pytest.raises(InputError, match="mouse shares only 1 of its 60 features"):
        daskload.concat([convert("human", cells(0)), convert("mouse", mouse)], align="union")


def test_counts_and_logarithms_never_meet_in_silence(convert, caplog):
    counts, logged = convert("counts", cells(0)), convert("logged", as_scanpy(cells(1)))
    for join in daskload.concat, daskload.mix, lambda pair: pair[0].like(pair[1]):
        for pair in [counts, logged], [logged, counts]:
            with pytest.raises(InputError, match="logged holds fractions"):
                join(pair)
    with pytest.raises(InputError, match="logged holds fractions"):
        convert("new", cells(2), like=logged)
    with pytest.raises(InputError, match="holds whole counts, and the training data's held fract"):
        daskload.Encoder(logged)(cells(2))
    daskload.concat([counts, convert("chosen", as_scanpy(cells(1)), columns="X")])
    assert "chosen holds fractions" in caplog.text


def test_a_new_study_keeps_its_own_donors_beside_the_known_codes(convert):
    known, new = convert("known", cells(0), fields=True), cells(1, n_cells=2)
    new.obs["donor"] = ["D1", "D9"]
    table = convert("new", new, like=known, fields=True).table().to_pydict()
    assert (table["donor"], table["source_donor"]) == (["D1", None], ["D1", "D9"])


def test_all_columns_of_two_kinds_are_told_at_once(convert):
    first, second = cells(0), cells(1)
    first.obs, second.obs = (
        first.obs.assign(batch=1, age=3.0),
        second.obs.assign(batch="1", age="old"),
    )
    text = convert("text", second, fields=True)
    with pytest.raises(daskload.DatasetError, match=r"'batch' is a number in .*a, .*'age'.*False"):
        daskload.concat([convert("a", first, fields=True), text])
    cured = convert("b", first, fields={"batch": {"category": "batch"}, "age": False, "*": True})
    atlas = daskload.concat([cured, text], keep_fields=True)
    assert (atlas.fields["batch"].categories, atlas.fields["age"].categories) == (["1"], ["old"])


def test_logarithms_in_raw_are_not_taken_for_counts(convert):
    study = as_scanpy(cells(1))
    study.raw = study.copy()
    with pytest.raises(InputError, match=r'old holds fractions.*columns="layers/counts"'):
        daskload.concat([convert("counts", cells(0)), convert("old", study, columns="raw/X")])
