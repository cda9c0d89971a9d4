"""Runs several tuning processes on one study."""

import os
import signal
import subprocess
import sys
from functools import partial

from sb3_dueling_per.zoo.storage import get_worker_environment


def run_workers(worker_count: int, flags: list[str], storage_url: str | None) -> int:
    """Run `train` with `flags` in `worker_count` processes, which divide the cores among them.

    :param storage_url: The result of `hide_password`, if `flags` name a storage.
    :return: The exit status of the first worker that failed, or 0.
    """
    is_linux = sys.platform == "linux"
    cores = sorted(os.sched_getaffinity(0)) if is_linux else list(range(os.process_cpu_count() or 1))
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(128 + signal.SIGTERM))
    signal.signal(signal.SIGINT, lambda *_: None)  # Ctrl-C reaches the workers too, which finish their reports
    workers: list[subprocess.Popen[bytes]] = []
    try:
        for index in range(worker_count):
            worker_cores = cores[index % len(cores) :: worker_count]
            worker = subprocess.Popen(
                [sys.executable, "-m", "sb3_dueling_per.zoo", "train", *flags],
                env=os.environ | {"OMP_NUM_THREADS": str(len(worker_cores))} | get_worker_environment(storage_url),
                preexec_fn=partial(os.sched_setaffinity, 0, worker_cores) if is_linux else None,
            )
            workers.append(worker)
        exit_statuses = [worker.wait() for worker in workers]
    finally:
        for worker in workers:
            worker.terminate()
    return next((abs(status) for status in exit_statuses if status), 0)
