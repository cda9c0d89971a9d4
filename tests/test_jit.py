"""Numba's cache is used, is never stale, and is optional."""

import os
from pathlib import Path

from tests.helpers import run_python_checked

HEADER = "from sb3_dueling_per.jit import compile_function\n"
SCRIPT = "from caller import call; print(call(), sum(call.stats.cache_hits.values()))"


def write_sources(value):
    Path("callee.py").write_text(f"{HEADER}@compile_function\ndef get_value(): return {value}\n")
    if not (caller := Path("caller.py")).exists():
        caller.write_text(f"{HEADER}from callee import get_value\n@compile_function\ndef call(): return get_value()\n")


def test_changed_callee_invalidates_cache():
    write_sources(1)
    assert [run_python_checked("-c", SCRIPT).split() for _ in range(2)] == [["1", "0"], ["1", "1"]]
    write_sources(22)
    assert run_python_checked("-c", SCRIPT).split() == ["22", "0"]


def test_function_compiles_without_writable_cache_directory():
    write_sources(1)
    Path("__pycache__").touch()  # even root cannot create a directory in place of these files
    Path("home").touch()
    variables = {"HOME": "home", "XDG_CACHE_HOME": "home", "NUMBA_CACHE_DIR": ""}
    assert run_python_checked("-c", SCRIPT, env=os.environ | variables).split() == ["1", "0"]
    assert not list(Path().rglob("*.nbi"))
