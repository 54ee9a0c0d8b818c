"""Tables with a column of every kind of field, and what each row must then hold."""

from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import scipy.sparse as sp
from helpers import as_scipy, assert_same, random_matrix

INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
FLOATS = ["float16", "float32", "float64"]
TIMES = [pa.timestamp("ns"), pa.timestamp("ms", "Europe/Oslo"), pa.date32(), pa.duration("us")]
WORDS = ["", "a", "B", "é", "日本語", "🙂", " padded ", "nul\0", "007", "long " * 30]


class Made(NamedTuple):
    """A field: its source's columns, its specification, and its value in each row."""

    columns: dict
    spec: Any
    kind: str
    expected: Any


def numbers(rng, dtype, shape):
    if dtype == "bool":
        return rng.random(shape) < 0.5
    if dtype in FLOATS:
        return np.where(rng.random(shape) < 0.1, np.inf, rng.normal(size=shape)).astype(dtype)
    return rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)


def number(dtype):
    def make(rng, name, n_rows):
        values, is_null = numbers(rng, dtype, n_rows), rng.random(n_rows) < 0.1
        spec, fill = (name, np.nan) if dtype in FLOATS else ({"number": name, "fill": 1}, 1)
        expected = np.where(is_null, np.array(fill, dtype), values)
        return Made({name: pa.array(values, mask=is_null)}, spec, "number", expected)

    return make


def time(type):
    def make(rng, name, n_rows):
        values = rng.integers(-(2 ** (type.bit_width // 2)), 2 ** (type.bit_width // 2), n_rows)
        values += 2**60 * (getattr(type, "unit", "") == "ns")
        column = pa.array(values, f"int{type.bit_width}").view(type)
        return Made({name: column}, name, "number", values)

    return make


def category(is_declared, n_categories):
    def make(rng, name, n_rows):
        known = np.array([*WORDS, *map(str, range(100, 100 + n_categories)), None], object)
        values = known[rng.integers(len(known), size=n_rows)]
        column = pa.array(values, pa.string())
        return Made(
            {name: column.dictionary_encode() if is_declared else column}, name, "category", values
        )

    return make


def integer_category(rng, name, n_rows):
    values = rng.choice([2, 10, -1, 2**53 + 1, 2**53 + 2], n_rows)
    return Made(
        {name: pa.array(values)}, {"category": name}, "category", values.astype(str).astype(object)
    )


def text(rng, name, n_rows):
    values = [rng.choice(np.array(WORDS, object)) * rng.integers(4) for _ in range(n_rows)]
    column = pa.array([value or None for value in values], pa.string())
    return Made({name: column}, {"text": name}, "text", np.array(values, object))


def vector(dtype, layout):
    def make(rng, name, n_rows):
        values = numbers(rng, dtype, (n_rows, 3))
        if layout == "columns":
            columns = {f"{name} {i}": pa.array(values[:, i]) for i in range(3)}
            return Made(columns, list(columns), "vector", values)
        is_null = (rng.random(n_rows) < 0.2) & (dtype in FLOATS) & (np.arange(n_rows) % 4 != 1)
        column = pa.array(
            [None if n else row for n, row in zip(is_null, values, strict=True)],
            pa.list_(pa.from_numpy_dtype(dtype)),
        )
        values[is_null] = np.nan if dtype in FLOATS else 0
        return Made({name: column}, name, "vector", values)

    return make


def lists_of(matrix):
    offsets = pa.array(matrix.indptr)
    return [pa.ListArray.from_arrays(offsets, array) for array in (matrix.indices, matrix.data)]


def matrix(has_values):
    def make(rng, name, n_rows):
        values = random_matrix(n_rows, 30, per_row=2, seed=rng.integers(99))
        columns = dict(zip([f"{name} i", f"{name} v"], lists_of(values), strict=True))
        spec = {"indices": f"{name} i", "n_columns": 30} | (
            {"values": f"{name} v"} if has_values else {}
        )
        return Made(columns, spec, "matrix", values if has_values else values.sign())

    return make


def sequence(items_of, separator=None, **keys):
    """`items_of` makes a field of single values, which are dealt out to the rows."""

    def make(rng, name, n_rows):
        lengths = rng.integers(5, size=n_rows) * (rng.random(n_rows) < 0.8)
        lengths[n_rows // 2] = 40
        offsets, items = np.r_[0, lengths.cumsum()], items_of(rng, name, lengths.sum())
        is_null = pa.array((lengths == 0) & (rng.random(n_rows) < 0.5))
        column = pa.ListArray.from_arrays(offsets, items.columns[name], mask=is_null)
        spec = {"sequence": name, **keys}
        if separator:
            column = pc.binary_join(column.cast(pa.list_(pa.string())), separator)
            spec["separator"] = separator
        return Made({name: column}, spec, "sequence", by_row(items.expected, offsets))

    return make


def by_row(items, offsets):
    """An array that holds an array for each row."""
    rows = (items[start:stop] for start, stop in pairwise(offsets.tolist()))
    return np.fromiter(rows, object, len(offsets) - 1)


def choice(*values, dtype=object):
    def make(rng, name, n_rows):
        chosen = rng.choice(np.array(values, dtype), n_rows)
        return Made({name: pa.array(chosen)}, name, "number", chosen)

    return make


MAKERS = {
    **{dtype: number(dtype) for dtype in [*INTEGERS, *FLOATS, "bool"]},
    **{f"time {i}": time(type) for i, type in enumerate(TIMES)},
    "kind": category(False, 0),
    "declared": category(True, 5),
    "many": category(False, 999),
    "user": integer_category,
    "note é.x": text,
    **{
        f"lists of {dtype}": vector(dtype, "lists")
        for dtype in ("float32", "int64", "bool", "uint8")
    },
    **{f"columns of {dtype}": vector(dtype, "columns") for dtype in ("float64", "int16")},
    **{f"{dtype}s": sequence(number(dtype), fill=1) for dtype in ("uint64", "int8", "bool")},
    "float16s": sequence(number("float16")),
    "ratings": sequence(choice(1, 2, 5, dtype="float32")),
    "times": sequence(time(TIMES[1])),
    "history": sequence(category(False, 300)),
    "separated ids": sequence(choice(0, 7, 2**53 + 1, dtype="int64"), " "),
    "separated words": sequence(choice("7", "é", "a b", "NA"), "|"),
    "counts": matrix(True),
    "tags": matrix(False),
}


def as_numpy(array):
    return array.cpu().numpy() if hasattr(array, "cpu") else array


class FieldTable:
    def __init__(self, n_rows, names=tuple(MAKERS), seed=0):
        rng = np.random.default_rng(seed)
        self.features = random_matrix(n_rows, 20, per_row=3, seed=seed)
        self.made = {name: MAKERS[name](rng, name, n_rows) for name in names}
        self.specs = {name: made.spec for name, made in self.made.items()}
        columns = dict(zip("iv", lists_of(self.features), strict=True), y=np.arange(n_rows) % 3)
        self.arrow = pa.table(
            columns | {n: c for m in self.made.values() for n, c in m.columns.items()}
        )

    def write(self, folder, n_files=2):
        folder.mkdir(parents=True)
        cuts = np.linspace(0, len(self.arrow), n_files + 1).astype(int)
        for number in range(n_files):
            rows = self.arrow[cuts[number] : cuts[number + 1]]
            pq.write_table(rows, folder / f"{number}.parquet", row_group_size=70)
        return folder

    @property
    def keywords(self):
        columns = {"indices": "i", "values": "v"}
        return {"columns": columns, "n_features": 20, "label_columns": "y", "n_labels": 3}

    def assert_fields(self, described, rows, fields):
        """`fields` are as a loader gives them for these source rows."""
        for name, found in fields.items():
            kind, expected = self.made[name].kind, self.made[name].expected[rows]
            assert described[name].kind == kind
            if kind == "matrix":
                assert_same(sp.csr_array(as_scipy(found)), expected)
                continue
            if kind == "sequence":
                assert as_numpy(found.offsets).tolist() == [0, *np.cumsum(list(map(len, expected)))]
                found, expected = found.values, np.concatenate(expected)
            found = as_numpy(found)
            if described[name].categories is not None:
                assert found.dtype == "int64"
                found = np.array([*described[name].categories, None], object)[found]
            np.testing.assert_array_equal(found, expected, strict=True, err_msg=name)

    def assert_batch(self, described, batch, names=None):
        rows = np.asarray(batch.row_ids)
        assert list(batch.fields) == list(self.made if names is None else names)
        assert_same(as_scipy(batch.features), self.features[rows])
        self.assert_fields(described, rows, batch.fields)

    def assert_table(self, table, rows=None):
        """An Arrow table with `row_id`, from daskload or from another reader."""
        table = table.sort_by("row_id")
        rows = np.arange(len(self.arrow)) if rows is None else rows
        np.testing.assert_array_equal(table["row_id"], rows)
        for name, made in self.made.items():
            expected = made.expected[rows]
            if made.kind == "matrix":
                assert table[f"{name}_indices"].to_pylist() == list(expected.tolil().rows)
                continue
            found = table.column(name).combine_chunks()
            type = made.columns[name].type if name in made.columns else pa.null()
            if made.kind == "sequence":
                assert pc.list_value_length(found).to_pylist() == list(map(len, expected))
                found, expected = found.flatten(), np.concatenate(expected)
                type = getattr(type, "value_type", type)
            if pa.types.is_temporal(type):
                found = found.cast(type).view(f"int{type.bit_width}")
            np.testing.assert_equal(found.to_pylist(), expected.tolist(), err_msg=name)


def annotated_cells(n_cells, n_genes=40):
    """Each donor and each cell type has its own pattern of counts."""
    import anndata
    import pandas as pd

    rng = np.random.default_rng(0)
    donors, types = rng.choice([0, 1, 3], n_cells), rng.integers(3, size=n_cells)
    rates = rng.gamma(0.5, 4, (4, n_genes))[donors] + rng.gamma(0.5, 2, (3, n_genes))[types]
    counts = rng.poisson(rates).astype(np.float32)
    obs = {
        "donor": pd.Categorical.from_codes(donors, ["d3", "d1", "unused", "d2"]),
        "cell_type": pd.Categorical.from_codes(types, ["T", "B", "NK"]),
        "library_size": counts.sum(axis=1).astype(np.int32),
    }
    return anndata.AnnData(
        sp.csr_matrix(counts),
        pd.DataFrame(obs, index=[f"cell-{n}" for n in range(n_cells)]),
        obsm={"pca": rng.normal(size=(n_cells, 5)).astype(np.float32)},
        layers={"spliced": sp.csr_matrix(counts // 2)},
    )
