"""Copies batches to a GPU ahead of the step that needs them, without the host ever waiting.

background thread:  gather into pinned memory ─► copy on a side stream ─► record an event
training thread:    make its stream wait for that event ─► use the batch
"""

from __future__ import annotations

import torch
from torch import Tensor

from daskload.core.gather import Selection
from daskload.core.packing import pack
from daskload.stream.supply import Trace
from daskload.torch.batch import SparseBatch, tensor_types

InFlight = tuple[SparseBatch, "torch.cuda.Event"]


class CudaTransfer:
    def __init__(self, device: torch.device) -> None:
        self._stream = torch.cuda.Stream(device)

    def send(self, rows: Selection, sizes: list[int], trace: Trace) -> list[InFlight]:
        types, device = tensor_types(rows.types), self._stream.device
        with torch.cuda.stream(self._stream):
            sent = [
                SparseBatch(trace(ids), pinned, types, layout).pin_memory().to(device, True)
                for ids, pinned, layout in pack(rows, sizes, _allocate_pinned)
            ]
        copied = self._stream.record_event()
        return [(batch, copied) for batch in sent]

    def receive(self, in_flight: InFlight) -> SparseBatch:
        batch, copied = in_flight
        stream = torch.cuda.current_stream(self._stream.device)
        stream.wait_event(copied)
        batch.record_stream(stream)  # or its memory could be reused while the step still reads it
        return batch


def _allocate_pinned(n_bytes: int) -> tuple[Tensor, int]:
    # torch reuses a pinned block only once the copy out of it has finished.
    buffer = torch.empty(n_bytes, dtype=torch.uint8, device="cpu", pin_memory=True)
    return buffer, buffer.data_ptr()
