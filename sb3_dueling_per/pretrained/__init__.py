"""The pretrained Deadly Corridor agent."""

from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import torch as th
from stable_baselines3.common.type_aliases import GymEnv

from sb3_dueling_per.algorithm import DuelingDoubleBase
from sb3_dueling_per.config import DEFAULT_ENV, settings
from sb3_dueling_per.dqn import DuelingDoubleDQN
from sb3_dueling_per.files import atomic_write

PRETRAINED_WEIGHTS_PATH = Path(__file__).with_name("deadly_corridor.npz")
# Trained weights need no initial random exploration, and the preset's learning rate would degrade them.
_FINE_TUNING_SETTINGS = {"learning_rate": "lin_1e-4", "exploration_initial_eps": 0.0, "exploration_temperature": 0.02}
_REQUIREMENT = f"The pretrained agent requires {DEFAULT_ENV}'s default frames, actions and network"


def load_agent(env: GymEnv | str = DEFAULT_ENV, **kwargs: Any) -> DuelingDoubleDQN:
    """Return the pretrained Deadly Corridor agent as a model configured for fine-tuning. Nothing is unpickled.

    :param env: Deadly Corridor at any skill, with its default observations and actions.
    :param kwargs: Arguments of `DuelingDoubleDQN` that override the preset's.
    """
    preset = settings.read_settings(DEFAULT_ENV, "dueling_dqn", overrides=_FINE_TUNING_SETTINGS)
    model = DuelingDoubleDQN(env=env, **settings.build_model_kwargs(preset) | kwargs)
    with gym.make(DEFAULT_ENV) as default_env:
        for name, expected in default_env.metadata["signature"].items():
            if (actual := model.env_signature.get(name, expected)) != expected:
                raise ValueError(f"{_REQUIREMENT}: {name} must be {expected!r}, not {actual!r}")
    with np.load(PRETRAINED_WEIGHTS_PATH, allow_pickle=False) as arrays:
        weights = {name: th.from_numpy(array) for name, array in arrays.items()}
    try:
        model.q_net.load_state_dict(weights)
    except RuntimeError as error:
        raise ValueError(_REQUIREMENT) from error
    model.q_net_target.load_state_dict(weights)
    return model


def save_weights(model: DuelingDoubleBase, path: Path) -> None:
    """Write the `state_dict` of the online network to `path` as an `.npz` archive, the format of `load_agent`."""
    network = getattr(model, "quantile_net", None) or model.q_net
    arrays: dict[str, Any] = {name: tensor.numpy(force=True) for name, tensor in network.state_dict().items()}
    with atomic_write(path) as file:
        np.savez_compressed(file, **arrays)
