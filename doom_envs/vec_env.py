"""An SB3 `VecEnv` that steps its engines on threads."""

from collections.abc import Callable
from typing import Any, Self

import gymnasium as gym
import numpy as np
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv
from stable_baselines3.common.vec_env.base_vec_env import VecEnvIndices, VecEnvObs, VecEnvStepReturn

from doom_envs.checks import check_integer
from doom_envs.registration import is_doom
from doom_envs.thread_pool import MAX_ENVS, EnvThreadPool


class ThreadedVecEnv(DummyVecEnv):
    """Worker threads start stepping the envs at `step_async`, and the calling thread steps the rest at `step_wait`.

    :param env_fns: A function for each env, which creates it.
    """

    def __init__(self, env_fns: list[Callable[[], gym.Env]]) -> None:
        super().__init__(env_fns)
        self._pool = EnvThreadPool(self.num_envs)

    @classmethod
    def from_id(cls, env_id: str, n_envs: int, env_kwargs: dict[str, Any]) -> Self:
        if not is_doom(env_id):
            raise ValueError(f"{env_id!r} is not a Doom environment; the ids are {list(filter(is_doom, gym.registry))}")
        check_integer("n_envs", n_envs, 1, MAX_ENVS)
        return cls([lambda: Monitor(gym.make(env_id, **env_kwargs), info_keywords=("score", "kills"))] * n_envs)

    def reset(self) -> VecEnvObs:
        self._pool.run_jobs(self._reset_env)
        self._reset_seeds()
        self._reset_options()
        return self._obs_from_buf()

    def step_async(self, actions: np.ndarray) -> None:
        if len(actions) != self.num_envs:
            raise ValueError(f"Expected one action for each of the {self.num_envs} envs, got {len(actions)}")
        if self._pool.has_pending_jobs:
            raise RuntimeError("step_async was called twice without step_wait")
        self.actions = np.asarray(actions).tolist()
        self._pool.submit_jobs(self._step_env)

    def step_wait(self) -> VecEnvStepReturn:
        if not self._pool.has_pending_jobs:
            raise RuntimeError("step_wait was called without step_async")
        self._pool.complete_jobs()
        return self._obs_from_buf(), self.buf_rews.copy(), self.buf_dones.copy(), list(self.buf_infos)

    def set_attr(self, attr_name: str, value: Any, indices: VecEnvIndices = None) -> None:
        """Assign the attribute that `get_attr` reads. `DummyVecEnv` assigns it on the outermost wrapper only."""
        self.env_method("set_wrapper_attr", attr_name, value, indices=indices)

    def close(self) -> None:
        self._pool.close()
        super().close()

    def _obs_from_buf(self) -> VecEnvObs:
        """Skips the inherited `deepcopy` for an array observation."""
        buffers: dict[Any, np.ndarray] = self.buf_obs
        return buffers[None].copy() if None in buffers else super()._obs_from_buf()

    def _reset_env(self, index: int) -> None:
        options = {"options": self._options[index]} if self._options[index] else {}
        observation, self.reset_infos[index] = self.envs[index].reset(seed=self._seeds[index], **options)
        self._save_obs(index, observation)

    def _step_env(self, index: int) -> None:
        observation, self.buf_rews[index], terminated, truncated, info = self.envs[index].step(self.actions[index])
        info["TimeLimit.truncated"] = truncated and not terminated
        self.buf_dones[index], self.buf_infos[index] = terminated or truncated, info
        if terminated or truncated:
            info["terminal_observation"] = observation
            observation, self.reset_infos[index] = self.envs[index].reset()
        self._save_obs(index, observation)
