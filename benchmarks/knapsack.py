"""A 0/1 knapsack problem with action masks and a known optimum."""

from typing import Any

import gymnasium as gym
import numpy as np

ITEM_COUNT = 100
MIN_WEIGHT, MAX_WEIGHT = 5, 30
MIN_CAPACITY, MAX_CAPACITY = 50, 100
AVAILABLE_COUNT = 30


class KnapsackEnv(gym.Env):
    """Each action packs one item, and is rewarded with its value. The episode ends when no available item fits.

    The items are fixed. Each episode samples a capacity and `AVAILABLE_COUNT` available items. The observation is the
    action mask, followed by the remaining capacity over `MAX_CAPACITY`.

    :param is_relative: Divide the rewards by the episode's optimal return.
    """

    def __init__(self, is_relative: bool = False) -> None:
        generator = np.random.default_rng(0)
        self.weights = generator.integers(MIN_WEIGHT, MAX_WEIGHT, ITEM_COUNT, endpoint=True)
        self.values = generator.uniform(0.05, 1, ITEM_COUNT)
        self.observation_space = gym.spaces.Box(0, 1, (ITEM_COUNT + 1,), np.float32)
        self.action_space = gym.spaces.Discrete(ITEM_COUNT)
        self._is_relative = is_relative

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        self._capacity = int(self.np_random.integers(MIN_CAPACITY, MAX_CAPACITY, endpoint=True))
        self._mask = self.np_random.permutation(ITEM_COUNT) < AVAILABLE_COUNT
        self._reward_unit = self.compute_optimal_return() if self._is_relative else 1.0
        return self._get_observation(), {}

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        if not self._mask[action]:
            raise ValueError(f"Item {action} is unavailable or exceeds the remaining capacity of {self._capacity}")
        self._capacity -= self.weights[action]
        self._mask = self._mask & (self.weights <= self._capacity)
        self._mask[action] = False
        return self._get_observation(), self.values[action] / self._reward_unit, not self._mask.any(), False, {}

    def action_masks(self) -> np.ndarray:
        return self._mask

    def compute_optimal_return(self) -> float:
        """Return the highest total value from the current state, by dynamic programming over the capacity."""
        best_values = np.zeros(self._capacity + 1)
        for weight, value in zip(self.weights[self._mask], self.values[self._mask], strict=True):
            best_values[weight:] = np.maximum(best_values[weight:], best_values[:-weight] + value)
        return float(best_values[-1])

    def _get_observation(self) -> np.ndarray:
        return np.append(self._mask, self._capacity / MAX_CAPACITY).astype(np.float32)
