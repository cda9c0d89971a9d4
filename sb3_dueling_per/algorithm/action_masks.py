"""Reads and checks action masks. A mask is true for each valid choice, in sb3-contrib's layout."""

from collections.abc import Sequence
from typing import Any

import gymnasium as gym
import numpy as np
from stable_baselines3.common.vec_env import VecEnv

from sb3_dueling_per.actions import ActionLayout

METHOD_NAME, INFO_KEY = "action_masks", "action_mask"


def get_action_masks(
    envs: VecEnv, infos: Sequence[dict[str, Any]] | None = None, dones: Sequence[bool] | np.ndarray | None = None
) -> np.ndarray:
    """The masks of the envs' current observations, `(n_envs, mask_size)`.

    :param envs: Envs that have an `action_masks()` method, or else return `info["action_mask"]`.
    :param infos: From the latest step, or `None` after a reset.
    :param dones: From the latest step, or `None` after a reset.
    """
    masks = read_action_masks(envs, envs.has_attr(METHOD_NAME), infos, dones)
    return stack_action_masks(masks, ActionLayout(envs.action_space, joint=False))


def read_action_masks(envs: VecEnv, has_method: bool, infos: Any, dones: Any) -> list[Any]:
    """Each env's unchecked mask. An env that is done has been reset, so its mask is in `reset_infos`."""
    if has_method:
        return envs.env_method(METHOD_NAME)
    reset_infos = envs.unwrapped.reset_infos
    sources = [reset_infos[i] if infos is None or dones[i] else infos[i] for i in range(envs.num_envs)]
    for index, info in enumerate(sources):
        if INFO_KEY not in info:
            raise ValueError(
                f"use_action_masks=True, but env {index} has no {METHOD_NAME}() method, and no {INFO_KEY!r} in the "
                f"info of its latest step or reset"
            )
    return [info[INFO_KEY] for info in sources]


def stack_action_masks(masks: Sequence[Any], layout: ActionLayout) -> np.ndarray:
    """Copy one mask per env into `(n_envs, mask_size)`. Raise for a wrong shape, or if no action is valid."""
    stacked = np.empty((len(masks), layout.mask_size), bool)
    for index, mask in enumerate(masks):
        if not isinstance(mask, np.ndarray):
            has_parts = isinstance(mask, tuple | list) and mask and np.ndim(mask[0])  # Gymnasium's form
            mask = np.concatenate(mask) if has_parts else np.asarray(mask)
        if mask.size != layout.mask_size:
            raise ValueError(
                f"The action mask of env {index} has shape {mask.shape}; {layout.space} needs ({layout.mask_size},)"
            )
        stacked[index] = mask.ravel()
    if len(layout.choice_counts) == 1 and all(map(np.count_nonzero, stacked)):  # faster than the general check
        return stacked
    has_valid_choice = np.logical_or.reduceat(stacked, layout.choice_offsets[:-1], axis=1)
    if np.count_nonzero(has_valid_choice) != has_valid_choice.size:
        index, dimension = np.argwhere(~has_valid_choice)[0]
        location = f" in dimension {dimension}" * (len(layout.choice_counts) > 1)
        raise ValueError(f"The action mask of env {index} has no valid action{location}")
    return stacked


class TruncationMaskWrapper(gym.Wrapper):
    """Puts the mask of a truncated episode's last observation into `info`, before a vector env resets the episode."""

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        observation, reward, terminated, truncated, info = self.env.step(action)
        if truncated and not terminated:
            info = info | {INFO_KEY: self.env.get_wrapper_attr(METHOD_NAME)()}
        return observation, reward, terminated, truncated, info
