"""Reward shaping from the game's counters."""

from dataclasses import dataclass
from typing import NamedTuple


class Status(NamedTuple):
    """The game's counters after a step."""

    score: float
    kills: float
    health: float
    armor: float
    ammo: float
    dead: bool
    tics: int
    position: tuple[float, float, float] = (0.0, 0.0, 0.0)
    exit: bool = False  # the map has ended with the player alive
    damage: float = 0.0  # the points of damage that the player has dealt


@dataclass(frozen=True)
class Shaping:
    """A step's reward is its score plus each event times its weight, all divided by `scale`."""

    scale: float = 1.0
    kill: float = 0.0
    health_lost: float = 0.0
    health_gained: float = 0.0
    ammo_spent: float = 0.0
    death: float = 0.0
    tic: float = 0.0
    damage: float = 0.0

    def __call__(self, before: Status, after: Status) -> float:
        health = max(after.health, 0.0) - before.health
        return (
            (after.score - before.score)
            + self.kill * (after.kills - before.kills)
            + (self.health_gained * health if health > 0 else self.health_lost * -health)
            + self.ammo_spent * max(before.ammo - after.ammo, 0.0)
            + self.damage * (after.damage - before.damage)
            + self.death * after.dead
            + self.tic * (after.tics - before.tics)
        ) / self.scale
