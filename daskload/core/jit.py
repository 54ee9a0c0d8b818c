"""How kernels are compiled: on first use, off the GIL, with bounds checks, cached on disk.

A kernel works on arrays that its caller owns. That lets it go without Numba's reference
counting, which would otherwise cost two atomic operations for each array in each inner call.
"""

from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar, cast

import numba
import numpy as np
from numba.core.caching import FunctionCache

from daskload.core.system import source_digest

Function = TypeVar("Function", bound=Callable[..., Any])

# In a kernel, arithmetic that mixes signed and unsigned integers yields floats, so kernels cast
# freely. The results are machine words, which NumPy's annotations do not describe.
i32: Any = np.int32
i64: Any = np.int64
u32: Any = np.uint32
u64: Any = np.uint64

_MARKS_OF_KERNELS = "@kernel", "@called", "@inlined", "intrinsic"
_OPTIONS = {"boundscheck": True, "error_model": "numpy", "_nrt": False, "no_cfunc_wrapper": True}


class _KernelCache(FunctionCache):  # type: ignore[misc]
    """Numba's cache on disk, with two changes."""

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        # Numba would first import its whole compiler, and SciPy's linear algebra with it: most of
        # a second, for finished machine code that needs neither.
        with self._guard_against_spurious_io_errors():
            return self._load_overload(sig, target_context)

    def _index_key(self, sig: Any, codegen: Any) -> Any:
        # Numba watches only the kernel's own file, and would miss a change to a helper.
        return super()._index_key(sig, codegen), source_digest(*_MARKS_OF_KERNELS)


def kernel(function: Function) -> Function:
    """Compile a function that Python calls."""
    compiled = numba.njit(function, nogil=True, **_OPTIONS)
    # Loading a cached kernel needs no plug-in of Numba's, and compiling loads them by itself.
    compiled._compilation_chain_init_hook = lambda: None
    with suppress(RuntimeError):  # no cache folder is writable
        compiled._cache = _KernelCache(function)
    return cast(Function, compiled)


def called(function: Function) -> Function:
    """Compile a function that only kernels call. It is cached as part of them."""
    # Stated, or it would inherit inlining from a caller.
    return cast(
        Function, numba.njit(function, no_cpython_wrapper=True, forceinline=False, **_OPTIONS)
    )


def inlined(function: Function) -> Function:
    """The same, for one on a hot path."""
    return cast(
        Function, numba.njit(function, no_cpython_wrapper=True, forceinline=True, **_OPTIONS)
    )
