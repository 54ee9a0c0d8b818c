"""How kernels are compiled: on first use, off the GIL, with bounds checks, cached on disk.

A kernel works on arrays that its caller owns. That lets it go without Numba's reference
counting, which would otherwise cost two atomic operations for each array in each inner call.
"""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba
import numpy as np

from daskload.kernels.cache import enable_cache

Function = TypeVar("Function", bound=Callable[..., Any])

# In a kernel, arithmetic that mixes signed and unsigned integers yields floats, so kernels cast
# freely. The results are machine words, which NumPy's annotations do not describe.
i32: Any = np.int32
i64: Any = np.int64
u32: Any = np.uint32
u64: Any = np.uint64

_OPTIONS = {"boundscheck": True, "error_model": "numpy", "_nrt": False, "no_cfunc_wrapper": True}


def kernel(function: Function, **options: Any) -> Function:
    """Compile a function that Python calls."""
    compiled = numba.njit(function, nogil=True, **_OPTIONS, **options)
    enable_cache(compiled)
    return cast(Function, compiled)


def summing_kernel(function: Function) -> Function:
    """One that may add floats in any order, as vector code must."""
    return kernel(function, fastmath={"reassoc", "contract"})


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
