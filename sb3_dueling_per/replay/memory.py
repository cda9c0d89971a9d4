"""Rejects a replay buffer that exceeds the available memory."""

from pathlib import Path

import psutil

_CGROUP_LIMIT_PATH = Path("/sys/fs/cgroup/memory.max")


def require_memory(required_bytes: int, capacity: int, resident_bytes: int = 0) -> None:
    """Raise `MemoryError` if `required_bytes` exceeds the available memory or the cgroup limit.

    :param required_bytes: The size of the full buffer.
    :param capacity: The buffer's transition count, for the error message.
    :param resident_bytes: The part of `required_bytes` that is already in memory.
    """
    available_bytes = psutil.virtual_memory().available + resident_bytes
    if _CGROUP_LIMIT_PATH.exists() and (limit := _CGROUP_LIMIT_PATH.read_text().strip()).isdigit():
        available_bytes = min(available_bytes, int(limit))
    if required_bytes > available_bytes:
        raise MemoryError(
            f"A replay buffer of {capacity:,} transitions needs {required_bytes / 1e9:,.1f} GB of memory, but "
            f"{available_bytes / 1e9:,.1f} GB is available. "
            f"Lower buffer_size to {capacity * available_bytes // required_bytes:,} or less."
        )
