"""Envs with one valid choice per dimension and step, which raise on any other action. Each episode returns 3."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces


class MaskInfoEnv(gym.Env):
    observation_space = spaces.Box(0, 1, (1,))

    def __init__(self, is_multi_discrete):
        self.action_space = spaces.MultiDiscrete([3, 4]) if is_multi_discrete else spaces.Discrete(5)
        self.choice_counts = [3, 4] if is_multi_discrete else [5]

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.step_count = 0
        return np.zeros(1, np.float32), self.sample_info()

    def step(self, action):
        if (action != self.valid_action).any():
            raise RuntimeError(f"Action {action} is masked")
        self.step_count += 1
        return np.zeros(1, np.float32), 1.0, self.step_count == 3, False, self.sample_info()

    def sample_info(self):
        self.valid_action = self.np_random.integers(self.choice_counts)
        pairs = zip(self.choice_counts, self.valid_action, strict=True)
        self.mask = np.concatenate([np.arange(count) == choice for count, choice in pairs])
        return {"action_mask": self.mask}


class MaskMethodEnv(MaskInfoEnv):
    def sample_info(self):
        super().sample_info()
        return {}

    def action_masks(self):
        return self.mask


for name, env_class in (("MaskInfo", MaskInfoEnv), ("MaskMethod", MaskMethodEnv)):
    for prefix in ("", "MultiDiscrete"):
        gym.register(f"{prefix}{name}-v0", env_class, kwargs={"is_multi_discrete": bool(prefix)})
