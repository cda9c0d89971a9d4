"""Ends episodes at a step limit, and reads their results from the final `info`."""

from typing import Any, NamedTuple, Self, SupportsFloat

import gymnasium as gym
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import VecEnv, VecEnvWrapper
from stable_baselines3.common.vec_env.base_vec_env import VecEnvObs, VecEnvStepReturn

_STEP_LIMIT_KEY = "reached_step_limit"


class Episode(NamedTuple):
    """The result of one episode.

    :param score: Doom's own score, or else the return beneath all wrappers.
    :param is_success: `None` if the env did not report it.
    :param reached_step_limit: Whether `StepLimit` truncated the episode.
    """

    score: float
    is_success: bool | None
    reached_step_limit: bool

    @classmethod
    def from_info(cls, info: dict[str, Any]) -> Self:
        """Read the `info` of an episode's last step, which has the key "episode"."""
        score = info["score"] if "kills" in info and "score" in info else info["episode"]["r"]
        is_success = info.get("is_success")
        return cls(float(score), None if is_success is None else bool(is_success), _STEP_LIMIT_KEY in info)


def list_successes(episodes: list[Episode]) -> list[bool]:
    """Return whether each episode succeeded, or `[]` if none reported it. One truncated without a report failed."""
    has_goal = any(episode.is_success is not None for episode in episodes)
    return [bool(episode.is_success) for episode in episodes] if has_goal else []


class StepLimit(gym.Wrapper):
    """Truncates episodes after `max_steps` steps, and marks their final `info`. `None` disables the limit."""

    def __init__(self, env: gym.Env) -> None:
        super().__init__(env)
        self.max_steps: int | None = None
        self._step_count = 0

    def reset(self, **kwargs: Any) -> tuple[Any, dict[str, Any]]:
        self._step_count = 0
        return super().reset(**kwargs)

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        observation, reward, terminated, truncated, info = super().step(action)
        self._step_count += 1
        if self._step_count == self.max_steps and not (terminated or truncated):
            truncated, info = True, info | {_STEP_LIMIT_KEY: True}
        return observation, reward, terminated, truncated, info


class EpisodeMonitor(Monitor):
    """A `Monitor` whose `reset` stores the statistics of the episode that it ends in `previous_episode`."""

    previous_episode: dict[str, Any] | None = None

    def reset(self, **kwargs: Any) -> tuple[Any, dict[str, Any]]:
        if self.rewards:
            self.previous_episode = {"r": sum(self.rewards), "l": len(self.rewards)}
        return super().reset(**kwargs)


class VecEpisodeStatistics(VecEnvWrapper):
    """Adds `info["episode"]` for the episodes that a wrapper above the `Monitor` ends, such as a `TimeLimit`.

    A `done` that does not reset the underlying env, such as the loss of a life in Atari, does not end an episode.

    :param venv: An in-process vector env.
    :param monitors: The monitor of each env.
    """

    def __init__(self, venv: VecEnv, monitors: list[EpisodeMonitor]) -> None:
        super().__init__(venv)
        self._monitors = monitors

    def reset(self) -> VecEnvObs:
        observations = self.venv.reset()
        for monitor in self._monitors:
            monitor.previous_episode = None
        return observations

    def step_wait(self) -> VecEnvStepReturn:
        observations, rewards, dones, infos = self.venv.step_wait()
        for index in dones.nonzero()[0]:
            monitor = self._monitors[index]
            if monitor.previous_episode is not None:
                infos[index] = {"episode": monitor.previous_episode} | infos[index]
                monitor.previous_episode = None
        return observations, rewards, dones, infos
