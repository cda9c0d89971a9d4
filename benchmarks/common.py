"""The resumable result store, timing and Markdown formatting."""

import hashlib
import json
import platform
import re
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Mapping
from fnmatch import fnmatchcase
from functools import cache
from operator import itemgetter
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from sb3_dueling_per.files import write_text

ROOT = Path(__file__).parents[1]
RESULTS = ROOT / "benchmarks" / "results"
LOCK_DIRECTORY = ROOT / "runs" / "benchmarks" / "locks"
CORRIDOR = "DeadlyCorridor-v0"
SEEDS = (101, 102, 103, 104, 105)  # tuning uses seeds below 100
NOT_MEASURED = "not measured"
PLATFORM_KEYS, PLATFORM_HEADER = ("cpu", "commit"), ["CPU", "commit"]

type Result = dict[str, Any]  # one run's measurements, and `PLATFORM_KEYS`
type Groups = dict[str, list[Result]]  # the results of each name, one per seed


def read_results(section: str) -> dict[str, Any]:
    path = RESULTS / f"{section}.json"
    return json.loads(path.read_bytes()) if path.exists() else {}


def create_lock(name: str) -> FileLock:
    """Return an inter-process lock, which the operating system releases if its owner is killed."""
    LOCK_DIRECTORY.mkdir(parents=True, exist_ok=True)
    return FileLock(LOCK_DIRECTORY / f"{hashlib.sha256(name.encode()).hexdigest()[:16]}.lock")


class ResultStore:
    """The results of one section. Several processes can fill it concurrently: each run is claimed by one of them.

    :param section: The stem of the file in `RESULTS`.
    :param patterns: Substrings or globs. If there are any, only runs whose names match one are measured.
    :param is_fresh: Measure again the runs that had a result when this object was created.
    :param is_dry_run: Print the names of the runs instead of measuring them.
    """

    def __init__(self, section: str, patterns: list[str], is_fresh: bool = False, is_dry_run: bool = False) -> None:
        self._section, self._patterns, self._is_dry_run = section, patterns, is_dry_run
        self._stale_results = read_results(section) if is_fresh else {}

    def measure_run(self, name: str, job: Callable[..., Result], *args: Any) -> None:
        """Store `job(*args)` as the result of the run `name`, unless it has one or another process has claimed it."""
        if self._patterns and not any(p in name or fnmatchcase(name, f"*{p}*") for p in self._patterns):
            return
        try:
            claim = create_lock(f"{self._section}/{name}").acquire(blocking=False)
        except Timeout:
            return
        with claim:
            if read_results(self._section).get(name) != self._stale_results.get(name):
                return
            if self._is_dry_run:
                print(name)
            else:
                self._write_result(name, job(*args) | describe_platform())

    def _write_result(self, name: str, result: Result) -> None:
        rounded = json.loads(json.dumps(result), parse_float=lambda text: float(f"{float(text):.5g}"))
        with create_lock(self._section):
            merged = read_results(self._section) | {name: rounded}
            lines = [f"{json.dumps(key)}: {json.dumps(value)}" for key, value in merged.items()]
            write_text(RESULTS / f"{self._section}.json", "{\n" + ",\n".join(lines) + "\n}\n")
        print(name, str(rounded)[:300], flush=True)


@cache
def describe_platform() -> dict[str, str]:
    """Return the CPU's model name, and the commit that was checked out at the first call."""
    fields = dict(re.findall(r"^(.*?)\t+: (.*)", Path("/proc/cpuinfo").read_text(), re.MULTILINE))
    cpu_name = platform.machine()
    if "cpu family" in fields:  # x86; a hypervisor can report one model name for several generations
        cpu_name = f"{fields['model name']} (family {fields['cpu family']}, model {fields['model']})"
    commit = subprocess.run(["git", "rev-parse", "--short=7", "HEAD"], cwd=ROOT, capture_output=True, text=True).stdout
    return {"cpu": cpu_name, "commit": commit.strip()}


def measure_throughput(
    jobs: Mapping[str, Callable[[], int]], round_count: int = 5, clock: Callable[[], float] = time.perf_counter
) -> dict[str, float]:
    """Return each job's median rate per second, over interleaved rounds that follow one warm-up round.

    :param jobs: Functions that return the number of operations that they ran.
    :param round_count: The number of timed calls of each job.
    :param clock: `time.perf_counter` for wall-clock time, or `time.process_time` for CPU time.
    """
    rates: dict[str, list[float]] = {name: [] for name in jobs}
    for _ in range(round_count + 1):
        for name, job in jobs.items():
            start_time = clock()
            rates[name].append(job() / (clock() - start_time))
    return {name: statistics.median(values[1:]) for name, values in rates.items()}


def make_learn_job(model: Any, step_count: int) -> Callable[[], int]:
    """Return a job for `measure_throughput` that continues the training of `model` for `step_count` steps."""

    def run_steps() -> int:
        initial_step_count = model.num_timesteps
        return model.learn(step_count, reset_num_timesteps=False).num_timesteps - initial_step_count

    return run_steps


def group_by_name(section_results: dict[str, Any]) -> Groups:
    """Group the results of the runs `NAME, seed N` by `NAME`, in the order of their seeds. Each gets a "seed"."""
    groups: Groups = {}
    for run_name, result in section_results.items():
        name, separator, seed = run_name.rpartition(", seed ")
        if separator:
            groups.setdefault(name, []).append(result | {"seed": int(seed)})
    return {name: sorted(group, key=itemgetter("seed")) for name, group in groups.items()}


def format_seeds(group: list[Result]) -> str:
    seeds = [result["seed"] for result in group]
    is_range = len(seeds) > 2 and seeds == list(range(seeds[0], seeds[-1] + 1))
    return f"{seeds[0]} to {seeds[-1]}" if is_range else ", ".join(map(str, seeds))


def format_platform(group: list[Result]) -> list[str]:
    """Return the cells under `PLATFORM_HEADER`: the distinct values in `group`."""
    return [", ".join(dict.fromkeys(result[key] for result in group)) for key in PLATFORM_KEYS]


def drop_platform(result: Result) -> dict[str, Any]:
    """Return the items of `result` that its job returned."""
    return {key: value for key, value in result.items() if key not in PLATFORM_KEYS}


def run_in_subprocess(job: Callable[..., Any], *args: Any) -> Any:
    """Return `job(*args)` from a new interpreter, which isolates its start-up time and its memory."""
    code = f"import json, {job.__module__} as module; print(json.dumps(module.{job.__name__}(*{args!r})))"
    process = subprocess.run([sys.executable, "-c", code], cwd=ROOT, stdout=subprocess.PIPE, text=True, check=True)
    return json.loads(process.stdout.splitlines()[-1])


def format_table(header: list[str], rows: list[list[Any]]) -> str:
    """Return a Markdown table. Rows that are shorter than `header` are padded with empty cells."""
    padded_rows = [[*row, *[""] * (len(header) - len(row))] for row in [header, ["---"] * len(header), *rows]]
    return "\n".join(f"| {' | '.join(map(_format_cell, row))} |" for row in padded_rows)


def format_ratio(numerator: float, denominator: float) -> str:
    return f"{numerator / denominator:.2f}x"


def _format_cell(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.1f}"
    return f"{value:,}" if isinstance(value, int) else str(value)
