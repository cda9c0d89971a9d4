"""The training budget of a run, in steps or in minutes, and the signals that end it early."""

import signal
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from sb3_dueling_per.algorithm import DuelingDoubleBase
from sb3_dueling_per.experiments.run_directory import RunConfig


class Budget:
    """Tracks a run's progress across resumes.

    :param model: Its attribute `seconds_trained` stores the time of earlier invocations.
    :param config: Defines the budget.
    :param start_time: The `time.monotonic()` at which this invocation started.
    """

    def __init__(self, model: DuelingDoubleBase, config: RunConfig, start_time: float) -> None:
        self._model, self._minutes, self._total_steps = model, config.minutes, config.settings["n_timesteps"]
        self._time_origin = start_time - vars(model).get("seconds_trained", 0.0)
        self.stop_signal: int | None = None

    def get_elapsed_seconds(self) -> float:
        """Return the wall-clock time of all invocations."""
        return time.monotonic() - self._time_origin

    def get_progress(self) -> float:
        """Return the fraction of the budget that is used. It can exceed 1."""
        if self._minutes is None:
            return self._model.num_timesteps / self._total_steps
        return self.get_elapsed_seconds() / (60 * self._minutes)

    def get_remaining_steps(self) -> int:
        """Return the `total_timesteps` for `learn`."""
        return self._total_steps - self._model.num_timesteps if self._minutes is None else sys.maxsize // 2

    def request_stop(self, signal_number: int) -> None:
        """Make `should_stop` return true, and record `signal_number` in `stop_signal`."""
        self.stop_signal = self.stop_signal or signal_number

    def should_stop(self) -> bool:
        """Return whether a signal arrived or the time expired. `learn` enforces a budget in steps."""
        return self.stop_signal is not None or (self._minutes is not None and self.get_progress() >= 1)


@contextmanager
def handle_stop_signals(handler: Callable[[int], None]) -> Iterator[None]:
    """Call `handler` with the number of each SIGINT, SIGTERM and SIGHUP. A second SIGINT has its previous effect.

    A repeated SIGTERM or SIGHUP must not abort a save: a process receives one with its group and one from its parent.
    """

    def handle_signal(number: int, _frame: object) -> None:
        if number == signal.SIGINT:
            signal.signal(number, previous_handlers[number])
        handler(number)

    numbers = [signal.SIGINT, signal.SIGTERM]
    if hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # `nohup` ignores it
        numbers.append(signal.SIGHUP)
    previous_handlers = {int(number): signal.getsignal(number) for number in numbers}
    try:
        for number in previous_handlers:
            signal.signal(number, handle_signal)
        yield
    finally:
        for number, previous_handler in previous_handlers.items():
            signal.signal(number, previous_handler)
