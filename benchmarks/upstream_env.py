"""Deadly Corridor through ViZDoom's own wrapper, under Gymnasium's grayscale, resize and frame stack wrappers."""

from operator import itemgetter

import gymnasium as gym
from gymnasium.wrappers import FrameStackObservation, GrayscaleObservation, ResizeObservation, TransformObservation
from vizdoom import GameVariable, gymnasium_wrapper  # noqa: F401


class _SuccessInfoWrapper(gym.Wrapper):
    """Adds `info["is_success"]`, which is true once the player has the armor at the end of the corridor."""

    def step(self, action: int) -> tuple:
        *transition, info = self.env.step(action)
        game = self.env.unwrapped.game  # type: ignore[attr-defined]
        return *transition, info | {"is_success": game.get_game_variable(GameVariable.ARMOR) > 0}


def make_upstream_env() -> gym.Env:
    env_id = next(name for name in gym.registry if name.startswith("VizdoomDeadlyCorridor-v"))
    env = _SuccessInfoWrapper(gym.make(env_id, frame_skip=4))
    env = TransformObservation(env, itemgetter("screen"), env.observation_space["screen"])  # type: ignore[index]
    return FrameStackObservation(ResizeObservation(GrayscaleObservation(env), (84, 84)), 4)
