"""Displays progress: as a bar on a terminal, and as periodic lines elsewhere."""

import sys
import time
from typing import Self

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn

BAR_INTERVAL_SECONDS = 0.5
LINE_INTERVAL_SECONDS = 10.0


class ProgressDisplay:
    """A context manager.

    :param is_main_output: Write to stdout from the first update, and keep the final bar. Otherwise write to stderr,
        and only if the task takes longer than one interval.
    """

    def __init__(self, is_main_output: bool = False) -> None:
        self._stream = sys.stdout if is_main_output else sys.stderr
        console = Console(stderr=not is_main_output)
        columns = BarColumn(), TaskProgressColumn(), TimeElapsedColumn(), TextColumn("{task.description}")
        self._bar = Progress(*columns, console=console, auto_refresh=False, transient=not is_main_output)
        self._is_terminal = console.is_terminal
        self._task = self._bar.add_task("starting", total=1)
        self._interval_seconds = BAR_INTERVAL_SECONDS if self._is_terminal else LINE_INTERVAL_SECONDS
        self._next_update_time = time.monotonic() + (0 if is_main_output else self._interval_seconds)

    def __enter__(self) -> Self:
        if self._is_terminal:
            self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._is_terminal:
            self._bar.stop()

    def is_due(self) -> bool:
        """Return whether the interval since the last update has elapsed."""
        return time.monotonic() >= self._next_update_time

    def show_progress(self, fraction: float, text: str) -> None:
        """Display the completed `fraction`, from 0 to 1, followed by `text`."""
        self._next_update_time = time.monotonic() + self._interval_seconds
        if self._is_terminal:
            self._bar.update(self._task, completed=min(fraction, 1), description=text, refresh=True)
        else:
            print(f"{min(fraction, 1):4.0%}  {text}", file=self._stream, flush=True)
