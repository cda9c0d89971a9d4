import json
import os
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def run_module(tmp_path_factory):
    """A function that runs `python -m ARGUMENTS`, checks the exit status and returns the output."""
    output_path = tmp_path_factory.mktemp("fork_server") / "output.txt"
    command = [sys.executable, Path(__file__).with_name("fork_server.py")]
    environment = os.environ | {"MPLBACKEND": "agg", "PYTHONUNBUFFERED": "1"}
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=environment) as server:

        def run_command(*argv, expected_status=0):
            print(json.dumps([Path.cwd(), output_path, [*map(str, argv)]], default=str), file=server.stdin, flush=True)
            exit_status = int(server.stdout.readline())
            output = output_path.read_text()
            assert exit_status == expected_status, output
            return output

        yield run_command
