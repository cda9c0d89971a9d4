from pathlib import Path

import gymnasium as gym
import pytest

import doom_envs


@pytest.fixture
def register_config(monkeypatch):
    """Registers a `.cfg`, given as a path or as text, in a copy of the registry, and returns its id."""
    monkeypatch.setattr(gym.envs.registration, "registry", dict(gym.registry))
    monkeypatch.setattr(gym, "registry", gym.envs.registration.registry)

    def register(config, **kwargs):
        env_id = f"Custom{len(gym.registry)}-v0"
        if isinstance(config, str):
            Path(f"{env_id}.cfg").write_text(config, encoding="utf-8")
            config = f"{env_id}.cfg"
        doom_envs.register_scenario(env_id, config, **kwargs)
        return env_id

    return register
