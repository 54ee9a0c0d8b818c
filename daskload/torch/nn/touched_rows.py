"""Sums the gradient of the few rows of a large parameter that a batch touches, and updates them.

torch's own sparse gradient has a row for every entry, and each step of its update is a pass of
its own through new memory. On the CPU these kernels visit each row once instead.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from daskload.core.arrays import Array
from daskload.core.intrinsics import prefetch
from daskload.core.jit import i64, inlined, kernel
from daskload.torch.nn.eager import on_threads, recycled

_ROWS_AHEAD, _LINE_BYTES = 2, 64


class Touched(NamedTuple):
    """Entries, grouped by the parameter's row that each belongs to."""

    rows: Array  # ascending and distinct
    starts: Array  # each one's first place in `entries`, and then the end
    entries: Array

    @classmethod
    def of(cls, indices: Array) -> Touched:
        if (indices[1:] > indices[:-1]).all():  # as in a gradient that is summed already
            places = np.arange(len(indices) + 1)
            return cls(indices.astype(np.int64), places, places[:-1])
        bits = len(indices).bit_length()
        # argsort is slow, so each key carries its entry's number in its low bits.
        keys = np.sort(indices.astype(np.int64) << bits | np.arange(len(indices)))
        rows = keys >> bits
        starts = np.flatnonzero(np.diff(rows, prepend=-1))
        return cls(rows[starts], np.append(starts, len(keys)), keys & (1 << bits) - 1)

    def starts_of(self, rows: slice) -> Array:
        return self.starts[rows.start : rows.stop + 1]


def summed_gradients(
    offsets: Tensor, indices: Tensor, values: Tensor, of_outputs: Sequence[Tensor], n_rows: int
) -> list[Tensor]:
    """Computes the gradient of `weight` in `matrix @ weight`: a row for each column in use.

    Several weights may have met the same matrix, each with the gradient of its output.
    """
    if len(indices) == 0:
        return [_no_gradient(of_output, n_rows) for of_output in of_outputs]
    touched = Touched.of(indices.numpy())
    sources = np.repeat(np.arange(len(offsets) - 1), np.diff(offsets.numpy()))[touched.entries]
    factors = values.numpy()[touched.entries]
    return [_summed(touched, sources, factors, of_output, n_rows) for of_output in of_outputs]


def _no_gradient(of_output: Tensor, n_rows: int) -> Tensor:
    """torch resizes an empty gradient to add the next, so it must own its memory."""
    rows, width = torch.empty(1, 0, dtype=torch.int64, device="cpu"), of_output.shape[1]
    return torch.sparse_coo_tensor(
        rows, of_output.new_empty(0, width), (n_rows, width), device="cpu", check_invariants=False
    )


def _summed(
    touched: Touched, sources: Array, factors: Array, of_output: Tensor, n_rows: int
) -> Tensor:
    outputs = of_output.contiguous().numpy()
    width = outputs.shape[1]
    sums = recycled((len(touched.rows), width), of_output.dtype)

    def add_up(own: slice) -> None:
        _sum(touched.starts_of(own), sources, factors, outputs, sums.numpy()[own])

    on_threads(add_up, len(sums), width * len(sources) // len(sums))
    rows = torch.from_numpy(touched.rows)[None]
    return torch.sparse_coo_tensor(
        rows, sums, (n_rows, width), device="cpu", check_invariants=False, is_coalesced=True
    )


def adam_update(gradient: Tensor, tensors: list[Tensor], settings: list[float]) -> None:
    """Updates `tensors`, a parameter and its two averages. `_update` names the `settings`."""
    touched = Touched.of(gradient._indices()[0].numpy())
    gradients, *arrays = (
        tensor.detach().contiguous().numpy().reshape(len(tensor), tensors[0][:1].numel())
        for tensor in (gradient._values(), *tensors)
    )
    numbers = np.array([*settings, np.finfo(gradients.dtype).tiny], gradients.dtype)

    def update(own: slice) -> None:
        starts = touched.starts_of(own)
        total = np.empty(gradients.shape[1], gradients.dtype)
        _update(touched.rows[own], starts, touched.entries, gradients, total, numbers, *arrays)

    on_threads(update, len(touched.rows), gradients.shape[1])
    for tensor in tensors:  # autograd cannot see what a kernel writes
        torch.autograd.graph.increment_version(tensor)


@inlined
def _add_times(total: Array, row: Array, factor: Any) -> None:
    for i in range(min(len(total), len(row))):
        total[i] += factor * row[i]


@inlined
def _prefetch_row(row: Array) -> None:
    for start in range(0, row.nbytes, _LINE_BYTES):
        prefetch(i64(row.ctypes.data) + start)


@kernel
def _sum(starts: Array, sources: Array, factors: Array, outputs: Array, sums: Array) -> None:
    for i in range(len(sums)):
        _prefetch_row(sums[min(i + _ROWS_AHEAD, len(sums) - 1)])
        sums[i][:] = 0
        for entry in range(starts[i], starts[i + 1]):
            _prefetch_row(outputs[sources[min(entry + _ROWS_AHEAD, len(sources) - 1)]])
            _add_times(sums[i], outputs[sources[entry]], factors[entry])


@kernel
def _update(
    rows: Array,
    starts: Array,
    entries: Array,
    gradients: Array,
    total: Array,
    numbers: Array,
    weights: Array,
    means: Array,
    squares: Array,
) -> None:
    step_size, mean_share, square_share, eps, decay, tiny = numbers
    zero, one = total.dtype.type(0), total.dtype.type(1)
    for i in range(len(rows)):
        coming = rows[min(i + _ROWS_AHEAD, len(rows) - 1)]
        _prefetch_row(weights[coming])
        _prefetch_row(means[coming])
        _prefetch_row(squares[coming])
        weight, mean, square = weights[rows[i]], means[rows[i]], squares[rows[i]]
        total[:] = 0
        for place in range(starts[i], starts[i + 1]):
            _add_times(total, gradients[entries[place]], one)
        if decay:
            _add_times(total, weight, decay)
        for j in range(min(len(total), len(weight), len(mean), len(square))):
            m = mean[j] + mean_share * (total[j] - mean[j])
            v = square[j] + square_share * (total[j] * total[j] - square[j])
            weight[j] -= step_size * (m / (np.sqrt(v) + eps))
            # An average of zeros would end as a subnormal number, which is very slow to work with.
            mean[j], square[j] = zero if abs(m) < tiny else m, zero if v < tiny else v
