"""Registers scenarios with Gymnasium."""

from pathlib import Path
from typing import Any, get_args

import gymnasium as gym

from doom_envs.checks import check_crop
from doom_envs.rewards import Shaping
from doom_envs.scenarios import SCENARIOS, SCREEN_HEIGHT, Measure, Scenario

ENTRY_POINT = "doom_envs.env:DoomEnv"
SPEC_KWARGS: dict[str, Any] = {
    "entry_point": ENTRY_POINT,
    "vector_entry_point": "doom_envs.vector_env:DoomVectorEnv",
    # The env checks the order of calls itself, so Gymnasium's wrappers would only cost time.
    "order_enforce": False,
    "disable_env_checker": True,
}


def register_builtins() -> None:
    for env_id, scenario in SCENARIOS.items():
        _register(env_id, scenario)


def register_scenario(
    env_id: str,
    config: str | Path,
    *,
    success: tuple[Measure, float] = ("score", 1),
    crop: tuple[int, int] = (0, SCREEN_HEIGHT),
    shaping: Shaping | None = None,
) -> None:
    """Register a ViZDoom `.cfg` with Gymnasium.

    :param env_id: The new id, such as `"MyMap-v0"`.
    :param config: The path of the `.cfg`, which names its `.wad`.
    :param success: An episode succeeds if it ends with this measure at this value or above.
    :param crop: The first row of the 160x120 screen that is kept, and the row after the last.
    :param shaping: The weights of `reward="shaped"`. By default the reward is the scenario's own.
    """
    path = Path(config).absolute()
    if not path.is_file():
        raise FileNotFoundError(f"There is no scenario file at {path}")
    if success[0] not in (measures := get_args(Measure.__value__)):
        raise ValueError(f"success must name one of {measures}, not {success[0]!r}")
    _register(env_id, Scenario(str(path), (success[0], float(success[1])), check_crop(crop), shaping or Shaping()))


def is_doom(env_id: str) -> bool:
    """Whether the id was registered by this package."""
    spec = gym.registry.get(env_id.rpartition(":")[2])
    return spec is not None and spec.entry_point == ENTRY_POINT


def _register(env_id: str, scenario: Scenario) -> None:
    gym.register(env_id, kwargs={"scenario": scenario.to_dict()}, **SPEC_KWARGS)
