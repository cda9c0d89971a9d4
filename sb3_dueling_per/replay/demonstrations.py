"""Arranges recorded episodes as the arguments of a replay buffer's `add`."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from sb3_dueling_per.checks import check_integer
from sb3_dueling_per.replay.buffer import ACTION_MASK, DISCARD, NEXT_ACTION_MASK, TIMEOUT, Observations
from sb3_dueling_per.replay.episodes import Episode, parse_episode

type Transitions = tuple[Observations, Observations, np.ndarray, np.ndarray, np.ndarray, list[dict[str, Any]]]


def iterate_transitions(
    episodes: Iterable[Any],
    observation_space: spaces.Space,
    action_space: spaces.Space,
    n_envs: int,
    action_mask_size: int = 0,
) -> Iterator[Transitions]:
    """Validate all `episodes`, then return an iterator of `(obs, next_obs, action, reward, done, infos)` for `add`.

    Each episode is assigned to one of `n_envs` columns, and shorter columns are padded with `DISCARD` transitions.
    An episode's last step is done: a termination if it is marked as one, and otherwise a timeout.

    :param episodes: A `minari.MinariDataset`, or an iterable of mappings or objects with these fields for T steps:
        `observations`, (T + 1, *obs_shape) or a dict of those, where images may be channels-last; `actions`,
        (T, *action_space.shape); `rewards`, `terminations` and optionally `truncations`, (T,) each.
    :param observation_space: The buffer's observation space.
    :param action_space: The buffer's action space.
    :param n_envs: The buffer's number of envs.
    :param action_mask_size: If positive, each episode also needs `action_masks` or `infos["action_mask"]`,
        (T + 1, action_mask_size).
    :raises ValueError: If an episode is invalid. The message names its index and the field.
    """
    check_integer("n_envs", n_envs, 1)
    if isinstance(episodes, Mapping | str) or not isinstance(episodes, Iterable):
        raise TypeError(f"episodes must be a list of episodes or a Minari dataset, not a {type(episodes).__name__}")
    parsed_episodes = [
        parse_episode(record, f"episodes[{index}]", observation_space, action_space, action_mask_size)
        for index, record in enumerate(episodes)
    ]
    if not parsed_episodes:
        raise ValueError("episodes is empty")
    columns, row_count = _assign_columns(parsed_episodes, n_envs)
    column_iterators = [_iterate_column(column, row_count, parsed_episodes[0]) for column in columns]
    return (_stack_row(row) for row in zip(*column_iterators, strict=True))


def _assign_columns(episodes: list[Episode], n_envs: int) -> tuple[list[list[Episode]], int]:
    """Return each column's episodes in input order, and the row count. Assigning longest first reduces padding."""
    column_lengths, column_indices = [0] * n_envs, [0] * len(episodes)
    for index in sorted(range(len(episodes)), key=lambda index: -len(episodes[index].rewards)):
        column_indices[index] = column_lengths.index(min(column_lengths))
        column_lengths[column_indices[index]] += len(episodes[index].rewards)
    columns: list[list[Episode]] = [[] for _ in range(n_envs)]
    for episode, column_index in zip(episodes, column_indices, strict=True):
        columns[column_index].append(episode)
    return columns, max(column_lengths)


def _iterate_column(episodes: list[Episode], row_count: int, padding_episode: Episode) -> Iterator[tuple[Any, ...]]:
    for episode in episodes:
        for step in range(len(episode.rewards)):
            yield _get_transition(episode, step)
    obs, _, action, reward, _, info = _get_transition(padding_episode, 0)
    for _ in range(row_count - sum(len(episode.rewards) for episode in episodes)):
        # The observation repeats, so a frame store keeps one copy of it.
        yield obs, obs, action, np.zeros_like(reward), True, info | {TIMEOUT: True, DISCARD: True}


def _get_transition(episode: Episode, step: int) -> tuple[Any, ...]:
    obs, next_obs = ({key: array[index] for key, array in episode.observations.items()} for index in (step, step + 1))
    is_last = step == len(episode.rewards) - 1
    info: dict[str, Any] = {TIMEOUT: is_last and not episode.is_terminated}
    if episode.action_masks is not None:
        info[ACTION_MASK], info[NEXT_ACTION_MASK] = episode.action_masks[step : step + 2]
    return obs, next_obs, episode.actions[step], episode.rewards[step], is_last, info


def _stack_row(transitions: tuple[tuple[Any, ...], ...]) -> Transitions:
    observations, next_observations, actions, rewards, dones, infos = zip(*transitions, strict=True)
    obs, next_obs = _stack_observations(observations), _stack_observations(next_observations)
    return obs, next_obs, np.array(actions), np.array(rewards), np.array(dones), list(infos)


def _stack_observations(observations: tuple[dict[Any, np.ndarray], ...]) -> Observations:
    arrays = {key: np.array([observation[key] for observation in observations]) for key in observations[0]}
    return arrays.get(None, arrays)
