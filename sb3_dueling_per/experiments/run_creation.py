"""Validates the configuration of a new or resumed run, and writes it to the run directory."""

import inspect
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path
from typing import Any

from stable_baselines3.common.callbacks import BaseCallback

from sb3_dueling_per.config import ALGORITHMS, DEFAULT_ENV
from sb3_dueling_per.config.components import parse_components
from sb3_dueling_per.config.settings import get_algorithm_class, read_settings, resolve_settings, select_policy
from sb3_dueling_per.experiments import fine_tuning, run_directory
from sb3_dueling_per.experiments.agent import Agent
from sb3_dueling_per.experiments.envs import make_envs, qualify_overrides
from sb3_dueling_per.experiments.model_files import save_model
from sb3_dueling_per.experiments.run_directory import RunConfig
from sb3_dueling_per.experiments.training import create_model


def create_run(
    directory: Path | None = None,
    env_id: str | None = None,
    *,
    algo: str | None = None,
    seeds: Sequence[int] | None = None,
    conf_file: str | Path | None = None,
    overrides: Mapping[str, Any] = {},
    minutes: float | None = None,
    init_from: str | None = None,
    device: str = "auto",
    **config_fields: Any,
) -> Path:
    """Create a run directory for `train_run`, and return its path. Invalid arguments raise before it is created.

    :param directory: Must be empty or absent. The default is a new directory under `runs/`.
    :param env_id: By default, the env of `init_from`, or Deadly Corridor.
    :param algo: By default, the algorithm of `init_from`, or "dueling_dqn".
    :param seeds: By default `[0]`. Several seeds create one run each, in `directory/seed_N`.
    :param conf_file: A settings file, instead of the presets.
    :param overrides: Individual settings, such as `n_timesteps`.
    :param minutes: A wall-clock budget for each run, instead of `n_timesteps`.
    :param init_from: The agent to fine-tune, as the `path` of `Agent.load`.
    :param device: The device on which the model is validated.
    :param config_fields: Other fields of `RunConfig`.
    """
    seeds = seeds or [0]
    if len(set(seeds)) < len(seeds):
        raise ValueError(f"The seeds must be distinct, not {list(seeds)}")
    if init_from is None:
        agent, env_id, algo = None, env_id or DEFAULT_ENV, algo or "dueling_dqn"
        settings = read_settings(env_id, algo, conf_file, qualify_overrides(overrides, env_id))
    else:
        agent = Agent.load(init_from, env_id, conf_file, overrides)
        agent_algo = next(name for name in ALGORITHMS if isinstance(agent.model, get_algorithm_class(name)))
        if algo not in (None, agent_algo):
            raise ValueError(f"{init_from} is a {agent_algo} model, so it cannot initialize {algo}")
        env_id, algo = agent.env_id, agent_algo
        settings = fine_tuning.resolve_fine_tuning_settings(agent, conf_file, qualify_overrides(overrides, env_id))
    for callback, kwargs in parse_components(settings, "callback"):
        if not isinstance(callback, BaseCallback):  # a tracker's constructor has side effects, so it is not called
            inspect.signature(callback).bind(**kwargs)
    config = RunConfig(env_id, algo, seeds[0], minutes, settings, init_from=init_from, **config_fields)
    with closing(make_envs(env_id, settings, settings["n_envs"], agent.pickled_normalizer if agent else None)) as envs:
        if agent is None:
            config.settings = {"policy": select_policy(envs.observation_space)} | settings
            model = create_model(config, envs, device)
        else:
            model = fine_tuning.create_initial_model(agent, settings, envs, device)
    with run_directory.create_run_directory(directory, env_id) as directory:
        for seed in seeds:
            path = directory / f"{run_directory.SEED_DIRECTORY_PREFIX}{seed}" if len(seeds) > 1 else directory
            path.mkdir(exist_ok=True)
            if agent is not None:  # `train_run` continues from model.zip
                model.seed = seed
                save_model(model, config, path, with_checkpoint=False)
            replace(config, seed=seed).save(path)
    return directory


def prepare_resume(
    directory: Path | None = None,
    env_id: str | None = None,
    *,
    seeds: Sequence[int] | None = None,
    conf_file: str | Path | None = None,
    overrides: Mapping[str, Any] = {},
    minutes: float | None = None,
    **config_fields: Any,
) -> Path:
    """Store a new budget, if one is given, in each run of `directory`, and return `directory`.

    The parameters are those of `create_run`. Except for the budget, a given value must equal the stored one.
    The default `directory` is the latest under `runs/`.
    """
    directory = directory or run_directory.find_latest_run(env_id)
    with ExitStack() as exit_stack:
        configs = {}
        for path in run_directory.list_runs(directory):
            config = RunConfig.load(path)
            exit_stack.enter_context(run_directory.lock_directory(path))
            _check_unchanged(vars(config), config_fields | {"env_id": env_id})
            configs[path] = _replace_budget(config, conf_file, qualify_overrides(overrides, config.env_id), minutes)
        stored_seeds = sorted(config.seed for config in configs.values())
        _check_unchanged(
            {"seed": " ".join(map(str, stored_seeds))}, {"seed": seeds and " ".join(map(str, sorted(seeds)))}
        )
        for path, config in configs.items():
            config.save(path)
    return directory


def _replace_budget(
    config: RunConfig, conf_file: str | Path | None, overrides: Mapping[str, Any], minutes: float | None
) -> RunConfig:
    if conf_file is None:
        requested = resolve_settings(config.settings, config.env_id, overrides)
    else:
        requested = read_settings(config.env_id, config.algo, conf_file, overrides)
    ignored_keys = {"n_timesteps", *(fine_tuning.NETWORK_KEYS - overrides.keys() if config.init_from else ())}
    _check_unchanged(config.settings, {key: value for key, value in requested.items() if key not in ignored_keys})
    minutes = minutes or (None if "n_timesteps" in overrides else config.minutes)
    return replace(config, minutes=minutes, settings=config.settings | {"n_timesteps": requested["n_timesteps"]})


def _check_unchanged(stored: Mapping[str, Any], requested: Mapping[str, Any]) -> None:
    for key, value in requested.items():
        if value is not None and value != stored.get(key):
            raise ValueError(f"--resume keeps the run's settings: its {key} is {stored.get(key)}, not {value}")
