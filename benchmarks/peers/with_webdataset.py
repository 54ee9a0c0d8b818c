"""WebDataset over local tar shards. A row is one member: packed bytes, or an `.npz`."""

import io
from pathlib import Path
from typing import Any

import numpy as np
import webdataset

from benchmarks.epochs import Epoch
from benchmarks.peers import samples
from benchmarks.peers.shuffled import Shuffled
from benchmarks.peers.workers import on_workers

_SHARDS = 8


def write(source: Shuffled, folder: Path, *, is_packed: bool) -> None:
    pattern, n_rows = str(folder / "%d.tar"), len(source.row_ids)
    options = {"maxcount": -(-n_rows // _SHARDS), "verbose": 0, "mtime": 0}  # no extended headers
    with webdataset.ShardWriter(pattern, **options) as writer:
        for number, fields in enumerate(samples.fields_of(source)):
            named = dict(zip(samples.FIELDS, fields, strict=True))
            member = {"row": samples.packed(fields)} if is_packed else {"npz": named}
            writer.write({"__key__": str(number), **member})


def open_epoch(folder: Path, buffer_rows: int, *, workers: int) -> Epoch:
    paths, n_shares = sorted(map(str, folder.iterdir())), max(workers, 1)
    rows = webdataset.WebDataset(paths, shardshuffle=_SHARDS).shuffle(buffer_rows // n_shares)
    return on_workers(lambda: samples.batches(map(_decode, rows)), workers)


def _decode(row: dict[str, Any]) -> Any:
    return row["row"] if "row" in row else tuple(np.load(io.BytesIO(row["npz"])).values())
