"""Compiles kernels: on first use, off the GIL, with bounds checks, and cached on disk.

A kernel works on arrays that its caller owns. That lets it go without Numba's reference
counting, which would otherwise cost two atomic operations for each array in each inner call.

`enable_cache` is the only place that relies on Numba's internals. Each of its patches has a test
in tests/core/test_kernel_cache.py that fails without it. If the internals change, kernels are
compiled in each process, and a warning says so.
"""

from __future__ import annotations

import logging
import re
import sys
import zlib
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
import numpy as np

from daskload.core.digests import digest

_MARKS_OF_KERNELS = "@kernel", "@summing_kernel", "@called", "@inlined", "intrinsic"

_IMPORT = re.compile(r"^from (daskload[\w.]*) import \(?\s*(\w+)", re.MULTILINE)

logger = logging.getLogger("daskload")

Function = TypeVar("Function", bound=Callable[..., Any])

# In a kernel, arithmetic that mixes signed and unsigned integers yields floats, so kernels cast
# freely. The results are machine words, which NumPy's annotations do not describe.
i32: Any = np.int32
i64: Any = np.int64
u32: Any = np.uint32
u64: Any = np.uint64

_OPTIONS = {"boundscheck": True, "error_model": "numpy", "_nrt": False, "no_cfunc_wrapper": True}


def kernel(function: Function, **options: Any) -> Function:
    """Compiles a function that Python calls."""
    compiled = numba.njit(function, nogil=True, **_OPTIONS, **options)
    enable_cache(compiled, function.__module__)
    return cast(Function, compiled)


def summing_kernel(function: Function) -> Function:
    """Compiles a kernel that may add floats in any order, as vector code must."""
    return kernel(function, fastmath={"reassoc", "contract"})


def called(function: Function) -> Function:
    """Compiles a function that only kernels call. It is cached as part of them."""
    # Stated, or it would inherit inlining from a caller.
    return cast(
        Function, numba.njit(function, no_cpython_wrapper=True, forceinline=False, **_OPTIONS)
    )


def inlined(function: Function) -> Function:
    """As `called`, for a function on a hot path."""
    return cast(
        Function, numba.njit(function, no_cpython_wrapper=True, forceinline=True, **_OPTIONS)
    )


def enable_cache(dispatcher: Any, module: str) -> None:
    """Does what `cache=True` does, except that any fault in the cache is only a miss."""
    disabled = getattr(dispatcher, "_cache", None)
    try:
        dispatcher.enable_caching()
        dispatcher._cache = _Cache(dispatcher._cache, module)
    except Exception as error:  # also when no folder is writable
        _warn_once(type(error).__name__)
        dispatcher._cache = disabled  # unchecked, it could serve stale code
    # Loading a cached kernel needs no plug-in of Numba's, and compiling loads them by itself.
    dispatcher._compilation_chain_init_hook = lambda: None


class _Cache:
    """Wraps Numba's cache, which raises on a full disk or a damaged file."""

    def __init__(self, numbas: Any, module: str) -> None:
        self._numbas = numbas
        numbas._cache_file = _CheckedEntries(numbas._cache_file, module)
        # Numba's public method would first import its whole compiler, and SciPy's linear algebra
        # with it: most of a second, for finished machine code that needs neither.
        self._load = getattr(numbas, "_load_overload", numbas.load_overload)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._numbas, name)

    def load_overload(self, *arguments: Any) -> Any:
        try:
            return self._load(*arguments)
        except Exception:
            return None

    def save_overload(self, *arguments: Any) -> None:
        try:
            self._numbas.save_overload(*arguments)
        except Exception as error:
            _warn_once(getattr(error, "strerror", None) or type(error).__name__)


class _CheckedEntries:
    """Stores each entry with its own key and checksum.

    The index that leads to it can be wrong: two processes that compile different signatures give
    them the same file.
    """

    def __init__(self, files: Any, module: str) -> None:
        self._files, self._module = files, module

    def __getattr__(self, name: str) -> Any:
        return getattr(self._files, name)

    def load(self, key: Any) -> Any:
        from numba.cloudpickle import loads

        key = key, _digest_of_helpers(self._module)
        if entry := self._files.load(key):
            checksum, encoded = entry
            if zlib.crc32(encoded) == checksum:
                stored_key, code = loads(encoded)
                return code if stored_key == key else None
        return None

    def save(self, key: Any, code: Any) -> None:
        from numba.core.serialize import dumps

        key = key, _digest_of_helpers(self._module)
        encoded = dumps((key, code))
        entry = zlib.crc32(encoded), encoded
        try:
            self._files.save(key, entry)
        except Exception:  # saving reads the index first, so a damaged one would stay for ever
            self._files.flush()
            self._files.save(key, entry)


@cache
def _digest_of_helpers(module: str) -> str:
    """Digests the kernels' modules that this one imports, directly or through one another.

    Numba watches only a kernel's own file, and would miss a change to a helper.
    """
    sources, waiting = dict[str, str](), [module]
    while waiting:
        name = waiting.pop()
        source = _source_of(name)
        if name not in sources and any(mark in source for mark in _MARKS_OF_KERNELS):
            sources[name] = source
            for package, first_name in _IMPORT.findall(source):
                waiting += package, f"{package}.{first_name}"  # that may be a module too
    return digest("".join(sources[name] for name in sorted(sources)))


@cache
def _source_of(module: str) -> str:
    path = getattr(sys.modules.get(module), "__file__", None)
    return Path(path).read_text(encoding="utf-8") if path else ""


@cache
def _warn_once(reason: str) -> None:
    logger.warning(
        "Compiled kernels cannot be cached (%s), so each process will spend seconds compiling. "
        "Set NUMBA_CACHE_DIR to a writable folder with free space, or upgrade daskload.",
        reason,
    )
