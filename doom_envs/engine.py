"""One ViZDoom game, configured so that a seed determines the episode."""

import os
from collections.abc import Iterable

import vizdoom
from vizdoom import GameState, GameVariable

from doom_envs.config import GameConfig
from doom_envs.process import EngineProcess
from doom_envs.rewards import Status

_ENGINE_EXCEPTIONS = (
    vizdoom.ViZDoomUnexpectedExitException,
    vizdoom.ViZDoomErrorException,
    vizdoom.ViZDoomIsNotRunningException,
    vizdoom.MessageQueueException,
    vizdoom.SharedMemoryException,
)
_STATUS_VARIABLES = [
    GameVariable.KILLCOUNT,
    GameVariable.HEALTH,
    GameVariable.ARMOR,
    GameVariable.SELECTED_WEAPON_AMMO,
    GameVariable.POSITION_X,
    GameVariable.POSITION_Y,
    GameVariable.POSITION_Z,
    GameVariable.DAMAGECOUNT,
]


class EngineError(RuntimeError):
    """The engine's process died, hung or did not start."""


class Engine:
    """Runs the episodes of a config. The process starts on first use, and again after a failure.

    :param config: The scenario's settings.
    :param buttons: The names of the buttons that `advance` takes values for.
    :param settings: ViZDoom config values that replace `config.OVERRIDES`.
    """

    def __init__(self, config: GameConfig, buttons: list[str], **settings: object) -> None:
        if not hasattr(os, "register_at_fork"):
            raise NotImplementedError(
                "The Doom environments need a POSIX system, since they supervise ViZDoom's process with /bin/sh and "
                "signals. On Windows, run them in WSL."
            )
        self.config = config
        self.process: EngineProcess | None = None
        self.skill = config.skill  # of the running process
        self._settings = settings | {"available_buttons": buttons, "available_game_variables": _STATUS_VARIABLES}
        self._tics = 0
        self._start_game_tic: int | None = None

    def start_process(self, skill: int) -> EngineProcess:
        """Start the process, unless it is running."""
        if self.process is None or self.process.inherited:
            game = self.config.create_game()
            game.set_config(self._settings | {"doom_skill": skill})
            self.skill = skill
            try:
                self.process = EngineProcess(game)
            except _ENGINE_EXCEPTIONS as error:
                raise self._handle_failure(error) from error
        return self.process

    def start_episode(self, seed: int, skill: int) -> tuple[GameState, Status]:
        process = self.start_process(skill)
        try:
            with process:
                if skill != self.skill:  # on a running game, ViZDoom's set_doom_skill always selects skill 1
                    process.game.send_game_command(f"skill {skill - 1}")
                    self.skill = skill
                process.game.set_seed(seed)
                process.game.new_episode()
        except _ENGINE_EXCEPTIONS as error:
            raise self._handle_failure(error) from error
        self._tics, self._start_game_tic = 0, process.shared_memory.read_game_tic()
        state, status = self._read_state(process)
        if state is None:
            raise ValueError(f"The episodes of {self.config.path} end before their first frame")
        return state, status

    def advance(self, button_states: list[float], tics: int) -> tuple[GameState | None, Status]:
        """Hold the buttons for `tics`, or until the time limit. The state is None once the episode has terminated."""
        if (process := self.process) is None or process.inherited:
            raise EngineError("the engine belongs to another process")
        if time_limit := self.config.time_limit:
            tics = min(tics, time_limit - self._tics)
        try:
            with process:
                process.game.make_action(button_states, tics)
        except _ENGINE_EXCEPTIONS as error:
            raise self._handle_failure(error) from error
        self._tics += tics
        return self._read_state(process)

    def read_variables(self, variables: Iterable[GameVariable]) -> list[float]:
        """The values after the latest tic, also if it ended the episode."""
        assert self.process is not None
        return list(map(self.process.game.get_game_variable, variables))

    def close(self) -> None:
        if self.process is not None:
            self.process.close()
            self.process = None

    def _read_state(self, process: EngineProcess) -> tuple[GameState | None, Status]:
        game = process.game
        if state := game.get_state():
            variables, is_dead, has_exited = state.game_variables.tolist(), False, False  # type: ignore[union-attr]
        else:
            # The last step may have ended early. `get_episode_time` cannot tell, since the map's exit resets it to 0.
            if self._start_game_tic is not None and (game_tic := process.shared_memory.read_game_tic()) is not None:
                self._tics = game_tic - self._start_game_tic
            variables, is_dead = self.read_variables(_STATUS_VARIABLES), game.is_player_dead()
            has_exited = not is_dead
        kills, health, armor, ammo, x, y, z, damage = variables
        score = game.get_total_reward()
        return state, Status(score, kills, health, armor, ammo, is_dead, self._tics, (x, y, z), has_exited, damage)

    def _handle_failure(self, error: Exception) -> EngineError:
        self.close()
        return EngineError(f"{type(error).__name__} on map {self.config.map_name!r}: {error}")
