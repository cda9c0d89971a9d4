"""Numba decorators with a safe on-disk cache. This is the only module that reads Numba's private attributes."""

import hashlib
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, cast

from numba import njit


def compile_function[F: Callable[..., Any]](function: F, **options: Any) -> F:
    """`njit` that releases the GIL, and caches where a cache directory is writable.

    Numba invalidates a cache entry only if the function's own file changes, although the entry includes the callees.
    Here any source file in the function's directory invalidates it, so keep callees in that directory.
    """
    dispatcher: Any = njit(nogil=True, **options)(function)
    if dispatcher is not function:  # NUMBA_DISABLE_JIT returns the function itself
        with suppress(RuntimeError):  # no writable directory: compile in each process
            dispatcher.enable_caching()
            dispatcher._cache._cache_file._source_stamp = _hash_sources(Path(function.__code__.co_filename).parent)
    return cast(F, dispatcher)


def compile_kernel[F: Callable[..., Any]](function: F) -> F:
    """`compile_function` for arithmetic: sums may be reordered to vectorize. NaN and infinity keep their meaning."""
    return compile_function(function, fastmath={"reassoc", "contract"}, error_model="numpy")


@cache
def _hash_sources(directory: Path) -> bytes:
    paths = [Path(__file__), *sorted(directory.glob("*.py"))]
    return hashlib.sha256(b"".join(path.read_bytes() for path in paths)).digest()
