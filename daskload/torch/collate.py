"""Makes batches on the CPU, applies `transform=`, and refuses to have them collated again."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any

from daskload.core.batch_buffers import allocate_together, pack
from daskload.core.gather import Selection
from daskload.loading.row_source import Trace
from daskload.torch.batch import SparseBatch, batches_of
from daskload.torch.sharing import allocate_shared, may_share


def collate_on_cpu(rows: Selection, sizes: list[int], trace: Trace) -> Iterator[SparseBatch]:
    """Gathers the rows now. Tensors are made later, and quickest, by the thread that uses them."""
    packed = pack(rows, sizes, allocate_shared if may_share() else allocate_together)
    return batches_of(packed, rows.schema, trace(packed.ids))


def checked_transform(transform: Any) -> Callable[[SparseBatch], Any]:
    if transform is None:
        return _unchanged
    if isinstance(transform, type) or not callable(transform):
        raise TypeError(
            f"transform is a function, or like MixUp() with its brackets; not {transform!r}."
        )
    return partial(_transformed, transform)


def _unchanged(batch: SparseBatch) -> SparseBatch:
    return batch


def _transformed(transform: Callable[[SparseBatch], Any], batch: SparseBatch) -> Any:
    try:
        return transform(batch)
    except StopIteration as error:  # the loop would take it for the end of the epoch
        raise RuntimeError(
            f"The transform {transform!r} raised StopIteration. If it calls next(), give it an "
            "iterator that lasts the epoch; to end an epoch early, break from the loop."
        ) from error


def _refuse_collating(batches: Any, **_: Any) -> None:
    raise TypeError(
        "These are whole batches already. Pass batch_size=None to the DataLoader; or, for a "
        "SparseDataset, collate_fn=rows.collate."
    )


with suppress(ImportError):  # it is private to torch, and serves only for the message
    from torch.utils.data._utils.collate import default_collate_fn_map

    default_collate_fn_map[SparseBatch] = _refuse_collating
