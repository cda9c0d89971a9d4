"""The engine's process and files: none outlives its owner, however the owner ends."""

import contextlib
import ctypes
import os
import shlex
import signal
import subprocess
import tempfile
import threading
import time
import weakref
from functools import cache, cached_property
from pathlib import Path

import vizdoom

from doom_envs.affinity import pin_current_thread
from doom_envs.shared_memory import SharedMemory, unlink_files

STEP_TIMEOUT_SECONDS = 10
START_TIMEOUT_SECONDS = 60
WATCHDOG_INTERVAL_SECONDS = 0.25

# ViZDoom runs this in place of the engine, which then writes its settings into the temporary directory. The engine
# ignores signals sent to the process group, so that the trainer can finish its step and save.
_LAUNCHER_SCRIPT = """#!/bin/sh
trap '' INT TERM HUP
cd "${{0%/*}}" || exit
for word; do [ "$previous" = +viz_instance_id ] && echo "$$ $word" > engine; previous=$word; done
exec {engine} "$@"
"""

# Waits for its input to close, which happens even when the owner is killed. The owner sends a line once it has
# removed the files itself: "-" if the engine is gone too, or else the engine's process id.
_CLEANUP_SCRIPT = """
while read -r line; do pid=$line; done
if [ -z "$pid" ]; then
    [ -s "$1/engine" ] || sleep 1
    read -r pid id < "$1/engine"
fi
[ "$pid" = - ] || kill -9 "$pid"
[ -z "$id" ] || { sleep 0.2; rm -f /dev/shm/ViZDoom*"$id"; }
rm -rf "$1"
"""

_processes: weakref.WeakSet[EngineProcess] = weakref.WeakSet()
_lock = threading.Lock()
_watchdog: threading.Thread | None = None


class EngineProcess:
    """Starts a configured game. Wrap each blocking call to the engine in `with process:`.

    If the engine dies or hangs inside such a block, a watchdog thread makes the call raise instead of blocking.
    """

    def __init__(self, game: vizdoom.DoomGame) -> None:
        self.game = game
        self.inherited = False  # true in a forked child, which must not use or close its parent's engine
        self.shared_memory = SharedMemory()
        self._core: int | None = None
        self._dead_check_count = 0
        self._remaining_timeout_seconds: float | None = START_TIMEOUT_SECONDS  # None between calls
        with tempfile.TemporaryDirectory(prefix="doom_envs-") as temporary_directory:
            self._pid_file = Path(temporary_directory, "engine")
            self._cleanup_process = _CleanupProcess(temporary_directory)
            self._finalizer = weakref.finalize(self, _stop_engine, game, self._cleanup_process, self.shared_memory)
            _register_with_watchdog(self)
            try:
                self._start_engine(temporary_directory)
            except BaseException:
                self.close()
                raise

    @cached_property
    def pid(self) -> int:
        return int(self._pid_file.read_text().split()[0])

    @cached_property
    def instance_id(self) -> str:
        """The suffix of the files in shared memory. ViZDoom reports it only while the game is running."""
        return self._pid_file.read_text().split()[1]

    def __enter__(self) -> None:
        self._remaining_timeout_seconds = STEP_TIMEOUT_SECONDS
        if (core := pin_current_thread.__enter__()) != self._core and core is not None:
            self._core = core
            with contextlib.suppress(ProcessLookupError):  # the call that follows reports a dead engine
                os.sched_setaffinity(self.pid, (core,))

    def __exit__(self, *_: object) -> None:
        self._remaining_timeout_seconds = None
        pin_current_thread.__exit__()

    def close(self) -> None:
        self._finalizer()

    def _start_engine(self, temporary_directory: str) -> None:
        try:
            _init_game(self.game, temporary_directory)
            self.shared_memory.map_queues(self.instance_id)
            self.shared_memory.map_game_state(self.instance_id)
        finally:
            self._remaining_timeout_seconds = None
            with contextlib.suppress(FileNotFoundError, IndexError):  # the launcher did not run
                unlink_files(self.instance_id)  # both sides have mapped them, or the engine is dead
        self._cleanup_process.send_line(self.pid)

    def _check_timeout(self) -> None:
        if (remaining_seconds := self._remaining_timeout_seconds) is None:
            return
        # The timeout counts watchdog iterations, so time spent in SIGSTOP does not expire it.
        remaining_seconds -= WATCHDOG_INTERVAL_SECONDS
        self._remaining_timeout_seconds = None if self._remaining_timeout_seconds is None else remaining_seconds
        with contextlib.suppress(OSError, IndexError):  # during the start, the files may not exist yet
            try:
                os.kill(self.pid, signal.SIGKILL if remaining_seconds < 0 else 0)
            except ProcessLookupError:
                self.shared_memory.map_queues(self.instance_id)
                self.shared_memory.unlock_queues()
                self._dead_check_count += 1
                if self._dead_check_count > 2:
                    self.shared_memory.wake_queue_waiters()

    def _detach_after_fork(self) -> None:
        self.inherited = True
        if self._finalizer.detach():
            self._cleanup_process.pipe.close()
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(self.game))  # its destructor would close the engine


class _CleanupProcess:
    def __init__(self, temporary_directory: str) -> None:
        self._process = subprocess.Popen(
            ["/bin/sh", "-c", _CLEANUP_SCRIPT, "doom_envs-cleanup", temporary_directory],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            bufsize=0,
            start_new_session=True,
        )
        assert self._process.stdin is not None
        self.pipe = self._process.stdin

    def send_line(self, line: object) -> None:
        with contextlib.suppress(BrokenPipeError):
            self.pipe.write(f"{line}\n".encode())

    def run_cleanup(self) -> None:
        self.pipe.close()
        self._process.wait()


def _stop_engine(game: vizdoom.DoomGame, cleanup_process: _CleanupProcess, shared_memory: SharedMemory) -> None:
    if not game.is_running():
        cleanup_process.send_line("-")
    cleanup_process.run_cleanup()  # kills the engine: a hung one would never answer a request to close
    shared_memory.unlock_queues()  # `close` holds the GIL, so the watchdog cannot do this
    game.close()


def _init_game(game: vizdoom.DoomGame, temporary_directory: str) -> None:
    """Start the engine through the launcher, without loading a `_vizdoom.cfg` from the working directory."""
    launcher = Path(temporary_directory, "launch")
    # Written by a child: a file that this process held open during another thread's fork could not be run.
    script = _LAUNCHER_SCRIPT.format(engine=shlex.quote(vizdoom.exe_path))
    subprocess.run(["/bin/sh", "-c", 'printf %s "$1" > "$0" && chmod 700 "$0"', launcher, script], check=True)
    game.set_vizdoom_path(str(launcher))
    with _lock:
        if os.path.exists("_vizdoom.cfg"):  # noqa: PTH110
            with contextlib.chdir(temporary_directory):
                game.init()
            return
    game.init()


def _register_with_watchdog(process: EngineProcess) -> None:
    global _watchdog
    with _lock:
        _register_fork_handler()
        _processes.add(process)
        if _watchdog is None:
            _watchdog = threading.Thread(target=_run_watchdog, name="doom_envs-watchdog", daemon=True)
            _watchdog.start()


def _run_watchdog() -> None:
    while True:
        time.sleep(WATCHDOG_INTERVAL_SECONDS)
        _check_timeouts()


def _check_timeouts() -> None:
    for reference in _processes.data.copy():  # type: ignore[attr-defined]  # one atomic copy needs no lock
        if process := reference():
            process._check_timeout()


def _reset_after_fork() -> None:
    global _lock, _watchdog
    _lock, _watchdog = threading.Lock(), None
    for process in list(_processes):
        process._detach_after_fork()
    _processes.clear()


@cache
def _register_fork_handler() -> None:
    """Called on first use, since the module must import on Windows."""
    os.register_at_fork(after_in_child=_reset_after_fork)
