"""Days of data that differ in size, width, dtype and categories, and what they hold."""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import scipy.sparse as sp
from field_tables import lists_of
from helpers import random_matrix

import daskload


class Day(NamedTuple):
    dataset: daskload.Dataset
    features: Any
    labels: Any
    frame: pd.DataFrame


def make_days(folder, sizes=(130, 61, 200, 0, 97)):
    days = []
    for number, n_rows in enumerate(sizes):
        rng, width = np.random.default_rng(number), 12 + 3 * number
        features = random_matrix(n_rows, width, per_row=3, seed=number)
        classes = rng.integers(2 + number, size=n_rows)
        frame = pd.DataFrame(
            {
                "age": rng.integers(100, size=n_rows),
                "user": rng.integers(30 + 10 * number, size=n_rows),
                "site": rng.choice(np.array([None, *"cabd"[number % 2 :][:3]]), n_rows),
            }
        ).astype({"site": object})
        columns = dict(zip("iv", lists_of(features), strict=True), y=classes, age=frame.age)
        columns |= {"user": frame.user, "site": pa.array(frame.site, pa.string())}
        pq.write_table(pa.table(columns), path := folder / f"{number}.parquet")
        is_pattern = number == 1
        dataset = daskload.convert(
            path,
            folder / f"day-{number}",
            columns={"indices": "i"} | ({} if is_pattern else {"values": "v"}),
            label_columns="y",
            fields=list(frame),
            n_features=width,
            n_labels=2 + number,
            dtype="float64" if number == 2 else "float32",
            seed=number,
            row_group_bytes=1500,
        )
        labels = sp.csr_array(np.eye(2 + number)[classes])
        days.append(Day(dataset, features.sign() if is_pattern else features, labels, frame))
    return days


def stacked(days):
    """Features, labels and fields."""

    def matrix(blocks):
        width = max(block.shape[1] for block in blocks)
        padded = [np.pad(b.toarray(), [(0, 0), (0, width - b.shape[1])]) for b in blocks]
        return sp.csr_array(np.vstack(padded))

    _, features, labels, frames = zip(*days, strict=True)
    return matrix(features), matrix(labels), pd.concat(frames, ignore_index=True)
