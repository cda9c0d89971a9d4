"""The throughput of a study through rl_zoo3, and the zoo's training speed on Doom."""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks import runs
from benchmarks.common import (
    CORRIDOR,
    NOT_MEASURED,
    PLATFORM_HEADER,
    Result,
    ResultStore,
    format_platform,
    format_ratio,
    format_table,
)
from sb3_dueling_per.experiments.logs import MINUTES, STEPS

STUDY_ENV_ID, STEPS_PER_TRIAL, TRIAL_COUNT = "CartPole-v1", 10_000, 48
CORRIDOR_STEP_COUNT = 250_000
# Each run's label and size, and the keys of its rate and of its baseline.
ROWS = {
    "workers": ("trials per hour: two workers, against one", f"{TRIAL_COUNT} trials", "two_workers", "one_worker"),
    "doom": ("corridor steps/s: the zoo, against `dueling-per train`", f"{CORRIDOR_STEP_COUNT:,} steps", "zoo", "cli"),
}


def _time_zoo_training(env_id: str, *flags: object) -> float:
    """Return the seconds that the zoo's `train` takes, in a temporary directory that holds `defaults.yml`."""
    argv = [sys.executable, "-m", "sb3_dueling_per.zoo", "train", "--algo", "dueling_dqn", "--env", env_id, *flags]
    with tempfile.TemporaryDirectory() as directory:
        Path(directory, "defaults.yml").write_text(f"default:\n  n_timesteps: {STEPS_PER_TRIAL}\n")
        start_time = time.monotonic()
        subprocess.run([*map(str, argv), "--seed", "0"], cwd=directory, check=True, stdout=subprocess.DEVNULL)
        return time.monotonic() - start_time


def measure_trial_rates() -> Result:
    """Return the trials per hour with a random sampler and no pruner, start-up included."""
    flags = ("-optimize", "--max-total-trials", TRIAL_COUNT, "--sampler", "random", "--pruner", "none")
    flags += ("--conf-file", "defaults.yml", "--eval-episodes", 10, "--no-optim-plots")
    return {
        key: 3600 * TRIAL_COUNT / _time_zoo_training(STUDY_ENV_ID, *flags, "--workers", worker_count)
        for key, worker_count in (("one_worker", 1), ("two_workers", 2))
    }


def measure_corridor_rates() -> Result:
    """Return the steps per second, start-up included. With its default flags, the zoo evaluates during training."""
    zoo_rate = CORRIDOR_STEP_COUNT / _time_zoo_training(CORRIDOR, "-n", CORRIDOR_STEP_COUNT)
    last_row = runs.get_curve(runs.run_cli_training("speed", "--steps", CORRIDOR_STEP_COUNT, "--episodes", 1))[-1]
    return {"zoo": zoo_rate, "cli": last_row[STEPS] / (60 * last_row[MINUTES])}


def measure_section(store: ResultStore) -> None:
    store.measure_run("workers", measure_trial_rates)
    store.measure_run("doom", measure_corridor_rates)


def format_section(results: dict[str, Result]) -> str:
    rows = []
    for name, (label, size, *keys) in ROWS.items():
        if result := results.get(name):
            rates = [result[key] for key in keys]
            rows.append([label, size, *rates, format_ratio(*rates), *format_platform([result])])
        else:
            rows.append([label, size, NOT_MEASURED])
    return format_table(["", "size", "rate", "baseline", "ratio", *PLATFORM_HEADER], rows)
