"""Made-up queries of skewed sizes, whose rows lie all over their table."""

from itertools import pairwise
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import scipy.sparse as sp
from field_tables import lists_of
from helpers import random_matrix

import daskload


class Queries(NamedTuple):
    X: sp.csr_array
    table: pd.DataFrame

    @classmethod
    def made_up(cls, seed, n_queries=90, largest=70):
        rng = np.random.default_rng(seed)
        sizes = [largest, 8, *rng.geometric(0.2, n_queries - 2)]
        keys = rng.permutation(np.repeat(rng.permutation(n_queries) * 3, sizes))
        table = pd.DataFrame({"query": keys, "grade": rng.integers(4, size=len(keys))})
        return cls(abs(random_matrix(len(keys), 20, per_row=4, seed=seed)), table)

    def convert(self, folder, **keywords):
        indices, values = lists_of(self.X)
        table = pa.table({"i": indices, "v": values, **self.table.to_dict("list")})
        usual = {
            "columns": {"indices": "i", "values": "v"},
            "n_features": self.X.shape[1],
            "fields": ["query", "grade"],
            "groups": "query",
            "row_group_bytes": 2000,
        }
        return daskload.convert(table, folder, **usual | keywords)

    def groups(self, rows=slice(None)):
        """The ids of each query's rows among these, in the order of the first."""
        by_query = self.table.iloc[rows].groupby("query", sort=False)
        return [group.index.tolist() for _, group in by_query]


def groups_in(batches):
    """The ids of each group's rows."""
    return [
        batch.row_ids[start:stop].tolist()
        for batch in batches
        for start, stop in pairwise(batch.group_offsets.tolist())
    ]
