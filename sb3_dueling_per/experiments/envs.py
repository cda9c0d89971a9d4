"""Builds the vector env that a run's settings describe."""

import pickle
from collections.abc import Mapping
from typing import Any

import gymnasium as gym
from stable_baselines3.common.env_util import is_wrapped
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv, VecFrameStack, VecNormalize

from doom_envs.env import KEYWORDS
from doom_envs.registration import is_doom
from doom_envs.vec_env import MAX_ENVS, ThreadedVecEnv
from sb3_dueling_per.checks import check_integer
from sb3_dueling_per.config.components import build_wrapper
from sb3_dueling_per.config.settings import Settings, build_kwargs, get_env_spec, is_atari
from sb3_dueling_per.experiments.atari import AtariVecEnv, get_vector_env_kwargs
from sb3_dueling_per.experiments.episodes import EpisodeMonitor, StepLimit, VecEpisodeStatistics

# The settings that determine a model's inputs.
ENV_KEYS = {"env_kwargs", "env_wrapper", "vec_env_wrapper", "normalize", "frame_stack"}


def make_envs(
    env_id: str,
    settings: Settings,
    n_envs: int,
    pickled_normalizer: bytes | None = None,
    *,
    max_episode_steps: int | None = None,
    default_max_episode_steps: int | None = None,
    env_kwargs: Mapping[str, Any] = {},
    is_training: bool = False,
) -> VecEnv:
    """Apply wrappers in rl_zoo3's order: `Monitor`, `env_wrapper`, `vec_env_wrapper`, `normalize`, `frame_stack`.

    :param env_id: A Gymnasium id, optionally as `module:Id`.
    :param settings: Resolved settings.
    :param n_envs: The number of envs.
    :param pickled_normalizer: A saved `VecNormalize`, which replaces the one that `normalize` would create.
    :param max_episode_steps: A step limit for any env, counted beneath all wrappers.
    :param default_max_episode_steps: A step limit for an env that has no `TimeLimit` and is not an Atari game.
    :param env_kwargs: Overrides items of the setting `env_kwargs`.
    :param is_training: Use `AtariVecEnv` where it applies. Evaluation and video always have SB3's own wrappers.
    """
    check_integer("n_envs", n_envs, 1, MAX_ENVS)
    spec, kwargs, apply_wrappers = get_env_spec(env_id), build_kwargs(settings), build_wrapper(settings)
    monitors: list[EpisodeMonitor] = []

    def make_env() -> gym.Env:
        env = gym.make(spec, **{**kwargs.get("env_kwargs", {}), **env_kwargs})
        step_limit = StepLimit(env) if max_episode_steps or default_max_episode_steps else None
        monitors.append(EpisodeMonitor(step_limit or env, **kwargs.get("monitor_kwargs", {})))
        env = apply_wrappers(monitors[-1])
        if step_limit is not None:
            has_time_limit = is_wrapped(env, gym.wrappers.TimeLimit) or is_atari(env_id)
            step_limit.max_steps = max_episode_steps or (None if has_time_limit else default_max_episode_steps)
        return env

    envs: VecEnv
    if is_training and (game_kwargs := get_vector_env_kwargs(env_id, settings)):
        envs = AtariVecEnv(game_kwargs, n_envs)
    else:
        envs = (ThreadedVecEnv if is_doom(env_id) else DummyVecEnv)([make_env] * n_envs)  # ViZDoom releases the GIL
        if settings.get("env_wrapper"):
            envs = VecEpisodeStatistics(envs, monitors)
    envs = build_wrapper(settings, "vec_env_wrapper")(envs)
    if pickled_normalizer is not None:
        normalizer = pickle.loads(pickled_normalizer)
        normalizer.set_venv(envs)
        envs = normalizer
    elif normalize := kwargs.get("normalize"):
        normalize_kwargs = normalize if isinstance(normalize, dict) else {}
        envs = VecNormalize(envs, **{"gamma": settings.get("gamma", 0.99)} | normalize_kwargs)
    return VecFrameStack(envs, settings["frame_stack"]) if "frame_stack" in settings else envs


def qualify_overrides(overrides: Mapping[str, Any], env_id: str) -> dict[str, Any]:
    """Prefix each key that is a keyword argument of a Doom env, such as `skill`, with `env_kwargs.`."""
    env_keys = KEYWORDS if is_doom(get_env_spec(env_id).id) else ()
    return {f"env_kwargs.{key}" if key in env_keys else key: value for key, value in overrides.items()}
