"""Reports expected exceptions as a one-line error message."""

import os
import signal
import sys
from collections.abc import Callable

from gymnasium.error import Error as GymnasiumError

# SB3 reports invalid arguments with assertions, and repeated engine failures raise a RuntimeError.
_REPORTED_EXCEPTIONS = (
    *(ValueError, TypeError, AssertionError, OSError, ImportError, MemoryError, FloatingPointError, RuntimeError),
    GymnasiumError,
)


def run_with_error_handler(command: Callable[[], int | None]) -> int:
    """Call `command` and return its exit status. With `DUELING_PER_TRACEBACK=1`, exceptions propagate."""
    try:
        return command() or 0
    except KeyboardInterrupt:
        print("Interrupted", file=sys.stderr)
        return 128 + signal.SIGINT
    except _REPORTED_EXCEPTIONS as error:
        if os.environ.get("DUELING_PER_TRACEBACK"):
            raise
        message = " ".join([str(error) or type(error).__name__, *getattr(error, "__notes__", ())])
        print("error:", *message.split(), file=sys.stderr)
        return 1
