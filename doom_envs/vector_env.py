"""A Gymnasium `VectorEnv` that steps its engines on threads. It imports neither SB3 nor torch."""

from contextlib import suppress
from copy import deepcopy
from functools import partial
from typing import Any, cast

import gymnasium as gym
import numpy as np
from gymnasium.envs.registration import EnvSpec
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from gymnasium.vector.utils import concatenate

from doom_envs.checks import check_integer
from doom_envs.engine import EngineError
from doom_envs.env import DoomEnv
from doom_envs.registration import SPEC_KWARGS
from doom_envs.thread_pool import MAX_ENVS, EnvThreadPool


class DoomVectorEnv(SyncVectorEnv):
    """The result of `gym.make_vec`. It returns what `SyncVectorEnv` does, with the engines running in parallel.

    :param num_envs: The number of engines.
    :param autoreset_mode: An `AutoresetMode`, or its value.
    :param copy: If false, `reset` and `step` return an observation array that the next call overwrites.
    :param env_kwargs: Keyword arguments of `gym.make`.
    """

    def __init__(
        self,
        num_envs: int = 1,
        *,
        autoreset_mode: str | AutoresetMode = AutoresetMode.NEXT_STEP,
        copy: bool = True,
        **env_kwargs: Any,
    ) -> None:
        self._pool = EnvThreadPool(check_integer("num_envs", num_envs, 1, MAX_ENVS))
        make_env = partial(gym.make, EnvSpec("Doom", **SPEC_KWARGS), **env_kwargs)
        super().__init__([make_env] * num_envs, copy=copy, autoreset_mode=autoreset_mode)

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        self._pool.run_jobs(self._start_engine)  # the slow part of the first reset
        return super().reset(seed=seed, options=options)

    def step(self, actions: Any) -> tuple[Any, np.ndarray, np.ndarray, np.ndarray, dict[str, Any]]:
        if len(actions) != self.num_envs:
            raise ValueError(f"Expected one action for each of the {self.num_envs} envs, got {len(actions)}")
        env_infos: list[list[dict[str, Any]]] = [[] for _ in self.envs]
        self._pool.run_jobs(partial(self._step_env, np.asarray(actions).tolist(), env_infos))
        infos: dict[str, Any] = {}
        for index, entries in enumerate(env_infos):
            for info in entries:
                infos = self._add_info(infos, info, index)
        self._autoreset_envs = self._terminations | self._truncations
        self._observations = concatenate(self.single_observation_space, self._env_obs, self._observations)
        observations = deepcopy(self._observations) if self.copy else self._observations
        return observations, self._rewards.copy(), self._terminations.copy(), self._truncations.copy(), infos

    def close_extras(self, **kwargs: Any) -> None:
        self._pool.close()
        super().close_extras(**kwargs)

    def _start_engine(self, index: int) -> None:
        env = cast(DoomEnv, self.envs[index].unwrapped)
        with suppress(EngineError):  # the env's own reset retries, and reports the failure
            env.engine.start_process(env.skill)

    def _step_env(self, actions: list[Any], env_infos: list[list[dict[str, Any]]], index: int) -> None:
        env = self.envs[index]
        if self.autoreset_mode == AutoresetMode.NEXT_STEP and self._autoreset_envs[index]:
            observation, info = env.reset()
            reward: Any = 0.0
            terminated = truncated = False
        else:
            observation, reward, terminated, truncated, info = env.step(actions[index])
            if self.autoreset_mode == AutoresetMode.SAME_STEP and (terminated or truncated):
                env_infos[index].append({"final_obs": observation, "final_info": info})
                observation, info = env.reset()
        env_infos[index].append(info)
        self._env_obs[index], self._rewards[index] = observation, reward
        self._terminations[index], self._truncations[index] = terminated, truncated
