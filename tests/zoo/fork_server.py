"""Imports the zoo once, and runs each requested `python -m` command in a forked process.

Importing rl_zoo3 patches Gymnasium, so the tests cannot do it in their own process, and it takes several seconds.
Each input line is the JSON list [working directory, output path, arguments]; each output line is an exit status.
"""

import atexit
import gc
import json
import os
import runpy
import sys
import traceback
import warnings

import pandas  # noqa: F401
import rl_zoo3.load_from_hub  # noqa: F401

import sb3_dueling_per.zoo.manager  # noqa: F401
from sb3_dueling_per import DuelingDoubleDQN, DuelingDoubleQRDQN


def run_command(working_directory, output_path, argv):
    """Run the module `argv[0]`, and return its exit status."""
    sys.argv, sys.orig_argv = argv, [sys.executable, "-m", *argv]
    os.chdir(working_directory)
    sys.path.insert(0, working_directory)
    output_descriptor = os.open(output_path, os.O_WRONLY | os.O_TRUNC | os.O_CREAT)
    for stream in (sys.stdout, sys.stderr):
        os.dup2(output_descriptor, stream.fileno())
    try:
        runpy.run_module(argv[0], run_name="__main__", alter_sys=True)
    except BaseException as error:
        if isinstance(error, SystemExit) and not isinstance(error.code, str):
            return error.code or 0
        traceback.print_exc()
        return 1
    finally:
        atexit._run_exitfuncs()
    return 0


for algorithm_class in (DuelingDoubleDQN, DuelingDoubleQRDQN):  # loads the compiled kernels
    algorithm_class("MlpPolicy", "CartPole-v1", learning_starts=8).learn(32)
gc.freeze()
warnings.filterwarnings("ignore", ".*use of fork")
for line in sys.stdin:
    if (pid := os.fork()) == 0:
        os._exit(run_command(*json.loads(line)))  # skips the interpreter's finalization, which takes a second
    print(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]), flush=True)
os._exit(0)
