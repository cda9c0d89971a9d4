"""Runs rl_zoo3's own scripts with `--algo dueling_dqn` and `--algo dueling_qrdqn` added."""

import argparse
import runpy
import sys
from importlib import import_module
from importlib.util import find_spec

from sb3_dueling_per.config import ALGORITHMS
from sb3_dueling_per.errors import run_with_error_handler
from sb3_dueling_per.startup import import_and_freeze_gc

COMMANDS = {
    "train": "rl_zoo3.train",
    "enjoy": "rl_zoo3.enjoy",
    "record_video": "rl_zoo3.record_video",
    "plot_train": "rl_zoo3.plots.plot_train",
    "all_plots": "rl_zoo3.plots.all_plots",
    "plot_from_file": "rl_zoo3.plots.plot_from_file",
    "best": "sb3_dueling_per.zoo.best",
}


def main() -> int:
    parser = argparse.ArgumentParser(
        prog="python -m sb3_dueling_per.zoo",
        description=f"{__doc__} `train -optimize` also takes `--workers N`; `best` saves a study's best settings.",
    )
    parser.add_argument("command", choices=COMMANDS, help="all other flags go to this script")
    command = parser.parse_args(sys.argv[1:2]).command
    if find_spec("rl_zoo3") is None:
        parser.exit(1, 'error: rl_zoo3 is not installed; install the extra with: pip install ".[zoo]"\n')

    launcher_parser = argparse.ArgumentParser(prog=parser.prog, add_help=False, allow_abbrev=False)
    launcher_parser.add_argument("--workers", type=int, default=1)
    launcher_parser.add_argument("--storage")
    args, flags = launcher_parser.parse_known_args(sys.argv[2:])
    if args.storage:
        args.storage = import_module("sb3_dueling_per.zoo.storage").hide_password(args.storage)
        flags += ["--storage", args.storage]
    if args.workers != 1:
        if args.workers < 1 or not {"-optimize", "--optimize-hyperparameters"} & set(flags):
            parser.error("--workers takes a positive number, and needs train -optimize")
        return import_module("sb3_dueling_per.zoo.workers").run_workers(args.workers, flags, args.storage)

    sys.argv[1:] = flags
    import_and_freeze_gc("sb3_dueling_per.zoo.manager").install_plugin({name: name for name in ALGORITHMS})
    if command == "record_video":  # it has no entry function, and imports its helpers when it runs
        playback = import_module("sb3_dueling_per.zoo.playback")
        vars(import_module("rl_zoo3.utils"))["create_test_env"] = playback.create_playback_env
        runpy.run_module(COMMANDS[command], run_name="__main__")
    else:
        getattr(import_module(COMMANDS[command]), "main" if command == "best" else command)()
    return 0


if __name__ == "__main__":
    sys.exit(run_with_error_handler(main))
