"""Padded batches of users' histories, against a DataLoader over Python lists with pad_sequence.

Lengths and items are skewed. Every contestant gives a shuffled epoch of each user's id, last 200
items and mask, padded on the left. The peers start with all rows in memory, which is not timed.
"""

import sys
import time
from argparse import Namespace
from collections.abc import Iterable
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from benchmarks import harness
from benchmarks.contestant import enter

_N_USERS, _N_ITEMS = 1_000_000, 200_000
_MEDIAN_LENGTH, _MOST_LENGTH = 25, 20_000
_BATCH_SIZE, _LENGTH = 256, 200

# By name: its function, and that one's argument.
_CONTESTANTS = {
    "daskload": ("_ours", "integers"),
    "daskload, strings": ("_ours", "strings"),
    "lists": ("_lists", "0"),
    "lists, 2 workers": ("_lists", "2"),
    "ready tensors": ("_tensors", "0"),
}

Batches = Iterable[Any]  # each is ids, items and a mask


def _histories(n_users: int) -> tuple[Any, Any]:
    """Draws the offsets and the items."""
    rng = np.random.default_rng(0)
    lengths = rng.lognormal(np.log(_MEDIAN_LENGTH), 1.2, n_users).clip(1, _MOST_LENGTH)
    offsets = np.r_[0, lengths.astype(np.int64).cumsum()]
    ranks = (_N_ITEMS ** rng.random(offsets[-1])).astype(np.int64) - 1  # Zipf's law
    return offsets, rng.permutation(_N_ITEMS)[ranks]


def prepare(folder: str, n_users: str) -> dict[str, Any]:
    """Converts the histories, and works out what an epoch must add up to."""
    import daskload

    offsets, items = _histories(int(n_users))
    names = [f"item-{number}" for number in range(_N_ITEMS)]
    kinds = {
        "integers": (pa.array(items), {}),
        "strings": (pa.DictionaryArray.from_arrays(items, names), {"categories": names}),
    }
    for kind, (values, keys) in kinds.items():
        table = {
            "x": np.ones(int(n_users)),
            "items": pa.LargeListArray.from_arrays(offsets, values),
        }
        fields = {"items": {"sequence": "items", **keys}}
        daskload.convert(table, f"{folder}/{kind}", columns="x", fields=fields, overwrite=True)
    users = np.repeat(np.arange(int(n_users)), np.diff(offsets))
    from_end = offsets[1:][users] - np.arange(len(items))
    terms = (items + 1) * from_end * (users + 1)
    return {"checksum": int(terms[from_end <= _LENGTH].sum()) % 2**64}


def _ours(folder: str, n_users: int, kind: str) -> Batches:
    from daskload.torch import Loader

    def padded(batch: Any) -> Any:
        return batch.row_ids, *batch.padded("items", _LENGTH)

    return Loader(f"{folder}/{kind}", _BATCH_SIZE, transform=padded)


def _collate(samples: list[tuple[int, Any]]) -> tuple[Any, Any, Any]:
    import torch
    from torch.nn.utils.rnn import pad_sequence

    ids, histories = zip(*samples, strict=True)
    rows = [torch.as_tensor(history[-_LENGTH:]) for history in histories]
    items = pad_sequence(rows, batch_first=True, padding_value=-1, padding_side="left")
    return torch.tensor(ids), items.clamp(min=0), items >= 0


def _data_loader(histories: Iterable[Any], n_workers: int) -> Batches:
    import torch
    from torch.utils.data import DataLoader

    torch.set_num_threads(1)  # as in a worker: on rows this short, more only slow it
    samples: Any = list(enumerate(histories))
    workers = {"num_workers": n_workers, "persistent_workers": n_workers > 0}
    return DataLoader(samples, _BATCH_SIZE, shuffle=True, collate_fn=_collate, **workers)  # type: ignore[arg-type]


def _lists(folder: str, n_users: int, n_workers: str) -> Batches:
    offsets, items = _histories(n_users)
    lists = (items[start:stop].tolist() for start, stop in pairwise(offsets.tolist()))
    return _data_loader(lists, int(n_workers))


def _tensors(folder: str, n_users: int, n_workers: str) -> Batches:
    """Spares the peer its slowest step, by making each row's tensor beforehand."""
    import torch

    offsets, items = _histories(n_users)
    return _data_loader(torch.from_numpy(items).split(np.diff(offsets).tolist()), int(n_workers))


def epochs(name: str, folder: str, n_users: str) -> dict[str, Any]:
    """Adds up one epoch, which also warms up, and times the next."""
    function, argument = _CONTESTANTS[name]
    batches = globals()[function](folder, int(n_users), argument)
    checksum = 0
    for ids, items, mask in batches:
        from_end = np.arange(items.shape[1], 0, -1)
        terms = (items.numpy() + mask.numpy()) * from_end * (ids.numpy()[:, None] + 1)
        checksum += int(terms.sum())
    started, cpu_started = time.perf_counter(), time.process_time()
    n_rows = sum(len(ids) for ids, _, _ in batches)
    return {
        "rows_per_second": n_rows / (time.perf_counter() - started),
        "rows_per_cpu_second": n_rows / (time.process_time() - cpu_started),  # without workers
        "answer": [n_rows, checksum % 2**64],
    }


def _checked(name: str, folder: Path, n_users: int, checksum: int, _: bool) -> harness.Run:
    run = harness.run("sequences", "epochs", name, folder, n_users)
    harness.require_equal(name, run["answer"], [n_users, checksum])
    return run


def measure(args: Namespace) -> harness.Results:
    n_users, folder = int(_N_USERS * args.scale), args.folder / "sequences"
    checksum = harness.run("sequences", "prepare", folder, n_users)["checksum"]
    names = harness.chosen(list(_CONTESTANTS), args)
    contestants = {name: partial(_checked, name, folder, n_users, checksum) for name in names}
    results = harness.in_turn(contestants, args.rounds)
    harness.print_table(f"Padded batches of {n_users:,} users", results, "rows_per_second", ",.0f")
    return results


if __name__ == "__main__":
    if sys.argv[1:2] in (["prepare"], ["epochs"]):
        enter(globals())
    else:
        with harness.arguments(__doc__, rounds=3) as arguments:
            measure(arguments)
