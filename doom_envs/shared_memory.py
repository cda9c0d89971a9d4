"""The files that ViZDoom shares with an engine on Linux. This is the only module that depends on their layout."""

import ctypes
import mmap
import platform
import struct
import time
from pathlib import Path

DIRECTORY = Path("/dev/shm")
MUTEX_OFFSET = 48  # of the pthread mutex in a Boost.Interprocess message queue
CONDITION_OFFSET, CONDITION_SIZE = 88, 48  # of the pthread condition variable that its receiver waits on
GAME_TIC_OFFSET = 152  # of SMGameState::GAME_TIC
_SYS_FUTEX, _FUTEX_WAKE = 202, 1  # on x86-64


class SharedMemory:
    """Mappings of the first page of an engine's two message queues and of its game state."""

    def __init__(self) -> None:
        self._queues: list[mmap.mmap] = []
        self._game_state: list[mmap.mmap] = []

    def map_queues(self, instance_id: str) -> None:
        self._queues = self._queues or _map_files(f"ViZDoomMQ*{instance_id}")

    def map_game_state(self, instance_id: str) -> None:
        self._game_state = _map_files(f"ViZDoomSM{instance_id}")

    def unlock_queues(self) -> None:
        """Release the mutexes of the queues. Call this only after the engine has died.

        The mutexes are not robust, and the engine holds one while it wakes the caller. If it is killed then, every
        ViZDoom call on that game blocks indefinitely, including the one that would report the exit.
        """
        for queue in self._queues:
            ctypes.CDLL(None).pthread_mutex_unlock(ctypes.byref(ctypes.c_int.from_buffer(queue, MUTEX_OFFSET)))

    def wake_queue_waiters(self) -> None:
        """Wake the threads that `unlock_queues` has left blocked. Call this only after the engine has died.

        An engine killed inside `pthread_cond_signal` loses the wakeup, or leaves the condition variable's own lock
        held. In glibc, a waiter returns from a condition variable of all ones, and a signaler from one of all zeros.
        """
        if platform.machine() != "x86_64":
            return
        for fill_byte in (b"\xff", b"\0"):
            for queue in self._queues:
                queue[CONDITION_OFFSET : CONDITION_OFFSET + CONDITION_SIZE] = fill_byte * CONDITION_SIZE
                for offset in range(CONDITION_OFFSET, CONDITION_OFFSET + CONDITION_SIZE, 4):
                    word = ctypes.c_int.from_buffer(queue, offset)
                    ctypes.CDLL(None).syscall(_SYS_FUTEX, ctypes.byref(word), _FUTEX_WAKE, 2**31 - 1)
            time.sleep(0.05)

    def read_game_tic(self) -> int | None:
        """The tics since the engine started, or None if the game state is not mapped."""
        return struct.unpack_from("I", self._game_state[0], GAME_TIC_OFFSET)[0] if self._game_state else None


def unlink_files(instance_id: str) -> None:
    """Remove an engine's files. Existing mappings stay valid."""
    for path in DIRECTORY.glob(f"ViZDoom*{instance_id}"):
        path.unlink(missing_ok=True)


def _map_files(pattern: str) -> list[mmap.mmap]:
    mappings = []
    for path in sorted(DIRECTORY.glob(pattern)):
        with path.open("r+b") as file:
            mappings.append(mmap.mmap(file.fileno(), 4096, trackfd=False))
    return mappings
