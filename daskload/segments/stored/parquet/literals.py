"""An LZ4 block whose end is left as it is, so that any part of that can be read alone.

A block is sequences, each of which is some literal bytes and then a match; the last has no match.
So more bytes can be appended to a finished block, by stating a greater length in its last sequence.
"""

import numpy as np

from daskload.kernels.jit import called, i64, kernel
from daskload.support.arrays import Array, pooled

_IN_TOKEN = 15  # a greater length goes on in further bytes


def with_literals(block: Array, more: Array) -> Array:
    token, literals = _last_sequence(block)
    n_literals = len(block) - literals + len(more)
    if n_literals < _IN_TOKEN:
        length = np.full(1, n_literals << 4, np.uint8)
    else:
        n_full, rest = divmod(n_literals - _IN_TOKEN, 255)
        length = np.full(n_full + 2, 255, np.uint8)
        length[0], length[-1] = _IN_TOKEN << 4, rest
    pieces = block[:token], length, block[literals:], more
    return np.concatenate(pieces, out=pooled(sum(map(len, pieces)), np.uint8))


@called
def _read_length(block: Array, position: int, length: int) -> tuple[int, int]:
    goes_on = length == _IN_TOKEN
    while goes_on:
        byte = i64(block[position])
        position, length, goes_on = position + 1, length + byte, byte == 255
    return position, length


@kernel
def _last_sequence(block: Array) -> tuple[int, int]:
    """Where it starts, and where its literals do."""
    token = 0
    while True:
        literals, n_literals = _read_length(block, token + 1, i64(block[token]) >> 4)
        if literals + n_literals == len(block):
            return token, literals
        token, _ = _read_length(block, literals + n_literals + 2, i64(block[token]) & _IN_TOKEN)
