"""Copies batches to a GPU ahead of the step that needs them, without the host ever waiting.

collating threads:  gather into pinned memory ─► copy on a side stream ─► record an event
training thread:    make its stream wait for that event ─► use the batch
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import cache

import torch
from torch import Tensor

from daskload.core.arrays import Array
from daskload.core.batch_buffers import Layout, pack
from daskload.core.gather import Selection
from daskload.core.rows import Rows
from daskload.loading.row_source import Origins, Trace
from daskload.torch.batch import SparseBatch
from daskload.torch.groups import BatchGroups
from daskload.torch.matrix import TensorType, tensor_types


class CudaTransfer:
    def __init__(self, device: torch.device) -> None:
        """Made on the training thread, whose current device is the one that "cuda" means."""
        index = torch.cuda.current_device() if device.index is None else device.index
        self._stream = _side_stream(index)

    def send(self, rows: Selection, sizes: list[int], trace: Trace) -> Iterator[SparseBatch]:
        """Starts the copies now. The training thread takes the batches from the result."""
        types = tensor_types(rows.schema)
        sent = []
        # A new thread starts on GPU 0, and would open a context there from every rank.
        torch.cuda.set_device(self._stream.device)
        with torch.cuda.stream(self._stream):
            ids, cuts, buffers, layouts, all_texts = pack(rows, sizes, _allocate_pinned)
            by_batch = trace(ids).split(cuts), buffers, layouts.tolist(), all_texts
            for origins, pinned, layout, texts in zip(*by_batch, strict=True):
                staged = _staged(origins, pinned, types, layout, texts)
                sent.append(staged.to(self._stream.device, non_blocking=True))
        copied = self._stream.record_event()
        return (self._receive(batch, copied) for batch in sent)

    def _receive(self, batch: SparseBatch, copied: torch.cuda.Event) -> SparseBatch:
        stream = torch.cuda.current_stream(self._stream.device)
        stream.wait_event(copied)
        batch.record_stream(stream)  # or its memory could be reused while the step still reads it
        return batch


def _staged(
    origins: Origins,
    pinned: Tensor,
    types: Sequence[TensorType],
    layout: Layout,
    texts: Rows | None,
) -> SparseBatch:
    """Makes a batch of which all that goes to the GPU is pinned."""
    weights = groups = None
    if origins.weights is not None:
        weights = torch.from_numpy(origins.weights).pin_memory()
    if origins.group_offsets is not None:
        groups = BatchGroups.of(origins.group_offsets).with_offsets(Tensor.pin_memory)
    on_host = origins._replace(weights=None, group_offsets=None)
    return SparseBatch(on_host, pinned, types, layout, weights, texts=texts, groups=groups)


@cache
def _side_stream(device_index: int) -> torch.cuda.Stream:
    """Keeps one for each GPU: torch pools freed memory by stream, so each new one holds more."""
    return torch.cuda.Stream(torch.device("cuda", device_index))


def _allocate_pinned(sizes: Array) -> tuple[list[Tensor], list[int]]:
    # torch reuses a pinned block only once the copy out of it has finished.
    buffers = [
        torch.empty(n, dtype=torch.uint8, device="cpu", pin_memory=True) for n in sizes.tolist()
    ]
    return buffers, [buffer.data_ptr() for buffer in buffers]
