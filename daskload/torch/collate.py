"""Makes batches on the CPU, and stops a `DataLoader` from collating them again."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from daskload.stream.row_source import Trace
from daskload.table.gather import Selection
from daskload.table.packing import allocate_together, pack
from daskload.torch.batch import SparseBatch
from daskload.torch.sharing import allocate_shared, may_share
from daskload.torch.unpacking import tensor_types

# A batch that lacks only its tensors, which are quickest made by the thread that will drop them.
Unfinished = Callable[[], SparseBatch]


def collate_on_cpu(rows: Selection, sizes: list[int], trace: Trace) -> list[Unfinished]:
    types = tensor_types(rows.schema)
    allocate = allocate_shared if may_share() else allocate_together
    return [
        partial(SparseBatch, trace(ids), buffer, types, layout, texts=texts)
        for ids, buffer, layout, texts in pack(rows, sizes, allocate)
    ]


def _refuse_collating(batches: Any, **_: Any) -> None:
    raise TypeError(
        "These are whole batches already. Pass batch_size=None to the DataLoader; or, for a "
        "SparseDataset, collate_fn=rows.collate."
    )


with suppress(ImportError):  # it is private to torch, and serves only for the message
    from torch.utils.data._utils.collate import default_collate_fn_map

    default_collate_fn_map[SparseBatch] = _refuse_collating
