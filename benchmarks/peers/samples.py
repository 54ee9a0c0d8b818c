"""For peers that deliver a row at a time: how a row is stored, and how rows become batches."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from typing import Any

import numpy as np

from benchmarks.epochs import BATCH_ROWS, Batch
from benchmarks.peers.shuffled import Shuffled

FIELDS = "id", "indices", "values", "labels"


def fields_of(source: Shuffled) -> Iterator[tuple[Any, ...]]:
    """Each row's arrays, all of 32-bit items."""
    ids, features, labels = source
    yield from zip(
        ids.astype(np.int32)[:, None],
        np.split(features.indices, features.indptr[1:-1]),
        np.split(features.data, features.indptr[1:-1]),
        np.split(labels.indices, labels.indptr[1:-1]),
        strict=True,
    )


def packed(fields: Sequence[Any]) -> bytes:
    """A row as one string of bytes, which spares a loader most of its work for each field."""
    return b"".join([np.array([len(field) for field in fields], np.int32).data, *fields])


def batches(samples: Iterable[Any]) -> Iterator[Batch]:
    """A sample is the result of `packed`, or its argument."""
    remaining = chain(samples)  # litdata's iterator starts over whenever it is asked for one
    while rows := list(islice(remaining, BATCH_ROWS)):
        lengths, (ids, indices, values, labels) = (_join if type(rows[0]) is tuple else _unpack)(
            rows
        )
        offsets = np.zeros((len(FIELDS), len(rows) + 1), np.int64)
        np.cumsum(lengths, axis=1, out=offsets[:, 1:])
        yield ids, (offsets[1], indices, values.view(np.float32)), (offsets[3], labels, None)


def _join(rows: list[Any]) -> tuple[Any, list[Any]]:
    columns = list(zip(*rows, strict=True))
    return [list(map(len, column)) for column in columns], list(map(np.concatenate, columns))


def _unpack(rows: list[bytes]) -> tuple[Any, list[Any]]:
    words, sizes = np.frombuffer(b"".join(rows), np.int32), np.array(list(map(len, rows))) // 4
    starts = np.cumsum(sizes) - sizes
    lengths = words[starts + np.arange(len(FIELDS))[:, None]]
    starts += len(FIELDS)
    arrays = []
    for own in lengths:
        arrays.append(words[np.repeat(starts - np.cumsum(own) + own, own) + np.arange(own.sum())])
        starts += own
    return lengths, arrays
