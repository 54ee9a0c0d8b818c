"""Rows as plain NumPy and pandas: what every way through daskload must agree with."""

from dataclasses import dataclass
from functools import cache

import numpy as np
import pandas as pd

FEATURES = [f"g{number}" for number in range(9)]
LABELS = ["cat", "dog", "eel", "fox"]
# In a model, the sequence is its items with spaces between them.
FIELDS = {name: name for name in ("user", "site", "price")}
FIELDS["path"] = {"sequence": "path", "separator": " "}


@dataclass(frozen=True)
class Model:
    """All three have the same index: the dataset's number in a mixture, and the row's id."""

    X: pd.DataFrame
    Y: pd.DataFrame
    fields: pd.DataFrame

    @classmethod
    def of(cls, ids, X, Y=None, fields=None, dataset_ids=0):
        ids = np.asarray(ids, np.int64)
        index = pd.MultiIndex.from_arrays([np.zeros_like(ids) + np.asarray(dataset_ids), ids])
        tables = (None if table is None else pd.DataFrame(table) for table in (X, Y, fields))
        return cls(*(None if table is None else table.set_axis(index) for table in tables))

    @classmethod
    def joined(cls, models):
        tables = zip(*(model.tables for model in models), strict=True)
        return cls(*(None if each[0] is None else pd.concat(each) for each in tables))

    @property
    def tables(self):
        return self.X, self.Y, self.fields

    @property
    def ids(self):
        return self.X.index.get_level_values(1).to_numpy()

    def rows(self, mask):
        return Model(*(table[np.asarray(mask)] for table in self.tables))

    def moved(self, first_id=0, dataset_id=0):
        return Model.of(self.ids + first_id, *self.tables, dataset_id)

    def assert_equals(self, found):
        """`found` has the same rows in any order. It may lack the labels or the fields."""
        for ours, theirs in zip(self.tables, found.tables, strict=True):
            if theirs is None:
                continue
            ours, theirs = ours.sort_index(), theirs.sort_index()
            assert theirs.index.tolist() == ours.index.tolist()
            if "site" in ours:
                assert list(theirs.path) == list(ours.path)
                ours, theirs = ours.drop(columns="path"), theirs.drop(columns="path")
                assert set(theirs) == set(ours)
                assert list(theirs.site.astype(object).fillna("")) == list(ours.site.fillna(""))
                ours, theirs = ours.drop(columns="site"), theirs[ours.columns.drop("site")]
            assert theirs.shape == ours.shape
            np.testing.assert_allclose(theirs.to_numpy(float), ours.to_numpy(float), 1e-4, 1e-5)


@cache
def day(number):
    """Counts with some empty rows, labels of which one is rare, and fields with nulls."""
    rng, n_rows = np.random.default_rng(number), 60 + 13 * number
    X = rng.poisson(rng.gamma(0.6, np.linspace(0.3, 6, len(FEATURES)), (n_rows, len(FEATURES))))
    X[rng.random(n_rows) < 0.1] = 0
    Y = rng.random((n_rows, len(LABELS))) < [0.5, 0.04, 0.4, 0.3]
    fields = {
        "user": rng.integers(15, size=n_rows),
        "site": rng.choice(np.array([None, "é", "b", "ac"[number % 2]], object), n_rows),
        "price": (rng.integers(5, size=n_rows) / 10).astype(np.float32),
    }
    pages = ["home", "é", "7z"[number % 2]]  # so that each day has other codes
    lengths = rng.integers(5, size=n_rows)
    fields["path"] = [" ".join(rng.choice(pages, n, p=[0.6, 0.3, 0.1])) for n in lengths]
    named = pd.DataFrame(X, columns=FEATURES), pd.DataFrame(Y.astype(int), columns=LABELS)
    return Model.of(np.arange(n_rows), *named, fields)
