"""Checks a model's spaces and settings, whether they came from the constructor or from `load`."""

import math
from typing import Any, get_args

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm

from sb3_dueling_per.checks import check_integer, check_number
from sb3_dueling_per.learners.selection import Backend
from sb3_dueling_per.replay.buffer import MAX_N_STEPS, PrioritizedReplayBuffer

_SWITCHES = (
    *("double_q", "dueling", "noisy", "normalize_observations", "normalize_rewards"),
    *("truncate_returns", "use_action_masks"),
)


class DiscreteActionsAlgorithm(OffPolicyAlgorithm):
    """Follows `DQN` or `QRDQN` in a class's bases, and lifts their limit to `Discrete`."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        kwargs["supported_action_spaces"] = None
        super().__init__(*args, **kwargs)


def check_settings(model: Any) -> None:
    if isinstance(model.tau, int | float) and model.tau > 1:
        raise ValueError(
            f"tau is the fraction of the online weights that each target update takes, from 0 to 1. For a hard copy "
            f"every {model.tau:g} steps, write tau=1.0, target_update_interval={model.tau:.0f}"
        )
    check_number("per_eps", model.per_eps, 0, above=True)
    for name in ("tau", "gamma", "per_alpha", "advantage_learning", "exploration_initial_eps", "exploration_final_eps"):
        check_number(name, getattr(model, name), 0, 1)
    for name in ("exploration_fraction", "exploration_min_steps", "learning_starts"):
        check_number(name, getattr(model, name), 0)
    for name in ("buffer_size", "batch_size"):
        check_integer(name, getattr(model, name), 1)
    check_number("target_update_interval", model.target_update_interval, 1)
    check_integer("n_steps", model.n_steps, 1, MAX_N_STEPS)
    if model.final_n_steps is not None:
        check_integer("final_n_steps", model.final_n_steps, 1, MAX_N_STEPS)
    if model.huber_delta != math.inf:
        check_number("huber_delta", model.huber_delta, 0, above=True)
    check_integer("exploration_max_repeat", model.exploration_max_repeat, 1, 10**6)
    check_integer("gradient_steps", model.gradient_steps, -1)
    frequency = model.train_freq[0] if isinstance(model.train_freq, tuple) else model.train_freq
    check_integer("train_freq", frequency, 1)
    if model.max_grad_norm not in (None, math.inf):
        check_number("max_grad_norm", model.max_grad_norm, 0, above=True)
    for name, high in (("learning_rate", math.inf), ("per_beta", 1), ("exploration_temperature", math.inf)):
        setting = getattr(model, name)
        for value in (float(setting(1.0)), float(setting(0.0))) if callable(setting) else (setting,):
            check_number(name, value, 0, high)
    for name in _SWITCHES:
        if getattr(model, name) not in (True, False):
            raise ValueError(f"{name} must be True or False, not {getattr(model, name)!r}")
    if model.backend not in (backends := get_args(Backend.__value__)):
        raise ValueError(f"backend must be one of {backends}, not {model.backend!r}")
    if model.use_action_masks and not issubclass(model.replay_buffer_class, PrioritizedReplayBuffer):
        raise ValueError(f"use_action_masks=True needs a PrioritizedReplayBuffer, not {model.replay_buffer_class}")


def check_observation_space(space: spaces.Space) -> None:
    for part in space.values() if isinstance(space, spaces.Dict) else [space]:
        is_one_hot = isinstance(part, spaces.Discrete) or (
            isinstance(part, spaces.MultiDiscrete) and part.nvec.ndim == 1
        )
        if not (isinstance(part, spaces.Box | spaces.MultiBinary) or (is_one_hot and not np.any(part.start))):  # type: ignore[attr-defined]
            raise ValueError(
                f"The observation space {space} is not supported. It must be a Box, a MultiBinary, a Discrete or a "
                f"flat MultiDiscrete that starts at 0, or a Dict of those; gymnasium.wrappers.FlattenObservation "
                f"converts most others"
            )


def check_replay_buffer(buffer: Any, model: Any) -> None:
    if not isinstance(buffer, ReplayBuffer):
        raise TypeError(f"Expected a replay buffer, not a {type(buffer).__name__}")
    for name in ("observation_space", "action_space", "n_envs"):
        if (actual := getattr(buffer, name)) != (expected := getattr(model, name)):
            raise ValueError(f"The replay buffer does not fit the model: its {name} is {actual}, not {expected}")
    if (has_masks := bool(getattr(buffer, "action_mask_size", 0))) != model.use_action_masks:
        raise ValueError(
            f"The replay buffer holds {'' if has_masks else 'no '}action masks, but the model has "
            f"use_action_masks={model.use_action_masks}"
        )
