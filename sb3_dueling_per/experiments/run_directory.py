"""The layout of a run directory, its `run.json` and its lock."""

import json
import platform
import shlex
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field
from importlib.metadata import version
from itertools import count
from pathlib import Path
from typing import Any, Self

import filelock

from sb3_dueling_per.checks import check_format
from sb3_dueling_per.config.settings import Settings, dump_settings
from sb3_dueling_per.files import PARTIAL_SUFFIX, write_text

FORMAT = 2  # format 1 lacks the fields of `RunConfig` that follow `versions`
RUNS_DIRECTORY = Path("runs")
CONFIG_FILE, SETTINGS_FILE, LOCK_FILE = "run.json", "settings.yml", ".lock"
MODEL_FILE, BEST_MODEL_FILE, NORMALIZER_FILE = "model.zip", "best_model.zip", "vecnormalize.pkl"
EVALUATION_FILE, BEST_EVALUATION_FILE = "evaluation.json", "best_evaluation.json"
RESULT_FILES = {MODEL_FILE: EVALUATION_FILE, BEST_MODEL_FILE: BEST_EVALUATION_FILE}
VIDEO_FILE, REPORT_FILE = "video.mp4", "report.html"
SEED_DIRECTORY_PREFIX = "seed_"
_PACKAGES = ("sb3-dueling-per", "stable-baselines3", "torch", "gymnasium", "vizdoom", "numpy", "numba")


def _get_versions() -> dict[str, str]:
    return {"python": platform.python_version()} | {name: version(name) for name in _PACKAGES}


@dataclass
class RunConfig:
    """The contents of `run.json`.

    :param env_id: A Gymnasium id, optionally as `module:Id`.
    :param algo: "dueling_dqn" or "dueling_qrdqn".
    :param seed: Seeds the model and the training envs.
    :param minutes: The wall-clock budget. If `None`, the budget is `settings["n_timesteps"]`.
    :param settings: The result of `read_settings`.
    :param versions: The versions of Python and of the libraries that created the run.
    :param eval_freq: Env steps between evaluations during training; `None` disables them.
    :param eval_episodes: The number of episodes in each evaluation during training.
    :param max_episode_steps: Overrides the default step limit of evaluation episodes.
    :param init_from: The path of the model that the run fine-tunes, or "pretrained".
    """

    env_id: str
    algo: str
    seed: int
    minutes: float | None
    settings: Settings
    versions: dict[str, str] = field(default_factory=_get_versions)
    eval_freq: int | None = None
    eval_episodes: int = 20
    max_episode_steps: int | None = None
    init_from: str | None = None

    @classmethod
    def load(cls, directory: Path) -> Self:
        """Read `directory/run.json`."""
        path = directory / CONFIG_FILE
        if not path.is_file():
            raise FileNotFoundError(f"{directory} is not a run directory: it has no {CONFIG_FILE}")
        try:
            fields = json.loads(path.read_bytes())
            check_format("run directory", fields.pop("format"), FORMAT)
            return cls(**fields)
        except (json.JSONDecodeError, AttributeError, KeyError, TypeError) as error:
            raise ValueError(f"{path} is damaged: {error!r}") from error

    def save(self, directory: Path) -> None:
        """Write `run.json` and `settings.yml` in `directory`."""
        write_json(directory / CONFIG_FILE, {"format": FORMAT} | asdict(self))
        write_text(directory / SETTINGS_FILE, dump_settings(self.env_id, self.settings))


def write_json(path: Path, data: dict[str, Any]) -> None:
    """Atomically replace `path` with `data`."""
    write_text(path, json.dumps(data, indent=2))


@contextmanager
def lock_directory(directory: Path) -> Iterator[None]:
    """Exclude other trainers from `directory`. The lock is reentrant, and is released however the process ends."""
    try:
        lock = filelock.FileLock(directory.resolve() / LOCK_FILE, blocking=False, is_singleton=True).acquire()
    except filelock.Timeout:
        raise RuntimeError(f"Another trainer is using {directory}") from None
    with lock:
        yield


@contextmanager
def create_run_directory(directory: Path | None, env_id: str) -> Iterator[Path]:
    """Create and lock `directory`, which must be empty. The default is `runs/<env_id>_<next number>`."""
    directory = directory or _create_numbered_directory(env_id)
    directory.mkdir(parents=True, exist_ok=True)
    _check_empty(directory)  # before the lock file is created in it
    with lock_directory(directory):
        _check_empty(directory)
        yield directory


def list_seed_directories(directory: Path) -> list[Path]:
    """Return the runs of a multi-seed `directory` in the order of their seeds, or `[]` for any other directory."""
    if (directory / CONFIG_FILE).exists():
        return []
    paths = [path.parent for path in directory.glob(f"{SEED_DIRECTORY_PREFIX}*/{CONFIG_FILE}")]
    return sorted(paths, key=lambda path: (len(path.name), path.name))


def list_runs(directory: Path) -> list[Path]:
    """Return the runs of a multi-seed `directory`, or else `[directory]`."""
    return list_seed_directories(directory) or [directory]


def find_latest_run(env_id: str | None = None) -> Path:
    """Return the directory under `runs/` that was started or resumed last, optionally among the runs of `env_id`."""
    candidates = []
    for directory in RUNS_DIRECTORY.glob("*/"):
        for run in list_runs(directory):
            with suppress(FileNotFoundError, ValueError):  # not a run, or a damaged one whose env is unknown
                if env_id is None or _get_env_name(RunConfig.load(run).env_id) == _get_env_name(env_id):
                    candidates.append(((run / CONFIG_FILE).stat().st_mtime_ns, len(directory.name), directory))
    if not candidates:
        env_filter = f" of {env_id}" if env_id else ""
        raise FileNotFoundError(f"There is no run{env_filter} under {RUNS_DIRECTORY}/ to resume; specify it with --out")
    return max(candidates)[-1]


def format_resume_command(directory: Path) -> str:
    """Return the shell command that resumes the run in `directory`."""
    argument = str(directory.absolute() if str(directory).startswith("-") else directory)
    join_arguments = subprocess.list2cmdline if sys.platform == "win32" else shlex.join
    return join_arguments(["dueling-per", "train", "--resume", "--out", argument])


def _check_empty(directory: Path) -> None:
    if any(path.suffix != PARTIAL_SUFFIX and path.name != LOCK_FILE for path in directory.iterdir()):
        raise FileExistsError(f"{directory} is not empty; continue its run with --resume, or specify another --out")


def _create_numbered_directory(env_id: str) -> Path:
    RUNS_DIRECTORY.mkdir(exist_ok=True)
    prefix = f"{_get_env_name(env_id).replace('/', '-')}_"
    suffixes = [path.name.removeprefix(prefix) for path in RUNS_DIRECTORY.glob("*_*")]
    numbers = count(max((int(suffix) for suffix in suffixes if suffix.isdecimal()), default=0) + 1)
    while True:
        with suppress(FileExistsError):  # another process created it first
            (directory := RUNS_DIRECTORY / f"{prefix}{next(numbers)}").mkdir()
            return directory


def _get_env_name(env_id: str) -> str:
    return env_id.rpartition(":")[2]
