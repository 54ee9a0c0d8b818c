"""svmlight, the Extreme Classification text, and files of label ids."""

import io
import subprocess

import numpy as np
import pytest
from helpers import assert_same, dense, label_lists, random_matrix
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.datasets import dump_svmlight_file

import daskload


@settings(max_examples=40)
@given(st.integers(0, 999), st.integers(20, 200), st.sampled_from(["0-based", "1-based", "xc"]))
def test_against_scikit_learns_writer(convert_text, seed, range_bytes, kind):
    features = random_matrix(9, 7, per_row=1, seed=seed)
    labels = random_matrix(9, 4, per_row=1, seed=seed + 1).sign()
    file = io.BytesIO()
    file.write(b"9 7 4\n" if kind == "xc" else b"# a comment\n")
    dump_svmlight_file(
        features.toarray(), labels.toarray(), file, zero_based=kind != "1-based", multilabel=True
    )
    told = {"n_features": 7, "n_labels": 4, "feature_base": 0 if kind == "0-based" else None}
    name, keywords = ("x.xc", {}) if kind == "xc" else ("x.svm", told)
    stored = convert_text(file.getvalue(), name, range_bytes=range_bytes, **keywords).to_scipy()
    assert_same(stored[0], features)
    assert_same(stored[1], labels)


@pytest.mark.parametrize("range_bytes", [1, None])
def test_untidy_lines(convert_text, range_bytes):
    text = (
        "\ufeff0, 2 qid:7 3:2\t1:1e0 3:.5 # 9:9\r\n\r\n# note\n 2:4\nqid:1 1:3\n1.0,1\n   \n3 1:-1 "
    )
    dataset = convert_text(text, "x.txt", format="svmlight", range_bytes=range_bytes)
    assert dense(dataset) == [[1, 0, 2.5], [0, 4, 0], [3, 0, 0], [0, 0, 0], [-1, 0, 0]]
    assert label_lists(dataset) == [[0, 2], [], [], [1], [3]]


@pytest.mark.parametrize(
    ("targets", "keywords", "n_labels", "expected"),
    [
        ("-1 +1", {}, 1, [[], [0]]),
        ("1 -1.0", {}, 1, [[0], []]),
        ("+1 +1", {}, 1, [[0], [0]]),
        ("1 1", {"n_labels": 1}, 1, [[0], [0]]),
        ("0 1", {}, 2, [[0], [1]]),
        ("1 3", {}, 4, [[1], [3]]),
        ("1 3", {"label_base": 1}, 3, [[0], [2]]),
    ],
)
def test_kinds_of_label(convert_text, targets, keywords, n_labels, expected):
    dataset = convert_text(
        "".join(f"{t} 1:1\n" for t in targets.split()), "x.svm", range_bytes=4, **keywords
    )
    assert (dataset.n_labels, label_lists(dataset)) == (n_labels, expected)


def test_the_index_base_is_never_guessed(convert_text):
    assert dense(convert_text("1 2:1\n", "x.svm")) == [[0, 1]]
    assert dense(convert_text("1 2:1\n", "x.svm", feature_base=0)) == [[0, 0, 1]]


@pytest.mark.parametrize(
    ("text", "name", "keywords", "message"),
    [
        ("1 1:1\n1 0:1\n", "x.svm", {}, "line 2.*feature_base=0"),
        ("1 5:1\n", "x.svm", {"n_features": 4}, "from 1 to 4"),
        ("1 18000000000000000000:1\n", "x.svm", {}, "Feature indices run"),
        (f"1 {2**63 - 1}:1\n", "x.svm", {}, "Hash or renumber"),
        ("0.5 1:1\n", "x.svm", {}, "fractional"),
        ("-1 1:1\n2 1:1\n", "x.svm", {}, "Labels run from 0"),
        ("cat 1:1\n", "x.svm", {}, "starts with its labels"),
        ("1 1:1,5\n", "x.svm", {}, "decimal comma"),
        ("1 1:\n", "x.svm", {}, "not a number"),
        ("1 1:1 2\n", "x.svm", {}, "index:value"),
        ("1 1:1\r2 1:1\r", "x.svm", {}, "carriage return"),
        ("1 3 3\n0 0:1\n", "x.svm", {}, 'format="xc"'),
        ("1 1:2 # a\r0 2:3 # b\r", "x.svm", {}, "carriage return"),
        ("", "x.svm", {}, "holds no rows"),
        ("0 0:1\n", "x.xc", {}, "rows features labels"),
        ("3 2 2\n0 0:1\n", "x.xc", {}, "holds 1 rows, but its header declares 3"),
        ("1 2 2\n2 0:1\n", "x.xc", {}, "Labels run from 0 to 1"),
    ],
)
def test_refusals(convert_text, text, name, keywords, message):
    with pytest.raises(daskload.InputError, match=message):
        convert_text(text, name, **keywords)


def test_blank_lines_of_xc_are_rows_only_if_the_header_counts_them(convert_text):
    assert label_lists(convert_text("3 1 2\n0 0:1\n\n1\n", "x.xc")) == [[0], [], [1]]
    assert label_lists(convert_text("2 1 2\n0 0:1\n\n1\n\n", "x.xc")) == [[0], [1]]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("0,2\n\n1 3\n", [[0, 2], [], [1, 3]]),
        ("\ufeff1\r\n0\r\n2, 2\r\n\r\n", [[1], [0], [2]]),
        ("1\n-1\n1", [[0], [], [0]]),
    ],
)
def test_labels_from_a_file_of_ids_replace_inline_ones(convert_text, tmp_path, text, expected):
    (tmp_path / "y.txt").write_bytes(text.encode())
    dataset = convert_text("0.5 1:1\n" * 3, "x.svm", labels=tmp_path / "y.txt", range_bytes=2)
    assert label_lists(dataset) == expected


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("y.txt", "1\n", "holds 1 rows, but the features have 2"),
        ("y.txt", "a\nb\n", "label ids"),
        ("y.csv", "0,1\n1,0\n", "label_format"),
        ("y.txt", "0 1 0\n1 0 0\n", "a column for each label"),
    ],
)
def test_bad_files_of_ids(tmp_path, name, text, message):
    (tmp_path / name).write_text(text)
    with pytest.raises(daskload.InputError, match=message):
        daskload.convert(np.eye(2), tmp_path / "out", labels=tmp_path / name)


def test_targets_and_queries_as_fields(tmp_path):
    matrix, path = random_matrix(40, 5, per_row=2, seed=1).toarray(), str(tmp_path / "x.svm")
    targets, queries = np.random.default_rng(0).normal(size=40).round(9), np.arange(40) // 7 + 2**40
    dump_svmlight_file(matrix, targets, path, zero_based=False, query_id=queries, comment="made")
    with pytest.raises(daskload.InputError, match=r'fields=\["target"\]'):
        daskload.convert(path, tmp_path / "out")
    fields = {"target": "target", "qid": "qid", "query": {"category": "qid"}}
    dataset = daskload.convert(path, tmp_path / "out", fields=fields, range_bytes=200)
    table = dataset.table(list(fields)).to_pydict()
    assert (table["target"], table["qid"]) == (targets.tolist(), queries.tolist())
    assert (table["query"], dataset.n_labels) == (list(map(str, queries)), None)


def test_relevance_beside_a_query(convert_text):
    text = "2 qid:7 1:1\n0 qid:8 2:1\n"
    assert label_lists(convert_text(text, "x.svm", fields=["qid"])) == [[2], [0]]
    assert label_lists(convert_text(text, "x.svm", fields=["target"], n_labels=3)) == [[2], [0]]
    with pytest.raises(daskload.InputError, match=r"line 3 .*A target is one number"):
        convert_text(text + "1,2 1:1\n", "x.svm", fields=["target"])
    with pytest.raises(daskload.InputError, match=r"row 2 .*has no qid"):
        convert_text(text + "1 1:1\n", "x.svm", fields=["qid"])


@pytest.mark.parametrize("name", ["a1a.t", "heart_scale", "train.txt"])
@pytest.mark.parametrize("start", ["", "# a note\n" * 99, "-1\n"])
def test_it_is_known_by_its_first_lines(convert_text, name, start):
    text = start + "+1 " + " ".join(f"{n}:0.5" for n in range(1, 99)) + " \n"
    assert dense(convert_text(text, name))[-1] == [0.5] * 98


def test_a_folder_of_parts(tmp_path):
    (folder := tmp_path / "job").mkdir()
    files = {"part-00000": "1.0 1:1\n", "part-00001": "", "part-00002": "0.0\n", "_SUCCESS": ""}
    for name, text in files.items():
        (folder / name).write_text(text)
    assert label_lists(daskload.convert(folder, tmp_path / "out")) == [[1], [0]]


def test_the_cure_for_libffm(convert_text):
    text = "1 0:0:1 1:2:0.5\n"
    with pytest.raises(daskload.InputError, match="field:index:value") as refusal:
        convert_text(text, "x.svm")
    script = str(refusal.value).split("sed -E '")[1].split("'")[0]
    mended = subprocess.run(["sed", "-E", script], input=text, capture_output=True, text=True)
    assert dense(convert_text(mended.stdout, "x.svm", feature_base=0)) == [[1, 0, 0.5]]


@pytest.mark.parametrize(
    ("name", "text"), [("x.svm", "# a\r1 1:1\r"), ("x.xc", "# a\r1 1 1\r0 0:1\r")]
)
def test_a_comment_that_would_swallow_the_rows(convert_text, name, text):
    with pytest.raises(daskload.InputError, match="line ends"):
        convert_text(text, name)
    assert dense(convert_text(text.replace("\r", "\n"), name)) == [[1]]


@pytest.mark.parametrize("zero_based", [True, False])
def test_scikit_learns_comment_gives_the_index_base(tmp_path, zero_based):
    matrix, paths = np.array([[0, 1, 0], [0, 0, 2.5]]), [str(tmp_path / f"{n}.svm") for n in "ab"]
    dump_svmlight_file(matrix, [0, 1], paths[0], zero_based=zero_based, comment="today")
    dump_svmlight_file(matrix, [0, 1], paths[1], zero_based=True, comment="tomorrow")
    assert dense(daskload.convert(paths, tmp_path / "out")) == matrix.tolist() * 2


def test_a_file_that_does_not_state_its_base_beside_one_that_does(tmp_path):
    matrix, paths = np.array([[0, 1, 0], [0, 0, 2.5]]), [str(tmp_path / f"{n}.svm") for n in "ab"]
    dump_svmlight_file(matrix, [0, 1], paths[0], comment="today")
    dump_svmlight_file(matrix, [0, 1], paths[1])
    with pytest.raises(daskload.InputError, match=r"b.svm does not say.*feature_base=0"):
        daskload.convert(paths, tmp_path / "out")
    assert dense(daskload.convert(paths, tmp_path / "out", feature_base=0)) == matrix.tolist() * 2


@pytest.mark.parametrize(
    ("text", "labels"), [("1:0.5 2:3\n", [[1]]), ("1:2 2:3\n-1:0.5 2:3\n", [[0], []])]
)
def test_xgboosts_weights_are_not_features(convert_text, text, labels):
    with pytest.raises(daskload.InputError, match=r"line 1 .*label:weight") as refusal:
        convert_text(text, "train.txt")
    script = str(refusal.value).split("sed -E '")[1].split("'")[0]
    mended = subprocess.run(["sed", "-E", script], input=text, capture_output=True, text=True)
    dataset = convert_text(mended.stdout, "train.txt")
    assert (dense(dataset)[0], label_lists(dataset)) == ([0, 3], labels)


def test_rows_without_labels_that_could_have_weights(convert_text):
    for text, keywords in [("1:0.5 2:3\n", {"n_labels": 0}), (" 1:0.5 2:3\n", {})]:
        dataset = convert_text(text, "x.svm", **keywords)
        assert (dense(dataset), dataset.n_labels or 0) == ([[0.5, 3]], 0)
    assert dense(convert_text("1:0.5 2:3\n", "x.svm", labels=[4])) == [[0.5, 3]]
    with pytest.raises(daskload.InputError, match=r"label:weight.*with a space"):
        convert_text("1:0.5 1:3\n", "x.svm", labels=[4])


@pytest.mark.parametrize(("suffix", "header"), [("svm", ""), ("xc", "2 2 2\n")])
def test_a_day_of_only_yes_beside_a_day_of_yes_and_no(tmp_path, suffix, header):
    (tmp_path / f"1.{suffix}").write_text(header + "1 1:1\n1 1:2\n")
    (tmp_path / f"2.{suffix}").write_text(header + "-1 1:1\n1 1:2\n")
    dataset = daskload.convert(tmp_path / f"*.{suffix}", tmp_path / "out")
    assert (dataset.n_labels, label_lists(dataset)) == (1, [[0], [0], [], [0]])


@pytest.mark.parametrize("spec", ["qid", {"category": "qid"}])
def test_a_file_without_queries_is_not_made_one_query(convert_text, spec):
    with pytest.raises(daskload.InputError, match=r"row 0 .*has no qid.*add_fields") as refusal:
        convert_text("1 1:1\n0 1:2\n", "x.svm", fields={"query": spec})
    assert "fill" not in str(refusal.value)


def test_xgboosts_weights_on_only_some_lines_are_refused(convert_text):
    with pytest.raises(daskload.InputError, match=r"line 1 .*label:weight.*with a space"):
        convert_text("1:5 2:3\n0 1:1 3:1\n0 3:1\n", "x.svm")
    assert label_lists(convert_text(" 1:5 2:3\n1 1:1 3:1\n0 3:1\n", "x.svm")) == [[], [1], [0]]
