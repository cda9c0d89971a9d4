"""Keeps a model's replay buffer consistent with the model: its settings, loaded files and demonstrations."""

import warnings
from collections.abc import Iterable
from typing import Any

from stable_baselines3 import HerReplayBuffer
from stable_baselines3.common.buffers import ReplayBuffer

from sb3_dueling_per.algorithm.migration import UPSTREAM_BUFFERS
from sb3_dueling_per.algorithm.statistics import StatisticsTracker
from sb3_dueling_per.algorithm.validation import check_replay_buffer
from sb3_dueling_per.replay.buffer import PrioritizedReplayBuffer
from sb3_dueling_per.replay.conversion import copy_transitions
from sb3_dueling_per.replay.demonstrations import iterate_transitions

N_STEPS_ANNEALING_STEPS = 20_000
# The buffer's arguments, and the settings of the model that they come from.
_SETTING_NAMES = {"alpha": "per_alpha", "beta": "per_beta", "eps": "per_eps", "n_steps": "n_steps", "gamma": "gamma"}


def move_kwargs_to_settings(model: Any) -> None:
    """Store each setting once, on the model, where `load` can change it."""
    for argument in _SETTING_NAMES.keys() & model.replay_buffer_kwargs.keys():
        setattr(model, _SETTING_NAMES[argument], model.replay_buffer_kwargs.pop(argument))


def build_buffer_kwargs(model: Any) -> dict[str, Any]:
    kwargs = {argument: getattr(model, name) for argument, name in _SETTING_NAMES.items()}
    kwargs["beta"] = model._beta_schedule(1)
    if model.use_action_masks:
        kwargs["action_mask_size"] = model.action_layout.mask_size
    return model.replay_buffer_kwargs | kwargs


def is_n_steps_annealed(model: Any) -> bool:
    """A default `final_n_steps` ceases to apply when `load` or an assignment changes `n_steps`."""
    return model.final_n_steps is not None and model._default_n_steps in (None, model.n_steps)


def update_buffer_settings(model: Any) -> None:
    if isinstance(buffer := model.replay_buffer, PrioritizedReplayBuffer):
        buffer.beta = model._beta_schedule(model._current_progress_remaining)
        buffer.gamma, buffer.n_steps, buffer.eps = model.gamma, model.n_steps, model.per_eps
        if is_n_steps_annealed(model):
            exponent = max(1 - model.num_timesteps / N_STEPS_ANNEALING_STEPS, 0)
            buffer.n_steps = round(model.final_n_steps * (model.n_steps / model.final_n_steps) ** exponent)
        buffer.set_alpha(model.per_alpha)
        model.logger.record("train/per_beta", buffer.beta)


def is_warming_up(model: Any) -> bool:
    """Whether `learn` must wait for transitions, as it does for a model that was loaded without its buffer."""
    if not isinstance(buffer := model.replay_buffer, PrioritizedReplayBuffer):
        return False
    expected_count = min(model.learning_starts, model.num_timesteps - model.n_envs, buffer.capacity)
    return buffer.size() * model.n_envs < expected_count or not buffer.can_sample


def adapt_loaded_buffer(model: Any, buffer: Any, truncate_last_traj: bool = True) -> ReplayBuffer:
    """Check a buffer from a file, and return it or its conversion, ready to replace the model's."""
    check_replay_buffer(buffer, model)
    if isinstance(model.replay_buffer, PrioritizedReplayBuffer):
        if type(buffer) in UPSTREAM_BUFFERS:
            source, capacity = buffer, max(model.buffer_size, buffer.size() * model.n_envs)
            spaces, kwargs = (model.observation_space, model.action_space), build_buffer_kwargs(model)
            buffer = type(model.replay_buffer)(capacity, *spaces, n_envs=model.n_envs, **kwargs)
            copy_transitions(source, buffer)
        elif not isinstance(buffer, PrioritizedReplayBuffer):
            warnings.warn(f"The loaded {type(buffer).__name__} has no priorities and no n-step returns", stacklevel=3)
    if isinstance(buffer, HerReplayBuffer):
        assert model.env is not None, "HerReplayBuffer needs an env: pass one to `load`"
        buffer.set_env(model.env)
        if truncate_last_traj:
            buffer.truncate_last_trajectory()
    buffer.device = model.device
    return buffer


def add_episodes(model: Any, network: Any, episodes: Iterable[Any]) -> None:
    """Add all `episodes` to the model's buffer and to the statistics of `network`, or raise and add none."""
    if not isinstance(buffer := model.replay_buffer, PrioritizedReplayBuffer):
        raise TypeError(f"add_demonstrations needs a PrioritizedReplayBuffer, not a {type(buffer).__name__}")
    spaces = (model.observation_space, model.action_space)
    steps = list(iterate_transitions(episodes, *spaces, model.n_envs, buffer.action_mask_size))
    if len(steps) > buffer.buffer_size:
        raise ValueError(f"The episodes need a buffer_size of {len(steps) * model.n_envs:,}, not {buffer.capacity:,}")
    tracker = StatisticsTracker(model.n_envs)
    buffer.cut()
    for observations, next_observations, actions, rewards, dones, infos in steps:
        buffer.add(observations, next_observations, actions, rewards, dones, infos)
        if (normalizer := model.get_vec_normalize_env()) is not None:
            observations, rewards = normalizer.normalize_obs(observations), normalizer.normalize_reward(rewards)
        tracker.add_step(network, observations, rewards, dones, infos, model.gamma)
