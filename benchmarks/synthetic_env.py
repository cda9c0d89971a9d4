"""An env with almost no cost per step, for timing a learner with any action space."""

from typing import Any

import gymnasium as gym
import numpy as np

EPISODE_LENGTH, OBSERVATION_SIZE = 100, 8


class SyntheticEnv(gym.Env):
    """Replays one episode of random observations, rewards and masks, whatever the actions are.

    :param action_space: A `Discrete` or `MultiDiscrete` space. A mask allows about half of the choices.
    """

    def __init__(self, action_space: gym.spaces.Discrete | gym.spaces.MultiDiscrete) -> None:
        generator = np.random.default_rng(0)
        self.observation_space, self.action_space = gym.spaces.Box(0, 1, (OBSERVATION_SIZE,), np.float32), action_space
        choice_counts = np.ravel(action_space.n if isinstance(action_space, gym.spaces.Discrete) else action_space.nvec)
        self._observations = generator.random((EPISODE_LENGTH + 1, OBSERVATION_SIZE), np.float32)
        self._rewards = generator.random(EPISODE_LENGTH + 1).tolist()
        self._masks = generator.random((EPISODE_LENGTH + 1, choice_counts.sum())) < 0.5
        self._masks[:, choice_counts.cumsum() - 1] = True
        self._index = 0

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        self._index = 0
        return self._observations[0], {}

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        self._index += 1
        return self._observations[self._index], self._rewards[self._index], self._index == EPISODE_LENGTH, False, {}

    def action_masks(self) -> np.ndarray:
        return self._masks[self._index]
