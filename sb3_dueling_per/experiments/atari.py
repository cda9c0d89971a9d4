"""Trains Atari games on ale-py's vector env. Its threads run without the GIL, so updates overlap with its steps."""

import time
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
from stable_baselines3.common.atari_wrappers import AtariWrapper
from stable_baselines3.common.monitor import ResultsWriter
from stable_baselines3.common.vec_env import VecEnv
from stable_baselines3.common.vec_env.base_vec_env import VecEnvIndices, VecEnvStepReturn

from sb3_dueling_per.config.components import parse_components
from sb3_dueling_per.config.settings import Settings, build_kwargs, get_env_spec, is_atari
from sb3_dueling_per.replay.buffer import DISCARD, TIMEOUT

FIRE = 1  # the action's index in every game that has it
_SUPPORTED_KWARGS = {"game", "repeat_action_probability", "full_action_space", "max_num_frames_per_episode"}
# With these settings, user code could need the single envs, or a buffer could ignore `DISCARD`.
_UNSUPPORTED_KEYS = ("vec_env_wrapper", "callback", "monitor_kwargs", "replay_buffer_class", "use_action_masks")


def get_vector_env_kwargs(env_id: str, settings: Settings) -> dict[str, Any] | None:
    """Return the `game_kwargs` of `AtariVecEnv`, or `None` unless `settings` describe the env that it implements."""
    if not is_atari(env_id) or any(map(settings.get, _UNSUPPORTED_KEYS)):
        return None
    spec = get_env_spec(env_id)
    kwargs = spec.kwargs | build_kwargs(settings).get("env_kwargs", {})
    has_default_wrappers = parse_components(settings, "env_wrapper") == [(AtariWrapper, {})]
    is_supported = kwargs.pop("frameskip", None) == 1 and kwargs.keys() == _SUPPORTED_KWARGS
    return kwargs if has_default_wrappers and is_supported and spec.max_episode_steps is None else None


class AtariVecEnv(VecEnv):
    """Has the frames, clipped rewards, life-loss episodes and scores of `Monitor` under SB3's `AtariWrapper`.

    After a lost life, SB3 presses FIRE inside `reset`. Here the next step does, and its transition is discarded.

    :param game_kwargs: From `get_vector_env_kwargs`.
    :param n_envs: The number of games.
    :param monitor_directory: Receives a `monitor.csv` with the score of each game.
    """

    render_mode = None

    def __init__(self, game_kwargs: dict[str, Any], n_envs: int, monitor_directory: str | None = None) -> None:
        from ale_py import Action, AtariVectorEnv  # the `atari` extra

        self._games = AtariVectorEnv(
            num_envs=n_envs, stack_num=1, reward_clipping=False, autoreset_mode="SameStep", **game_kwargs
        )
        self._has_fire = Action.FIRE in self._games.ale.get_action_set()
        self._start_time = time.time()
        header: dict[str, Any] = {"t_start": self._start_time}
        self._writer = ResultsWriter(str(Path(monitor_directory, "0")), header) if monitor_directory else None
        super().__init__(n_envs, gym.spaces.Box(0, 255, (84, 84, 1), np.uint8), self._games.single_action_space)
        metadata: dict[str, Any] = self.metadata
        metadata["signature"] = {"frameskip": 1}  # of the emulator, beneath the wrapper's 4

    def reset(self) -> np.ndarray:
        seeds = np.array([-1 if seed is None else seed % 2**31 for seed in self._seeds])
        frames, info = self._games.reset(seed=seeds)
        self._reset_seeds()
        self.reset_infos = [{} for _ in range(self.num_envs)]
        self._lives, self._must_fire = info["lives"], np.zeros(self.num_envs, bool)
        self._scores, self._lengths = np.zeros(self.num_envs), np.zeros(self.num_envs, int)
        return frames[:, 0, :, :, None]

    def step_async(self, actions: np.ndarray) -> None:
        self._games.send(np.where(self._must_fire, FIRE, actions).astype(np.int64))

    def step_wait(self) -> VecEnvStepReturn:
        frames, rewards, terminated, truncated, info = self._games.recv()
        frames, is_game_over = frames[:, 0, :, :, None], terminated | truncated
        has_lost_life = ~is_game_over & (info["lives"] < self._lives) & (info["lives"] > 0)
        self._scores += rewards
        self._lengths += 4  # `Monitor` is beneath the frame skip
        self.buf_infos: list[dict[str, Any]] = [{DISCARD: True} if flag else {} for flag in self._must_fire]
        for index in np.flatnonzero(has_lost_life).tolist():
            self.buf_infos[index]["terminal_observation"] = frames[index]
        for index in np.flatnonzero(is_game_over).tolist():
            self.buf_infos[index] |= {
                "terminal_observation": info["final_obs"][index, 0, :, :, None],
                TIMEOUT: not terminated[index],
                "episode": self._finish_game(index),
            }
        self._lives, self._must_fire = info["lives"], has_lost_life & self._has_fire
        return frames, np.sign(rewards).astype(np.float32), is_game_over | has_lost_life, list(self.buf_infos)

    def close(self) -> None:
        if self._writer is not None:
            self._writer.close()

    def get_attr(self, attr_name: str, indices: VecEnvIndices = None) -> list[Any]:
        """The games have no Python object, so this reads the vector env's own attribute."""
        return [getattr(self, attr_name) for _ in self._get_indices(indices)]

    def set_attr(self, attr_name: str, value: Any, indices: VecEnvIndices = None) -> None:
        raise AttributeError(f"AtariVecEnv has no single envs, so it cannot set {attr_name!r}")

    def env_method(self, method_name: str, *args: Any, indices: VecEnvIndices = None, **kwargs: Any) -> list[Any]:
        raise AttributeError(f"AtariVecEnv has no single envs, so it cannot call {method_name!r}")

    def env_is_wrapped(self, wrapper_class: type[gym.Wrapper], indices: VecEnvIndices = None) -> list[bool]:
        return [False for _ in self._get_indices(indices)]

    def _finish_game(self, index: int) -> dict[str, float]:
        episode = {"r": float(self._scores[index]), "l": int(self._lengths[index]), "t": time.time() - self._start_time}
        self._scores[index] = self._lengths[index] = 0
        if self._writer is not None:
            self._writer.write_row(episode)
        return episode
