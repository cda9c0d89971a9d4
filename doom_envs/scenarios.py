"""The scenarios, as data. Each one's map, buttons, skill and time limit come from its ViZDoom `.cfg`."""

from dataclasses import asdict, dataclass, field
from typing import Any, Literal, Self

from doom_envs.rewards import Shaping

SCREEN_HEIGHT, SCREEN_WIDTH = 120, 160

type Measure = Literal["armor", "kills", "tics", "score", "exit"]


@dataclass(frozen=True)
class Scenario:
    """What an environment needs to know beyond the `.cfg`.

    :param config: A `.cfg` that ships with ViZDoom, or an absolute path.
    :param success: An episode succeeds if it ends with this measure at this value or above.
    :param crop: The first row of the 160x120 screen that is kept, and the row after the last.
    :param shaping: The weights of `reward="shaped"`.
    :param frame_stack: The default number of frames in an observation.
    :param episodic_config: Replaces `config` for maps with names such as `E1M1`, which are in another IWAD.
    """

    config: str
    success: tuple[Measure, float]
    crop: tuple[int, int] = (24, 96)
    shaping: Shaping = field(default_factory=Shaping)
    frame_stack: int = 2
    episodic_config: str | None = None

    def to_dict(self) -> dict[str, Any]:
        """The fields as JSON data, for an `EnvSpec`. A subclass of `Shaping` is code, so it stays an object."""
        shaping = asdict(self.shaping) if type(self.shaping) is Shaping else self.shaping
        return vars(self) | {"success": list(self.success), "crop": list(self.crop), "shaping": shaping}

    @classmethod
    def from_dict(cls, fields: dict[str, Any]) -> Self:
        shaping = Shaping(**fields["shaping"]) if isinstance(fields["shaping"], dict) else fields["shaping"]
        fields = fields | {"success": tuple(fields["success"]), "crop": tuple(fields["crop"]), "shaping": shaping}
        return cls(**fields)


SCENARIOS = {
    "DeadlyCorridor-v0": Scenario(
        "deadly_corridor.cfg", ("armor", 1), shaping=Shaping(scale=300, kill=400, health_lost=-2, tic=-5), frame_stack=1
    ),
    "DoomBasic-v0": Scenario("basic.cfg", ("kills", 1), shaping=Shaping(scale=100)),
    "DefendCenter-v0": Scenario(  # its 26 bullets limit the score, so a miss must cost
        "defend_the_center.cfg", ("kills", 15), crop=(42, 78), shaping=Shaping(scale=2, ammo_spent=-0.4)
    ),
    "DefendLine-v0": Scenario("defend_the_line.cfg", ("kills", 15), shaping=Shaping(scale=2, health_lost=-0.02)),
    "HealthGathering-v0": Scenario(
        "health_gathering.cfg", ("tics", 2100), crop=(48, 120), shaping=Shaping(scale=200, health_gained=4)
    ),
    "HealthGatheringSupreme-v0": Scenario(
        "health_gathering_supreme.cfg",
        ("tics", 2100),
        crop=(48, 120),
        shaping=Shaping(scale=200, health_gained=4, health_lost=-2),
    ),
    "MyWayHome-v0": Scenario("my_way_home.cfg", ("score", 0.5), crop=(6, 114)),
    "PredictPosition-v0": Scenario("predict_position.cfg", ("kills", 1), crop=(42, 78)),
    "TakeCover-v0": Scenario("take_cover.cfg", ("tics", 1000), shaping=Shaping(scale=100, health_lost=-1)),
    "DoomDeathmatch-v0": Scenario("deathmatch.cfg", ("kills", 10), shaping=Shaping(scale=5, health_lost=-0.02)),
    "Freedoom-v0": Scenario(
        "freedoom2.cfg", ("exit", 1), (0, SCREEN_HEIGHT), Shaping(kill=0.05), episodic_config="freedoom1.cfg"
    ),
}
