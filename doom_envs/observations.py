"""Builds observations from the engine's state."""

from typing import Any

import numpy as np
from gymnasium import spaces
from vizdoom import GameState, GameVariable

from doom_envs.engine import Engine
from doom_envs.preprocessing import FrameStack
from doom_envs.wad import read_palette

LUMA = (0.21, 0.72, 0.07)  # the weights of ViZDoom's GRAY8

type Observation = np.ndarray | dict[str, np.ndarray]


class ObservationBuilder:
    """The stack of screen frames, or a dict of it and the other requested parts. See `DoomEnv` for the parameters."""

    def __init__(
        self,
        engine: Engine,
        *,
        crop: tuple[int, int],
        frame_stack: int,
        frame_size: tuple[int, int],
        screen: str,
        depth: bool,
        labels: bool,
        game_variables: list[str],
    ) -> None:
        self._engine = engine
        palette = read_palette(engine.config.wads)
        palettes = palette.T if screen == "rgb" else (palette @ LUMA).astype(np.uint8)[None]
        identity = np.arange(256, dtype=np.uint8)[None]
        self._stacks = {"screen": FrameStack(palettes, crop, frame_stack, frame_size)}
        if depth:
            self._stacks["depth"] = FrameStack(identity, crop, frame_stack, frame_size)
        if labels:  # the mean of two labels is not a label
            self._stacks["labels"] = FrameStack(identity, crop, frame_stack, frame_size, average=False)
        subspaces: dict[str, Any] = {
            key: spaces.Box(0, 255, stack.shape, np.uint8) for key, stack in self._stacks.items()
        }
        self._variables = [GameVariable.__members__[name] for name in game_variables]
        self._values: list[float] = []
        if game_variables:
            limit = np.finfo(np.float32).max
            subspaces["game_variables"] = spaces.Box(-limit, limit, (len(game_variables),), np.float32)
        self._is_dict = len(subspaces) > 1
        self.space: spaces.Space = spaces.Dict(subspaces) if self._is_dict else subspaces["screen"]

    def reset(self, state: GameState) -> Observation:
        """The first observation of an episode."""
        frames = {key: stack.reset(getattr(state, f"{key}_buffer")) for key, stack in self._stacks.items()}
        return self._add_variables(frames) if self._is_dict else frames["screen"]

    def push_state(self, state: GameState | None) -> Observation:
        """The next observation. The engine renders nothing once an episode has terminated, so frames repeat then."""
        if not self._is_dict:
            return self._stacks["screen"].push_frame(state.screen_buffer if state else None)
        return self._add_variables(
            {key: stack.push_frame(getattr(state, f"{key}_buffer", None)) for key, stack in self._stacks.items()}
        )

    def _add_variables(self, observation: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        if self._variables:
            if self._engine.process is not None:  # after an engine failure, the values repeat
                self._values = self._engine.read_variables(self._variables)
            observation["game_variables"] = np.array(self._values, np.float32)
        return observation
