"""Dueling double DQN with prioritized replay, for Stable-Baselines3.

Importing the package registers the Doom environments. The names below load torch only when they are first used.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

import doom_envs  # noqa: F401

if TYPE_CHECKING:
    from sb3_dueling_per.dqn import DuelingDoubleDQN
    from sb3_dueling_per.losses import LossOutput
    from sb3_dueling_per.networks import CompactCNN
    from sb3_dueling_per.pretrained import load_agent
    from sb3_dueling_per.qrdqn import DuelingDoubleQRDQN
    from sb3_dueling_per.replay import PrioritizedReplayBuffer

__all__ = [
    "CompactCNN",
    "DuelingDoubleDQN",
    "DuelingDoubleQRDQN",
    "LossOutput",
    "PrioritizedReplayBuffer",
    "load_agent",
]

_MODULES = dict(zip(__all__, ("networks", "dqn", "qrdqn", "losses", "replay", "pretrained"), strict=True))


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
