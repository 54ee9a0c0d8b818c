"""Keeps a mapped file from killing the process, if it is cut short or its disk fails.

Reading such a page raises SIGBUS. No check beforehand can rule that out, since the file may change
between the check and the read. So a handler puts zeros in place of the mapping, notes that it did,
and lets the read go on. Whoever reads must then ask `has_faulted` before trusting the result.

Any other SIGBUS goes to the handler that was there before. This is for Linux alone.
"""

import ctypes
import platform
import signal
import sys
from functools import cache
from typing import Any

import numpy as np
from llvmlite import binding
from numba import types
from numba.core.ccallback import CFunc

from daskload.core.intrinsics import address_of_symbol, load_uint32, load_word, store_word
from daskload.core.jit import enable_cache, i32

# The layouts of `sigaction` and `siginfo_t` below are those of these processors.
IS_AVAILABLE = sys.platform == "linux" and platform.machine() in ("x86_64", "aarch64")
MAP_FIXED = 0x10
MOST_MAPPINGS = 2**15  # Linux lets a process map 65,530 areas in all

_ACTION_WORDS, _ACTION_FLAGS = 19, 17
_SA_SIGINFO, _SA_ONSTACK = 4, 0x08000000
_CODE_AT, _ADDRESS_AT = 8, 16
_START, _STOP, _HAS_FAULTED, _SLOT_WORDS = range(4)
_ZEROS = MAP_FIXED | 0x22  # private and anonymous
_READ_ONLY = 1

# The earlier handler, and then a slot for each mapping. Compiled code finds it by its symbol.
_state = np.zeros(_ACTION_WORDS + MOST_MAPPINGS * _SLOT_WORDS, np.int64)
_slots = _state[_ACTION_WORDS:].reshape(-1, _SLOT_WORDS)
_free_slots = list(reversed(range(MOST_MAPPINGS)))
_SYMBOL = "daskload_mappings"
_state_address = address_of_symbol(_SYMBOL)

_word, _int = types.int64, types.int32
_mmap = types.ExternalFunction("mmap", _word(_word, _word, _int, _int, _int, _word))
_sigaction = types.ExternalFunction("sigaction", _int(_int, _word, _word))
_raise = types.ExternalFunction("raise", _int(_int))

_Action = ctypes.c_int64 * _ACTION_WORDS


def watch(address: int, n_bytes: int) -> int | None:
    """Guards a mapping. Returns its slot, or None if there are too many."""
    try:
        slot = _free_slots.pop()
    except IndexError:
        return None
    _slots[slot] = address, address + n_bytes, False
    return slot


def forget(slot: int) -> None:
    _slots[slot, _STOP] = 0
    _free_slots.append(slot)


def has_faulted(slot: int) -> bool:
    return bool(_slots.item(slot, _HAS_FAULTED))


def clear_fault(slot: int) -> None:
    _slots[slot, _HAS_FAULTED] = False


def is_in_use() -> bool:
    return len(_free_slots) < MOST_MAPPINGS


def install_handler() -> None:
    """Call it before each use of a mapping, as torch and faulthandler install their own."""
    sigaction, _, ours = _handler()
    current = _Action()
    sigaction(signal.SIGBUS, None, current)
    if current[0] != ours[0]:
        sigaction(signal.SIGBUS, ours, ctypes.c_void_p(_state.ctypes.data))


@cache
def _handler() -> tuple[Any, CFunc, Any]:
    """libc's `sigaction`, the compiled handler, and the action that names it."""
    binding.add_symbol(_SYMBOL, _state.ctypes.data)
    compiled = CFunc(_on_bus_error, ((_int, _word, _word), types.void), {}, {"_nrt": False})
    enable_cache(compiled, __name__)
    compiled.compile()
    assert compiled.address is not None
    action = _Action(compiled.address)
    action[_ACTION_FLAGS] = _SA_SIGINFO | _SA_ONSTACK
    return ctypes.PyDLL(None).sigaction, compiled, action


def _on_bus_error(number: int, info: int, context: int) -> None:
    state = _state_address()
    is_a_fault = i32(load_uint32(info + _CODE_AT)) > 0  # and not sent by a process
    address = load_word(info + _ADDRESS_AT) if is_a_fault else 0
    for index in range(MOST_MAPPINGS):
        slot = state + 8 * (_ACTION_WORDS + index * _SLOT_WORDS)
        start, stop = load_word(slot + 8 * _START), load_word(slot + 8 * _STOP)
        if start <= address < stop:
            store_word(slot + 8 * _HAS_FAULTED, 1)
            if _mmap(start, stop - start, _READ_ONLY, _ZEROS, -1, 0) == start:
                return
    _sigaction(number, state, 0)
    store_word(state, 0)  # if that handler passes it back, the default one is next
    _raise(number)
