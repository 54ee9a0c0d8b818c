"""Words and named columns, against scikit-learn's vectorizers."""

import json

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from click.testing import CliRunner
from scipy import sparse
from sklearn.feature_extraction import DictVectorizer, FeatureHasher
from sklearn.feature_extraction.text import CountVectorizer, HashingVectorizer, TfidfVectorizer
from sklearn.preprocessing import MultiLabelBinarizer

import daskload
from daskload import InputError, steps
from daskload.cli.main import main
from daskload.core import categories
from daskload.formats.text.words import ngrams_in
from daskload.jobs.vocabulary.merge import Merge

# Letters that lower to another length, to two characters or by their place; marks; other digits.
LETTERS = [*"abAB_19", *"äÄßẞİıΣσςΑȺǅ", *"文字あ한ह", "\u093f", "\u0307", "²", "Ⅷ", "٣", "𐐀", "😀"]
GAPS = [*"     .,-'\"|#\t\n\0", "\u00a0", "\u200d", "\u2028"]
TITLES = ["Perch in the Baltic", None, "The perch, THE pike", "", "a b c", "Pike and zander 2024"]
TAGS = ["fish|sea", "", "fish | lake", None, "sea", "fish|fish"]


def drawn_texts(seed, n, gaps=GAPS):
    rng = np.random.default_rng(seed)
    words = [
        "".join(LETTERS[i] for i in rng.integers(len(LETTERS), size=k % 4 + 1)) for k in range(90)
    ]
    return [
        "".join(
            words[w % 90] + gaps[rng.integers(len(gaps))] for w in rng.zipf(1.3, rng.integers(9))
        )
        for _ in range(n)
    ]


def features(dataset):
    return dataset.to_scipy()[0]


def assert_equal(matrix, expected):
    assert matrix.shape == expected.shape
    assert abs(sparse.csr_array(matrix) - sparse.csr_array(expected)).max() < 1e-6


def assert_as_vectorized(dataset, vectorizer, texts):
    assert_equal(features(dataset), vectorizer.fit_transform([text or "" for text in texts]))
    assert dataset.feature_names == vectorizer.get_feature_names_out().tolist()


def saved(folder, kind, name="table", **columns):
    """Writes a table in one of the formats, as its usual writer does."""
    table, path = pa.table(columns), folder / f"{name}.{kind}"
    if kind == "parquet":
        pq.write_table(table, path, row_group_size=50)
    elif kind == "arrow":
        with pa.ipc.new_file(path, table.schema) as writer:
            writer.write_table(table, 50)
    elif kind == "jsonl":
        path.write_text("".join(json.dumps(row) + "\n" for row in table.to_pylist()))
    elif kind == "csv":
        table.to_pandas().to_csv(path, index=False)
    else:
        return table.to_pandas() if kind == "pandas" else table
    return path


KINDS = ["parquet", "arrow", "jsonl", "csv", "pandas", "memory"]


def test_every_character_is_lowered_and_cut_as_by_scikit_learn():
    codes = [code for code in range(0x110000) if not 0xD800 <= code < 0xE000]
    for some in [c for c in codes if chr(c) not in "Σİ"], codes[:1000]:
        text = " ".join(f"x{chr(code)}" for code in some)
        _, words = ngrams_in(pa.array([text], pa.large_string()), 1)
        assert words.to_pylist() == CountVectorizer().build_analyzer()(text)


@pytest.mark.parametrize("seed", range(len(KINDS)))
def test_words_equal_count_vectorizers_at_any_block_size(seed, tmp_path):
    kind = KINDS[seed]
    texts = drawn_texts(seed, 300, GAPS if kind != "csv" else [g for g in GAPS if g != "\0"])
    source = saved(tmp_path, kind, id=np.arange(300), text=texts)
    for ngrams, min_count, n_bytes in (1, 1, None), (2, 1, 4000), (3, 2, 20_000):
        dataset = daskload.convert(
            source,
            tmp_path / str(ngrams),
            columns={"words": "text", "ngrams": ngrams, "min_count": min_count},
            range_bytes=n_bytes and n_bytes // 2,
            part_bytes=n_bytes,
            scheduler=["threads", "synchronous"][seed % 2],
        )
        vectorizer = CountVectorizer(ngram_range=(1, ngrams), min_df=min_count)
        assert_as_vectorized(dataset, vectorizer, texts)


@pytest.mark.integration
@pytest.mark.parametrize("scheduler", ["processes", "client"])
def test_other_processes_count_and_look_up_alike(scheduler, request, tmp_path):
    scheduler = request.getfixturevalue(scheduler) if scheduler == "client" else scheduler
    texts = [f"{text} w{n} v{n}" for n, text in enumerate(drawn_texts(0, 3000))]
    source = saved(tmp_path, "jsonl", text=texts)
    keywords = {"scheduler": scheduler, "range_bytes": 60_000, "part_bytes": 300_000}
    columns = {"words": "text", "ngrams": 2}
    train = daskload.convert(source, tmp_path / "train", columns=columns, **keywords)
    again = daskload.convert(source, tmp_path / "again", like=train, **keywords)
    for dataset in train, again:
        assert_as_vectorized(dataset, CountVectorizer(ngram_range=(1, 2)), texts)


@pytest.mark.parametrize("limit", [1, 7, 40, 10**6])
def test_max_columns_keeps_the_commonest_and_of_equals_the_first(limit, tmp_path):
    texts = drawn_texts(7, 200)
    vectorizer = CountVectorizer(min_df=2)
    counts = vectorizer.fit_transform(texts)
    kept = np.sort(np.argsort(-np.asarray(counts.sum(axis=0))[0], kind="stable")[:limit])
    columns = {"words": "text", "min_count": 2, "max_columns": limit}
    dataset = daskload.convert({"text": texts}, tmp_path, columns=columns, part_bytes=3000)
    assert dataset.feature_names == vectorizer.get_feature_names_out()[kept].tolist()
    assert_equal(features(dataset), counts[:, kept])


def test_ngrams_do_not_span_columns_and_a_row_counts_once(tmp_path):
    table = {"a": ["red fox", "red"], "b": [["red fox", "fox den"], None]}
    columns = {"words": ["a", "b"], "ngrams": 2}
    dataset = daskload.convert(table, tmp_path / "all", columns=columns)
    assert dataset.feature_names == ["den", "fox", "fox den", "red", "red fox"]
    assert features(dataset).toarray().tolist() == [[1, 3, 1, 2, 2], [0, 0, 0, 1, 0]]
    common = daskload.convert(table, tmp_path / "common", columns=columns | {"min_count": 2})
    assert common.feature_names == ["red"]


@pytest.mark.parametrize("kind", KINDS)
def test_a_test_file_and_an_encoder_get_the_training_columns(kind, tmp_path, caplog):
    train = daskload.convert(
        saved(tmp_path, kind, tags=TAGS, title=TITLES, n=range(6)),
        tmp_path / "train",
        columns={"words": "title", "ngrams": 2},
        label_columns={"indices": "tags", "separator": "|"},
    )
    assert train.label_names == ["fish", "lake", "sea"]
    expected = [["fish", "sea"], [], ["fish", "lake"], [], ["sea"], ["fish"]]
    assert_equal(train.to_scipy()[1], MultiLabelBinarizer().fit_transform(expected))

    new = ["the perch of Lake Saimaa", "2024"]
    vectorizer = TfidfVectorizer(ngram_range=(1, 2)).fit([title or "" for title in TITLES])
    fitted = steps.fit(train, [steps.Tfidf()])
    source = saved(tmp_path, kind, "test", headline=new, tags=["lake|river", "sea"])
    test = daskload.convert(source, tmp_path / "test", like=train, columns="headline")
    assert "has 6 word(s) or value(s) that are not in the vocabulary" in caplog.text
    assert test.feature_names == train.feature_names
    assert test.to_scipy()[1].toarray().tolist() == [[0, 1, 0], [0, 0, 1]]
    assert_equal(steps.apply(fitted, features(test)), vectorizer.transform(new))

    daskload.Encoder(train, fitted).save(tmp_path / "encoder")
    encoder = daskload.Encoder.load(tmp_path / "encoder")
    batch = encoder([{"title": new[0], "tags": "lake|river"}, {"title": 2024, "tags": ["sea"]}])
    assert_equal(batch.features, vectorizer.transform(new))
    assert batch.labels.toarray().tolist() == [[0, 1, 0], [0, 0, 1]]
    assert encoder([{"title": None}]).features.nnz == 0


@pytest.mark.parametrize("kind", KINDS)
def test_hashed_words_equal_hashing_vectorizers(kind, tmp_path):
    columns = {"words": "title", "ngrams": 2, "n_columns": 64}
    dataset = daskload.convert(
        saved(tmp_path, kind, title=TITLES, n=range(6)), tmp_path / "d", columns=columns
    )
    vectorizer = HashingVectorizer(
        n_features=64, ngram_range=(1, 2), alternate_sign=False, norm=None
    )
    expected = vectorizer.transform([title or "" for title in TITLES])
    assert_equal(features(dataset), expected)
    assert_equal(daskload.Encoder(dataset)([{"title": t} for t in TITLES]).features, expected)


@pytest.mark.parametrize("kind", KINDS)
def test_vocabularies_and_numbers_stand_side_by_side_under_their_names(kind, tmp_path):
    table = {"price": [2.5, None, 0.0], "title": ["red fox", "fox", None], "shop": [7, 12, None]}
    columns = [{"number": "price", "fill": -1}, {"words": "title"}, {"indices": "shop"}]
    dataset = daskload.convert(saved(tmp_path, kind, **table), tmp_path / "d", columns=columns)
    assert dataset.feature_names == ["price", "title=fox", "title=red", "shop=12", "shop=7"]
    expected = [[2.5, 1, 1, 0, 1], [-1, 1, 0, 1, 0], [0, 0, 0, 0, 0]]
    assert features(dataset).toarray().tolist() == expected
    again = daskload.convert(saved(tmp_path, "csv", "again", **table), tmp_path / "e", like=dataset)
    assert features(again).toarray().tolist() == expected
    assert (
        daskload.Encoder(dataset)(pa.table(table).to_pylist()).features.toarray().tolist()
        == expected
    )


ROWS = [{"b": 2.0, "a": 0.5}, {}, {"c": 3.0}]


@pytest.mark.parametrize(
    ("table", "columns"),
    [
        ({"i": [list(r) for r in ROWS], "v": [list(r.values()) for r in ROWS]}, {"values": "v"}),
        ({"i": ["b a", None, "c"], "v": ["2  0.5", "", "3"]}, {"values": "v", "separator": " "}),
        (
            {"i": ["['b', 'a']", "[]", '["c"]'], "v": ["[2, .5]", "[]", "3"]},
            {"values": "v", "separator": ","},
        ),
        ({"i": pa.array([list(r.items()) for r in ROWS], pa.map_(pa.string(), pa.float64()))}, {}),
    ],
)
def test_strings_with_values_equal_dict_vectorizers(table, columns, tmp_path):
    dataset = daskload.convert(table, tmp_path, columns={"indices": "i", **columns})
    assert dataset.feature_names == ["a", "b", "c"]
    assert_equal(features(dataset), DictVectorizer().fit_transform(ROWS))
    assert_equal(daskload.Encoder(dataset)(pa.table(table)).features, features(dataset))


def test_a_csv_column_of_integers_is_indices_unless_the_training_file_had_strings(tmp_path):
    (tmp_path / "ids.csv").write_text("item,rating\n3,4.5\n1,2\n")
    (tmp_path / "names.csv").write_text("item,rating\n3,1\nguest,2\n")
    columns = {"indices": "item", "values": "rating"}
    ids = daskload.convert(tmp_path / "ids.csv", tmp_path / "a", columns=columns)
    assert features(ids).toarray().tolist() == [[0, 0, 0, 4.5], [0, 2, 0, 0]]
    names = daskload.convert(tmp_path / "names.csv", tmp_path / "b", columns=columns)
    like = daskload.convert(tmp_path / "ids.csv", tmp_path / "c", like=names)
    assert like.feature_names == ["3", "guest"]
    assert features(like).toarray().tolist() == [[4.5, 0], [0, 0]]
    assert daskload.Encoder(names)([{"item": 3, "rating": 5}]).features.toarray().tolist() == [
        [5, 0]
    ]
    with pytest.raises(InputError, match="have no names"):
        daskload.convert(tmp_path / "names.csv", tmp_path / "d", like=ids)


@pytest.mark.parametrize(
    ("cells", "keywords", "names"),
    [
        (["10|2", "0"], {}, list(range(11))),
        (["3|2", "1"], {"label_base": 1, "n_labels": 4}, [1, 2, 3, 4]),
        (["2024|999", "2024"], {}, [999, 2024]),
    ],
)
def test_separated_ids_keep_their_columns(cells, keywords, names, tmp_path):
    source = saved(tmp_path, "csv", x=[1, 2], y=cells)
    labels = {"indices": "y", "separator": "|"}
    dataset = daskload.convert(source, tmp_path / "d", label_columns=labels, **keywords)
    assert dataset.label_names == list(map(str, names))
    lists = [list(map(int, cell.split("|"))) for cell in cells]
    assert_equal(dataset.to_scipy()[1], MultiLabelBinarizer(classes=names).fit_transform(lists))


def test_labels_that_look_like_lists_are_pointed_out(tmp_path, caplog):
    daskload.convert({"x": [1, 2], "y": ["a|b", "a|c"]}, tmp_path, label_columns="y")
    assert "'separator': '|'" in caplog.text


@pytest.mark.parametrize("kind", ["parquet", "csv", "jsonl"])
def test_an_item_and_a_history_share_a_hash(kind, tmp_path):
    table = {"item": [7, 9], "seen": ["9;7;7", None]}
    fields = {
        "item": {"hash": "item", "n_columns": 99},
        "seen": {"hash": {"item": "seen"}, "n_columns": 99, "separator": ";"},
    }
    dataset = daskload.convert(
        saved(tmp_path, kind, **table), tmp_path / "d", columns=[], fields=fields
    )
    hasher = FeatureHasher(99, input_type="string", alternate_sign=False)
    [stored] = daskload.batches(dataset, 9, shuffle=False)
    for batch in stored, daskload.Encoder(dataset)(pa.table(table).to_pylist()):
        assert batch.features.shape == (2, 0)
        assert_equal(batch.fields["item"], hasher.transform([["item=7"], ["item=9"]]))
        assert_equal(batch.fields["seen"], hasher.transform([["item=9", "item=7", "item=7"], []]))


def test_a_field_has_a_vocabulary_however_it_is_made(tmp_path):
    source = saved(tmp_path, "parquet", x=np.ones(6), title=TITLES, tags=TAGS)
    fields = {"words": {"words": "title"}, "tags": {"indices": "tags", "separator": "|"}}
    converted = daskload.convert(source, tmp_path / "a", columns="x", fields=fields)
    vectorizer = CountVectorizer()
    expected = vectorizer.fit_transform([title or "" for title in TITLES])
    for dataset in (
        converted,
        daskload.convert(source, tmp_path / "b", like=converted),
        daskload.open_parquet(source, columns="x", fields=fields),
        daskload.open_parquet(source, like=converted),
        daskload.add_fields(
            daskload.convert(source, tmp_path / "c", columns="x"), source, fields=fields
        ),
    ):
        [batch] = daskload.batches(dataset, 9, shuffle=False)
        assert_equal(batch.fields["words"], expected)
        assert list(dataset.fields["words"].categories) == list(vectorizer.get_feature_names_out())
        assert list(dataset.fields["tags"].categories) == ["fish", "lake", "sea"]
        encoded = daskload.Encoder(dataset)(pq.read_table(source).to_pylist())
        assert_equal(encoded.fields["words"], expected)
        assert_equal(encoded.fields["tags"], batch.fields["tags"])


def test_words_are_read_in_place_and_by_a_given_vocabulary(tmp_path):
    source = saved(tmp_path, "parquet", title=TITLES)
    opened = daskload.open_parquet(source, columns={"words": "title"})
    assert_as_vectorized(opened, CountVectorizer(), TITLES)
    assert_as_vectorized(daskload.open_parquet(source, like=opened), CountVectorizer(), TITLES)
    names = ["pike", "cod", "perch"]
    given = daskload.convert(
        source, tmp_path / "d", columns={"words": "title"}, feature_names=names
    )
    assert_as_vectorized(given, CountVectorizer(vocabulary=names), TITLES)
    assert_as_vectorized(
        daskload.convert(source, tmp_path / "e", like=given),
        CountVectorizer(vocabulary=names),
        TITLES,
    )


@pytest.mark.parametrize("kind", KINDS)
def test_a_fill_stands_for_empty_cells_which_are_otherwise_refused(kind, tmp_path):
    source = saved(tmp_path, kind, a=[1, None, 3], b=[None, 2.5, 0], c=[4, 5, 6], s=list("xyx"))
    with pytest.raises(InputError, match=r"'a'.*'fill': 0"):
        daskload.convert(source, tmp_path / "no", columns=["a", "c"])
    columns = ["c", {"dense": ["a", "b"], "fill": 0.5}]
    dataset = daskload.convert(source, tmp_path / "d", columns=columns)
    expected = [[4, 1, 0.5], [5, 0.5, 2.5], [6, 3, 0]]
    assert (features(dataset).toarray().tolist(), dataset.feature_names) == (expected, list("cab"))
    assert daskload.Encoder(dataset)(
        [{"a": None, "b": 2.5, "c": 5}]
    ).features.toarray().tolist() == [expected[1]]
    hashed = daskload.convert(
        source, tmp_path / "h", columns=[*columns, {"hash": "s", "n_columns": 4}]
    )
    assert features(hashed)[:, :3].toarray().tolist() == expected


@pytest.mark.parametrize("kind", [*KINDS, "in place"])
def test_a_dataset_without_features(kind, tmp_path):
    source = saved(tmp_path, kind.replace("in place", "parquet"), y=[0, 1, 1], site=list("aba"))
    keywords = {"columns": [], "label_columns": "y", "n_labels": 1, "fields": ["site"]}
    if kind == "in place":
        dataset = daskload.open_parquet(source, **keywords)
    else:
        dataset = daskload.convert(source, tmp_path / "d", **keywords)
    like = daskload.convert(source, tmp_path / "like", like=dataset)
    for each in dataset, like, daskload.save(dataset, tmp_path / "copy"):
        [batch] = daskload.batches(each, 9, shuffle=False)
        assert (each.n_features, batch.features.shape, features(each).shape) == (0, (3, 0), (3, 0))
        assert batch.fields["site"].tolist() == [0, 1, 0]
        assert batch.labels.toarray().tolist() == [[0], [1], [1]]


def test_names_for_a_file_without_a_header_also_serve_one_without_the_labels(tmp_path):
    files = {
        "train.txt": "1\t5\tab\n0\t\tcd\n",
        "test.txt": "\tcd\n7\tab\n",
        "titled.txt": "site\tn\ncd\t\nab\t7\n",
        "wide.txt": "1\t2\t3\t4\n",
    }
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    train = daskload.convert(
        tmp_path / "train.txt",
        tmp_path / "train",
        header=["y", "n", "site"],
        columns={"number": "n", "fill": -1},
        label_columns="y",
        n_labels=1,
        fields=["site"],
    )
    assert (features(train).toarray().tolist(), train.feature_names) == ([[5], [-1]], ["n"])
    for name in "test", "titled":
        test = daskload.convert(tmp_path / f"{name}.txt", tmp_path / name, like=train)
        [batch] = daskload.batches(test, 9, shuffle=False)
        assert batch.features.toarray().tolist() == [[-1], [7]]
        assert (batch.fields["site"].tolist(), batch.labels) == ([1, 0], None)
    with pytest.raises(InputError, match=r"wide\.txt has 4 columns, and header= has 3 names"):
        daskload.convert(tmp_path / "wide.txt", tmp_path / "wide", like=train)


def test_a_frame_may_have_columns_that_arrow_cannot_read(tmp_path):
    frame = pd.DataFrame({"title": ["red fox", "den"], "junk": [object(), 1]})
    assert len(daskload.convert([frame, frame], tmp_path / "a", columns={"words": "title"})) == 4
    with pytest.raises(InputError, match="column 'junk' cannot be read"):
        daskload.convert(frame, tmp_path / "b", columns={"words": "junk"})


@pytest.mark.parametrize(
    ("texts", "more", "message"),
    [
        (["red", "fox"], {"min_count": 2}, "column 't': no word is left.* 2 is in 2 rows. Lower"),
        (["a", None], {}, "column 't': no row has a word"),
        (["aa bb cc", "dd"], {}, "column 't': the vocabulary has over 3 entries.*'max_columns'"),
        ([b"ok", b"caf\xe9"], {}, r"row 1 \(counting from 0\), column 't'.*UTF-8"),
        ([{"a": 1}, {"a": 2}], {}, "column 't' holds struct"),
    ],
)
def test_bad_text_is_refused_by_its_place(texts, more, message, tmp_path, monkeypatch):
    monkeypatch.setattr(categories, "MAX_CATEGORIES", 3)
    with pytest.raises(InputError, match=f"table.parquet.*{message}"):
        daskload.convert(
            saved(tmp_path, "parquet", t=texts), tmp_path / "d", columns={"words": "t", **more}
        )


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"columns": {"words": "t", "ngrams": (1, 2)}}, "the longest n-gram"),
        ({"columns": {"words": "t", "min_df": 2}}, "has 'min_df'"),
        ({"columns": {"words": "t", "n_columns": 8, "min_count": 2}}, "has 'min_count'"),
        ({"columns": [{"words": "t"}, {"hash": "t", "n_columns": 8}]}, "Make one of them a field"),
        ({"columns": [{"words": "t"}, {"indices": "t"}]}, "the same names"),
        ({"columns": {"words": "t"}, "n_features": 9}, "'max_columns'"),
        ({"columns": [], "label_columns": {"words": "t"}}, "'separator'"),
        ({"columns": [], "fields": {"f": {"indices": "t", "n_columns": 9}}}, "'max_columns'"),
        ({"columns": ["t"]}, "{'words': column}"),
    ],
)
def test_a_mistaken_choice_is_refused_with_its_cure(keywords, message, tmp_path):
    with pytest.raises((ValueError, TypeError), match=message):
        daskload.convert({"t": ["red fox"]}, tmp_path, **keywords)


def test_other_ngrams_than_the_training_files_are_refused(tmp_path):
    train = daskload.convert(
        {"t": ["red fox"]}, tmp_path / "a", columns={"words": "t", "ngrams": 2}
    )
    with pytest.raises(InputError, match=r"up to 1 word.*not n-grams of up to 2"):
        daskload.convert(
            {"t": ["red"]}, tmp_path / "b", like=train, columns={"words": "t", "ngrams": 1}
        )


def test_the_command_line_takes_words_names_and_separators(tmp_path):
    (tmp_path / "raw.txt").write_text("a,b\tred fox\nb\tthe red fox\n")
    arguments = ["convert", str(tmp_path / "raw.txt"), str(tmp_path / "d"), "--names", "tags,title"]
    arguments += ["--columns", "words=title,ngrams=2,min_count=2"]
    arguments += ["--label-columns", "indices=tags,separator=,"]
    for more in ["--dry-run"], []:
        assert CliRunner().invoke(main, [*arguments, *more]).exit_code == 0
    dataset = daskload.open_dataset(tmp_path / "d")
    assert (dataset.feature_names, dataset.label_names) == (["fox", "red", "red fox"], ["a", "b"])


@pytest.mark.slow
@pytest.mark.parametrize(("ngrams", "min_count"), [(1, 1), (1, 2), (2, 1), (2, 3)])
def test_real_titles_equal_scikit_learns(ngrams, min_count, real_data, tmp_path):
    files = [real_data / "finna" / f"{name}.tsv.zst" for name in ("train", "test")]
    frames = [pd.read_csv(pa.input_stream(f), sep="\t", keep_default_na=False) for f in files]
    columns = {"words": "title", "ngrams": ngrams, "min_count": min_count}
    labels = {"indices": "subjects", "separator": "|"}
    train = daskload.convert(files[0], tmp_path / "train", columns=columns, label_columns=labels)
    settings = {"ngram_range": (1, ngrams), "min_df": min_count}
    assert_as_vectorized(train, CountVectorizer(**settings), frames[0]["title"])
    tags = MultiLabelBinarizer(sparse_output=True).fit_transform(
        frames[0]["subjects"].str.split("|")
    )
    assert_equal(train.to_scipy()[1], tags)

    test = daskload.convert(files[1], tmp_path / "test", like=train)
    expected = TfidfVectorizer(**settings).fit(frames[0]["title"]).transform(frames[1]["title"])
    assert_equal(steps.apply(steps.fit(train, [steps.Tfidf()]), features(test)), expected)


def test_dropped_categories_do_not_become_one_group_of_a_split(tmp_path):
    users = daskload.convert(
        {"user": list("aabbcdef")}, tmp_path / "a", columns=[], fields=["user"]
    )
    copy = daskload.transform(users, tmp_path / "b", [steps.DropRareCategories(["user"], 2)])
    with pytest.raises(ValueError, match="makes one group"):
        copy.split([0.5, 0.5], groups="user")


def test_a_renaming_in_another_form_is_refused_and_not_read_as_nothing(tmp_path):
    columns = [{"words": "t"}, {"number": "p", "fill": 0}]
    train = daskload.convert({"t": ["red fox"], "p": [1]}, tmp_path / "a", columns=columns)
    new = {"title": ["red"], "p": [2]}
    for given in {"words": "title"}, [{"words": "title"}, "p"]:
        with pytest.raises(InputError, match="change only the columns' names"):
            daskload.convert(new, tmp_path / "b", like=train, columns=given)
    test = daskload.convert(
        new, tmp_path / "b", like=train, columns=[{"words": "title"}, columns[1]]
    )
    assert features(test).toarray().tolist() == [[0, 1, 2]]


@pytest.mark.parametrize("columns", [{"indices": "t"}, {"words": "t", "ngrams": 2}])
def test_datasets_of_other_tokens_do_not_meet(columns, tmp_path):
    words = daskload.convert({"t": ["red fox"]}, tmp_path / "a", columns={"words": "t"})
    other = daskload.convert({"t": ["red", "red fox"]}, tmp_path / "b", columns=columns)
    for meet in other.like, lambda model: daskload.concat([model, other]):
        with pytest.raises(InputError, match="its 'features' count"):
            meet(words)


def test_a_cells_tokens_do_not_depend_on_its_neighbours(tmp_path):
    cells = ["'cool' x", "[deleted]", "['a b' 'c']", "[1 2]"]
    dataset = daskload.convert(
        {"t": cells}, tmp_path / "a", columns={"indices": "t", "separator": " "}
    )
    assert dataset.feature_names == ["'cool'", "1", "2", "[deleted]", "a b", "c", "x"]
    cells = ["['Smith, J', \"it's\"]", "[a b, c]", "'d',e"]
    dataset = daskload.convert(
        {"t": cells}, tmp_path / "b", columns={"indices": "t", "separator": ","}
    )
    assert dataset.feature_names == ["'d'", "Smith, J", "a b", "c", "e", "it's"]


def test_a_repeated_string_is_1_and_a_value_of_0_is_no_token(tmp_path):
    records = [{"t": ["a", "b", "a"], "v": [0, 2, 0], "p": 5}]
    beside = daskload.convert(records, tmp_path / "a", columns=[{"indices": "t"}, "p"])
    assert features(beside).toarray().tolist() == [[1, 1, 5]]
    assert daskload.Encoder(beside)(records).features.toarray().tolist() == [[1, 1, 5]]
    columns = {"indices": "t", "values": "v", "max_columns": 1}
    assert daskload.convert(records, tmp_path / "b", columns=columns).feature_names == ["b"]


def test_merges_stay_small_when_the_lists_are_many_and_short(tmp_path, monkeypatch):
    sizes = []
    call = Merge.__call__
    monkeypatch.setattr(Merge, "__call__", lambda self: sizes.append(self.n_bytes) or call(self))
    ids = np.random.default_rng(0).integers(10**9, size=(12, 3000))
    tables = [pa.table({"id": each}) for each in ids]
    columns = {"indices": "id", "min_count": 1}
    dataset = daskload.convert(tables, tmp_path, columns=columns, part_bytes=2**20)
    assert dataset.feature_names == sorted(set(map(str, ids.ravel())))
    assert max(sizes) < sum(sizes) / 3


@pytest.mark.parametrize("name", ["new.tsv", "new.csv"])
def test_a_lone_column_of_text_is_not_split_at_its_commas(name, tmp_path):
    texts = ["history, Finland", "art, design"]
    (tmp_path / name).write_text("\n".join(["title", *texts]))
    dataset = daskload.convert(tmp_path / name, tmp_path / "a", columns={"words": "title"})
    assert_as_vectorized(dataset, CountVectorizer(), texts)

    (tmp_path / "train").write_text("".join(f"tag\t{text}\n" for text in texts))
    keywords = {"header": ["y", "title"], "columns": {"words": "title"}, "label_columns": "y"}
    train = daskload.convert(tmp_path / "train", tmp_path / "b", **keywords)
    (tmp_path / name).write_text("\n".join(texts))
    test = daskload.convert(tmp_path / name, tmp_path / "c", like=train)
    assert_as_vectorized(test, CountVectorizer(), texts)


@pytest.mark.parametrize("first", ["csv", "pandas"])
def test_a_frame_and_its_records_get_the_columns_and_codes_of_the_training_source(first, tmp_path):
    frame = pd.DataFrame({"s": [" a", "b"], "f": [1.0, 2.5], "b": [True, False]})
    frame["day"] = pd.to_datetime(["2024-01-01", "2024-02-03"])
    frame.to_csv(tmp_path / "train.csv", index=False)
    fields = {f"{name}_code": {"category": name} for name in frame}
    if first == "csv":
        fields["hashed"] = {"hash": list(frame), "n_columns": 999}
    source = tmp_path / "train.csv" if first == "csv" else frame
    columns = [{"indices": name} for name in "sfb" if first == "csv" or name == "s"]
    train = daskload.convert(source, tmp_path / "train", columns=columns, fields=fields)
    [expected] = daskload.batches(train, 9, shuffle=False)
    encoder = daskload.Encoder(train)
    [like] = daskload.batches(
        daskload.convert(frame, tmp_path / "like", like=train), 9, shuffle=False
    )
    for batch in like, encoder(frame), encoder(frame.to_dict("records")):
        assert_equal(batch.features, expected.features)
        for name in fields:
            assert abs(batch.fields[name] - expected.fields[name]).max() == 0


def test_a_source_with_none_of_the_fields_is_refused(tmp_path):
    train = daskload.convert({"site": ["a"]}, tmp_path / "a", columns=[], fields=["site"])
    with pytest.raises(InputError, match=r"none of the columns.*header="):
        daskload.convert({"other": ["a"]}, tmp_path / "b", like=train)
    with pytest.raises(InputError, match="none of the columns"):
        daskload.Encoder(train)([{"other": "a"}])


def test_a_cell_that_is_no_number_is_named_and_loose_accents_are_logged(tmp_path, caplog):
    columns = [{"words": "t"}, {"number": "p", "fill": 0}]
    (tmp_path / "a.csv").write_text("t,p\nZu\u0308rich,1\nBern,\nChur,3 kg\n")
    with pytest.raises(InputError, match=r"line 4 .*Column 'p' holds '3 kg'"):
        daskload.convert(tmp_path / "a.csv", tmp_path / "a", columns=columns)
    daskload.convert(tmp_path / "a.csv", tmp_path / "a", columns=columns[0])
    assert "NFC" in caplog.text
