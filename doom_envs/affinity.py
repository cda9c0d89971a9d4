"""CPU affinity that keeps an engine on the core of the thread that calls it.

The thread and the engine alternate once per tic. Waking an idle core takes longer than the tic, so running both on
one core about doubles the steps per second. On systems other than Linux, the affinity is not set.
"""

import ctypes
import os
import sys
import threading

_get_current_core = ctypes.PyDLL(None).sched_getcpu if sys.platform == "linux" else None


class _ThreadAffinity(threading.local):
    """Inside `with pin_current_thread as core`, the calling thread is pinned to its current core. Reentrant."""

    def __init__(self) -> None:
        self._depth = 0
        self._core: int | None = None
        self._original_cores: set[int] = set()

    def __enter__(self) -> int | None:
        if self._depth == 0 and _get_current_core:
            self._original_cores = os.sched_getaffinity(0)
            self._core = _get_current_core()
            os.sched_setaffinity(0, (self._core,))
        self._depth += 1
        return self._core

    def __exit__(self, *_: object) -> None:
        self._depth -= 1
        if self._depth == 0 and _get_current_core:
            os.sched_setaffinity(0, self._original_cores)


pin_current_thread = _ThreadAffinity()
