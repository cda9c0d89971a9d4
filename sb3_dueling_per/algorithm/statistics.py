"""Feeds transitions to a network's observation normalizer and return scaler."""

from typing import Any

import numpy as np
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.vec_env import VecNormalize

from sb3_dueling_per.q_networks import DuelingNetwork
from sb3_dueling_per.replay.buffer import DISCARD
from sb3_dueling_per.torch_internals import map_tensors

FIT_SAMPLE_COUNT = 1024


class StatisticsTracker:
    """Holds the discounted sum of the rewards of each env's current episode."""

    def __init__(self, n_envs: int) -> None:
        self._returns = [0.0] * n_envs

    def add_step(
        self,
        network: BasePolicy,
        observations: Any,
        rewards: np.ndarray,
        dones: np.ndarray,
        infos: list[Any],
        gamma: float,
        hold_scale: bool = False,
    ) -> None:
        """Add one transition of each env, except those that `infos` discard."""
        if not isinstance(network, DuelingNetwork):
            return
        indices = [index for index, info in enumerate(infos) if not info.get(DISCARD)]
        if (normalizer := network.observation_normalizer) is not None and indices:
            normalizer.update_statistics(observations, slice(None) if len(indices) == len(infos) else indices)
        if (scaler := network.return_scaler) is not None:
            returns = [gamma * total + reward for total, reward in zip(self._returns, rewards.tolist(), strict=True)]
            scaler.update_statistics(np.array([returns[index] for index in indices]), hold_scale)
            self._returns = [0.0 if done else total for total, done in zip(returns, dones.tolist(), strict=True)]


def fit_to_buffer(network: BasePolicy, replay_buffer: ReplayBuffer, vec_normalize: VecNormalize | None) -> None:
    """Initialize the statistics that are still empty, because other code has filled the buffer."""
    if not isinstance(network, DuelingNetwork):
        return
    normalizer, scaler = network.observation_normalizer, network.return_scaler
    if all(module is None or module.is_fitted for module in (normalizer, scaler)):
        return
    samples = replay_buffer.sample(FIT_SAMPLE_COUNT, env=vec_normalize)
    batch: Any = map_tensors(lambda tensor: tensor.numpy(force=True), samples)
    if normalizer is not None and not normalizer.is_fitted:
        normalizer.update_statistics(batch.observations)
    if scaler is not None and not scaler.is_fitted:
        scaler.update_statistics(batch.rewards.ravel())
