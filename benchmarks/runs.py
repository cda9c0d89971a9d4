"""Complete training runs with learning curves: this package's in a run directory, and the peers' under a callback."""

import os
import re
import subprocess
import sys
import tarfile
import time
from contextlib import closing
from copy import deepcopy
from functools import cache
from io import BytesIO
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.type_aliases import PolicyPredictor
from stable_baselines3.common.vec_env import VecEnv

import doom_envs
from benchmarks import IMPORT_TIME
from benchmarks.common import CORRIDOR, ROOT, Groups, Result, format_seeds
from doom_envs.vec_env import MAX_ENVS
from sb3_dueling_per import DuelingDoubleDQN
from sb3_dueling_per.experiments import run_directory
from sb3_dueling_per.experiments.agent import FIRST_EVALUATION_SEED
from sb3_dueling_per.experiments.checkpointing import MIN_CHECKPOINT_INTERVAL_SECONDS
from sb3_dueling_per.experiments.episodes import Episode
from sb3_dueling_per.experiments.evaluation import read_result, run_episodes, summarize_episodes
from sb3_dueling_per.experiments.logs import MINUTES, SCORE, STEPS, SUCCESS_RATE, Curve, read_learning_curve
from sb3_dueling_per.visualization.charts import COLORS, plot_curves

CURVE_COLUMNS = (STEPS, MINUTES, SCORE, SUCCESS_RATE)
COST_HEADER = ["seeds", "cores", "minutes", "steps"]
SUCCESS_THRESHOLD = 0.9
THRESHOLD_EPISODE_COUNT = 200

type Snapshots = list[tuple[float, PolicyPredictor]]  # seconds of training, and a copy of the agent at that time


def run_cli_training(name: str, *flags: object, snapshots: Snapshots | None = None, source_root: Path = ROOT) -> Result:
    """Run `dueling-per train` with `flags` in a subprocess. An interrupted run of the same `name` resumes.

    :param snapshots: If given, receives each model that the run saves.
    :param source_root: The checkout whose packages run.
    """
    directory = ROOT / "runs" / "benchmarks" / re.sub(r"[ /]", "_", name)
    resume_flags = ["--resume"] * (directory / run_directory.CONFIG_FILE).exists()
    command = [sys.executable, "-m", "sb3_dueling_per.cli", "train", "--out", directory, *resume_flags, *flags]
    model_files: dict[float, bytes] = {}  # by modification time
    with subprocess.Popen(list(map(str, command)), cwd=source_root, stdout=subprocess.DEVNULL) as process:
        while process.poll() is None:
            time.sleep(0.5)
            if snapshots is not None and (path := directory / run_directory.MODEL_FILE).exists():
                model_files.setdefault(path.stat().st_mtime, path.read_bytes())
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, process.args)
    if snapshots is not None:
        models = [DuelingDoubleDQN.load(BytesIO(data), device="cpu") for data in model_files.values()]
        snapshots += [(vars(model)["seconds_trained"], model) for model in models]
    result = _read_run_result(directory)
    directory.rename(directory.with_name(f"{directory.name}-{int(time.time())}"))  # so that `--fresh` does not resume
    return result


@cache
def export_commit(commit: str) -> Path:
    """Return a directory with the files of `commit`, whose Numba kernels a short run has compiled."""
    directory = ROOT / "runs" / "benchmarks" / "sources" / commit
    archive = subprocess.run(["git", "archive", commit], cwd=ROOT, capture_output=True, check=True).stdout
    with tarfile.open(fileobj=BytesIO(archive)) as files:
        files.extractall(directory)
    run_cli_training(f"warm-up {commit}", "--steps", 2000, "--episodes", 1, source_root=directory)
    return directory


def _read_run_result(directory: Path) -> Result:
    curve, evaluation = read_learning_curve(directory), read_result(directory / run_directory.EVALUATION_FILE)
    assert evaluation is not None
    biases = [row["rollout/first_q"] - row["rollout/true_return"] for row in curve[-20:] if "rollout/first_q" in row]
    return evaluation | {
        "cores": os.process_cpu_count(),
        "value_bias": float(np.mean(biases)) if biases else None,
        "curve": [[row.get(column) for column in CURVE_COLUMNS] for row in curve],
    }


class BudgetCallback:
    """Stops any SB3 model at a budget, and records its curve and snapshots as often as `dueling-per train` does.

    :param minutes: The wall-clock budget, counted from the start of this process.
    :param step_count: The budget if `minutes` is `None`.
    """

    def __init__(self, minutes: float | None, step_count: int | None = None) -> None:
        self._minutes, self._step_count = minutes, step_count
        self._scores: list[float] = []
        self._progress = 0.0
        self.curve: list[list[float | None]] = []
        self.snapshots: Snapshots = []

    def get_remaining_fraction(self) -> float:
        return max(1 - self._progress, 0)

    def __call__(self, variables: dict[str, Any], _globals: object) -> bool:
        model, minutes, previous_progress = variables["self"], (time.monotonic() - IMPORT_TIME) / 60, self._progress
        self._scores += [Episode.from_info(info).score for info in variables["infos"] if "episode" in info]
        self._progress = minutes / self._minutes if self._minutes else model.num_timesteps / self._step_count
        if int(100 * self._progress) > int(100 * previous_progress) and self._scores:
            success_rate = float(np.mean(model.ep_success_buffer)) if model.ep_success_buffer else None
            self.curve.append([model.num_timesteps, minutes, float(np.mean(self._scores[-100:])), success_rate])
        if 60 * minutes >= MIN_CHECKPOINT_INTERVAL_SECONDS * (len(self.snapshots) + 1):
            self.snapshots.append((60 * minutes, deepcopy(model.policy)))
        return self._progress < 1


def train_and_evaluate(
    model: BaseAlgorithm, budget: BudgetCallback, envs: VecEnv, episode_count: int, total_timesteps: int = 10**9
) -> Result:
    """Train until `budget` stops the model, then run `episode_count` greedy episodes on `envs`, and close them."""
    assert model.env is not None
    with closing(envs):
        with closing(model.env):
            model.learn(total_timesteps, budget)
        envs.seed(FIRST_EVALUATION_SEED)
        summary = summarize_episodes(run_episodes(model, envs, episode_count))
    return summary | {"cores": os.process_cpu_count(), "curve": budget.curve}


def add_time_to_threshold(result: Result, snapshots: Snapshots) -> Result:
    """Add the seconds of the first snapshot that reaches `SUCCESS_THRESHOLD` on new corridor episodes, or `None`."""
    max_failure_count = round((1 - SUCCESS_THRESHOLD) * THRESHOLD_EPISODE_COUNT)
    with closing(doom_envs.make_vec_env(CORRIDOR, 8)) as envs:
        for index, (seconds, agent) in enumerate(snapshots):
            envs.seed(FIRST_EVALUATION_SEED + MAX_ENVS * (index + 1))
            successes: list[bool] = []
            while len(successes) < THRESHOLD_EPISODE_COUNT and successes.count(False) <= max_failure_count:
                successes += [bool(episode.is_success) for episode in run_episodes(agent, envs, 40)]
            if successes.count(False) <= max_failure_count:
                return result | {"seconds_to_threshold": seconds}
    return result | {"seconds_to_threshold": None}


def get_curve(result: Result) -> Curve:
    rows = [zip(CURVE_COLUMNS, row, strict=True) for row in result["curve"]]
    return [{column: value for column, value in row if value is not None} for row in rows]


def format_per_seed(group: list[Result], key: str, format_spec: str) -> str:
    return " / ".join(format(result[key], format_spec) for result in group if result.get(key) is not None)


def format_cost(group: list[Result]) -> list[Any]:
    """Return the cells under `COST_HEADER`. Minutes and steps are means, unless the seeds' core counts differ."""
    minutes, steps = ([get_curve(result)[-1][column] for result in group] for column in (MINUTES, STEPS))
    cells = [group[0]["cores"], float(np.mean(minutes))]
    if len({result["cores"] for result in group}) > 1:
        cells = [format_per_seed(group, "cores", "d"), " / ".join(f"{each:.1f}" for each in minutes)]
    return [format_seeds(group), *cells, float(np.mean(steps))]


def write_plot(groups: Groups, x_column: str, file_name: str) -> str:
    """Plot the learning curves of `groups` in `docs/file_name`, and return the Markdown that embeds it."""
    figure = Figure(figsize=(10, 3.6), layout="constrained")
    for axes, y_column, label in zip(figure.subplots(1, 2), (SCORE, SUCCESS_RATE), ("score", "wins"), strict=True):
        for (name, group), color in zip(groups.items(), COLORS, strict=False):
            plot_curves(axes, list(map(get_curve, group)), x_column, y_column, color, label=name)
        axes.set_ylabel(f"{label}, last 100 training episodes")
    figure.legend(*axes.get_legend_handles_labels(), loc="outside right center", frameon=False)
    figure.savefig(ROOT / "docs" / file_name, dpi=100)
    return f"![Learning curves: the interquartile mean over seeds, with its 95% bootstrap interval]({file_name})"
