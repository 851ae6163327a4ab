"""Compiling a kernel with numba, for this CPU, through a disk cache."""

from collections.abc import Callable
from contextlib import suppress
from hashlib import sha256
from pathlib import Path
from typing import Any

import numba
from numba.core.caching import FunctionCache
from numba.core.registry import cpu_target

_TRIPLE, _, _FEATURES = cpu_target.target_context.codegen().magic_tuple()

# Two of the CPU's registers, or four on ARM: enough independent sums to keep its adders busy.
WIDTH = 32 if "+avx512f" in _FEATURES else 16
HALF_WIDTH = WIDTH // 2
# An x86 CPU without F16C would convert float16 through a library call that may not be there.
HAS_FLOAT16 = "+f16c" in _FEATURES or not _TRIPLE.startswith("x86")
# Intel's CPUs run this instruction slower than float32 arithmetic. Only AMD's have SSE4a.
HAS_BFLOAT16 = "+avx512bf16" in _FEATURES and "+sse4a" in _FEATURES

# numba checks only the file that a function stands in, not those of its intrinsics.
_SOURCES = sha256(b"".join(map(Path.read_bytes, sorted(Path(__file__).parent.glob("*.py")))))

WORDS = numba.types.CPointer(numba.int64)
# A kernel does one task of a job: (the job's arguments, the task's number).
KERNEL = numba.void(WORDS, numba.int64)


def compiled(function: Callable[..., None], variant: object = None, signature: Any = KERNEL) -> Any:
    """`function` as native code. `variant` tells apart the closures made from one function."""
    # A cache file for each variant: processes that share one index can mix up its entries.
    digest = sha256(repr((variant, _TRIPLE, _FEATURES, _SOURCES.digest())).encode()).hexdigest()
    function.__qualname__ = f"{function.__name__}_{digest[:16]}"
    options = {"error_model": "numpy", "_nrt": False}
    try:
        return numba.cfunc(signature, cache=True, **options)(function)
    except Exception:  # the cache is read-only, full or damaged; any other error comes again
        with suppress(RuntimeError, OSError):
            FunctionCache(function).flush()  # so that the next process writes it afresh
        return numba.cfunc(signature, **options)(function)
