"""Writes TFRecord shards of `tf.train.Example`, without TensorFlow."""

from typing import Any

import numpy as np

from daskload.core.arrays import Array
from daskload.core.builtin_fields import extra_names
from daskload.core.jit import kernel
from daskload.formats.export import (
    Export,
    ExportedRows,
    Strings,
    checksums,
    fixed,
    join,
    lengths,
    lists,
    named_lists,
    payload,
    regrouped,
)
from daskload.storage.parquet.thrift import varint
from daskload.storage.parquet.varints import write_varint

_BYTES_LIST, _FLOAT_LIST, _INT64_LIST = 1, 2, 3  # the fields of a Feature
_CASTAGNOLI = 0x82F63B78


def encode(block: ExportedRows) -> dict[str, Any]:
    entries = []
    for name, (offsets, items) in named_lists(block).items():
        key = bytes([1 << 3 | 2]) + varint(len(name.encode())) + name.encode()
        entries.append(_field(1, join(key, _field(2, _feature(offsets, items)))))
    examples = _field(1, join(*entries))
    sizes = fixed(lengths(examples), "<u8")
    return {"tfrecord": payload(join(sizes, _masked_crc(sizes), examples, _masked_crc(examples)))}


EXPORTS = [Export("tfrecord", encode, holds=extra_names, row_bytes=160)]


def _feature(offsets: Array, items: Array | Strings) -> Strings:
    """Encodes each row's items as a `tf.train.Feature`."""
    if not isinstance(items, np.ndarray):
        return _field(_BYTES_LIST, regrouped(_field(1, items), offsets))
    if items.dtype.kind in "biu":
        return _field(_INT64_LIST, _field(1, _varints(offsets, items)))
    if items.dtype == np.float16:
        items = items.astype(np.float32)
    # There is no list of float64, so those go as their bytes, as text does.
    kind = _FLOAT_LIST if items.itemsize == 4 else _BYTES_LIST
    return _field(kind, _field(1, lists(offsets, items)))


def _field(number: int, content: Strings) -> Strings:
    """Encodes a length-delimited field of a protocol buffer."""
    sizes = _varints(np.arange(len(content) + 1), lengths(content))
    return join(bytes([number << 3 | 2]), sizes, content)


def _masked_crc(strings: Strings) -> Strings:
    sums = checksums(strings, _CASTAGNOLI)
    return fixed((sums >> 15 | sums << 17) + np.uint32(0xA282EAD8), "<u4")


def _varints(offsets: Array, numbers: Array) -> Strings:
    data, ends = np.empty(10 * len(numbers), np.uint8), np.zeros(len(numbers) + 1, np.int64)
    _write_varints(numbers.astype(np.int64), data, ends)
    return lists(ends[offsets], data[: ends[-1]])


@kernel
def _write_varints(numbers: Array, data: Array, ends: Array) -> None:
    for i in range(len(numbers)):
        ends[i + 1] = write_varint(data, ends[i], numbers[i])
