"""Derives the settings and the initial model of a run from a trained agent."""

import io
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from stable_baselines3.common.utils import FloatSchedule
from stable_baselines3.common.vec_env import VecEnv

from sb3_dueling_per.algorithm import DuelingDoubleBase
from sb3_dueling_per.config.settings import Settings, build_model_kwargs, read_settings, resolve_settings
from sb3_dueling_per.experiments.agent import Agent
from sb3_dueling_per.experiments.envs import ENV_KEYS

MAX_LEARNING_RATE = 1e-4
# The settings that the initial model determines.
NETWORK_KEYS = {"policy", "policy_kwargs", "dueling", "noisy", "normalize_observations", "normalize_rewards"}


def resolve_fine_tuning_settings(agent: Agent, conf_file: str | Path | None, overrides: Mapping[str, Any]) -> Settings:
    """Return the agent's settings, or the preset's, with a low learning rate and the agent's final exploration.

    :param agent: Loaded with the same `conf_file` and `overrides`.
    :param conf_file: Its settings take precedence, except those of the network.
    :param overrides: Individual settings, applied last.
    """
    if network_keys := {key.partition(".")[0] for key in overrides} & NETWORK_KEYS:
        raise ValueError(f"--init-from keeps the model's network, so {min(network_keys)} cannot be set")
    model = agent.model
    defaults = {
        "learning_rate": f"lin_{min(model.lr_schedule(1), MAX_LEARNING_RATE):g}",
        "exploration_initial_eps": model.exploration_final_eps,
        "exploration_temperature": FloatSchedule(model.exploration_temperature)(0),
    }
    if conf_file is None:
        has_run_settings = "n_timesteps" in agent.settings
        preset = {} if has_run_settings else read_settings(agent.env_id, "dueling_dqn")
        settings = {key: value for key, value in preset.items() if key not in ENV_KEYS} | agent.settings | defaults
        settings.pop("callback", None)  # it may write to the other run's files
    else:
        settings = defaults | agent.settings
    settings = resolve_settings(settings, agent.env_id, overrides)
    return {key: value for key, value in settings.items() if key not in NETWORK_KEYS}


def create_initial_model(agent: Agent, settings: Settings, envs: VecEnv, device: str) -> DuelingDoubleBase:
    """Return a copy of the agent's model on `envs`, with the hyperparameters of `settings` and its counters at 0."""
    agent.model.save(content := io.BytesIO())
    kwargs: Settings = build_model_kwargs(settings) | {"num_timesteps": 0, "_n_updates": 0, "seconds_trained": 0.0}
    if "n_steps" in kwargs:  # as in the constructor, an explicit `n_steps` is constant by default
        kwargs.setdefault("final_n_steps", None)
    return type(agent.model).load(content, envs, device, **kwargs)
