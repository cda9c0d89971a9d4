"""Locates a saved model, and the env id, settings and normalizer that belong to it."""

import json
from importlib import import_module
from pathlib import Path
from typing import NamedTuple

import yaml

from sb3_dueling_per.config.settings import Settings, is_atari, read_settings, resolve_settings
from sb3_dueling_per.experiments import model_files, run_directory
from sb3_dueling_per.experiments.envs import ENV_KEYS
from sb3_dueling_per.experiments.run_directory import MODEL_FILE, NORMALIZER_FILE, RunConfig


class ModelSource(NamedTuple):
    """A model file, with what is needed to rebuild its env."""

    path: Path
    env_id: str
    settings: Settings
    pickled_normalizer: bytes | None


def find_model_source(path: Path, env_id: str | None = None) -> ModelSource:
    """Resolve a run directory, an rl_zoo3 run directory or a model file.

    :param path: As in SB3, the `.zip` suffix of a file is optional.
    :param env_id: Overrides the stored id. Required if neither the file nor its directory stores one.
    """
    if path.is_dir():
        path = _find_model_file(path)
    elif not path.is_file() and not (path := Path(f"{path}.zip")).is_file():
        raise FileNotFoundError(f"There is no run directory or model file at {str(path).removesuffix('.zip')}")
    normalizer_path = path.with_name(NORMALIZER_FILE)
    if metadata := model_files.read_metadata(path):
        stored_env_id, settings = metadata["env_id"], metadata["settings"]
    elif path.with_name(run_directory.CONFIG_FILE).is_file():
        config = RunConfig.load(path.parent)
        stored_env_id, settings = config.env_id, config.settings
    elif zoo_directory := _find_zoo_config_directory(path.parent):
        stored_env_id, settings = _read_zoo_config(zoo_directory)
        normalizer_path = zoo_directory / NORMALIZER_FILE
    elif env_id is None:
        raise ValueError(f"{path} does not store its environment's id; specify it, as in --env CartPole-v1")
    else:
        preset = read_settings(env_id, "dueling_dqn") if is_atari(env_id) else {}
        settings = {key: preset[key] for key in preset.keys() & ENV_KEYS} | {"normalize": normalizer_path.is_file()}
        stored_env_id = env_id
    normalizer = None
    if settings.get("normalize"):
        normalizer = model_files.read_member(path, model_files.NORMALIZER_MEMBER) or normalizer_path.read_bytes()
    return ModelSource(path, env_id or stored_env_id, settings, normalizer)


def detect_algorithm(path: Path) -> str:
    """Return "dueling_dqn" or "dueling_qrdqn", whichever loads the model file `path`."""
    attributes = json.loads(model_files.read_member(path, "data") or "{}")
    if "exploration_final_eps" not in attributes:
        raise ValueError(f"Cannot load {path}: it is not a DQN or QR-DQN model written by `model.save`")
    return "dueling_qrdqn" if "n_quantiles" in attributes else "dueling_dqn"


def _find_model_file(directory: Path) -> Path:
    if seed_directories := run_directory.list_seed_directories(directory):
        raise ValueError(f"{directory} contains one run per seed; specify one, such as {seed_directories[0]}")
    if zoo_directory := _find_zoo_config_directory(directory):
        for path in (directory / f"{zoo_directory.name}.zip", directory / run_directory.BEST_MODEL_FILE):
            if path.is_file():
                return path
        raise FileNotFoundError(f"The zoo run {directory} has no {zoo_directory.name}.zip; specify a model file")
    if not (directory / MODEL_FILE).is_file():
        RunConfig.load(directory)  # raises unless it is a run directory
        command = run_directory.format_resume_command(directory)
        raise FileNotFoundError(f"{directory} has no {MODEL_FILE} yet; continue the run with: {command}")
    return directory / MODEL_FILE


def _find_zoo_config_directory(directory: Path) -> Path | None:
    paths = [path.parent for path in directory.glob("*/config.yml") if path.with_name("args.yml").is_file()]
    return paths[0] if len(paths) == 1 else None


def _read_zoo_config(directory: Path) -> tuple[str, Settings]:
    # rl_zoo3 writes Python tags. These files need the same trust as the pickled model next to them.
    args, config = (yaml.unsafe_load((directory / name).read_bytes()) for name in ("args.yml", "config.yml"))
    for package in args.get("gym_packages") or []:
        import_module(package)
    env_id = str(args["env"])
    overrides = {f"env_kwargs.{key}": value for key, value in (args.get("env_kwargs") or {}).items()}
    return env_id, resolve_settings(dict(config), env_id, overrides)
