"""The Gymnasium environment."""

import logging
import math
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import fields, replace
from numbers import Real
from typing import TYPE_CHECKING, Any

import gymnasium as gym
import numpy as np
from gymnasium.error import ResetNeeded
from gymnasium.utils import EzPickle
from vizdoom import GameVariable

from doom_envs.actions import ActionSet
from doom_envs.checks import check_choice, check_crop, check_integer, check_names
from doom_envs.config import GameConfig
from doom_envs.engine import Engine, EngineError
from doom_envs.observations import Observation, ObservationBuilder
from doom_envs.renderer import ReplayRenderer
from doom_envs.rewards import Shaping, Status
from doom_envs.scenarios import SCREEN_HEIGHT, SCREEN_WIDTH, Scenario

if TYPE_CHECKING:
    from doom_envs.window import Window

TICS_PER_SECOND = 35
MAX_FAILURES = 3  # consecutive engine failures that are recovered from
KEYWORDS = (
    "skill",
    "map",
    "reward",
    "actions",
    "buttons",
    "frame_skip",
    "frame_stack",
    "frame_size",
    "crop",
    "screen",
    "hud",
    "depth",
    "labels",
    "game_variables",
    "render_mode",
)

logger = logging.getLogger("doom_envs")


class DoomEnv(gym.Env[Observation, Any], EzPickle):
    """A ViZDoom scenario observed as a stack of frames.

    An observation is `uint8` of shape `(frame_stack * channels, height, width)`, oldest frame first. With `depth`,
    `labels` or `game_variables` it is a dict, which has that array under `"screen"`.

    :param scenario: The result of `Scenario.to_dict`, given by the registry.
    :param skill: 1 to 5; by default the config's.
    :param map: The name of a map in the scenario's WAD files; by default the config's.
    :param reward: `"shaped"` (scaled, with the scenario's bonuses), `"scenario"` (the map's own, unchanged), or a dict
        of `Shaping` fields that replace the scenario's.
    :param actions: `"combined"` (one `Discrete` action for each combination of buttons), `"single"` (one for each
        button), `"multi_discrete"` (one dimension for each group of buttons), or a list of actions such as
        `"MOVE_FORWARD+ATTACK"`. The default is `"combined"`, or `"multi_discrete"` above 4,096 combinations.
    :param buttons: The names of the config's buttons to use; by default all.
    :param frame_skip: The number of tics for which an action is held.
    :param frame_stack: The number of frames in an observation; by default the scenario's.
    :param frame_size: The height and width of a frame.
    :param crop: The first row of the 160x120 screen that is kept, and the row after the last; by default the
        scenario's.
    :param screen: `"gray"` (one channel) or `"rgb"` (three).
    :param hud: Draw the status bar, which shows health and ammunition, in rows 101 to 119; by default as in the
        config. `crop` must include those rows.
    :param depth: Add the depth buffer, of shape `(frame_stack, height, width)`.
    :param labels: Add the labels buffer, of shape `(frame_stack, height, width)`.
    :param game_variables: Names of ViZDoom game variables to add, as a `float32` vector.
    :param render_mode: `"rgb_array"` or `"human"`.
    """

    metadata = {"render_modes": ["rgb_array", "human"], "render_fps": TICS_PER_SECOND / 4}  # noqa: RUF012

    def __init__(
        self,
        scenario: dict[str, Any],
        *,
        skill: int | None = None,
        map: str | None = None,
        reward: str | Mapping[str, float] = "shaped",
        actions: str | Sequence[str] | None = None,
        buttons: Sequence[str] | None = None,
        frame_skip: int = 4,
        frame_stack: int | None = None,
        frame_size: tuple[int, int] = (36, 80),
        crop: tuple[int, int] | None = None,
        screen: str = "gray",
        hud: bool | None = None,
        depth: bool = False,
        labels: bool = False,
        game_variables: Sequence[str] | None = None,
        render_mode: str | None = None,
        **unknown: object,
    ) -> None:
        EzPickle.__init__(self, scenario, **{name: value for name, value in locals().items() if name in KEYWORDS})
        _reject_unknown("keyword", unknown, KEYWORDS, TypeError)
        self.scenario, self.render_mode = Scenario.from_dict(scenario), render_mode
        self._shaping = _select_shaping(self.scenario.shaping, reward)
        check_choice("render_mode", render_mode, (None, *self.metadata["render_modes"]))
        self.frame_skip = check_integer("frame_skip", frame_skip, 1, TICS_PER_SECOND)
        if np.shape(frame_size) != (2,):
            raise ValueError(f"frame_size must be (height, width), not {frame_size!r}")
        frame_stack = self.scenario.frame_stack if frame_stack is None else frame_stack
        game_variables = () if game_variables is None else game_variables
        observation_kwargs: dict[str, Any] = {
            "crop": list(check_crop(self.scenario.crop if crop is None else crop)),
            "frame_stack": check_integer("frame_stack", frame_stack, 1, 32),
            "frame_size": [
                check_integer("The height in frame_size", frame_size[0], 36, SCREEN_HEIGHT),
                check_integer("The width in frame_size", frame_size[1], 36, SCREEN_WIDTH),
            ],
            "screen": check_choice("screen", screen, ("gray", "rgb")),
            "depth": check_choice("depth", depth, (False, True)),
            "labels": check_choice("labels", labels, (False, True)),
            "game_variables": check_names("game_variables", game_variables, GameVariable.__members__),
        }

        config = _load_config(self.scenario, map)
        buttons = _select_buttons(config, buttons)
        self.skill = config.skill if skill is None else skill
        hud = check_choice("hud", config.has_hud if hud is None else hud, (False, True))
        self.engine = Engine(
            config, buttons, render_hud=hud, depth_buffer_enabled=bool(depth), labels_buffer_enabled=bool(labels)
        )
        self.renderer = ReplayRenderer(config, buttons, self.frame_skip) if render_mode else None
        self._actions = ActionSet(buttons, actions)
        self._observations = ObservationBuilder(self.engine, **observation_kwargs)
        self._window: Window | None = None
        self._status: Status | None = None  # None before the first reset
        self._is_episode_running = False
        self._failure_count = 0  # since the last completed episode
        self.observation_space, self.action_space = self._observations.space, self._actions.space
        action_kwargs = {"actions": self._actions.kind, "buttons": list(buttons), "frame_skip": self.frame_skip}
        self.metadata = self.metadata | {
            "render_fps": TICS_PER_SECOND / self.frame_skip,
            "action_factors": self._actions.factors,
            "signature": action_kwargs | observation_kwargs | {"hud": hud},
        }

    @property
    def skill(self) -> int:
        """The skill level, 1 to 5. An assignment takes effect at the next `reset`."""
        return self._skill

    @skill.setter
    def skill(self, skill: int) -> None:
        self._skill = check_integer("skill", skill, 1, 5)

    def get_action_meanings(self) -> list[Any]:
        """Each action's buttons, such as `"MOVE_FORWARD+ATTACK"`; for `"multi_discrete"`, a list per dimension."""
        return self._actions.get_meanings()

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Observation, dict[str, Any]]:
        """Start an episode. `options={"skill": n}` sets the skill of this episode and the later ones."""
        if options:
            _reject_unknown("option", options, ("skill",), ValueError)
            self.skill = options["skill"]
        super().reset(seed=seed)
        game_seed, skill = int(self.np_random.integers(2**31)), self.skill
        while True:
            try:
                state, self._status = self.engine.start_episode(game_seed, skill)
                break
            except EngineError as error:
                self._handle_engine_failure(error)
        self._is_episode_running = True
        if self.renderer:
            self.renderer.start_episode(game_seed, skill)
        if self.render_mode == "human":
            self.render()
        return self._observations.reset(state), self._build_info(self._status)

    def step(self, action: Any) -> tuple[Observation, float, bool, bool, dict[str, Any]]:
        if not self._is_episode_running or (previous_status := self._status) is None:
            raise ResetNeeded("No episode is running: call reset() before the first step and after an episode ends")
        button_states = self._actions.get_button_states(action)
        try:
            state, status = self.engine.advance(button_states, self.frame_skip)
        except EngineError as error:
            self._handle_engine_failure(error)
            info = self._build_info(previous_status) | {"is_success": False, "discard_transition": True}
            return self._observations.push_state(None), 0.0, False, True, info
        self._status = status
        terminated = state is None
        truncated = not terminated and status.tics == self.engine.config.time_limit
        if terminated or truncated:
            self._is_episode_running, self._failure_count = False, 0
        if self.renderer:
            self.renderer.record_action(button_states)
            if self.render_mode == "human":
                self.render()
        reward = self._shaping(previous_status, status)
        return self._observations.push_state(state), reward, terminated, truncated, self._build_info(status)

    def render(self) -> np.ndarray | None:
        if self.render_mode is None:
            gym.logger.warn("render() needs a render_mode: pass render_mode='rgb_array' or 'human' to gym.make")
            return None
        frames = self.render_tics()
        if self.render_mode == "rgb_array":
            return frames[-1]
        if self._window is None:
            from doom_envs.window import Window  # loads pygame

            self._window = Window(self.spec.id if self.spec else "Doom", TICS_PER_SECOND)
        for frame in frames:
            self._window.show(frame)
        return None

    def render_tics(self) -> list[np.ndarray]:
        """A `(480, 640, 3)` frame for each tic of the latest step, for video at 35 frames per second."""
        if self.renderer is None or self._status is None:
            raise ResetNeeded("Rendering needs a render_mode, and a call to reset() first")
        failure_count = 0
        while True:
            try:
                return self.renderer.render_frames()
            except EngineError as error:
                failure_count += 1
                _report_failure(error, failure_count)

    def close(self) -> None:
        self._is_episode_running, self._status, self._failure_count = False, None, 0
        for resource in (self.engine, self.renderer, self._window):
            if resource is not None:
                resource.close()

    def _build_info(self, status: Status) -> dict[str, Any]:
        measure, threshold = self.scenario.success
        return {
            "score": status.score,
            "kills": int(status.kills),
            "health": status.health,
            "armor": status.armor,
            "ammo": status.ammo,
            "position": status.position,
            "is_success": getattr(status, measure) >= threshold,  # on every step, since a wrapper may truncate any
        }

    def _handle_engine_failure(self, error: EngineError) -> None:
        self._is_episode_running = False
        self._failure_count += 1
        _report_failure(error, self._failure_count)


def _report_failure(error: EngineError, failure_count: int) -> None:
    if failure_count > MAX_FAILURES:
        raise EngineError(f"The Doom engine failed {failure_count} times in a row, last with {error}") from error
    logger.warning("The Doom engine died or hung (%s); starting a new one", error)


def _load_config(scenario: Scenario, map_name: str | None) -> GameConfig:
    if map_name is not None and not (isinstance(map_name, str) and map_name):
        raise ValueError(f"map must be a name such as 'MAP01' or 'E1M1', not {map_name!r}")
    if scenario.episodic_config and re.fullmatch(r"E\dM\d", map_name or "", re.IGNORECASE):
        return GameConfig(scenario.episodic_config, map_name)
    return GameConfig(scenario.config, map_name)


def _select_shaping(shaping: Shaping, reward: str | Mapping[str, float]) -> Shaping:
    if not isinstance(reward, Mapping):
        return shaping if check_choice("reward", reward, ("shaped", "scenario")) == "shaped" else Shaping()
    _reject_unknown("reward weight", reward, [field.name for field in fields(shaping)], ValueError)
    for name, weight in reward.items():
        if not (isinstance(weight, Real) and math.isfinite(weight)) or (name == "scale" and weight <= 0):
            raise ValueError(
                f"reward[{name!r}] must be a finite number{' above 0' * (name == 'scale')}, not {weight!r}"
            )
    return replace(shaping, **reward)


def _select_buttons(config: GameConfig, buttons: Sequence[str] | None) -> list[str]:
    """The selected buttons in the config's order, so that the order of `buttons` does not change the actions."""
    if buttons is None:
        return config.buttons
    if not check_names("buttons", buttons, config.buttons):
        raise ValueError(f"buttons must name at least one of {', '.join(config.buttons)}")
    return [button for button in config.buttons if button in buttons]


def _reject_unknown(kind: str, names: Collection[str], valid_names: Sequence[str], error_type: type[Exception]) -> None:
    if unknown := [repr(name) for name in names if name not in valid_names]:
        raise error_type(f"Unknown {kind} {', '.join(unknown)}; the {kind}s are {', '.join(valid_names)}")
