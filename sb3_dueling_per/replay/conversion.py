"""Copies the transitions of SB3's replay buffers into a prioritized buffer."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from stable_baselines3.common.buffers import ReplayBuffer

from sb3_dueling_per.replay.buffer import TIMEOUT, PrioritizedReplayBuffer
from sb3_dueling_per.replay.columns import FLAG_COUNT, IS_TIMEOUT

_MAX_BLOCK_BYTES = 2**22  # of observations copied at once


def copy_transitions(source: ReplayBuffer, target: PrioritizedReplayBuffer) -> None:
    """Copy the transitions of `source` into `target`, oldest first, with equal priorities.

    An n-step return continues only where an observation equals the previous next observation of its env.

    :param source: An SB3 `ReplayBuffer`, `DictReplayBuffer` or `NStepReplayBuffer`. It is not modified.
    :param target: An empty buffer with the same spaces and `n_envs`, without action masks. If it is smaller than
        `source`, it receives the newest transitions. After an error it is still empty.
    """
    _check_buffers(source, target)
    try:
        for rows in _iterate_row_blocks(source, target.buffer_size):
            _copy_rows(source, target, rows)
    except BaseException:
        target.reset()
        raise
    target.cut()


def _check_buffers(source: ReplayBuffer, target: PrioritizedReplayBuffer) -> None:
    if not isinstance(source, ReplayBuffer) or isinstance(source, PrioritizedReplayBuffer):
        raise TypeError(f"source must be one of SB3's replay buffers, not a {type(source).__name__}")
    for name in ("observation_space", "action_space", "n_envs"):
        if (actual := getattr(source, name)) != (expected := getattr(target, name)):
            raise ValueError(f"The source buffer's {name} is {actual}, but the target buffer's is {expected}")
    if target.size():
        raise ValueError(f"target must be empty, but it has {target.size() * target.n_envs} transitions")
    if target.action_mask_size:
        raise ValueError(
            f"A {type(source).__name__} has no action masks, which action_mask_size={target.action_mask_size} requires"
        )


def _iterate_row_blocks(source: ReplayBuffer, max_row_count: int) -> Iterator[np.ndarray]:
    """Yield the indices of the newest `max_row_count` valid rows, in blocks, oldest first."""
    # With `optimize_memory_usage`, the newest next observation has overwritten the observation of a full buffer's
    # oldest row.
    row_count = min(source.size() - (source.full and source.optimize_memory_usage), max_row_count)
    arrays = source.observations.values() if isinstance(source.observations, dict) else [source.observations]
    block_size = max(_MAX_BLOCK_BYTES // sum(array[0].nbytes for array in arrays), 1)
    for start in range(source.pos - row_count, source.pos, block_size):
        yield np.arange(start, min(start + block_size, source.pos)) % source.buffer_size


def _copy_rows(source: ReplayBuffer, target: PrioritizedReplayBuffer, rows: np.ndarray) -> None:
    if source.optimize_memory_usage:
        next_observations = source.observations[(rows + 1) % source.buffer_size]
    else:
        next_observations = _select_rows(source.next_observations, rows)
    observations = _select_rows(source.observations, rows)
    fields = observations, next_observations, source.actions[rows], source.rewards[rows], source.dones[rows]
    timeouts = source.timeouts[rows].astype(bool)
    if getattr(target.add, "__func__", None) is PrioritizedReplayBuffer.add:
        flags = np.zeros((timeouts.size, FLAG_COUNT), bool)
        flags[:, IS_TIMEOUT] = timeouts.ravel()
        target._add_rows(*fields, flags)
    else:  # an override of `add` receives every row
        for row, row_timeouts in enumerate(timeouts.tolist()):
            infos = [{TIMEOUT: is_timeout} for is_timeout in row_timeouts]
            obs, next_obs, action, reward, done = (_select_rows(field, row) for field in fields)
            target.add(obs, next_obs, action, reward, done, infos)


def _select_rows(field: Any, rows: np.ndarray | int) -> Any:
    return {key: array[rows] for key, array in field.items()} if isinstance(field, dict) else field[rows]
