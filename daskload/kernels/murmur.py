"""The steps of MurmurHash3_x86_32, for kernels. Stored datasets and users' servers rely on it."""

from typing import Any

from daskload.kernels.jit import inlined, u32


@inlined
def _rotated(word: Any, bits: int) -> Any:
    return u32(word << u32(bits) | word >> u32(32 - bits))


@inlined
def _scrambled(word: Any) -> Any:
    return u32(_rotated(u32(u32(word) * u32(0xCC9E2D51)), 15) * u32(0x1B873593))


@inlined
def absorbed(state: Any, word: Any) -> Any:
    """The state, which starts as the seed, after four more bytes."""
    return u32(_rotated(u32(state ^ _scrambled(word)), 13) * u32(5) + u32(0xE6546B64))


@inlined
def finished(state: Any, tail: Any, n_bytes: int) -> Any:
    """The hash of `n_bytes`, of which `tail` holds the last 0 to 3."""
    state = u32(state ^ _scrambled(tail) ^ u32(n_bytes))
    state = u32((state ^ state >> u32(16)) * u32(0x85EBCA6B))
    state = u32((state ^ state >> u32(13)) * u32(0xC2B2AE35))
    return u32(state ^ state >> u32(16))
