"""Small environments for the command line's tests. Their ids have the form `tests.cli.envs:Sign-v0`."""

from typing import ClassVar

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.vec_env import VecEnvWrapper

SIGN, ENDLESS, CHOICE = (f"{__name__}:{name}-v0" for name in ("Sign", "Endless", "Choice"))


class SignEnv(gym.Env):
    """The reward is 1 if the action equals the sign of `observation[0]`. `reset` seeds NumPy's global generator.

    `faults` maps a step count, over all instances, to a function that is called with that step's observation.
    """

    observation_space = spaces.Box(-np.inf, np.inf, (2,), np.float32)
    action_space = spaces.Discrete(2)
    faults: ClassVar = {}
    seeds: ClassVar = []
    total_steps = 0

    def __init__(self, episode_length=10, reward_scale=1):
        self.episode_length, self.reward_scale = episode_length, reward_scale

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        if seed is not None:
            np.random.seed(seed)
            self.seeds.append(seed)
        self.step_count = 0
        return self._sample_observation(), {}

    def step(self, action):
        reward = self.reward_scale * float(action == (self.state[0] > 0))
        self.step_count += 1
        SignEnv.total_steps += 1
        observation = self._sample_observation()
        if fault := self.faults.get(self.total_steps):
            fault(observation)
        return observation, reward, self.step_count == self.episode_length, False, {"step_count": self.step_count}

    def _sample_observation(self):
        self.state = self.np_random.uniform(-1, 3, 2).astype(np.float32)
        return self.state.copy()


class ChoiceEnv(gym.Env):
    """Renders, has `Dict` observations with an image, and raises on an invalid action. Episodes last 3 steps."""

    metadata: ClassVar = {"render_modes": ["rgb_array"], "render_fps": 2}
    observation_space = spaces.Dict(image=spaces.Box(0, 255, (36, 36, 3), np.uint8), vector=spaces.Box(0, 1, (2,)))

    def __init__(self, actions="offset", masked=False, render_mode=None):
        self.action_space, self.choice_counts = {
            "offset": (spaces.Discrete(4, start=-2), [4]),
            "joint": (spaces.MultiDiscrete([2, 3], start=[1, -1]), [2, 3]),
            "branched": (spaces.MultiDiscrete([7, 7, 7]), [7, 7, 7]),
            "binary": (spaces.MultiBinary(3), [2, 2, 2]),
        }[actions]
        self.masked, self.render_mode = masked, render_mode

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation_space.seed(seed)
        self.step_count = 0
        return self._sample_state()

    def step(self, action):
        assert self.action_space.contains(np.asarray(action, self.action_space.dtype)), action
        choices = np.ravel(action - getattr(self.action_space, "start", 0))
        assert not self.masked or np.array_equal(choices, self.valid_choices), "invalid action"
        self.step_count += 1
        observation, info = self._sample_state()
        return observation, 1.0, self.step_count == 3, False, info

    def render(self):
        return np.full((8, 8, 3), 200, np.uint8)

    def _sample_state(self):
        self.valid_choices = self.np_random.integers(self.choice_counts)
        parts = [
            np.arange(count) == choice for count, choice in zip(self.choice_counts, self.valid_choices, strict=True)
        ]
        return self.observation_space.sample(), {"action_mask": np.concatenate(parts)}


class StepLoggingCallback(BaseCallback):
    def __init__(self, key):
        super().__init__()
        self.key = key

    def _on_step(self):
        self.logger.record(self.key, self.num_timesteps)
        self.logger.record("custom/text", "a, b")
        return True


class VecFirstFeature(VecEnvWrapper):
    """Keeps only `observation[0]`."""

    def __init__(self, venv):
        super().__init__(venv, spaces.Box(-np.inf, np.inf, (1,), np.float32))

    def reset(self):
        return self.venv.reset()[:, :1]

    def step_wait(self):
        observations, rewards, dones, infos = self.venv.step_wait()
        for index in dones.nonzero()[0]:
            infos[index]["terminal_observation"] = infos[index]["terminal_observation"][:1]
        return observations[:, :1], rewards, dones, infos


gym.register("Sign-v0", SignEnv, disable_env_checker=True)
gym.register("Endless-v0", SignEnv, disable_env_checker=True, kwargs={"episode_length": None})
gym.register("Choice-v0", ChoiceEnv, disable_env_checker=True)
