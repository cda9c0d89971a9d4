"""A settings file with classes, functions and instances as values."""

from pathlib import Path

import gymnasium as gym
from stable_baselines3.common.callbacks import BaseCallback
from torch import nn

from sb3_dueling_per.policies import MlpPolicy


class ScaleReward(gym.wrappers.TransformReward):
    def __init__(self, env, factor):
        super().__init__(env, lambda reward: factor * reward)


class MarkerCallback(BaseCallback):
    def _on_step(self):
        Path("callback_marker").touch()
        return True


hyperparams = {
    "default": {
        "policy": MlpPolicy,
        "n_timesteps": 200,
        "learning_rate": lambda progress_remaining: 1e-3 * progress_remaining,
        "train_freq": (8, "step"),
        "policy_kwargs": {"activation_fn": nn.Tanh},
        "env_kwargs": {"max_episode_steps": 5},
        "env_wrapper": [
            {ScaleReward: {"factor": 2}},
            lambda env: ScaleReward(env, 3),
            {"gymnasium.wrappers.ReshapeObservation": {"shape": (2, 2)}},
        ],
        "callback": MarkerCallback(),
    }
}
