"""Renders an episode in color, for display."""

import numpy as np

from doom_envs.config import GameConfig
from doom_envs.engine import Engine


class ReplayRenderer:
    """A second engine that replays the episode's seed and actions at 640x480.

    The agent's engine is not used, so rendering cannot change an episode. The process starts at the first
    `render_frames` call.
    """

    def __init__(self, config: GameConfig, buttons: list[str], frame_skip: int) -> None:
        self.engine = Engine(config, buttons, screen_resolution="RES_640X480", screen_format="RGB24")
        self._frame_skip = frame_skip
        self._frame = np.empty(0, np.uint8)
        self.start_episode(0, config.skill)

    def start_episode(self, seed: int, skill: int) -> None:
        self._seed, self._skill = seed, skill
        self._actions: list[list[float]] = []
        self._replayed_count: int | None = None  # None until the engine has started this episode

    def record_action(self, button_states: list[float]) -> None:
        self._actions.append(button_states)

    def render_frames(self) -> list[np.ndarray]:
        """Replay the pending actions. Return a frame for each tic of the last one, or else the current frame.

        After an `EngineError`, the next call replays the episode from its start on a new engine.
        """
        start, self._replayed_count = self._replayed_count, None
        if start is None:
            self._frame = self.engine.start_episode(self._seed, self._skill)[0].screen_buffer
        actions = self._actions[start:]
        for button_states in actions[:-1]:
            self._advance_engine(button_states, self._frame_skip)
        if actions:
            frames = [self._advance_engine(actions[-1], 1).copy() for _ in range(self._frame_skip)]
        else:
            frames = [self._frame.copy()]
        self._replayed_count = len(self._actions)
        return frames

    def close(self) -> None:
        self.engine.close()

    def _advance_engine(self, button_states: list[float], tics: int) -> np.ndarray:
        state, _ = self.engine.advance(button_states, tics)
        if state is not None:
            self._frame = state.screen_buffer
        return self._frame
