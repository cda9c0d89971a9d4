"""Reads and validates a ViZDoom `.cfg`."""

import re
from pathlib import Path

import vizdoom

from doom_envs.wad import list_maps

# These replace the config's values, which are not even parsed. `Engine` changes some of them on request.
OVERRIDES: dict[str, object] = {
    "mode": "PLAYER",
    "screen_resolution": "RES_160X120",
    "screen_format": "DOOM_256_COLORS8",
    "available_game_variables": [],
    "window_visible": False,
    "render_decals": False,
    "render_particles": False,
    "sound_enabled": False,
    "audio_buffer_enabled": False,
    "automap_buffer_enabled": False,
    "depth_buffer_enabled": False,
    "labels_buffer_enabled": False,
    "notifications_buffer_enabled": False,
    "objects_info_enabled": False,
    "sectors_info_enabled": False,
}
# ViZDoom accepts each key without its underscores. The other keys here have no effect under `OVERRIDES`.
_IGNORED_KEYS = {key.replace("_", "") for key in OVERRIDES} | {
    "audiobuffersize",
    "audiosamplingrate",
    "automapmode",
    "notificationsbuffersize",
    "seed",
    "vizdoompath",
}
_COMMENT = re.compile(r"^\s*#.*", re.MULTILINE)
_STATEMENT = re.compile(r"\S[^\n=]*=\s*\{[^}]*\}.*|\S.*")  # a list, which may span lines, or else one line


class GameConfig:
    """The settings of a `.cfg`, with its WAD files and its map resolved.

    :param path: A `.cfg` that ships with ViZDoom, or an absolute path.
    :param map_name: Replaces the config's `doom_map`.
    """

    def __init__(self, path: str, map_name: str | None = None) -> None:
        self.path = Path(vizdoom.scenarios_path, path)
        text = _COMMENT.sub("", self.path.read_text(encoding="utf-8-sig", errors="replace"))
        self._statements = [line for line in _STATEMENT.findall(text) if _parse_key(line) not in _IGNORED_KEYS]
        game = self._apply_statements()
        self.skill = game.get_doom_skill()
        self.buttons = [button.name for button in game.get_available_buttons()]
        hud_values = [line.partition("=")[2] for line in self._statements if _parse_key(line) == "renderhud"]
        self.has_hud = bool(hud_values) and hud_values[-1].strip().lower() in ("true", "1")  # ViZDoom has no getter
        self.time_limit = game.get_episode_timeout()  # in tics; 0 means no limit
        # Without an explicit IWAD, ViZDoom would prefer a doom2.wad in the working directory.
        iwad = game.get_doom_game_path() or Path(vizdoom.root_path, "freedoom2.wad")
        self.wads: tuple[Path, ...] = (self._find_wad(iwad, Path(vizdoom.root_path, Path(iwad).name)),)
        if scenario_wad := game.get_doom_scenario_path():
            self.wads += (self._find_wad(scenario_wad),)
        self.map_name = self._select_map(game.get_doom_map() if map_name is None else map_name, game.get_game_args())

    def create_game(self) -> vizdoom.DoomGame:
        """A configured game that has not been started."""
        game = self._apply_statements()
        game.set_config(OVERRIDES)
        game.set_doom_game_path(str(self.wads[0]))
        if len(self.wads) > 1:
            game.set_doom_scenario_path(str(self.wads[1]))
        if ini_path := game.get_doom_config_path():
            game.set_doom_config_path(str(self.path.parent / ini_path))
        game.set_doom_map(self.map_name)
        game.set_episode_timeout(0)  # `Engine` counts the tics, since ViZDoom renders no frame at its own limit
        game.add_game_args("+movebob 0")  # weapon bobbing would carry state between episodes
        return game

    def _apply_statements(self) -> vizdoom.DoomGame:
        game = vizdoom.DoomGame()
        game.set_doom_map("")  # distinguishes an absent doom_map from ViZDoom's default
        for statement in self._statements:
            if not game.set_config(statement):
                raise ValueError(f"ViZDoom cannot parse {' '.join(statement.split())!r} in {self.path}")
        return game

    def _find_wad(self, name: str | Path, *alternatives: Path) -> Path:
        """As in ViZDoom, `name` is relative to the config, and its extension is optional."""
        for path in (self.path.parent / name, *alternatives):
            for candidate in (path, Path(f"{path}.wad")):
                if candidate.is_file():
                    return candidate
        raise FileNotFoundError(f"{self.path} needs {self.path.parent / name}, which does not exist")

    def _select_map(self, name: str, game_args: str) -> str:
        """ViZDoom retries a missing map indefinitely, so the name is checked here."""
        if "-file" in game_args.split():  # loads archives that only the engine can list
            return name or "MAP01"
        maps = list_maps(self.wads)
        if not name:
            name = "MAP01" if "MAP01" in maps or not maps else maps[0]
        if name.upper() not in maps:
            wad_names = " or ".join(wad.name for wad in self.wads)
            raise ValueError(f"There is no map {name!r} in {wad_names}; the maps are {', '.join(maps)}")
        return name.upper()


def _parse_key(statement: str) -> str:
    return re.split(r"\+?=", statement)[0].strip().lower().replace("_", "")
