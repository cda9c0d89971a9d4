"""The `dueling-per` command. Each subcommand is a module with a `main(args)`, imported only when it runs."""

import argparse
import sys
import time
from collections.abc import Sequence
from pathlib import Path

from sb3_dueling_per.cli.parser import build_parser
from sb3_dueling_per.errors import run_with_error_handler
from sb3_dueling_per.startup import import_and_freeze_gc


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command line `argv`, by default the process's own, and return the exit status."""
    args = build_parser().parse_args(argv, argparse.Namespace(start_time=time.monotonic()))
    if (working_directory := str(Path.cwd())) not in sys.path:
        sys.path.append(working_directory)  # for the modules that env ids and settings name, as with `python -m`
    return run_with_error_handler(lambda: import_and_freeze_gc(f"{__name__}.{args.command}").main(args))
