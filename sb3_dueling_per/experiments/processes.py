"""Runs training commands in parallel processes that divide the cores among them."""

import os
import subprocess
import sys
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from queue import SimpleQueue

from sb3_dueling_per.experiments.budget import handle_stop_signals

_SIGNAL_POLL_SECONDS = 0.2  # a signal that another thread receives does not interrupt the main thread's wait


class ProcessPool:
    """Runs at most `max_processes` Python processes at once; by default, one per core."""

    def __init__(self, max_processes: int | None = None) -> None:
        self._core_ids = list(range(os.process_cpu_count() or 1))
        if hasattr(os, "sched_getaffinity"):
            self._core_ids = sorted(os.sched_getaffinity(0))[: len(self._core_ids)]
        self._max_processes = max_processes or len(self._core_ids)
        self._free_core_sets: SimpleQueue[list[int]] = SimpleQueue()
        self._processes: list[subprocess.Popen[str]] = []
        self.stop_signal: int | None = None

    def run_commands(self, commands: Mapping[str, Sequence[str]]) -> dict[str, int | None]:
        """Run each list of interpreter arguments in `commands`, and print its output with its key as a prefix.

        SIGINT, SIGTERM or SIGHUP is stored in `stop_signal`, and forwarded to the running processes as SIGTERM.

        :return: The exit status for each key, or `None` if a signal arrived before the command started.
        """
        process_count = min(self._max_processes, len(commands))
        for index in range(process_count):
            self._free_core_sets.put(self._core_ids[index % len(self._core_ids) :: process_count])
        with handle_stop_signals(self._stop_processes), ThreadPoolExecutor(process_count) as executor:
            futures = {name: executor.submit(self._run_command, name, command) for name, command in commands.items()}
            while wait(futures.values(), _SIGNAL_POLL_SECONDS).not_done:
                pass
        return {name: future.result() for name, future in futures.items()}

    def _run_command(self, name: str, arguments: Sequence[str]) -> int | None:
        if self.stop_signal is not None:
            return None
        core_ids = self._free_core_sets.get()
        environment = os.environ | {
            "OMP_NUM_THREADS": str(len(core_ids)),
            "PYTHON_CPU_COUNT": str(len(core_ids)),
            "PYTHONPATH": os.pathsep.join(sys.path),
            "PYTHONIOENCODING": "utf-8",
        }
        try:
            with subprocess.Popen(
                [sys.executable, "-P", *arguments],
                env=environment,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                encoding="utf-8",
                errors="replace",
            ) as process:
                self._processes.append(process)
                if hasattr(os, "sched_setaffinity"):
                    os.sched_setaffinity(process.pid, core_ids)
                if self.stop_signal is not None:  # it arrived during the start
                    process.terminate()
                for line in process.stdout or ():
                    with suppress(OSError):  # the processes continue if stdout is closed
                        print(f"[{name}] {line}", end="", flush=True)
            return process.returncode
        finally:
            self._free_core_sets.put(core_ids)

    def _stop_processes(self, signal_number: int) -> None:
        self.stop_signal = self.stop_signal or signal_number
        if sys.platform != "win32":  # there, `terminate` kills, and Ctrl-C reaches every process of the console
            for process in self._processes:
                process.terminate()
