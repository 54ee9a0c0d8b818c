"""MatrixMarket in all its kinds, as people really save it."""

import bz2
import gzip
import io
import lzma
import tarfile
from functools import partial

import numpy as np
import pyarrow as pa
import pytest
import scipy.io
import scipy.sparse as sp
from helpers import assert_same, dense, label_lists, random_matrix, write_mtx
from hypothesis import given, settings
from hypothesis import strategies as st

import daskload
from daskload.formats.text import files as text


def mtx(body, kind="coordinate real general"):
    return f"%%MatrixMarket matrix {kind}\n{body}"


CLEAN = mtx("2 3 3\n1 1 1.5\n2 3 -2\n1 2 100000\n")
UNTIDY = {
    "crlf": CLEAN.replace("\n", "\r\n"),
    "doubled carriage returns": CLEAN.replace("\n", "\r\r\n"),
    "byte order mark": "\ufeff" + CLEAN,
    "upper case": CLEAN.upper(),
    "indented, single percent": "\n  " + CLEAN[1:].replace("\n", "\n  "),
    "tabs": CLEAN.replace(" ", "\t"),
    "padding": CLEAN.replace(" ", "   ").replace("\n", " \t\n"),
    "space and no final newline": CLEAN.rstrip() + " ",
    "comments among entries": CLEAN.replace("\n", "\n% caf\xe9 1 1 1\n\n").encode("latin-1"),
    "comment after an entry": CLEAN.replace("1.5", "1.5 % note"),
    "long comment": CLEAN.replace("\n", "\n%" + "x" * 40_000 + "\n", 2),
    "other spellings": mtx(
        "2 3 3e+00\n+1 1.0 .15D+01\n2e0 3 -2.\n01 2 +1e+05\n", "coordinate double general"
    ),
    "fraction under an integer banner": CLEAN.replace("real", "integer"),
    "array": mtx("2 3\n1.5\n0\n% note\n1e5\n\n0\n0\n-2", "array float general"),
}


@pytest.mark.parametrize("name", UNTIDY)
def test_untidy_files_read_as_clean_ones(convert_text, name):
    content = UNTIDY[name]
    for range_bytes in (None, 1 if len(content) < 999 else 9999):
        assert dense(convert_text(content, range_bytes=range_bytes)) == [[1.5, 1e5, 0], [0, 0, -2]]


@settings(max_examples=60)
@given(data=st.data())
def test_every_kind_against_scipys_writer(convert_text, data):
    symmetry = data.draw(st.sampled_from(["general", "symmetric", "skew-symmetric"]))
    n, dtype = data.draw(st.integers(1, 6)), data.draw(st.sampled_from(["float64", "int64"]))
    rng = np.random.default_rng(data.draw(st.integers(0, 999)))
    matrix = (rng.normal(size=(n, n + 2)) * 99 * (rng.random((n, n + 2)) < 0.6)).astype(dtype)
    if symmetry != "general":
        matrix = matrix[:, :n] + matrix[:, :n].T * (1 if symmetry == "symmetric" else -1)
    file = io.BytesIO()
    scipy.io.mmwrite(
        file, data.draw(st.sampled_from([np.asarray, sp.coo_array]))(matrix), symmetry=symmetry
    )
    transpose, range_bytes = data.draw(st.booleans()), data.draw(st.integers(20, 99))
    dataset = convert_text(
        file.getvalue(), dtype=dtype, transpose=transpose, range_bytes=range_bytes
    )
    assert_same(dataset.to_scipy()[0], matrix.T if transpose else matrix)


def test_upper_triangles_and_real_hermitian(convert_text):
    assert dense(convert_text(mtx("2 2 2\n1 2 5\n2 2 7", "coordinate real hermitian"))) == [
        [0, 5],
        [5, 7],
    ]
    assert dense(convert_text(mtx("2 2 2\n2 1\n2 1", "coordinate pattern symmetric"))) == [
        [0, 1],
        [1, 0],
    ]


INTEGER = "coordinate integer general"
REFUSALS = [
    (mtx("2 2 2\n1 1 1\n2 2 x\n"), r"input.mtx, line 4 \(byte 58\): found '2 2 x'.*not a number"),
    (mtx("1 1 1\n1 1 1 0\n", "coordinate complex general"), "Complex values"),
    (mtx("1 1 1\n1 1 1,5\n"), "decimal comma"),
    (mtx("2 2 1\n0 1 1\n"), "zero-based.*feature_base=0"),
    (mtx("4 2 1\n1 4 1\n"), "swapped"),
    (mtx("2 2 1\n9 9 1\n"), "rows run from 1 to 2"),
    (mtx("2 2 1\n-1 1 1\n"), "outside"),
    (mtx("2 2 1\n18446744073709551617 1 1\n"), "outside"),
    (mtx("2 2 1\n1.5 1 1\n"), "not a whole number"),
    (mtx("2 2 1\n1,1,1\n"), "separated by spaces"),
    (mtx("2 2 1\n1 1\n"), "too short"),
    (mtx("2 2 1\n1 1 1 1\n"), "too many fields"),
    (mtx("2 2 1\n1 1 5\n", "coordinate pattern general"), "too many fields"),
    (mtx(f"2 2 {2**62}\n1 1 1\n"), "holds 1. It looks truncated.*check_counts=False"),
    (mtx("2 2 1\n1 1 1\n2 2 1\n"), "declares 1 entries but holds 2"),
    (mtx("99999999 99999999\n1\n", "array real symmetric"), "truncated"),
    (mtx("% only a comment\n"), "before its size line"),
    (mtx("2 2\n1 1 1\n"), "rows columns entries"),
    (mtx("2 2 2\n1 2 1\n2 1 1\n", "coordinate real symmetric"), "both triangles"),
    (mtx("2 3 0\n", "coordinate real symmetric"), "must be square"),
    (mtx("2 2 1\n1 1 3\n", "coordinate real skew-symmetric"), "cannot be negated"),
    (mtx("1 1 0\n", "cordinate real general"), "format is 'cordinate'"),
    (mtx("1 1 0\n", "coordinate real"), "five words"),
    (mtx("1 1\n", "array pattern general"), "pattern has no values"),
    ("2 2 1\n1 1 1\n", "not a MatrixMarket banner.*format=.*compression="),
    ("", "is empty"),
    (CLEAN.replace("\n", "\r"), "bare carriage return"),
    (mtx("2 2 2\n1 1 1\r2 2 1\n"), "bare carriage return"),
    (CLEAN.encode("utf-16"), "UTF-16"),
    (mtx("1 1 1\n1 1 1e39\n"), 'too large for dtype="float32"'),
    (mtx("1 1 2\n1 1 3e38\n1 1 3e38\n"), "row 1, column 1.*sum.*dtype"),
    (mtx("1 1 1\n1 1 16777217\n", INTEGER), "not stay exact in dtype"),
    (mtx("1 1 2\n1 1 16777216\n1 1 1\n", INTEGER), "sum.*not stay exact in dtype"),
]


@pytest.mark.parametrize(
    ("content", "message"), REFUSALS, ids=[message[:30] for _, message in REFUSALS]
)
def test_refusals_name_the_file_and_the_cause(convert_text, tmp_path, content, message):
    # Blank lines after the fault put it on the parser's quick route.
    for padding in ("", "\n" * 99) if isinstance(content, str) else (b"",):
        with pytest.raises(daskload.InputError, match=message) as caught:
            convert_text(content + padding)
        assert "input.mtx" in str(caught.value)
        assert not (tmp_path / "out").exists()


def test_the_cures_that_messages_offer(convert_text, tmp_path):
    assert dense(convert_text(mtx("2 2 1\n0 1 5\n"), feature_base=0)) == [[0, 5], [0, 0]]
    assert dense(convert_text(mtx("1 2 9\n1 1 5\n"), check_counts=False)) == [[5, 0]]
    labels = write_mtx(tmp_path / "Y.mtx", np.array([[0, 1], [0, 0], [1, 1]]))
    with pytest.raises(daskload.InputError, match="fit if transposed: pass transpose_labels=True"):
        convert_text(mtx("2 1 0\n"), labels=labels)
    assert label_lists(convert_text(mtx("2 1 0\n"), labels=labels, transpose_labels=True)) == [
        [2],
        [0, 2],
    ]


def test_sums_of_integers_are_exact_or_refused(convert_text):
    entries = f"1 1 {2**63 - 1}\n1 1 5\n"
    assert dense(convert_text(mtx(f"1 1 3\n{entries}1 1 -6\n", INTEGER), dtype="int64")) == [
        [2**63 - 2]
    ]
    with pytest.raises(daskload.InputError, match='too large for dtype="int64"'):
        convert_text(mtx(f"1 1 2\n{entries}", INTEGER), dtype="int64")
    with pytest.raises(daskload.InputError, match="row 4321, column 77 "):
        convert_text(
            mtx(f"5000 99 2\n{entries.replace('1 1 ', '4321 77 ')}", INTEGER), dtype="int64"
        )


@pytest.mark.parametrize("suffix", ["gz", "bz2", "xz", "zst"])
def test_compression_by_suffix(source, tmp_path, suffix):
    path = tmp_path / f"X.mtx.{suffix}"
    codec = {"gz": gzip, "bz2": bz2, "xz": lzma}.get(suffix)  # not fsspec, which may lack one
    compress = codec.compress if codec else partial(pa.compress, codec="zstd", asbytes=True)
    path.write_bytes(compress(source.features_path.read_bytes()))
    source.assert_stored_in(source._replace(features_path=path).convert(tmp_path / "out"))
    path.write_bytes(path.read_bytes()[:-40])
    with pytest.raises(daskload.InputError, match=r"cannot be decompressed.*cut short"):
        daskload.convert(path, tmp_path / "cut")


def test_no_damaged_block_of_bzip2_is_passed_over(convert_text):
    """Lines of svmlight are not counted beforehand, so only the checksums can tell."""
    lines = [f"{n % 7} {n % 90 + 1}:{n}\n".encode() for n in range(90_000)]
    first, second = (bz2.compress(b"".join(own), 1) for own in (lines[:60_000], lines[60_000:]))
    whole = convert_text(first + second + bytes(99), "x.svm.bz2")
    assert whole.to_scipy()[0].data.tolist()[-89_999:] == list(range(1, 90_000))
    for saved in first + second + bz2.compress(b""), first + bz2.compress(b"") + second + b"junk":
        assert len(convert_text(saved, "x.svm.bz2")) == 90_000
    bits = "".join(f"{byte:08b}" for byte in first)
    last_block = bits.rindex(f"{0x314159265359:048b}") // 8
    for place in last_block + 2, last_block + 99, len(first) - 2, len(first), len(first) + 6:
        damaged = bytearray(first + second)
        damaged[place] ^= 4
        with pytest.raises(daskload.InputError, match="cannot be decompressed as bz2"):
            convert_text(bytes(damaged), "x.svm.bz2")
    for n_bytes in 1, 4, 7, 10, 14, 99, len(second) - 9, len(second) - 1:
        with pytest.raises(daskload.InputError, match="cannot be decompressed as bz2"):
            convert_text(first + second[:n_bytes], "x.svm.bz2")


def test_lines_that_span_blocks(tmp_path):
    matrix = random_matrix(30_000, 999, per_row=5, seed=0)
    plain = write_mtx(tmp_path / "X.mtx", matrix)
    assert plain.stat().st_size > 2 * 2**20
    (tmp_path / "X.mtx.gz").write_bytes(gzip.compress(plain.read_bytes(), 1))
    for name in ("X.mtx", "X.mtx.gz"):
        assert_same(
            daskload.convert(tmp_path / name, tmp_path / f"{name}-out").to_scipy()[0], matrix
        )


def test_compression_under_a_misleading_name(convert_text):
    expected = dense(convert_text(CLEAN))
    assert dense(convert_text(bz2.compress(CLEAN.encode()), "x.dat", compression="bz2")) == expected
    assert dense(convert_text(CLEAN, "x.mtx.gz", compression=None)) == expected
    with pytest.raises(daskload.InputError, match=r"line 6 .*'oops'"):
        convert_text(lzma.compress(CLEAN.encode() + b"oops\n"), "x.mtx.xz")


def test_a_tar_archive_is_recognised(source, tmp_path):
    with tarfile.open(tmp_path / "X.mtx.gz", "w:gz") as archive:
        archive.add(source.features_path, "X.mtx")
    with pytest.raises(daskload.InputError, match="tar archive"):
        daskload.convert(tmp_path / "X.mtx.gz", tmp_path / "out")


@pytest.mark.parametrize(("name", "encode"), [("x.mtx", bytes), ("x.mtx.gz", gzip.compress)])
def test_an_endless_line_is_refused(convert_text, monkeypatch, name, encode):
    monkeypatch.setattr(text, "MAX_LINE_BYTES", 2**21)
    with pytest.raises(daskload.InputError, match="longer than 2 MiB"):
        convert_text(encode(mtx("1 1 1\n").encode() + b"1" * 2**23), name)


def test_files_stack_in_natural_order(tmp_path):
    for number in (10, 2, 1):
        write_mtx(
            tmp_path / f"X{number}.mtx", [[number, 0]], field="pattern" if number == 1 else "real"
        )
        (tmp_path / f"Y{number}.txt").write_text(f"{number}\n")
    dataset = daskload.convert(tmp_path / "X*.mtx", tmp_path / "a", labels=tmp_path / "Y*.txt")
    assert (dense(dataset), label_lists(dataset)) == ([[1, 0], [2, 0], [10, 0]], [[1], [2], [10]])
    files = [tmp_path / "X10.mtx", write_mtx(tmp_path / "narrow.mtx", [[7]])]
    with pytest.raises(daskload.InputError, match=r"has 2 columns but .*narrow.mtx has 1"):
        daskload.convert(files, tmp_path / "b")
    assert dense(daskload.convert(files, tmp_path / "b", n_features=2)) == [[10, 0], [7, 0]]


def test_lists_of_labels_must_match_file_by_file(tmp_path):
    one, two = (write_mtx(tmp_path / f"{n}.mtx", np.ones((n, 5))) for n in (1, 2))
    with pytest.raises(daskload.InputError, match="has 1 rows but"):
        daskload.convert([one, two], tmp_path / "out", labels=[two, one])


@pytest.mark.parametrize(
    ("name", "message"),
    [("no.mtx", "no such file"), ("*.no", "No file matches"), ("", "is a folder")],
)
def test_missing_sources(tmp_path, name, message):
    with pytest.raises(daskload.InputError, match=message):
        daskload.convert(tmp_path / name, tmp_path / "out")
