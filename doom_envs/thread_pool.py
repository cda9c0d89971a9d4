"""The thread pool under both vector envs. ViZDoom releases the GIL while an engine runs."""

import os
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait

from doom_envs.affinity import pin_current_thread

MAX_ENVS = 256


class EnvThreadPool:
    """Calls a job once for each env index. Workers start at `submit_jobs`, and the caller joins at `complete_jobs`.

    So one core is free between the two calls, and no core idles after them. Workers take indices from the front and
    the caller from the back, which keeps most engines on the same core from step to step.

    :param env_count: The number of indices.
    """

    def __init__(self, env_count: int) -> None:
        self._env_count = env_count
        self._worker_count = min(env_count, (os.process_cpu_count() or 1) - 1)
        self._executor: ThreadPoolExecutor | None = None
        self._worker_futures: list[Future[None]] = []
        self._queue: deque[int] = deque()
        self._job: Callable[[int], None] | None = None

    @property
    def has_pending_jobs(self) -> bool:
        return self._job is not None

    def submit_jobs(self, job: Callable[[int], None]) -> None:
        """Start calling `job(index)` on the worker threads, and return. Pending jobs are canceled first."""
        self._cancel_pending_jobs()
        self._job = job
        self._queue.extend(range(self._env_count))
        if self._worker_count:
            self._executor = self._executor or ThreadPoolExecutor(self._worker_count, "doom_envs")
            for _ in range(self._worker_count):
                self._worker_futures.append(self._executor.submit(_process_queue, job, self._queue.popleft))

    def complete_jobs(self) -> None:
        """Run the remaining jobs on this thread, and wait for the workers. A job's exception is raised here."""
        assert self._job is not None
        try:
            _process_queue(self._job, self._queue.pop)
            for future in self._worker_futures:
                future.result()
            self._worker_futures = []
        finally:
            self._cancel_pending_jobs()

    def run_jobs(self, job: Callable[[int], None]) -> None:
        self.submit_jobs(job)
        self.complete_jobs()

    def close(self) -> None:
        self._cancel_pending_jobs()
        if self._executor is not None:
            self._executor.shutdown()
            self._executor = None

    def __reduce__(self) -> tuple[type[EnvThreadPool], tuple[int]]:
        return type(self), (self._env_count,)

    def _cancel_pending_jobs(self) -> None:
        """Clear the queue, and wait for the jobs that have started."""
        self._queue.clear()
        if self._worker_futures:
            wait(self._worker_futures)
        self._job, self._worker_futures = None, []


def _process_queue(job: Callable[[int], None], pop_index: Callable[[], int]) -> None:
    with pin_current_thread:
        while True:
            try:
                index = pop_index()
            except IndexError:
                return
            job(index)
