"""Validates a recorded episode, with Minari's field names, and converts it to arrays of a buffer's spaces."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from sb3_dueling_per.replay.frame_store import get_subspaces


class Episode(NamedTuple):
    """A validated episode of T steps.

    :param observations: (T + 1, *shape) for each key of `get_subspaces`.
    :param actions: (T, *action_space.shape).
    :param rewards: float32 (T,).
    :param is_terminated: Whether the last step terminated the episode.
    :param action_masks: bool (T + 1, action_mask_size), or `None`.
    """

    observations: dict[str | None, np.ndarray]
    actions: np.ndarray
    rewards: np.ndarray
    is_terminated: bool
    action_masks: np.ndarray | None


def parse_episode(
    record: Any, name: str, observation_space: spaces.Space, action_space: spaces.Space, action_mask_size: int
) -> Episode:
    """Return `record`, a mapping or an object, as an `Episode`, or raise a `ValueError` that starts with `name`."""
    rewards = _convert_to_array(_get_field(record, "rewards"), f"{name}.rewards")
    if rewards.ndim == 0 or len(rewards) == 0:
        raise ValueError(f"{name}.rewards has shape {rewards.shape}, expected one reward per step and at least one")
    step_count = len(rewards)
    rewards = _parse_array(rewards, f"{name}.rewards", (step_count,), np.float32)
    actions = _parse_samples(_get_field(record, "actions"), f"{name}.actions", action_space, step_count)
    is_terminated = _parse_end_flags(_get_field(record, "terminations"), f"{name}.terminations", step_count)
    if (truncations := _get_field(record, "truncations")) is not None:
        _parse_end_flags(truncations, f"{name}.truncations", step_count)
    observations = _parse_observations(
        _get_field(record, "observations"), f"{name}.observations", observation_space, step_count + 1
    )
    action_masks = None
    if action_mask_size:
        action_masks = _parse_action_masks(record, name, action_space, action_mask_size, actions, is_terminated)
    return Episode(observations, actions, rewards, is_terminated, action_masks)


def _get_field(record: Any, field: str) -> Any:
    return record.get(field) if isinstance(record, Mapping) else getattr(record, field, None)


def _convert_to_array(values: Any, name: str) -> np.ndarray:
    if values is None:
        raise ValueError(f"{name} is missing")
    try:
        array = np.asarray(values)
    except (ValueError, TypeError, RuntimeError) as error:
        raise ValueError(f"{name} is not an array: {error}") from error
    if array.dtype.kind not in "biuf":
        raise ValueError(f"{name} must be an array of numbers, not a {type(values).__name__} with dtype {array.dtype}")
    return array


def _check_steps(is_valid: np.ndarray, array: np.ndarray, name: str, reason: str) -> None:
    """Raise for the first item of `array` where `is_valid`, of the same shape, is false."""
    if not is_valid.all():
        index = np.unravel_index(is_valid.argmin(), is_valid.shape)
        raise ValueError(f"{name}[{', '.join(map(str, index))}]={array[index]} {reason}")


def _parse_array(values: Any, name: str, shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    """Return a finite array of `shape` and `dtype`. Only a conversion to floating point may round."""
    array = _convert_to_array(values, name)
    if array.shape != shape and not (len(shape) == 1 and array.shape == (*shape, 1)):
        raise ValueError(f"{name} has shape {array.shape}, expected {shape}")
    array = array.reshape(shape)
    with np.errstate(invalid="ignore", over="ignore"):
        result = array.astype(dtype, copy=False)
    if result.dtype.kind == "f":
        _check_steps(np.isfinite(result), array, name, f"is not a finite {result.dtype}")
    elif result is not array:
        _check_steps(result == array, array, name, f"is not a valid {result.dtype}")
    return result


def _get_choice_ranges(space: spaces.Space) -> tuple[np.ndarray, np.ndarray]:
    """Return the first value and the number of values of each dimension of a discrete space, in its shape."""
    match space:
        case spaces.Discrete():
            return np.array(space.start, np.int64), np.array(space.n, np.int64)
        case spaces.MultiDiscrete():
            return space.start.astype(np.int64), space.nvec.astype(np.int64)
        case spaces.MultiBinary():
            return np.zeros(space.shape, np.int64), np.full(space.shape, 2)
    raise ValueError(f"Expected a Discrete, MultiDiscrete or MultiBinary space, not {space}")


def _parse_samples(values: Any, name: str, space: spaces.Space, count: int) -> np.ndarray:
    """Return `count` elements of `space`. The bounds of a `Box` are not enforced, since many envs exceed them."""
    array, shape = _convert_to_array(values, name), space.shape or ()
    if len(shape) == 3 and array.shape[1:] != shape and array.shape[1:] == (*shape[1:], shape[0]):
        array = np.moveaxis(array, -1, 1)  # as VecTransposeImage does
    array = _parse_array(array, name, (count, *shape), space.dtype)
    if not isinstance(space, spaces.Box):
        starts, sizes = _get_choice_ranges(space)
        _check_steps((starts <= array) & (array < starts + sizes), array, name, f"is outside {space}")
    return array


def _parse_observations(values: Any, name: str, space: spaces.Space, count: int) -> dict[str | None, np.ndarray]:
    subspaces = get_subspaces(space)
    if None in subspaces:
        return {None: _parse_samples(values, name, space, count)}
    if not isinstance(values, Mapping) or set(values) != set(subspaces):
        actual = f"the keys {list(values)}" if isinstance(values, Mapping) else f"type {type(values).__name__}"
        raise ValueError(f"{name} has {actual}, expected a dict of arrays with the keys {list(subspaces)}")
    return {key: _parse_samples(values[key], f"{name}[{key!r}]", subspaces[key], count) for key in subspaces}


def _parse_end_flags(values: Any, name: str, step_count: int) -> bool:
    """Return the flag of the last step."""
    flags = _parse_array(values, name, (step_count,), bool)
    _check_steps(~flags[:-1], flags, name, "ends the episode before its last step: split the episode there")
    return bool(flags[-1])


def _parse_action_masks(
    record: Any, name: str, action_space: spaces.Space, mask_size: int, actions: np.ndarray, is_terminated: bool
) -> np.ndarray:
    """The layout is sb3-contrib's: the concatenated masks of each action dimension."""
    starts, sizes = (array.ravel() for array in _get_choice_ranges(action_space))
    if mask_size != sizes.sum():
        raise ValueError(f"action_mask_size={mask_size}, but a mask of {action_space} has size {sizes.sum()}")
    mask_name, values = f"{name}.action_masks", _get_field(record, "action_masks")
    if values is None:
        mask_name, values = f"{name}.infos['action_mask']", _get_field(_get_field(record, "infos"), "action_mask")
    if values is None:
        raise ValueError(f"{name} has neither action_masks nor infos['action_mask'], one of which is required")
    masks = _parse_array(values, mask_name, (len(actions) + 1, mask_size), bool).copy()
    offsets = np.cumsum(sizes) - sizes
    is_allowed = np.take_along_axis(masks[:-1], actions.reshape(len(actions), -1) - starts + offsets, axis=1)
    _check_steps(is_allowed.reshape(actions.shape), actions, f"{name}.actions", f"is invalid under {mask_name}")
    if not np.logical_or.reduceat(masks[-1], offsets).all():
        if not is_terminated:
            raise ValueError(f"{mask_name}[{len(actions)}] has no valid action, but the episode did not terminate")
        masks[-1] = True  # a terminal state has no bootstrap value; this keeps its masked maximum finite
    return masks
