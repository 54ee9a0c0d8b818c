"""Numba's cache on disk, changed so that any fault in it is a miss.

This is the only place that relies on how Numba caches. If that changes, kernels are compiled in
each process, and a warning says so.
"""

import logging
import zlib
from functools import cache
from typing import Any

from daskload.support.system import source_digest

_MARKS_OF_KERNELS = "@kernel", "@summing_kernel", "@called", "@inlined", "intrinsic"

logger = logging.getLogger("daskload")


def enable_cache(dispatcher: Any) -> None:
    disabled = getattr(dispatcher, "_cache", None)
    try:
        dispatcher.enable_caching()
        dispatcher._cache = _Cache(dispatcher._cache)
    except Exception as error:  # also when no folder is writable
        _warn_once(type(error).__name__)
        dispatcher._cache = disabled  # unchecked, it could serve stale code
    # Loading a cached kernel needs no plug-in of Numba's, and compiling loads them by itself.
    dispatcher._compilation_chain_init_hook = lambda: None


class _Cache:
    def __init__(self, numbas: Any) -> None:
        self._numbas = numbas
        numbas._cache_file = _CheckedEntries(numbas._cache_file)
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
    """Each entry holds its own key and checksum, since the index that leads to it can be wrong:
    two processes that compile different signatures give them the same file."""

    def __init__(self, files: Any) -> None:
        self._files = files

    def __getattr__(self, name: str) -> Any:
        return getattr(self._files, name)

    def load(self, key: Any) -> Any:
        from numba.cloudpickle import loads

        if entry := self._files.load(key := _with_helpers(key)):
            checksum, encoded = entry
            if zlib.crc32(encoded) == checksum:
                stored_key, code = loads(encoded)
                return code if stored_key == key else None
        return None

    def save(self, key: Any, code: Any) -> None:
        from numba.core.serialize import dumps

        encoded = dumps((key := _with_helpers(key), code))
        entry = zlib.crc32(encoded), encoded
        try:
            self._files.save(key, entry)
        except Exception:  # saving reads the index first, so a damaged one would stay for ever
            self._files.flush()
            self._files.save(key, entry)


def _with_helpers(key: Any) -> Any:
    """Numba watches only the kernel's own file, and would miss a change to a helper."""
    return key, source_digest(*_MARKS_OF_KERNELS)


@cache
def _warn_once(reason: str) -> None:
    logger.warning(
        "Compiled kernels cannot be cached (%s), so each process will spend seconds compiling. "
        "Set NUMBA_CACHE_DIR to a writable folder with free space, or upgrade daskload.",
        reason,
    )
